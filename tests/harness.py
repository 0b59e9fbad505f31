"""Runs hand-built graphs on seeded data, and says where a result is wrong."""

import ctypes
from contextlib import contextmanager

import numpy as np

import mir_graph as mg
from mir_graph.graph.tensor import NUMPY_TYPES, narrow
from mir_graph.planner.plan import ranges_of

BF16_STEP = 2.0**-8


def rounded(values, dtype="bf16"):
    """`values` as a tensor of this type holds them, in float64."""
    return narrow(np.asarray(values, np.float32), NUMPY_TYPES[dtype]).astype(np.float64)


def normal(seed, *shape, scale=1.0, dtype="bf16"):
    return rounded(np.random.default_rng(seed).standard_normal(shape, np.float32) * scale, dtype)


def executor(graph, backend, inputs, **options):
    """An executor that holds `inputs`, with every output poisoned."""
    plan = graph if isinstance(graph, mg.Plan) else mg.plan(graph)
    runner = mg.Executor(plan, backend=backend, **options)
    for name, data in inputs.items():
        runner.write(name, data)
    poison(runner)
    return runner


def poison(runner):
    for name, spec in runner.plan.tensors.items():
        if spec.role == "output":
            shape = spec.largest_shape(ranges_of(runner.plan))
            runner.write(name, np.full(shape, -12345 if spec.dtype == "int32" else np.nan))


def run(graph, backend, inputs, output="out", **values):
    with executor(graph, backend, inputs) as runner:
        runner.launch(values)
        return runner.read(output)


def assert_close(actual, expected, steps=2):
    """Each element is within `steps` bf16 steps of its own size, or of its row's typical size."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    typical = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    wrong = ~(abs(actual - expected) <= steps * BF16_STEP * np.maximum(abs(expected), typical))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} are wrong; the first, at {first}, is "
            f"{actual[first]} and should be {expected[first]}"
        )


def assert_first_rows(runner, counts, expected, steps=2):
    """At each count of tokens, the outputs begin as `expected`, and later rows are not written."""
    for tokens in counts:
        poison(runner)
        runner.launch(tokens=tokens)
        runner.rebind(tokens=max(counts))
        for name, whole in expected.items():
            out = runner.read(name).astype(np.float32)
            assert_close(out[:tokens], whole[:tokens], steps)
            assert np.isnan(out[tokens:]).all()


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def kernels_of(plan, regime=0):
    return [launch.kernel.name for launch in plan.regimes[regime].launches if launch]


@contextmanager
def stalled(backend):
    """Holds back everything queued on a CUDA backend's stream until the block ends."""
    from cuda.bindings import driver as cu

    from mir_graph.backends.cuda.driver import check

    with backend.active:
        address = int(check(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        gate = ctypes.c_uint32.from_address(address)
        gate.value = 0
        check(cu.cuStreamWaitValue32(backend.stream, address, 1, 0))
    try:
        yield
    finally:
        gate.value = 1
        with backend.active:
            backend.synchronize()
            check(cu.cuMemFreeHost(address))
