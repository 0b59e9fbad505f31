"""What a backend provides: memory, copies, events, and a runner for each plan."""

from __future__ import annotations

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from mir_graph.errors import DeviceLostEarlierError, OutOfMemoryError
from mir_graph.graph.expr import round_up
from mir_graph.graph.tensor import ITEM_BYTES, DType, HostArray, numpy_type
from mir_graph.planner.device import Device
from mir_graph.planner.plan import Plan, Regime

Shape = tuple[int, ...]
Sites = Sequence[tuple[int, str]]  # (node, argument or grid axis)
_ALIGNMENT = 256
_LARGE_BYTES = 2 << 20  # the least that a GPU maps


@dataclass
class Stats:
    """Counts since loading. `rebinds` counts nodes that were updated, enabled or disabled."""

    captures: int = 0
    steps: int = 0
    rebinds: int = 0


class Allocation:
    """Owns memory, which is freed when this is dropped."""


class Buffer:
    """A typed view of memory. The memory is freed when the last view of its `owner` is dropped."""

    __slots__ = ("__weakref__", "address", "dtype", "foreign", "owner", "shape", "writable")

    def __init__(
        self, address: int, shape: Shape, dtype: DType, owner: object, foreign: bool = False
    ) -> None:
        self.address, self.shape, self.dtype, self.owner = address, shape, dtype, owner
        self.foreign = foreign  # the caller's memory, whose release does not wait for our stream
        self.writable = True

    @property
    def nbytes(self) -> int:
        return size_of(self.shape, self.dtype)

    def view(self, offset: int, shape: Shape, dtype: DType) -> Buffer:
        assert offset + size_of(shape, dtype) <= self.nbytes, "a view must lie within its buffer"
        view = Buffer(self.address + offset, shape, dtype, self.owner, self.foreign)
        view.writable = self.writable
        return view

    def rows(self, start: int, stop: int) -> Buffer:
        row = self.shape[1:]
        return self.view(start * size_of(row, self.dtype), (stop - start, *row), self.dtype)


