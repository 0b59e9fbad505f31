import pytest

import mir_graph as mg
from mir_graph.graph.expr import evaluate
from mir_graph.graph.graph import apply
from mir_graph.ops.attention import BatchedAttention
from mir_graph.planner.device import CARDS
from mir_graph.planner.plan import make_plan
from mir_graph.planner.plan_options import PlanOptions
from tests.backends.compiling import check_kernels
from tests.planner.test_planner import model_plan


def attention_in(plan, **given):
    """The kernel and grid of each attention node that runs in this step."""
    values = {variable.name: variable.initial for variable in plan.variables} | given
    regime = next(r for r in plan.regimes if r.low <= values["tokens"] <= r.high)
    launches = [x for x in regime.launches if x and "attention" in x.kernel.name and not x.shared]
    grids = [[evaluate(size, values) for size in launch.grid] for launch in launches]
    return [(x.kernel, grid) for x, grid in zip(launches, grids, strict=True) if all(grid)]


def tile_rows(plan, **given):
    return {dict(kernel.constants)["ROWS"] for kernel, _ in attention_in(plan, **given)}


@pytest.mark.parametrize("tokens", [1, 3])
def test_limits_change_no_steps_attention(tiny, tokens):
    small, large = (
        model_plan(tiny("qwen3"), max_batch=batch, max_context=context)
        for batch, context in ((3, 6000), (64, 32768))
    )
    step = {"tokens": tokens, "longest": 5056}
    assert attention_in(small, **step) == attention_in(large, **step) != []


def test_wide_tiles_run_only_for_prompts(tiny):
    decode, chunks = (model_plan(tiny("qwen3"), chunks, max_batch=8) for chunks in (False, True))
    assert tile_rows(decode, tokens=8) == tile_rows(chunks, tokens=8) == {16}
    assert tile_rows(chunks, tokens=200, sequences=5) == {16, 128}


@pytest.mark.parametrize(
    ("card", "batch", "group", "dims", "dtype", "invariant", "rows"),
    [
        ("h100", 1, 20, (64, 512), "bf16", False, 8),
        ("h100", 64, 20, (64, 512), "bf16", False, 24),
        ("h100", 64, 128, (64, 512), "bf16", False, 32),
        ("h100", 32, 4, (128, 128), "bf16", True, 8),
        ("h100", 32, 32, (256, 256), "bf16", True, 16),
        ("a100", 64, 128, (64, 512), "fp8", True, 32),
        ("rtx5090", 2, 8, (512, 512), "bf16", False, 8),
    ],
)
def test_pooled_tiles_fit(card, batch, group, dims, dtype, invariant, rows):
    g, latent = mg.Graph(), dims[0] != dims[1]
    (out,) = apply(
        BatchedAttention,
        query=g.input("query", (batch, group, sum(dims) if latent else dims[0])),
        key_pages=g.input("key_pages", (64, 16, 1, dims[0]), dtype),
        value_pages=g.input("value_pages", (64, 16, 1, dims[1]), dtype),
        page_table=g.input("table", (batch, 64), "int32"),
        lengths=g.input("lengths", (batch,), "int32"),
        scale=0.1,
        latent=latent,
        appended=True,
    )
    g.output("out", out)
    _, launch = make_plan(g, CARDS[card], PlanOptions(invariant=invariant)).regimes[0].launches
    constants = dict(launch.kernel.constants)
    assert (constants["POOLED"], constants["ROWS"]) == (True, rows)
    check_kernels({launch.kernel: launch}, card)
