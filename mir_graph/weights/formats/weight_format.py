"""What every weight format provides."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from mir_graph.fields import first_complaint
from mir_graph.graph.tensor import DType, HostArray, numpy_type
from mir_graph.ops.packed import GROUP_SIZES, Format
from mir_graph.weights.tensors import Tensors

Shape = tuple[int, ...]
Arrays = Mapping[str, HostArray]
FLOATS = "bf16", "float16", "float32"


class Expected(NamedTuple):
    """One tensor that a format stores for a module."""

    suffix: str  # after the module's name
    shape: Shape
    types: tuple[str | np.dtype[Any], ...]


class Gathering(NamedTuple):
    """A repacking in the terms of `Backend.gather_bits`, for the parts that are only stored bits
    in another order."""

    source: HostArray  # flat bytes
    starts: HostArray  # [..., out, 1]
    picks: Arrays  # of each of those parts
    others: Arrays  # the remaining parts, as `repack` gives them


class WeightFormat(BaseModel):
    """How a checkpoint stores a matrix. Every `shape` is the unpacked one, `[..., out, in]`."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    kind: ClassVar[str]
    spare: ClassVar[tuple[str, ...]] = ()  # suffixes of tensors that the values do not depend on

    order: bytes | None = None  # see `column_order`

    @abstractmethod
    def found(self, tensors: Tensors, module: str, shape: Shape) -> "WeightFormat | None":
        """This format with the parameters that the module's tensors show, if they are of it."""

    @abstractmethod
    def expected(self, shape: Shape) -> dict[str, Expected]:
        """The stored tensors, under the keys that `repack` knows them by."""

    @abstractmethod
    def resident(self, shape: Shape) -> Format:
        """The layout that kernels read."""

    def fits(self, shape: Shape) -> bool:
        resident = self.resident(shape)
        return not resident.packed or shape[-1] % max(resident.group, 32) == 0

    def band_rows(self, shape: Shape) -> int:
        """The rows, from the first on, that have the same scales."""
        return 1

    def for_transposed(self) -> Self:
        """This format, for a matrix whose unpacked form would be stored as `[..., in, out]`."""
        return self

    def column_order(self) -> HostArray | None:
        """Which column of the matrix each resident one is, if `repack` sorts them."""
        return None if self.order is None else np.frombuffer(self.order, np.int32)

    def is_sound(self, key: str, array: HostArray) -> bool:
        """Whether one of the stored tensors leaves every weight a number."""
        if key not in ("scales", "biases"):
            return True
        if array.itemsize == 1:  # exponents, of which the last is NaN
            return bool(array.view(np.uint8).max() < 0xFF)
        return bool(np.isfinite(array).all())

    def repack(self, arrays: Arrays, shape: Shape) -> Arrays:
        """The parts of the resident layout, with the same values as `arrays`."""
        return arrays

    def gathering(self, arrays: Arrays, shape: Shape) -> Gathering | None:
        """How a device makes what `repack` does, unless the codes are resident as they are."""
        return None

    def dequantize(self, arrays: Arrays, shape: Shape) -> HostArray:
        values = self.resident(shape).values(self.repack(arrays, shape))
        order = self.column_order()
        return values if order is None else values.take(np.argsort(order), -1)

    def read(self, tensors: Tensors, module: str, shape: Shape) -> Arrays:
        """Views of the module's tensors. Any other shape or type is refused."""
        return {
            key: tensors.require(module + suffix, stored_shape, [*map(_dtype, types)])
            for key, (suffix, stored_shape, types) in self.expected(shape).items()
        }

    def refined(self, tensors: Tensors, name: str, **seen: Any) -> Self:
        """This format with what was `seen` of the tensor `name`, which may be unsupported."""
        whole = {k: int(v) if isinstance(v, float) and v % 1 == 0 else v for k, v in seen.items()}
        try:
            return self.model_validate(dict(self) | whole)
        except ValidationError as error:
            array = tensors[name]
            problem = f"has an unsupported format ({first_complaint(error)})"
            raise tensors.fault(name, f", {array.dtype} {list(array.shape)}, {problem}") from None


def _dtype(named: str | np.dtype[Any]) -> np.dtype[Any]:
    return numpy_type(named) if isinstance(named, str) else named


def resident_group(columns: int, stored_group: int | None) -> int:
    """The largest group that kernels have and that no row or stored group ends within."""
    common = math.gcd(columns, stored_group or 0)
    return max((size for size in GROUP_SIZES if common % size == 0), default=min(GROUP_SIZES))


def flat_bytes(array: HostArray) -> HostArray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def last_size(array: HostArray) -> int:
    """A divisor that a damaged tensor cannot make zero."""
    return max(1, array.shape[-1]) if array.ndim else 1


def type_name(array: HostArray) -> DType:
    return cast(DType, str(array.dtype).replace("bfloat16", "bf16"))
