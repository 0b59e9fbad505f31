"""A step that repeats the one before skips most checks, and must give what a checked one does."""

from itertools import count

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.runtime import sampler
from mir_graph.runtime.engine import Engine
from tests.harness import assert_same_bits
from tests.runtime.judge import on_reference
from tests.runtime.test_faults import interrupted
from tests.runtime.test_step import TOKENS, assert_at


@pytest.fixture
def repeats(monkeypatch):
    """Grows by one for each step that takes the short way."""
    taken, repeat = [], Engine.repeat
    monkeypatch.setattr(Engine, "repeat", lambda *given: taken.append(1) or repeat(*given))
    return taken


def traffic(model):
    """Runs of steady steps, between which something changes. Yields each step's output."""
    rng = np.random.default_rng(0)
    a, b, c = (model.sequence(mg.Sampling(temperature=1.0, seed=seed)) for seed in range(3))
    batch = [a, b]
    yield model.step({a: list(range(20)), b: [5, 6, 7], c: list(range(9))})
    changes = [
        lambda: a.allow([7, 8, 9]),
        lambda: setattr(b, "sampling", mg.Sampling(temperature=0.5, top_k=3, seed=5)),
        batch.reverse,
        lambda: batch.append(a.fork()),
        lambda: batch.pop().close(),
        lambda: b.truncate(len(b) - 2),
        lambda: batch.__setitem__(0, c),
        lambda: list(model.generate([4], sequences=a, max_tokens=3, ignore_eos=True)),
        lambda: model.step(dict.fromkeys(batch), hidden=True),
        lambda: (model.sleep(), model.wake()),
        batch.pop,
        lambda: None,
    ]
    for change in changes:
        for step in range(7):
            own = {s: [int(rng.integers(250))] for s in batch if not step or rng.random() < 0.3}
            yield model.step(dict.fromkeys(batch) | own)
        change()


@pytest.mark.parametrize("name", ["llama", "gemma2", "nemotron_h"])
def test_repeated_steps_give_the_bits_of_the_eager_twin(load, repeats, name):
    wanted = list(traffic(load(name, eager=True)))
    assert not repeats
    for index, (out, twin) in enumerate(zip(traffic(load(name)), wanted, strict=True)):
        assert_same_bits(out.logits.numpy(), twin.logits.numpy())
        assert out.tokens.numpy().tolist() == twin.tokens.numpy().tolist(), index
    assert len(repeats) > len(wanted) // 2


def test_a_node_that_was_off_in_repeated_steps_gets_their_outputs(load, repeats):
    def drawn(model):
        greedy, hot = model.sequence(), model.sequence(mg.Sampling(temperature=50.0, seed=0))
        held = [model.step({hot: [1]}), *(model.step({greedy: [token]}) for token in TOKENS[:4])]
        held.pop()  # so the next step has the outputs that are bound already
        held.append(model.step({hot: [2]}))
        return [out.tokens.numpy().item() for out in held]

    assert drawn(load()) == drawn(load(eager=True))
    assert len(repeats) == 3


@on_reference
def test_a_bad_step_is_refused_after_a_repeated_one(load, repeats):
    model, other = load(max_context=6), load()
    sequence = model.sequence()
    for token in TOKENS[:3]:
        model.step({sequence: [token]})
    for bad, message in [
        ({sequence: [model.vocab_size]}, "outside the vocabulary"),
        ({sequence: [-1]}, "outside the vocabulary"),
        ({sequence: [True]}, "integer ids"),
        ({other.sequence(): None}, "another model"),
        ({"sequence": None}, "has the key"),
        ({}, "1 to 8 sequences"),
    ]:
        with pytest.raises(mg.UsageError, match=message):
            model.step(bad)
        sequence.truncate(2)
        assert_at(model.step({sequence: TOKENS[2:3]}).logits, [2])
    repeats.clear()
    for _ in range(3):
        model.step({sequence: None})
    assert len(repeats) == 3
    with pytest.raises(mg.UsageError, match="max_context is 6"):
        model.step({sequence: None})


@on_reference
def test_a_step_that_sampled_apart_is_not_repeated(load, monkeypatch):
    monkeypatch.setattr(sampler, "_LATE_BYTES", 1)
    model = load()
    sequence = model.sequence()
    model.step({sequence: TOKENS[:3]})
    sequence.allow([7])
    outputs = [model.step({sequence: [token]}) for token in TOKENS[3:7]]
    assert [output.tokens.numpy()[0] for output in outputs] == [7] * 4


@on_reference
@pytest.mark.parametrize("closed", ["sequence", "model"])
def test_nothing_that_is_closed_repeats(load, closed):
    model = load()
    sequence = model.sequence()
    model.step({sequence: [1]})
    (sequence if closed == "sequence" else model).close()
    with pytest.raises(mg.UsageError, match="closed"):
        model.step({sequence: None})


def test_ctrl_c_at_any_line_of_a_repeated_step(load, repeats):
    model = load(kv_tokens=160)
    watched = "model.py", "repeats.py", "engine.py", "instance.py", "replay.py", "executables.py"
    for line in count():
        with model.sequence() as a, model.sequence() as b:
            a.allow([TOKENS[5]])
            model.step({a: TOKENS[:4], b: TOKENS[:8]})
            held = model.step({a: TOKENS[4:5], b: TOKENS[8:9]})  # so the next has other outputs
            inputs = {a: None, b: TOKENS[9:10]}
            hit = interrupted(line, lambda inputs=inputs: model.step(inputs), watched)
            assert [len(a), len(b)] in ([5, 9], [6, 10])
            if len(a) == 5:
                assert_at(model.step(inputs).logits, [5, 9])
            assert_at(model.step({a: TOKENS[6:7], b: TOKENS[10:11]}).logits, [6, 10])
            assert_at(held.logits, [4, 8])
        assert model.free_kv_tokens == 160
        if not hit:
            break
    assert len(repeats) > line > 40
