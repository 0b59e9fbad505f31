"""New weights for a loaded model, and its sleep."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import mir_graph as mg
from mir_graph.graph.tensor import NUMPY_TYPES
from mir_graph.weights import Weights
from tests.backends.test_dlpack import Producer
from tests.harness import assert_same_bits
from tests.tiny import oracle
from tests.tiny_vision import picture

SMALL = {"max_batch": 2, "max_step_tokens": 8}
PROMPT = list(range(3, 40))


def logits(model, ids=PROMPT):
    with model.sequence() as sequence:
        return model.step({sequence: ids}).logits.numpy()


def on_device(backend, array, dtype="float32"):
    """As a trainer holds it: in the backend's memory, and known only through DLPack."""
    graph = mg.Graph()
    graph.output("y", mg.ops.gelu(graph.input("x", (1, 8))))
    graph.input("held", array.shape, dtype)
    with mg.Executor(mg.plan(graph), backend=backend) as executor:
        executor.write("held", array)
        return Producer(executor.array("held"))


def trained(folder, target):
    """Other values for all the weights of a checkpoint, and a copy of it that has those."""
    rng, stored = np.random.default_rng(0), Weights(folder)
    new = {
        name: (array * rng.uniform(0.5, 1.5, array.shape)).astype(NUMPY_TYPES["bf16"])
        for name, array in stored.items()
    }
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(new, target / "model.safetensors")
    return new


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", None),
        ("llama", "bf16"),
        ("llama", "float32"),
        ("phi3", "bf16"),
        ("gpt_oss", "float32"),
        ("qwen3_moe", "bf16"),
        ("qwen3_5", "float32"),
    ],
)
def test_an_updated_model_is_the_one_that_those_weights_load_as(
    load, backend, tiny, tmp_path, name, dtype
):
    new = trained(tiny(name), tmp_path / "trained")
    if dtype:
        new = {key: on_device(backend, array, dtype) for key, array in new.items()}
    model = load(name, **SMALL)
    sequence = model.sequence()
    before = model.step({sequence: PROMPT}).logits.numpy()
    token = int(model.step({sequence: [5]}).tokens.numpy()[0])
    queued, captures = model.step({model.sequence(): PROMPT}), model.stats.captures

    model.update_weights(new.items())
    with mg.load(tmp_path / "trained", backend=backend, max_context=256, **SMALL) as fresh:
        assert_same_bits(logits(model), logits(fresh))
        with fresh.sequence() as twin:
            fresh.step({twin: [*PROMPT, 5]})
            expected = fresh.step({twin: [token]}).logits.numpy()
    assert_same_bits(model.step({sequence: None}).logits.numpy(), expected)
    assert_same_bits(queued.logits.numpy(), before)
    assert not np.allclose(logits(model), before, atol=0.05)
    assert model.stats.captures == captures


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_transposed_array_on_the_device_is_rounded_as_on_the_host(load, backend, tiny, dtype):
    name = "model.layers.0.mlp.up_proj.weight"
    rows, columns = Weights(tiny())[name].shape
    values = np.random.default_rng(0).normal(0, 0.1, (columns, rows)).astype(dtype)

    def transpose(tensor, _):
        tensor.shape[0], tensor.shape[1] = rows, columns
        tensor.strides[0], tensor.strides[1] = 1, rows

    ours, theirs = load(**SMALL), load(**SMALL)
    ours.update_weights({name: Producer(on_device(backend, values, dtype).array, transpose)})
    theirs.update_weights({name: values.T})
    assert_same_bits(logits(ours), logits(theirs))


def test_logits_after_an_update_meet_the_accuracy_rule(load, tiny, tmp_path):
    model, truth = load(**SMALL), oracle("llama")
    for weights, passes in (trained(tiny(), tmp_path / "new"), False), (Weights(tiny()), True):
        model.update_weights(weights.items())
        output = model.step({model.sequence(): truth.tokens}, logits="all")
        assert truth.passes(output.logits.numpy()) == passes


