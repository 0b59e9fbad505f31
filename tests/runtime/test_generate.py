import json

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.runtime import scheduler
from tests.runtime.judge import TOP, Judge, by_prompt, ids_of, on_reference
from tests.tiny import BOS, save_weights, tiny_weights, write_tiny

LETTERS = range(ord("a"), ord("z") + 1)
SAMPLING = mg.Sampling(temperature=3.0, seed=11)


def spell(model, **options):
    """Generates from a sequence that may only produce letters."""
    sequence = model.sequence(SAMPLING)
    sequence.allow(list(LETTERS))
    return sequence, model.generate([1, 2, 3], sequences=sequence, **options)


def test_generate_equals_the_callers_own_loop(load):
    model = load()
    generated = list(model.generate("Hi", max_tokens=20, sampling=SAMPLING))
    sequence, tokens = model.sequence(SAMPLING), model.encode("Hi")
    for new in generated:
        out = model.step({sequence: tokens})
        tokens = out.tokens.numpy().tolist()
        assert (new.token, new.log_prob) == (tokens[0], out.log_probs.numpy()[0])
    assert [new.finish for new in generated] == [None] * 19 + ["length"]
    assert "".join(new.text for new in generated) == model.decode(new.token for new in generated)


def test_prompts_are_chats_unless_raw(tiny):
    with mg.load(tiny(), backend="reference") as model:
        assert model.encode("Hi", raw=True) == [BOS, *b"Hi"]
        assert model.encode("Hi") == model.encode([{"role": "user", "content": "Hi"}])
        assert model.decode(model.encode("Hi")) == "user: Hiassistant: "


def test_a_stop_string_ends_the_text_and_truncates_what_was_queued(load):
    model = load()
    text = "".join(new.text for new in spell(model, max_tokens=30)[1])
    stop = text[12:15]
    steps = model.stats.steps
    sequence, stream = spell(model, max_tokens=30, stop=["0", stop])
    generated = list(stream)
    assert "".join(new.text for new in generated) == text[: text.index(stop)]
    assert generated[-1].finish == "stop"
    assert model.stats.steps - steps == len(generated) + 1  # it ran ahead
    assert len(sequence) == 3 + len(generated) - 1
    rest = model.generate([generated[-1].token], sequences=sequence, max_tokens=5)
    assert "".join(new.text for new in rest) == text[len(generated) :][:5]


def test_either_end_of_turn_id_stops(backend, tmp_path):
    write_tiny("llama", tmp_path, eos_token_id=2)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    with mg.load(tmp_path, backend=backend) as model:
        for token in (2, 7):
            sequence = model.sequence()
            sequence.allow([token])
            (new,) = model.generate([1], sequences=sequence)
            assert (new.token, new.text, new.finish) == (token, "", "stop")


def test_more_prompts_than_fit_take_turns(load):
    model, judge = load(max_batch=3, kv_tokens=96), Judge(load)
    prompts = [[n] * n for n in range(1, 9)]
    answers = by_prompt(model.generate(prompts, max_tokens=12, ignore_eos=True, top_log_probs=TOP))
    for index, prompt in enumerate(prompts):
        assert len(answers[index]) == 12
        assert ids_of(answers[index]) == [new.top_tokens[0] for new in answers[index]]
        judge.check(prompt, answers[index])
        judge.refutes(prompts[index - 1], answers[index])
    assert model.free_kv_tokens == 96


@on_reference
def test_prompts_fill_the_steps_that_answers_leave_room_in(load):
    model = load(max_batch=8, max_step_tokens=32)
    prompts = [[n] * (20 + n) for n in range(8)]
    list(model.generate(prompts, max_tokens=4, ignore_eos=True))
    fed = sum(map(len, prompts)) + 8 * 3
    assert model.stats.steps <= fed // 32 + 4


