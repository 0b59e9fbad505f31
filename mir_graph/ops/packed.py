"""Weights that stay packed in memory. A row's codes are one stream, as MLX writes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from mir_graph.graph.expr import ceil_div
from mir_graph.graph.graph import Tensor
from mir_graph.graph.op import Op, Operands, OptionalInput
from mir_graph.graph.tensor import DType, HostArray, TensorSpec, widen
from mir_graph.ops.encodings import (
    BAND_ROWS,
    E2M1,
    FP8_ENCODINGS,
    RECORD_BYTES,
    RECORD_COLUMNS,
    RECORD_ENCODINGS,
    WIDTHS,
    Encoding,
    decode,
    record_group,
)

Bits = Literal[2, 3, 4, 5, 6, 8]
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Affine:
    """A matrix `[..., out, in]` whose values are `scale * q + bias`, with `q` unsigned.

    `weight` is uint32 `[..., out, in * bits / 32]`: each row is one stream of `bits`-bit values,
    least significant bit first. `scales` and `biases` are `[..., out, in / group]`, both bf16,
    float16 or float32, for a group of 32, 64 or 128.
    """

    weight: Tensor
    scales: Tensor
    biases: Tensor
    bits: int


@dataclass(frozen=True)
class MXFP4:
    """A matrix `[..., out, in]` of FP4 E2M1 values, each times `2 ** (scale - 127)`.

    `weight` is uint32 `[..., out, in / 8]`, lowest nibble first, and `scales` is uint8
    `[..., out, in / 32]`.
    """

    weight: Tensor
    scales: Tensor


@dataclass(frozen=True)
class Encoded:
    """A matrix with the `weight` of `Affine`, and the `scales` that ops/encodings.py describes."""

    weight: Tensor
    scales: Tensor
    bits: int
    encoding: Encoding
    biases: Tensor | None = None
    banded: bool = False


@dataclass(frozen=True)
class Reordered:
    """A matrix for `linear` whose column `order[i]` is column `i` of `sorted`."""

    sorted: "Matrix"
    order: Tensor


Matrix = Tensor | Affine | MXFP4 | Encoded | Reordered


class Format(NamedTuple):
    """How a matrix is stored. Matrices of one format can share a kernel."""

    bits: int = 16
    group: int = 32
    scale_type: DType | None = None  # uint8 for MXFP4's exponents, and for records
    encoding: Encoding | None = None

    @property
    def packed(self) -> bool:
        return self.bits < 16

    @property
    def kind(self) -> Literal["bf16", "affine", "mxfp4"] | Encoding:
        if not self.packed:
            return "bf16"
        return self.encoding or ("mxfp4" if self.scale_type == "uint8" else "affine")

    @property
    def has_records(self) -> bool:
        return self.encoding in RECORD_ENCODINGS

    @property
    def has_biases(self) -> bool:
        return self.kind in ("affine", "zeros")

    @property
    def scale_columns(self) -> int:
        """The columns that share a scale or a record, and so cannot be cut apart."""
        return RECORD_COLUMNS if self.has_records else self.group

    def scale_items(self, columns: int) -> int:
        """The length of a row of scales."""
        return ceil_div(columns, self.scale_columns) * (RECORD_BYTES if self.has_records else 1)

    def parts(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], DType]]:
        """The tensors of a matrix whose unpacked shape is `shape`. Each keeps its rows."""
        if self.scale_type is None:
            return {"weight": (shape, "bf16")}
        *rows, columns = shape
        groups = (*rows, self.scale_items(columns)), self.scale_type
        parts: dict[str, tuple[tuple[int, ...], DType]] = {
            "weight": ((*rows, columns * self.bits // 32), "uint32"),
            "scales": groups,
        }
        if self.has_biases:
            parts["biases"] = groups
        return parts

    def matrix(self, parts: Mapping[str, Tensor]) -> Matrix:
        if self.encoding:
            return Encoded(
                parts["weight"], parts["scales"], self.bits, self.encoding, parts.get("biases")
            )
        if self.kind == "affine":
            return Affine(**parts, bits=self.bits)
        return MXFP4(**parts) if self.packed else parts["weight"]

    def values(self, parts: Mapping[str, HostArray]) -> HostArray:
        """The matrix as float32."""
        if not self.packed:
            return widen(parts["weight"])
        return dequantize(
            parts["weight"], parts["scales"], parts.get("biases"), self.bits, self.encoding
        )


def matrix_fields(matrix: Matrix, field: str = "weight") -> dict[str, Any]:
    """A matrix as the fields of a `ReadsMatrix` op."""
    if not isinstance(matrix, Affine | MXFP4 | Encoded):
        return {field: matrix}
    fields = {"bits": 4, **vars(matrix)}
    return {field: fields.pop("weight"), **fields}


class ReadsMatrix(Op):
    """An op with one matrix, which is packed if `bits` is set."""

    scales: OptionalInput = None
    biases: OptionalInput = None
    bits: Bits | None = None
    encoding: Encoding | None = None
    banded: bool = False

    def columns(self, matrix: TensorSpec) -> int:
        return matrix.dim(-1) * 32 // self.bits if self.bits else matrix.dim(-1)

    def format(self, t: Operands, matrix: TensorSpec) -> Format:
        if self.bits is None:
            return Format()
        if self.encoding is None or self.encoding not in RECORD_ENCODINGS:
            group = self.columns(matrix) // t.scales.dim(-1)
        else:
            group = record_group(self.encoding, self.bits)
        return Format(self.bits, group, t.scales.dtype, self.encoding)

    def expect_matrix(self, t: Operands, field: str, rank: int, columns: int | None = None) -> None:
        leading = (None,) * (rank - 1)
        if self.banded and (self.encoding not in FP8_ENCODINGS or rank != 2):
            self.refuse(f"{field} is banded, which only one matrix of FP8 can be")
        if (self.bits, self.encoding, t.scales, t.biases) == (None,) * 4:
            self.expect(t, field, "bf16", (*leading, columns))
            return
        if self.encoding:
            widths, biased = WIDTHS[self.encoding], self.encoding == "zeros"
            if self.bits not in widths or t.scales is None or biased != bool(t.biases):
                self.refuse(f"{self.encoding} needs {widths} bits, scales and {int(biased)} biases")
        elif self.bits is None or t.scales is None or (t.biases is None and self.bits != 4):
            self.refuse(f"a packed {field} needs bits, scales and, unless it is MXFP4, biases")
        self.expect(t, field, "uint32", (*leading, None))
        matrix = getattr(t, field)
        for spec in (matrix, t.scales, t.biases):
            if spec is not None and spec.role != "weight":
                self.refuse(f"{spec.name} is part of a packed matrix, so it must be a weight")
        assert self.bits is not None
        if matrix.dim(-1) % self.bits or columns not in (None, self.columns(matrix)):
            self.refuse(
                f"{field} ({matrix.name}) has rows of {matrix.dim(-1)} words, which are not "
                f"{columns or 'a multiple of 32'} values of {self.bits} bits"
            )
        if self.encoding in RECORD_ENCODINGS:
            items = self.format(t, matrix).scale_items(self.columns(matrix))
            self.expect(t, "scales", "uint8", (*matrix.shape[:-1], items))
            return
        types, groups = ("bf16|float16|float32", GROUP_SIZES) if t.biases else ("uint8", (32,))
        if self.encoding in FP8_ENCODINGS:
            types, groups = "float32", (GROUP_SIZES if self.encoding == "fp8" else (128,))
        self.expect(t, "scales", types, (*matrix.shape[:-1], None))
        self.expect(t, "biases", t.scales.dtype, t.scales.shape)
        if self.columns(matrix) / t.scales.dim(-1) not in groups:
            self.refuse(
                f"scales ({t.scales.name}) has {t.scales.dim(-1)} groups for "
                f"{self.columns(matrix)} values; a group holds {' or '.join(map(str, groups))}"
            )

    def stored_bytes(self, t: Operands, matrix: TensorSpec) -> int:
        """The bytes behind one index of the matrix's first axis."""
        return sum(spec.row_bytes for spec in (matrix, t.scales, t.biases) if spec is not None)

    def values(self, a: Operands, matrix: HostArray, index: Any) -> HostArray:
        """`matrix[index]` as float32. A backend may have widened the matrix already."""
        if matrix.dtype != np.uint32:
            return widen(matrix[index])
        biases = None if a.biases is None else a.biases[index]
        scaled = np.arange(len(matrix))[index] // BAND_ROWS * BAND_ROWS if self.banded else index
        return dequantize(matrix[index], a.scales[scaled], biases, a.bits, self.encoding)


