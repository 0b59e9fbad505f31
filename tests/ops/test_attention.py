import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.backends import local_device
from mir_graph.graph.graph import apply
from mir_graph.graph.tensor import NUMPY_TYPES
from mir_graph.ops.attention import BatchedAttention
from mir_graph.planner.plan import make_plan
from mir_graph.planner.plan_options import PlanOptions
from tests.harness import (
    assert_close,
    assert_same_bits,
    executor,
    kernels_of,
    normal,
    poison,
    rounded,
    run,
)

DIRECT, SPLIT = ops.SplitKV(direct=True), ops.SplitKV(partition_tokens=64, threshold_tokens=128)
STEPS = 4  # softmax weights are rounded to bf16 before they meet the values


def exact(query, keys, values, scale, window=None, sinks=None, cap=None):
    """Float64 attention of the last len(query) tokens, one query and head at a time."""
    out = np.zeros((*query.shape[:2], values.shape[2]))
    for row, head in np.ndindex(query.shape[:2]):
        end = len(keys) - len(query) + row + 1
        seen = (
            slice(max(0, end - window) if window else 0, end),
            head * keys.shape[1] // query.shape[1],
        )
        scores = keys[seen] @ query[row, head] * scale
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        total = weights.sum() + (0 if sinks is None else np.exp(sinks[head]))
        out[row, head] = weights @ values[seen] / total
    return out


