"""The product of activations and a weight matrix."""

from typing import ClassVar, Literal

from pydantic import FiniteFloat, PositiveInt

from mir_graph.graph.expr import Values, ceil_div, evaluate
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Cost, Input, Operands, OptionalInput, Result, Shapes
from mir_graph.graph.tensor import widen
from mir_graph.ops.columns import take_columns
from mir_graph.ops.encodings import BAND_ROWS, rounded_to_fp8
from mir_graph.ops.packed import Matrix, ReadsMatrix, Reordered, matrix_fields

_WIDENED_AT_ONCE = 1 << 22  # elements, which bounds the memory that a large weight needs


class Projection(ReadsMatrix):
    """What dense and expert projections share, and so what their fusions go by."""

    MOST_UNROUNDED: ClassVar[int] = 16  # tokens; the top of a regime

    x: Input
    weight: Input
    bias: OptionalInput = None
    out: Result

    def rounds_x(self, tokens: int) -> bool:
        """Whether x is first rounded to FP8. A few tokens are bound by memory, and gain nothing."""
        return self.encoding == "w8a8" and tokens > self.MOST_UNROUNDED


class Linear(Projection):
    kind: Literal["linear"] = "linear"
    heads: PositiveInt | None = None
    dtype: Literal["bf16", "float32"] = "bf16"
    scale: FiniteFloat = 1.0

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "x", "bf16")
        self.expect_matrix(t, "weight", 2, t.x.width)
        self.expect_fixed(t, "weight")
        outputs = t.weight.rows
        self.expect(t, "bias", "bf16", (outputs,))
        if self.heads is None:
            return {"out": ((t.x.rows, outputs), self.dtype)}
        if outputs % self.heads:
            self.refuse(f"the {outputs} rows of {t.weight.name} do not make {self.heads} heads")
        return {"out": ((t.x.rows, self.heads, outputs // self.heads), self.dtype)}

    def rounds_x(self, tokens: int) -> bool:
        return self.dtype == "bf16" and super().rounds_x(tokens)  # never for logits

    def run(self, a: Operands) -> None:
        if not len(a.x):
            return
        x, out = widen(a.x).reshape(len(a.x), -1), a.out.reshape(len(a.x), -1)
        if self.rounds_x(len(x)):
            x = rounded_to_fp8(x)
        step = max(1, _WIDENED_AT_ONCE // x.shape[1])
        for first in range(0, len(a.weight), step):
            rows = slice(first, first + step)
            product = x @ self.values(a, a.weight, rows).T
            out[:, rows] = (product if a.bias is None else product + widen(a.bias[rows])) * a.scale

    def cost(self, t: Operands, values: Values) -> Cost:
        flops = 2 * evaluate(t.x.rows, values) * t.x.width * t.out.width
        cost = super().cost(t, values)
        unread = (
            t.scales.row_bytes * (t.scales.rows - ceil_div(t.scales.rows, BAND_ROWS))
            if self.banded
            else 0
        )
        return cost._replace(resident_bytes=cost.resident_bytes - unread, flops=flops)


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    heads: int | None = None,
    dtype: Literal["bf16", "float32"] = "bf16",
    scale: float = 1.0,
) -> Tensor:
    """`(x @ weight.T + bias) * scale`, for bf16 `x[tokens, ...]` of K values a token.

    `weight` is `[N, K]`: bf16, `Affine` or `MXFP4`. The result is `[tokens, N]`, or
    `[tokens, heads, N / heads]`.
    """
    if isinstance(weight, Reordered):
        x, weight = take_columns(x, weight.order), weight.sorted
    fields = matrix_fields(weight)
    return apply(Linear, x=x, **fields, bias=bias, heads=heads, dtype=dtype, scale=scale)[0]
