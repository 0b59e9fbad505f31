import mir_graph as mg
from mir_graph import ops
from tests.harness import executor, normal


def mlp():
    g = mg.Graph()
    x = g.input("x", (g.variable("tokens", 1, 20), 64))
    normed = ops.rms_norm(x, g.weight("gain", (64,)))
    hidden = ops.linear(normed, g.weight("first", (128, 64)))
    g.output("out", ops.argmax(ops.linear(hidden, g.weight("second", (32, 128)), dtype="float32")))
    shapes = {"x": (20, 64), "gain": (64,), "first": (128, 64), "second": (32, 128)}
    return mg.plan(g), {name: normal(i, *shape) for i, (name, shape) in enumerate(shapes.items())}


def test_backends_agree_until_one_is_given_a_wrong_weight(backend):
    plan, data = mlp()
    with executor(plan, backend, data) as actual, executor(plan, "reference", data) as expected:
        for tokens in (1, 20):
            actual.rebind(tokens=tokens), expected.rebind(tokens=tokens)
            assert mg.testing.first_difference(actual, expected) is None
        data["second"][7] *= -1
        actual.write("second", data["second"])
        found = mg.testing.first_difference(actual, expected)
    assert (found.op, found.tensor, found.index[1]) == ("linear", "linear1", 7)
    assert "linear in node linear1" in str(found)
