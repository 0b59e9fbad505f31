"""Step time against context length: the long-context table of docs/performance.md.

python benchmarks/context.py [plans/llama-3.2-1b.json]
"""

import sys

import mir_graph as mg
from mir_graph.decode import timing

CONTEXTS, STEPS = (131_040, 32_768, 8_192, 256), 32


def main(name: str = "plans/llama-3.2-1b.json") -> None:
    with mg.load(name, backend="cuda", max_batch=1, max_context=CONTEXTS[0] + STEPS) as model:
        backend = model._handle.engine().backend
        ceiling = timing.read_ceiling(backend)
        print(f"{name} on {backend.device.name}, read ceiling {ceiling / 1e9:,.0f} GB/s")
        sequences = timing.filled_sequences(model, 1, CONTEXTS[0])
        for context in CONTEXTS:
            sequences[0].truncate(context)
            step = timing.time_steps(model, sequences, STEPS).step_us
            size = timing.step_bytes(model, 1, context, STEPS)
            share = size / ceiling / step * 1e6
            print(f"context {context:,}: {step:,.0f} µs, {size / 1e6:,.0f} MB, {share:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
