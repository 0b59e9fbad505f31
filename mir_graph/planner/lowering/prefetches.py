"""Weights that are fetched early: the pace of a kernel's own, and its share of the next one's."""

from dataclasses import replace

from mir_graph.planner.context import Context
from mir_graph.planner.launch import Argument, Launch, Pointer, Scalar, read

_PARTS = "w", "scales", "mins"
_SHARES = "code_share", "scale_share"
_MOST_SHARERS = 128  # blocks
_GUESS_BYTES = 4096  # in one piece
_CLOCK_HERTZ = 1.75e9
NO_PREFETCH: dict[str, Argument] = {
    **{f"next_{part}": read(None) for part in _PARTS},
    **dict.fromkeys(_SHARES, Scalar(0)),
}


def pace_of(context: Context, size: int, share: float) -> Scalar:
    """The cycles in which so many bytes arrive at that share of the bandwidth."""
    device = context.device
    return Scalar(int(size / (share * device.bandwidth) * _CLOCK_HERTZ) * device.programmatic_edges)


def guesses_of(context: Context, blocks: int) -> dict[str, Scalar]:
    """How each of so many blocks asks L2 for experts, while it waits for the routes."""
    size, tuning = blocks * _GUESS_BYTES, context.tuning
    return {
        "pace": pace_of(context, size, tuning.guess_pace),
        "guesses": Scalar(tuning.guess_bytes // size),
    }


def with_prefetch(
    context: Context, anchor: int, launch: Launch, following: Launch, is_next: bool
) -> Launch:
    """Past other nodes, such as attention, it pays only for several tokens and packed weights."""
    flow, tuning = context.flow, context.tuning
    is_batch = context.most(flow.operands[anchor].x.rows) > 1
    pointers = {f"next_{part}": following.arguments[f"{part}0"] for part in _PARTS}
    codes, scales, _ = (
        flow.tensors[p.buffer].bytes_at({}) if isinstance(p, Pointer) and p.buffer else 0
        for p in pointers.values()
    )
    if not (is_next or (scales and is_batch)):
        return launch
    asked = min(tuning.batch_prefetch_bytes if is_batch else tuning.prefetch_bytes, codes)
    sharers = max(1, min(context.most(launch.grid[0]), _MOST_SHARERS))
    shares = (Scalar(size * asked // codes // sharers // 16 * 16) for size in (codes, scales))
    return replace(
        launch, arguments=launch.arguments | pointers | dict(zip(_SHARES, shares, strict=True))
    )
