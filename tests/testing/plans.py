"""A small graph, and the means to plant faults in plans."""

from dataclasses import replace

import mir_graph as mg
from mir_graph import ops


def block(low=1):
    g = mg.Graph()
    x = g.input("x", (g.variable("tokens", low, 40), 64))
    x = ops.add(x, x)
    normed = ops.rms_norm(x, g.weight("gain", (64,)), epsilon=g.variable("eps", 0.001, 4.0))
    gate, up = (ops.linear(normed, g.weight(name, (128, 64))) for name in ("gate", "up"))
    x = ops.add(x, ops.linear(ops.gated_activation(gate, up), g.weight("down", (64, 128))))
    g.output("out", ops.gated_activation(x, x))
    return g


def node_of(plan, name):
    return [node.name for node in plan.nodes].index(name)


def edit_regimes(plan, edit):
    return plan.model_copy(update={"regimes": tuple(map(edit, plan.regimes))})


def edit_launch(plan, node, edit):
    def edited(regime):
        launches = list(regime.launches)
        launches[node] = launches[node] and edit(launches[node])
        return replace(regime, launches=tuple(launches))

    return edit_regimes(plan, edited)
