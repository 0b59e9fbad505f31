"""Applies what the fusions propose, as far as it is legal."""

from collections.abc import Sequence
from itertools import takewhile

from mir_graph.graph.op import Use
from mir_graph.planner.context import Context, Group
from mir_graph.planner.fusions import FUSIONS, IN_EVERY_REGIME
from mir_graph.planner.fusions.proposal import Fusion, Groups, Proposal


def merge(context: Context, groups: dict[int, Group], proposal: Proposal, name: str) -> None:
    """Applies a proposal, unless that would break the ops' order or hide a tensor still in use."""
    flow = context.flow
    parts = list(dict.fromkeys(groups[index] for index in proposal.ops))
    members = {index for part in parts for index in part.ops}
    anchor = parts[0].anchor
    uses = [use for index in members for use in flow.uses[index]]
    inner = {t for t, use in uses if use is Use.RESULT} & {t for t, use in uses if use is Use.READ}
    hidden = {*proposal.hidden, *(tensor for part in parts for tensor in part.hidden)}
    if (
        inner == hidden.union(proposal.kept)
        and len({flow.ops[index].when for index in members}) == 1
        and all(flow.tensors[tensor].role == "temporary" for tensor in hidden)
        and all(reader in members for tensor in proposal.hidden for reader in flow.readers[tensor])
        and all(
            groups[other].anchor < anchor for i in members for other in flow.before[i] - members
        )
        and all(groups[other].anchor > anchor for i in members for other in flow.after[i] - members)
    ):
        fusions = (*(fusion for part in parts for fusion in part.fusions), name)
        phases = tuple(parts) if proposal.phased else ()
        group = Group(tuple(sorted(members)), anchor, fusions, frozenset(hidden), phases)
        groups.update(dict.fromkeys(members, group))


def repeat(context: Context, groups: dict[int, Group], proposal: Proposal, name: str) -> None:
    """Gives a lone op to each group that reads it, unless its inputs could change in between."""
    flow, (index, *readers) = context.flow, proposal.ops
    parts = list(dict.fromkeys(groups[reader] for reader in readers))
    last = max(part.anchor for part in parts)
    if (
        len(groups[index].ops) == 1
        and all(flow.ops[reader].when == flow.ops[index].when for reader in readers)
        and all(flow.tensors[tensor].role == "temporary" for tensor in proposal.hidden)
        and all(i in readers or groups[i].anchor > last for i in flow.after[index])
    ):
        for part in parts:
            members, hidden = tuple(sorted((*part.ops, index))), part.hidden.union(proposal.hidden)
            group = Group(members, part.anchor, (*part.fusions, name), hidden)
            groups.update(dict.fromkeys(members, group))


def _applied(context: Context, fusions: Sequence[Fusion], before: Groups) -> dict[int, Group]:
    groups = dict(before)
    for fusion in fusions:
        for proposal in fusion(context, groups):
            (repeat if proposal.repeated else merge)(context, groups, proposal, fusion.__name__)
    return groups


def fuse_each(
    contexts: Sequence[Context], fusions: Sequence[Fusion] = FUSIONS
) -> list[list[Group]]:
    """For each regime of one graph, its ops in groups, in the order that they run."""
    alone = {index: Group((index,), index) for index in range(len(contexts[0].flow.ops))}
    first = list(takewhile(lambda fusion: fusion in IN_EVERY_REGIME, fusions))
    common = _applied(contexts[0], first, alone)
    fused = (_applied(context, fusions[len(first) :], common) for context in contexts)
    return [[group for i, group in groups.items() if i == group.anchor] for groups in fused]
