"""The driver API with checked calls, and the handles that the backend owns."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.errors import DeviceError, DeviceLostEarlierError, OutOfMemoryError, UsageError
from mir_graph.planner.device import Device

_MIN_DRIVER = 13000
# After one of these the process's context is lost for good.
_FATAL = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_lost: list[str] = []


def fail(status: Any, doing: str = "") -> DeviceError:
    text = cu.cuGetErrorString(status)[1]
    message = f"{status.name} ({text.decode() if text else 'no description'}){doing}"
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemoryError(f"the GPU is out of memory{doing}")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # we call nothing before cuInit
        message += (
            ". CUDA does not work in a process that was forked after its parent used it: start "
            'workers with multiprocessing.get_context("spawn"), and load the model in each'
        )
    if int(status) in _FATAL:
        if _lost:
            return DeviceLostEarlierError(f"the GPU was lost earlier, to {_lost[0]}")
        _lost.append(status.name)
        message = f"fatal: {message}. The process cannot use this GPU again; restart it"
    return DeviceError(message)


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned besides its status."""
    if result[0]:
        raise fail(result[0])
    return result[1] if len(result) == 2 else result[1:]


@cache
def missing_gpu() -> str | None:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):  # the driver's library is not there
        return "no NVIDIA driver was found"
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return "the NVIDIA driver sees no GPU"
    if status:
        raise fail(status, " while starting the driver")
    return None


def describe(index: int) -> Device:
    count = check(cu.cuDeviceGetCount())
    if not isinstance(index, int) or not 0 <= index < count:
        raise UsageError(f"device must be the index of one of the {count} GPUs, not {index!r}")
    handle = check(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(which, handle)))

    device = Device(
        name=check(cu.cuDeviceGetName(128, handle)).split(b"\0")[0].decode(),
        architecture=10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory_bytes=check(cu.cuDeviceTotalMem(handle)),
        bandwidth=250.0 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH"),
    )
    if device.architecture < 80:
        raise DeviceError(
            f"{device.name} is sm_{device.architecture}; the kernels need sm_80 or later"
        )
    if (version := check(cu.cuDriverGetVersion())) < _MIN_DRIVER:
        raise DeviceError(
            f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}, and the kernels "
            "need CUDA 13: install driver 580 or later"
        )
    return device


class _CaptureModes(threading.local):
    def __init__(self) -> None:
        self.outer: list[Any] = []


class Current:
    """Entering makes a context current in this thread, and leaving restores the one before."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def __enter__(self) -> None:
        if status := cu.cuCtxPushCurrent(self.handle)[0]:
            raise fail(status)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()


class PrimaryContext(Current):
    """A device's primary context, which PyTorch and CuPy use too.

    Inside, the thread's capture mode is relaxed. In the default mode, an allocation or a wait of
    ours would invalidate a graph that the caller is capturing, even on another thread.
    """

    def __init__(self, index: int) -> None:
        super().__init__(check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index)))))
        self.index = index
        self._modes = _CaptureModes()
        self._postponed: deque[Callable[[], None]] = deque()

    def __enter__(self) -> None:
        Current.__enter__(self)
        self._modes.outer.append(cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1])

    def __exit__(self, *_: object) -> None:
        if (mode := self._modes.outer.pop()) is not None:  # None from a GPU that is lost
            cu.cuThreadExchangeStreamCaptureMode(mode)
        Current.__exit__(self)

    def new_stream(self, owner: object, flags: Any) -> Any:
        stream = check(cu.cuStreamCreate(flags))
        self.release_with(owner, cu.cuStreamDestroy, stream)
        return stream

    def release_with(
        self,
        owner: object,
        release: Callable[..., Any],
        *arguments: Any,
        once: Callable[[], bool] = lambda: True,
    ) -> None:
        """Calls `release` when `owner` is dropped, or postpones it until `once` is true.

        At exit the driver cleans up for itself.
        """
        weakref.finalize(owner, self._attempt, partial(release, *arguments), once).atexit = False

    def _attempt(self, release: Callable[[], Any], once: Callable[[], bool]) -> None:
        # Nobody could catch an error raised here, and a forked child has nothing to release.
        with suppress(DeviceError), self:
            if once():
                release()
            else:
                self._postponed.append(partial(self._attempt, release, once))

    def release_postponed(self) -> None:
        with suppress(IndexError):  # another thread may be at it too
            for _ in range(len(self._postponed)):
                self._postponed.popleft()()


@cache
def context_of(index: int) -> PrimaryContext:
    """Kept for the life of the process, since making a context takes a good part of a second."""
    return PrimaryContext(index)


class CudaEvent:
    def __init__(self, context: PrimaryContext, stream: Any) -> None:
        self.handle = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._stream = stream
        context.release_with(self, cu.cuEventDestroy, self.handle)

    def record(self) -> None:
        if status := cu.cuEventRecord(self.handle, self._stream)[0]:
            raise fail(status)

    def wait(self) -> None:
        check(cu.cuEventSynchronize(self.handle))

    def done(self) -> bool:
        result = cu.cuEventQuery(self.handle)
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(result)
        return True
