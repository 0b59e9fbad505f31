"""Picks each token's experts, and their weights, from the router's logits."""

from typing import Literal

import numpy as np
from pydantic import FiniteFloat, PositiveInt

from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import Input, Op, Operands, OptionalInput, Result, Shapes
from mir_graph.graph.tensor import widen
from mir_graph.ops.experts import MAX_EXPERTS, MAX_SELECTED


class Route(Op):
    kind: Literal["route"] = "route"
    logits: Input
    bias: OptionalInput = None
    ids: Result
    routing: Result
    k: PositiveInt
    softmax: Literal["before", "after"] = "before"
    renormalize: bool = False
    scale: FiniteFloat = 1.0

    @property
    def sums_to_one(self) -> bool:
        """A softmax over all experts, renormalized, is the softmax over the chosen ones."""
        return self.softmax == "after" or self.renormalize

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "logits", "float32", (None, None))
        experts = t.logits.width
        self.expect(t, "bias", "bf16", (experts,))
        if self.k > min(experts, MAX_SELECTED) or experts > MAX_EXPERTS:
            self.refuse(
                f"cannot pick {self.k} of the {experts} experts in logits ({t.logits.name}); "
                f"the limits are {MAX_SELECTED} and {MAX_EXPERTS}"
            )
        shape = t.logits.rows, self.k
        return {"ids": (shape, "int32"), "routing": (shape, "float32")}

    def run(self, a: Operands) -> None:
        logits = a.logits if a.bias is None else a.logits + widen(a.bias)
        logits = np.fmax(logits, -np.inf)
        a.ids[...] = np.argsort(-logits, axis=1, kind="stable")[:, : a.k]
        shares = np.exp(logits - logits.max(1, keepdims=True))
        chosen = np.take_along_axis(shares, a.ids, 1)
        total = (chosen if self.sums_to_one else shares).sum(1, keepdims=True)
        a.routing[...] = chosen / total * a.scale


def route(
    logits: Tensor,
    k: int,
    *,
    softmax: Literal["before", "after"] = "before",
    renormalize: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The top `k` of float32 `logits[tokens, experts]` plus bf16 `bias[experts]`, best first.

    Gives int32 ids and float32 routing weights, both `[tokens, k]`. The weights are a softmax
    taken before or after the choice, made to sum to one if `renormalize`, and times `scale`.
    Ties go to the lower id and NaN ranks last, so the ids are always distinct and in range.
    """
    ids, routing = apply(Route, ("ids", "routing"), **locals())
    return ids, routing
