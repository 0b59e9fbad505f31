"""Layers that are wide enough to split K, so that attention and the norms add up the splits."""

import json

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.runtime.request import find_source
from mir_graph.testing.compare import measure

BATCH = 40
SIZES = {
    "vocab_size": 256,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 3,
    "head_dim": 128,
}
FOUR_BITS = {"quantization": {"bits": 4, "group_size": 32}}
CONFIGS = {
    "biases": {"model_type": "qwen2", "num_attention_heads": 16, "num_key_value_heads": 2},
    "head_norms": {"model_type": "qwen3", "hidden_size": 4352, **FOUR_BITS},
    "normed_branches": {"model_type": "gemma3_text", "sliding_window": 64},
}


def request_in(folder, name):
    path = folder / f"{name}.json"
    request = {"format": "mir-graph-plan-request", "version": 1, "config": SIZES | CONFIGS[name]}
    path.write_text(json.dumps(request | {"limits": {"max_batch": BATCH, "max_context": 128}}))
    return path


def plan_of(request, graph, card="h100"):
    source = find_source(request)
    return mg.plan(source.blueprint.graph(source.limits(), graph), device=card)


def adding_up(plan):
    """The kernels that add up parts, at the batch's tokens."""
    regime = next(regime for regime in plan.regimes if regime.high >= BATCH)
    kernels = [(each.kernel.name, dict(each.kernel.constants)) for each in regime.launches if each]
    return {name for name, of in kernels if of.get("PARTS") or of.get("INPUT_PARTS")}


@pytest.mark.parametrize("name", CONFIGS)
def test_they_are_planned_so_and_keep_their_nodes_names_and_costs(tmp_path, name):
    request = request_in(tmp_path, name)
    assert adding_up(plan_of(request, "decode")) >= {"paged_attention"}
    assert adding_up(plan_of(request, "chunks")) >= {"rope"}
    assert not mg.testing.audit(plan_of(request, "decode"))
    report = mg.inspection.inspect(request, at={"tokens": BATCH, "longest": 128}, device="h100")
    attention = next(n for n in report.data["nodes"] if n["kernel"] == "paged_attention")
    assert attention["name"] == "layers.0.batched_attention0"
    assert "linear" not in attention["ops"]
    assert attention["bytes"] > 0


def logits_of(request, backend):
    """Of short prompts, of a token each after them, and of one longer prompt."""
    rng = np.random.default_rng(0)
    with mg.load(request, backend=backend, progress=False) as model:
        sequences = [model.sequence() for _ in range(BATCH)]
        steps = [
            {sequence: rng.integers(256, size=size) for sequence in sequences[:count]}
            for count, size in ((BATCH, 3), (BATCH, 1), (20, 1), (1, 50))
        ]
        return [model.step(inputs).logits.numpy() for inputs in steps]


@pytest.mark.parametrize("name", CONFIGS)
def test_their_logits_are_the_references(gpu_backend, tmp_path, name):
    request = request_in(tmp_path, name)
    pairs = zip(logits_of(request, gpu_backend), logits_of(request, "reference"), strict=True)
    for ours, theirs in pairs:
        assert measure(ours, theirs)[0] < 0.02


def test_each_node_is_its_definition(backend, tmp_path):
    request = request_in(tmp_path, "biases")
    assert mg.testing.verify(request, backend=backend, steps=4, max_batch=BATCH)
