"""The parts of a plan that the passes work out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mir_graph.planner.launch import Launch

REGIME_TOPS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
ROW_TOPS = (1, 8, 32, 128)  # those for a dense product whose rows the regime leaves open


def cut_spans(low: int, high: int, all_tops: Sequence[int]) -> list[tuple[int, int]]:
    """Runs of row counts that share their kernels."""
    tops = [top for top in all_tops if low <= top < high]
    return list(zip([low, *(top + 1 for top in tops)], [*tops, high], strict=True))


@dataclass(frozen=True, slots=True)
class Node:
    """A kernel node. Over a programmatic edge it may start before the one before it ends."""

    name: str
    edge: Literal["plain", "programmatic"]


@dataclass(frozen=True, slots=True)
class Placement:
    """A buffer's bytes in the arena, from the first node that uses it through the last."""

    offset: int
    bytes: int
    first: int
    last: int


@dataclass(frozen=True, slots=True)
class Regime:
    """What every node does while the plan's regime variable is within `[low, high]`."""

    low: int
    high: int
    launches: tuple[Launch | None, ...]  # one for each node; None disables it
    placements: dict[str, Placement]
    # Each step variable or bindable tensor, and the (node, argument or grid axis) that it changes.
    bindings: dict[str, tuple[tuple[int, str], ...]]
