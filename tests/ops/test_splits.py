"""A product whose K is split gives the same bits whichever blocks add the splits up."""

import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.backends import local_device
from mir_graph.planner.plan import make_plan
from mir_graph.planner.plan_options import PlanOptions
from tests.harness import (
    assert_close,
    assert_same_bits,
    executor,
    kernels_of,
    normal,
    poison,
    rounded,
    run,
)
from tests.ops.matrices import Case


@pytest.mark.parametrize("form", ["bf16", (4, 64, "bf16")], ids=str)
@pytest.mark.parametrize("tokens", [67, 200])
def test_splits_that_do_not_wait_for_each_other(gpu_backend, form, tokens):
    case, x, added = Case(), normal(0, tokens, 2304), normal(1, tokens, 256)
    matrix, values = case.matrix("w", (256, 2304), form)
    case.graph.output(
        "out", ops.add(ops.linear(case.input("x", x), matrix), case.input("r", added))
    )
    results = []
    for options in (PlanOptions(), PlanOptions(tuning={"join_patience": 0})):
        plan = make_plan(case.graph, local_device(), options)
        assert "K is split" in plan.regimes[0].launches[0].reason
        with executor(plan, gpu_backend, case.data) as runner:
            for _ in range(20):  # each launch must leave the counters as it found them
                poison(runner)
                runner.launch()
                results.append(runner.read("out"))
    assert_close(results[0], x @ values.T + added)
    for result in results:
        assert_same_bits(result, results[0])


def test_a_card_that_overlaps_kernels_but_has_no_wgmma(backend):
    case, x = Case(), normal(0, 100, 1024)
    (up, u), (down, d) = (
        case.matrix("u", (512, 1024), "bf16"),
        case.matrix("d", (1024, 512), (4, 64, "bf16")),
    )
    stream = case.input("x", x)
    case.graph.output("out", ops.add(stream, ops.linear(ops.linear(stream, up), down)))
    plan = mg.plan(case.graph, device="b200")
    assert kernels_of(plan) == ["gemm_portable", "gemm_packed"]
    assert plan.nodes[1].edge == "programmatic"
    if backend == "cuda" and not local_device().can_stand_in_for(plan.device):
        pytest.skip("this card cannot run a B200's plan")
    assert_close(run(plan, backend, case.data), x + x @ u.T @ d.T, 4)


COUNTS = 1, 16, 17, 40, 64, 100, 200, 700


@pytest.mark.parametrize("form", ["bf16", (4, 64, "bf16")], ids=str)
@pytest.mark.parametrize("sizes", [(1000,), (1152, 384, 384), (1600, 1600), (9216,)], ids=str)
def test_an_invariant_product_has_one_order_of_sums_for_any_tokens(gpu_backend, form, sizes):
    """These are split in four, in three, in two and not at all, and their rows are staggered."""
    case, x = Case(), normal(0, COUNTS[-1], 1280)
    given = case.input("x", x, rows=case.graph.variable("tokens", 1, len(x)))
    matrices = [case.matrix(f"w{i}", (size, 1280), form) for i, size in enumerate(sizes)]
    for i, (matrix, _) in enumerate(matrices):
        case.graph.output(f"out{i}", ops.linear(given, matrix))
    plan = make_plan(case.graph, local_device(), PlanOptions(invariant=True))
    with executor(plan, gpu_backend, case.data) as runner:
        for i, (_, values) in enumerate(matrices):
            runner.launch(tokens=len(x))
            whole = runner.read(f"out{i}")
            assert_close(whole, x @ rounded(values).T)  # a tile rounds each weight to bf16
            for tokens in COUNTS:
                poison(runner)
                runner.launch(tokens=tokens)
                assert_same_bits(runner.read(f"out{i}")[:tokens], whole[:tokens])


@pytest.mark.parametrize("tokens", [13, 30, 64])
def test_few_tokens_join_their_splits_in_a_cluster(backend, tokens):
    case, x, added = Case(), normal(0, tokens, 4352), normal(1, tokens, 1000)
    matrix, values = case.matrix("w", (1000, 4352), "bf16")
    product = ops.linear(case.input("x", x), matrix)
    case.graph.output("out", ops.add(product, case.input("r", added)))
    (launch,) = mg.plan(case.graph, device="h100").regimes[0].launches
    assert launch.kernel.cluster == (1, 1, 8)
    assert not launch.scratch
    assert_close(run(case.graph, backend, case.data), x @ values.T + added)