def test_one_expert_can_be_replaced(tiny):
    name = "model.layers.0.mlp.experts.1.down_proj.weight"
    new = {name: 3 * Weights(tiny("qwen3_moe"))[name]}
    used, unused = (mg.load(tiny("qwen3_moe"), backend="reference") for _ in range(2))
    before = logits(used)
    for model in (used, unused):
        model.update_weights(new)
    assert_same_bits(logits(used), logits(unused))
    assert not np.array_equal(logits(used), before)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model.nrom.weight": np.ones(4)}, "no weight named 'model.nrom.weight'"),
        ({"model.layers.1.input_layernorm.weight": np.ones(3)}, r"has shape \[3\], expected"),
        ({"model.layers.1.input_layernorm.weight": [[1], [2, 3]]}, "equal lengths"),
        ({"model.layers.1.input_layernorm.weight": np.ones(3, int)}, "is int64, expected"),
        ({7: np.ones(3)}, "arrays by name"),
    ],
)
def test_a_refused_update_changes_nothing(tiny, bad, message):
    with mg.load(tiny(), backend="reference") as model:
        before = logits(model)
        with pytest.raises(mg.UsageError, match=message):
            model.update_weights(
                {"model.norm.weight": 0 * Weights(tiny())["model.norm.weight"], **bad}
            )
        assert model.sequence().reuse(PROMPT) == 32
        assert_same_bits(logits(model), before)


def test_a_tied_head_must_equal_the_embedding(tiny):
    table = Weights(tiny("gemma2"))["model.embed_tokens.weight"]
    shared = on_device("reference", 2 * table)
    with mg.load(tiny("gemma2"), backend="reference") as model:
        model.update_weights({"model.embed_tokens.weight": shared, "lm_head.weight": shared})
        with pytest.raises(mg.UsageError, match="differ, but are one weight"):
            model.update_weights({"model.embed_tokens.weight": shared, "lm_head.weight": table})


def test_a_paused_stream_goes_on_under_the_new_weights(tiny, tmp_path):
    new = trained(tiny(), tmp_path / "trained")
    options = {"max_tokens": 8, "ignore_eos": True}
    with mg.load(tiny(), backend="reference") as model:
        stream = model.generate(PROMPT, **options)
        first = [next(stream).token for _ in range(3)]
        model.update_weights(new)
        rest = [each.token for each in stream]
    with mg.load(tmp_path / "trained", backend="reference") as fresh:
        assert rest == [each.token for each in fresh.generate(PROMPT + first, **options)][:5]


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5"])
@pytest.mark.usefixtures("arenas")
def test_a_model_wakes_as_it_was_and_leaks_nothing(load, name):
    model, twin = load(name, **SMALL), load(name, **SMALL)
    memory = model._handle.engine().backend
    sampling = mg.Sampling(temperature=1, repetition_penalty=1.2, seed=1)
    ours, theirs = model.sequence(sampling), twin.sequence(sampling)
    for each, sequence in ((model, ours), (twin, theirs)):
        sequence.allow(range(10, 20))
        each.step({sequence: PROMPT})
        each.step({sequence: None}, top_log_probs=2, hidden=True)
    kept, before = model.step({model.sequence(): PROMPT}).logits, logits(model)
    awake, captures, asleep = memory.allocated_bytes, model.stats.captures, []
    for _ in range(3):
        model.sleep()
        model.sleep()
        asleep.append(memory.allocated_bytes)
        with pytest.raises(mg.UsageError, match=r"call wake\(\)"):
            model.step({ours: None})
        model.wake()
        model.wake()
        assert_same_bits(logits(model), before)
        outputs = [m.step({s: None}, top_log_probs=2) for m, s in ((model, ours), (twin, theirs))]
        assert outputs[0].tokens.numpy() == outputs[1].tokens.numpy()
        del outputs
    assert_same_bits(kept.numpy(), before)
    assert model.stats.captures == captures
    assert asleep[-2] == asleep[-1]
    weights = sum(
        s.bytes_at({}) for s in model.plans["decode"].tensors.values() if s.role == "weight"
    )
    assert asleep.pop() < awake - weights
    model.sleep()
    ours.close()
    model.close()
    del kept
    assert memory.allocated_bytes == 0


def test_a_model_stays_asleep_if_memory_is_short(tiny, monkeypatch):
    def short(region):
        raise mg.OutOfMemoryError("no room")

    with mg.load(tiny(), backend="reference") as model:
        before = logits(model)
        model.sleep()
        with monkeypatch.context() as patch:
            patch.setattr("mir_graph.backends.reference._HostRegion.map", short)
            with pytest.raises(mg.OutOfMemoryError):
                model.wake()
        with pytest.raises(mg.UsageError, match="asleep"):
            model.update_weights({})
        model.wake()
        assert_same_bits(logits(model), before)


def test_an_images_features_are_computed_again(tiny, tmp_path):
    new = trained(tiny("idefics3"), tmp_path / "trained")
    with mg.load(tiny("idefics3"), backend="reference") as model:
        ids = model.encode("What is this?", images=picture(40, 40))
        logits(model, ids)
        model.update_weights(new)
        with mg.load(tmp_path / "trained", backend="reference") as fresh:
            assert_same_bits(logits(model, ids), logits(fresh, ids))
