from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

import mir_graph as mg
from mir_graph.runtime import sampler
from tests.harness import stalled
from tests.tiny import tiny_weights, write_tiny


@pytest.fixture
def flat(backend, tmp_path):
    """A model whose logits are all zero, so that only the sampler decides."""
    weights = tiny_weights("qwen3")
    weights["lm_head.weight"] = np.zeros_like(weights["lm_head.weight"])
    save_file(weights, write_tiny("qwen3", tmp_path) / "model.safetensors")
    with mg.load(tmp_path, backend=backend, max_context=128) as model:
        yield model


def tokens_of(model, sequence, steps, mates=()):
    outputs = [
        model.step({**dict.fromkeys(mates[: i % 4], (1, 2)), sequence: [1]}) for i in range(steps)
    ]
    return [int(out.tokens.numpy()[-1]) for out in outputs]


def test_replays_on_flat_logits_vary(flat):
    sequence = flat.sequence(mg.Sampling(temperature=1.0))
    assert len(set(tokens_of(flat, sequence, 100))) > 60
    retries = []
    for _ in range(20):
        sequence.truncate(0)
        retries += tokens_of(flat, sequence, 1)
    assert len(set(retries)) > 10


def test_a_seeded_stream_does_not_depend_on_batch_mates(flat):
    def stream(seed, mates=()):
        return tokens_of(flat, flat.sequence(mg.Sampling(temperature=1.0, seed=seed)), 20, mates)

    mates = [
        flat.sequence(mg.Sampling(temperature=t, top_k=5, top_p=0.5, seed=3)) for t in (0, 1, 2)
    ]
    assert stream(3) == stream(3, mates) != stream(4)


def test_a_truncation_sends_no_settings_unless_the_draw_must_change(flat, monkeypatch):
    sequences = [flat.sequence(), flat.sequence(mg.Sampling(temperature=1.0, seed=1))]
    first = [tokens_of(flat, sequence, 1) for sequence in sequences]
    monkeypatch.delattr("mir_graph.runtime.sampling.Choice.rows")
    for sequence in sequences:
        sequence.truncate(0)
    assert [tokens_of(flat, sequence, 1) for sequence in sequences] == first


def test_unseeded_forks_diverge(flat):
    parent = flat.sequence(mg.Sampling(temperature=1.0))
    assert tokens_of(flat, parent.fork(), 8) != tokens_of(flat, parent.fork(), 8)


def test_settings_and_masks_change_between_queued_steps(load):
    model = load()
    sequence, mate = model.sequence(), model.sequence()
    changes = [
        (mg.Sampling(), None),
        (mg.Sampling(), [17]),
        (mg.Sampling(temperature=5.0), np.arange(320) == 301),
        (mg.Sampling(temperature=5.0, top_k=1), None),
        (mg.Sampling(temperature=5.0, top_p=1e-6), None),
        (mg.Sampling(temperature=5.0, min_p=1.0), {4, 5}),
        (mg.Sampling(), None),
    ]
    outputs = []
    for sequence.sampling, allowed in changes:
        sequence.allow(allowed)
        outputs.append(model.step({sequence: [3], mate: [3]}))
    for out, (_, allowed) in zip(outputs, changes, strict=True):
        logits = out.logits.numpy()
        ids = np.arange(320) if allowed is None else np.arange(320)[list(allowed)]
        assert out.tokens.numpy().tolist() == [ids[logits[0, ids].argmax()], logits[1].argmax()]


def test_the_penalty_follows_forks_and_truncation(load):
    model = load()
    parent, history = model.sequence(), list(range(100, 140))
    model.step({parent: history + list(range(100))})
    sequence = parent.fork()
    sequence.truncate(len(history))
    sequence.sampling = mg.Sampling(repetition_penalty=50.0)
    token = 7
    for step in range(40):
        out = model.step({sequence: None if step else [token], parent: [1]})
        history.append(token)
        logits = out.logits.numpy()[0]
        logits[history] = np.where(logits[history] > 0, logits[history] / 50, logits[history] * 50)
        token = int(out.tokens.numpy()[0])
        assert token == logits.argmax()


def test_presence_and_frequency_count_what_follows_the_prompt(load):
    model = load()
    biases = {1: 300, 2: 200, 3: -np.inf}
    sampling = mg.Sampling(presence_penalty=60, frequency_penalty=70, logit_bias=biases)
    sequence = model.sequence(sampling)
    outputs = [model.step({sequence: None if n else [1, 1, 1]}) for n in range(4)]
    assert [out.tokens.numpy()[0] for out in outputs] == [1, 2, 1, 1]
    twin = sequence.fork()
    twin.truncate(3)
    assert model.step({twin: [1], sequence: [1, 1]}).tokens.numpy().tolist() == [2, 1]
    assert [new.token for new in model.generate([1], sampling=sampling, max_tokens=4)] == [
        1,
        2,
        1,
        1,
    ]


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, list])
def test_a_mask_of_zeros_and_ones_is_no_list_of_ids(load, dtype):
    model, mask = load(), (np.arange(320) == 40).astype(int)
    sequence = model.sequence()
    sequence.allow(mask.tolist() if dtype is list else mask.astype(dtype))
    assert model.step({sequence: [3]}).tokens.numpy() == [40]


