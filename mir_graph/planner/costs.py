"""What a launch of a plan must read and compute, by its ops' own accounts."""

from collections import defaultdict
from collections.abc import Iterable

from mir_graph.graph.expr import Values, evaluate
from mir_graph.graph.op import Cost, Op, Use
from mir_graph.planner.launch import Launch
from mir_graph.planner.plan import Plan, Regime

FREE = Cost(0, 0, 0)


def _runs(plan: Plan, op: Op, values: Values) -> bool:
    written = (plan.tensors[name] for _, name, use in op.tensors() if use is not Use.READ)
    return evaluate(op.when, values) > 0 and any(evaluate(spec.rows, values) for spec in written)


def cost_of(plan: Plan, indices: Iterable[int], values: Values) -> Cost:
    """The sum over those of these ops that run."""
    ops = (op for index in indices if _runs(plan, op := plan.ops[index], values))
    costs = [op.cost(op.operands(plan.tensors), values) for op in ops]
    return Cost(*(int(sum(column)) for column in zip(FREE, *costs, strict=True)))


def required_bytes(plan: Plan, given: Values) -> int:
    """The weights that a launch uses and the KV that it sees. Activations do not count."""
    values = {variable.name: variable.initial for variable in plan.variables} | dict(given)
    return cost_of(plan, range(len(plan.ops)), values).resident_bytes


def node_costs(plan: Plan, regime: Regime, values: Values) -> dict[int, Cost]:
    """Ops that take several launches are charged to the one that is given the most weights,
    and an op that several nodes repeat to the first."""

    def weights(launch: Launch) -> int:
        if not all(evaluate(size, values) for size in launch.grid):
            return -1
        specs = (plan.tensors.get(argument.buffer or "") for argument in launch.buffers())
        return sum(spec.bytes_at(values) for spec in specs if spec and spec.role == "weight")

    stages: dict[tuple[int, ...], dict[int, Launch]] = defaultdict(dict)
    for node, launch in enumerate(regime.launches):
        if launch:
            stages[launch.own_ops][node] = launch
    costs: dict[int, Cost] = {}
    charged: set[int] = set()
    for ops, launches in stages.items():
        node = next(iter(launches))
        if len(launches) > 1:
            node = max(launches, key=lambda other: weights(launches[other]))
        costs |= dict.fromkeys(launches, FREE) | {node: cost_of(plan, set(ops) - charged, values)}
        charged.update(ops)
    return costs
