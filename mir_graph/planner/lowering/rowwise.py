"""Kernels that treat each token's row apart: KV stores, lookups and users' own."""

from collections.abc import Callable

from mir_graph.graph.expr import Expr, ceil_div
from mir_graph.ops.custom import Custom
from mir_graph.ops.elementwise import GatedActivation
from mir_graph.ops.gelu import Gelu
from mir_graph.ops.kv import KVStore, Store
from mir_graph.ops.lookup import Embedding
from mir_graph.ops.packed import Format
from mir_graph.ops.rotary import Rotary
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import (
    Argument,
    Kernel,
    Launch,
    Scalar,
    kernel,
    read,
    real,
    update,
    write,
)
from mir_graph.planner.lowering.heads import rope
from mir_graph.planner.lowering.warp_tiles import format_constants

# In the order of `Activation` in common.cuh.
_ACTIVATIONS = "identity", "silu", "gelu_tanh", "clamped_swiglu", "relu", "gelu_erf"


def spread(width: int, most: int = 256) -> tuple[int, int, int]:
    """Values a thread, threads a block, and blocks, to cover a bf16 row of `width`."""
    vector = 8 if width % 8 == 0 else 1
    threads = min(most, 32 * ceil_div(width, 32 * vector))
    return vector, threads, ceil_div(width, vector * threads)


def activation_number(op: GatedActivation | Gelu | None) -> int:
    name = f"gelu_{op.form}" if isinstance(op, Gelu) else op.activation if op else "identity"
    return _ACTIVATIONS.index(name)


def gather(
    context: Context,
    op: Embedding,
    table_rows: int | Expr,
    form: Format,
    width: int,
    tokens: int | Expr,
    rows_per_token: int = 1,
) -> Launch:
    vector, threads, blocks = spread(width)
    arguments: dict[str, Argument] = {
        "table": read(op.table),
        "scales": read(op.scales),
        "mins": read(op.biases),
        "ids": read(op.ids),
        "out": write(op.out),
        "rows": Scalar(table_rows),
        "scale": real(op.scale),
        **context.count(tokens),
    }
    variant = kernel(
        "embedding",
        VECTOR=vector,
        THREADS=threads,
        ROWS_PER_TOKEN=rows_per_token,
        **format_constants(form, width),
    )
    grid = context.blocks_for(tokens) * rows_per_token, blocks, 1
    return Launch(variant, grid, (threads, 1, 1), arguments, "copies rows")


def embedding(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, Embedding)
    return [gather(context, op, t.table.rows, op.format(t, t.table), t.out.width, t.out.rows)]


def kv_store(context: Context, group: Group) -> list[Launch]:
    if context.members(group, Rotary):
        return rope(context, group)
    op, t = context.anchor(group, Store)
    paged = isinstance(op, KVStore)
    count = t.token_count if paged else t.keys.rows
    arguments: dict[str, Argument] = {
        "keys": read(op.keys),
        "values": read(op.values),
        "key_pages": update(op.key_pages),
        "value_pages": update(op.value_pages),
        "slots": read(None if paged else t.slots.name),
        "local_start": Scalar(t.local_start if paged else 0),
        "token_count": Scalar(count),
        "page": Scalar(t.page if paged else 0),
        "page_start": Scalar(t.page_start if paged else 0),
        "slot_count": Scalar(t.key_pages.dim(0) * t.key_pages.dim(1)),
        "key_scale": real(op.key_scale),
        "value_scale": real(op.value_scale),
    }
    variant = kernel(
        "kv_store",
        THREADS=256,
        KEY_WIDTH=t.keys.width,
        VALUE_WIDTH=t.values.width,
        PAGE_SLOTS=t.key_pages.dim(1),
        FP8=t.key_pages.dtype == "fp8",
    )
    return [Launch(variant, (count, 1, 1), (256, 1, 1), arguments, "a block stores each token")]


def custom(context: Context, group: Group) -> list[Launch]:
    op, _ = context.anchor(group, Custom)
    pointers: dict[str, Callable[[str | None], Argument]] = {
        "in": read,
        "out": write,
        "inout": update,
    }
    arguments: dict[str, Argument] = {}
    for name, parameter in op.parameters.items():
        if parameter.use != "scalar":
            arguments[name] = pointers[parameter.use](parameter.tensor)
        else:
            arguments[name] = real(parameter.value) if op.is_real(name) else Scalar(parameter.value)
    variant = Kernel(op.name, digest=op.digest, shared_bytes=op.shared_bytes)
    reason = "the custom op's own launch rule"
    return [Launch(variant, op.grid, op.block, arguments, reason, overlaps=op.overlaps)]
