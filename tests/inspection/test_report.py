import json
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET

import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.inspection import inspect
from mir_graph.inspection.differences import change_tables
from mir_graph.inspection.nodes import PASSES
from mir_graph.planner.costs import required_bytes
from tests.backends.test_executor import EXAMPLE, example
from tests.harness import executor
from tests.models.test_request import write_request
from tests.testing.plans import block
from tests.testing.test_tap import DATA
from tests.tiny import TINY

ODD_NAME = '</script><img src=x onerror="document.title=1">[bold]&amp;\\N\x1b[2J"'


def oddly_named():
    g = mg.Graph()
    x = g.input("x", (1, 8))
    g.output(ODD_NAME, ops.add(x, x))
    return g


@pytest.fixture(scope="module")
def experts():
    return inspect("plans/qwen3-30b-a3b-4bit.json", device="h100")


def test_48_expert_layers_fold_into_one(experts):
    data = experts.data
    repeat = max(data["repeats"], key=lambda repeat: repeat["count"])
    assert repeat["count"] in (47, 48)
    assert len(data["nodes"]) > 48 * 5
    assert re.search(r"layers\.\*\.batched_attention0 \(x4[78]\)", str(experts))
    assert len(str(experts).splitlines()) < 130
    assert "layers.31.batched_attention0" in experts.text(fold=False)
    assert json.loads(experts.json()) == data


def test_bytes_add_up_to_the_step_and_count_only_the_chosen_experts(experts):
    step, memory = experts.data["step"], experts.data["memory"]
    assert step["bytes"] == required_bytes(experts.plan, experts.data["values"])
    assert step["floor_us"] == pytest.approx(step["bytes"] / 3.35e6)
    assert 1.6e9 < step["bytes"] < 1.9e9  # 3 of 30 billion weights, at 4.5 bits
    assert memory["weight_bytes"] == pytest.approx(30.5e9 * 4.5 / 8, rel=0.01)
    assert memory["kv_bytes_per_token"] == 48 * 2 * 4 * 128 * 2


def test_layers_that_alternate_fold_in_pairs():
    data = inspect("plans/gpt-oss-20b.json", device="h100").data
    assert max(repeat["count"] for repeat in data["repeats"]) in (11, 12)


@pytest.mark.parametrize("name", ["llama", "qwen3_vl"])
@pytest.mark.usefixtures("arenas")
def test_memory_is_what_a_load_allocates(backend, tiny, name):
    with mg.load(tiny(name), backend=backend) as model:
        model.step({model.sequence(): [1]})
        allocated = model._handle.engine().backend.allocated_bytes
    memory = inspect(tiny(name)).data["memory"]
    assert memory["total_bytes"] == pytest.approx(allocated, rel=0.02)


def test_a_model_too_large_for_the_card_says_what_would_fit(tmp_path):
    request = write_request(tmp_path)
    memory = inspect(request, device="rtx4090", kv_tokens=2**30).data["memory"]
    assert not memory["fits"]
    assert 0 < memory["kv_tokens_that_fit"] * memory["kv_bytes_per_token"] < 24 << 30


def test_bindings_say_which_variable_changes_which_argument():
    bindings = inspect(example()).data["bindings"]
    assert bindings["page_start"] == [
        {"node": 0, "target": "page_start", "expression": "page_start"}
    ]
    assert {site["node"] for site in bindings["token_count"]} == {1}


@pytest.mark.parametrize(
    ("graph", "data", "at", "change"),
    [
        (example, EXAMPLE, {}, {"page_start": 1}),
        (example, EXAMPLE, {}, {"page_start": 1, "scale": 2}),
        (block, DATA, {"tokens": 3}, {"tokens": 3}),
        (block, DATA, {"tokens": 3}, {"tokens": 9}),
        (block, DATA, {"tokens": 3}, {"eps": 0.5}),
        (block, DATA, {"tokens": 3}, {"tokens": 1}),
    ],
)
def test_a_what_if_predicts_the_executors_rebinds(graph, data, at, change):
    predicted = inspect(graph(), at=at, change=change).data["rebinds"]["nodes"]
    with executor(graph(), "reference", data) as runner:
        runner.launch(at)
        before = runner.stats.rebinds
        runner.launch(change)
        assert runner.stats.rebinds - before == len(predicted)


def test_a_what_if_names_the_change(tiny):
    report = inspect(tiny(), change={"any_random": 1, "longest": 2048})
    assert re.search(r"batched_attention0 \(x2\) +update +grid.y: 1 -> \d+", str(report))
    assert re.search(r"sampled.7 +enable", str(report))


def test_each_pass_shows_what_it_has_decided():
    views = {name: inspect(block(), after=name) for name in PASSES}
    counts = [len(view.data["nodes"]) for view in views.values()]
    assert counts == sorted(counts, reverse=True)
    assert (counts[0], counts[-1]) == (8, 4)
    assert "2 linear + gated_activation" in str(views["gating"])
    assert "2 linear + gated_activation" not in str(views["shared_input"])
    assert [bool(views[name].data["buffers"]) for name in ("order", "place")] == [False, True]
    assert all(view.dot() and view.html() for view in views.values())


