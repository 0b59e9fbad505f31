"""Passes over a chain of launches: place buffers, choose edges, and list what each name rebinds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mir_graph.graph.expr import bounds, names_in
from mir_graph.graph.tensor import TensorSpec
from mir_graph.planner.context import Context
from mir_graph.planner.launch import AXES, Launch, Message, Scalar
from mir_graph.planner.plan import Placement

Chain = Sequence[Launch | None]
ALIGNMENT = 256


def place(context: Context, chain: Chain) -> dict[str, Placement]:
    """Gives each temporary the lowest offset that is free throughout its life, largest first."""
    sizes: dict[str, int] = {}
    lives: dict[str, tuple[int, int]] = {}
    for node, launch in enumerate(chain):
        if launch is None:
            continue
        for name in (argument.buffer or "" for argument in launch.buffers()):
            spec = context.flow.tensors.get(name)
            if name in launch.scratch:
                sizes[name] = launch.scratch[name]
            elif spec and spec.role == "temporary" and name not in sizes:
                sizes[name] = spec.largest_bytes(context.ranges)
        # An op's definition may read a tensor that its kernel knows only through a schedule.
        operands = [name for i in launch.ops for _, name, _ in context.flow.ops[i].tensors()]
        for name in sizes.keys() & {*operands, *(a.buffer for a in launch.buffers())}:
            lives[name] = lives.get(name, (node, node))[0], node

    placements: dict[str, Placement] = {}
    live_at: dict[int, list[Placement]] = defaultdict(list)
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        first, last = lives[name]
        nodes = range(first, last + 1)
        offset = 0
        for start, size in sorted({(p.offset, p.bytes) for node in nodes for p in live_at[node]}):
            if offset + sizes[name] <= start:
                break
            offset = max(offset, -(-(start + size) // ALIGNMENT) * ALIGNMENT)
        placements[name] = Placement(offset, sizes[name], first, last)
        for node in nodes:
            live_at[node].append(placements[name])
    return placements


def plain_edges(chains: Sequence[tuple[Context, Chain]]) -> set[int]:
    """The nodes that must not start until the one before has ended, in any regime.

    These are kernels that do not wait, and the successors of whatever writes a buffer that a later
    kernel reads before its wait. A plain edge is extended over nodes that may be disabled.
    """
    plain = {0}
    for context, chain in chains:
        certain = [
            launch is not None and all(bounds(n, context.ranges)[0] > 0 for n in launch.grid)
            for launch in chain
        ]
        writers: dict[str | None, int] = {}
        for node, launch in enumerate(chain):
            if launch is None:
                continue
            if not launch.overlaps:
                before = max((i for i in range(node) if certain[i]), default=0)
                plain.update(range(before + 1, node + 1))
            early = [writers[a.buffer] for a in launch.buffers() if a.early and a.buffer in writers]
            if early:
                after = next((i for i in range(max(early) + 1, node) if certain[i]), node)
                plain.update(range(max(early) + 1, after + 1))
            writers |= {a.buffer: node for a in launch.buffers() if a.access != "read"}
    return plain


def bindings(
    tensors: Mapping[str, TensorSpec], chain: Chain
) -> dict[str, tuple[tuple[int, str], ...]]:
    sites: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for node, launch in enumerate(chain):
        if launch is None:
            continue
        for axis, size in zip(AXES, launch.grid, strict=True):
            for name in sorted(names_in(size)):
                sites[name].append((node, axis))
        for target, argument in launch.arguments.items():
            if isinstance(argument, Scalar):
                for name in sorted(names_in(argument.value)):
                    sites[name].append((node, target))
            elif isinstance(argument, Message):
                sites[argument.name].append((node, target))
            elif (spec := tensors.get(argument.buffer or "")) and spec.role != "temporary":
                sites[spec.name].append((node, target))
    return {name: tuple(found) for name, found in sites.items()}
