import gc
import json
import threading

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.runtime import sharing
from mir_graph.runtime.pool_size import DRIVER_BYTES
from tests.harness import assert_close, assert_same_bits, stalled
from tests.oracle import relative_errors
from tests.runtime.judge import on_reference
from tests.tiny import oracle, tiny_weights, write_tiny

TRUTH = oracle("llama")
TOKENS = TRUTH.tokens
WORST = 3 * TRUTH.bf16_errors.max()


def assert_at(logits, positions):
    """Rows of logits are those of the recorded tokens at these positions."""
    assert relative_errors(np.asarray(logits), TRUTH.logits[positions]).max() <= WORST


@pytest.mark.parametrize("max_step_tokens", [2048, 8])
def test_a_ragged_step_answers_in_the_order_of_its_mapping(load, max_step_tokens):
    model = load(max_step_tokens=max_step_tokens)
    a, b, c = (model.sequence() for _ in range(3))
    first = model.step({b: TOKENS[:20], a: TOKENS[:1], c: TOKENS[:3]})
    second = model.step(
        {c: TOKENS[3:12], b: TOKENS[20:21], a: TOKENS[1:7]}, logits="all", hidden=True
    )
    third = model.step({a: TOKENS[7:8], c: TOKENS[12:13]}, hidden=True)
    assert_at(first.logits, [19, 0, 2])
    assert_at(second.logits, [*range(3, 12), 20, *range(1, 7)])
    assert_at(third.logits, [7, 12])
    assert (len(a), len(b), len(c)) == (8, 21, 13)

    head = tiny_weights("llama")["model.embed_tokens.weight"].astype(float)
    for out, last in ((first, [0, 1, 2]), (second, [8, 9, 15]), (third, [0, 1])):
        logits = out.logits.numpy().astype(float)
        np.testing.assert_array_equal(out.tokens.numpy(), logits[last].argmax(1))
        expected = logits[last].max(1) - np.log(np.exp(logits[last]).sum(1))
        np.testing.assert_allclose(out.log_probs.numpy(), expected, atol=1e-4)
        if out is not first:
            assert_close(out.hidden.numpy().astype(float) @ head.T, logits, 4)
    with pytest.raises(mg.UsageError, match="hidden=True"):
        _ = first.hidden


def test_a_number_keeps_the_logits_of_each_sequences_last_tokens(load):
    model = load(max_step_tokens=8)
    a, b = model.sequence(), model.sequence()
    out = model.step({a: TOKENS[:20], b: TOKENS[:2]}, logits=3, top_log_probs=1)
    assert_at(out.logits, [17, 18, 19, 0, 1])
    best = out.logits.numpy()[[2, 4]].argmax(1).tolist()
    assert out.tokens.numpy().tolist() == out.top_tokens.numpy()[:, 0].tolist() == best
    for options, message in [({"logits": 0}, "positive"), ({"logits": 2, "hidden": True}, "every")]:
        with pytest.raises(mg.UsageError, match=message):
            model.step({a: [1]}, **options)


def test_one_graph_serves_every_batch_size_up_to_256(load):
    model = load(max_batch=256, max_context=64)
    sequences = [model.sequence() for _ in range(256)]
    for size in (256, 1, 2, 16, 17, 32, 33, 64, 65, 128, 129, 255, 3, 1):
        positions = [len(sequence) for sequence in sequences[:size]]
        out = model.step({s: [TOKENS[at]] for s, at in zip(sequences, positions, strict=False)})
        assert_at(out.logits, positions)
    assert model.stats.captures == 1


def test_a_steady_step_rebinds_at_most_three_nodes(load):
    model = load()
    sequence = model.sequence()
    model.step({sequence: [1]})
    memory = model._handle.engine().backend
    out = [model.step({sequence: None}) for _ in range(2)][-1]
    before, allocated = model.stats.rebinds, memory.allocated_bytes
    for _ in range(40):
        out = model.step({sequence: None})
    assert 40 <= model.stats.rebinds - before <= 3 * 40
    assert memory.allocated_bytes == allocated
    assert out.tokens.shape == (1,)


