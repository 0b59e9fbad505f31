"""What step variables are bound to, what a change of them rebinds, and how two plans differ."""

from mir_graph.backends.replay import RegimeFinder, is_enabled
from mir_graph.graph.expr import Values, evaluate
from mir_graph.inspection.nodes import Data
from mir_graph.planner.launch import AXES, Launch, Message, Scalar
from mir_graph.planner.plan import Plan, Regime

_COMPARED = "ops", "enabled", "kernel", "grid", "block", "shared_bytes", "edge", "bytes", "flops"


def bindings(plan: Plan, regime: Regime) -> dict[str, list[Data]]:
    """Where each step variable and message goes. Buffers show in the nodes' arguments."""

    def site(node: int, target: str) -> Data:
        launch = regime.launches[node]
        assert launch is not None
        scalar = target in AXES or isinstance(launch.arguments[target], Scalar)
        expression = str(launch.value_at(target)) if scalar else "sent with every launch"
        return {"node": node, "target": target, "expression": expression}

    messages = [name for name, spec in plan.tensors.items() if spec.role == "message"]
    names = [*(variable.name for variable in plan.variables), *messages]
    return {name: [site(*at) for at in regime.bindings.get(name, ())] for name in names}


def _settings(launch: Launch, values: Values) -> Data:
    targets = [*AXES, *(name for name, a in launch.arguments.items() if isinstance(a, Scalar))]
    return {target: evaluate(launch.value_at(target), values) for target in targets}


def _differences(before: Data, after: Data) -> Data:
    return {
        key: [before.get(key), after.get(key)]
        for key in before | after
        if before.get(key) != after.get(key)
    }


def _form(launch: Launch, regime: Regime) -> object:
    """All that a node is given, besides the values of step variables."""
    places = (regime.placements.get(a.buffer or "") for a in launch.buffers())
    offsets = [at.offset for at in places if at]
    return launch.kernel, launch.grid, launch.block, launch.arguments, offsets


def rebinds(plan: Plan, before: Values, after: Values) -> Data:
    """The nodes that a launch with `after` must touch, if the one before it had `before`."""
    find = RegimeFinder(plan)
    old, new = plan.regimes[find(before)], plan.regimes[find(after)]
    nodes = []
    for index, (a, b) in enumerate(zip(old.launches, new.launches, strict=True)):
        was, now = is_enabled(a, before), is_enabled(b, after)
        changes: Data = {}
        if not (a and b and was and now):
            action = None if was == now else "enable" if now else "disable"
        elif a.kernel != b.kernel:
            action = "switch kernel"
            changes = _differences({"kernel": a.kernel.name}, {"kernel": b.kernel.name})
            changes = changes or _differences(dict(a.kernel.constants), dict(b.kernel.constants))
        else:
            changes = _differences(_settings(a, before), _settings(b, after))
            sends = any(isinstance(argument, Message) for argument in b.arguments.values())
            action = "update" if changes or sends or _form(a, old) != _form(b, new) else None
        if action:
            name = plan.nodes[index].name
            nodes.append({"index": index, "name": name, "action": action, "changes": changes})
    return {"values": _differences(dict(before), dict(after)), "nodes": nodes}


def diff(before: Data, after: Data) -> Data:
    """From one report to another. Nodes are matched by name."""

    def totals(data: Data) -> Data:
        summary = {key: data[key] for key in ("values", "regimes")}
        return {"device": data["device"]["name"], **summary, **data["step"], **data["memory"]}

    def fields(data: Data) -> dict[str, Data]:
        return {n["name"]: {k: n[k] for k in _COMPARED} | n["constants"] for n in data["nodes"]}

    old, new, nodes = fields(before), fields(after), []
    for name in new | old:
        if name not in old or name not in new:
            action = "add" if name in new else "remove"
            nodes.append({"name": name, "action": action, "changes": {}})
        elif changes := _differences(old[name], new[name]):
            if "kernel" in changes:  # whose constants have nothing to do with the other's
                changes = {key: pair for key, pair in changes.items() if key in _COMPARED}
            nodes.append({"name": name, "action": "change", "changes": changes})
    return {
        "against": before["name"],
        "totals": _differences(totals(before), totals(after)),
        "nodes": nodes,
    }
