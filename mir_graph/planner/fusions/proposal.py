"""What a fusion proposes."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from mir_graph.ops.projection import Projection
from mir_graph.planner.context import Context, Group

Groups = Mapping[int, Group]  # each op's group


class Proposal(NamedTuple):
    ops: list[int]  # their groups merge, and run where the first one's did
    hidden: list[str]  # tensors that would never reach memory
    repeated: bool = False  # instead, the first op joins the group of each of the others
    kept: tuple[str, ...] = ()  # tensors that the kernel both uses and writes to memory
    phased: bool = False  # the two groups become the phases of one


Fusion = Callable[[Context, Groups], Iterator[Proposal]]


def whole_group(context: Context, groups: Groups, tensors: list[str]) -> list[int] | None:
    """The projections that give `tensors`, if they are one whole group."""
    made = [context.flow.producer(name, Projection) for name in tensors]
    ops = [index for index in made if index is not None]
    return ops if len(ops) == len(made) and sorted(ops) == list(groups[ops[0]].ops) else None
