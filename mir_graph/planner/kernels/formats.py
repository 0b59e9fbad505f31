"""How weight formats reach the kernels: the constants of formats.cuh and the sizes of slab.cuh."""

from collections.abc import Sequence

from mir_graph.graph.tensor import ITEM_BYTES
from mir_graph.ops.packed import Format
from mir_graph.ops.projection import Projection
from mir_graph.planner.context import Context
from mir_graph.planner.launch import Argument, read

SPAN = 256  # columns in a slab
_SCALE_TYPES = ("bf16", "float16", "float32", "uint8")


def format_constants(form: Format, k: int) -> dict[str, int]:
    scale_type = _SCALE_TYPES.index(form.scale_type or "bf16")
    return {"K": k, "BITS": form.bits, "GROUP": form.group, "SCALE_TYPE": scale_type}


def slab_bytes(form: Format, k: int) -> int:
    row = SPAN * form.bits // 8 + 16
    if form.scale_type:
        size = ITEM_BYTES[form.scale_type]
        slot = SPAN // form.group * size + (4 if k // form.group * size % 4 else 0)
        row += slot if form.scale_type == "uint8" else 2 * slot
    return 16 * row


def slab_constants(
    context: Context, form: Format, k: int, projections: Sequence[Projection]
) -> dict[str, int]:
    scales = (context.flow.tensors[op.scales] for op in projections if op.scales)
    return {
        **format_constants(form, k),
        "SLAB_BYTES": slab_bytes(form, k),
        "ODD_END": any(spec.bytes_at({}) % 4 for spec in scales),
    }


def matrix_arguments(projections: Sequence[Projection]) -> dict[str, Argument]:
    """The parts of up to three matrices. An affine weight's biases are "shifts" to the kernels."""
    padded = [*projections, None, None][:3]
    return {
        f"{name}{i}": read(getattr(op, field, None), early=True)
        for name, field in (("w", "weight"), ("scales", "scales"), ("shifts", "biases"))
        for i, op in enumerate(padded)
    }
