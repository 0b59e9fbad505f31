"""Projections and what fuses into them, at a token count in every regime."""

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, executor, kernels_of, normal, poison, run

TOKEN_COUNTS = [1, 2, 3, 7, 16, 17, 33, 64, 100, 129, 300, 1]


def check_all_counts(graph, backend, inputs, expected, steps=2):
    with executor(graph, backend, inputs) as runner:
        for tokens in TOKEN_COUNTS:
            poison(runner)
            runner.launch(tokens=tokens)
            for name, full in expected.items():
                assert_close(runner.read(name), full[:tokens], steps)
        runner.rebind(tokens=max(TOKEN_COUNTS))
        for name in expected:  # the last launch had one token
            assert np.isnan(runner.read(name)[1:].astype(np.float32)).all()
        assert runner.stats.captures == 1


def start(k, **weights):
    g = mg.Graph()
    x = g.input("x", (g.variable("tokens", 1, max(TOKEN_COUNTS)), k))
    data = {"x": normal(0, max(TOKEN_COUNTS), k)}
    for seed, (name, shape) in enumerate(weights.items(), 1):
        data[name] = normal(seed, *shape, scale=k**-0.5 if len(shape) == 2 else 1)
    return g, x, {name: g.weight(name, shape) for name, shape in weights.items()}, data


@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [
        (1, 1, "bf16"),
        (7, 13, "bf16"),
        (200, 576, "bf16"),
        (49155, 64, "float32"),
        (264, 4096, "bf16"),
        (66, 14336, "float32"),
    ],
)
def test_linear_with_a_bias(backend, n, k, dtype):
    g, x, w, data = start(k, w=(n, k), b=(n,))
    g.output("out", ops.linear(x, w["w"], w["b"], dtype=dtype))
    expected = data["x"] @ data["w"].T + data["b"]
    check_all_counts(g, backend, data, {"out": expected}, 1 if dtype == "bf16" else 0.02)


def test_three_projections_of_a_norm(backend):
    g, x, w, data = start(1024, gain=(1024,), a=(130, 1024), b=(7, 1024), c=(64, 1024), bias=(7,))
    normed = ops.rms_norm(x, w["gain"], epsilon=0.5)
    for name in "abc":
        g.output(f"out_{name}", ops.linear(normed, w[name], w["bias"] if name == "b" else None))
    exact = data["x"] / np.sqrt(np.mean(data["x"] ** 2, 1, keepdims=True) + 0.5) * data["gain"]
    expected = {f"out_{name}": exact @ data[name].T for name in "abc"}
    expected["out_b"] += data["bias"]
    check_all_counts(g, backend, data, expected, 4)


@pytest.mark.parametrize(("activation", "n"), [("silu", 200), ("gelu_tanh", 35)])
def test_a_gated_mlp_with_its_residual(backend, activation, n):
    g, x, w, data = start(2048, up=(n, 2048), gate=(n, 2048), bias=(n,), down=(2048, n))
    up, gate = ops.linear(x, w["up"], w["bias"]), ops.linear(x, w["gate"])
    gated = ops.gated_activation(gate, up, activation=activation)
    g.output("gated", gated)
    g.output("out", ops.add(ops.linear(gated, w["down"]), x))
    z = data["x"] @ data["gate"].T
    if activation == "silu":
        active = z / (1 + np.exp(-z))
    else:
        active = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    exact = active * (data["x"] @ data["up"].T + data["bias"])
    check_all_counts(g, backend, data, {"gated": exact, "out": exact @ data["down"].T + data["x"]})


def test_the_tallest_tile_with_a_gate(backend):
    g, n, k = mg.Graph(), 9000, 328
    data = {"x": normal(0, 256, k), "gate": normal(1, n, k) / 16, "up": normal(2, n, k) / 16}
    x = g.input("x", (256, k))
    gate, up = (ops.linear(x, g.weight(name, (n, k))) for name in ("gate", "up"))
    g.output("out", ops.gated_activation(gate, up))
    assert ("ROWS", 192) in mg.plan(g, device="h100").regimes[0].launches[0].kernel.constants
    z = data["x"] @ data["gate"].T
    assert_close(run(g, backend, data), z / (1 + np.exp(-z)) * (data["x"] @ data["up"].T))


def test_the_widest_tiles_share_x_in_pairs(backend):
    g, x, w, data = start(1096, w=(500, 1096))
    g.output("out", ops.linear(x, w["w"]))
    regimes = mg.plan(g, device="h100").regimes
    clusters = [[launch and launch.kernel.cluster for launch in r.launches] for r in regimes]
    assert clusters == [[None]] * 8 + [[(1, 2, 1)]] * 2
    check_all_counts(g, backend, data, {"out": data["x"] @ data["w"].T})


def test_rotated_keys_that_are_also_the_values(backend):
    g = mg.Graph()
    data = {"q": normal(0, 2, 1, 8), "k": normal(1, 2, 1, 8), "f": np.ones(4), "slots": [1, 0]}
    data |= {"at": [0, 0], "keys": np.zeros((1, 2, 1, 8)), "values": np.zeros((1, 2, 1, 8))}
    at, slots = (g.input(name, (2,), "int32") for name in ("at", "slots"))
    frequencies = g.weight("f", (4,), "float32")
    query, keys = (ops.rope(g.input(name, (2, 1, 8)), at, frequencies) for name in "qk")
    ops.kv_scatter(keys, keys, *(g.input(name, (1, 2, 1, 8)) for name in ("keys", "values")), slots)
    g.output("out", query)
    assert kernels_of(mg.plan(g)) == ["rope", "rope", "kv_store"]
    assert_close(run(g, backend, data, "values")[0], data["k"][::-1], 0)


def test_a_weight_that_an_earlier_op_computes(backend):
    g, x, w, data = start(512, half=(96, 512))
    g.output("out", ops.linear(x, ops.add(w["half"], w["half"])))
    check_all_counts(g, backend, data, {"out": data["x"] @ (2 * data["half"]).T})
