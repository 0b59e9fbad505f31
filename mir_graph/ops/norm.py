"""Root-mean-square normalization."""

from typing import Literal

import numpy as np

from mir_graph.graph.expr import Int, Real, minimum
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Input, Op, Operands, Result, Shapes
from mir_graph.graph.tensor import widen

MAX_WIDTH = 65536


class RMSNorm(Op):
    POSITIVE = ("epsilon",)
    kind: Literal["rms_norm"] = "rms_norm"
    x: Input
    weight: Input
    out: Result
    epsilon: Real
    rows: Int | None = None  # only this many first rows of x

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "x", "bf16")
        if len(t.x.shape) < 2 or t.x.shape[-1] > MAX_WIDTH:
            self.refuse(
                f"x ({t.x.name}) must be [tokens, ..., width] with a width of at most {MAX_WIDTH}, "
                f"but is {list(t.x.shape)}"
            )
        self.expect(t, "weight", "bf16", t.x.shape[-1:])
        rows = t.x.rows if self.rows is None else minimum(self.rows, t.x.rows)
        return {"out": ((rows, *t.x.shape[1:]), "bf16")}

    def run(self, a: Operands) -> None:
        x = widen(a.x[: len(a.out)])
        a.out[...] = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + a.epsilon) * widen(a.weight)


def rms_norm(x: Tensor, weight: Tensor, *, epsilon: Real = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * weight` over the last dimension, in bf16."""
    return apply(RMSNorm, x=x, weight=weight, epsilon=epsilon)[0]
