"""Activations with no gate, which end the product before them."""

import numpy as np
import pytest

from mir_graph import ops
from tests.harness import assert_close, executor, kernels_of, normal
from tests.ops.matrices import UNGATED, Case


@pytest.mark.parametrize("form", ["bf16", (4, 64, "bf16")], ids=str)
@pytest.mark.parametrize("name", UNGATED)
def test_it_runs_in_the_projection_before_it(backend, name, form):
    op, exact = UNGATED[name]
    case, x = Case(), normal(0, 20, 256)
    given = case.input("x", x, rows=case.graph.variable("tokens", 1, 20))
    matrix, values = case.matrix("up", (72, 256), form)
    case.graph.output("out", op(ops.linear(given, matrix)))
    with executor(case.graph, backend, case.data) as runner:
        assert {len(kernels_of(runner.plan, i)) for i in range(len(runner.plan.regimes))} == {1}
        for count in (1, 3, 20):
            runner.launch(tokens=count)
            assert_close(runner.read("out"), exact(x[:count] @ values.T), 4)


@pytest.mark.parametrize("name", UNGATED)
def test_it_comes_after_the_sum_of_routes(backend, name):
    op, exact = UNGATED[name]
    case, x = Case(), normal(0, 9, 2, 64)
    matrix, values = case.matrix("down", (2, 16, 64), "bf16")
    ids = case.input("ids", np.tile([0, 1], (9, 1)), "int32")
    routing = case.input("routing", np.ones((9, 2)), "float32")
    summed = ops.expert_reduce(case.input("x", x), ids, routing, matrix)
    case.graph.output("out", op(summed))
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert kernels_of(runner.plan)[-1] == ("unary" if "gelu" in name else "elementwise")
        assert_close(runner.read("out"), exact(np.einsum("tek,enk->tn", x, values)), 6)


@pytest.mark.parametrize("form", ["erf", "tanh"])
@pytest.mark.parametrize("tokens", [1, 8, 40])
def test_the_two_forms_of_gelu_are_told_apart(backend, form, tokens):
    """At -3 they differ by a tenth."""
    case, x = Case(), np.zeros((tokens, 64))
    x[:, 0] = -3
    product = ops.linear(case.input("x", x), case.weight("w", np.ones((8, 64))))
    op, exact = UNGATED[f"gelu_{form}"]
    case.graph.output("out", op(product))
    with executor(case.graph, backend, case.data) as runner:
        runner.launch()
        assert_close(runner.read("out"), exact(np.full((tokens, 8), -3.0)))
