from dataclasses import replace

import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.files import data_folder
from mir_graph.planner.launch import Scalar, read
from mir_graph.testing import audit
from tests.backends.test_executor import example
from tests.ops.test_custom import SIGNATURE, SOURCE, graph_with, rule
from tests.planner.test_planner import model_plan
from tests.testing.plans import block, edit_launch, edit_regimes, node_of


def planned(graph):
    return mg.plan(graph, device="h100")


def found(plan):
    return {(fault.kind, fault.node) for fault in audit(plan)}


def without_plain_edge(plan, node):
    assert plan.nodes[node].edge == "plain"
    nodes = list(plan.nodes)
    nodes[node] = replace(nodes[node], edge="programmatic")
    return plan.model_copy(update={"nodes": tuple(nodes)})


@pytest.mark.parametrize("path", sorted(data_folder("plans").glob("*.json")), ids=lambda p: p.name)
def test_shipped_plans_are_sound(path):
    assert audit(model_plan(path, max_batch=64)) == []


@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.parametrize("name", ["qwen2", "gpt_oss", "mlx-qwen3_moe"])
def test_prompt_plans_are_sound(tiny, name, card):
    assert audit(model_plan(tiny(name), chunks=True, card=card)) == []


def test_a_vision_models_plans_are_sound(tiny):
    with mg.load(tiny("qwen3_vl"), backend="reference") as model:
        assert [audit(plan) for plan in model.plans.values()] == [[], [], []]


def test_a_missing_edge_before_an_early_read_is_named(tiny):
    plan = model_plan(tiny())
    last_plain = max(index for index, node in enumerate(plan.nodes) if node.edge == "plain")
    faults = audit(without_plain_edge(plan, last_plain))
    assert {fault.kind for fault in faults} == {"edge"}
    assert any(
        fault.node == "layers.0.batched_attention0" and "follows attention_schedule0" in str(fault)
        for fault in faults
    )


def test_a_missing_edge_before_a_kernel_that_does_not_wait_is_named():
    plan = planned(graph_with(ops.CustomOp("scale", SOURCE, SIGNATURE, rule)))
    assert audit(plan) == []
    (fault,) = audit(without_plain_edge(plan, 1))
    assert (fault.kind, fault.node) == ("edge", "scale0.y")
    assert "may start before linear0 ends" in fault.problem


def test_lifetimes_are_not_taken_on_trust():
    def shorten(regime):
        places = dict(regime.placements)
        places["add0"] = replace(places["add0"], last=places["add0"].first)
        places["add1"] = replace(places["add1"], offset=places["add0"].offset)
        return replace(regime, placements=places)

    assert ("overlap", "linear2") in found(edit_regimes(planned(block()), shorten))


def test_a_buffer_that_is_too_small_in_one_regime_is_named():
    def shrink(regime):
        at = replace(regime.placements["add0"], bytes=32 * 128)
        return replace(regime, placements=regime.placements | {"add0": at})

    fault = audit(edit_regimes(planned(block()), shrink))[0]
    assert str(fault) == (
        "bounds fault in node add0: add0 has 4096 bytes, and can take 5120 (tokens 33 to 40)"
    )


def test_a_lost_constraint_is_named_with_values_that_break_it():
    plan = planned(example())
    faults = audit(plan.model_copy(update={"constraints": ()}))
    assert {(fault.kind, fault.node) for fault in faults} == {("bounds", "key_pages")}
    assert any("nothing refuses page_start = 2" in fault.problem for fault in faults)


@pytest.mark.parametrize(
    ("node", "change", "kind"),
    [
        ("key_pages", {"token_count": Scalar(3)}, "bounds"),
        ("key_pages", {"key_pages": read("key_pages")}, "kernel"),
        ("out", {"sinks": read("@nowhere")}, "bounds"),
    ],
)
def test_a_wrong_argument_is_named(node, change, kind):
    plan = planned(example())
    edited = edit_launch(
        plan, node_of(plan, node), lambda at: replace(at, arguments=at.arguments | change)
    )
    assert found(edited) == {(kind, node)}


def test_nodes_out_of_order_and_lost_ops_are_named():
    plan = planned(example())
    swapped = edit_regimes(plan, lambda regime: replace(regime, launches=regime.launches[::-1]))
    assert "which uses key_pages" in audit(swapped)[0].problem
    assert "(kv_store) is in 0 nodes" in str(audit(edit_launch(plan, 0, lambda _: None))[0])


def test_a_gap_between_regimes_is_named():
    plan = planned(block())
    (fault,) = audit(plan.model_copy(update={"regimes": plan.regimes[1:]}))
    assert "do not cover tokens" in fault.problem
