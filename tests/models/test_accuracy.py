"""Logits against transformers, by the accuracy rule in tests/oracle.py."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mir_graph as mg
from tests.tiny import TINY, oracle, tiny_weights, write_tiny


def logits_in_pieces(model, tokens, sizes):
    ends = np.cumsum(sizes)
    with model.sequence() as sequence:
        outputs = [
            model.step({sequence: piece}, logits="all") for piece in np.split(tokens, ends[:-1])
        ]
    return np.concatenate([output.logits.numpy() for output in outputs])


def check_every_path(model, truth):
    """As one prompt, token by token, and as a mix."""
    count = len(truth.tokens)
    for sizes in ([count], [1] * count, [5, 1, 1, 18, count - 25]):
        truth.check(logits_in_pieces(model, np.array(truth.tokens), sizes))
    assert model.stats.captures == 2


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("name", TINY)
def test_tiny_models(load, name, kv_dtype):
    check_every_path(load(name, kv_dtype=kv_dtype), oracle(name, kv_dtype))


def test_with_split_kv_and_a_step_cut_into_launches(load):
    split = mg.ops.SplitKV(partition_tokens=8, threshold_tokens=12)
    check_every_path(load("qwen2", split_kv=split, max_step_tokens=10), oracle("qwen2"))


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", {"rope_scaling": None}),
        ("llama", {"rope_theta": 20000.0}),
        ("llama-linear", {"attention_bias": False}),
        ("mistral", {"sliding_window": 12}),
        ("qwen2", {"use_sliding_window": False}),
    ],
)
def test_the_rule_catches_a_wrong_setting(tmp_path, name, mistake):
    truth = oracle(name)
    with mg.load(write_tiny(name, tmp_path, **mistake), backend="reference") as model:
        assert not truth.passes(logits_in_pieces(model, np.array(truth.tokens), [48]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_other_weight_types_load(backend, tmp_path, dtype):
    weights = {name: array.astype(dtype) for name, array in tiny_weights("llama").items()}
    save_file(weights, write_tiny("llama", tmp_path) / "model.safetensors")
    with mg.load(tmp_path, backend=backend) as model:
        oracle("llama").check(logits_in_pieces(model, np.array(oracle("llama").tokens), [48]))


def test_weights_of_an_integer_type_are_refused(tmp_path):
    weights = tiny_weights("llama")
    weights["model.norm.weight"] = (
        weights["model.norm.weight"].view(ml_dtypes.bfloat16).astype(np.int8)
    )
    save_file(weights, write_tiny("llama", tmp_path) / "model.safetensors")
    with pytest.raises(mg.CheckpointError, match=r"model\.norm\.weight is int8"):
        mg.load(tmp_path, backend="reference")
