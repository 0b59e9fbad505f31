"""Device memory, copies and loaded kernels, for one stream on one GPU."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from mir_graph.backends import dlpack
from mir_graph.backends.base import Backend, Buffer, Event, Runner
from mir_graph.backends.bindings import Bindings
from mir_graph.backends.cuda import compiler
from mir_graph.backends.cuda.driver import CudaEvent, check, context_of, describe, fail
from mir_graph.backends.cuda.runner import CudaRunner
from mir_graph.backends.cuda.staging import PIECE_BYTES, Staging
from mir_graph.errors import GraphError, OutOfMemoryError, UsageError
from mir_graph.graph.tensor import NUMPY_TYPES, DType, HostArray, narrow
from mir_graph.planner.launch import Kernel, kernel
from mir_graph.planner.plan import Plan

_LEGACY_STREAM = 1  # the default stream, to both the driver and DLPack
_UPLOAD_BYTES = 64 << 20
_THREADS = 256
_RANDOM_FILL = kernel("random_fill", THREADS=_THREADS)
_COPY_ROWS = kernel("copy_rows", THREADS=_THREADS)


class _Allocation:
    """Device memory that is freed with this object."""


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, cu.CUstream):
        handle = int(handle)
    if not isinstance(handle, int) or handle < 0:
        raise UsageError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    if handle == int(cu.CU_STREAM_PER_THREAD):
        raise UsageError("the per-thread default stream differs between threads: pass another")
    return handle or _LEGACY_STREAM


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, index: int, stream: object) -> None:
        super().__init__()
        self.device, self.dlpack_device = describe(index), (dlpack.CUDA, index)
        self.active = self.context = context_of(index)
        self._caller_stream = stream  # kept alive
        with self.context:
            if stream is None:
                # A blocking stream, so that it keeps in order with PyTorch's default one.
                self.stream = self._new_stream(cu.CUstream_flags.CU_STREAM_DEFAULT)
            else:
                self.stream = cu.CUstream(_stream_handle(stream))
                if int(check(cu.cuStreamGetCtx(self.stream))) != int(self.context.handle):
                    raise UsageError(f"the stream does not belong to GPU {index}")
            self._readback = self._new_stream(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.staging = Staging(self.context, self.stream)
        self.dlpack_stream = int(self.stream)
        self._functions: dict[Kernel, Any] = {}
        self._held: deque[tuple[CudaEvent, Buffer]] = deque()
        self.context.release_with(self, _drain, self._held)

    def _new_stream(self, flags: Any) -> Any:
        stream = check(cu.cuStreamCreate(flags))
        self.context.release_with(self, cu.cuStreamDestroy, stream)
        return stream

    def _allocate(self, size: int, zeroed: bool) -> tuple[int, object]:
        status, pointer = cu.cuMemAlloc(size)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"the GPU has {self.free_bytes():,} bytes free, and {size:,} are needed"
            )
        if status:
            raise fail(status, f" while allocating {size:,} bytes")
        owner = _Allocation()
        self.allocated_bytes += size
        self.context.release_with(owner, self._free, pointer, size)
        if zeroed:
            check(cu.cuMemsetD8Async(pointer, 0, size, self.stream))
        return int(pointer), owner

    def _free(self, pointer: Any, size: int) -> None:
        cu.cuCtxSynchronize()  # queued work may still use it, on our stream or a consumer's
        cu.cuMemFree(pointer)
        self.allocated_bytes -= size

    def free_bytes(self) -> int:
        return int(check(cu.cuMemGetInfo())[0])

    def write(self, buffer: Buffer, array: HostArray) -> None:
        source = array.ctypes.data
        if array.nbytes <= PIECE_BYTES:
            source = self.staging.put(source, array.nbytes)
        check(cu.cuMemcpyHtoDAsync(buffer.address, source, array.nbytes, self.stream))
        if array.nbytes > PIECE_BYTES:  # the caller may reuse the array once we return
            self.synchronize()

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

    def load_weights(
        self,
        arrays: Mapping[str, HostArray],
        dtypes: Mapping[str, DType],
        advance: Callable[[int], None],
    ) -> dict[str, Buffer]:
        buffers = self.allocate_together(
            {n: (array.shape, dtypes[n]) for n, array in arrays.items()}
        )
        for name, array in arrays.items():
            step = max(1, _UPLOAD_BYTES // array[:1].nbytes)
            for start in range(0, len(array), step):
                piece = array[start : start + step]
                target = buffers[name].rows(start, start + len(piece))
                self.write(target, narrow(piece, NUMPY_TYPES[dtypes[name]]))
                advance(piece.nbytes)
        return buffers

    def fill_random(self, buffer: Buffer, seed: int, center: float, spread: float) -> None:
        element = ("bf16", "uint8", "uint32").index(buffer.dtype)
        count = buffer.nbytes // (1 if buffer.dtype == "uint8" else 2)
        blocks = min(-(-count // _THREADS), 16 * self.device.multiprocessors)
        words = map(ctypes.c_uint64, (buffer.address, count, seed))
        floats = map(ctypes.c_float, (center, spread))
        self._run(_RANDOM_FILL, (blocks, 1), *words, *floats, ctypes.c_int(element))

    def row_copier(self, buffers: Sequence[Buffer]) -> Callable[[int, int], None]:
        rows = np.array([(b.address, b.nbytes // b.shape[0] // 4) for b in buffers], np.uint64)
        table = self.allocate((rows.nbytes,), "uint8")
        self.write(table, rows)
        self.load([_COPY_ROWS])
        stretches = min(16, -(-int(rows[:, 1].max()) // (4 * _THREADS)))

        def copy(source: int, target: int) -> None:
            indices = map(ctypes.c_int, (source, target))
            self._run(
                _COPY_ROWS, (len(buffers), stretches), ctypes.c_uint64(table.address), *indices
            )

        return copy

    def _run(self, variant: Kernel, grid: tuple[int, int], *arguments: Any) -> None:
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        function, shape = self.load([variant])[variant], (*grid, 1, _THREADS, 1, 1)
        check(cu.cuLaunchKernel(function, *shape, 0, self.stream, ctypes.addressof(pointers), 0))

    def load(self, kernels: Iterable[Kernel]) -> Mapping[Kernel, Any]:
        """Compiles and loads whichever kernels are new, and returns the functions of all."""
        new = [variant for variant in kernels if variant not in self._functions]
        for variant, cubin in compiler.cubins(new, self.device.architecture).items() if new else ():
            module = check(cu.cuModuleLoadData(cubin))
            self.context.release_with(self, _unload, module)
            status, function = cu.cuModuleGetFunction(module, variant.name.encode())
            if status:
                raise GraphError(f'the source has no extern "C" kernel named {variant.name}')
            settings = {
                "MAX_DYNAMIC_SHARED_SIZE_BYTES": variant.shared_bytes or None,
                "PREFERRED_SHARED_MEMORY_CARVEOUT": variant.carveout,
            }
            for name, value in settings.items():
                if value is not None:
                    which = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                    check(cu.cuFuncSetAttribute(function, which, value))
            self._functions[variant] = function
        return self._functions

    def event(self) -> CudaEvent:
        return CudaEvent(self.context, self.stream)

    def runner(self, plan: Plan, bindings: Bindings) -> Runner:
        return CudaRunner(self, plan, bindings)

    def hold(self, buffer: Buffer) -> None:
        while self._held and self._held[0][0].done():
            self._held.popleft()
        event = self.event()
        event.record()
        self._held.append((event, buffer))

    def order_before(self, stream: int | None, ready: Event | None) -> bool:
        stream = stream or _LEGACY_STREAM
        if stream == self.dlpack_stream:
            return False
        if stream != -1:  # which asks for no ordering
            if not isinstance(ready, CudaEvent):
                ready = self.event()
                ready.record()
            check(cu.cuStreamWaitEvent(cu.CUstream(stream), ready.handle, 0))
        return stream != _LEGACY_STREAM or self._caller_stream is not None

    def follow_others(self) -> None:
        # The consumer's own stream may be gone by now, so this covers the whole context.
        event = self.event()
        check(cu.cuCtxRecordEvent(self.context.handle, event.handle))
        check(cu.cuStreamWaitEvent(self.stream, event.handle, 0))

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.stream))
        self._held.clear()


def _drain(held: deque[Any]) -> None:
    cu.cuCtxSynchronize()
    held.clear()


def _unload(module: Any) -> None:
    cu.cuCtxSynchronize()
    cu.cuModuleUnload(module)
