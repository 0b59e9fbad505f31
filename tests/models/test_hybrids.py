"""Models with recurrent state against transformers, by the accuracy rule in tests/oracle.py."""

import json

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.quantizing import quantize_checkpoint
from mir_graph.testing import verify
from tests import tiny_vision
from tests.models.test_accuracy import logits_in_pieces
from tests.tiny import FIXTURES, oracle
from tests.tiny_hybrids import (
    HYBRIDS,
    LONG,
    LONG_KEPT,
    MLX_HYBRIDS,
    hybrid_weights,
    write_hybrid,
    write_seeing_hybrid,
)

SMALL = {"max_batch": 2, "max_step_tokens": 32}  # few kernels to compile
DENSE = [name for name, config in HYBRIDS.items() if "num_experts_per_tok" not in config]
QWEN = [name for name in HYBRIDS if name.startswith("qwen")]


@pytest.mark.parametrize("name", [*HYBRIDS, *MLX_HYBRIDS])
def test_a_prompt_may_be_cut_anywhere(backend, tmp_path, name):
    folder = write_hybrid(name, tmp_path) if name in HYBRIDS else FIXTURES / name
    truth = oracle(name)
    with mg.load(folder, backend=backend, max_context=64, **SMALL) as model:
        for sizes in ([48], [1] * 48, [2, 1, 13, 17, 1, 14], [31, 1, 16], [35, 13]):
            truth.check(logits_in_pieces(model, np.array(truth.tokens), sizes))
        assert model.stats.captures == 2


@pytest.mark.parametrize("name", DENSE)
def test_state_meets_the_rule_after_4000_tokens(backend, tmp_path, name):
    truth = oracle(f"{name}-long")
    with mg.load(write_hybrid(name, tmp_path), backend=backend, max_context=LONG, **SMALL) as model:
        sizes = [LONG - LONG_KEPT // 2, *[1] * (LONG_KEPT // 2)]
        truth.check(logits_in_pieces(model, np.array(truth.tokens), sizes)[-LONG_KEPT:])
        # The fixture does depend on what lies far back.
        recent = logits_in_pieces(model, np.array(truth.tokens[-512:]), [512])
        assert not truth.passes(recent[-LONG_KEPT:])


@pytest.mark.parametrize("name", QWEN)
def test_images(backend, tmp_path, name):
    truth = oracle(f"{name}-images")
    with mg.load(
        write_seeing_hybrid(name, tmp_path), backend=backend, max_context=256, **SMALL
    ) as model:
        for size in (len(truth.tokens), 7):
            tokens = model.encode(tiny_vision.CHAT, images=tiny_vision.pictures())
            assert tokens == truth.tokens
            with model.sequence() as sequence:
                pieces = [tokens[start : start + size] for start in range(0, len(tokens), size)]
                outputs = [model.step({sequence: piece}, logits="all") for piece in pieces]
            truth.check(np.concatenate([output.logits.numpy() for output in outputs]))


@pytest.mark.parametrize("name", DENSE)
def test_each_node_matches_its_definition(backend, tiny, name):
    result = verify(tiny(name), backend=backend, steps=12, **SMALL)
    assert result, result


@pytest.mark.parametrize("name", [name for name in HYBRIDS if name not in DENSE])
def test_eight_bits_keep_the_model(tiny, tmp_path, name):
    quantize_checkpoint(tiny(name), tmp_path, bits=8, group_size=32)
    truth = oracle(name)
    with mg.load(tmp_path, backend="reference", max_context=64, **SMALL) as model:
        assert np.median(truth.errors(logits_in_pieces(model, np.array(truth.tokens), [48]))) < 0.03
    config = json.loads((tmp_path / "config.json").read_text())
    assert config.get("time_step_limit") == HYBRIDS[name].get("time_step_limit")
    if name in QWEN:  # mlx-lm knows no other name, and looks nowhere else
        assert (config["model_type"], config["rope_parameters"]["rope_theta"]) == (name, 500)


def passes(name, folder):
    with mg.load(folder, backend="reference", max_context=64, **SMALL) as model:
        return oracle(name).passes(logits_in_pieces(model, np.array(oracle(name).tokens), [48]))


def rope(**changes):
    return {"rope_parameters": HYBRIDS["qwen3_5"]["rope_parameters"] | changes}


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("qwen3_5", rope(partial_rotary_factor=1.0)),
        ("qwen3_5", rope(rope_theta=10_000.0)),
        ("qwen3_5_moe", {"num_experts_per_tok": 2}),
        ("nemotron_h", {"time_step_limit": [0.25, 1e308]}),
        ("nemotron_h-latent", {"time_step_limit": None}),
        ("nemotron_h-moe", {"routed_scaling_factor": 1.0}),
        ("nemotron_h-moe", {"norm_topk_prob": False}),
        ("nemotron_h-latent", {"topk_group": 4}),
    ],
)
def test_the_rule_catches_a_wrong_setting(tmp_path, name, mistake):
    assert not passes(name, write_hybrid(name, tmp_path, **mistake))


