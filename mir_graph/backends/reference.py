"""Runs a plan in NumPy: the same nodes, arena offsets and rebinds, through the ops' definitions."""

import mmap
import os
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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
    Sites,
    Strided,
)
from mir_graph.backends.by_token import by_token
from mir_graph.errors import OutOfMemoryError
from mir_graph.graph.expr import Expr, Values, evaluate, round_up
from mir_graph.graph.op import Operands
from mir_graph.graph.tensor import NUMPY_TYPES, HostArray, narrow
from mir_graph.ops.attention import Attention
from mir_graph.ops.projection import Linear, Projection
from mir_graph.ops.sample import random_bits
from mir_graph.planner.device import CARDS
from mir_graph.planner.launch import Launch, Message, Scalar
from mir_graph.planner.plan import Plan

WIDENED_BYTES = 3 << 30  # of float32 copies of weights, kept because products reuse them
_PIECE = 1 << 20


class _Done:
    def record(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def done(self) -> bool:
        return True


class _HostRegion:
    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.address = np.frombuffer(self._pages, np.uint8).ctypes.data
        self.size, self.is_mapped = size, False

    def map(self) -> None:
        self.is_mapped = True  # the system brings pages in as they are touched

    def unmap(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self._pages.madvise(mmap.MADV_DONTNEED)
        self.is_mapped = False


class ReferenceBackend(Backend):
    name = "reference"
    dlpack_device = dlpack.HOST

    def __init__(self) -> None:
        super().__init__()
        self.device = CARDS["h100"]
        self.active = self.launching = nullcontext()
        # For each weight: the scales and biases that it was widened with, and the result.
        self._widened: MutableMapping[Buffer, tuple[list[Buffer], HostArray]]
        self._widened = weakref.WeakKeyDictionary()

    def _allocate(self, size: int, zeroed: bool) -> tuple[int, object]:
        try:
            block = np.zeros(size + 256, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host has no room for {size:,} bytes") from None
        self.allocated_bytes += size
        weakref.finalize(block, self._freed, size)
        return round_up(block.ctypes.data, 256), block

    def _reserve(self, size: int) -> tuple[Region, object]:
        try:
            region = _HostRegion(size)
        except (OSError, OverflowError):
            raise OutOfMemoryError(f"the host has no room for {size:,} bytes") from None
        owner = Allocation()
        weakref.finalize(owner, self._unmap, region).atexit = False
        return region, owner

    def evict(self) -> None:
        self._widened.clear()
        super().evict()

    def _freed(self, size: int) -> None:
        self.allocated_bytes -= size

    def free_bytes(self) -> int:
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        except (AttributeError, ValueError):  # Windows does not say
            return 4 << 30

    def write(self, buffer: Buffer, array: HostArray) -> None:
        dlpack.host_array(buffer).reshape(-1).view(np.uint8)[:] = array.reshape(-1).view(np.uint8)
        for weight, (parts, _) in list(self._widened.items()):
            if any(0 <= buffer.address - part.address < part.nbytes for part in (weight, *parts)):
                del self._widened[weight]

    def read(self, buffer: Buffer, ready: Event | None = None) -> HostArray:
        return dlpack.host_array(buffer).copy()

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.write(target, dlpack.host_array(source))

    def convert(self, target: Buffer, source: Strided) -> None:
        values = narrow(dlpack.host_array(*source), NUMPY_TYPES[target.dtype])
        self.write(target, np.ascontiguousarray(values))

    def gather_bits(self, target: Buffer, source: Buffer, starts: Buffer, picks: Buffer) -> None:
        bits = np.unpackbits(dlpack.host_array(source), bitorder="little")
        firsts, each = (dlpack.host_array(table).view(np.int64) for table in (starts, picks))
        picked = bits[firsts[:, None] + each.clip(0) // 2] ^ (each % 2 == 1)
        self.write(target, np.packbits(picked & (each >= 0), bitorder="little"))

    def fill_random(self, buffer: Buffer, seed: int, center: float, spread: float) -> None:
        flat = dlpack.host_array(buffer).reshape(-1)
        if buffer.dtype in ("uint32", "fp8"):
            flat = flat.view(np.uint16 if buffer.dtype == "uint32" else np.uint8)
        for start in range(0, len(flat), _PIECE):
            bits = random_bits(seed, np.arange(start, min(start + _PIECE, len(flat))))
            values: HostArray = bits >> 48
            if buffer.dtype == "fp8":
                values = (values & 0x80) | ((values >> 8) % 0x7F)
            elif buffer.dtype != "uint32":
                values = center + spread * (values.astype(np.float32) * 2**-15 - 1)
            flat[start : start + _PIECE] = values

    def row_copier(self, buffers: Sequence[Buffer]) -> Callable[[int, int], None]:
        arrays = [dlpack.host_array(buffer) for buffer in buffers]

        def copy(source: int, target: int) -> None:
            for array in arrays:
                array[target] = array[source]

        return copy

    def event(self) -> Event:
        return _Done()

    def runner(self, plan: Plan, bindings: Bound) -> Runner:
        return ReferenceRunner(self, plan, bindings)

    def widened(self, op: Projection, a: Operands, buffers: Mapping[str, Buffer]) -> HostArray:
        """A weight as float32 while there is room, else as stored. Nothing is evicted: a step
        goes through the weights in a cycle, where any eviction would only add misses."""
        weight, parts = buffers[op.weight], [buffers[n] for n in (op.scales, op.biases) if n]
        if weight not in self._widened or self._widened[weight][0] != parts:
            held = sum(kept.nbytes for _, kept in self._widened.values())
            if held + weight.nbytes * 32 // (op.bits or 16) > WIDENED_BYTES:
                return dlpack.host_array(weight)
            self._widened[weight] = parts, op.values(a, a.weight, ...)
        return self._widened[weight][1]


@dataclass
class _Node:
    """What a node was last given."""

    launch: Launch
    values: Values
    buffers: dict[str, Buffer]
    messages: dict[str, Sequence[int]]
    scalars: dict[str, Any] = field(default_factory=dict)  # set on the node itself


class ReferenceRunner(Runner):
    def __init__(self, backend: ReferenceBackend, plan: Plan, bindings: Bound) -> None:
        super().__init__(backend, plan, bindings)
        self._backend = backend
        self._nodes: dict[int, _Node] = {}
        self._regime = 0
        self._enabled = [True] * len(plan.nodes)

    def _snapshot(self, regime: int, node: int) -> _Node:
        launch, bindings = self.plan.regimes[regime].launches[node], self.bindings
        assert launch is not None
        names = [a.buffer for a in launch.buffers()]
        buffers = {name: bindings.buffers[name] for name in names if name in bindings.buffers}
        return _Node(launch, bindings.values, buffers, dict(bindings.messages))

    def _run(self, node: _Node) -> None:
        launch = node.launch
        values: Values = self.bindings.values
        # A node that missed a rebind computes with its old values, as it would on a GPU.
        scalars = [a.value for a in launch.arguments.values() if isinstance(a, Scalar)]
        expressions = [value for value in (*launch.grid, *scalars) if isinstance(value, Expr)]
        if any(evaluate(value, values) != evaluate(value, node.values) for value in expressions):
            values = node.values
        arrays: dict[str, HostArray] = {}
        for op in (self.plan.ops[index] for index in launch.ops if launch.stage == 0):
            for _, name, _ in op.tensors():
                if name not in arrays:
                    arrays[name] = self._array(node, name, values)
            operands = op.operands(arrays)
            for name, value in op.scalars().items():
                setattr(operands, name, node.scalars.get(name, evaluate(value, values)))
            # bf16 experts are quick to widen, and a step uses few of them.
            if (
                isinstance(op, Projection)
                and (isinstance(op, Linear) or op.bits)
                and self.plan.tensors[op.weight].role == "weight"
            ):
                buffers = ChainMap(node.buffers, self.bindings.buffers)
                operands.weight = self._backend.widened(op, operands, buffers)
            with np.errstate(all="ignore"):  # a GPU passes infinities and NaN on in silence
                for part in by_token(op, operands) if self.plan.options.invariant else [operands]:
                    op.run(part)

    def _array(self, node: _Node, name: str, values: Values) -> HostArray:
        spec = self.plan.tensors[name]
        if spec.role == "message":
            return np.array(node.messages[name], np.int32)
        buffer = node.buffers.get(name) or self.bindings.buffers.get(name)
        buffer = buffer or self.internal[self._regime].get(name)
        if buffer is None:  # fused away: the kernel has it in registers, and rounds only a query
            ops = (self.plan.ops[index] for index in node.launch.ops)
            is_query = any(isinstance(op, Attention) and op.query == name for op in ops)
            dtype = spec.dtype if is_query or spec.dtype == "int32" else "float32"
            return np.empty(spec.shape_at(values), NUMPY_TYPES[dtype])
        return dlpack.host_array(buffer.view(0, spec.shape_at(values), spec.dtype))

    def run_node(self, regime: int, node: int) -> None:
        self._regime = regime
        self._run(self._snapshot(regime, node))

    # Parameters here are the bindings themselves, so there are none to edit.
    def prepare(self) -> None:
        pass

    def setter(self, regime: int, sites: Sites) -> Callable[[Any], None]:
        return lambda value: None

    def capture(self, regime: int) -> None:
        launches = self.plan.regimes[regime].launches
        self.update(regime, [node for node, launch in enumerate(launches) if launch])

    def update(self, regime: int, nodes: Sequence[int]) -> None:
        self._regime = regime
        for node in nodes:
            self._nodes[node] = self._snapshot(regime, node)

    def enable(self, nodes: Iterable[int], enabled: bool) -> None:
        for node in nodes:
            self._enabled[node] = enabled

    def override(self, regime: int, node: int, grid: Shape, arguments: Mapping[str, Any]) -> None:
        state = self._nodes[node] = self._snapshot(regime, node)
        for name, value in arguments.items():
            argument = state.launch.arguments[name]
            if isinstance(argument, Scalar | Message):
                state.scalars[name] = value
            else:
                state.buffers[argument.buffer or ""] = value

    def launch(self) -> None:
        for node, enabled in enumerate(self._enabled):
            if enabled:
                self._run(self._nodes[node])
