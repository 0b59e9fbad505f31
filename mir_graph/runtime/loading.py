"""From a model's name to a model that is ready to step."""

import json
import numbers
import os
import warnings
from dataclasses import replace
from functools import partial
from typing import Literal

from mir_graph.backends import BackendName, open_backend
from mir_graph.backends.base import Backend
from mir_graph.errors import UsageError
from mir_graph.nn.blueprint import Blueprint
from mir_graph.nn.limits import Limits
from mir_graph.nn.state import StateLayout
from mir_graph.ops.attention import SplitKV
from mir_graph.planner.invariance import check_invariance
from mir_graph.planner.plan import Plan, make_plan
from mir_graph.planner.plan_options import PlanOptions
from mir_graph.runtime.drafters import Drafter, LookupDrafter, ModelDrafter, PromptLookup
from mir_graph.runtime.engine import Engine
from mir_graph.runtime.image_inputs import ImageInputs
from mir_graph.runtime.model import Model
from mir_graph.runtime.pool_size import fitted
from mir_graph.runtime.request import Source, find_source
from mir_graph.runtime.tower import Tower
from mir_graph.text.tokenizer import Tokenizer
from mir_graph.weights.store import WeightStore


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    backend: BackendName = "auto",
    kv_dtype: Literal["bf16", "fp8"] | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
    max_step_tokens: int | None = None,
    max_sequences: int | None = None,
    kv_tokens: int | None = None,
    kv_memory_fraction: float | None = None,
    split_kv: SplitKV | None = None,
    prefix_cache: bool = True,
    draft: str | os.PathLike[str] | PromptLookup | None = None,
    invariant: bool = False,
    device: int = 0,
    stream: object = None,
    eager: bool = False,
    progress: bool = True,
) -> Model:
    """Loads a folder, a hub model, or a plan request (a `.json` file, run with random weights).

    A limit left as `None` is the plan request's, or else the default:
    `kv_dtype` bf16; `max_batch` 8 sequences a step; `max_context` 4,096 tokens; `max_step_tokens`
    2,048 a launch, or less with large windowed layers, past which `step` cuts its input;
    `max_sequences` open at once, 64 or four batches. The page pool holds `kv_tokens`, or
    `kv_memory_fraction` of the free memory; by default, a full batch of full contexts as far as
    memory allows. With `prefix_cache`, pages that no sequence holds stay until they are needed,
    for `generate` and `Sequence.reuse`.

    With `draft`, a smaller model of the same vocabulary or a `PromptLookup`, `generate` checks
    several guessed tokens in a step. Its tokens are still the model's own.

    With `invariant`, a token's logits are the same bit for bit whatever else its step holds, and
    however its prompt was cut. That is slower, and a vision tower is left out.

    `revision` is a hub model's branch, tag or commit. `adapter` is a LoRA of peft to merge in; one
    that is given as the model finds its base.
    `backend`, `device`, `stream` and `eager` are as for `Executor`.
    """
    if kv_memory_fraction is not None:
        if kv_tokens is not None:
            raise UsageError("kv_tokens and kv_memory_fraction both size the pool: pass one")
        if (
            not isinstance(kv_memory_fraction, numbers.Real)
            or not 0 < float(kv_memory_fraction) <= 1
        ):
            raise UsageError(f"kv_memory_fraction must be in (0, 1], not {kv_memory_fraction!r}")
    opened = open_backend(backend, device, stream)
    source = find_source(model, progress=progress, revision=revision, adapter=adapter)
    if invariant and source.blueprint.vision:
        text_only = source.blueprint.text_only("A vision tower cannot keep invariant=True")
        source = replace(source, blueprint=text_only)
    blueprint = source.blueprint
    limits = source.limits(
        kv_dtype=kv_dtype,
        max_batch=max_batch,
        max_context=max_context,
        max_step_tokens=max_step_tokens,
        max_sequences=max_sequences,
        kv_tokens=kv_tokens,
        split_kv=split_kv,
    )
    if limits.max_context > blueprint.longest_context:
        warnings.warn(
            f"max_context is {limits.max_context}, but the model was made for "
            f"{blueprint.longest_context} tokens",
            stacklevel=2,
        )
    options = PlanOptions(invariant=bool(invariant))
    if invariant:  # before any weight is read
        blueprint.manifest.rounds_inputs = False
        for name in blueprint.graph_names:
            check_invariance(blueprint.graph(limits, name)._ops)
    small = (
        None
        if draft is None or isinstance(draft, PromptLookup)
        else _draft_of(source, draft, progress)
    )

    def planned(limits: Limits) -> list[tuple[StateLayout, tuple[Plan, Plan]]]:
        layout = blueprint.layout(limits)
        models = [(layout, _plans(blueprint, limits, opened, options))]
        if small:  # whose sequences are in the same rows
            if small.blueprint.layout(limits).limits.state_rows != layout.limits.state_rows:
                limits = limits.model_copy(update={"max_sequences": layout.limits.state_rows})
            plans = _plans(small.blueprint, limits, opened, PlanOptions())
            models.append((small.blueprint.layout(limits), plans))
        return models

    with opened.active:
        models = planned(limits)  # which declares the weights
        tower = blueprint.vision and make_plan(blueprint.graph(limits, "tower"), opened.device)
        opened.expect([plan for _, plans in models for plan in plans] + ([tower] if tower else []))
        store = WeightStore(opened, blueprint.manifest, source.seed, progress)
        draft_weights = {}
        if small:
            manifest = small.blueprint.manifest
            draft_weights = WeightStore(opened, manifest, small.seed, progress).buffers
        providers = []
        if tower:
            seeing = Tower(opened, tower, store.buffers, eager)
            providers.append(partial(ImageInputs, opened, blueprint, seeing))
        if limits.kv_tokens is None or kv_memory_fraction is not None:
            fit = fitted(models, opened.free_bytes(), kv_memory_fraction)
            models = models if fit.pages == limits.pages else planned(fit)
        engine = Engine(opened, *models[0], store.buffers, providers, eager, prefix_cache)
        drafter: Drafter | None = None
        if isinstance(draft, PromptLookup):
            drafter = LookupDrafter(engine, draft)
        elif small:
            drafting = Engine(opened, *models[1], draft_weights, [], eager, prefix_cache)
            drafter = ModelDrafter(engine, drafting, draft_weights)
        return Model(source, engine, store, drafter)