@pytest.mark.parametrize("seats", [6, 8])
@on_reference
def test_many_answers_wait_for_the_prompts_that_have_seats(load, monkeypatch, seats):
    monkeypatch.setattr(scheduler, "_FEW_ANSWERS", 2)
    model, judge = load(max_batch=seats, max_step_tokens=16), Judge(load)
    prompts = [[n] * (20 + n) for n in range(8)]
    stream = list(model.generate(prompts, max_tokens=20, ignore_eos=True, top_log_probs=TOP))
    order = [new.index for new in stream]
    before_last_seated = order[: order.index(seats - 1)]
    assert before_last_seated.count(2) <= 2
    # The oldest go on where a prompt waits for their seats.
    assert (before_last_seated.count(0) >= 7) == (seats < len(prompts))
    for index, answer in by_prompt(stream).items():
        assert len(answer) == 20
        judge.check(prompts[index], answer)


@pytest.mark.parametrize("own", [True, False])
@on_reference
def test_a_request_is_set_aside_when_the_pool_runs_short(load, own):
    model, judge = load(kv_tokens=96), Judge(load)
    sequences = None if own else [model.sequence() for _ in range(3)]
    options = {"max_tokens": 40, "ignore_eos": True, "top_log_probs": TOP}
    generated = []
    for new in model.generate([[1], [2], [3]], sequences=sequences, **options):
        generated.append(new)
        if new.finish and sequences:
            sequences[new.index].close()
    assert [new.index for new in generated[:3]] == [0, 1, 2]  # no room was kept for the worst case
    for index, answer in by_prompt(generated).items():
        assert len(answer) == 40
        judge.check([index + 1], answer)
    with pytest.raises(mg.PoolExhaustedError) as raised:
        list(model.generate([1] * 90, **options))
    assert (raised.value.needed, raised.value.free, model.free_kv_tokens) == (16, 0, 96)


def test_admitting_prompts_takes_work_in_proportion(tiny, monkeypatch):
    calls, wanted = [], scheduler._pages_wanted
    monkeypatch.setattr(scheduler, "_pages_wanted", lambda *a: calls.append(1) or wanted(*a))
    with mg.load(tiny(), backend="reference", max_batch=200, max_context=16) as model:
        assert len(list(model.generate([[1]] * 400, max_tokens=1))) == 400
    assert len(calls) <= 2 * 400


def test_each_prompt_has_its_own_limits(load):
    model = load()
    (end,) = sorted(model.end_of_turn_ids)[:1]
    ending, letter = (mg.Sampling(logit_bias={end: 99, 97: 50}), mg.Sampling(logit_bias={97: 99}))
    stream = model.generate(
        [[1]] * 6,
        sampling=[ending, ending, ending, letter, letter, letter],
        max_tokens=[9, 9, 2, 9, 9, 4],
        min_tokens=[0, 2, 0, 0, 0, 0],
        ignore_eos=[False, False, True, False, False, False],
        stop=[None, None, None, "aa", ["b", "aaa"], ()],
    )
    answers = [answer for _, answer in sorted(by_prompt(stream).items())]
    assert [(ids_of(answer), answer[-1].finish) for answer in answers] == [
        ([end], "stop"),
        ([97, 97, end], "stop"),
        ([end, end], "length"),
        ([97] * 2, "stop"),
        ([97] * 3, "stop"),
        ([97] * 4, "length"),
    ]


@on_reference
def test_a_streams_ban_ends_with_it(load):
    model = load()
    (end,) = sorted(model.end_of_turn_ids)[:1]
    sequence = model.sequence(mg.Sampling(logit_bias={end: 99}))
    assert next(model.generate([1], sequences=sequence, min_tokens=9)).token != end
    assert model.step({sequence: None}).tokens.numpy() == [end]


