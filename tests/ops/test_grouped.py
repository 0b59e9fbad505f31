"""The variable grouped GEMM."""

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, executor, normal
from tests.ops.matrices import Case


@pytest.mark.parametrize(
    ("total", "n", "k", "beta", "max_rows", "layouts"),
    [
        (40, 8, 8, 0, None, [([0, 33, 0, 1], [0, 0, 33, 33]), ([0] * 4, [0] * 4)]),
        (300, 136, 200, 0.5, 140, [([130, 7, 0, 65], [160, 3, 0, 20]), ([141, 1, 1, 1], range(4))]),
        (1400, 264, 72, -1, None, [([1, 700, 257, 256], [1399, 0, 800, 1100])]),
        (16000, 376, 392, 0, None, [([8000, 7999], [8000, 0])]),
        (
            5000,
            1000,
            520,
            0.5,
            4000,
            [([2500, 0, 129, 1], [2400, 0, 7, 0]), ([4001, -1, 9, 9], [0, 0, 4992, -1])],
        ),
        (40, 16, 64, 0, None, [([5, -3, 11, 2**31 - 1], [-1, 4, 30, 2**31 - 1])]),
        (150, 24, 40, 0, 2, [([i % 3 for i in range(70)], range(0, 140, 2))]),
    ],
)
def test_groups_change_their_rows_and_no_others(backend, total, n, k, beta, max_rows, layouts):
    case, groups, a = Case(), len(layouts[0][0]), normal(0, total, k)
    weight, values = case.matrix("w", (groups, n, k), "bf16")
    tables = [case.input(name, np.zeros(groups), "int32") for name in ("rows", "offsets")]
    before = normal(1, total, n) if beta else np.full((total, n), np.nan)
    c = case.input("c", before)
    ops.grouped_gemm(case.input("a", a), weight, *tables, c, beta=beta, max_rows=max_rows)
    with executor(case.graph, backend, case.data) as runner:
        for rows, offsets in layouts:
            expected, touched = before.copy(), np.zeros(total, bool)
            for matrix, count, first in zip(values, rows, offsets, strict=True):
                if 0 < count <= (max_rows or total) and 0 <= first <= total - count:
                    own = slice(first, first + count)
                    expected[own] = a[own] @ matrix.T + (beta and beta * before[own])
                    touched[own] = True
            for name, data in (("rows", rows), ("offsets", offsets), ("c", before)):
                runner.write(name, data)
            runner.launch()
            after = runner.read("c").astype(np.float64)
            assert_close(after[touched], expected[touched])
            np.testing.assert_array_equal(after[~touched], before[~touched])
        assert runner.stats.rebinds == 0


def test_sizes_that_are_no_multiples_of_eight_are_refused():
    g = mg.Graph()
    a, c, table = g.input("a", (4, 8)), g.input("c", (4, 12)), g.input("table", (2,), "int32")
    with pytest.raises(mg.GraphError, match=r"weight \(w\) needs multiples of 8"):
        ops.grouped_gemm(a, g.weight("w", (2, 12, 8)), table, table, c)
