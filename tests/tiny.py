"""Tiny checkpoints made from a seed, and what transformers computed for them."""

import hashlib
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.oracle import Oracle

FIXTURES = Path(__file__).parent / "fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Ids below 256 are bytes, and these follow. Every vocabulary has ids past the tokenizer's range.
BOS, END_OF_TURN, START_OF_TURN = 256, 257, 258
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)

_COMMON = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": END_OF_TURN,
}

# Scaled RoPE has a short original context here, so that the scaling shows within 48 tokens.
TINY = {
    "llama": {
        **_COMMON,
        "model_type": "llama",
        "vocab_size": 320,
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rope_theta": 10_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama-linear": {
        **_COMMON,
        "model_type": "llama",
        "vocab_size": 267,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "llama-yarn": {
        **_COMMON,
        "model_type": "llama",
        "vocab_size": 272,
        "hidden_size": 144,
        "intermediate_size": 200,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 5000.0,
            "factor": 16.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {
        **_COMMON,
        "model_type": "mistral",
        "vocab_size": 288,
        "hidden_size": 120,
        "intermediate_size": 256,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 80,
        "sliding_window": 11,
    },
    "qwen2": {
        **_COMMON,
        "model_type": "qwen2",
        "vocab_size": 301,
        "hidden_size": 224,
        "intermediate_size": 168,
        "num_hidden_layers": 3,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rope_theta": 1_000_000.0,
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": {
        **_COMMON,
        "model_type": "qwen3",
        "vocab_size": 320,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
    },
}


def oracle(name, kv_dtype="bf16"):
    """The recorded run of a model in TINY, or of "smollm2"."""
    return Oracle.load(FIXTURES / f"{name}.{kv_dtype}.npz")


def write_tiny(name, folder, **config_overrides):
    """Write a whole checkpoint into `folder`. A tensor depends only on its name and shape."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**TINY[name], **config_overrides}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tiny_weights(name, **config_overrides), folder / "model.safetensors")
    _write_tokenizer(folder)
    return folder


def tiny_weights(name, **config_overrides):
    shapes = _shapes({**TINY[name], **config_overrides})
    return {tensor: _weight(name, tensor, shape) for tensor, shape in shapes.items()}


def uniform(seed, shape):
    """Values in (0, 1), drawn from a hash: NumPy's generators may change between versions."""
    data = hashlib.shake_128(seed.encode()).digest(2 * math.prod(shape))
    return ((np.frombuffer(data, "<u2") + 0.5) / 65536).reshape(shape)


def _weight(name, tensor, shape):
    noise = (uniform(f"{name}/{tensor}", shape) - 0.5) * math.sqrt(12)  # Variance 1.
    if "norm" in tensor:
        values = 1 + 0.3 * noise
    elif tensor.endswith(".bias"):
        values = 0.4 * noise
    elif "embed_tokens" in tensor:
        # Below the layers' outputs, or a tied head would only echo its input.
        values = 0.25 * noise
    else:
        values = noise / math.sqrt(shape[1])
    return values.astype(np.float32).astype(ml_dtypes.bfloat16)


def _shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    q, kv = heads * head_dim, (config["num_key_value_heads"] or heads) * head_dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"

    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for projection, rows, columns, bias in [
        ("self_attn.q_proj", q, hidden, qkv_bias),
        ("self_attn.k_proj", kv, hidden, qkv_bias),
        ("self_attn.v_proj", kv, hidden, qkv_bias),
        ("self_attn.o_proj", hidden, q, attention_bias),
        ("mlp.gate_proj", inner, hidden, mlp_bias),
        ("mlp.up_proj", inner, hidden, mlp_bias),
        ("mlp.down_proj", hidden, inner, mlp_bias),
    ]:
        layer[f"{projection}.weight"] = (rows, columns)
        if bias:
            layer[f"{projection}.bias"] = (rows,)
    if family == "qwen3":
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (head_dim,)

    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{tensor}": shape for tensor, shape in layer.items()}
    return shapes


def _write_tokenizer(folder):
    # The byte-level alphabet keeps printable bytes, and moves the others, in order, past 255.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    moved = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(moved): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|bos|>", "<|end|>", "<|turn|>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