@pytest.mark.usefixtures("arenas")
def test_a_change_of_batch_size_rebinds_one_node_a_layer(tmp_path, backend):
    def rebinds(layers, before, after):
        folder = write_tiny("llama", tmp_path / str(layers), num_hidden_layers=layers)
        with mg.load(folder, backend=backend, max_batch=40, max_context=16) as model:
            sequences = [model.sequence() for _ in range(40)]
            for size in (after, before, after):
                start = model.stats.rebinds
                model.step({sequence: [1] for sequence in sequences[:size]})
            return model.stats.rebinds - start

    assert rebinds(2, 9, 10) - rebinds(1, 9, 10) == 1  # attention's grid
    assert rebinds(2, 32, 33) - rebinds(1, 32, 33) == 5  # and the kernels of the projections


def test_none_feeds_the_sampled_token_to_forks_too(load):
    model = load()
    a, b = model.sequence(), model.sequence()
    token = int(model.step({a: TOKENS[:9], b: TOKENS[:9]}).tokens.numpy()[0])
    logits = model.step({a: None, b: [token], a.fork(): None}).logits.numpy()
    assert_close(logits[[0, 2]], logits[[1, 1]], 1)


def test_a_fork_shares_pages_until_it_writes(load):
    model = load(kv_tokens=64)
    a = model.sequence()
    model.step({a: TOKENS[:20]})
    b = a.fork()
    assert model.free_kv_tokens == 32
    b.truncate(10)
    model.step({b: [5] * 4})
    assert model.free_kv_tokens == 16
    c = a.fork()
    out = model.step({a: TOKENS[20:22], c: [7, 7]}, logits="all")  # one of the two copies the page
    assert_at(out.logits.numpy()[:2], [20, 21])
    assert_at(model.step({a: TOKENS[22:23]}).logits, [22])
    a.close(), b.close()
    del c
    assert model.free_kv_tokens == 64


def test_forks_in_a_large_batch_read_their_prefix_together(load, monkeypatch):
    monkeypatch.setattr(sharing, "_LEAST_PAGES", 1)
    monkeypatch.setattr(sharing, "_LEAST_SAVED_TOKENS", 1)
    model = load(max_batch=256, max_context=64)
    parent, other = model.sequence(), model.sequence()
    model.step({parent: TOKENS[:20], other: TOKENS[:3]})
    feeds = {parent.fork(): TOKENS[20:21] for _ in range(20)} | {other: TOKENS[3:4]}
    assert_at(model.step(feeds).logits, [20] * 20 + [3])
    bindings = model._handle.engine().decode.bindings
    assert bindings.values["shared_tokens"] == 16
    assert_at(model.step({other: TOKENS[4:5]}).logits, [4])
    assert bindings.values["shared_tokens"] == 0


def test_a_refused_step_changes_nothing(load):
    model, other = load(max_batch=2, max_context=40, kv_tokens=48), load()
    a, b, closed = (model.sequence() for _ in range(3))
    closed.close()
    model.step({a: TOKENS[:16]})
    refusals = [
        ({b: [320]}, mg.UsageError, "token id 320 is outside the vocabulary"),
        ({b: [3, -1]}, mg.UsageError, "token id -1"),
        ({b: []}, mg.UsageError, "no tokens"),
        ({b: [1.5]}, mg.UsageError, "integer ids"),
        ({b: "text"}, mg.UsageError, "integer ids"),
        ({b: None}, mg.UsageError, "has none"),
        ({b: [1] * 41}, mg.UsageError, "max_context is 40"),
        ({closed: [1]}, mg.UsageError, "closed sequence"),
        ({other.sequence(): [1]}, mg.UsageError, "another model"),
        ({b: [1], model.sequence(): [1]}, mg.UsageError, "1 to 2 sequences"),
        ({b: [1] * 17}, mg.PoolExhaustedError, "needs 3 more KV page"),
    ]
    for inputs, error, message in refusals:
        with pytest.raises(error, match=message):
            model.step({a: [9], **inputs})
        assert (len(a), len(b), model.free_kv_tokens) == (16, 0, 32)
    assert_at(model.step({a: TOKENS[16:17], b: TOKENS[:5]}).logits, [16, 4])


def test_sequences_are_limited_and_checked(load):
    model = load(max_sequences=2)
    a, b = model.sequence(), model.sequence()
    with pytest.raises(mg.PoolExhaustedError, match="max_sequences"):
        a.fork()
    b.close()
    model.step({a.fork(): [1, 2]})
    with pytest.raises(mg.UsageError, match="cannot be cut to 1"):
        a.truncate(1)
    with pytest.raises(mg.UsageError, match="sequence is closed"):
        b.fork()


