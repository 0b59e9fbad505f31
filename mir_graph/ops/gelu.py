"""The Gaussian error linear unit."""

import math
from functools import cache
from typing import Literal

import numpy as np

from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Input, Op, Operands, Result, Shapes
from mir_graph.graph.tensor import NUMPY_TYPES, HostArray, widen

Form = Literal["erf", "tanh"]


@cache
def _of_every_bf16(form: Form) -> HostArray:
    """The results by the input's bits. NumPy has no erf, and bf16 has few values."""
    x = widen(np.arange(2**16, dtype=np.uint16).view(NUMPY_TYPES["bf16"])).astype(np.float64)
    if form == "erf":
        twice_share = np.array([math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    else:
        twice_share = 2 / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    results: HostArray = (x / 2 * twice_share).astype(NUMPY_TYPES["bf16"])
    return results


class Gelu(Op):
    kind: Literal["gelu"] = "gelu"
    x: Input
    out: Result
    form: Form

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "x", "bf16")
        return {"out": (t.x.shape, "bf16")}

    def run(self, a: Operands) -> None:
        bits = a.x.astype(NUMPY_TYPES["bf16"], copy=False).view(np.uint16)  # a fused x is wider
        a.out[...] = _of_every_bf16(self.form)[bits]


def gelu(x: Tensor, *, form: Form = "erf") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2` of any shape in bf16, or its `"tanh"` approximation."""
    return apply(Gelu, x=x, form=form)[0]
