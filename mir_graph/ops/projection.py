"""The product of activations and a weight matrix."""

from typing import Literal

from pydantic import PositiveInt

from mir_graph.graph.expr import Values, evaluate
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Cost, Input, Op, Operands, OptionalInput, Result, Shapes
from mir_graph.graph.tensor import widen

_WIDENED_AT_ONCE = 1 << 22  # elements, which bounds the memory that a large weight needs


class Linear(Op):
    kind: Literal["linear"] = "linear"
    x: Input
    weight: Input
    bias: OptionalInput = None
    out: Result
    heads: PositiveInt | None = None
    dtype: Literal["bf16", "float32"] = "bf16"

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "x", "bf16")
        self.expect(t, "weight", "bf16", (None, t.x.width))
        self.expect_fixed(t, "weight")
        outputs = t.weight.rows
        self.expect(t, "bias", "bf16", (outputs,))
        if self.heads is None:
            return {"out": ((t.x.rows, outputs), self.dtype)}
        if outputs % self.heads:
            self.refuse(f"the {outputs} rows of {t.weight.name} do not make {self.heads} heads")
        return {"out": ((t.x.rows, self.heads, outputs // self.heads), self.dtype)}

    def run(self, a: Operands) -> None:
        outputs, inputs = a.weight.shape
        x, out = widen(a.x).reshape(-1, inputs), a.out.reshape(-1, outputs)
        step = max(1, _WIDENED_AT_ONCE // inputs)
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            product = x @ widen(a.weight[rows]).T
            out[:, rows] = product if a.bias is None else product + widen(a.bias[rows])

    def cost(self, t: Operands, values: Values) -> Cost:
        flops = 2 * evaluate(t.x.rows, values) * t.x.width * t.out.width
        return super().cost(t, values)._replace(flops=flops)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    heads: int | None = None,
    dtype: Literal["bf16", "float32"] = "bf16",
) -> Tensor:
    """`x @ weight.T + bias`, for bf16 `x[tokens, ...]` of K values a token and `weight[N, K]`.

    The result is `[tokens, N]`, or `[tokens, heads, N / heads]`.
    """
    return apply(Linear, x=x, weight=weight, bias=bias, heads=heads, dtype=dtype)[0]