def paged(sequences, page_size, width):
    """Shuffled pools that hold NaN wherever no token is, and the page table."""
    count = len(sequences) * width
    table = np.random.default_rng(7).permutation(count).reshape(-1, width)
    pools = [np.full((count, page_size, *part.shape[1:]), np.nan) for part in sequences[0]]
    for row, parts in zip(table, sequences, strict=True):
        for pool, part in zip(pools, parts, strict=True):
            at = np.arange(len(part))
            pool[row[at // page_size], at % page_size] = part
    return {"key_pages": pools[0], "value_pages": pools[1], "table": table}


def declare(g, data, dtype):
    pools = [g.input(name, data[name].shape, dtype) for name in ("key_pages", "value_pages")]
    return *pools, g.input("table", data["table"].shape, "int32")


def single(
    backend, query, keys, values, dtype="bf16", page_size=16, sinks=None, edit=None, **options
):
    data = paged([(keys, values)], page_size, -(-len(keys) // page_size) + 1)
    data |= {"table": data["table"][0], "query": query}
    if edit:
        edit(data)
    g = mg.Graph()
    if sinks is not None:
        options["sinks"], data["sinks"] = g.weight("sinks", sinks.shape, "float32"), sinks
    operands = g.input("query", query.shape), *declare(g, data, dtype)
    g.output("out", ops.paged_attention(*operands, token_count=len(keys), **options))
    return run(g, backend, data).astype(np.float64)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_the_split_example(backend, dtype, window):
    def pattern(shape, period, center, divisor):
        return ((np.arange(np.prod(shape)) % period - center) / divisor).reshape(shape)

    keys, values = pattern((513, 2, 16), 29, 14, 31), pattern((513, 2, 16), 37, 18, 23)
    query = pattern((1, 4, 16), 17, 8, 11)
    direct, split = (
        single(backend, query, keys, values, dtype, scale=0.25, window=window, split=policy)
        for policy in (DIRECT, SPLIT)
    )
    assert abs(direct - split).max() <= 1 / 64

    query, keys, values = normal(0, 1, 4, 16), *(normal(s, 513, 2, 16, dtype=dtype) for s in (1, 2))
    for policy in (DIRECT, SPLIT):
        out = single(backend, query, keys, values, dtype, scale=0.25, window=window, split=policy)
        assert_close(out, exact(query, keys, values, 0.25, window), STEPS)


@pytest.mark.parametrize(
    ("group", "key_dim", "value_dim", "dtype", "page_size"),
    [
        (3, 72, 72, "bf16", 16),
        (5, 80, 80, "fp8", 16),
        (7, 96, 96, "bf16", 5),
        (3, 72, 72, "fp8", 1),
        (1, 192, 128, "bf16", 32),
        (20, 64, 64, "fp8", 16),
        (2, 256, 256, "bf16", 16),
        (4, 128, 128, "fp8", 16),
        (2, 3, 5, "bf16", 2),
        (4, 128, 128, "bf16", 16),
        (3, 64, 64, "bf16", 8),
        (1, 96, 96, "bf16", 32),
        (2, 256, 256, "fp8", 16),
        (2, 512, 512, "bf16", 16),
        (1, 330, 270, "fp8", 16),
    ],
)
@pytest.mark.parametrize(("queries", "window"), [(1, None), (150, None), (5, 70), (150, 33)])
def test_odd_shapes(backend, group, key_dim, value_dim, dtype, page_size, queries, window):
    query, sinks = normal(0, queries, 2 * group, key_dim), normal(3, 2 * group, dtype="float32")
    keys, values = (
        normal(1, 700, 2, key_dim, dtype=dtype),
        normal(2, 700, 2, value_dim, dtype=dtype),
    )
    out = single(backend, query, keys, values, dtype, page_size, sinks, window=window)
    assert_close(out, exact(query, keys, values, key_dim**-0.5, window, sinks), STEPS)


@pytest.mark.parametrize("queries", [1, 40])
def test_many_partitions_share_their_join(backend, queries):
    query, sinks = normal(0, queries, 8, 128), normal(3, 8, dtype="float32")
    keys, values = normal(1, 2400, 2, 128), normal(2, 2400, 2, 128)
    out = single(backend, query, keys, values, sinks=sinks)
    assert_close(out, exact(query, keys, values, 128**-0.5, sinks=sinks), STEPS)


@pytest.mark.parametrize(
    ("group", "key_dim", "value_dim", "dtype", "window", "split"),
    [
        (8, 128, 128, "bf16", None, None),
        (3, 512, 512, "fp8", 300, None),
        (4, 64, 384, "bf16", None, DIRECT),
        (11, 72, 512, "bf16", None, None),
        (2, 256, 256, "fp8", None, ops.SplitKV(partition_tokens=20, threshold_tokens=1)),
        (8, 512, 512, "bf16", None, None),
    ],
)
def test_one_query_at_any_length(backend, group, key_dim, value_dim, dtype, window, split):
    query, sinks = normal(0, 1, 2 * group, key_dim), normal(3, 2 * group, dtype="float32")
    keys = normal(1, 5000, 2, key_dim, dtype=dtype)
    values = normal(2, 5000, 2, value_dim, dtype=dtype)
    data = paged([(keys, values)], 16, 313) | {"query": query, "sinks": sinks}
    g = mg.Graph()
    operands = g.input("query", query.shape), *declare(g, data, dtype)
    options = {"window": window, "split": split, "soft_cap": 3.0}
    tensors = {
        "lengths": g.input("lengths", (1,), "int32"),
        "sinks": g.weight("sinks", sinks.shape, "float32"),
    }
    g.output("out", ops.batched_attention(*operands, **tensors, **options))
    with executor(g, backend, data) as runner:
        for length in (0, 1, 33, 65, 150, 300, 700, 1500, 5000):
            poison(runner)
            runner.write("lengths", [length])
            runner.launch()
            seen = keys[:length], values[:length]
            wanted = exact(query, *seen, key_dim**-0.5, window, sinks, cap=3)
            assert_close(runner.read("out"), wanted, STEPS)


def test_fp8_scales_and_subnormals(backend):
    query, keys = normal(0, 1, 2, 32), normal(1, 40, 1, 32, dtype="fp8")
    values = normal(2, 40, 1, 32, scale=0.005, dtype="fp8")
    out = single(backend, query, keys, values, "fp8", key_scale=0.5, value_scale=100.0)
    assert_close(out, exact(query, keys * 0.5, values * 100, 32**-0.5), STEPS)


@pytest.mark.parametrize("queries", [1, 150])
def test_a_soft_cap_bounds_scores_but_neither_sinks_nor_masks(backend, queries):
    query, sinks = normal(0, queries, 4, 64, scale=3), np.array([4.0, -1, 0, 3])
    keys, values = normal(1, 203, 2, 64), normal(2, 203, 2, 64)
    out = single(backend, query, keys, values, sinks=sinks, window=70, soft_cap=2.0)
    assert_close(out, exact(query, keys, values, 0.125, 70, sinks, cap=2), STEPS)


@pytest.mark.parametrize(
    ("group", "dim", "dtype", "window", "cap"),
    [
        (3, 128, "bf16", None, None),
        (3, 128, "fp8", 150, None),
        (10, 128, "bf16", 150, 3.0),
        (4, 64, "bf16", None, None),
        (2, 256, "bf16", 300, None),
        (2, 256, "fp8", None, None),
        (8, 512, "bf16", None, None),
        (8, 512, "fp8", None, None),
    ],
)
def test_invariance_gives_a_query_the_same_bits_in_any_step(
    gpu_backend, group, dim, dtype, window, cap
):
    query, sinks = normal(0, 700, 2 * group, dim), normal(3, 2 * group, dtype="float32")
    keys, values = (normal(s, 700, 2, dim, dtype=dtype) for s in (1, 2))
    data = paged([(keys, values)], 16, 44) | {"sinks": sinks}

    def attend(runs, ragged):
        """Each run of positions is a sequence of the step."""
        rows = np.concatenate([np.arange(*run) for run in runs])
        described = {"lengths": [end for _, end in runs], "table_rows": [0] * len(runs)}
        if ragged:
            described["query_starts"] = np.cumsum([0, *(end - start for start, end in runs)])
        g = mg.Graph()
        tensors = {name: g.input(name, (len(ids),), "int32") for name, ids in described.items()}
        operands = g.input("query", (len(rows), 2 * group, dim)), *declare(g, data, dtype)
        tensors["sinks"] = g.weight("sinks", sinks.shape, "float32")
        g.output("out", ops.batched_attention(*operands, **tensors, window=window, soft_cap=cap))
        plan = make_plan(g, local_device(0), PlanOptions(invariant=True))
        return rows, run(plan, gpu_backend, data | described | {"query": query[rows]})

    _, whole = attend([(0, 700)], ragged=True)
    assert_close(whole[-9:], exact(query[-9:], keys, values, dim**-0.5, window, sinks, cap), STEPS)
    for rows, out in (
        attend([(333, 600), (5, 8), (699, 700)], ragged=True),
        attend([(n, n + 1) for n in range(0, 700, 3)], ragged=False),
    ):
        assert_same_bits(out, whole[rows])


def test_the_window_edge(backend):
    values = np.array([100.0, 0, 0]).reshape(3, 1, 1)
    assert single(backend, np.ones((1, 1, 1)), np.ones((3, 1, 1)), values, window=2).item() == 0


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_nan_in_unused_pages_and_just_before_the_window(backend, dtype):
    query, keys, values = normal(0, 1, 4, 64), *(normal(s, 40, 2, 64, dtype=dtype) for s in (1, 2))

    def fill_with_ff(data):
        for name in ("key_pages", "value_pages"):
            pool = data[name].astype(NUMPY_TYPES[dtype])
            pool.view(f"u{pool.itemsize}")[np.isnan(data[name])] = 256**pool.itemsize - 1
            data[name] = pool

    out = single(backend, query, keys[:1], values[:1], dtype, edit=fill_with_ff)
    np.testing.assert_array_equal(out, values[:1].repeat(2, axis=1))
    keys[:29] = values[:29] = np.nan
    out = single(backend, query, keys, values, dtype, edit=fill_with_ff, window=11)
    assert_close(out, exact(query, keys, values, 0.125, 11), STEPS)


@pytest.mark.parametrize(("length", "window"), [(1, None), (64, 3), (17, None)])
def test_empty_partitions_give_no_nan_and_a_sink_counts_once(backend, length, window):
    query, keys, values = normal(0, 1, 2, 16), normal(1, length, 1, 16), normal(2, length, 1, 16)
    sinks, split = np.array([2.0, -1.0]), ops.SplitKV(partition_tokens=4, threshold_tokens=1)
    out = single(backend, query, keys, values, sinks=sinks, window=window, split=split)
    assert_close(out, exact(query, keys, values, 0.25, window, sinks), STEPS)


@pytest.mark.parametrize("queries", [1, 16])
def test_a_page_out_of_range_is_skipped(backend, queries):
    query, keys, values = normal(0, queries, 8, 64), normal(1, 64, 1, 64), normal(2, 64, 1, 64)
    split = ops.SplitKV(partition_tokens=16, threshold_tokens=1)

    def edit(data):
        data["table"][[0, 2]] = -1, 5

    kept = np.r_[16:32, 48:64]
    out = single(backend, query, keys, values, edit=edit, split=split)
    assert_close(out, exact(query, keys[kept], values[kept], 0.125), STEPS)


def test_split_takes_over_at_the_threshold_with_no_new_capture(backend):
    query, keys, values = normal(0, 1, 8, 64), normal(1, 5000, 2, 64), normal(2, 5000, 2, 64)
    data = paged([(keys, values)], 16, 313)
    data |= {"table": data["table"][0], "query": query}
    g = mg.Graph()
    count = g.variable("count", 1, 5000)
    g.output(
        "out",
        ops.paged_attention(
            g.input("query", query.shape), *declare(g, data, "bf16"), token_count=count
        ),
    )
    with executor(g, backend, data) as runner:
        for length in (1, 511, 512, 513, 5000, 17):
            poison(runner)
            runner.launch(count=length)
            assert_close(
                runner.read("out"), exact(query, keys[:length], values[:length], 0.125), STEPS
            )
        assert runner.stats.captures == 1


def test_a_token_on_page_140_000(backend):
    g = mg.Graph()
    pools = [g.input(name, (140_001, 16, 8, 128), "fp8") for name in ("key_pages", "value_pages")]
    ops.kv_store(
        g.input("k", (1, 8, 128)),
        g.input("v", (1, 8, 128)),
        *pools,
        page=140_000,
        page_start=0,
        token_count=1,
    )
    query, table = g.input("query", (1, 8, 128)), g.input("table", (1,), "int32")
    g.output("out", ops.paged_attention(query, *pools, table, token_count=1))
    data = {name: normal(seed, 1, 8, 128) for seed, name in enumerate(("k", "v", "query"))}
    with executor(g, backend, data | {"table": [140_000]}) as runner:
        with runner._open() as instance:
            instance.allocate("key_pages"), instance.allocate("value_pages")
        runner.launch()
        np.testing.assert_array_equal(runner.read("out").astype(float), rounded(data["v"], "fp8"))


def test_schedules_follow_the_lengths_in_a_windowed_and_a_full_layer(backend):
    sequences = [(normal(s, 1024, 2, 64), normal(s + 2, 1024, 2, 64)) for s in range(2)]
    data = paged(sequences, 16, 64) | {"query": normal(9, 2, 6, 64)}
    g = mg.Graph()
    operands = (
        g.input("query", (2, 6, 64)),
        *declare(g, data, "bf16"),
        g.input("lengths", (2,), "int32"),
    )
    windows = {"full": None, "windowed": 600}
    for name, window in windows.items():
        g.output(name, ops.batched_attention(*operands, window=window))
    with executor(g, backend, data) as replay, executor(g, backend, data, eager=True) as eager:
        for lengths in ([1024, 1], [1, 1024]):
            for runner in (replay, eager):
                runner.write("lengths", lengths)
                runner.launch()
            for name, window in windows.items():
                assert_same_bits(replay.read(name), eager.read(name))
                for s, ((keys, values), n) in enumerate(zip(sequences, lengths, strict=True)):
                    wanted = exact(data["query"][s : s + 1], keys[:n], values[:n], 0.125, window)
                    assert_close(replay.read(name)[s : s + 1], wanted, STEPS)


@pytest.mark.parametrize(
    ("counts", "lengths", "dim"),
    [
        ([2, 1, 5], [900, 1, 5], 32),
        ([130, 0, 1, 70], [130, 9, 1500, 1400], 32),
        ([130, 0, 1, 70], [130, 9, 1500, 1400], 128),
        ([1] * 300, range(1, 301), 32),
        ([10, 11, 12] * 36, range(12, 228, 2), 64),  # either kind of tile, and more than the SMs
    ],
)
@pytest.mark.parametrize("window", [None, 40])
def test_a_ragged_batch(backend, counts, lengths, dim, window):
    sequences = [(normal(s, n, 2, dim), normal(s + 999, n, 2, dim)) for s, n in enumerate(lengths)]
    rows, starts = np.arange(len(counts))[::-1], np.cumsum([0, *counts])
    data = paged(sequences[::-1], 16, -(-max(lengths) // 16))
    described = {"lengths": np.array(lengths), "query_starts": starts, "table_rows": rows}
    query = normal(5, sum(counts), 6, dim)
    g = mg.Graph()
    tensors = {name: g.input(name, array.shape, "int32") for name, array in described.items()}
    operands = g.input("query", query.shape), *declare(g, data, "bf16")
    g.output("out", ops.batched_attention(*operands, **tensors, window=window))
    wanted = [
        exact(query[a:b], *kv, dim**-0.5, window)
        for a, b, kv in zip(starts, starts[1:], sequences, strict=False)
    ]
    assert_close(
        run(g, backend, data | described | {"query": query}), np.concatenate(wanted), STEPS
    )


@pytest.mark.parametrize(("group", "dim", "dtype"), [(4, 128, "bf16"), (7, 64, "fp8")])
def test_shared_prefixes_give_what_reading_each_sequence_gives(backend, group, dim, dtype):
    count, width = 40, 50
    table = np.random.default_rng(0).permutation(count * width).reshape(count, width)
    lengths = 700 + 2 * np.arange(count)
    table[3::2, :40] = table[1, :40]  # a group of two tiles, among other sequences
    table[[4, 8], :9] = table[2, :9]
    table[6, 1:9] = table[2, 1:9]  # alike only where groups are first looked for
    table[8, 7], lengths[5], lengths[7] = table[0, 7], 640, 20  # these share less than they seem to
    pools = [normal(seed, count * width, 16, 2, dim, dtype=dtype) for seed in (1, 2)]
    data = {"key_pages": pools[0], "value_pages": pools[1], "table": table, "lengths": lengths}
    query, sinks = normal(0, count, 2 * group, dim), normal(3, 2 * group, dtype="float32")
    g = mg.Graph()
    operands = g.input("query", query.shape), *declare(g, data, dtype)
    options = {
        "lengths": g.input("lengths", (count,), "int32"),
        "sinks": g.weight("sinks", sinks.shape, "float32"),
        "shared_tokens": g.variable("shared", 0, 1024),
    }
    g.output("out", ops.batched_attention(*operands, **options))
    assert "attention_prompt_hopper" in kernels_of(mg.plan(g, device="h100"))
    seen = (
        [pool[pages].reshape(-1, 2, dim)[:length] for pool in pools]
        for pages, length in zip(table, lengths, strict=True)
    )
    wanted = [exact(query[[s]], *kv, dim**-0.5, sinks=sinks) for s, kv in enumerate(seen)]
    with executor(g, backend, data | {"query": query, "sinks": sinks}) as runner:
        for shared in (64, 0, 640, 1024):
            poison(runner)
            runner.launch(shared=shared)
            assert_close(runner.read("out"), np.concatenate(wanted), STEPS)


@pytest.mark.parametrize(
    ("group", "dim", "dtype", "normed", "window"),
    [
        (8, 128, "bf16", True, None),
        (3, 80, "fp8", True, 100),
        (16, 256, "bf16", False, None),
        (8, 512, "bf16", "values too", None),
        (1, 6, "fp8", False, 1),
    ],
)
@pytest.mark.parametrize("lengths", [[1, 64, 65, 127, 129, 192, 193, 700], [321]], ids=len)
def test_attention_takes_in_the_rope_and_store_before_it(
    backend, group, dim, dtype, normed, window, lengths
):
    lengths = np.array(lengths)
    past = [
        tuple(normal(seed + n, n - 1, 2, dim, dtype=dtype) for seed in (0, 999)) for n in lengths
    ]
    data, count = paged(past, 16, 44), len(lengths)
    slots = data["table"][np.arange(count), (lengths - 1) // 16] * 16 + (lengths - 1) % 16
    integers = {"lengths": lengths, "positions": lengths + 3, "slots": slots}
    rows = {
        name: normal(ord(name), count, 2 * heads, dim)
        for name, heads in zip("qkv", (group, 1, 1), strict=True)
    }
    gains = {"q_gain": 1 + normal(1, dim) / 4, "k_gain": 1 + normal(2, dim) / 4}
    data |= integers | rows | gains | {"speeds": 0.9 ** np.arange(dim // 2)}

    def build(appended):
        g = mg.Graph()
        t = {name: g.input(name, (count,), "int32") for name in integers}
        q, k, v = (g.input(name, array.shape) for name, array in rows.items())
        q_gain, k_gain = (g.weight(name, (dim,)) for name in gains)
        if normed:
            q, k = ops.rms_norm(q, q_gain), ops.rms_norm(k, k_gain)
        if normed == "values too":
            v = ops.rms_norm(v, q_gain)
        speeds = g.weight("speeds", (dim // 2,), "float32")
        q, k = (ops.rope(part, t["positions"], speeds) for part in (q, k))
        key_pages, value_pages, table = declare(g, data, dtype)
        pools = {"key_pages": key_pages, "value_pages": value_pages}
        ops.kv_scatter(k, v, *pools.values(), t["slots"])
        settings = {"scale": dim**-0.5, "window": window, "split": SPLIT, "appended": appended}
        operands = {"query": q, "page_table": table, "lengths": t["lengths"], **pools}
        g.output("out", apply(BatchedAttention, **operands, **settings)[0])
        return mg.plan(g)

    plans = build(True), build(False)
    assert ["rope" in kernels_of(plan) for plan in plans] == [False, True]
    assert "rms_norm" not in kernels_of(plans[0])
    with executor(plans[0], backend, data) as fused, executor(plans[1], backend, data) as apart:
        fused.launch(), apart.launch()
        assert_close(fused.read("out"), apart.read("out"), STEPS)
        for name in ("key_pages", "value_pages"):
            ours, theirs = (runner.read(name).astype(float) for runner in (fused, apart))
            np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
            assert_close(np.nan_to_num(ours), np.nan_to_num(theirs), 1)


@pytest.mark.parametrize("appended", [True, False], ids=["in attention", "in rope"])
@pytest.mark.parametrize(
    ("interleaved", "lengths", "dim"),
    [(False, [1, 70, 300], 64), (True, [1, 70, 300], 64), (False, [300], 256), (False, [20], 256)],
)
def test_slices_norms_partial_rope_and_a_gate_add_no_node(
    backend, appended, interleaved, lengths, dim
):
    lengths, count = np.array(lengths), len(lengths)
    past = [tuple(normal(seed + n, n - 1, 2, dim) for seed in (0, 999)) for n in lengths]
    data = paged(past, 16, 19)
    slots = data["table"][np.arange(count), (lengths - 1) // 16] * 16 + (lengths - 1) % 16
    integers = {"lengths": lengths, "positions": lengths - 1, "slots": slots}
    rows = {"q_and_gate": normal(1, count, 6, 2 * dim), "kv": normal(2, count, 4 * dim + 2)}
    data |= integers | rows | {"gain": normal(3, dim) / 4, "speeds": 0.9 ** np.arange(12)}

    def build(apart):
        g = mg.Graph()
        t = {name: g.input(name, (count,), "int32") for name in integers}
        both, kv = (g.input(name, array.shape) for name, array in rows.items())
        cut = [ops.slice(both, 0, dim), ops.slice(both, dim, 2 * dim)]
        cut += [ops.slice(kv, start, start + 2 * dim, heads=2) for start in (1, 2 * dim + 2)]
        q, gate, k, v = cut
        gain, speeds = g.weight("gain", (dim,)), g.weight("speeds", (12,), "float32")
        q, k = normed = [ops.rms_norm(part, gain, offset=1.0) for part in (q, k)]
        v = ops.rms_norm(v, gain, offset=1.0)
        turn = t["positions"], speeds
        q = ops.rope(q, *turn, interleaved=interleaved, growth=0.3, growth_period=50)
        k = ops.rope(k, *turn, interleaved=interleaved)
        key_pages, value_pages, table = declare(g, data, "bf16")
        pools = {"key_pages": key_pages, "value_pages": value_pages}
        ops.kv_scatter(k, v, *pools.values(), t["slots"])
        operands = {"query": q, "page_table": table, "lengths": t["lengths"], **pools}
        (mixed,) = apply(BatchedAttention, **operands, scale=0.05, appended=appended)
        g.output("out", ops.multiply(mixed, gate, sigmoid=True))
        for number, tensor in enumerate([*cut, *normed, q, k, v, mixed] if apart else []):
            g.output(f"kept{number}", tensor)
        return mg.plan(g)

    fused, apart = build(False), build(True)
    expected = ["attention_schedule", *["rope"] * (not appended), "paged_attention"]
    assert kernels_of(fused) == expected
    assert kernels_of(apart).count("copy_columns") == 4
    # Each is within STEPS of the truth, and they round in different places.
    assert_close(run(fused, backend, data), run(apart, backend, data), 2 * STEPS)


def test_sharing_sequences_hand_over_their_rotated_queries_and_keep_their_gates(backend):
    count, dim, lengths = 20, 64, 600 + np.arange(20)
    table = np.arange(count * 40).reshape(count, 40)
    table[1:15, :36] = table[0, :36]
    slots = table[np.arange(count), (lengths - 1) // 16] * 16 + (lengths - 1) % 16
    integers = {"lengths": lengths, "positions": lengths - 1, "slots": slots}
    heads = {"q": 4, "k": 1, "v": 1, "gate": 4}
    data = {name: normal(len(name) + n, count, n, dim) for name, n in heads.items()} | integers
    data |= {
        name: normal(len(name), table.size, 16, 1, dim) for name in ("key_pages", "value_pages")
    }
    data |= {"table": table, "speeds": 0.9 ** np.arange(dim // 2)}
    g = mg.Graph()
    t = {name: g.input(name, (count,), "int32") for name in integers}
    q, k, v, gate = (g.input(name, data[name].shape) for name in heads)
    speeds = g.weight("speeds", (dim // 2,), "float32")
    q, k = (ops.rope(part, t["positions"], speeds) for part in (q, k))
    key_pages, value_pages, page_table = declare(g, data, "bf16")
    pools = {"key_pages": key_pages, "value_pages": value_pages}
    ops.kv_scatter(k, v, *pools.values(), t["slots"])
    operands = {"query": q, "page_table": page_table, "lengths": t["lengths"], **pools}
    hint = g.variable("shared", 0, 512)
    (mixed,) = apply(BatchedAttention, **operands, scale=0.125, appended=True, shared_tokens=hint)
    g.output("out", ops.multiply(mixed, gate, sigmoid=True))
    assert kernels_of(mg.plan(g, device="h100"))[1:] == [
        "paged_attention",
        "attention_prompt_hopper",
    ]
    together, apart = (run(g, backend, data, shared=shared) for shared in (512, 0))
    assert_close(together, apart, 2 * STEPS)
