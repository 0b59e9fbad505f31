"""Up to three projections of one input, with whatever was fused around them."""

from collections.abc import Sequence
from typing import NamedTuple

from mir_graph.ops.elementwise import Add, GatedActivation
from mir_graph.ops.encodings import BAND_ROWS
from mir_graph.ops.gelu import Gelu
from mir_graph.ops.kv import KVScatter
from mir_graph.ops.packed import Format
from mir_graph.ops.projection import Linear, Projection
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, read, real, write
from mir_graph.planner.lowering.heads import query_and_key
from mir_graph.planner.lowering.rowwise import activation_number
from mir_graph.planner.lowering.warp_tiles import numbered

TOKEN_TILES = (16, 32, 64, 128, 256)


class Epilogue(NamedTuple):
    """What becomes of the products."""

    biases: list[str | None]
    outputs: list[str]
    residual: str | None = None
    beta: float = 1.0  # the residual's factor
    gate: GatedActivation | None = None
    scale: float = 1.0
    wide: bool = False  # float32 outputs
    ungated: GatedActivation | Gelu | None = None  # a GELU, or a ReLU that gates its own input

    @property
    def activation(self) -> int:
        return activation_number(self.gate or self.ungated)

    def arguments(self, early: bool) -> dict[str, Argument]:
        return {
            **{name: read(bias, early) for name, bias in numbered("bias", self.biases)},
            **{name: write(out) for name, out in numbered("out", self.outputs)},
            "residual": read(self.residual),
            "scale": real(self.scale),
            "limit": real(self.gate.limit if self.gate else 0),
        }


class Projections(NamedTuple):
    """Products in the kernel's order."""

    x: str
    k: int
    weights: list[str]
    sizes: list[int]
    epilogue: Epilogue
    format: Format = Format()
    ops: Sequence[Projection] = ()

    @property
    def scale_rows(self) -> int:
        """Those that have the same scales, in every matrix."""
        return BAND_ROWS if self.ops and all(op.banded for op in self.ops) else 1


def projections(context: Context, group: Group) -> Projections:
    first, t = context.anchor(group, Projection)
    by_output = {op.out: op for op in context.members(group, Projection)}
    order, outputs, residual = list(by_output), list(by_output), None
    ungated: GatedActivation | Gelu | None = context.member(group, Gelu)
    if ungated:
        outputs = [ungated.out]
    if gate := context.member(group, GatedActivation):
        order, outputs = [gate.gate, gate.up], [gate.out]
        if gate.gate == gate.up:
            order, gate, ungated = [gate.up], None, gate
    if add := next((a for a in context.members(group, Add) if {a.a, a.b} & by_output.keys()), None):
        outputs, residual = [add.out], add.b if add.a in by_output else add.a
    if store := context.member(group, KVScatter):
        query, key = query_and_key(context, group)
        order, outputs = [query.x, key.x, store.values], [query.out]
    ops = [by_output[name] for name in order]
    epilogue = Epilogue([op.bias for op in ops], outputs, residual, gate=gate, ungated=ungated)
    if isinstance(first, Linear):
        epilogue = epilogue._replace(scale=first.scale, wide=first.dtype == "float32")
    weights = [op.weight for op in ops]
    sizes = [context.flow.tensors[name].dim(-2) for name in weights]
    k, form = first.columns(t.weight), first.format(t, t.weight)
    return Projections(first.x, k, weights, sizes, epilogue, form, ops)
