"""Windowed layers hold only their window's pages, and sequences do not notice."""

import json

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.nn import limits
from mir_graph.runtime.request import find_source
from tests.oracle import relative_errors
from tests.runtime.judge import Judge, on_reference

SMALL = {"max_sequences": 3, "max_step_tokens": 32, "kv_tokens": 1024}
TOKENS = np.random.default_rng(0).integers(250, size=250).tolist()


def assert_next(model, judge, sequence):
    """The sequence holds the start of TOKENS, and gives the right logits for one more."""
    held = TOKENS[: len(sequence) + 1]
    logits = model.step({sequence: held[-1:]}).logits.numpy()
    assert relative_errors(logits, judge.logits(held)[-1:]).max() <= judge.worst
    assert sequence.tokens() == held


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "mistral"])
def test_truncation_works_at_any_length_and_is_free_for_16_tokens(load, name, prefix_cache):
    model, judge = load(name, prefix_cache=prefix_cache, **SMALL), Judge(load, name)
    sequence, windows = model.sequence(), model._handle.engine().holdings.windows.pool
    model.step({sequence: TOKENS[:240]})
    assert windows.count - windows.available <= 4
    for cut, steps in ((224, 1), (190, 1 if prefix_cache else 2), (41, None), (3, None)):
        twin, before = sequence.fork(), model.stats.steps
        twin.truncate(cut // 16 * 16 if steps else cut)
        with twin.fork() as fork:
            assert_next(model, judge, fork)
        assert steps in (None, model.stats.steps - before)
        twin.close()
    assert_next(model, judge, sequence)
    sequence.close()
    assert (model.free_kv_tokens, windows.available) == (1024, windows.count)


def test_tokens_that_were_fed_on_the_device_run_again(load):
    model, judge = load("qwen2", **SMALL), Judge(load, "qwen2")
    sequence = model.sequence()
    outputs = [model.step({sequence: None if n else TOKENS[:20]}) for n in range(70)]
    sequence.truncate(30)
    held = TOKENS[:20] + [int(out.tokens.numpy()[0]) for out in outputs[:10]] + [7]
    logits = model.step({sequence: [7]}).logits.numpy()
    assert relative_errors(logits, judge.logits(held)[-1:]).max() <= judge.worst


@on_reference
def test_idle_sequences_make_room_when_only_a_batch_of_windows_fits(load, monkeypatch):
    judge = Judge(load, "qwen2")
    monkeypatch.setattr(limits, "_SMALL_WINDOW", 0)
    model = load("qwen2", max_batch=1, max_step_tokens=16)
    sequences = [model.sequence() for _ in range(3)]
    with pytest.warns(UserWarning, match="pass max_sequences") as warned:  # noqa: PT031
        for sequence in sequences:
            model.step({sequence: TOKENS[:60]})
        for sequence in sequences:
            assert_next(model, judge, sequence)
    assert warned


def test_a_long_context_takes_little_more_than_its_layers_can_see():
    report = mg.inspection.inspect("plans/gpt-oss-20b.json", max_context=32768, max_batch=8)
    visible = 8 * 12 * (32768 + 128) * 2 * 8 * 64 * 2
    assert visible < json.loads(report.json())["memory"]["kv_bytes"] < 1.15 * visible


@pytest.mark.parametrize(("batch", "launch"), [(1, 512), (2, 1024), (8, 2048)])
def test_wide_windows_get_shorter_launches_to_stay_near_what_they_can_see(batch, launch):
    source = find_source("plans/gemma-4-31b-4bit.json")
    layout = source.blueprint.layout(source.limits(max_context=32768, max_batch=batch))
    visible = batch * 2 * 2 * (10 * 32768 * 4 * 512 + 50 * 1024 * 16 * 256)
    assert visible < layout.kv_bytes <= 1.15 * visible
    assert layout.limits.max_step_tokens == launch
    chosen = source.limits(max_context=32768, max_batch=batch, max_step_tokens=2048)
    assert source.blueprint.layout(chosen).limits.max_step_tokens == 2048
