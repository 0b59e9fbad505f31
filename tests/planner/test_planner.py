import json
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.planner.costs import required_bytes
from mir_graph.runtime.request import find_source
from tests.backends.test_executor import ANSWER, EXAMPLE, example
from tests.harness import executor, kernels_of


def model_plan(model, chunks=False, card="h100", **limits):
    source = find_source(model)
    return mg.plan(
        source.blueprint.graph(source.limits(**limits), "chunks" if chunks else "decode"),
        device=card,
    )


@pytest.fixture(scope="module")
def llama():
    return model_plan("plans/llama-3.2-1b.json", max_batch=256)


def test_one_token_takes_five_nodes_a_layer(llama):
    counts = Counter(kernels_of(llama))
    assert (counts["gemv"], counts["paged_attention"]) == (4 * 16 + 1, 16)
    assert (counts["attention_schedule"], counts["rope"], counts["elementwise"]) == (1, 0, 0)
    assert [(r.low, r.high) for r in llama.regimes][:3] == [(1, 1), (2, 2), (3, 4)]
    assert len(kernels_of(llama, 3)) == len(kernels_of(llama))
    counts = Counter(kernels_of(llama, -1))
    assert (counts["gemm_hopper"], counts["gemm_persistent"]) == (3 * 16 + 1, 16)


def test_head_norms_and_rope_join_attention_unless_there_are_chunks(tiny, llama):
    for chunks, ropes in ((False, 0), (True, 2)):
        counts = Counter(kernels_of(model_plan(tiny("qwen3"), chunks, max_batch=16), -1))
        assert (counts["rope"], counts["kv_store"], counts["rms_norm"]) == (ropes, 0, 6)
    assert "rope" not in kernels_of(llama, 1)


def test_a_packed_product_prefetches_the_next_ones_weights_unless_attention_lies_between():
    launches = model_plan("plans/llama-3.1-8b-4bit.json", max_batch=1).regimes[0].launches
    first = [launch.arguments for launch in launches if "next_w" in launch.arguments][:5]
    assert [a["next_w"].buffer for a in first[:4]] == [None, *(a["w0"].buffer for a in first[2:])]


def test_experts_are_never_prefetched_and_heavy_ones_take_the_batch_kernel():
    launches = model_plan("plans/gpt-oss-20b.json", max_batch=1).regimes[0].launches
    up, down = [launch for launch in launches if "next_w" in launch.arguments][:2]
    assert (up.kernel.name, down.kernel.name) == ("gemv_batch", "gemv_ring")
    assert up.arguments["next_w"].buffer is down.arguments["next_w"].buffer is None


def test_each_window_gets_one_schedule(tiny):
    assert kernels_of(model_plan(tiny("qwen2"))).count("attention_schedule") == 2


def test_only_hopper_gets_programmatic_edges_and_the_schedule_is_settled_first(llama, tiny):
    plain = [index for index, node in enumerate(llama.nodes) if node.edge == "plain"]
    assert plain == [0, 2]
    assert llama.nodes[1].name.startswith("attention_schedule")
    older = model_plan(tiny(), card="a100")
    assert {node.edge for node in older.nodes} == {"plain"}
    assert "gemm_hopper" not in kernels_of(older, 1)


def test_live_buffers_never_overlap_and_layers_reuse_the_arena(llama):
    for regime in llama.regimes:
        for a, b in combinations(regime.placements.values(), 2):
            if a.first <= b.last and b.first <= a.last:
                assert a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset
    assert llama.arena_bytes < sum(p.bytes for p in llama.regimes[-1].placements.values()) / 10


def test_a_step_reads_each_weight_once(llama):
    weights = sum(spec.bytes_at({}) for spec in llama.tensors.values() if spec.role == "weight")
    kv = 256 * 16 * 2 * 8 * 64 * 2
    assert 0 <= required_bytes(llama, {"tokens": 1, "longest": 256}) - weights - kv < 16384


def test_a_result_that_is_needed_elsewhere_is_not_fused_away():
    g = mg.Graph()
    x = g.input("x", (1, 8))
    projected = ops.linear(x, g.weight("w", (8, 8)))
    g.output("sum", ops.add(projected, x))
    assert kernels_of(mg.plan(g)) == ["gemv"]
    g.output("projected", projected)
    assert kernels_of(mg.plan(g)) == ["gemv", "elementwise"]


def test_fusion_never_moves_an_op_before_its_input():
    g = mg.Graph()
    x = g.input("x", (1, 8))
    projected = ops.linear(x, g.weight("w", (8, 8)))
    g.output("sum", ops.add(projected, ops.gated_activation(x, x)))
    assert kernels_of(mg.plan(g)) == ["gemv", "elementwise", "elementwise"]


@pytest.mark.parametrize("chunks", [False, True])
def test_a_plan_round_trips_through_json(tiny, tmp_path, chunks):
    plan = model_plan(tiny("qwen2"), chunks, split_kv=ops.SplitKV(partition_tokens=64))
    plan.save(tmp_path / "plan.json")
    loaded = mg.Plan.load(tmp_path / "plan.json")
    assert loaded == plan
    assert loaded.to_json() == plan.to_json()