def size_of(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * ITEM_BYTES[dtype]


class Strided(NamedTuple):
    """An array that starts at `buffer` and has its shape, but need not be contiguous."""

    buffer: Buffer
    strides: Shape  # in elements, and never negative

    @property
    def span(self) -> int:
        """The elements from its first through its last."""
        shape = self.buffer.shape
        steps = zip(shape, self.strides, strict=True)
        return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def is_contiguous(self) -> bool:
        shape = self.buffer.shape
        steps = zip(shape, self.strides, row_major(shape), strict=True)
        return 0 in shape or all(size == 1 or stride == usual for size, stride, usual in steps)

    def at(self, start: int, shape: Shape, strides: Shape) -> Strided:
        """Another array in the same memory, `start` elements on."""
        old = self.buffer
        address = old.address + start * numpy_type(old.dtype).itemsize
        return Strided(Buffer(address, shape, old.dtype, old.owner, old.foreign), strides)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Region(Protocol):
    """Addresses that stay reserved while no memory is mapped to them. New memory is zeros."""

    address: int
    size: int
    is_mapped: bool

    def map(self) -> None: ...
    def unmap(self) -> None: ...


@dataclass(eq=False)
class Bound:
    """What a plan's names stand for now. A runner reads it, and `Bindings` changes it."""

    values: dict[str, Any]
    buffers: dict[str, Buffer] = field(default_factory=dict)
    messages: dict[str, Sequence[int]] = field(default_factory=dict)


class Event(Protocol):
    """A point in the backend's stream."""

    def record(self) -> None: ...
    def wait(self) -> None: ...
    def done(self) -> bool: ...


class Backend(ABC):
    """One stream of work on one device. Calls that touch the device go inside `with active:`."""

    name: str
    device: Device
    dlpack_device: tuple[int, int]
    dlpack_stream: int | None = None
    active: AbstractContextManager[Any]
    # Quicker to enter, and enough to rebind and launch. To allocate or wait, enter `active` too.
    launching: AbstractContextManager[Any]

    def __init__(self) -> None:
        self.stats = Stats()
        self.allocated_bytes = 0
        # Memory checkers see only whole allocations, so they need each buffer in its own.
        self.separate_buffers = os.environ.get("MIR_GRAPH_SEPARATE_BUFFERS") == "1"
        self._regions = weakref.WeakKeyDictionary[object, Region]()  # by their owners

    def allocate(
        self, shape: Shape, dtype: DType, zeroed: bool = False, evictable: bool = False
    ) -> Buffer:
        """An `evictable` buffer may lose its contents to `evict`."""
        size = max(1, size_of(shape, dtype))
        if evictable and not self.separate_buffers and (reserved := self._reserve(size)):
            region, owner = reserved
            self._map(region)
            self._regions[owner] = region
            return Buffer(region.address, shape, dtype, owner)
        address, owner = self._allocate(size, zeroed)
        return Buffer(address, shape, dtype, owner)

    def allocate_together(
        self,
        specs: Mapping[str, tuple[Shape, DType]],
        zeroed: bool = False,
        evictable: bool = False,
    ) -> dict[str, Buffer]:
        """Several buffers in one allocation, since the driver rounds each up to 2 MB."""
        if self.separate_buffers:
            return {name: self.allocate(*spec, zeroed) for name, spec in specs.items()}
        offsets, end = {}, 0
        for name, spec in specs.items():
            offsets[name] = end
            end += round_up(size_of(*spec), _ALIGNMENT)
        block = self.allocate((end,), "uint8", zeroed, evictable)
        return {name: block.view(offsets[name], *spec) for name, spec in specs.items()}

    @abstractmethod
    def _allocate(self, size: int, zeroed: bool) -> tuple[int, object]:
        """An aligned address, and the object whose release frees it."""

    @abstractmethod
    def _reserve(self, size: int) -> tuple[Region, object] | None:
        """An unmapped region and the object whose release frees it, if this device has regions."""

    def _map(self, region: Region) -> None:
        if not region.is_mapped:
            region.map()
            self.allocated_bytes += region.size

    def _unmap(self, region: Region) -> None:
        if region.is_mapped:
            region.unmap()
            self.allocated_bytes -= region.size

    def check_can_evict(self) -> None:  # noqa: B027
        """Raises if the device has no regions."""

    def evict(self) -> None:
        """Frees the memory of all evictable buffers. Nothing may use them until `restore`."""
        self.synchronize()
        for region in list(self._regions.values()):
            self._unmap(region)

    def restore(self) -> None:
        """Gives evicted buffers memory again, at their old addresses: all of them, or none."""
        try:
            for region in list(self._regions.values()):
                self._map(region)
        except OutOfMemoryError:
            self.evict()
            raise

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def write(self, buffer: Buffer, array: HostArray) -> None:
        """Copies a contiguous array of the buffer's size, in stream order."""

    def write_rows(self, buffer: Buffer, rows: Sequence[bytes], after: Event | None = None) -> None:
        """As `write`, from each row's own bytes. It may overtake the work queued since `after`."""
        self.write(buffer, np.frombuffer(b"".join(rows), np.uint8))

    def pinned(self, shape: Shape, dtype: DType) -> HostArray:
        """Host memory for `write_pinned`."""
        return np.empty(shape, numpy_type(dtype))

    def write_pinned(self, buffer: Buffer, array: HostArray, after: Event | None = None) -> None:
        """As `write_rows`, from `pinned` memory that must not change until the copy has run."""
        self.write(buffer, array)

    @abstractmethod
    def read(self, buffer: Buffer, ready: Event | None = None) -> HostArray:
        """A copy of the buffer once `ready` has passed, or once all queued work has."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None: ...

    @abstractmethod
    def convert(self, target: Buffer, source: Strided) -> None:
        """Copies floats of up to three dimensions, rounding them to the target's type."""

    @abstractmethod
    def gather_bits(self, target: Buffer, source: Buffer, starts: Buffer, picks: Buffer) -> None:
        """Fills a uint32 matrix: bit `i` of row `r` is bit `starts[r] + picks[i] // 2` of `source`.
        An odd pick inverts it, and a negative one gives zero. Both tables are bytes of int64."""

    @abstractmethod
    def fill_random(self, buffer: Buffer, seed: int, center: float, spread: float) -> None:
        """Fills a bf16 or uint8 buffer uniformly within `center ± spread`, a uint32 one with
        random bits, or an fp8 one with random codes but NaN, alike on every backend."""

    @abstractmethod
    def row_copier(self, buffers: Sequence[Buffer]) -> Callable[[int, int], None]:
        """A function that copies one row over another in all `buffers`, in stream order."""

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def runner(self, plan: Plan, bindings: Bound) -> Runner: ...

    def expect(self, plans: Sequence[Plan]) -> None:  # noqa: B027
        """Begins to compile these plans' kernels. A launch then waits only for its regime's."""

    def wait_for_kernels(self) -> None:  # noqa: B027
        """Returns once that has ended, and no longer competes with the caller."""

    def hold(self, buffer: Buffer) -> None:  # noqa: B027
        """Keeps a foreign buffer alive until the work queued so far has finished."""

    def order_before(self, stream: int | None, ready: Event | None) -> bool:
        """Makes a DLPack consumer's stream wait. True if ours must in turn `follow_others`."""
        return False

    def follow_others(self) -> bool:
        """Makes our stream wait for what DLPack consumers have queued on theirs. False if it
        cannot now, since one is being captured: what they borrowed must not be reused yet."""
        return True

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    def finish(self) -> None:
        """The wait before closing. It does not repeat a fatal error that was already raised."""
        with suppress(DeviceLostEarlierError), self.active:
            self.synchronize()


class Runner(ABC):
    """One plan on one backend. It holds each regime's parameters, and a graph made from them.

    Setters edit those parameters; a node sees the edit only through `update`.
    """

    def __init__(self, backend: Backend, plan: Plan, bindings: Bound) -> None:
        self.plan, self.bindings = plan, bindings
        arena = None
        if not backend.separate_buffers:
            is_large = plan.arena_bytes >= _LARGE_BYTES
            arena = backend.allocate((plan.arena_bytes,), "uint8", evictable=is_large)
        counters = backend.allocate_together(
            {name: ((size,), "uint8") for name, size in plan.counters.items()}, zeroed=True
        )

        def internal(regime: Regime) -> dict[str, Buffer]:
            return counters | {
                name: arena.view(at.offset, (at.bytes,), "uint8")
                if arena
                else backend.allocate((at.bytes,), "uint8")
                for name, at in regime.placements.items()
            }

        self.internal = [internal(regime) for regime in plan.regimes]

    @abstractmethod
    def run_node(self, regime: int, node: int) -> None:
        """Runs one node now, outside any graph, with every binding evaluated afresh."""

    @abstractmethod
    def prepare(self) -> None:
        """Builds every regime's parameters from the current bindings."""

    @abstractmethod
    def setter(self, regime: int, sites: Sites) -> Callable[[Any], None]:
        """A function that writes one scalar, buffer or message to `sites`, all of one type."""

    @abstractmethod
    def capture(self, regime: int) -> None:
        """Makes the graph, with every node enabled."""

    @abstractmethod
    def update(self, regime: int, nodes: Sequence[int]) -> None: ...

    @abstractmethod
    def enable(self, nodes: Iterable[int], enabled: bool) -> None: ...

    @abstractmethod
    def override(self, regime: int, node: int, grid: Shape, arguments: Mapping[str, Any]) -> None:
        """Updates one node with these scalars and buffers in place of the plan's."""

    @abstractmethod
    def launch(self) -> None: ...