def test_outputs_stay_right_however_many_steps_follow(load):
    model = load()
    sequence = model.sequence()
    outputs = [model.step({sequence: [token]}) for token in TOKENS]
    TRUTH.check(np.concatenate([out.logits.numpy() for out in outputs]))


def test_close_frees_everything_but_held_outputs(load):
    model = load()
    memory, sequence = model._handle.engine().backend, model.sequence()
    logits = model.step({sequence: TOKENS[:4]}).logits
    model.step({sequence: [1]})
    model.close()
    assert 0 < memory.allocated_bytes < 4096
    assert_at(logits, [3])
    del logits
    assert memory.allocated_bytes == 0
    with pytest.raises(mg.UsageError, match="model is closed"):
        model.step({sequence: [1]})


def test_threads_take_turns(load):
    model, results = load(), {}

    def work(name):
        with model.sequence() as sequence:
            results[name] = [model.step({sequence: [token]}).logits.numpy() for token in TOKENS]

    threads = [threading.Thread(target=work, args=(name,)) for name in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for name in range(3):
        TRUTH.check(np.concatenate(results[name]))


@pytest.mark.filterwarnings("ignore:max_context is")
@pytest.mark.parametrize("max_step_tokens", [16, 32768])
@on_reference
def test_the_pool_takes_its_share_of_what_the_arenas_leave(load, monkeypatch, max_step_tokens):
    options = {"max_step_tokens": max_step_tokens, "max_context": 256, "max_sequences": 1024}
    backend = load(kv_tokens=16, **options)._handle.engine().backend
    fixed, room, page = backend.allocated_bytes, 64 << 20, 2 * 2 * 16 * 2 * 64 * 2
    monkeypatch.setattr(type(backend), "free_bytes", lambda self: DRIVER_BYTES + fixed + room)
    pages = load(kv_memory_fraction=0.5, **options).free_kv_tokens // 16
    assert 0.48 * room < pages * page < 0.52 * room
    assert 0.88 * room < load(max_batch=16, **options | {"max_context": 8192}).free_kv_tokens * 1024
    monkeypatch.setattr(type(backend), "free_bytes", lambda self: DRIVER_BYTES + fixed // 2)
    with pytest.raises(mg.OutOfMemoryError, match="lower max_step_tokens"):
        load(**options)


@pytest.mark.filterwarnings("ignore:max_context is")
def test_the_stated_maximums_are_accepted(tiny):
    with mg.load(tiny(), backend="reference", max_context=2**30, kv_tokens=64) as model:
        assert_at(model.step({model.sequence(): TOKENS[:20]}).logits, [19])
    for limits in ({"max_context": 2**30}, {"kv_tokens": 2**31 - 1}):
        report = json.loads(mg.inspection.inspect(tiny(), **limits).json())
        assert report["memory"]["kv_tokens"] > 2**28


@pytest.mark.gpu
def test_queued_steps_each_see_their_own_input(tiny):
    with mg.load(tiny(), backend="cuda", max_batch=64, max_context=2048) as model:
        model.wait_for_kernels()  # loading one would wait for the stalled stream

        def queue():
            sequences = [model.sequence() for _ in range(40)]
            outputs = [model.step(dict.fromkeys(sequences, TOKENS[:32]))]  # too long to go by value
            outputs.append(model.step({model.sequence(): [7] * 1500}))
            return outputs + [model.step({s: [TOKENS[32]]}) for s in sequences]

        expected = [out.logits.numpy() for out in queue()]
        gc.collect()  # freeing memory waits for the GPU, which must not happen while it is stalled
        with stalled(model._handle.engine().backend):
            outputs = queue()
        for out, logits in zip(outputs, expected, strict=True):
            assert_same_bits(out.logits.numpy(), logits)
        assert_at(expected[0], [31] * 40)


def test_a_long_decode_takes_no_capture_and_equals_the_eager_twin(load, backend):
    """It crosses pages and the split threshold; on a GPU it runs for 4,000 steps."""
    steps = 4000 if backend == "cuda" else 30
    models = [load(max_context=4600, max_batch=1, eager=eager) for eager in (False, True)]
    sequences = [model.sequence(mg.Sampling(temperature=1.0, seed=1)) for model in models]
    for step in range(steps):
        tokens = [[1], [3] * 490][step] if step < 2 else None
        ours, twin = (m.step({s: tokens}) for m, s in zip(models, sequences, strict=True))
        assert_same_bits(ours.logits.numpy(), twin.logits.numpy())
    assert [model.stats.captures for model in models] == [2, 0]