def _draft_of(target: Source, name: str | os.PathLike[str], progress: bool) -> Source:
    """A draft model, with no tower. Its vocabulary is checked before its weights are fetched."""
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"draft is a model's name or mg.PromptLookup(), not {name!r:.80}")
    draft = find_source(name, weights=False, progress=progress)
    sizes = [source.blueprint.vocab_size for source in (draft, target)]
    if sizes[0] != sizes[1]:
        raise UsageError(
            f"the draft {draft.name} has {sizes[0]} tokens, and {target.name} has {sizes[1]}: "
            "choose a draft with the same vocabulary"
        )
    folders = [
        s.folder for s in (draft, target) if s.folder and (s.folder / "tokenizer.json").exists()
    ]
    if len(folders) == 2:
        ours, theirs = (json.loads(Tokenizer(f).to_json())["model"]["vocab"] for f in folders)
        if ours != theirs:
            raise UsageError(
                f"the draft {draft.name} gives its tokens other ids than {target.name} does: "
                "choose a draft with the same tokenizer"
            )
    draft = find_source(name, progress=progress)
    return replace(draft, blueprint=replace(draft.blueprint, vision=None))


def _plans(
    blueprint: Blueprint, limits: Limits, backend: Backend, options: PlanOptions
) -> tuple[Plan, Plan]:
    decode, chunks = (blueprint.graph(limits, name) for name in ("decode", "chunks"))
    return make_plan(decode, backend.device, options), make_plan(chunks, backend.device, options)
