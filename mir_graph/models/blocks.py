"""The layers that all families share. Weights keep their names in the checkpoint."""

from dataclasses import dataclass
from typing import Literal

from mir_graph import ops
from mir_graph.graph.expr import Expr
from mir_graph.graph.graph import Graph, Tensor, apply
from mir_graph.models.config import DecoderConfig
from mir_graph.models.limits import PAGE_SLOTS, Limits
from mir_graph.ops.attention import BatchedAttention

_SMALLEST_EPSILON = 1e-37  # stands in for zero, which would divide zero by zero


@dataclass(frozen=True)
class Step:
    """What every layer knows about the step, as tensors on the device."""

    positions: Tensor
    frequencies: Tensor
    slots: Tensor
    page_table: Tensor
    state_rows: Tensor
    lengths: Tensor
    query_starts: Tensor | None
    longest: Expr


@dataclass(frozen=True)
class Blocks:
    graph: Graph
    config: DecoderConfig
    limits: Limits

    @property
    def epsilon(self) -> float:
        return max(self.config.rms_norm_eps, _SMALLEST_EPSILON)

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.graph.weight(f"{name}.weight", [self.graph._tensors[x.name].dim(-1)])
        return ops.rms_norm(x, weight, epsilon=self.epsilon)

    def linear(
        self,
        name: str,
        x: Tensor,
        outputs: int,
        biased: bool = False,
        heads: int | None = None,
        dtype: Literal["bf16", "float32"] = "bf16",
    ) -> Tensor:
        weight = self.graph.weight(f"{name}.weight", [outputs, self.graph._tensors[x.name].width])
        bias = self.graph.weight(f"{name}.bias", [outputs]) if biased else None
        return ops.linear(x, weight, bias, heads=heads, dtype=dtype)

    def attention(self, name: str, x: Tensor, step: Step, window: int | None) -> Tensor:
        c, dim = self.config, self.config.head_dim
        query, keys, values = (
            self.linear(f"{name}.{part}_proj", x, heads * dim, c.qkv_bias, heads)
            for part, heads in zip(
                "qkv",
                (c.num_attention_heads, c.num_key_value_heads, c.num_key_value_heads),
                strict=True,
            )
        )
        if c.qk_norm:
            query, keys = self.norm(f"{name}.q_norm", query), self.norm(f"{name}.k_norm", keys)
        query, keys = (
            ops.rope(part, step.positions, step.frequencies, factor=c.rope.attention_factor)
            for part in (query, keys)
        )
        pool = self.limits.pages, PAGE_SLOTS, c.num_key_value_heads, dim
        key_pages = self.graph.input(f"{name}.key_pages", pool, self.limits.kv_dtype)
        value_pages = self.graph.input(f"{name}.value_pages", pool, self.limits.kv_dtype)
        ops.kv_scatter(keys, values, key_pages, value_pages, step.slots)
        (mixed,) = apply(
            BatchedAttention,
            query=query,
            key_pages=key_pages,
            value_pages=value_pages,
            page_table=step.page_table,
            lengths=step.lengths,
            query_starts=step.query_starts,
            table_rows=step.state_rows,
            scale=dim**-0.5,
            window=window,
            split=self.limits.split_kv,
            longest=step.longest,
            appended=True,  # a page is copied before a sequence that shares it appends to it
        )
        return self.linear(f"{name}.o_proj", mixed, c.hidden_size, c.output_bias)

    def mlp(self, name: str, x: Tensor) -> Tensor:
        c = self.config
        gate = self.linear(f"{name}.gate_proj", x, c.intermediate_size, c.mlp_bias)
        up = self.linear(f"{name}.up_proj", x, c.intermediate_size, c.mlp_bias)
        gated = ops.gated_activation(gate, up, activation=c.activation)
        return self.linear(f"{name}.down_proj", gated, c.hidden_size, c.mlp_bias)

    def layer(self, index: int, x: Tensor, step: Step) -> Tensor:
        name = f"model.layers.{index}"
        with self.graph._scoped(f"layers.{index}."):
            normed = self.norm(f"{name}.input_layernorm", x)
            window = self.config.windows[index]
            x = ops.add(x, self.attention(f"{name}.self_attn", normed, step, window))
            normed = self.norm(f"{name}.post_attention_layernorm", x)
            return ops.add(x, self.mlp(f"{name}.mlp", normed))
