"""Times the grouped GEMM beside `torch._grouped_mm` and cuBLAS, in turns and by one method.

    python benchmarks/grouped_gemm.py

The rows are split evenly, and then by Zipf's law, which a batched cuBLAS product cannot take.
"""

from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch

import mir_graph as mg
from mir_graph import ops

GROUPS, ROWS, K = 32, 32768, 2880
SHAPES = {"gate-up": 5760, "down": 2880}
TURNS, CALLS = 5, 10


def routings() -> dict[str, list[int]]:
    shares = 1 / np.random.default_rng(0).permutation(np.arange(1, GROUPS + 1))
    skewed = np.random.default_rng(0).multinomial(ROWS, shares / shares.sum())
    return {"even": [ROWS // GROUPS] * GROUPS, "skewed": skewed.tolist()}


def grouped_graph(n: int) -> mg.Graph:
    g = mg.Graph()
    tables = (g.input(name, (GROUPS,), "int32") for name in ("rows", "offsets"))
    a, c = g.input("a", (ROWS, K)), g.input("c", (ROWS, n))
    ops.grouped_gemm(a, g.weight("w", (GROUPS, n, K)), *tables, c)
    return g


def seconds(call: Callable[[], object]) -> float:
    """The operands are many times the size of L2, so there is no cache to flush."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / CALLS


def compare(name: str, n: int) -> None:
    a, w, c = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((ROWS, K), (GROUPS, n, K), (ROWS, n))
    )
    plan = mg.plan(grouped_graph(n))
    with mg.Executor(plan, backend="cuda", stream=torch.cuda.current_stream()) as executor:
        for routing, counts in routings().items():
            rows = torch.tensor(counts, device="cuda", dtype=torch.int32)
            ends = rows.cumsum(0, dtype=torch.int32)
            executor.launch(a=a, w=w, c=c, rows=rows, offsets=ends - rows)
            peers = {"torch._grouped_mm": partial(torch._grouped_mm, a, w.mT, ends)}
            torch.testing.assert_close(c, peers["torch._grouped_mm"](), rtol=0.02, atol=0.5)
            if routing == "even":
                peers["cuBLAS"] = partial(torch.bmm, a.view(GROUPS, -1, K), w.mT)
            calls = {"mir-graph": executor.launch, **peers}
            turns = [{who: seconds(call) for who, call in calls.items()} for _ in range(TURNS)]
            rates = {who: 2e-12 * ROWS * n * K / median(t[who] for t in turns) for who in calls}
            listed = ", ".join(f"{who} {rate:.0f}" for who, rate in rates.items())
            ratio = rates["mir-graph"] / max(rates[who] for who in peers)
            print(f"{name}, {routing}: {listed} TFLOP/s; {ratio:.2f} of the best peer", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for shape in SHAPES.items():
        compare(*shape)
