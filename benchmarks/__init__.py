"""Every figure of docs/performance.md. Needs a GPU, and the `benchmarks` extra."""