@pytest.mark.filterwarnings("ignore:the plan was saved by another release")
def test_a_plan_saved_as_version_1_still_runs(backend):
    plan = mg.Plan.load(Path(__file__).parent.parent / "fixtures" / "plan-v1.json")
    with executor(plan, backend, EXAMPLE) as runner:
        runner.launch()
        runner.launch(local_start=1, page_start=1, token_count=2)
        np.testing.assert_array_equal(runner.read("out").astype(float), ANSWER)


@pytest.mark.parametrize("portable", [False, True])
def test_another_releases_plan_opens_from_its_graph_alone(portable):
    plan = mg.plan(example(), portable=portable)
    data = json.loads(plan.to_json()) | {"kernels": "older", "regimes": "other", "more": 1}
    del data["nodes"]
    with pytest.warns(UserWarning, match="planned again"):
        assert mg.Plan.from_json(json.dumps(data)) == plan


def test_kernels_do_not_depend_on_the_top_of_the_token_range(tiny):
    def kernels(most):
        plan = model_plan(tiny("qwen3_moe"), False, max_batch=most)
        regime = next(regime for regime in plan.regimes if regime.low <= 5 <= regime.high)
        return [launch.kernel for launch in regime.launches if launch]

    assert kernels(5) == kernels(8) == kernels(64)


OUTSIDE = {"offset": 1 << 40, "bytes": 16, "first": 0, "last": 0}


def inject(data):
    data["regimes"][0]["launches"][0]["kernel"]["constants"][0][0] = "A = 1; evil(); int B"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=3), "version 3"),
        (lambda d: d.pop("format"), "no saved plan"),
        (lambda d: d["ops"][0].update(kind="nothing"), "no op of kind"),
        (lambda d: d["ops"][0].update(page="exit()"), "not an expression"),
        (lambda d: d["ops"][0].update(keys="missing"), "nothing before it defines"),
        (lambda d: d["tensors"]["out"].update(shape=[1, 1, 1]), "out is not what its op gives"),
        (lambda d: d["regimes"][0]["launches"].pop(), "one launch for each node"),
        (lambda d: d["regimes"][0]["launches"][0].update(ops=[9]), "an unknown op"),
        (lambda d: d["regimes"][0]["launches"][0].update(grid=["n", 1, 1]), "unknown step var"),
        (lambda d: d["regimes"][0]["bindings"].update(scale=[[5, "x"]]), "binds scale to x"),
        (lambda d: d.update(arena_bytes=-1), "impossible size"),
        (lambda d: d["regimes"][0].update(placements={"x": OUTSIDE}), "places x outside"),
        (inject, "should match pattern"),
    ],
)
def test_a_damaged_plan_is_refused(edit, message):
    data = json.loads(mg.plan(example()).to_json())
    edit(data)
    with pytest.raises(mg.GraphError, match=message):
        mg.Plan.from_json(json.dumps(data))


def places(data):
    for key in range(len(data)) if isinstance(data, list) else data:
        yield data, key
        if isinstance(data[key], list | dict):
            yield from places(data[key])


def test_fuzzed_plans_are_audited_or_refused():
    text, random, outcomes = mg.plan(example()).to_json(), np.random.default_rng(0), Counter()
    values = [None, -1, 0, 3, 2**70, 0.5, float("nan"), "", "out", "page // 0", "é", [], {}, [0, 0]]
    for _ in range(1500):
        data = json.loads(text)
        every = list(places(data))
        holder, key = every[random.integers(len(every))]
        if random.random() < 0.2:
            del holder[key]
        else:
            holder[key] = values[random.integers(len(values))]
        try:
            plan = mg.Plan.from_json(json.dumps(data))
            outcomes["faulty" if mg.testing.audit(plan) else "sound"] += 1
            mg.inspection.inspect(plan).json()
        except mg.MirGraphError:
            outcomes["refused"] += 1
    assert min(outcomes[kind] for kind in ("sound", "faulty", "refused")) > 10


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4090"])
def test_packed_products_fit_shared_memory_at_any_shape(card):
    for bits, k, n in product((2, 3, 4, 5, 6, 8), range(256, 9000, 384), (2048, 8192, 151_936)):
        g = mg.Graph()

        def matrix(name, *rows, k=k, bits=bits, g=g):
            scales = (g.weight(f"{name}.{part}", (*rows, k // 64)) for part in "sb")
            return ops.Affine(g.weight(name, (*rows, k * bits // 32), "uint32"), *scales, bits)

        g.output("dense", ops.linear(g.input("x", (1, k)), matrix("w", n)))
        routes = g.input("ids", (8, 4), "int32"), g.input("routing", (8, 4), "float32")
        g.output("sum", ops.expert_reduce(g.input("y", (8, 4, k)), *routes, matrix("e", 128, n)))
        assert kernels_of(mg.plan(g, device=card)) == ["gemv_ring", "gemv_batch", "sum_routes"]
