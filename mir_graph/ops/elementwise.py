"""Ops that join two bf16 tensors of one shape, element by element."""

from typing import Literal

import numpy as np

from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Input, Op, Operands, Result, Shapes
from mir_graph.graph.tensor import HostArray, widen

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
DEFAULT_LIMIT = 7.0


def _gated(activation: Activation, x: HostArray, up: HostArray, limit: float) -> HostArray:
    """Every kind has `x * sigmoid(2u)`, written through tanh, which cannot overflow."""
    if activation == "clamped_swiglu":
        x, up = np.minimum(x, limit), np.clip(up, -limit, limit) + 1
        inner = 0.851 * x
    else:
        inner = x / 2 if activation == "silu" else 0.7978845608028654 * (x + 0.044715 * x * x * x)
    result: HostArray = x / 2 * (1 + np.tanh(inner)) * up
    return result


class Add(Op):
    kind: Literal["add"] = "add"
    a: Input
    b: Input
    out: Result

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "a", "bf16")
        self.expect(t, "b", "bf16", t.a.shape)
        return {"out": (t.a.shape, "bf16")}

    def run(self, a: Operands) -> None:
        a.out[...] = widen(a.a) + widen(a.b)


class GatedActivation(Op):
    POSITIVE = ("limit",)
    kind: Literal["gated_activation"] = "gated_activation"
    gate: Input
    up: Input
    out: Result
    activation: Activation
    limit: float = DEFAULT_LIMIT

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "gate", "bf16")
        self.expect(t, "up", "bf16", t.gate.shape)
        return {"out": (t.gate.shape, "bf16")}

    def run(self, a: Operands) -> None:
        a.out[...] = _gated(self.activation, widen(a.gate), widen(a.up), a.limit)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`."""
    return apply(Add, a=a, b=b)[0]


def gated_activation(
    gate: Tensor, up: Tensor, *, activation: Activation = "silu", limit: float = DEFAULT_LIMIT
) -> Tensor:
    """`activation(gate) * up`, for `"silu"` or `"gelu_tanh"`.

    `"clamped_swiglu"` is `g * sigmoid(1.702 * g) * (clip(up, -limit, limit) + 1)`, where `g` is
    `min(gate, limit)`.
    """
    return apply(GatedActivation, gate=gate, up=up, activation=activation, limit=limit)[0]
