"""Each family's config against every field that transformers reads, as record_fields.py found."""

import json

import pytest

from mir_graph.errors import CheckpointError
from mir_graph.nn.configs import parse_config
from mir_graph.nn.registry import architecture_for, model_types
from tests.tiny import FIXTURES

RECORDED = json.loads((FIXTURES / "fields.json").read_text())
SHIPPED = [name for name in model_types() if "mir_graph" in architecture_for(name).__module__]
# What only training, generation, other outputs or a wrapper's tower reads.
NO_EFFECT_ON_LOGITS = {
    *("attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "pretraining_tp"),
    *("router_aux_loss_coef", "router_jitter_noise", "output_router_logits", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("hidden_dropout", "rescale_prenorm_residual", "time_step_floor", "time_step_max", "expand"),
    *("num_logits_to_keep", "num_nextn_predict_layers", "mtp_layers_block_type"),
    *("text_config", "vision_config", "image_token_id"),
    *("num_mtp_layers", "time_step_min"),
    *("audio_config", "audio_token_id", "video_token_id", "use_clipped_linears"),
    # These choose among ways to compute the same thing.
    *("chunk_size", "use_mamba_kernels", "moe_shared_expert_overlap", "residual_in_fp32"),
    "mamba_ssm_cache_dtype",
}


def test_every_family_is_recorded():
    assert set(SHIPPED) <= RECORDED.keys(), "run python -m tests.fixtures.record_fields"


@pytest.mark.parametrize("model_type", SHIPPED)
def test_each_field_is_read_with_its_default_or_is_refused(model_type):
    model = parse_config({"model_type": model_type}).architecture
    ours = model.model_dump(mode="json", by_alias=True)
    layers = range(model.num_hidden_layers)
    for name, default in RECORDED[model_type].items():
        if name in NO_EFFECT_ON_LOGITS:
            continue
        if name not in ours:
            with pytest.raises(CheckpointError, match=name):
                parse_config({"model_type": model_type, name: 3})
        elif name in ("rope_parameters", "layer_types", "sliding_window"):
            stated = parse_config({"model_type": model_type, name: default}).architecture
            for index in layers:
                assert stated.rope(index) == model.rope(index)
                assert stated.window(index) == model.window(index)
        elif name == "mlp_layer_types":
            assert [model.is_dense(index) for index in layers] == [k == "dense" for k in default]
        elif default is not None or name not in ("head_dim", "num_experts_per_tok"):
            assert ours[name] == default, name
