"""Nemotron-H and Nemotron 3: a layer is one of Mamba-2, attention, an MLP, or experts.

Attention has no positions, and the MLPs have no gate.
"""

from math import inf
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from mir_graph import nn

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLD_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_UNLIMITED = 1e30


def _or_old(name: str, old: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(old, name))


@nn.register("nemotron_h")
class NemotronH(nn.Architecture):
    EMBEDDING, LAYERS, FINAL_NORM = "backbone.embeddings", "backbone.layers", "backbone.norm_f"
    ALIASES = (("backbone.", "model."),)
    UNUSED = ("mtp.*",)  # the draft head
    LAYER_TYPES = tuple(_LETTERS.values())

    vocab_size: nn.Vocabulary = 131_072
    intermediate_size: nn.Width = 21_504
    num_key_value_heads: nn.Count = 8
    head_dim: nn.Count = 128
    max_position_embeddings: nn.Positions = 4096
    layer_norm_epsilon: nn.Epsilon = 1e-5
    sliding_window: None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    mlp_hidden_act: Literal["relu2"] = "relu2"

    mamba_num_heads: nn.Count = 128
    mamba_head_dim: nn.Count = 64
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_proj_bias: Literal[False] = False
    ssm_state_size: nn.Count = 128
    n_groups: nn.Count = _or_old("n_groups", "mamba_n_groups", 8)
    conv_kernel: nn.Count = _or_old("conv_kernel", "mamba_d_conv", 4)
    use_conv_bias: bool = _or_old("use_conv_bias", "mamba_conv_bias", True)
    use_bias: bool = False
    # JSON has no inf, so a quantized copy keeps the limit as its source spelled it.
    time_step_limit: Annotated[tuple[float, float], Field(exclude=True)] = _or_old(
        "time_step_limit", "mamba_dt_limit", (0.0, inf)
    )

    n_routed_experts: nn.Count = 8
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: nn.Count = 2
    moe_intermediate_size: nn.Width = 7688
    moe_shared_expert_intermediate_size: nn.Width = 7688
    moe_latent_size: nn.Width | None = None
    routed_scaling_factor: nn.Factor = 1.0
    norm_topk_prob: bool = True
    n_group: nn.Count = 1
    topk_group: nn.Count = 1

    @field_validator("time_step_limit", mode="before")
    @classmethod
    def _only_a_floor(cls, limit: Any) -> Any:
        match limit:
            case None:
                return 0.0, inf
            case [int() | float() as least, {"__float__": "Infinity"}] if 0 <= least <= 1:
                return least, inf
            case [int() | float() as least, int() | float() as most] if (
                0 <= least <= 1 and most >= _UNLIMITED
            ):
                return least, inf
        raise ValueError(f"{limit!r:.80} is not supported. It takes a floor from 0 to 1, and inf")

    @model_validator(mode="before")
    @classmethod
    def _list_layers(cls, raw: Any) -> Any:
        """The layers have three spellings, and their list overrides `num_hidden_layers`."""
        types = raw.get("layers_block_type") or raw.get("layer_types")
        if types is None:
            pattern = str(raw.get("hybrid_override_pattern") or "ME*-")
            if unknown := set(pattern) - _LETTERS.keys():
                raise ValueError(f"hybrid_override_pattern has {min(unknown)!r}. Use M, *, - and E")
            types = [_LETTERS[letter] for letter in pattern]
        if not isinstance(types, list):
            raise ValueError(f"layers_block_type is {types!r:.80}. Make it a list")
        types = [_OLD_TYPES.get(str(kind), kind) for kind in types]
        return {**raw, "layer_types": types, "num_hidden_layers": len(types)}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.sizes().check()
        return self

    def sizes(self) -> nn.RecurrentSizes:
        return nn.RecurrentSizes(
            heads=self.mamba_num_heads,
            key_heads=self.n_groups,
            key_dim=self.ssm_state_size,
            value_dim=self.mamba_head_dim,
            taps=self.conv_kernel,
        )

    def norm(self, b: nn.Builder, name: str, x: nn.Tensor) -> nn.Tensor:
        return b.rms_norm(name, x, self.layer_norm_epsilon)

    def layer(self, b: nn.Builder, x: nn.Tensor, index: int) -> nn.Tensor:
        m, normed = b.at("mixer"), self.norm(b, "norm", x)
        match self.layer_type(index):
            case "linear_attention":
                mixed = nn.mamba2(
                    m,
                    normed,
                    self.sizes(),
                    self.layer_norm_epsilon,
                    bias=self.use_bias,
                    conv_bias=self.use_conv_bias,
                    least_step=self.time_step_limit[0],
                )
            case "full_attention":
                q, k, v = self.qkv(m, normed)
                mixed = m.linear("o_proj", m.attend(q, m.cache(k, v)), self.hidden_size)
            case "mlp":
                mixed = nn.mlp(m, normed, self.intermediate_size, "ungated_relu2")
            case _:
                mixed = self.moe(m, normed)
        return nn.ops.add(x, mixed)

    def moe(self, b: nn.Builder, x: nn.Tensor) -> nn.Tensor:
        count, chosen, width = (
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
        )
        router = b.weight("gate.weight", [count, self.hidden_size], spread=self.hidden_size**-0.5)
        routing: dict[str, Any] = {
            "sigmoid": True,
            "choice_bias": b.weight(
                "gate.e_score_correction_bias", [count], "float32", spread=0.01
            ),
            "groups": self.n_group,
            "best_groups": self.topk_group,
            "renormalize": self.norm_topk_prob,
            "scale": self.routed_scaling_factor,
        }
        shared = nn.SharedExpert("shared_experts", self.moe_shared_expert_intermediate_size)
        if self.moe_latent_size is None:
            options = {"router": router, "shared": shared, **routing}
            return nn.mixture(b, x, count, chosen, width, "ungated_relu2", **options)
        ids, shares = nn.ops.route(nn.ops.linear(x, router, dtype="float32"), chosen, **routing)
        latent = b.linear("fc1_latent_proj", x, self.moe_latent_size)
        routed = nn.experts(b, latent, ids, shares, count, width, "ungated_relu2")
        always = nn.mlp(b.at(shared.name), x, shared.width, "ungated_relu2")
        return nn.ops.add(b.linear("fc2_latent_proj", routed, self.hidden_size), always)
