"""The planner on graphs that nobody designed, held against the audit and verify."""

import random

import pytest

import mir_graph as mg
from mir_graph import ops
from tests.ops.test_custom import SIGNATURE, SOURCE, definition, rule

SCALE = ops.CustomOp("scale", SOURCE, SIGNATURE, rule, definition)


def random_graph(seed):
    """Ops on [rows, 64], where rows may be zero, and a matrix may be an earlier op's result."""
    pick, g = random.Random(seed), mg.Graph()
    sizes = [g.variable("tokens", pick.randint(0, 1), 40), g.variable("others", 0, 3), 64, 1]
    made = [g.input(f"x{i}", (rows, 64)) for i, rows in enumerate(sizes)]
    calls, gain = g.input("calls", (1,), "int32"), g.weight("gain", (64,))
    matrix = g.weight("w", (64, 64))

    def with_rows(rows):
        return pick.choice([t for t in made if t.shape[0] == rows][-3:])

    def project(x):
        return ops.linear(x, with_rows(64) if pick.random() < 0.4 else matrix)

    steps = [
        project,
        lambda x: ops.add(project(x), with_rows(x.shape[0])),
        lambda x: ops.gated_activation(project(x), project(x)),
        lambda x: ops.rms_norm(x, gain),
        lambda x: project(ops.rms_norm(x, gain)),
        lambda x: SCALE(x=x, calls=calls, n=x.shape[0] * 64, by=0.5),
    ]
    for _ in range(pick.randint(2, 12)):
        made.append(pick.choice(steps)(with_rows(pick.choice(sizes))))
    for number, tensor in enumerate(made[len(sizes) :]):
        if tensor is made[-1] or pick.random() < 0.2:
            g.output(f"out{number}", tensor)
    return g


def test_the_audit_finds_no_fault_in_any_plan():
    for seed in range(300):
        assert mg.testing.audit(mg.plan(random_graph(seed), device="h100")) == [], seed


@pytest.mark.parametrize("seed", range(3))
def test_every_launch_is_right(backend, seed):
    result = mg.testing.verify(random_graph(seed), backend=backend, steps=16)
    assert result, str(result)
