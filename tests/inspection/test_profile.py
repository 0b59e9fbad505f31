import json
from itertools import pairwise

import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.inspection import inspect, profile
from mir_graph.inspection.prefixes import node_times
from tests.harness import assert_same_bits, executor
from tests.models.test_request import write_request
from tests.testing.plans import block
from tests.testing.test_tap import DATA


@pytest.mark.parametrize(
    ("options", "graph"), [({"batch": 2}, "decode"), ({"prefill": 9}, "chunks")]
)
def test_a_models_profile_reaches_every_format(backend, tmp_path, options, graph):
    report = profile(write_request(tmp_path), context=20, seconds=0.05, backend=backend, **options)
    nodes = report.data["nodes"]
    assert report.data["graph"] == graph
    assert all(node["time_us"] >= 0 and (node["enabled"] or not node["time_us"]) for node in nodes)
    assert sum(node["time_us"] for node in nodes) > 0
    assert "time µs" in str(report)
    assert '"time_us"' in report.html()
    slices = [e for e in json.loads(report.trace())["traceEvents"] if "ts" in e and e["tid"] == 1]
    assert [e["name"] for e in slices] == [node["name"] for node in nodes if node["enabled"]]
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"]) for a, b in pairwise(slices))


def test_the_time_goes_to_the_node_that_takes_it(backend):
    g = mg.Graph()
    x = g.input("x", (1, 4096))
    big = ops.linear(ops.add(x, x), g.weight("w", (4096, 4096)), dtype="float32")
    g.output("out", ops.embedding(g.weight("table", (4096, 8)), ops.argmax(big)))
    # On a busy machine, one profile's prefixes can run at very different speeds.
    profiles = [profile(g, backend=backend, seconds=0.2).data["nodes"] for _ in range(3)]
    times = {
        tuple(nodes[0]["ops"]): min(n["time_us"] for n in nodes)
        for nodes in zip(*profiles, strict=True)
    }
    assert max(times, key=times.get) == ("linear",)


def test_an_executor_runs_as_before_after_its_profile(backend):
    with executor(block(), backend, DATA) as runner:
        runner.launch(tokens=20)
        expected = runner.read("out")
        assert profile(runner, seconds=0.01).data["values"]["tokens"] == 20
        runner.launch()
        assert_same_bits(runner.read("out"), expected)


def test_repeats_that_are_timed_together_share_their_time_pro_rata():
    data = {"nodes": [{"enabled": True}] * 10, "repeats": [{"first": 1, "period": 2, "count": 4}]}
    prefixes = {0: 5, 1: 7, 2: 8, 3: 11, 4: 12, 5: 15, 9: 31, 10: 40}
    assert node_times(data, 2, prefixes) == [2, 1, 3, 1, 3, 2, 6, 2, 6, 9]


def test_noise_gives_no_negative_time_and_keeps_the_sum():
    data = {"nodes": [{"enabled": True}] * 3, "repeats": []}
    assert node_times(data, 0, {0: 0, 1: 11, 2: 9, 3: 20}) == [10, 0, 10]


def test_misuse_is_refused(tmp_path):
    with pytest.raises(mg.UsageError, match="only a report from profile"):
        inspect(block()).trace()
    with pytest.raises(mg.UsageError, match="batch can be set for a model"):
        profile(block(), batch=2)
    with pytest.raises(mg.UsageError, match="of one launch"):
        profile(write_request(tmp_path), prefill=40, max_step_tokens=16)
    with pytest.raises(mg.UsageError, match="batch must be"):
        profile(write_request(tmp_path), batch=0)
