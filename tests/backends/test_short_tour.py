"""A few steps that reach every kernel of a dense model: short enough for racecheck."""

import numpy as np
import pytest

import mir_graph as mg
from tests.oracle import WORST_RATIO, relative_errors
from tests.tiny import oracle, write_tiny


def tour(folder, backend, kv_dtype):
    split = mg.ops.SplitKV(partition_tokens=64, threshold_tokens=100)
    with mg.load(
        folder, backend=backend, kv_dtype=kv_dtype, max_context=256, split_kv=split
    ) as model:
        a, b = model.sequence(), model.sequence()
        outputs = [model.step({a: range(130), b: [3, 4]}), model.step({a: [5]})]
        c = a.fork()
        c.sampling = mg.Sampling(temperature=1.0, top_k=9, top_p=0.9, repetition_penalty=1.2)
        outputs += [model.step({a: [6], b: [7], c: [8]}, hidden=True), model.step({a: [1, 2]})]
        return np.concatenate([output.logits.numpy() for output in outputs])


@pytest.mark.parametrize(("name", "kv_dtype"), [("llama", "bf16"), ("qwen3", "fp8")])
def test_the_gpu_agrees_with_the_reference(gpu_backend, tmp_path, name, kv_dtype):
    # This width is enough for projections to split K.
    folder = write_tiny(name, tmp_path, num_hidden_layers=1, intermediate_size=512)
    errors = relative_errors(
        tour(folder, gpu_backend, kv_dtype), tour(folder, "reference", kv_dtype)
    )
    assert errors.max() <= WORST_RATIO * oracle(name, kv_dtype).bf16_errors.max()
