"""Rotary position embedding."""

from typing import Literal

import numpy as np

from mir_graph.graph.expr import Real
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Input, Op, Operands, Result, Shapes
from mir_graph.graph.tensor import widen

MAX_DIM = 256


class Rope(Op):
    POSITIVE = ("factor",)
    kind: Literal["rope"] = "rope"
    x: Input
    positions: Input
    frequencies: Input
    out: Result
    factor: Real = 1.0

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "x", "bf16", (None, None, None))
        dim = t.x.dim(2)
        if dim % 2 or dim > MAX_DIM:
            self.refuse(f"x ({t.x.name}) needs an even head dim of at most {MAX_DIM}, not {dim}")
        self.expect(t, "positions", "int32", (t.x.rows,))
        self.expect(t, "frequencies", "float32", (dim // 2,))
        return {"out": (t.x.shape, "bf16")}

    def run(self, a: Operands) -> None:
        angles = a.positions.astype(np.float32)[:, None, None] * a.frequencies
        cos, sin = np.cos(angles) * a.factor, np.sin(angles) * a.factor
        first, second = np.split(widen(a.x), 2, axis=-1)
        a.out[...] = np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, *, factor: Real = 1.0) -> Tensor:
    """Rotates dims `i` and `i + D/2` of bf16 `x[tokens, heads, D]`, and scales them by `factor`.

    The angle is int32 `positions[token]` times float32 `frequencies[i]`.
    """
    return apply(Rope, x=x, positions=positions, frequencies=frequencies, factor=factor)[0]
