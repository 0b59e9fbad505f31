"""Sets up one step of a model or a graph, and reports the time that each node takes in it."""

from typing import Any

import numpy as np

from mir_graph.backends import BackendName, local_device
from mir_graph.backends.executor import Executor
from mir_graph.errors import UsageError
from mir_graph.graph.expr import Values
from mir_graph.inspection.prefixes import add_times
from mir_graph.inspection.report import Report, describe
from mir_graph.inspection.subject import USUAL_CONTEXT, Subject, check_step, name_of, without_nones
from mir_graph.nn.limits import PAGE_SLOTS, pages_for
from mir_graph.runtime.loading import load
from mir_graph.runtime.timing import filled_sequences
from mir_graph.targets import Target, check_limits, is_model, plan_of, takes_messages
from mir_graph.testing.inputs import made_up


def _profile_model(
    name: Any, batch: int, context: int, prefill: int, seconds: float, options: dict[str, Any]
) -> Report:
    new = prefill or 1
    if batch * new > (options.get("max_step_tokens") or batch * new):
        raise UsageError(f"a profile is of one launch: {batch * new} tokens exceed max_step_tokens")
    sizes: dict[str, Any] = {
        "max_batch": batch,
        "max_step_tokens": max(batch * new, 2048),
        "max_context": context + new,
        "kv_tokens": batch * pages_for(context + new) * PAGE_SLOTS,
    }
    with load(name, **sizes | options) as model:
        model.wait_for_kernels()
        if context:
            sequences = filled_sequences(model, batch, context)
        else:
            sequences = [model.sequence() for _ in range(batch)]
        ids = np.random.default_rng(1).integers(model.vocab_size, size=(batch, new))
        output = model.step(dict(zip(sequences, ids, strict=True)))
        output.tokens.numpy()
        engine, graph = model._handle.engine(), "chunks" if new > 1 else "decode"
        instance = engine.chunks if new > 1 else engine.decode
        subject = Subject.of(model._source, model._limits, model.plans)
        # The engine rounds `longest` up, which would overstate the KV that the step reads.
        data = describe(subject, graph, instance.bindings.values | {"longest": context + new})
        with engine.backend.active:
            add_times(instance, data, seconds)
    return Report(subject, data)


def _profile_executor(executor: Executor, name: str, at: Values, seconds: float) -> Report:
    executor.launch(at)
    subject = Subject(name, {"graph": executor.plan})
    with executor._open() as instance:
        if instance.eager:
            raise UsageError("an eager executor has no graph to profile")
        data = describe(subject, "graph", instance.bindings.values)
        add_times(instance, data, seconds)
    return Report(subject, data)


def profile(
    target: Target | Executor,
    *,
    batch: int | None = None,
    context: int | None = None,
    prefill: int | None = None,
    at: Values | None = None,
    seconds: float = 2.0,
    backend: BackendName = "auto",
    device: int = 0,
    revision: str | None = None,
    **limits: Any,
) -> Report:
    """As `inspect`, with the time that each node adds to a step. Timing takes about `seconds`.

    A model's step has `batch` sequences of `context` tokens, and gives each one more token, or a
    prompt of `prefill`. A graph or plan runs `at` those step variables on made-up data. An
    executor runs on its own data, and is launched many times.
    """
    check_limits(limits)
    limits |= without_nones({"revision": revision})
    given = without_nones({"batch": batch, "context": context, "prefill": prefill})
    check_step(given)
    if not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
        raise UsageError(f"seconds must be above zero, not {seconds!r}")
    if not isinstance(target, Executor) and is_model(target):
        if at:
            raise UsageError("a model sets its own step variables: give batch, context or prefill")
        context = (0 if prefill else USUAL_CONTEXT) if context is None else context
        options = {**limits, "backend": backend, "device": device}
        return _profile_model(target, batch or 1, context, prefill or 0, seconds, options)
    if given or limits:
        raise UsageError(f"{', '.join(given | limits)} can be set for a model, but not for a plan")
    if isinstance(target, Executor):
        return _profile_executor(target, "plan", at or {}, seconds)
    plan, rng = plan_of(target, local_device(device)), np.random.default_rng(0)
    if takes_messages(plan):
        raise UsageError("a model's saved plan lacks its decode loop: profile the model itself")
    with Executor(plan, backend=backend, device=device) as executor:
        for name, spec in plan.tensors.items():
            if spec.role in ("input", "weight"):
                executor.write(name, made_up(plan, name, rng))
        return _profile_executor(executor, name_of(target), at or {}, seconds)
