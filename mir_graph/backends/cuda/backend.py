"""Device memory and copies, for one stream on one GPU."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from mir_graph.backends import dlpack
from mir_graph.backends.base import (
    Allocation,
    Backend,
    Bound,
    Buffer,
    Event,
    Region,
    Runner,
    Shape,
    Strided,
    size_of,
)
from mir_graph.backends.cuda.driver import CudaEvent, Current, check, context_of, describe
from mir_graph.backends.cuda.modules import Modules, kernels_of
from mir_graph.backends.cuda.runner import CudaRunner
from mir_graph.backends.cuda.staging import PIECE_BYTES, Staging
from mir_graph.backends.cuda.virtual_memory import DeviceRegion, check_allocated, has_virtual_memory
from mir_graph.backends.cuda.work_queue import WorkQueue
from mir_graph.errors import DeviceError, UsageError
from mir_graph.graph.expr import ceil_div
from mir_graph.graph.tensor import NUMPY_TYPES, DType, HostArray
from mir_graph.planner.launch import GRID_LIMITS, Kernel, kernel
from mir_graph.planner.plan import Plan

_STAGED_BYTES = 8 * PIECE_BYTES  # a write up to this size does not wait for queued work
_THREADS = 256
_EACH = 8  # values that a thread converts
_FLOATS = "bf16", "float16", "float32"
_RANDOM_FILL = kernel("random_fill", THREADS=_THREADS)
_GATHER_BITS = kernel("gather_bits", THREADS=_THREADS)
_COPY_ROWS = kernel("copy_rows", THREADS=_THREADS)


class _Uncaptured:
    """A context, entered only while the caller is not capturing the stream that it gave us."""

    def __init__(self, queue: WorkQueue, context: Current) -> None:
        self._queue, self._context = queue, context

    def __enter__(self) -> None:
        self._context.__enter__()
        if self._queue.is_capturing():
            self.__exit__()
            raise UsageError(
                "the stream is being captured, and a rebound graph cannot be part of another: "
                "make this call before or after the capture"
            )

    def __exit__(self, *_: object) -> None:
        self._context.__exit__()


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, index: int, stream: object) -> None:
        super().__init__()
        self.device, self.dlpack_device = describe(index), (dlpack.CUDA, index)
        self._context = context_of(index)
        with self._context:
            self._queue = WorkQueue(self._context, stream)
            self._staging = Staging(self._queue)
            non_blocking = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._readback = self._context.new_stream(self, non_blocking)
            self._overtaking = self._context.new_stream(self, non_blocking)
            self._overtaken = CudaEvent(self._context, self._overtaking)
        self.active, self.launching = (
            each if stream is None else _Uncaptured(self._queue, each)
            for each in (self._context, Current(self._context.handle))
        )
        self.stream = self._queue.stream
        self.dlpack_stream = int(self.stream)
        self.modules = Modules(self._queue, self.device.architecture)

    def _allocate(self, size: int, zeroed: bool) -> tuple[int, object]:
        self._context.release_postponed()
        pointer, owner = check_allocated(cu.cuMemAlloc(size), size), Allocation()
        self.allocated_bytes += size
        self._queue.release_with(owner, self._free, pointer, size)
        if zeroed:
            check(cu.cuMemsetD8Async(pointer, 0, size, self.stream))
        return int(pointer), owner

    def _free(self, pointer: Any, size: int) -> None:
        cu.cuMemFree(pointer)
        self.allocated_bytes -= size

    def _reserve(self, size: int) -> tuple[Region, object] | None:
        if not has_virtual_memory(self._context.index):
            return None
        self._context.release_postponed()
        region, owner = DeviceRegion(self._context.index, size, self.stream), Allocation()
        self._queue.release_with(owner, self._free_region, region)
        return region, owner

    def _free_region(self, region: DeviceRegion) -> None:
        self._unmap(region)
        region.release()

    def check_can_evict(self) -> None:
        if not has_virtual_memory(self._context.index):
            raise DeviceError(
                f"{self.device.name} has no virtual memory management here, which sleep needs: "
                "close the model and load it again instead"
            )

    def free_bytes(self) -> int:
        self._context.release_postponed()
        return int(check(cu.cuMemGetInfo())[0])

    def write(self, buffer: Buffer, array: HostArray) -> None:
        source, size = array.ctypes.data, array.nbytes
        # The driver's own staging is a third quicker than ours, but waits for queued work.
        if size > _STAGED_BYTES or (size > PIECE_BYTES and self._queue.is_idle()):
            check(cu.cuMemcpyHtoDAsync(buffer.address, source, size, self.stream))
            self.synchronize()  # the caller may reuse the array once we return
            return
        for start in range(0, size, PIECE_BYTES):
            piece = min(PIECE_BYTES, size - start)
            staged = self._staging.put(source + start, piece)
            check(cu.cuMemcpyHtoDAsync(buffer.address + start, staged, piece, self.stream))

    def write_rows(self, buffer: Buffer, rows: Sequence[bytes], after: Event | None = None) -> None:
        size = len(rows[0])
        if size > PIECE_BYTES:
            super().write_rows(buffer, rows)
            return
        for first in range(0, len(rows), PIECE_BYTES // size):
            piece = rows[first : first + PIECE_BYTES // size]
            staged, target = self._staging.take(size * len(piece)), buffer.address + size * first
            for index, row in enumerate(piece):
                ctypes.memmove(staged + size * index, row, size)
            self._upload(target, staged, size * len(piece), after)

    def pinned(self, shape: Shape, dtype: DType) -> HostArray:
        size = size_of(shape, dtype)
        address = int(check(cu.cuMemHostAlloc(size, 0)))
        memory = (ctypes.c_ubyte * size).from_address(address)  # which every view holds
        self._queue.release_with(memory, cu.cuMemFreeHost, address)
        return np.ctypeslib.as_array(memory).view(NUMPY_TYPES[dtype]).reshape(shape)

    def write_pinned(self, buffer: Buffer, array: HostArray, after: Event | None = None) -> None:
        self._upload(buffer.address, array.ctypes.data, array.nbytes, after)

    def _upload(self, target: int, staged: int, size: int, after: Event | None) -> None:
        if not isinstance(after, CudaEvent):
            check(cu.cuMemcpyHtoDAsync(target, staged, size, self.stream))
            return
        check(cu.cuStreamWaitEvent(self._overtaking, after.handle, 0))
        try:
            check(cu.cuMemcpyHtoDAsync(target, staged, size, self._overtaking))
        finally:  # the staging ring, and every release, rely on our stream's coming last
            self._overtaken.record()
            check(cu.cuStreamWaitEvent(self.stream, self._overtaken.handle, 0))

    def read(self, buffer: Buffer, ready: Event | None = None) -> HostArray:
        array = np.empty(buffer.shape, NUMPY_TYPES[buffer.dtype])
        stream = self.stream if ready is None else self._readback
        if ready is not None:
            ready.wait()
        if array.nbytes:
            check(cu.cuMemcpyDtoHAsync(array.ctypes.data, buffer.address, array.nbytes, stream))
        check(cu.cuStreamSynchronize(stream))
        return array

    def copy(self, target: Buffer, source: Buffer) -> None:
        check(cu.cuMemcpyDtoDAsync(target.address, source.address, target.nbytes, self.stream))

    def convert(self, target: Buffer, source: Strided) -> None:
        if source.is_contiguous and source.buffer.dtype == target.dtype:
            self.copy(target, source.buffer)
            return
        padding = 3 - len(source.strides)
        planes, rows, columns = (1,) * padding + source.buffer.shape
        strides = (0,) * padding + source.strides
        given, wanted = _FLOATS.index(source.buffer.dtype), _FLOATS.index(target.dtype)
        variant = kernel("convert", THREADS=_THREADS, EACH=_EACH, SOURCE=given, TARGET=wanted)
        words = target.address, source.buffer.address, planes, rows, columns, *strides
        grid = ceil_div(columns, _THREADS * _EACH), min(planes * rows, GRID_LIMITS[1])
        self._run(variant, grid, *map(ctypes.c_uint64, words))

    def gather_bits(self, target: Buffer, source: Buffer, starts: Buffer, picks: Buffer) -> None:
        rows, words = target.shape
        addresses = (buffer.address for buffer in (target, source, starts, picks))
        grid = ceil_div(words, _THREADS // 32), min(ceil_div(rows, 32), GRID_LIMITS[1])
        self._run(_GATHER_BITS, grid, *map(ctypes.c_uint64, (*addresses, rows, words)))

    def fill_random(self, buffer: Buffer, seed: int, center: float, spread: float) -> None:
        element = ("bf16", "uint8", "uint32", "fp8").index(buffer.dtype)
        count = buffer.nbytes // (1 if buffer.dtype in ("uint8", "fp8") else 2)
        blocks = min(ceil_div(count, _THREADS), 16 * self.device.multiprocessors)
        words = map(ctypes.c_uint64, (buffer.address, count, seed))
        floats = map(ctypes.c_float, (center, spread))
        self._run(_RANDOM_FILL, (blocks, 1), *words, *floats, ctypes.c_int(element))

    def row_copier(self, buffers: Sequence[Buffer]) -> Callable[[int, int], None]:
        rows = np.array([(b.address, b.nbytes // b.shape[0] // 4) for b in buffers], np.uint64)
        table = self.allocate((rows.nbytes,), "uint8")
        self.write(table, rows)
        self.modules.load([_COPY_ROWS])
        splits = min(16, ceil_div(int(rows[:, 1].max()), 4 * _THREADS))

        def copy(source: int, target: int) -> None:
            indices = map(ctypes.c_int, (source, target))
            self._run(_COPY_ROWS, (len(buffers), splits), ctypes.c_uint64(table.address), *indices)

        return copy

    def _run(self, variant: Kernel, grid: tuple[int, int], *arguments: Any) -> None:
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.modules.load([variant])
        function, shape = self.modules.functions[variant], (*grid, 1, _THREADS, 1, 1)
        check(cu.cuLaunchKernel(function, *shape, 0, self.stream, ctypes.addressof(pointers), 0))

    def expect(self, plans: Sequence[Plan]) -> None:
        regimes = (regime for plan in plans for regime in plan.regimes)
        self.modules.expect(kernels_of(sorted(regimes, key=lambda regime: regime.high)))

    def wait_for_kernels(self) -> None:
        self.modules.backlog.wait()

    def event(self) -> Event:
        return self._queue.event()

    def runner(self, plan: Plan, bindings: Bound) -> Runner:
        return CudaRunner(self, plan, bindings, self._queue, self._staging, self.modules)

    def hold(self, buffer: Buffer) -> None:
        self._queue.hold(buffer)

    def order_before(self, stream: int | None, ready: Event | None) -> bool:
        return self._queue.lend(stream, ready)

    def follow_others(self) -> bool:
        return self._queue.follow_borrowers()

    def finish(self) -> None:
        with suppress(UsageError):  # during a capture, the releases wait for its end instead
            super().finish()

    def synchronize(self) -> None:
        self._queue.synchronize()
