"""Tiny checkpoints of the families with recurrent state, made from a seed."""

import json
import math
import re

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests import tiny, tiny_vision

_COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.END_OF_TURN,
}
_QWEN = {
    **_COMMON,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_value_heads": 6,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_NEMOTRON = {
    **_COMMON,
    "model_type": "nemotron_h",
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 64,
    "conv_kernel": 4,
    "time_step_min": 0.25,  # only for initializing, and high enough to show if taken as a floor
    "layer_norm_epsilon": 1e-5,
    "attention_bias": False,
    "mlp_bias": False,
    "mamba_proj_bias": False,
    "use_bias": False,
    "use_conv_bias": True,
}
_NEMOTRON_MOE = {
    **_NEMOTRON,
    "layers_block_type": ["mamba", "attention", "moe"],
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
HYBRIDS = {
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M*-M"},
    "nemotron_h-moe": _NEMOTRON_MOE,
    "nemotron_h-latent": _NEMOTRON_MOE
    | {"moe_latent_size": 64, "n_group": 4, "topk_group": 2, "time_step_limit": [0.25, math.inf]},
    "qwen3_5": _QWEN | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {
        **_QWEN,
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
}
MLX_HYBRIDS = ["mlx-qwen3_5_moe", "mlx-nemotron_h-moe"]  # in fixtures/, as mlx-lm packed them
LONG, LONG_KEPT = 4100, 48  # tokens in a long run, and the last positions that its fixture has


def write_hybrid(name, folder, weights=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(HYBRIDS[name] | changes))
    save_file(weights or hybrid_weights(name, **changes), folder / "model.safetensors")
    tiny.write_tokenizer(folder)
    return folder


def write_seeing_hybrid(name, folder):
    """The model inside its wrapper, with the tiny Qwen3-VL's tower, less its deep features."""
    config = tiny_vision.vision_config("qwen3_vl")
    config |= {"model_type": name, "text_config": HYBRIDS[name]}
    del config["vision_config"]["deepstack_visual_indexes"]
    weights = {
        tensor: array
        for tensor, array in tiny_vision.vision_weights("qwen3_vl").items()
        if "visual" in tensor and "deepstack" not in tensor
    }
    for tensor, array in hybrid_weights(name).items():
        weights[tensor.replace("model.", "model.language_model.")] = array
    return tiny_vision.write_vision("qwen3_vl", folder, config, weights)


def hybrid_weights(name, **changes):
    """The tensors, by the names and in the types of the published checkpoints."""
    shapes = shapes_of(HYBRIDS[name] | changes)
    return {tensor: _weight(name, tensor, shape) for tensor, shape in shapes.items()}


def shapes_of(config):
    return (_qwen_shapes if config["model_type"].startswith("qwen") else _nemotron_shapes)(config)


def _weight(name, tensor, shape):
    noise = (tiny.uniform(f"{name}/{tensor}", shape) - 0.5) * math.sqrt(12)  # variance 1
    if tensor.endswith("A_log"):  # heads remember from thousands of tokens down to one
        return np.linspace(-7, 1, shape[0], dtype=np.float32)
    if re.search(r"(linear_attn\.norm|norm_f|\.\d+\.norm|mixer\.norm)\.weight|\.D$", tensor):
        values = 1 + 0.3 * noise
    elif len(shape) == 1:
        values = (1 if tensor.endswith("dt_bias") else 0.3) * noise
    else:
        values = noise / (2 if "embed" in tensor else math.sqrt(shape[-1]))
    return values.astype(np.float32).astype(ml_dtypes.bfloat16)


def _mlp(root, width, hidden, parts=("gate", "up")):
    shapes = {f"{root}.{part}_proj.weight": (width, hidden) for part in parts}
    return shapes | {f"{root}.down_proj.weight": (hidden, width)}


def _attention(root, config, query_rows):
    hidden, dim = config["hidden_size"], config["head_dim"]
    queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    return {
        f"{root}.q_proj.weight": (query_rows * queries, hidden),
        f"{root}.k_proj.weight": (keys, hidden),
        f"{root}.v_proj.weight": (keys, hidden),
        f"{root}.o_proj.weight": (hidden, queries),
    }


def _qwen_shapes(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    delta = {
        "linear_attn.in_proj_qkv.weight": (channels, hidden),
        "linear_attn.in_proj_z.weight": (values, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (config["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, values),
    }
    attention = _attention("self_attn", config, 2)
    attention |= {f"self_attn.{part}_norm.weight": (config["head_dim"],) for part in "qk"}
    rest = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if count := config.get("num_experts"):
        width = config["moe_intermediate_size"]
        rest |= _mlp("mlp.shared_expert", config["shared_expert_intermediate_size"], hidden) | {
            "mlp.gate.weight": (count, hidden),
            "mlp.shared_expert_gate.weight": (1, hidden),
            "mlp.experts.gate_up_proj": (count, 2 * width, hidden),
            "mlp.experts.down_proj": (count, hidden, width),
        }
    else:
        rest |= _mlp("mlp", config["intermediate_size"], hidden)

    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        mixer = delta if (index + 1) % config["full_attention_interval"] else attention
        shapes |= {f"model.layers.{index}.{t}": shape for t, shape in (mixer | rest).items()}
    return shapes | {"lm_head.weight": table}


def _nemotron_shapes(config):
    hidden, heads = config["hidden_size"], config["mamba_num_heads"]
    values = heads * config["mamba_head_dim"]
    channels = values + 2 * config["n_groups"] * config["ssm_state_size"]
    mixers = {
        "M": {
            "mixer.in_proj.weight": (values + channels + heads, hidden),
            "mixer.conv1d.weight": (channels, 1, config["conv_kernel"]),
            "mixer.conv1d.bias": (channels,),
            **{f"mixer.{name}": (heads,) for name in ("A_log", "dt_bias", "D")},
            "mixer.norm.weight": (values,),
            "mixer.out_proj.weight": (hidden, values),
        },
        "*": _attention("mixer", config, 1),
        "-": _mlp("mixer", config["intermediate_size"], hidden, ["up"]),
    }
    if count := config.get("n_routed_experts"):
        width, latent = config["moe_shared_expert_intermediate_size"], config.get("moe_latent_size")
        moe = mixers["E"] = _mlp("mixer.shared_experts", width, hidden, ["up"])
        moe |= {
            "mixer.gate.weight": (count, hidden),
            "mixer.gate.e_score_correction_bias": (count,),
        }
        for expert in range(count):
            root = f"mixer.experts.{expert}"
            moe |= _mlp(root, config["moe_intermediate_size"], latent or hidden, ["up"])
        if latent:
            moe["mixer.fc1_latent_proj.weight"] = latent, hidden
            moe["mixer.fc2_latent_proj.weight"] = hidden, latent

    letters = {"mamba": "M", "attention": "*", "moe": "E"}
    pattern = config.get("hybrid_override_pattern") or map(letters.get, config["layers_block_type"])
    table = config["vocab_size"], hidden
    shapes = {"backbone.embeddings.weight": table, "backbone.norm_f.weight": (hidden,)}
    for index, letter in enumerate(pattern):
        layer = mixers[letter] | {"norm.weight": (hidden,)}
        shapes |= {f"backbone.layers.{index}.{tensor}": shape for tensor, shape in layer.items()}
    return shapes | {"lm_head.weight": table}
