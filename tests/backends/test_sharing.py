"""A process that also captures CUDA graphs of its own, or forks."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest

import mir_graph as mg

PROMPT = [1, 2, 3]
CALLS = (
    "cuDeviceGet",
    "cuDevicePrimaryCtxRetain",
    "cuCtxPushCurrent",
    "cuThreadExchangeStreamCaptureMode",
)


def small_model(tiny, **options):
    return mg.load(tiny(), backend="cuda", max_batch=2, max_step_tokens=8, **options)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@contextmanager
def capturing(torch, stream=None):
    """The block runs in the middle of a capture, which must still replay afterwards."""
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph, stream=stream):
        total += 1
        yield
        total *= 3
    graph.replay()
    assert total.item() == 3


def used_model(torch, tiny, reader, **options):
    """A model whose outputs were lent to the stream `reader`."""
    model = small_model(tiny, **options)
    with torch.cuda.stream(reader):
        torch.from_dlpack(model.step({model.sequence(): PROMPT}).logits).sum()
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("captured", ["another", "the reader's", "the model's"])
def test_a_model_that_is_dropped_during_a_capture_leaves_it_intact(torch, tiny, captured):
    streams = {name: torch.cuda.Stream() for name in ("another", "the reader's", "the model's")}
    model = used_model(torch, tiny, streams["the reader's"], stream=streams["the model's"])
    backend = model._handle.engine().backend
    with capturing(torch, streams[captured]):
        model.close()
        del model
        gc.collect()
    with backend.active:
        backend.free_bytes()
    assert backend.allocated_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("threaded", [False, True])
def test_a_model_loads_and_steps_during_a_capture(torch, tiny, threaded):
    def tokens(model):
        return [new.token for new in model.generate(PROMPT, max_tokens=8)]

    def work():
        with small_model(tiny) as other:
            return tokens(model), tokens(other)

    with used_model(torch, tiny, torch.cuda.Stream()) as model, ThreadPoolExecutor() as pool:
        with capturing(torch):
            during = pool.submit(work).result() if threaded else work()
        assert during == (tokens(model),) * 2


@pytest.mark.gpu
@pytest.mark.parametrize("callers_stream", [False, True])
@pytest.mark.parametrize("batch", [1, 256])
def test_repeated_steps_leave_a_capture_intact(torch, tiny, callers_stream, batch):
    """They allocate outputs, since all are held. The large batch also waits for pinned memory."""
    limits = {"max_batch": batch, "max_step_tokens": 256, "max_context": 208}
    stream = torch.cuda.Stream() if callers_stream else None

    def decoded(model, during):
        sequences = [model.sequence() for _ in range(batch)]
        model.step({sequence: [1] for sequence in sequences})
        with during:
            return [model.step(dict.fromkeys(sequences)) for _ in range(200)]

    with mg.load(tiny(), backend="cuda", stream=stream, kv_tokens=416 * batch, **limits) as model:
        inside, outside = (decoded(model, each) for each in (capturing(torch), nullcontext()))
        for ours, wanted in zip(inside, outside, strict=True):
            assert ours.tokens.numpy().tolist() == wanted.tokens.numpy().tolist()


@pytest.mark.gpu
def test_an_output_can_be_handed_to_a_capture(torch, tiny):
    with small_model(tiny) as model:
        out = model.step({model.sequence(): PROMPT})
        with capturing(torch):
            best = torch.from_dlpack(out.logits).argmax(-1)
        assert best.tolist() == out.tokens.numpy().tolist()


@pytest.mark.gpu
def test_a_step_on_a_stream_that_is_being_captured_is_refused(torch, tiny):
    stream = torch.cuda.Stream()
    with small_model(tiny, stream=stream) as model:
        sequence = model.sequence()
        with capturing(torch, stream), pytest.raises(mg.UsageError, match="being captured"):
            model.step({sequence: PROMPT})
        model.step({sequence: PROMPT})
        assert len(sequence) == len(PROMPT)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("action", ["step", "load"])
def test_a_forked_child_is_told_to_spawn(tiny, tmp_path, action):
    with small_model(tiny) as model:
        sequence = model.sequence()
        if (child := os.fork()) == 0:
            try:
                model.step({sequence: PROMPT}) if action == "step" else small_model(tiny)
            except mg.DeviceError as error:
                (tmp_path / "error").write_text(str(error))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert 'get_context("spawn")' in (tmp_path / "error").read_text()
        model.step({sequence: PROMPT}).tokens.numpy()


@pytest.mark.parametrize("code", [226, 700, 721, 810, 911])
def test_an_error_that_loses_the_gpu_is_fatal_once(monkeypatch, code):
    driver = pytest.importorskip("mir_graph.backends.cuda.driver")
    monkeypatch.setattr(driver, "_lost", [])
    monkeypatch.setattr(driver.cu, "cuGetErrorString", lambda status: (0, b"it failed"))
    assert "restart it" in str(driver.fail(driver.cu.CUresult(code)))
    assert "lost earlier" in str(driver.fail(driver.cu.CUresult(code)))


def test_a_release_lets_go_of_what_it_held_without_the_collector(monkeypatch):
    driver = pytest.importorskip("mir_graph.backends.cuda.driver")
    monkeypatch.setattr(driver, "cu", Mock(**{f"{name}.return_value": (0, 1) for name in CALLS}))
    context, owner, held, ready = driver.PrimaryContext(0), set(), set(), []
    context.release_with(owner, len, held, once=lambda: bool(ready))
    held = weakref.ref(held)
    del owner
    context.release_postponed()
    assert held() is not None
    ready.append(True)
    context.release_postponed()
    assert held() is None
