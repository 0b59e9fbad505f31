"""Run transformers as the oracle. Running it needs the `oracle` extra."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mir_graph.weights import Weights, read_json
from tests.oracle import Oracle, relative_errors

E4M3_MAX = 448.0
# In standard deviations of a bfloat16 run's router scores. A margin is the difference of two, and
# we may err 1.5 times as much, so this is about three of our margin's own.
NEAR_TIE = 6.0


def run(folder, tokens, kv_dtype="bf16", device="cpu", columns=None):
    """Run a checkpoint in float32 and in bfloat16. `columns` keeps only those vocabulary ids."""
    runs = (_forward(folder, tokens, dtype, kv_dtype, device) for dtype in ("float32", "bfloat16"))
    return compared(tokens, *runs, columns)


def compared(tokens, in_float32, in_bfloat16, columns=None):
    """The Oracle of two runs, each of which is its logits and its `Routers`."""
    (exact, routers), (rounded, rounded_routers) = in_float32, in_bfloat16
    if columns is not None:
        exact, rounded = exact[:, columns], rounded[:, columns]
    near_ties = np.zeros(len(exact), bool)
    for layer, scores in enumerate(routers.scores):
        noise = np.median((rounded_routers.scores[layer] - scores).std(axis=1))
        near_ties |= routers.margins(layer) < NEAR_TIE * noise
    errors = relative_errors(rounded, exact)
    return Oracle([int(token) for token in tokens], exact, errors, columns, near_ties)


class Routers:
    """Notes the scores, [positions, experts], by which each router of a model ranks its experts."""

    def __init__(self, model):
        config, self.scores = model.config.get_text_config(), []
        self.selected = getattr(config, "num_experts_per_tok", None)
        self.selected = self.selected or getattr(config, "top_k_experts", None)
        self.groups = getattr(config, "n_group", None) or 1
        self.best_groups = getattr(config, "topk_group", None) or 1
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(self._note)

    def _note(self, router, inputs, outputs):
        from torch.nn.functional import linear

        if hasattr(router, "weight"):
            x = inputs[0].to(router.weight.dtype)  # some stay in float32 in a bfloat16 model
            scores = linear(x, router.weight, getattr(router, "bias", None))
        else:  # Gemma 4's, which gives its probabilities first
            scores = outputs[0].log()
        if hasattr(router, "e_score_correction_bias"):
            scores = scores.float().sigmoid() + router.e_score_correction_bias
        self.scores.append(scores.flatten(0, -2).float().cpu().numpy())

    def margins(self, layer):
        """By how much the last chosen expert beats the next, at each position."""
        scores, of_groups = self.scores[layer], np.inf
        if self.best_groups < self.groups:  # or the last chosen group, by the mean of its two best
            grouped = np.sort(scores.reshape(len(scores), self.groups, -1))
            means = grouped[..., -2:].mean(-1)
            loser, winner = np.sort(means)[:, [-self.best_groups - 1, -self.best_groups]].T
            chosen = (means >= winner[:, None])[..., None]
            scores = np.where(chosen, grouped, -np.inf).reshape(scores.shape)
            of_groups = winner - loser
        ranked = np.sort(scores, axis=1)
        return np.minimum(ranked[:, -self.selected] - ranked[:, -self.selected - 1], of_groups)


def forward(folder, tokens, dtype="float32", kv_dtype="bf16", device="cpu"):
    """The logits at each position, float32 [tokens, vocabulary], computed in `dtype`."""
    return _forward(folder, tokens, dtype, kv_dtype, device)[0]


def _forward(folder, tokens, dtype, kv_dtype, device):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def to_e4m3(states):
        return states.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).to(states.dtype)

    class Fp8Cache(DynamicCache):
        """Attention reads what the cache returns, and K arrives here after RoPE."""

        def update(self, keys, values, *args, **kwargs):
            return super().update(to_e4m3(keys), to_e4m3(values), *args, **kwargs)

    cache = Fp8Cache() if kv_dtype == "fp8" else None  # a hybrid makes a cache of its own
    capped = read_json(Path(folder) / "config.json").get("attn_logit_softcapping")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        output_loading_info=True,
        attn_implementation="eager" if capped else None,  # the default drops the cap
    )
    routers = Routers(model)
    # transformers fills missing tensors with random values.
    assert not report["missing_keys"], report
    ids = torch.tensor([[int(token) for token in tokens]], device=device)
    with torch.no_grad():
        logits = model.to(device)(ids, past_key_values=cache, use_cache=True).logits
    return logits[0].float().cpu().numpy(), routers


def clearly_routed(folder, tokens, choices=16):
    """`tokens`, each replaced by the id near it whose experts win by the widest margin.

    In a tiny model, one near tie that rounding decides differently spoils all later positions.
    """
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    routers, chosen = Routers(model), []
    if not any(type(module).__name__.endswith("Router") for module in model.modules()):
        return tokens
    for token in tokens:
        ids = [(int(token) + step) % model.config.vocab_size for step in range(choices)]
        routers.scores.clear()
        with torch.no_grad():
            model(torch.tensor([[*chosen, id_] for id_ in ids]))
        narrowest = np.min([routers.margins(layer) for layer in range(len(routers.scores))], 0)
        chosen.append(ids[narrowest.reshape(choices, -1)[:, -1].argmax()])
    return chosen


def slice_checkpoint(source, target, layers, vocab):
    """Write the first `layers` layers and `vocab` token ids of a checkpoint, with no tokenizer."""
    source, target = Path(source), Path(target)
    target.mkdir(parents=True, exist_ok=True)
    config = read_json(source / "config.json") | {"num_hidden_layers": layers, "vocab_size": vocab}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:layers]
    (target / "config.json").write_text(json.dumps(config, indent=2))

    kept = {}
    with Weights(source) as weights:
        for name, tensor in weights.items():
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            if name in ("model.embed_tokens.weight", "lm_head.weight"):
                kept[name] = np.array(tensor[:vocab])
            elif layer is None or int(layer[1]) < layers:
                kept[name] = np.array(tensor)
    save_file(kept, target / "model.safetensors")
    return target
