"""From the contents of config.json to a DecoderConfig."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from mir_graph.errors import CheckpointError
from mir_graph.models.config import DecoderConfig, Family
from mir_graph.models.fields import refuse_unless_neutral
from mir_graph.models.llama import Llama
from mir_graph.models.mistral import Mistral
from mir_graph.models.qwen2 import Qwen2
from mir_graph.models.qwen3 import Qwen3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}

# Settings that change the maths, each with the values at which it does nothing.
# A family that implements one declares it as a field, which lifts the refusal.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "quantization": ({},),
    "quantization_config": ({},),
    "compression_config": ({},),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "clip_qkv": (),
    "query_pre_attn_scalar": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "scale_emb": (1,),
    "scale_depth": (),
    "rotary_pct": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "no_rope_layers": ([],),
    "alibi": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": ({},),
    "per_layer_config": ({},),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "mlp_bias": (False,),
}
# What a text model takes from the config of a wrapper of another type.
_INHERITED = ("tie_word_embeddings", "quantization", "quantization_config")


def parse_config(raw: Mapping[str, Any], source: str = "config.json") -> DecoderConfig:
    """Check and normalize a config. `source` names it in errors."""
    try:
        raw = _text_settings(raw)
        family = _family(raw.get("model_type"))
        lacking = {key: ok for key, ok in _NEUTRAL.items() if key not in family.model_fields}
        refuse_unless_neutral(raw, lacking)
        return family.model_validate(raw).normalize(raw)
    except ValidationError as error:
        raise CheckpointError(f"{source}: {_describe(error)}.") from None
    except ValueError as error:
        raise CheckpointError(f"{source}: {error}.") from None


def _text_settings(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = raw.get("text_config")
    if nested is None:
        return raw
    if not isinstance(nested, Mapping):
        raise ValueError(f"text_config is {nested!r:.80}. Make it an object or null")
    if nested.get("model_type") in (None, raw.get("model_type")):
        return {**raw, **nested, "model_type": raw.get("model_type")}
    return {**nested, **{key: raw.get(key) for key in _INHERITED if nested.get(key) is None}}


def _family(model_type: object) -> type[Family]:
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    fault = "is missing" if model_type is None else f"{model_type!r:.80} is not supported"
    raise ValueError(f"model_type {fault}. Use one of: {', '.join(FAMILIES)}")


def _describe(error: ValidationError) -> str:
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"]))
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{field} is missing. Add it"
    if fault["type"] == "value_error" and isinstance(fault["input"], Mapping):
        return message  # A check across fields, which names them itself.
    return f"{field} is {fault['input']!r:.80}. {message}"
