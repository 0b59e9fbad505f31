import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mir_graph as mg
from mir_graph.graph import expr
from mir_graph.graph.expr import Expr

RANGES = {"a": (0, 9), "b": (-4, 5)}
JOINS = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x // expr.maximum(y, 1),
    lambda x, y: expr.ceil_div(x, expr.maximum(y, 1)),
    expr.minimum,
    expr.maximum,
]
trees = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-3, 20),
    lambda inner: st.tuples(st.sampled_from(JOINS), inner, inner),
    max_leaves=8,
)


def build(tree, leaf):
    if isinstance(tree, tuple):
        return tree[0](build(tree[1], leaf), build(tree[2], leaf))
    return leaf(tree) if isinstance(tree, str) else tree


@settings(derandomize=True, max_examples=300, deadline=None)
@given(trees, st.integers(*RANGES["a"]), st.integers(*RANGES["b"]))
def test_an_expression_keeps_its_value_through_every_operation(tree, a, b):
    values = {"a": a, "b": b}
    expression, expected = build(tree, Expr), build(tree, values.get)
    low, high = expr.bounds(expression, RANGES)
    assert low <= expected <= high
    assert expr.evaluate(expression, values) == expected
    assert expr.evaluate(expr.simplify(expression, RANGES), values) == expected
    assert expr.parse(str(expression)) == expression


def test_simplify_folds_what_a_range_fixes():
    tokens = Expr("tokens")
    assert expr.simplify(mg.ceil_div(tokens, 16), {"tokens": (2, 16)}) == 1
    assert expr.simplify(expr.minimum(tokens, 64), {"tokens": (2, 16)}) == tokens


@pytest.mark.parametrize(
    "text", ["__import__('os')", "a ** 2", "a.b", "min(a)", "1.5", "", "(" * 900]
)
def test_parse_refuses_anything_else(text):
    with pytest.raises(mg.GraphError, match="not an expression"):
        expr.parse(text)


def test_a_divisor_that_can_be_zero_is_refused():
    with pytest.raises(mg.GraphError, match="can be zero"):
        expr.bounds(8 // Expr("a"), RANGES)
