"""The RMS norm as a node of its own, and the norms around a residual add."""

import math
from dataclasses import replace
from typing import NamedTuple

from mir_graph.graph.expr import ceil_div, minimum, round_up
from mir_graph.ops.elementwise import Add, Multiply
from mir_graph.ops.norm import RMSNorm
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, kernel, read, real, write
from mir_graph.planner.lowering.rowwise import spread
from mir_graph.planner.product_parts import Parts

_MOST_WAITING = 512  # tokens, up to which there is a block for each that a regime can have
_MOST_SLICES = 8  # the largest cluster that every card with clusters takes


class Branch(NamedTuple):
    """`out = (stream + norm(norm.x)) * scalar`: a branch, normed before it joins the stream."""

    norm: RMSNorm
    stream: str
    out: str
    scalar: str | None = None


def branch_of(context: Context, group: Group) -> Branch | None:
    """Where both terms of the add are normed, the branch is the group's anchor."""
    anchor = context.flow.ops[group.anchor]
    norms = sorted(context.members(group, RMSNorm), key=lambda norm: norm is not anchor)
    for add in context.members(group, Add):
        for norm in norms:
            if norm.out in (add.a, add.b):
                stream = add.b if add.a == norm.out else add.a
                if scaling := context.member(group, Multiply):
                    return Branch(norm, stream, scaling.out, scaling.b)
                return Branch(norm, stream, add.out)
    return None


def stream_norm(context: Context, group: Group) -> RMSNorm | None:
    """The group's norm other than that of `branch_of`."""
    branch = branch_of(context, group)
    norms = context.members(group, RMSNorm)
    return next((norm for norm in norms if not branch or norm is not branch.norm), None)


def _shape(context: Context, width: int, tokens: int, parts: Parts) -> tuple[int, int, int]:
    """Values a thread, threads a block, and blocks that share a row."""
    if not parts.rows:
        return *spread(width, 512 if width <= 8192 else 1024)[:2], 1
    tuning, device = context.tuning, context.device
    worthwhile = parts.token_bytes // tuning.parts_slice_bytes if device.tma else 1
    most = min(worthwhile, device.multiprocessors // max(1, tokens), _MOST_SLICES)
    slices = 1 << (max(1, most).bit_length() - 1)
    vector = spread(width)[0] if parts.experts else 4
    vectors = ceil_div(width // vector, slices)
    rounds = ceil_div(vectors, min(tuning.parts_threads, 1024 // slices))
    return vector, round_up(ceil_div(vectors, rounds), 32), slices


def rms_norm(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, RMSNorm)
    branch = branch_of(context, group)
    second, residual = None, None
    if branch:
        op, second, residual = branch.norm, stream_norm(context, group), branch.stream
    of_residual = second if second and second.out == residual else None
    of_result = None if of_residual else second
    scalar = branch.scalar if branch else None
    width = math.prod(t.weight.shape)
    most, parts = context.most(t.out.rows), group.parts
    assert not parts.rows or op.x in dict(parts.outputs), "the parts are those of its input"
    vector, threads, slices = _shape(context, width, most, parts)
    arguments: dict[str, Argument] = {
        "x": read(None if parts.rows else op.x),
        "weight": read(op.weight, early=True),
        "out": write(branch.out if branch else op.out),
        "epsilon": real(op.epsilon),
        "residual": read(of_residual.x if of_residual else residual),
        "scalar": read(scalar, early=True),
        "second_weight": read(second.weight if second else None, early=True),
        "second_out": write(of_result.out if of_result else None),
        "second_epsilon": real(second.epsilon if second else 0),
        **parts.arguments(),
        **context.count(t.out.rows),
    }
    per_token = t.x.width // width
    variant = kernel(
        "rms_norm",
        WIDTH=width,
        VECTOR=vector,
        THREADS=threads,
        ROWS_PER_TOKEN=per_token,
        OFFSET=op.offset,
        RESIDUAL=branch is not None,
        SCALED=scalar is not None,
        NORMED_AGAIN=of_result is not None,
        RESIDUAL_NORMED=of_residual is not None,
        SECOND_OFFSET=second.offset if second else 0,
        SLICES=slices,
        **parts.constants(),
    )
    blocks = context.blocks_for(t.out.rows) * per_token
    reason = "a block normalizes each row once"
    if parts.rows:
        blocks = most * minimum(blocks, 1) if most <= _MOST_WAITING else blocks
        takes = f"{slices} blocks take" if slices > 1 else "a block takes"
        reason = f"{takes} the sum of a token's {parts.per_token} parts, and its norm"
    variant = replace(variant, cluster=(1, slices, 1) if slices > 1 else None)
    return [Launch(variant, (blocks, slices, 1), (threads, 1, 1), arguments, reason)]
