"""Layers repeat, so a group that is like an earlier one takes its launches under other names.

A lowering may therefore look beyond its group only at what `_surroundings` describes, and names
any scratch of its own after one of the group's ops. Shared scratch is named after its inputs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from mir_graph.graph.op import Use
from mir_graph.planner.context import Dataflow, Group
from mir_graph.planner.launch import Launch, Pointer

_NUMBER = re.compile(r"\d+")


def _numbering() -> dict[Hashable, int]:
    """Gives equal things one number, which is quicker to compare than they are."""
    return defaultdict(count().__next__)


def _forms(flow: Dataflow) -> list[int]:
    """Each op, apart from the names of its tensors."""
    numbers, forms = _numbering(), []
    for op in flow.ops:
        specs = {field: flow.tensors[name] for field, name, _ in op.tensors()}
        operands = tuple((field, s.shape, s.dtype, s.role) for field, s in specs.items())
        forms.append(numbers[repr(op.scalars()), operands])
    return forms


def _surroundings(flow: Dataflow) -> list[int]:
    """Each op's form, and for each operand: the forms of its readers, how often it was written
    before, and which of those forms have read it since."""
    forms, numbers, described = _forms(flow), _numbering(), []
    readers = {name: numbers[tuple(forms[i] for i in ops)] for name, ops in flow.readers.items()}
    writes: dict[str, int] = defaultdict(int)
    since: dict[str, frozenset[int]] = defaultdict(frozenset)
    # A launch may read a published count whether or not it is an operand, so it has no like.
    readers |= {name: numbers[name] for name in flow.published.values()}
    for uses, form in zip(flow.uses, forms, strict=True):
        operands = tuple((readers.get(name), writes[name], since[name]) for name, _ in uses)
        described.append(numbers[form, operands])
        for name, use in uses:
            writes[name] += use is not Use.READ
            since[name] = since[name] | {form} if use is Use.READ else frozenset()
    return described


class Outline(NamedTuple):
    group: Group
    likeness: int  # equal for groups that differ only in the names of their tensors
    names: tuple[str, ...]  # in an order that such groups share


class Outlines(dict[Group, Outline]):
    """Of the groups of one graph, in any regime."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._surroundings, self._numbers = flow, _surroundings(flow), _numbering()

    def __missing__(self, group: Group) -> Outline:
        places = _numbering()
        used = [name for i in group.ops for name, _ in self._flow.uses[i]]
        likeness = (
            tuple(self._surroundings[index] for index in group.ops),
            tuple(places[name] for name in used),
            group.ops.index(group.anchor),
            group.fusions,
        )
        self[group] = Outline(group, self._numbers[likeness], tuple(dict.fromkeys(used)))
        return self[group]


def _renamed(launch: Launch, names: dict[str, str], ops: tuple[int, ...]) -> Launch:
    arguments = dict(launch.arguments)
    for target, argument in launch.arguments.items():
        if argument.kind == "pointer" and argument.buffer in names:
            arguments[target] = Pointer(names[argument.buffer], argument.access, argument.early)
        elif argument.kind == "message" and argument.name in names:
            arguments[target] = replace(argument, name=names[argument.name])
        elif argument.kind == "tensor_map" and argument.buffer in names:
            arguments[target] = replace(argument, buffer=names[argument.buffer])
    return replace(
        launch,
        arguments=arguments,
        ops=ops,
        scratch={names[name]: size for name, size in launch.scratch.items()},
    )


def reusing(
    lower: Callable[[Group], list[Launch]], outlines: Outlines
) -> Callable[[Group], list[Launch]]:
    """`lower`, for the groups of one regime, called only for the first of each likeness."""
    earlier: dict[int, tuple[Outline, list[Launch]]] = {}

    def launches_of(group: Group) -> list[Launch]:
        outline = outlines[group]
        if outline.likeness in earlier:
            model, launches = earlier[outline.likeness]
            pairs = zip(model.names, outline.names, strict=True)
            names = {old: new for old, new in pairs if old != new}
            shared = (a.buffer for launch in launches if launch.shared for a in launch.buffers())
            if names.keys().isdisjoint(shared):
                ops = dict(zip(map(str, model.group.ops), map(str, group.ops), strict=True))
                for name in (n for each in launches if not each.shared for n in each.scratch):
                    names[name] = _NUMBER.sub(lambda found: ops[found[0]], name, count=1)
                return [
                    launch if launch.shared else _renamed(launch, names, group.ops)
                    for launch in launches
                ]
        earlier[outline.likeness] = outline, lower(group)
        return earlier[outline.likeness][1]

    return launches_of
