"""Products of many tiles, which Hopper's blocks take one after another."""

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, assert_first_rows, executor, kernels_of, normal
from tests.ops.matrices import UNGATED, Case, silu

K = 1032  # which ends within a step


def is_persistent(graph):
    return kernels_of(mg.plan(graph, device="h100"), -1).count("gemm_persistent") == 1


def start(most, **shapes):
    g = mg.Graph()
    x, data = g.input("x", (g.variable("tokens", 257, most), K)), {"x": normal(0, most, K)}
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        data[name] = normal(seed, *shape, scale=K**-0.5 if len(shape) == 2 else 1)
    return g, x, {name: g.weight(name, shape) for name, shape in shapes.items()}, data


def check(graph, backend, data, expected, steps=2):
    """Token counts that take tiles of every width. Rows past them stay as they were."""
    most = len(data["x"])
    with executor(graph, backend, data) as runner:
        assert_first_rows(runner, (*range(257, most, 128), 768, most), expected, steps)


def test_a_bias_a_scale_and_a_residual(backend):
    most, n = 2200, 2808
    g, x, w, data = start(most, w=(n, K), bias=(n,))
    residual, data["residual"] = g.input("residual", (x.shape[0], n)), normal(9, most, n)
    g.output("out", ops.add(ops.linear(x, w["w"], w["bias"], scale=0.5), residual))
    assert is_persistent(g)
    expected = 0.5 * (data["x"] @ data["w"].T + data["bias"]) + data["residual"]
    check(g, backend, data, {"out": expected})


def test_three_matrices(backend):
    g, x, w, data = start(1100, a=(3080, K), b=(8, K), c=(520, K), bias=(520,))
    for name in "abc":
        g.output(f"out_{name}", ops.linear(x, w[name], w["bias"] if name == "c" else None))
    assert is_persistent(g)
    expected = {f"out_{name}": data["x"] @ data[name].T for name in "abc"}
    expected["out_c"] += data["bias"]
    check(g, backend, data, expected)


def test_a_gate(backend):
    n = 1400
    g, x, w, data = start(1500, gate=(n, K), up=(n, K), bias=(n,))
    gate, up = ops.linear(x, w["gate"]), ops.linear(x, w["up"], w["bias"])
    g.output("out", ops.gated_activation(gate, up))
    assert is_persistent(g)
    expected = silu(data["x"] @ data["gate"].T) * (data["x"] @ data["up"].T + data["bias"])
    check(g, backend, data, {"out": expected})


@pytest.mark.parametrize("name", UNGATED)
def test_a_product_with_an_activation_and_no_gate(backend, name):
    g, x, w, data = start(800, w=(4096, K))
    op, exact = UNGATED[name]
    g.output("out", op(ops.linear(x, w["w"])))
    assert is_persistent(g)
    # A GELU takes its input in bf16, and can make a third more of that rounding.
    check(g, backend, data, {"out": exact(data["x"] @ data["w"].T)}, 3 if "gelu" in name else 2)


@pytest.mark.parametrize("k", [520, K])  # groups take shorter rows than a dense product does
def test_experts_with_biases_and_routes_to_none(backend, k):
    case, tokens, experts, n = Case(), 1500, 5, 776
    ids = np.random.default_rng(0).choice([-1, 0, 0, 0, 1, 3, 4, experts], (tokens, 2))
    weight, matrices = case.matrix("w", (experts, n, k), "bf16")
    x, biases = normal(0, tokens, k), normal(1, experts, n)
    inputs = case.input("x", x), case.input("ids", ids, "int32")
    up, up_matrices = case.matrix("up", (experts, n, k), "bf16")
    out = ops.expert_gated(*inputs, weight, up, gate_bias=case.weight("bias", biases))
    case.graph.output("out", out)
    assert is_persistent(case.graph)
    expected = np.zeros((tokens, 2, n))
    for expert in range(experts):
        own = x[np.nonzero(ids == expert)[0]]
        gated = silu(own @ matrices[expert].T + biases[expert])
        expected[ids == expert] = gated * (own @ up_matrices[expert].T)
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert_close(runner.read("out"), expected)
