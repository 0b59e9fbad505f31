"""Times products with packed weights of every width, as a share of the read ceiling.

    python benchmarks/affine.py --tokens 1 16

One graph runs the product over enough different matrices to fill 1 GB, so no cache helps.
"""

import argparse
import time
from statistics import median

import mir_graph as mg
from mir_graph import ops
from mir_graph.backends import open_backend
from mir_graph.backends.base import Backend
from mir_graph.backends.instance import Instance
from mir_graph.decode.timing import RUNS, read_ceiling
from mir_graph.planner.planner import make_plan

LAUNCHES = 10


def products(bits: int, n: int, k: int, group: int, tokens: int, total: int) -> mg.Graph:
    """Each product has an input of its own, which keeps them from fusing."""
    graph = mg.Graph()
    for i in range(-(-total // matrix_bytes(bits, n, k, group))):
        words = graph.weight(f"w{i}", (n, k * bits // 32), "uint32")
        scales, biases = (graph.weight(f"{part}{i}", (n, k // group)) for part in "sb")
        matrix = ops.Affine(words, scales, biases, bits)
        graph.output(f"y{i}", ops.linear(graph.input(f"x{i}", (tokens, k)), matrix))
    return graph


def matrix_bytes(bits: int, n: int, k: int, group: int) -> int:
    return n * (k * bits // 8 + 4 * k // group)


def seconds_each(backend: Backend, plan: mg.Plan) -> float:
    with backend.active:
        instance = Instance(backend, plan, eager=False)
        specs = {name: (spec.shape_at({}), spec.dtype) for name, spec in plan.tensors.items()}
        buffers = backend.allocate_together(specs)
        for seed, buffer in enumerate(buffers.values()):
            backend.fill_random(buffer, seed, 0.0, 1.0)
        instance.bindings.update(buffers)
        times = []
        for _ in range(1 + RUNS):
            backend.synchronize()
            start = time.perf_counter()
            for _ in range(LAUNCHES):
                instance.launch()
            backend.synchronize()
            times.append(time.perf_counter() - start)
    return median(times[1:]) / LAUNCHES / len(plan.ops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 3, 4, 5, 6, 8])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1])
    parser.add_argument("--shape", type=int, nargs=2, default=[28672, 4096], metavar=("N", "K"))
    parser.add_argument("--group", type=int, default=64)
    parser.add_argument("--bytes", type=int, default=1 << 30)
    parser.add_argument("--backend", default="cuda")
    args = parser.parse_args()

    backend, (n, k) = open_backend(args.backend), args.shape
    ceiling = read_ceiling(backend)
    print(f"{n} x {k}, group {args.group}, on {backend.device.name}: {ceiling / 1e9:.0f} GB/s")
    for tokens in args.tokens:
        for bits in args.bits:
            graph = products(bits, n, k, args.group, tokens, args.bytes)
            seconds = seconds_each(backend, make_plan(graph, backend.device))
            share = matrix_bytes(bits, n, k, args.group) / seconds / ceiling
            print(
                f"{tokens:5} tokens, {bits} bits: {1e6 * seconds:7.1f} µs, {share:6.1%} of the "
                f"ceiling, {2e-12 * tokens * n * k / seconds:5.0f} TFLOP/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
