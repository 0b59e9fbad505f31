import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.ops import custom
from tests.harness import assert_close, executor, normal, poison, run

SOURCE = """
#include <cuda_bf16.h>
extern "C" __global__ void scale(
    const __nv_bfloat16* x, __nv_bfloat16* y, int* calls, int n, float by) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = __float2bfloat16(__bfloat162float(x[i]) * by);
  if (i == 0) *calls += 1;
}"""
SIGNATURE = {"x": "in bf16", "y": "out bf16", "calls": "inout int32", "n": "int32", "by": "float32"}


def rule(a):
    return {"grid": mg.ceil_div(a.n, 128), "block": 128, "y": a.x.shape}


def definition(a):
    a.y[...] = a.x * a.by
    a.calls += 1


def graph_with(op):
    g = mg.Graph()
    tokens, weight = g.variable("tokens", 0, 40), g.weight("w", (64, 64))
    x = ops.linear(g.input("x", (tokens, 64)), weight)
    y = op(
        x=x, calls=g.input("calls", (1,), "int32"), n=tokens * 64, by=g.variable("by", -4.0, 4.0)
    )
    g.output("out", ops.linear(y, weight))
    return g


DATA = {"x": normal(0, 40, 64), "w": normal(1, 64, 64, scale=0.125), "calls": [0]}


def test_a_custom_kernel_is_planned_captured_and_rebound(backend):
    plan = mg.plan(graph_with(ops.CustomOp("scale", SOURCE, SIGNATURE, rule, definition)))
    assert plan.nodes[1].edge == "plain"
    assert SOURCE not in plan.to_json()
    with executor(mg.Plan.from_json(plan.to_json()), backend, DATA) as runner:
        for tokens, by in [(1, 2.0), (40, 2.0), (40, -0.5), (0, 1), (3, 1)]:
            poison(runner)
            runner.launch(tokens=tokens, by=by)
            assert_close(runner.read("out"), DATA["x"][:tokens] @ DATA["w"].T * by @ DATA["w"].T, 4)
        assert runner.read("calls") == 4  # an empty grid disables the node
        assert runner.stats.captures == 1


def test_a_saved_plan_needs_its_op_defined(backend, monkeypatch):
    plan = mg.plan(graph_with(ops.CustomOp("scale", SOURCE, SIGNATURE, rule, definition)))
    monkeypatch.setattr(custom, "_DEFINED", {})
    with pytest.raises(mg.GraphError, match="create the same CustomOp"):
        run(plan, backend, DATA, tokens=1)


def test_a_later_op_without_a_definition_does_not_take_an_earlier_ones():
    graph = graph_with(ops.CustomOp("scale", SOURCE, SIGNATURE, rule, definition))
    ops.CustomOp("scale", SOURCE, SIGNATURE, rule)
    assert not run(graph, "reference", DATA, tokens=1, by=0).astype(float).any()


def test_the_reference_backend_needs_a_definition():
    with pytest.raises(mg.GraphError, match="scale: it has no NumPy definition"):
        run(
            graph_with(ops.CustomOp("scale", SOURCE + " ", SIGNATURE, rule)),
            "reference",
            DATA,
            tokens=1,
        )


@pytest.mark.parametrize(
    ("signature", "launch", "message"),
    [
        (SIGNATURE | {"n": "long"}, rule, "parameter n is declared as 'long'"),
        (SIGNATURE | {"x": "in float32"}, rule, "must be float32, but is bf16"),
        (SIGNATURE | {"extra": "int32"}, rule, "scale takes"),
        (SIGNATURE | {"by": "int32"}, rule, "needs an integer"),
        (SIGNATURE, lambda a: {"grid": 1, "block": 1}, "no shape for output y"),
        (SIGNATURE, lambda a: rule(a) | {"block": 2048}, "1 to 1,024 threads"),
        (SIGNATURE, lambda a: rule(a) | {"gird": 1}, "gird"),
        (SIGNATURE, lambda a: rule(a) | {"grid": (1, a.n * 100)}, "grid.y of scale can be"),
    ],
)
def test_a_bad_declaration_is_refused(signature, launch, message):
    with pytest.raises(mg.GraphError, match=message):
        mg.plan(graph_with(ops.CustomOp("scale", SOURCE, signature, launch)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SOURCE.replace("int n", "long long n"), "takes parameters of"),
        (SOURCE.replace('extern "C"', ""), 'no extern "C" kernel'),
        (SOURCE.replace("int i =", "int j ="), "does not compile"),
    ],
)
def test_source_that_does_not_match_is_refused(source, message):
    with pytest.raises(mg.GraphError, match=message):
        mg.Executor(
            mg.plan(graph_with(ops.CustomOp("scale", source, SIGNATURE, rule))), backend="cuda"
        )


def test_outputs_can_be_several():
    source = 'extern "C" __global__ void both(const int* x, int* a, int* b) { *a = *x; *b = -*x; }'

    def both(a):
        a.a[:], a.b[:] = a.x, -a.x

    signature = {"x": "in int32", "a": "out int32", "b": "out int32"}
    op = ops.CustomOp(
        "both", source, signature, lambda a: {"grid": 1, "block": 1, "a": [1], "b": [1]}, both
    )
    g = mg.Graph()
    g.output("out", op(x=g.input("x", (1,), "int32"))[1])
    np.testing.assert_array_equal(run(g, "reference", {"x": [3]}), [-3])