def test_a_diff_lists_what_changed_and_nothing_else(tmp_path):
    request = write_request(tmp_path)
    inspect(request, device="a100", max_batch=128).plan.save(tmp_path / "a100.json")
    wide = {"at": {"tokens": 128}, "max_batch": 128}
    report = inspect(request, device="h100", **wide, against=tmp_path / "a100.json")
    assert "kernel: gemm_portable -> gemm_hopper" in str(report)
    same = inspect(request, against=request).data["diff"]
    assert (same["nodes"], same["totals"]) == ([], {})
    (tmp_path / "deeper").mkdir()
    deeper = write_request(tmp_path / "deeper", config=TINY["llama"] | {"num_hidden_layers": 6})
    nodes = inspect(deeper, against=request).data["diff"]["nodes"]
    assert {"name": "layers.5.linear0", "action": "add", "changes": {}} in nodes


@pytest.mark.parametrize("graph", ["decode", "chunks", "tower"])
def test_a_loaded_model_reports_as_its_name_does(tiny, graph):
    with mg.load(tiny("idefics3"), backend="reference") as model:
        loaded = inspect(model, graph=graph)
    assert loaded.data == inspect(tiny("idefics3"), graph=graph, device="h100").data
    assert '"graph":"tower"' in loaded.html()


def test_names_stay_text_in_the_terminal_and_the_page():
    report = inspect(oddly_named())
    assert "[bold]&amp;" in str(report)
    assert "\x1b" not in str(report) + report.dot() + report.html() + report.json()
    assert "<img" not in report.html()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_graph_with_names_as_text(experts):
    def texts(report):
        svg = subprocess.run(["dot", "-Tsvg"], input=report.dot().encode(), capture_output=True)
        assert not svg.stderr
        return [e.text for e in ET.fromstring(svg.stdout).iter() if e.tag.endswith("text")]

    assert ODD_NAME.replace("\x1b", "\\x1b") in texts(inspect(oddly_named()))
    assert {"48 times", "47 times"} & set(texts(experts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {"page_strat": 1}}, "did you mean page_start"),
        ({"at": {"page_start": 9}}, r"within \[0, 2\]"),
        ({"change": {"page_start": 2}}, "must fit a page"),
        ({"after": "nothing"}, "they are build, shared_input"),
        ({"after": "build", "change": {}}, "nothing is bound yet"),
        ({"device": "h1000"}, "no card named"),
        ({"graph": "chunks"}, "no graph 'chunks'"),
        ({"max_batch": 2}, "max_batch cannot be chosen"),
        ({"rows": 2}, "rows is no limit"),
        ({"batch": 2}, "batch can be set only for a model"),
        ({"batch": 0}, "batch must be an integer, 1 or more"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(mg.MirGraphError, match=message):
        inspect(example(), **options)


@pytest.mark.parametrize("graph", ["decode", "chunks", "tower"])
def test_a_model_does_not_differ_from_its_own_saved_plan(tiny, tmp_path, graph):
    model, saved = tiny("idefics3"), tmp_path / "plan.json"
    inspect(model, graph=graph).plan.save(saved)
    for report in (inspect(model, against=saved), inspect(saved, against=model)):
        assert (report.data["diff"]["totals"], report.data["diff"]["nodes"]) == ({}, [])


def test_a_difference_that_rounding_would_hide_is_spelled_out():
    diff = {"against": "b", "totals": {"total_bytes": [10**9, 10**9 + 2000]}, "nodes": []}
    (_, [(_, _, lines)]) = change_tables({"diff": diff}, True)["diff"]
    assert lines == ("memory: 1.00 GB -> 1.00 GB (more by 2.00 kB)",)


def test_a_tower_opens_at_a_whole_tile(tiny):
    with mg.load(tiny("idefics3"), backend="reference") as model:
        tile = model._source.blueprint.vision.largest_tile
        assert inspect(model, graph="tower").data["values"] == {"tokens": tile, "tiles": 1}
    assert tile > 1


@pytest.mark.parametrize(("graph", "name"), [("decode", "tokens"), ("chunks", "sequences")])
def test_batch_and_context_set_the_step_and_make_room_for_it(tmp_path, graph, name):
    data = inspect(write_request(tmp_path), graph=graph, batch=40, context=9000).data
    assert data["values"].items() >= {name: 40, "tokens": 40, "longest": 9000}.items()
    assert data["memory"]["kv_tokens"] >= 40 * 9000


@pytest.mark.parametrize("card", ["l4", "L40S", "b200"])
def test_other_cards_are_known(tmp_path, card):
    assert card.upper() in inspect(write_request(tmp_path), device=card).data["device"]["name"]


def test_a_report_keeps_every_key_of_version_1(tmp_path):
    request = write_request(tmp_path)
    data = inspect(request, change={"tokens": 2}, against=request).data
    kept = {
        "": "format version name graph device after variables constraints values regime_variable "
        "regimes regime nodes repeats bindings buffers memory step rebinds diff",
        "device": "name architecture multiprocessors shared_bytes memory_bytes bandwidth portable",
        "nodes": "index name ops tensors enabled kernel constants grid block shared_bytes "
        "arguments edge reads_from reason bytes activation_bytes flops floor_us",
        "buffers": "name offset bytes nodes",
        "memory": "weight_bytes kv_bytes arena_bytes other_bytes total_bytes device_bytes fits "
        "kv_bytes_per_token kv_tokens kv_tokens_that_fit",
        "step": "nodes bytes flops floor_us",
        "rebinds": "values nodes",
        "diff": "against totals nodes",
    }
    assert data["version"] == 1
    for part, keys in kept.items():
        found = data.get(part, data)
        assert (found[0] if isinstance(found, list) else found).keys() >= set(keys.split())
