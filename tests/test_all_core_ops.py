import pytest

import mir_graph as mg
from mir_graph.planner.plan import graph_of
from tests.test_examples import EXAMPLES, _auto_means_this_backend, example, script  # noqa: F401

SAVED = EXAMPLES / "all_core_ops.json"


@pytest.mark.filterwarnings("ignore:the plan was saved by another release")
@pytest.mark.parametrize("arguments", [[], [SAVED]], ids=["built", "saved"])
def test_one_capture_is_right_for_100_steps(arguments, backend, monkeypatch, capsys):
    printed = script("all_core_ops", monkeypatch, capsys, *arguments)
    assert float(printed.split()[2]) < 0.02
    assert f"on the {backend} backend" in printed
    assert "captures=1, steps=100" in printed


def test_the_saved_plan_is_of_the_examples_graph():
    graphs = graph_of(mg.Plan.load(SAVED)), example("all_core_ops")["build"]()
    saved, built = (mg.plan(graph, device="h100") for graph in graphs)
    assert saved == built
