import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, assert_same_bits, executor, normal, poison, run

STEPS = 4  # softmax weights are rounded to bf16 before they meet the values
NAMES = ("query", "keys", "values")


def exact(data, lengths, scale=None):
    """Float64 attention, one segment and head at a time."""
    query, keys, values = (data[name] for name in NAMES)
    out, start = np.empty((sum(lengths), *query.shape[1:])), 0
    for length in lengths:
        rows, start = slice(start, start + length), start + length
        for head in range(query.shape[1] if length else 0):
            shared = head * keys.shape[1] // query.shape[1]
            scores = query[rows, head] @ keys[rows, shared].T * (scale or query.shape[2] ** -0.5)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            out[rows, head] = weights @ values[rows, shared] / weights.sum(1, keepdims=True)
    return out


def random(tokens, heads, kv_heads, dim):
    counts = zip(NAMES, (heads, kv_heads, kv_heads), strict=True)
    return {name: normal(i, tokens, count, dim) for i, (name, count) in enumerate(counts)}


def graph_for(data, segments=0, **options):
    """Its `tokens` go up to all that `data` has, and start there."""
    g, most = mg.Graph(), len(data["query"])
    tokens = g.variable("tokens", 1, most, initial=most)
    operands = [g.input(name, (tokens, *data[name].shape[1:])) for name in NAMES]
    if segments:
        count = g.variable("count", 0, segments, initial=segments)
        operands.append(g.input("segments", (count,), "int32"))
    g.output("out", ops.vision_attention(*operands, **options))
    return g


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [
        (3, 3, 64),
        (6, 2, 72),
        (2, 2, 80),
        (5, 1, 128),
        (7, 1, 1),
        (2, 2, 37),
        (3, 1, 96),
        (2, 1, 256),
    ],
)
def test_every_length_around_a_tile_ignores_the_rows_after_it(backend, heads, kv_heads, dim):
    data = random(900, heads, kv_heads, dim)
    if dim == 1:
        data["values"] += 4  # a lone value near zero has no neighbours to set its tolerance
    with executor(graph_for(data), backend, data) as runner:
        for tokens in (900, 384, 257, 193, 129, 128, 127, 2, 1):
            for name in NAMES:
                data[name][tokens:] = np.nan
                runner.write(name, data[name])
            poison(runner)
            runner.launch(tokens=tokens)
            assert_close(runner.read("out"), exact(data, [tokens]), STEPS)


@pytest.mark.parametrize("dim", [72, 24])
def test_image_bounds_are_never_stale(backend, dim):
    data = random(700, 4, 2, dim)
    graph = graph_for(data, segments=3)
    with executor(graph, backend, data) as runner:
        for lengths in ([16, 48], [48, 16], [20], [700], [20], [130, 1, 569]):
            values = {"tokens": sum(lengths), "count": len(lengths)}
            runner.write("segments", lengths)
            poison(runner)
            runner.launch(values)
            out = runner.read("out")
            assert_close(out, exact(data, lengths), STEPS)
            assert_same_bits(out, run(graph, backend, data | {"segments": lengths}, **values))
        assert runner.stats.captures == 1


@pytest.mark.parametrize("dim", [72, 24])
def test_any_lengths_cover_each_token_once(backend, dim):
    data = random(200, 4, 2, dim)
    with executor(graph_for(data, segments=3), backend, data) as runner:
        for given, meant in [
            ([0, 0, 0], [200]),
            ([10, -5, 20], [10, 20, 170]),
            ([150, 2**31 - 1, 2**31 - 1], [150, 50]),
        ]:
            runner.write("segments", given)
            poison(runner)
            runner.launch()
            assert_close(runner.read("out"), exact(data, meant), STEPS)


@pytest.mark.parametrize("dim", [72, 24])
def test_nan_stays_within_its_image_and_head(backend, dim):
    data = random(200, 4, 2, dim)
    expected = exact(data, [30, 140, 30])[30:170, :2]
    for name in NAMES:
        data[name][:30] = data[name][170:] = data[name][:, data[name].shape[1] // 2 :] = np.nan
    out = run(graph_for(data, segments=3), backend, data | {"segments": [30, 140, 30]})
    assert_close(out[30:170, :2], expected, STEPS)


def test_scores_far_apart_do_not_overflow(backend):
    data = random(300, 3, 3, 64)
    out = run(graph_for(data, scale=8.0), backend, data)
    assert_close(out, exact(data, [300], 8.0), STEPS)


@pytest.mark.parametrize(
    ("query", "keys", "options", "message"),
    [
        ((4, 3, 8), (4, 2, 8), {}, "3 heads, which is no multiple of the 2"),
        ((4, 2, 260), (4, 2, 260), {}, "head dims go up to 256"),
        ((4, 2, 8), (5, 2, 8), {}, r"keys \(k\) must have shape \[4, any, 8\]"),
        ((4, 16), (4, 2, 8), {}, r"query \(q\) must have shape"),
        ((4, 2, 8), (4, 2, 8), {"scale": 0.0}, "scale must be finite and above zero"),
        ((4, 2, 8), (4, 2, 8), {"scale": float("inf")}, "scale"),
    ],
)
def test_bad_specs_are_refused(query, keys, options, message):
    g = mg.Graph()
    with pytest.raises(mg.MirGraphError, match=message):
        ops.vision_attention(g.input("q", query), g.input("k", keys), g.input("v", keys), **options)


def test_a_launch_without_tokens_is_refused():
    g = mg.Graph()
    x = g.input("x", (g.variable("tokens", 0, 4, initial=4), 1, 8))
    g.output("out", ops.vision_attention(x, x, x))
    with pytest.raises(mg.MirGraphError, match="x needs a token"):
        run(g, "reference", {"x": normal(0, 4, 1, 8)}, tokens=0)
