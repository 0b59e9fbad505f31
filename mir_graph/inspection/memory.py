"""What a load allocates on the device."""

from collections import Counter

from mir_graph.inspection.nodes import Data
from mir_graph.inspection.subject import Subject
from mir_graph.planner.plan import ranges_of

_PARTS = {"weight": "weight_bytes", "input": "other_bytes", "output": "other_bytes"}


def memory(subject: Subject) -> Data:
    """A model's graphs have an arena each, and share the tensors that they name alike."""
    held: dict[str, tuple[str, int]] = {}
    slot_bytes: dict[str, int] = {}
    parts = Counter(weight_bytes=0, kv_bytes=0, arena_bytes=0, other_bytes=0)
    for graph, plan in subject.plans.items():
        parts["arena_bytes"] += plan.arena_bytes + sum(plan.counters.values())
        ranges = ranges_of(plan)
        uses = (use for op in plan.ops for use in op.tensors())
        pools = {name for field, name, _ in uses if field.endswith("_pages")}
        for name, spec in plan.tensors.items():
            if name in pools:
                held[name] = "kv_bytes", spec.largest_bytes(ranges)
                slot_bytes[name] = spec.row_bytes // spec.dim(1)
            elif spec.role == "output" and graph in ("decode", "chunks"):
                held[name] = "other_bytes", spec.row_bytes  # leased by the step: one sequence's
            elif spec.role in _PARTS:
                held[name] = _PARTS[spec.role], spec.largest_bytes(ranges)
    for part, size in held.values():
        parts[part] += size
    total, capacity, per_token = parts.total(), plan.device.memory_bytes, sum(slot_bytes.values())
    room = max(0, capacity - total + parts["kv_bytes"])
    return {
        **parts,
        "total_bytes": total,
        "device_bytes": capacity,
        "fits": total <= capacity,
        "kv_bytes_per_token": per_token,
        "kv_tokens": parts["kv_bytes"] // per_token if per_token else 0,
        "kv_tokens_that_fit": room // per_token if per_token else 0,
    }