@on_reference
def test_a_cancelled_prompt_gives_no_more_tokens_and_frees_its_pages(load):
    model = load(max_batch=3, kv_tokens=128)
    run = model.generate([[1], [2], [3], [4]], max_tokens=5, ignore_eos=True)
    assert next(run).index == 0
    run.cancel(1), run.cancel(3), run.cancel(1)
    assert model.free_kv_tokens == 96
    assert {index: len(answer) for index, answer in by_prompt(run).items()} == {0: 4, 2: 5}
    with pytest.raises(mg.UsageError, match="numbered 0 to 3"):
        run.cancel(4)


@pytest.mark.parametrize("max_batch", [8, 3])
@on_reference
def test_samples_share_their_prompt_and_differ_yet_repeat(load, max_batch, monkeypatch):
    model, judge = load(max_batch=max_batch, prefix_cache=False, max_step_tokens=32), Judge(load)
    prompt, engine, fed = list(range(50)), model._handle.engine(), []
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda *given: fed.append(given[1]) or run(*given))

    def samples():
        options = {"max_tokens": 6, "ignore_eos": True, "top_log_probs": TOP}
        generated = list(model.generate(prompt, n=4, sampling=SAMPLING, **options))
        return [[new for new in generated if new.sample == sample] for sample in range(4)]

    answers = samples()
    assert sum(fed) == 49 + 4 * 6
    assert len({tuple(ids_of(answer)) for answer in answers}) == 4
    for answer in answers:
        judge.check(prompt, answer)
    assert samples() == answers


def test_logits_that_are_all_nan_end_the_stream_with_an_error(backend, tmp_path):
    weights = tiny_weights("llama")
    weights["model.norm.weight"] = np.full_like(weights["model.norm.weight"], np.nan)
    save_weights("llama", weights, write_tiny("llama", tmp_path))
    with mg.load(tmp_path, backend=backend, kv_tokens=32) as model:
        with pytest.raises(mg.CheckpointError, match="prompt 0 are all NaN"):
            next(model.generate([3]))
        assert model.free_kv_tokens == 32


def test_bad_arguments_are_refused_before_any_step(tiny):
    with mg.load(tiny(), backend="reference") as model, mg.load(tiny()) as other:
        for options, message in [
            ({"max_tokens": [1, 2, 3]}, "one for each of 2 prompts"),
            ({"max_tokens": [1, 0]}, "max_tokens must be a positive"),
            ({"min_tokens": 300}, "above max_tokens"),
            ({"n": 0}, "n must be"),
            ({"ignore_eos": "no"}, "True or False"),
            ({"stop": [["a"], [3]]}, "stop is"),
            ({"sampling": mg.Sampling(logit_bias={320: 1})}, "outside the vocabulary"),
            ({"sampling": [SAMPLING, 1]}, "must be an mg.Sampling"),
            ({"sequences": [model.sequence(), other.sequence()]}, "another model"),
            ({"sequences": [model.sequence(), model.sequence()], "n": 2}, "n forks"),
        ]:
            with pytest.raises(mg.UsageError, match=message):
                model.generate([[1], [2]], **options)
        with pytest.raises(mg.UsageError, match="flat list"):
            model.generate([[1, [2, 3]]])
        assert len(list(model.generate([1], stop=None, max_tokens=1))) == model.stats.steps == 1


def test_a_reader_that_leaves_early_loses_nothing(load):
    model = load(kv_tokens=64)
    sequence, stream = spell(model)
    next(stream), next(stream)
    stream.close()
    assert len(sequence) == 4
    sequence.close()
    next(model.generate([1, 2, 3]))
    assert model.free_kv_tokens == 64


def test_the_context_bounds_prompts_and_answers(load):
    model = load(max_context=8)
    generated = list(spell(model)[1])
    assert (len(generated), generated[-1].finish) == (6, "length")
    for prompt, message in [
        ([1] * 9, "max_context is 8"),
        ("", "empty"),
        ([], "no tokens"),
        ([999], "999"),
    ]:
        with pytest.raises(mg.UsageError, match=message):
            model.generate(prompt)
