"""The measurements of `mir-graph bench`."""

from typing import Any

from mir_graph.backends import BackendName, open_backend
from mir_graph.backends.base import size_of
from mir_graph.cli.console import note
from mir_graph.nn.limits import PAGE_SLOTS, pages_for
from mir_graph.runtime import timing
from mir_graph.runtime.loading import load
from mir_graph.runtime.model import Model
from mir_graph.testing.expert_reads import counted_step_bytes


def measure(
    name: str,
    batch: int,
    context: int,
    prefill: int,
    steps: int,
    backend: BackendName,
    **load_options: Any,
) -> dict[str, Any]:
    probe = open_backend(backend)
    with probe.active:
        free = probe.free_bytes()
    added = steps + 1  # A run's first step is not timed.
    pages = max(batch * pages_for(context + added), pages_for(prefill))
    note(f"loading {name}")
    with load(
        name,
        backend="cuda" if probe.name == "cuda" else "reference",
        max_batch=batch,
        max_step_tokens=max(batch, 2048),
        max_context=max(context + added, prefill),
        kv_tokens=pages * PAGE_SLOTS,
        **load_options,
    ) as model:
        model.wait_for_kernels()
        prefill_ms = None
        if prefill:
            note(f"timing a prompt of {prefill:,} tokens")
            prefill_ms = timing.time_prompt(model, prefill)
        note(f"filling {batch:,} sequence(s) with {context:,} tokens")
        sequences = timing.filled_sequences(model, batch, context)
        note(f"timing {1 + timing.RUNS} runs of {steps:,} steps")
        times = timing.time_steps(model, sequences, added)
        note("timing them again, reading each token back")
        readback = timing.time_steps(model, sequences, added, readback=True)
        with probe.active:
            used = free - probe.free_bytes()
        if probe.name != "cuda":  # mapped weights and the host's other users blur that figure
            used = model._handle.engine().backend.allocated_bytes
        overhead, captures = max(0, used - _weights_and_state(model)), model.stats.captures
        needed = counted_step_bytes(model, sequences, added)
    note("measuring the read ceiling")
    ceiling = timing.read_ceiling(probe)
    return {
        "step_us": times.step_us,
        "host_us": times.host_us,
        "bytes_per_step": needed,
        "ceiling_fraction": needed / times.step_us * 1e6 / ceiling,
        "captures": captures,
        "readback_step_us": readback.step_us,
        "prefill_ms": prefill_ms,
        "ceiling_bytes_per_s": ceiling,
        "overhead_bytes": overhead,
        "device": probe.device.name if probe.name == "cuda" else "the reference backend",
    }


def _weights_and_state(model: Model) -> int:
    specs = {spec.name: spec for plan in model.plans.values() for spec in plan.tensors.values()}
    weights = sum(spec.bytes_at({}) for spec in specs.values() if spec.role == "weight")
    state = model._handle.engine().state.values()
    return weights + sum(size_of(buffer.shape, buffer.dtype) for buffer in state)
