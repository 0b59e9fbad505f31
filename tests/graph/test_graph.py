import pytest

import mir_graph as mg
from mir_graph import ops


def pools(g, dtype="bf16", heads=2):
    return [g.input(name, (4, 16, heads, 8), dtype) for name in ("kp", "vp")]


def attend(g, heads=4, **options):
    query, table = g.input("q", (1, heads, 8)), g.input("table", (4,), "int32")
    ops.paged_attention(query, *pools(g), table, **{"token_count": 1, **options})


def store(g, **options):
    rows = [g.input(name, (2, 2, 8)) for name in "kv"]
    ops.kv_store(*rows, *pools(g), **{"page": 0, "page_start": 0, "token_count": 1, **options})


MISTAKES = {
    "name x is taken": lambda g: (g.input("x", (1,)), g.weight("x", (1,))),
    "low <= initial <= high": lambda g: g.variable("n", 5, 2),
    "must be an identifier": lambda g: g.variable("a b", 0, 1),
    "choose from bf16": lambda g: g.input("x", (1,), "float"),
    "only the first": lambda g: g.input("x", (2, g.variable("n", 1, 2))),
    "no step variable of this graph": lambda g: g.input("x", (mg.Graph().variable("n", 1, 2),)),
    "step variable s is a float": lambda g: g.input("x", (g.variable("s", 1.0, 2.0),)),
    "can be negative": lambda g: g.input("x", (g.variable("n", 0, 2) - 1,)),
    r"weight \(w\) must have shape \[any, 8\]": lambda g: ops.linear(
        g.input("x", (1, 8)), g.weight("w", (4, 16))
    ),
    r"x \(x\) must be bf16, but is float32": lambda g: ops.linear(
        g.input("x", (1, 8), "float32"), g.weight("w", (4, 8))
    ),
    "weight must be a tensor of this graph": lambda g: ops.linear(
        g.input("x", (1, 8)), mg.Graph().weight("w", (4, 8))
    ),
    "x must be a graph's tensor": lambda g: ops.linear([1.0], g.weight("w", (4, 8))),
    "already the graph's input": lambda g: g.output("y", g.input("x", (1,))),
    "no multiple of the 2 KV heads": lambda g: attend(g, heads=3),
    "scale must be finite and above zero": lambda g: attend(g, scale=float("nan")),
    "token_count must fit table": lambda g: attend(g, token_count=65),
    "window must be at least 1": lambda g: attend(g, window=0),
    "apply to fp8 pages": lambda g: attend(g, key_scale=2.0),
    "must fit a page of kp": lambda g: store(g, page_start=15, token_count=2),
    "must fit the rows of k": lambda g: store(g, local_start=2),
    "page must be one of kp": lambda g: store(g, page=4),
    "page_start: expected an integer": lambda g: store(g, page_start=0.5),
    "partition_tokens: Input should be greater": lambda g: ops.SplitKV(partition_tokens=0),
    "has no ops": mg.plan,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_graph_is_refused_by_name(message):
    with pytest.raises(mg.GraphError, match=message):
        MISTAKES[message](mg.Graph())


def test_a_refused_op_leaves_the_graph_usable():
    g = mg.Graph()
    x = g.input("x", (1, 8))
    with pytest.raises(mg.GraphError):
        ops.linear(x, g.weight("wrong", (4, 16)))
    g.output("y", ops.linear(x, g.weight("w", (4, 8))))
    assert [op.weight for op in mg.plan(g).ops] == ["w"]


def test_an_output_can_still_be_used():
    g = mg.Graph()
    x = g.input("x", (1, 8))
    doubled = ops.add(x, x)
    g.output("doubled", doubled)
    g.output("tripled", ops.add(doubled, x))
    assert mg.plan(g).ops[1].a == "doubled"
