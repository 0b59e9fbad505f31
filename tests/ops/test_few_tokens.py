"""Products of a few tokens, or a few routes to each expert, in the columns of one instruction."""

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, executor, kernels_of, normal, poison, rounded
from tests.ops.matrices import Case, rms_norm, silu


@pytest.mark.parametrize(
    ("form", "n", "k"),
    [
        ("bf16", 37, 264),
        ((2, 128, "float16"), 70, 1152),
        ((3, 32, "float32"), 33, 96),
        ((4, 64, "bf16"), 2200, 512),
        ((4, 32, "bf16"), 48, 5152),
        ((5, 32, "bf16"), 136, 800),
        ((6, 64, "float16"), 24, 4160),
        ((8, 128, "float32"), 130, 640),
        ("mxfp4", 72, 2880),
    ],
    ids=str,
)
def test_a_few_tokens_are_as_exact_as_one(backend, form, n, k):
    case, x, bias = Case(), rounded(normal(0, 8, k) + 0.5), normal(1, n)
    matrix, values = case.matrix("w", (n, k), form)
    rows = case.input("x", x, rows=case.graph.variable("tokens", 2, 8))
    case.graph.output("out", ops.linear(rows, matrix, case.weight("b", bias), dtype="float32"))
    with executor(case.graph, backend, case.data) as runner:
        assert {name for i in range(3) for name in kernels_of(runner.plan, i)} == {"gemv_batch"}
        for tokens in (2, 3, 5, 8):
            poison(runner)
            runner.launch(tokens=tokens)
            assert_close(runner.read("out"), x[:tokens] @ values.T + bias, 0.05)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("form", ["bf16", (4, 64, "bf16")], ids=str)
def test_an_mlp_takes_in_its_norm_for_up_to_eight_tokens(backend, form, offset):
    case, gain = Case(), normal(1, 2368)
    x = normal(0, 9, 2368) * 2.0 ** np.arange(-4, 5)[:, None]
    stream = case.input("x", x, rows=case.graph.variable("tokens", 1, 9))
    (gate, g), (up, u) = (case.matrix(name, (192, 2368), form) for name in ("gate", "up"))
    down, d = case.matrix("down", (2368, 192), form)
    normed = ops.rms_norm(stream, case.weight("gain", gain), offset=offset)
    gated = ops.gated_activation(ops.linear(normed, gate), ops.linear(normed, up))
    case.graph.output("out", ops.add(stream, ops.linear(gated, down)))
    h = rms_norm(x, gain + offset)
    expected = x + (silu(h @ g.T) * (h @ u.T)) @ d.T
    with executor(case.graph, backend, case.data) as runner:
        assert [len(kernels_of(runner.plan, i)) for i in range(4)] == [2] * 4
        for tokens in (1, 2, 3, 7, 9):
            poison(runner)
            runner.launch(tokens=tokens)
            assert_close(runner.read("out"), expected[:tokens], 6)


@pytest.mark.gpu
def test_a_deep_ring_goes_on_filling_between_passes():
    """Its stages and sums leave next to none of an SM's shared memory."""
    case, x = Case(), normal(0, 8, 4096)
    gain = 2.0 ** (np.arange(4096) % 3 - 1)  # so that x takes it with no rounding
    stream = case.input("x", x, rows=case.graph.variable("tokens", 5, 8))
    (gate, g), (up, u) = (case.matrix(name, (9800, 4096), "bf16") for name in ("gate", "up"))
    normed = ops.rms_norm(stream, case.weight("gain", gain))
    case.graph.output("out", ops.gated_activation(ops.linear(normed, gate), ops.linear(normed, up)))
    (launch,) = mg.plan(case.graph, device="h100").regimes[0].launches
    constants = dict(launch.kernel.constants)
    assert [constants[name] for name in ("STAGES", "PASS_TILES", "PAIRS")] == [3, 5, 8 * 10]
    h = rms_norm(x, gain)
    expected = silu(h @ g.T) * (h @ u.T)
    with executor(case.graph, "cuda", case.data) as runner:
        for tokens in (5, 8):
            poison(runner)
            runner.launch(tokens=tokens)
            assert_close(runner.read("out"), expected[:tokens], 6)


@pytest.mark.parametrize("tokens", [3, 12, 40])
def test_an_expert_that_every_route_takes(backend, tokens):
    """It needs several passes over its weights, and a token may name it twice."""
    case, x = Case(), normal(0, tokens, 320)
    matrix, values = case.matrix("w", (16, 40, 320), (4, 64, "bf16"))
    ids = np.full((tokens, 3), 5)
    ids[1, 1], ids[2, 0] = 15, 99
    pair = ops.expert_pair(case.input("x", x), case.input("ids", ids, "int32"), matrix, matrix)
    case.graph.output("out", pair[1])
    assert kernels_of(mg.plan(case.graph)) == ["gemv_batch"]
    expected = np.einsum("tkoi,ti->tko", values[ids % 16], x) * (ids < 16)[..., None]
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert_close(runner.read("out"), expected, 1)


@pytest.mark.parametrize("form", ["bf16", "mxfp4"])
@pytest.mark.parametrize(
    "counts",
    [(8, 8, 1, 7), (9, 16, 32), (0, 1, 8, 9, 16, 17, 24, 25), (41,)],
    ids=["narrow", "wide", "both", "one"],
)
def test_experts_with_routes_on_either_side_of_eight(backend, form, counts):
    """The rest of the routes go to no expert."""
    case, x = Case(), normal(0, 50, 320)
    matrix, values = case.matrix("w", (16, 1096, 320), form)
    chosen = np.repeat(np.arange(len(counts)), counts)
    ids = np.random.default_rng(0).permutation(np.r_[chosen, [-1] * (100 - len(chosen))])
    ids = ids.astype(int).reshape(50, 2)
    pair = ops.expert_pair(case.input("x", x), case.input("ids", ids, "int32"), matrix, matrix)
    case.graph.output("out", pair[1])
    (launch,) = mg.plan(case.graph, device="h100").regimes[0].launches
    assert dict(launch.kernel.constants)["COLUMNS"] == 16
    expected = np.einsum("tkoi,ti->tko", values[ids], x) * (ids >= 0)[..., None]
    with executor(case.graph, backend, case.data) as runner:
        poison(runner)
        runner.launch()
        assert_close(runner.read("out"), expected, 1)
