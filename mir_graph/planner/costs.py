"""What a launch of a plan must read."""

from mir_graph.graph.expr import Values, evaluate
from mir_graph.planner.plan import Plan


def required_bytes(plan: Plan, given: Values) -> int:
    """The weights that a launch uses and the KV that it sees. Activations do not count."""
    values = {variable.name: variable.initial for variable in plan.variables} | dict(given)
    ops = (op for op in plan.ops if evaluate(op.when, values) > 0)
    return sum(op.cost(op.operands(plan.tensors), values).resident_bytes for op in ops)
