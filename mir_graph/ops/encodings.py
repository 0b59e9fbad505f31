"""The values of packed matrices whose codes or scales are more than plain numbers.

zeros    As an affine matrix, but a value is `scale * (code - bias)`: its biases are zero points.
fp8      E4M3 codes, with a float32 scale for each group. The codes of NaN read as ±480.
w8a8     The same in groups of 128, from a checkpoint that rounds its inputs to FP8 as well.
nvfp4    E2M1 codes. A record is a float32 factor, and an E4M3 scale for each 16 columns.
k_quant  Unsigned codes. A record is two float16 factors, for scales and for mins, and 16 bytes:
           2 bits     for each 16 columns, a scale in the low nibble and a min in the high one
           3, 6 bits  for each 16 columns, a signed scale. The middle code is zero.
           4, 5 bits  for each 32 columns a scale, and then for each a min
         A min is subtracted.

A record serves RECORD_COLUMNS columns of one row. The last of a row may serve fewer.
In a banded FP8 matrix, each BAND_ROWS rows have the same scales, so only the first's need be read.
"""

from functools import cache
from typing import Literal

import numpy as np

from mir_graph.graph.tensor import NUMPY_TYPES, HostArray, widen

Encoding = Literal["zeros", "fp8", "w8a8", "nvfp4", "k_quant"]
FP8_ENCODINGS = "fp8", "w8a8"
RECORD_ENCODINGS = "nvfp4", "k_quant"
WIDTHS: dict[Encoding, tuple[int, ...]] = {
    "zeros": (2, 3, 4, 5, 6, 8),
    "fp8": (8,),
    "w8a8": (8,),
    "nvfp4": (4,),
    "k_quant": (2, 3, 4, 5, 6),
}
RECORD_COLUMNS, RECORD_BYTES = 256, 20
BAND_ROWS = 128
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@cache
def e4m3() -> HostArray:
    values = widen(np.arange(256, dtype=np.uint8).view(NUMPY_TYPES["fp8"]))
    values[[0x7F, 0xFF]] = 480, -480
    return values


def rounded_to_fp8(x: HostArray) -> HostArray:
    """Each float32 row as E4M3, under the least power of two that holds it. As the codes are
    floating-point, a scale that fitted more closely would be no more precise."""
    fraction, exponent = np.frexp(np.maximum(abs(x).max(-1, keepdims=True), np.float32(2**-100)))
    exponent += (fraction > 448 / 512) - 9
    rounded: HostArray = np.ldexp(
        widen(np.ldexp(x, -exponent).astype(NUMPY_TYPES["fp8"])), exponent
    )
    return rounded


def record_group(encoding: Encoding, bits: int) -> int:
    return 32 if encoding == "k_quant" and bits in (4, 5) else 16


def decode(encoding: Encoding, bits: int, codes: HostArray, scales: HostArray) -> HostArray:
    """float32 values, from uint8 `codes[..., columns]` in an encoding that has no biases."""
    *rows, columns = codes.shape
    if encoding in FP8_ENCODINGS:
        groups = codes.reshape(*scales.shape, columns // scales.shape[-1])
        values: HostArray = e4m3()[groups] * scales[..., None]
        return values.reshape(codes.shape)
    records = scales.reshape(*rows, scales.shape[-1] // RECORD_BYTES, RECORD_BYTES)
    factors, levels = np.ascontiguousarray(records[..., :4]), records[..., 4:]
    size = record_group(encoding, bits)
    groups = codes.reshape(*rows, columns // size, size)

    def by_group(each: HostArray) -> HostArray:
        return each.reshape(*rows, each.shape[-2] * each.shape[-1], 1)[..., : columns // size, :]

    if encoding == "nvfp4":
        values = E2M1[groups] * by_group(e4m3()[levels] * factors.view(np.float32))
        return values.reshape(codes.shape)
    of_scales, of_mins = np.split(widen(factors.view(np.float16)), 2, -1)
    if bits in (3, 6):
        signed = groups.view(np.int8) - (1 << (bits - 1))
        values = signed * by_group(of_scales * levels.view(np.int8))
    else:
        own, mins = (levels & 15, levels >> 4) if bits == 2 else np.split(levels, 2, -1)
        values = groups * by_group(of_scales * own) - by_group(of_mins * mins)
    return values.reshape(codes.shape)
