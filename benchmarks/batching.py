"""What batches, their changes and the sampler cost: the batching table of docs/performance.md.

python benchmarks/batching.py [plans/llama-3.1-8b.json]
"""

import sys
import time
from statistics import median

import mir_graph as mg
from mir_graph.decode import timing

CONTEXT, STEPS = 1024, 16
BATCHES = (1, 2, 8, 9, 16, 32, 64, 128, 256)


def change_us(model: mg.Model, sequences: list[mg.Sequence], before: int, after: int) -> float:
    """Host time of a step of `after` sequences that follows one of `before`."""
    times = []
    for _ in range(15):
        model.step({sequence: [1] for sequence in sequences[:before]}).tokens.numpy()
        inputs = {sequence: [1] for sequence in sequences[:after]}
        start = time.perf_counter()
        model.step(inputs)
        times.append(time.perf_counter() - start)
        for sequence in sequences[: max(before, after)]:
            sequence.truncate(CONTEXT)
    return 1e6 * median(times)


def main(name: str = "plans/llama-3.1-8b.json") -> None:
    with mg.load(name, backend="cuda", max_batch=max(BATCHES), max_context=CONTEXT + 64) as model:
        backend = model._handle.engine().backend
        ceiling = timing.read_ceiling(backend)
        print(f"{name} on {backend.device.name}, read ceiling {ceiling / 1e9:,.0f} GB/s")
        sequences = timing.filled_sequences(model, max(BATCHES), CONTEXT)
        for batch in BATCHES:
            step, host = timing.time_steps(model, sequences[:batch], STEPS)
            share = timing.step_bytes(model, batch, CONTEXT, STEPS) / ceiling / step * 1e6
            print(f"batch {batch}: {step:,.0f} µs, {share:.1%} of the ceiling, host {host:.0f} µs")
        for before, after in [(8, 9), (9, 8), (24, 25), (1, 2), (2, 1), (16, 17), (33, 32)]:
            host = change_us(model, sequences, before, after)
            print(f"batch {before} to {after}: host {host:.0f} µs")
        samplings = {
            "greedy": mg.Sampling(),
            "top-p": mg.Sampling(temperature=1.0, top_p=0.9),
            "every filter": mg.Sampling(
                temperature=1.0, top_k=50, top_p=0.9, repetition_penalty=1.1
            ),
        }
        for label, sequences[0].sampling in samplings.items():
            print(
                f"batch 1, {label}: {timing.time_steps(model, sequences[:1], 64).step_us:,.1f} µs"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