def test_a_steps_bitmasks_go_up_in_one_copy(load, monkeypatch):
    model, wanted = load("qwen2"), [31, 300, 0, 64]
    sequences = [model.sequence() for _ in wanted]
    [sequence.allow([1]) for sequence in sequences]
    model.step({sequence: [3] for sequence in sequences})
    row = np.zeros(10, np.int32)  # reused, as grammar engines do
    for sequence, token in zip(sequences, wanted, strict=True):
        row[:] = 0
        row.view(np.uint32)[token // 32] = 1 << token % 32
        sequence.allow(bitmask=row)
    backend, copies = model._handle.engine().backend, []
    write = backend.write_rows
    monkeypatch.setattr(backend, "write_rows", lambda *given: copies.append(1) or write(*given))
    assert model.step(dict.fromkeys(sequences)).tokens.numpy().tolist() == wanted
    assert len(copies) == 1
    for bitmask, message in [
        (row[:9], r"int32\[10\]"),
        (np.int32([0] * 9 + [1 << 13]), "no token"),
    ]:
        with pytest.raises(mg.UsageError, match=message):
            sequences[0].allow(bitmask=bitmask)


@pytest.mark.parametrize(
    "sampling", [mg.Sampling(), mg.Sampling(temperature=1, top_p=0.9, repetition_penalty=2, seed=1)]
)
def test_masks_that_go_up_beside_their_step_give_the_same_draws(load, monkeypatch, sampling):
    def draws(late_bytes):
        monkeypatch.setattr(sampler, "_LATE_BYTES", late_bytes)
        model, rng, outputs = load("qwen2", max_step_tokens=8), np.random.default_rng(0), []
        sequences = [model.sequence(sampling) for _ in range(4)]
        inputs = {sequence: [3, 4, 5] for sequence in sequences}  # which take two launches
        for _ in range(6):  # all are queued before any is read
            for sequence in sequences[1:]:
                sequence.allow(rng.choice(model.vocab_size, 5, replace=False))
            outputs.append(model.step(inputs))
            inputs = dict.fromkeys(sequences)
        drawn = [(out.tokens, out.log_probs, out.sampled_log_probs) for out in outputs]
        return np.array(drawn), model.stats.captures

    (early, captures), (late, more_captures) = draws(1 << 30), draws(1)
    np.testing.assert_array_equal(late, early)
    assert more_captures == captures + 1


@pytest.mark.parametrize("late_bytes", [80, 1 << 20])
def test_lent_masks_may_be_rewritten_between_steps(load, monkeypatch, late_bytes):
    monkeypatch.setattr(sampler, "_LATE_BYTES", late_bytes)
    model, rows = load("qwen2"), np.zeros((3, 10), np.int32)
    sequences, queued = [model.sequence() for _ in rows], []
    wanted = [[1, 2, 3], [40, 31, 300], [41, 0, 64], [5, 5, 5], [6, 7, 8], [9, 10, 11]]
    for index, tokens in enumerate(wanted):
        rows[:] = 0
        for sequence, row, token in zip(sequences, rows, tokens, strict=True):
            row.view(np.uint32)[token // 32] = 1 << token % 32
            sequence.allow(bitmask=row, copy=index == 4)
        queued.append(model.step({sequence: [3] for sequence in sequences}).tokens)
    assert [tokens.numpy().tolist() for tokens in queued] == wanted

    fork, first = sequences[0].fork(), sequences[0]
    rows[0] = 0
    rows[0, 0] = 1 << 20
    first.allow([20])  # which its lent row now equals, though the device has not seen it
    assert model.step({first: [3], fork: [3]}).tokens.numpy().tolist() == [20, 9]


def test_masks_in_pinned_rows_are_snapshots(load, monkeypatch):
    monkeypatch.setattr(sampler, "_LATE_BYTES", 80)  # two masks
    model, row = load("qwen2"), np.zeros(10, np.int32)
    a, b, c = sequences = [model.sequence() for _ in range(3)]

    def allow_only(*tokens):
        for sequence, token in zip(sequences, tokens, strict=False):
            row.view(np.uint32)[token // 32] = 1 << token % 32
            sequence.allow(bitmask=row)
            row[:] = 0

    def step(*stepping):
        return model.step({sequence: [3] for sequence in stepping or sequences}).tokens

    for tokens in ([1, 2, 3], [40, 31, 300], [41, 0, 64]):
        allow_only(*tokens)
        assert step().numpy().tolist() == tokens
    assert isinstance(a._track.choice.mask, memoryview)
    with pytest.raises(mg.UsageError, match="no token"):
        a.allow(bitmask=row)
    fork = a.fork()
    allow_only(7, 8)
    b.allow([8])  # equal to its row, which the device has not seen
    assert step(a, fork, b, c).numpy().tolist() == [7, 41, 8, 64]
    allow_only(9)
    assert [new.token for new in model.generate([5], sequences=a, max_tokens=2)] == [9, 9]

    queued = [step() for _ in range(4)]
    queued.clear()  # so that no output is allocated during the stall
    with stalled(model._handle.engine().backend) if model.backend == "cuda" else nullcontext():
        for token in range(10, 14):
            allow_only(token, token + 50, token + 100)
            queued.append(step())
    assert np.array(queued).tolist() == [[t, t + 50, t + 100] for t in range(10, 14)]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": 2},
        {"seed": -1},
        {"repetition_penalty": 0},
        {"presence_penalty": float("inf")},
        {"logit_bias": {"7": 1}},
        {"logit_bias": {7: float("nan")}},
        {"logit_bias": dict.fromkeys(range(449), 1)},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(mg.UsageError, match=f"{next(iter(settings))} must be"):
        mg.Sampling(**settings)


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        ([], "no token"),
        ([320], "outside"),
        ([True], "320 booleans"),
        ([0.5], "list of ids"),
        ([0, 1] * 150, "not a mask of"),
        ([0] * 320, "no token"),
        ([[1], [2, 3]], "equal lengths"),
    ],
)
def test_a_bad_mask_is_refused(tiny, allowed, message):
    with mg.load(tiny(), backend="reference") as model, pytest.raises(mg.UsageError, match=message):
        model.sequence().allow(allowed)
