import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, normal, run


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 72), (5, 4096), (2, 20000)])
def test_rms_norm(backend, shape):
    g = mg.Graph()
    epsilon = g.variable("epsilon", 1e-6, 1.0)
    g.output("out", ops.rms_norm(g.input("x", shape), g.weight("w", shape[-1:]), epsilon=epsilon))
    x, w = normal(0, *shape), normal(1, shape[-1])
    expected = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.25) * w
    assert_close(run(g, backend, {"x": x, "w": w}, epsilon=0.25), expected, 1)


@pytest.mark.parametrize("shape", [(7,), (3, 5), (4, 3000)])
def test_add_and_gate(backend, shape):
    g = mg.Graph()
    a, b = g.input("a", shape), g.input("b", shape)
    g.output("sum", ops.add(a, b))
    g.output("gated", ops.gated_activation(a, b))
    data = {"a": normal(0, *shape, scale=30), "b": normal(1, *shape)}
    assert_close(run(g, backend, data, "sum"), data["a"] + data["b"], 1)
    assert_close(
        run(g, backend, data, "gated"), data["a"] / (1 + np.exp(-data["a"])) * data["b"], 1
    )


@pytest.mark.parametrize("width", [5, 4104])
def test_embedding_gives_zeros_for_ids_out_of_range(backend, width):
    g = mg.Graph()
    g.output("out", ops.embedding(g.weight("table", (9, width)), g.input("ids", (5,), "int32")))
    table = normal(0, 9, width)
    out = run(g, backend, {"table": table, "ids": [8, -1, 0, 9, 8]})
    np.testing.assert_array_equal(
        out.astype(float), table[[8, 0, 0, 0, 8]] * np.c_[[1, 0, 1, 0, 1]]
    )


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(4, 3, 2), (4, 5, 72), (200, 7, 256)])
def test_rope_is_a_complex_rotation_at_any_position(backend, tokens, heads, dim):
    g = mg.Graph()
    inputs = g.input("x", (tokens, heads, dim)), g.input("at", (tokens,), "int32")
    g.output("out", ops.rope(*inputs, g.weight("speeds", (dim // 2,), "float32"), factor=1.25))
    x, at = normal(0, tokens, heads, dim), np.resize([0, 1, 777, 1_000_000], tokens)
    speeds = (10000.0 ** -np.linspace(0, 1, dim // 2)).astype(np.float32)
    angles = (at.astype(np.float32)[:, None, None] * speeds).astype(np.float64)
    turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * 1.25 * np.exp(1j * angles)
    out = run(g, backend, {"x": x, "at": at, "speeds": speeds})
    assert_close(out, np.concatenate([turned.real, turned.imag], -1), 1)


def test_argmax_prefers_the_lowest_index_and_ignores_nan(backend):
    g = mg.Graph()
    g.output("out", ops.argmax(g.input("logits", (5, 49155), "float32")))
    logits = normal(0, 5, 49155, dtype="float32")
    logits[0, 49154] = logits[1, [30000, 7]] = 9
    logits[2, 0], logits[2, 2049] = np.nan, 9
    logits[3], logits[4] = np.nan, -np.inf
    assert run(g, backend, {"logits": logits}).tolist() == [49154, 7, 2049, 0, 0]
