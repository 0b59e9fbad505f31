"""Rows of a table, picked by ids in device memory."""

from typing import Literal

from pydantic import FiniteFloat

from mir_graph.graph.expr import Values, evaluate
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Cost, Input, Operands, Result, Shapes
from mir_graph.ops.packed import Matrix, ReadsMatrix, matrix_fields


class Embedding(ReadsMatrix):
    kind: Literal["embedding"] = "embedding"
    table: Input
    ids: Input
    out: Result
    scale: FiniteFloat = 1.0

    def shapes(self, t: Operands) -> Shapes:
        self.expect_matrix(t, "table", 2)
        self.expect(t, "ids", "int32", (None,))
        return {"out": ((t.ids.rows, self.columns(t.table)), "bf16")}

    def run(self, a: Operands) -> None:
        known = (a.ids >= 0) & (a.ids < len(a.table))
        a.out[known] = self.values(a, a.table, a.ids[known]) * a.scale
        a.out[~known] = 0

    def cost(self, t: Operands, values: Values) -> Cost:
        read = evaluate(t.ids.rows, values) * self.stored_bytes(t, t.table)
        written = t.out.bytes_at(values)
        return Cost(read, written) if t.table.role == "weight" else Cost(0, read + written)


def embedding(table: Matrix, ids: Tensor, *, scale: float = 1.0) -> Tensor:
    """Rows int32 `ids[tokens]` of `table[rows, width]`, times `scale`, as bf16.

    The table is bf16, `Affine` or `MXFP4`. An id out of range gives zeros.
    """
    return apply(Embedding, **matrix_fields(table, "table"), ids=ids, scale=scale)[0]