@pytest.mark.parametrize(
    "limit", [None, [0.0, np.inf], [0, 1e308], [0.0, {"__float__": "Infinity"}]], ids=str
)
def test_no_limit_on_the_time_step_in_any_spelling(tmp_path, limit):
    assert passes("nemotron_h", write_hybrid("nemotron_h", tmp_path, time_step_limit=limit))


WRONG_WEIGHTS = {
    "taps in reverse": ("qwen3_5", "conv1d.weight", lambda w: w[..., ::-1]),
    "an oldest tap dropped": ("qwen3_5", "conv1d.weight", lambda w: w * (np.arange(4) > 0)),
    "no decay": ("qwen3_5", "A_log", lambda w: w - 30),
    "no step bias": ("qwen3_5", "dt_bias", np.zeros_like),
    "even strengths": ("qwen3_5", "in_proj_b.weight", np.zeros_like),
    "1 + w in the gated norm": ("qwen3_5", "linear_attn.norm.weight", lambda w: w + 1),
    "no 1 + w in a head's norm": ("qwen3_5", "q_norm.weight", lambda w: w - 1),
    "mlx-lm's convolution without its norms": (
        "qwen3_5",
        "conv1d.weight",
        lambda w: w.swapaxes(1, 2),
    ),
    "gates after all queries": (
        "qwen3_5",
        "q_proj.weight",
        lambda w: w.reshape(4, 2, 64, -1).swapaxes(0, 1).reshape(w.shape),
    ),
    "an even shared gate": ("qwen3_5_moe", "shared_expert_gate.weight", np.zeros_like),
    "no bias in the convolution": ("nemotron_h", "conv1d.bias", np.zeros_like),
    "no skip": ("nemotron_h", ".D", np.zeros_like),
    "no gain on the gated norm": ("nemotron_h", "mixer.norm.weight", np.ones_like),
    "no choice bias": ("nemotron_h-moe", "e_score_correction_bias", np.zeros_like),
    "no shared expert": ("nemotron_h-moe", "shared_experts.down_proj.weight", np.zeros_like),
}


@pytest.mark.parametrize("mistake", WRONG_WEIGHTS)
def test_the_rule_catches_misread_weights(tmp_path, mistake):
    name, ending, change = WRONG_WEIGHTS[mistake]
    weights = hybrid_weights(name)
    wrong = {
        tensor: np.ascontiguousarray(change(array), array.dtype)
        for tensor, array in weights.items()
        if tensor.endswith(ending)
    }
    assert not passes(name, write_hybrid(name, tmp_path, weights | wrong))


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "layer_types has 'sliding"),
        ("qwen3_5", {"linear_key_head_dim": 40}, "key dim must be a multiple of 16"),
        ("qwen3_5_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mamba_dt_limit": [0.0, 0.1]}, "mamba_dt_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M?-M"}, "hybrid_override_pattern has '.'"),
        ("nemotron_h", {"ssm_state_size": 512}, "key dim must be a multiple of 16 up to 256"),
        ("nemotron_h-moe", {"n_group": 3}, "8 experts do not make 3 groups"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, name, setting, message):
    with pytest.raises(mg.MirGraphError, match=message):
        mg.load(write_hybrid(name, tmp_path, hybrid_weights(name), **setting), backend="reference")


def test_a_draft_head_is_left_out_with_one_warning(tmp_path):
    weights = hybrid_weights("qwen3_5") | {"mtp.fc.weight": np.ones((4, 4), np.float32)}
    with pytest.warns(UserWarning, match="has a draft head") as caught:
        assert passes(
            "qwen3_5", write_hybrid("qwen3_5", tmp_path, weights, mtp_num_hidden_layers=1)
        )
    assert len(caught) == 1


def test_an_image_token_past_the_vocabulary_leaves_a_model_of_text(tmp_path):
    path = write_seeing_hybrid("qwen3_5", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_token_id": 5000}))
    with pytest.warns(UserWarning, match="text only") as caught:
        assert passes("qwen3_5", tmp_path)
    assert "image_token_id is 5000, but vocab_size is only 320" in str(caught[0].message)
