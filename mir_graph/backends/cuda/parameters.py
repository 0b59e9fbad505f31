"""Kernel parameters laid out in host memory once, so that a rebind only edits words in place."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from mir_graph.backends.base import Sites
from mir_graph.backends.cuda.driver import check
from mir_graph.backends.cuda.staging import Staging
from mir_graph.graph.expr import Values, evaluate, round_up
from mir_graph.planner.launch import (
    AXES,
    Argument,
    Kernel,
    Launch,
    Message,
    Pointer,
    Scalar,
    TensorMap,
)

# CUDA_KERNEL_NODE_PARAMS: function, grid, block, shared bytes, argument list, and three unused.
_HEADER = struct.Struct("<Q3I3II4xQ24x")
_GRID_OFFSET, _GRID_SIZE = 8, Scalar(1)
_MESSAGE_HEADER = struct.Struct("<Qi")


def size_of(argument: Argument) -> int:
    if isinstance(argument, Message):
        return round_up(_MESSAGE_HEADER.size + 4 * argument.words, 8)
    return 8 if isinstance(argument, Pointer) else 128 if isinstance(argument, TensorMap) else 4


@lru_cache(maxsize=1024)
def _packer(count: int) -> Callable[..., None]:
    """Of a message whose words come by value."""
    return struct.Struct(f"{_MESSAGE_HEADER.format}{count}i").pack_into


@lru_cache(maxsize=8192)
def _tensor_map(address: int, rows: int, columns: int, box_rows: int, heads: int) -> bytes:
    wide, narrow = cu.cuuint64_t, cu.cuuint32_t
    sizes, strides, box = [columns, rows], [2 * columns], [64, box_rows]
    if heads:
        dim = columns // heads
        sizes, strides, box = [dim, heads, rows], [2 * dim, 2 * columns], [64, 1, box_rows]
    encoded = check(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            len(sizes),
            address,
            [wide(size) for size in sizes],
            [wide(stride) for stride in strides],
            [narrow(size) for size in box],
            [narrow(1) for _ in box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


class Parameters:
    """The parameters of a chain of launches, in one block of memory that the driver copies from."""

    def __init__(
        self,
        launches: Sequence[Launch | None],
        values: Values,
        named: Mapping[str, Any],  # buffers and messages
        staging: Staging,
    ) -> None:
        self._launches, self._staging = launches, staging
        self._offsets: list[dict[str, int]] = []
        starts, end = [], 0
        for launch in launches:
            starts.append(end)
            self._offsets.append({axis: end + _GRID_OFFSET + 4 * i for i, axis in enumerate(AXES)})
            if launch:
                end += _HEADER.size + 8 * len(launch.arguments)
                for name, argument in launch.arguments.items():
                    self._offsets[-1][name] = end
                    end += round_up(size_of(argument), 8)
        self._memory = np.zeros(end, np.uint8)
        self._bytes, self._starts = self._memory.data, starts
        self.edited: set[frozenset[int]] = set()  # each used setter's nodes, until it is cleared
        base = self._memory.ctypes.data

        self.nodes: list[Any] = [None] * len(launches)
        for node, (launch, start) in enumerate(zip(launches, starts, strict=True)):
            if launch is None:
                continue
            grid = (max(1, evaluate(size, values)) for size in launch.grid)
            listed, offsets = start + _HEADER.size, self._offsets[node]
            header = 0, *grid, *launch.block, launch.kernel.shared_bytes
            _HEADER.pack_into(self._bytes, start, *header, base + listed)
            addresses = (base + offsets[name] for name in launch.arguments)
            struct.pack_into(f"<{len(launch.arguments)}Q", self._bytes, listed, *addresses)
            for name, argument in launch.arguments.items():
                if isinstance(argument, Scalar):
                    self.set(node, name, evaluate(argument.value, values))
                elif source := argument.name if isinstance(argument, Message) else argument.buffer:
                    self.set(node, name, named[source])
            self.nodes[node] = cu.CUDA_KERNEL_NODE_PARAMS(_ptr=base + start)

    def link(self, functions: Mapping[Kernel, Any]) -> None:
        """Puts in the kernels, which need not be compiled before this."""
        for launch, start in zip(self._launches, self._starts, strict=True):
            if launch:
                struct.pack_into("<Q", self._bytes, start, int(functions[launch.kernel]))

    def _argument(self, node: int, target: str) -> Argument:
        launch = self._launches[node]
        assert launch is not None
        return launch.arguments.get(target, _GRID_SIZE)

    def set(self, node: int, target: str, value: Any) -> None:
        argument, offset = self._argument(node, target), self._offsets[node][target]
        if isinstance(argument, Scalar):
            struct.pack_into(
                "<f" if argument.type == "float32" else "<i", self._bytes, offset, value
            )
        elif isinstance(argument, Pointer):
            struct.pack_into("<Q", self._bytes, offset, value.address)
        elif isinstance(argument, TensorMap):
            if rows := value.nbytes // (2 * argument.columns):  # without rows the node is disabled
                encoded = _tensor_map(
                    value.address, rows, argument.columns, argument.box_rows, argument.heads
                )
                self._bytes[offset : offset + 128] = encoded
        else:
            self._set_message(offset, argument.words, value)

    def _set_message(self, offset: int, room: int, words: Sequence[int]) -> None:
        if (count := len(words)) <= room:
            _packer(count)(self._bytes, offset, 0, count, *words)
        else:
            packed = array("i", words)
            pinned = self._staging.put(packed.buffer_info()[0], 4 * count)
            _MESSAGE_HEADER.pack_into(self._bytes, offset, pinned, count)

    def setter(self, sites: Sites) -> Callable[[Any], None]:
        """As `set` for each of `sites`, but with the lookups done beforehand."""
        arguments = [self._argument(*site) for site in sites]
        offsets = [self._offsets[node][target] for node, target in sites]
        first, nodes, note = arguments[0], frozenset(node for node, _ in sites), self.edited.add

        if isinstance(first, Scalar):
            put, words = self._memory.view(first.type).put, np.array(offsets) // 4

            def set_all(value: Any) -> None:
                note(nodes)
                put(words, value)

        elif isinstance(first, Message) and len(sites) == 1:

            def set_all(value: Any) -> None:
                note(nodes)
                self._set_message(offsets[0], first.words, value)

        elif all(isinstance(argument, Pointer) for argument in arguments):
            addresses, places = self._bytes.cast("Q"), [offset // 8 for offset in offsets]

            def set_all(value: Any) -> None:
                note(nodes)
                for place in places:
                    addresses[place] = value.address

        else:

            def set_all(value: Any) -> None:
                note(nodes)
                for node, target in sites:
                    self.set(node, target, value)

        return set_all

    def launch(self, node: int, stream: Any) -> None:
        """Launches one node's kernel on its own."""
        function, *shape, listed = _HEADER.unpack_from(self._bytes, self._starts[node])
        check(cu.cuLaunchKernel(cu.CUfunction(function), *shape, stream, listed, 0))
