"""Rows of a table, picked by ids in device memory."""

from typing import Literal

from mir_graph.graph.expr import Values
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Cost, Input, Op, Operands, Result, Shapes


class Embedding(Op):
    kind: Literal["embedding"] = "embedding"
    table: Input
    ids: Input
    out: Result

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "table", "bf16", (None, None))
        self.expect(t, "ids", "int32", (None,))
        return {"out": ((t.ids.rows, t.table.width), "bf16")}

    def run(self, a: Operands) -> None:
        known = (a.ids >= 0) & (a.ids < len(a.table))
        a.out[known] = a.table[a.ids[known]]
        a.out[~known] = 0

    def cost(self, t: Operands, values: Values) -> Cost:
        moved = t.out.bytes_at(values)
        return Cost(moved, moved) if t.table.role == "weight" else Cost(0, 2 * moved)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """Rows int32 `ids[tokens]` of bf16 `table[rows, width]`. An id out of range gives zeros."""
    return apply(Embedding, table=table, ids=ids)[0]
