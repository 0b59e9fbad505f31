import ml_dtypes
import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import executor, normal, rounded


def operands(g, rows, pages, key_dim, value_dim, dtype):
    return [
        g.input("keys", (rows, 2, key_dim)),
        g.input("values", (rows, 2, value_dim)),
        g.input("key_pages", (pages, 4, 2, key_dim), dtype),
        g.input("value_pages", (pages, 4, 2, value_dim), dtype),
    ]


def start(rows, pages, key_dim, value_dim):
    return {
        "keys": normal(0, rows, 2, key_dim),
        "values": normal(1, rows, 2, value_dim),
        "key_pages": np.full((pages, 4, 2, key_dim), 7.0),
        "value_pages": np.full((pages, 4, 2, value_dim), 7.0),
    }


@pytest.mark.parametrize(("dtype", "scales"), [("bf16", (1, 1)), ("fp8", (0.5, 3))])
def test_store_writes_its_rows_and_nothing_else(backend, dtype, scales):
    g = mg.Graph()
    scalars = {
        name: g.variable(name, 0, 4)
        for name in ("page", "page_start", "local_start", "token_count")
    }
    ops.kv_store(
        *operands(g, 6, 5, 72, 5, dtype), **scalars, key_scale=scales[0], value_scale=scales[1]
    )
    data = start(6, 5, 72, 5)
    with executor(g, backend, data) as runner:
        runner.launch(page=0, token_count=0)
        runner.launch(page=3, page_start=1, local_start=2, token_count=3)
        for source, pool, scale in zip(
            ("keys", "values"), ("key_pages", "value_pages"), scales, strict=True
        ):
            data[pool][3, 1:4] = rounded(data[source][2:5] / scale, dtype)
            np.testing.assert_array_equal(runner.read(pool).astype(float), data[pool])


def test_a_shrinking_batch_changes_only_its_own_slots(backend):
    g = mg.Graph()
    tokens = g.variable("tokens", 1, 4)
    ops.kv_scatter(*operands(g, tokens, 3, 8, 8, "bf16"), g.input("slots", (tokens,), "int32"))
    data = start(4, 3, 8, 8)
    with executor(g, backend, data | {"slots": [0, -1, 12, 1]}) as runner:
        runner.launch(tokens=4)
        runner.write("slots", [11, 5, 2, 7])
        runner.launch(tokens=3)
        data["key_pages"].reshape(12, 2, 8)[[0, 1, 11, 5, 2]] = data["keys"][[0, 3, 0, 1, 2]]
        np.testing.assert_array_equal(runner.read("key_pages").astype(float), data["key_pages"])


def test_fp8_rounds_every_bf16_value_to_nearest_and_saturates(backend):
    g = mg.Graph()
    ops.kv_store(*operands(g, 4, 1, 8192, 3, "fp8"), page=0, page_start=0, token_count=4)
    every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(4, 2, 8192)
    data = start(4, 1, 8192, 3) | {"keys": every, "values": np.resize([448, 465, -1000], (4, 2, 3))}
    with executor(g, backend, data) as runner:
        runner.launch()
        assert runner.read("value_pages")[0, 0, 0].astype(float).tolist() == [448, 448, -448]
        with np.errstate(invalid="ignore"):
            expected = np.clip(every.astype(np.float32), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        np.testing.assert_array_equal(
            runner.read("key_pages")[0].astype(float), expected.astype(float)
        )
