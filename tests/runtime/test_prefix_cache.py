import numpy as np
import pytest

import mir_graph as mg
from mir_graph.runtime import holdings
from tests.runtime.judge import TOP, Judge, by_prompt, ids_of, noise, on_reference
from tests.runtime.test_step import TOKENS, assert_at
from tests.tiny_vision import picture

PROMPT = list(range(100, 170))


def reused(model, ids):
    with model.sequence() as sequence:
        return sequence.reuse(ids)


def run(model, ids):
    with model.sequence() as sequence:
        model.step({sequence: ids})


def test_reuse_adopts_whole_pages_short_of_the_last_id(load):
    model = load(kv_tokens=96)
    run(model, TOKENS[:33])
    assert model.free_kv_tokens == 96
    assert [reused(model, TOKENS[:n]) for n in (1, 16, 17, 32, 33)] == [0, 0, 16, 16, 32]
    assert reused(model, [*TOKENS[:20], 0, *TOKENS[21:33]]) == 16
    sequence = model.sequence()
    assert (sequence.reuse(np.array(TOKENS[:33])), sequence.tokens()) == (32, TOKENS[:32])
    assert (model.free_kv_tokens, model.stats.reused_tokens) == (64, 112)
    assert_at(model.step({sequence: TOKENS[32:33]}).logits, [32])
    with pytest.raises(mg.UsageError, match="needs an empty sequence"):
        sequence.reuse(TOKENS)


@on_reference
def test_without_the_cache_nothing_is_reused(load):
    model = load(prefix_cache=False)
    list(model.generate([PROMPT, PROMPT], max_tokens=1))
    assert (reused(model, PROMPT), model.stats.reused_tokens) == (0, 0)


@on_reference
def test_a_loop_that_reads_no_token_scans_each_at_most_twice(load, monkeypatch):
    scanned = []

    def whole_until(tokens, start, stop):
        scanned.append(stop - start)
        return stop

    monkeypatch.setattr(holdings, "whole_until", whole_until)
    model = load()
    with model.sequence() as sequence:
        for step in range(130):
            model.step({sequence: None if step else PROMPT})
    assert 0 < sum(scanned) <= 2 * (len(PROMPT) + 130)


def test_tokens_that_were_fed_on_the_device_are_found(load):
    model, judge = load(), Judge(load)
    with model.sequence() as sequence:
        outputs = [model.step({sequence: None if n else [5, 6]}) for n in range(40)]
    chat = [5, 6, *(int(out.tokens.numpy()[0]) for out in outputs)]
    assert reused(model, [5, 6, chat[2] ^ 1, *chat[3:]]) == 0
    answer = list(model.generate(chat, max_tokens=30, ignore_eos=True, top_log_probs=TOP))
    assert model.stats.reused_tokens == 32
    judge.check(chat, answer)
    assert reused(model, chat + ids_of(answer)) == 64


@on_reference
def test_the_least_recently_used_pages_go_first_and_from_the_end(load):
    model = load(kv_tokens=96)
    first, second = [1] * 32, [2] * 48
    run(model, first), run(model, second)
    assert reused(model, [*first, 0]) == 32
    run(model, [3] * 48)
    assert (reused(model, [*second, 0]), reused(model, [*first, 0])) == (16, 32)


@pytest.mark.parametrize(("kv_tokens", "survives"), [(48, 32), (32, 16)])
def test_writing_into_a_cached_page_copies_it_or_else_uncaches_it(load, kv_tokens, survives):
    model = load(kv_tokens=kv_tokens)
    with model.sequence() as sequence:
        model.step({sequence: TOKENS[:32]})
        sequence.truncate(20)
        model.step({sequence: [7] * 5})
    with model.sequence() as sequence:
        assert sequence.reuse(TOKENS[:33]) == survives
        assert_at(model.step({sequence: TOKENS[survives : survives + 1]}).logits, [survives])


@on_reference
def test_prompts_of_one_call_compute_their_shared_prefix_once(load):
    model = load()
    prompts = [[*prefix, n] for prefix in (PROMPT, PROMPT[::-1]) for n in range(4)]
    list(model.generate(prompts, max_tokens=1))
    assert (model.stats.reused_tokens, model.stats.steps) == (6 * 64, 2)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
@on_reference
def test_images_are_matched_by_their_content(load, name):
    model, judge = load(name), Judge(load, name)
    image = picture(40, 40)
    other = image.copy()
    other.putpixel((0, 0), tuple(255 - level for level in image.getpixel((0, 0))))
    prompts = [model.encode("?" * 40, images=each) for each in (image, image.copy(), other)]
    assert prompts[0] == prompts[2]
    run(model, prompts[0])
    before_image = [type(token) is int for token in prompts[0]].index(False)
    assert reused(model, prompts[2]) <= before_image
    answer = list(model.generate(prompts[1], max_tokens=3, top_log_probs=TOP))
    assert model.stats.reused_tokens > len(prompts[1]) - 17
    judge.check(prompts[1], answer)


@pytest.mark.parametrize(
    ("name", "invariant"),
    [*((name, False) for name in ("llama", "qwen2", "qwen3_vl", "qwen3_5")), ("qwen3_5", True)],
)
def test_random_prompts_in_a_small_pool_match_runs_without_the_cache(
    load, name, invariant, monkeypatch
):
    """qwen2 has windowed layers. Invariance leaves a fault no rounding to hide in."""
    rows = 8 if name == "qwen3_5" else 4  # its snapshots take spare rows
    limits = {"max_batch": 4, "max_sequences": rows, "max_step_tokens": 32, "kv_tokens": 416}
    model, judge = load(name, invariant=invariant, **limits), Judge(load, name, invariant=invariant)
    random = np.random.default_rng(0)
    holdings, set_aside = model._handle.engine().holdings, []
    assert bool(holdings.windows) == (name == "qwen2")
    real = holdings.set_aside

    def spy(track, *length):
        set_aside.append(track.loan.length > 0)
        real(track, *length)

    monkeypatch.setattr(holdings, "set_aside", spy)
    known = [random.integers(250, size=70).tolist() for _ in range(2)]
    if name == "qwen3_vl":
        known = [model.encode("?" * 20, images=picture(40, 40).rotate(90 * n)) for n in range(2)]
    for _ in range(3):
        prompts = []
        for _ in range(5):
            base = known[random.integers(len(known))]
            tail = random.integers(250, size=random.integers(1, 40)).tolist()
            prompts.append(base[: random.integers(30, 110)] + tail)
        answers = by_prompt(
            model.generate(
                prompts,
                max_tokens=random.integers(10, 70, 5),
                sampling=[noise(200 * len(known) + n) for n in range(5)],
                ignore_eos=True,
                top_log_probs=TOP,
            )
        )
        for index, prompt in enumerate(prompts):
            judge.check(prompt, answers[index])
            known.append(prompt + ids_of(answers[index]))
        assert model.free_kv_tokens == 416
    judge.refutes([*prompt[:-2], prompt[-2] ^ 1, prompt[-1]], answers[index])
    assert model.stats.reused_tokens > 64
    assert any(set_aside)
    assert not any(holdings.rows.users)
    assert not holdings.windows or not any(holdings.windows.pool.users)
