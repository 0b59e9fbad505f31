"""The data that a graph is made of: tensors, step variables and constraints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mir_graph.graph.expr import Expr, Int, Ranges, Values, bounds, evaluate

DType = Literal["bf16", "fp8", "float16", "float32", "int32", "uint32", "uint8"]
HostArray = NDArray[Any]

ITEM_BYTES = {"bf16": 2, "fp8": 1, "float16": 2, "float32": 4, "int32": 4, "uint32": 4, "uint8": 1}


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    """ml_dtypes, which teaches NumPy its other types, takes half a second to load."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401

    return np.dtype({"bf16": "bfloat16", "fp8": "float8_e4m3fn"}.get(name, name))


class _NumpyTypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in ITEM_BYTES:
            raise KeyError(name)
        return numpy_type(name)

    def __contains__(self, name: object) -> bool:
        return name in ITEM_BYTES

    def __iter__(self) -> Iterator[str]:
        return iter(ITEM_BYTES)

    def __len__(self) -> int:
        return len(ITEM_BYTES)


NUMPY_TYPES = _NumpyTypes()

# input      the caller's buffer; ops may update it in place, as they do KV pools
# weight     the caller's buffer, constant while it is bound
# output     a result that the caller reads
# temporary  a result that lives in the arena, or only in registers once it is fused
# message    a short list of integers that goes by value with each launch
Role = Literal["input", "weight", "output", "temporary", "message"]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A row-major tensor. Only its first dimension may depend on step variables."""

    name: str
    shape: tuple[Int, ...]
    dtype: DType
    role: Role

    @property
    def rows(self) -> int | Expr:
        return self.shape[0]

    def dim(self, axis: int) -> int:
        size = self.shape[axis]
        assert isinstance(size, int), f"dimension {axis} of {self.name} varies"
        return size

    @property
    def width(self) -> int:
        """Elements in one row."""
        return math.prod(self.dim(axis) for axis in range(1, len(self.shape)))

    @property
    def row_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]

    @property
    def alignment(self) -> int:
        """Kernels read 32-bit types singly, and matrices and the others in up to 16 bytes."""
        if self.role == "weight" and len(self.shape) > 1:
            return 16
        if ITEM_BYTES[self.dtype] == 4:
            return 4
        return 16 if len(self.shape) == 1 else math.gcd(16, self.row_bytes)

    def shape_at(self, values: Values) -> tuple[int, ...]:
        return tuple(evaluate(size, values) for size in self.shape)

    def bytes_at(self, values: Values) -> int:
        return int(evaluate(self.rows, values)) * self.row_bytes

    def largest_shape(self, ranges: Ranges) -> tuple[int, ...]:
        return tuple(bounds(size, ranges)[1] for size in self.shape)

    def largest_bytes(self, ranges: Ranges) -> int:
        return int(bounds(self.rows, ranges)[1]) * self.row_bytes


@dataclass(frozen=True, slots=True)
class Variable:
    """A scalar that each launch may set, within an inclusive range."""

    name: str
    low: int | float
    high: int | float
    initial: int | float

    @property
    def is_real(self) -> bool:
        return isinstance(self.low, float)


@dataclass(frozen=True, slots=True)
class Constraint:
    """`value <= limit` must hold at every launch."""

    value: Int
    limit: Int
    reason: str


def widen(array: HostArray) -> NDArray[np.float32]:
    """`array` as float32, the type that the NumPy definitions compute in."""
    if array.dtype == NUMPY_TYPES["bf16"]:  # several times faster than a cast
        return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)


def narrow(array: HostArray, dtype: np.dtype[Any]) -> HostArray:
    """Rounds to a storage type. FP8 saturates, where a plain cast would give NaN."""
    if dtype == NUMPY_TYPES["fp8"] and array.dtype != dtype:
        array = np.clip(widen(array), -448, 448)
    return array.astype(dtype, copy=False)
