"""What a load allocates on the device."""

from mir_graph.graph.expr import Values
from mir_graph.inspection.nodes import Data
from mir_graph.inspection.subject import Subject
from mir_graph.planner.plan import ranges_of


def memory(subject: Subject, graph: str, values: Values) -> Data:
    """A model's graphs share weights and KV, have an arena each, and lease outputs by the step."""
    plan, plans = subject.plans[graph], subject.plans.values()
    ranges = ranges_of(plan)
    uses = (use for op in plan.ops for use in op.tensors())
    paged = {name for field, name, _ in uses if field.endswith("_pages")}
    pools = [plan.tensors[name] for name in paged]

    def held(role: str) -> int:
        specs = [spec for spec in plan.tensors.values() if spec.role == role]
        if role == "output" and subject.is_model:
            return sum(spec.bytes_at(values) for spec in specs)
        return sum(spec.largest_bytes(ranges) for spec in specs if spec.name not in paged)

    parts = {
        "weight_bytes": held("weight"),
        "kv_bytes": sum(pool.largest_bytes(ranges) for pool in pools),
        "arena_bytes": sum(each.arena_bytes + sum(each.counters.values()) for each in plans),
        "other_bytes": held("input") + held("output"),
    }
    total, capacity = sum(parts.values()), plan.device.memory_bytes
    per_token = sum(pool.row_bytes // pool.dim(1) for pool in pools)
    room = max(0, capacity - total + parts["kv_bytes"])
    return parts | {
        "total_bytes": total,
        "device_bytes": capacity,
        "fits": total <= capacity,
        "kv_bytes_per_token": per_token,
        "kv_tokens": parts["kv_bytes"] // per_token if pools else 0,
        "kv_tokens_that_fit": room // per_token if pools else 0,
    }