def unpack_codes(words: HostArray, bits: int) -> HostArray:
    """Each row's stream of `bits`-bit codes as uint8. A row must hold a multiple of 8."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)  # 8 codes each
    codes = np.empty((len(octets), 8), np.uint8)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        codes[:, i] = octets[:, byte] >> shift
        if shift + bits > 8:
            codes[:, i] |= octets[:, byte + 1] << (8 - shift)
    codes &= (1 << bits) - 1
    return codes.reshape(*words.shape[:-1], words.shape[-1] * words.itemsize * 8 // bits)


def pack_codes(codes: HostArray, bits: int) -> HostArray:
    """The uint32 words of uint8 `codes`, whose rows hold a multiple of 32."""
    joined = np.ascontiguousarray(codes).reshape(-1).view(np.uint64)  # 8 codes each
    if bits < 8:
        # Close the gaps between neighbouring codes, then between pairs, then between fours.
        for run, lower in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
            kept = joined & np.uint64(lower)
            joined = kept | ((joined ^ kept) >> np.uint64(run * (8 - bits)))
    octets = joined.view([("codes", f"V{bits}"), ("gap", f"V{8 - bits}")])["codes"].copy()
    return octets.view(np.uint8).reshape(*codes.shape[:-1], -1).view(np.uint32)


def dequantize(
    weight: HostArray,
    scales: HostArray,
    biases: HostArray | None,
    bits: int,
    encoding: Encoding | None = None,
) -> HostArray:
    """The float32 values of a packed matrix. With no `biases` or `encoding`, it is MXFP4."""
    codes = unpack_codes(weight, bits)
    if encoding and biases is None:
        return decode(encoding, bits, codes, scales)
    columns = weight.shape[-1] * 32 // bits
    groups = codes.reshape(*scales.shape, columns // scales.shape[-1])
    if biases is None:
        values: HostArray = np.ldexp(E2M1[groups], scales[..., None].astype(np.int32) - 127)
    elif encoding:
        values = (groups - widen(biases)[..., None]) * widen(scales)[..., None]
    else:
        values = groups * widen(scales)[..., None]
        values += widen(biases)[..., None]
    return values.reshape(*weight.shape[:-1], columns)
