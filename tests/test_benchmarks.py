"""The benchmarks' bookkeeping. Nothing here judges a time."""

import os

import pytest

import mir_graph as mg
from benchmarks import (
    agents,
    checkpoints,
    comparing,
    latent_attention,
    loop,
    models,
    rollouts,
    rounds,
    vllm_peer,
    workloads,
)
from benchmarks.report import BATCHES, ONE, Results, Row
from benchmarks.workloads import WORKLOADS, Timer, Workload, as_peer
from mir_graph.runtime import timing
from mir_graph.testing.expert_reads import counted_step_bytes
from tests.models.test_request import write_request
from tests.tiny import TINY

STAND_IN_FOR_VLLM = """
import json, pathlib, types

SamplingParams = types.SimpleNamespace

class LLM:
    def __init__(self, folder, **_):
        print("a line of its log")
        config = json.loads(pathlib.Path(folder, "config.json").read_text())
        assert config["architectures"] == ["LlamaForCausalLM"]

    def generate(self, requests, settings, **_):
        output = types.SimpleNamespace(token_ids=[0] * settings.max_tokens)
        return [types.SimpleNamespace(outputs=[output]) for _ in requests]
"""


def test_runs_merge_side_by_side(tmp_path):
    batch, one = Row(BATCHES, "b", 10.0, "µs", note="50%"), Row(ONE, "a", 4.0, "µs")
    Results("card", "Ceiling.", {}, [batch, one]).save(path := tmp_path / "results.json")
    results = Results.read(path)
    results.merge(Results("card", "", {"vLLM": "1"}, [as_peer(batch._replace(ours=30), "vLLM")]))
    results.add(as_peer(batch, "PyTorch"))
    results.add(one._replace(ours=3.0))
    lines = [line for line in results.tables().splitlines() if "µs" in line]
    assert lines == ["| a | 3.00 µs |  |  |", "| b | 10.0 µs (50%) | 30.0 µs, vLLM | 3.00 |"]
    with pytest.raises(SystemExit, match="from another"):
        results.merge(Results("another"))


def test_no_prompt_is_used_twice():
    seen = []

    def generate(prompts, tokens):
        seen.extend(map(tuple, prompts))
        return len(prompts) * tokens

    timer = Timer(WORKLOADS["llama-3.1-8b-4bit"], generate)
    assert len([*timer.step_rows(), *timer.other_rows()]) == 8
    assert len(set(seen)) == len(seen)


def test_our_rows_run(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.ceiling.ceiling", lambda: 1e9)
    monkeypatch.setattr("mir_graph.backends.missing_gpu", lambda: "the test hides it")
    monkeypatch.setattr(loop, "STEPS", 2)
    monkeypatch.setattr(timing, "RUNS", 1)
    monkeypatch.setattr(workloads, "MORE_TOKENS", 10)
    request = write_request(tmp_path, name="Tiny", config=TINY["qwen3_moe"])
    rows = list(models.model_rows(Workload(request, ((2, 16),), (32,))))
    assert [row.work for row in rows] == [
        "Tiny, batch 2, context 16",
        "Tiny, a prompt of 32 tokens",
    ]
    rows = list(loop.under_each_limit(Workload(request), 2, 16, with_more=False))
    assert [row.unit for row in rows] == ["steps", "%"]
    for name, size in {"BATCH": 2, "LENGTH": 16, "LAYERS": 1}.items():
        monkeypatch.setattr(latent_attention, name, size)
    assert [row.unit for row in latent_attention.rows()] == ["%", "%"]


def test_checkpoints_are_written_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.ceiling.ceiling", lambda: 1e9)
    monkeypatch.setattr("mir_graph.backends.missing_gpu", lambda: "the test hides it")
    monkeypatch.setattr(workloads, "MORE_TOKENS", 10)
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    request = write_request(tmp_path, name="Tiny", config=checkpoints.MODEL.config | sizes)
    monkeypatch.setattr(checkpoints, "MODEL", Workload(request))
    monkeypatch.setattr(checkpoints, "_WARM_LAYERS", 1)
    rows = list(checkpoints.rows())
    assert [row.unit for row in rows] == ["s", "times the file", "µs"] * 4
    assert all(0.9 < row.ours < 1.15 for row in rows[1::3])


@pytest.mark.parametrize(("group", "count"), [(agents, 5), (rollouts, 10), (rounds, 4)])
def test_the_rows_of_features_run(group, count, tmp_path, monkeypatch):
    monkeypatch.setattr("mir_graph.backends.missing_gpu", lambda: "the test hides it")
    sizes = {"SHORT": 16, "STEPS": 2, "BATCH": 2, "CHAT": 32, "PROMPT_LENGTHS": [3, 20], "RUNS": 1}
    sizes |= {"SCORED": 20, "PROMPT": 8, "ROUNDS": 1, "SHAPES": [(2, 8), (2, 4), (1, 4)]}
    sizes |= {"SMALL": {}, "ANSWER": 32}
    for module in (group, comparing, timing):
        for name in sizes.keys() & vars(module):
            monkeypatch.setattr(module, name, sizes[name])
    config = TINY["llama"] | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    workload = Workload(write_request(tmp_path, name="Tiny", config=config))
    rows = list(group.rows(*[workload] * (2 if group is rounds else 1)))
    assert len({row.work for row in rows}) == count


def test_a_row_that_fails_leaves_the_others():
    rows = comparing.each_of(map(int, "1x"), map(int, "2"))
    assert [next(rows), next(rows)] == [1, 2]
    with pytest.raises(ExceptionGroup):
        next(rows)


def test_the_experts_that_are_read_are_counted(tiny, monkeypatch):
    model = mg.load(tiny("qwen3_moe"), backend="reference")
    alone = timing.step_bytes(model, 1, 16, 4)
    distinct = counted_step_bytes(model, timing.filled_sequences(model, 8, 16), 4)
    twins = [model.sequence() for _ in range(8)]
    model.step({twin: [1] * 16 for twin in twins})
    same_token = {twin: [1] for twin in twins}
    monkeypatch.setattr("mir_graph.testing.expert_reads.first_inputs", lambda *_: same_token)
    equal = counted_step_bytes(model, twins, 4)
    # Twins read one token's experts, and differ from one sequence only in their KV.
    kv = timing.step_bytes(model, 8, 17, 4) - timing.step_bytes(model, 8, 16, 4)
    assert 0 < equal - alone < 20 * kv
    assert equal < distinct
    assert {len(twin) for twin in twins} == {16}


def test_vllm_workers_take_turns_and_a_failure_is_named(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(STAND_IN_FOR_VLLM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(vllm_peer, "memory_bytes", lambda _: 1)
    rows = vllm_peer.rows(["qwen2.5-7b", "llama-3.2-1b"], 4)
    row = next(rows)
    assert (row.work, row.ours, row.peer[0]) == ("Llama-3.2-1B", None, "vLLM")
    with pytest.raises(RuntimeError, match=r"failed on qwen2\.5-7b:"):
        next(rows)
    assert vllm_peer.in_waves({"a": 3, "b": 6, "c": 5, "d": 4}, 9) == [["b", "a"], ["c", "d"]]
