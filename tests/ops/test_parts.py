"""A norm that adds up the splits of K, or the routes, of the product before it."""

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import (
    assert_close,
    assert_first_rows,
    assert_same_bits,
    executor,
    kernels_of,
    normal,
    poison,
    rounded,
)
from tests.ops.matrices import Case, rms_norm

K = 4352  # too long for the kernel of a few tokens


def joining_norms(graph, regime=-1):
    launches = mg.plan(graph, device="h100").regimes[regime].launches
    norms = [each.kernel for each in launches if each and each.kernel.name == "rms_norm"]
    return [norm for norm in norms if dict(norm.constants)["PARTS"]]


def gains(case, name, width):
    values = normal(len(name), width)
    return case.weight(name, values), values


def product_graph(form, width, most):
    case, x, added = Case(), normal(0, most, K), normal(1, most, width)
    tokens = case.graph.variable("tokens", 9, most)
    matrix, values = case.matrix("w", (width, K), form)
    (bias, biases), (weight, gain) = gains(case, "b", width), gains(case, "gain", width)
    product = ops.linear(case.input("x", x, rows=tokens), matrix, bias)
    stream = ops.add(case.input("r", added, rows=tokens), product)
    case.graph.output("stream", stream)
    case.graph.output("normed", ops.rms_norm(stream, weight))
    return case, x @ rounded(values).T + biases + added, gain


def check(case, backend, counts, expected, steps):
    with executor(case.graph, backend, case.data) as runner:
        assert_first_rows(runner, counts, expected, steps)


@pytest.mark.parametrize("form", ["bf16", (4, 64, "bf16")], ids=str)
@pytest.mark.parametrize("width", [1004, 4096])
def test_splits_with_a_bias_and_a_residual(backend, form, width):
    case, stream, gain = product_graph(form, width, 300)
    assert joining_norms(case.graph, 3)
    expected = {"stream": stream, "normed": rms_norm(stream, gain)}
    check(case, backend, (17, 32, 33, 64, 100, 256, 300), expected, 4)


def test_blocks_that_share_a_row_give_the_same_bits_every_time(gpu_backend):
    case, _, _ = product_graph((4, 64, "bf16"), 4096, 32)
    assert joining_norms(case.graph)[0].cluster == (1, 4, 1)
    with executor(case.graph, gpu_backend, case.data) as runner:
        results = []
        for _ in range(20):
            poison(runner)
            runner.launch(tokens=32)
            results.append(runner.read("normed"))
    for result in results:
        assert_same_bits(result, results[0])


def branch_graph():
    case, x, added = Case(), normal(0, 40, K), normal(1, 40, 3840)
    tokens = case.graph.variable("tokens", 17, 40)
    matrix, values = case.matrix("w", (3840, K), (4, 64, "bf16"))
    (first, a), (second, b) = gains(case, "first", 3840), gains(case, "second", 3840)
    branch = ops.rms_norm(ops.linear(case.input("x", x, rows=tokens), matrix), first)
    stream = ops.add(case.input("r", added, rows=tokens), branch)
    case.graph.output("stream", stream)
    case.graph.output("normed", ops.rms_norm(stream, second))
    exact = rms_norm(x @ rounded(values).T, a) + added
    return case, {"stream": exact, "normed": rms_norm(exact, b)}


def test_splits_of_a_branch_that_is_normed_twice(backend):
    case, expected = branch_graph()
    assert kernels_of(mg.plan(case.graph, device="h100")) == ["gemm_packed", "rms_norm"]
    assert joining_norms(case.graph, 0)[0].cluster
    check(case, backend, (17, 32, 40), expected, 6)


def routes_graph(width):
    case, most, experts, selected = Case(), 200, 16, 3
    tokens, x = case.graph.variable("tokens", 9, most), normal(0, most, selected, 64)
    added, routing = normal(1, most, width), normal(2, most, selected)
    ids = np.random.default_rng(0).integers(-1, experts + 1, (most, selected))
    matrix, values = case.matrix("down", (experts, width, 64), "bf16")
    summed = ops.expert_reduce(
        case.input("x", x, rows=tokens),
        case.input("ids", ids, "int32", rows=tokens),
        case.input("routing", routing, "float32", rows=tokens),
        matrix,
    )
    stream = ops.add(summed, case.input("r", added, rows=tokens))
    weight, gain = gains(case, "gain", width)
    case.graph.output("stream", stream)
    case.graph.output("normed", ops.rms_norm(stream, weight))
    weights = routing * ((ids >= 0) & (ids < experts))
    exact = added + np.einsum("te,tek,tenk->tn", weights, x, values[ids % experts])
    return case, {"stream": exact, "normed": rms_norm(exact, gain)}


@pytest.mark.parametrize("width", [72, 1003])
def test_routes_whether_weighed_already_or_not(backend, width):
    case, expected = routes_graph(width)
    weighed = [dict(joining_norms(case.graph, i)[0].constants)["WEIGHED"] for i in (0, -1)]
    assert weighed == [1, 0]
    check(case, backend, (9, 32, 100, 200), expected, 6)


def test_a_norm_that_is_added_to_its_own_input_reads_it_from_memory(backend):
    case, x = Case(), normal(0, 40, K)
    matrix, values = case.matrix("w", (4096, K), "bf16")
    product, (weight, gain) = ops.linear(case.input("x", x), matrix), gains(case, "gain", 4096)
    case.graph.output("out", ops.add(product, ops.rms_norm(product, weight)))
    assert not joining_norms(case.graph)
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert_close(runner.read("out"), x @ values.T + rms_norm(x @ values.T, gain), 6)


def test_a_product_whose_rows_the_regime_leaves_open_keeps_a_kernel_for_each_span():
    g = mg.Graph()
    weight = g.weight("w", (4096, K))
    for name in ("tokens", "others"):
        product = ops.linear(g.input(f"x_{name}", (g.variable(name, 1, 64), K)), weight)
        g.output(f"out_{name}", ops.rms_norm(product, g.weight(f"gain_{name}", (4096,))))
    assert len(joining_norms(g)) == 1
    assert "gemv" in kernels_of(mg.plan(g, device="h100"), -1)


@pytest.mark.parametrize("first", [True, False])
def test_two_normed_branches_of_which_one_is_in_parts(backend, first):
    case, x, other = Case(), normal(0, 40, K), normal(1, 40, 1024)
    matrix, values = case.matrix("w", (1024, K), "bf16")
    (weight, a), (second, b) = gains(case, "first", 1024), gains(case, "second", 1024)
    normed = ops.rms_norm(case.input("other", other), second)
    branch = ops.rms_norm(ops.linear(case.input("x", x), matrix), weight)
    case.graph.output("out", ops.add(branch, normed) if first else ops.add(normed, branch))
    assert len(joining_norms(case.graph)) == 1
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert_close(runner.read("out"), rms_norm(x @ values.T, a) + rms_norm(other, b), 6)
