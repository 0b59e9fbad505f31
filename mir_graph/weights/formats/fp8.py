"""FP8 E4M3 weights, with a scale for the tensor, for each output channel or for each block."""

import math
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt

from mir_graph.graph.expr import ceil_div
from mir_graph.graph.tensor import NUMPY_TYPES, HostArray, narrow, widen
from mir_graph.ops.packed import Format
from mir_graph.weights.formats.weight_format import (
    FLOATS,
    Arrays,
    Expected,
    Shape,
    WeightFormat,
    resident_group,
)
from mir_graph.weights.tensors import Tensors

BLOCK = 128, 128  # the usual one, and the one that we write
_LARGEST = 448
_SCALE_TYPES = *FLOATS, "float8_e8m0fnu", "uint8"  # the last two hold exponents


class Fp8(WeightFormat):
    kind: ClassVar[str] = "fp8"
    spare: ClassVar[tuple[str, ...]] = (
        ".input_scale",
        ".input_scale_ub",
        ".input_zero_point",
        ".activation_scale",
        "_activation_scale",
    )

    strategy: Literal["tensor", "channel", "block"] = "block"
    block: tuple[PositiveInt, Annotated[int, Field(gt=0, multiple_of=32)]] = BLOCK
    rounds_inputs: bool = False  # to FP8 as well
    suffix: str = ".weight"  # none for a stack of experts that is a bare parameter
    scale_suffix: str = "_scale_inv"  # after that. Either spelling multiplies.
    scale_shape: Shape | None = None  # as stored, where it has more or fewer axes of one
    transposed: bool = False

    def for_transposed(self) -> Self:
        return self.model_copy(update={"transposed": True})

    def found(self, tensors: Tensors, module: str, shape: Shape) -> WeightFormat | None:
        suffix = "" if module in tensors else ".weight"
        name = module + suffix
        if name not in tensors or tensors[name].dtype != NUMPY_TYPES["fp8"]:
            return None
        scale_suffix = "_scale" if f"{name}_scale" in tensors else "_scale_inv"
        form = self.model_copy(update={"suffix": suffix, "scale_suffix": scale_suffix})
        if name + scale_suffix not in tensors:
            return form
        stored = tensors[name + scale_suffix].shape
        # A config may mix strategies, or name none.
        for strategy in (self.strategy, "channel", "tensor", "block"):
            other = form.model_copy(update={"strategy": strategy})
            if _squeezed(other._stored(other._grid(shape))) == _squeezed(stored):
                return other.model_copy(update={"scale_shape": stored})
        return form

    def _block(self, shape: Shape) -> tuple[int, int]:
        if self.strategy == "block":
            return self.block
        return 1 if self.strategy == "channel" else shape[-2], shape[-1]

    def band_rows(self, shape: Shape) -> int:
        return self._block(shape)[0]

    def _grid(self, shape: Shape) -> Shape:
        return *shape[:-2], *map(ceil_div, shape[-2:], self._block(shape))

    def _stored(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def expected(self, shape: Shape) -> dict[str, Expected]:
        grid = self._stored(self._grid(shape)) if self.scale_shape is None else self.scale_shape
        return {
            "codes": Expected(self.suffix, self._stored(shape), ("fp8",)),
            "scales": Expected(self.suffix + self.scale_suffix, grid, _SCALE_TYPES),
        }

    def resident(self, shape: Shape) -> Format:
        group = resident_group(shape[-1], self._block(shape)[1])
        return Format(8, group, "float32", "w8a8" if self.rounds_inputs and group == 128 else "fp8")

    def is_sound(self, key: str, array: HostArray) -> bool:
        if key != "codes":
            return super().is_sound(key, array)
        return bool(array.view(np.uint8).max() < 0xFF and array.view(np.int8).max() < 0x7F)

    def repack(self, arrays: Arrays, shape: Shape) -> Arrays:
        codes = arrays["codes"].view(np.uint8)
        scales = arrays["scales"].reshape(self._stored(self._grid(shape)))
        if scales.itemsize == 1:
            scales = np.ldexp(np.float32(1), scales.view(np.uint8).astype(np.int32) - 127)
        if self.transposed:
            codes, scales = np.ascontiguousarray(codes.swapaxes(-1, -2)), scales.swapaxes(-1, -2)
        rows, columns = self._block(shape)
        of_groups = np.arange(0, shape[-1], self.resident(shape).group) // columns
        scales = widen(scales).take(of_groups, -1).take(np.arange(shape[-2]) // rows, -2)
        return {"weight": codes.view(np.uint32), "scales": scales}


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def pack_fp8(matrix: HostArray) -> tuple[HostArray, HostArray]:
    """The codes and the float32 scales of `matrix[..., out, in]`, in whole blocks of BLOCK."""
    *stack, rows, columns = matrix.shape
    grid = math.prod(stack) * rows // BLOCK[0], columns // BLOCK[1]
    blocks = matrix.reshape(grid[0], BLOCK[0], grid[1], BLOCK[1])
    codes, scales = np.empty(blocks.shape, NUMPY_TYPES["fp8"]), np.empty(grid, np.float32)
    for index, band in enumerate(map(widen, blocks)):
        peaks = abs(band).max((0, 2))
        scales[index] = np.where(peaks == 0, 1, peaks / _LARGEST)
        codes[index] = narrow(band / scales[index, :, None], codes.dtype)
    return codes.reshape(matrix.shape), scales.reshape(*stack, rows // BLOCK[0], grid[1])
