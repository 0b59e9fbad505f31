"""Our stream, its order with the streams that borrow its memory, and releases that wait for both.

A wait for the whole context would invalidate a graph that the caller is capturing, on any stream.
So streams are waited for one by one, and never while they are being captured.
"""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.base import Buffer, Event
from mir_graph.backends.cuda.driver import CudaEvent, PrimaryContext, check
from mir_graph.errors import UsageError

_LEGACY_STREAM = 1  # the default stream, to both the driver and DLPack
_UNORDERED = -1  # a DLPack consumer that does its own ordering, on a stream that it does not name
_MOST_BORROWERS = 64


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, cu.CUstream):
        handle = int(handle)
    if not isinstance(handle, int) or handle < 0:
        raise UsageError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle or _LEGACY_STREAM


def _owner_of(handle: int) -> object:
    """What keeps a DLPack consumer's stream alive, or None. DLPack gives only the handle, and the
    handle of a destroyed stream must never reach the driver."""
    if handle == _LEGACY_STREAM:
        return handle
    current = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        current.append(torch.cuda.current_stream())
    if cupy := sys.modules.get("cupy"):
        current.append(cupy.cuda.get_current_stream())
    return next((stream for stream in current if _stream_handle(stream) == handle), None)


def _is_capturing(handle: int) -> bool:
    status, state = cu.cuStreamIsCapturing(cu.CUstream(handle))
    if status:  # the default stream is unusable while a blocking one is captured
        return bool(status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    return bool(state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


class WorkQueue:
    """Call it with its context current."""

    def __init__(self, context: PrimaryContext, callers_stream: object) -> None:
        self.context, self._callers_stream = context, callers_stream
        if callers_stream is None:
            # A blocking stream, so that it keeps in order with PyTorch's default one.
            self.stream = context.new_stream(self, cu.CUstream_flags.CU_STREAM_DEFAULT)
        else:
            self.stream = cu.CUstream(_stream_handle(callers_stream))
            if int(self.stream) == int(cu.CU_STREAM_PER_THREAD):
                raise UsageError(
                    "the per-thread default stream differs between threads: pass another"
                )
            if int(check(cu.cuStreamGetCtx(self.stream))) != int(context.handle):
                raise UsageError(f"the stream does not belong to GPU {context.index}")
        self._borrowers: dict[int, object] = {}  # by handle, with what keeps each alive
        self._has_unknown_borrower = False
        self._held: deque[tuple[CudaEvent, Buffer]] = deque()

    def event(self) -> CudaEvent:
        return CudaEvent(self.context, self.stream)

    def is_idle(self) -> bool:
        return bool(cu.cuStreamQuery(self.stream)[0] == cu.CUresult.CUDA_SUCCESS)

    def is_capturing(self) -> bool:
        return _is_capturing(int(self.stream))

    def hold(self, buffer: Buffer) -> None:
        while self._held and self._held[0][0].done():
            self._held.popleft()
        event = self.event()
        event.record()
        self._held.append((event, buffer))

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.stream))
        self._held.clear()

    def lend(self, handle: int | None, ready: Event | None) -> bool:
        """As `Backend.order_before`."""
        handle = handle or _LEGACY_STREAM
        if handle == int(self.stream):
            return False
        if handle not in self._borrowers:
            owner = _owner_of(handle)
            if owner is None or len(self._borrowers) == _MOST_BORROWERS:
                self._has_unknown_borrower = True
            else:
                self._borrowers[handle] = owner
        if handle != _UNORDERED:
            if not isinstance(ready, CudaEvent):
                ready = self.event()
                ready.record()
            if _is_capturing(handle):  # a capture cannot depend on work outside it
                ready.wait()
            else:
                check(cu.cuStreamWaitEvent(cu.CUstream(handle), ready.handle, 0))
        return handle != _LEGACY_STREAM or self._callers_stream is not None

    def follow_borrowers(self) -> bool:
        """As `Backend.follow_others`."""
        if any(map(_is_capturing, self._borrowers)):
            return False
        event = self.event()
        for handle in self._borrowers:
            check(cu.cuEventRecord(event.handle, cu.CUstream(handle)))
            check(cu.cuStreamWaitEvent(self.stream, event.handle, 0))
        if self._has_unknown_borrower:
            check(cu.cuCtxRecordEvent(self.context.handle, event.handle))
            check(cu.cuStreamWaitEvent(self.stream, event.handle, 0))
        return True

    def release_with(self, owner: object, release: Callable[..., Any], *arguments: Any) -> None:
        """Calls `release` once `owner` is dropped, and no queued work can still use it."""
        self.context.release_with(owner, release, *arguments, once=self._drain)

    def _drain(self) -> bool:
        handles = [int(self.stream), *self._borrowers]
        if any(map(_is_capturing, handles)):
            return False
        for handle in handles:
            cu.cuStreamSynchronize(cu.CUstream(handle))
        if self._has_unknown_borrower:
            cu.cuCtxSynchronize()
        return True
