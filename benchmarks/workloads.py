"""The work that every engine is given through its own `generate`, and how it is timed.

Weights are random, sampling is greedy, no prompt is used twice, and the clock is the wall's.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import mir_graph as mg
from benchmarks.report import BATCHES, ONE, PROMPTS, TRAFFIC, Row
from mir_graph.files import data_folder

# Gives each prompt so many new tokens, and returns how many came in all.
Generate = Callable[[list[list[int]], int], int]

SHORT = 256
FEW_TOKENS, MORE_TOKENS = 8, 136  # A step is a 128th of the difference between such runs.
MIXED_PROMPTS, MIXED_TOKENS = 384, 128
SHARING_PROMPTS, PREFIX, SHARING_TOKENS = 64, 2048, 64


@dataclass(frozen=True)
class Workload:
    """A model is loaded once, for its largest batch."""

    request: Path
    steps: tuple[tuple[int, int], ...] = ((1, SHORT),)  # batch and context
    prompts: tuple[int, ...] = ()
    traffic: bool = False
    brevity: int = 1  # divides the steps that are timed, for a model whose steps are long

    @property
    def name(self) -> str:
        return json.loads(self.request.read_bytes())["name"]

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.request.read_bytes())["config"]

    @property
    def more_tokens(self) -> int:
        return FEW_TOKENS + (MORE_TOKENS - FEW_TOKENS) // self.brevity

    @property
    def max_batch(self) -> int:
        return max(batch for batch, _ in self.steps)

    @property
    def max_context(self) -> int:
        return max(4096, max(self.prompts, default=0) + SHORT)

    @property
    def kv_tokens(self) -> int:
        steps = (batch * (context + MORE_TOKENS + 32) for batch, context in self.steps)
        return max(180_000 if self.traffic else 8192, self.max_context, *steps)

    def step_row(self, batch: int, context: int, time_us: float) -> Row:
        if (batch, context) == (1, SHORT):
            return Row(ONE, self.name, time_us, "µs")
        return Row(BATCHES, f"{self.name}, batch {batch}, context {context:,}", time_us, "µs")

    def prompt_row(self, length: int, time_ms: float) -> Row:
        return Row(PROMPTS, f"{self.name}, a prompt of {length:,} tokens", time_ms, "ms")


_SMALL_BATCHES = tuple((batch, SHORT) for batch in (1, 2, 4, 8, 16, 32, 64))
_ONE_AND_32 = ((1, SHORT), (32, SHORT))
# Every other plan request is timed at batch 1 alone.
_MORE_WORK: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {"steps": ((1, SHORT), (8, SHORT), (64, 1024))},
    "llama-3.1-8b": {
        "steps": ((1, SHORT), (8, 1024), (32, 1024), (128, 1024), (256, SHORT)),
        "prompts": (2048, 8192, 32_768),
        "traffic": True,
    },
    "llama-3.1-8b-4bit": {"steps": _SMALL_BATCHES, "prompts": (2048,)},
    "llama-3.1-8b-fp8": {"steps": _ONE_AND_32, "prompts": (2048,)},
    "gpt-oss-20b": {"steps": _SMALL_BATCHES, "prompts": (2048,)},
    "qwen3-30b-a3b-4bit": {"steps": _SMALL_BATCHES, "prompts": (2048,)},
    "qwen3.6-27b": {"steps": _ONE_AND_32, "prompts": (2048,), "brevity": 4},
    "qwen3.6-27b-4bit": {"brevity": 2},
    "gemma-4-31b-4bit": {"brevity": 2},
}
WORKLOADS = {
    path.stem: Workload(path, **_MORE_WORK.get(path.stem, {}))
    for path in sorted(data_folder("plans").glob("*.json"))
}
USUAL_MODELS = (
    "qwen3-0.6b",
    "llama-3.2-1b",
    "qwen2.5-7b",
    "llama-3.1-8b",
    "llama-3.1-8b-4bit",
    "gemma-3-12b",
    "gpt-oss-20b",
    "qwen3-30b-a3b-4bit",
)


def compiled(request: Path, **options: Any) -> mg.Model:
    """A model that has no kernel left to compile."""
    model = mg.load(request, progress=False, **options)
    model.wait_for_kernels()
    return model


class Timer:
    def __init__(self, workload: Workload, generate: Generate) -> None:
        config = workload.config
        self._vocab = config.get("text_config", config)["vocab_size"]
        self._workload, self._generate = workload, generate
        self._rng = np.random.default_rng(0)

    def ids(self, count: int) -> list[int]:
        return self._rng.integers(10, min(self._vocab, 100_000), count).tolist()

    def seconds(self, prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        produced = self._generate(prompts, tokens)
        elapsed = time.perf_counter() - start
        if produced != len(prompts) * tokens:
            raise RuntimeError(f"{produced} tokens came, and not {len(prompts)} times {tokens}")
        return elapsed

    def least(self, runs: int, batch: int, context: int, tokens: int) -> float:
        """The best of several runs, which leaves out a first use's compiling."""
        batches = ([self.ids(context) for _ in range(batch)] for _ in range(runs))
        return min(self.seconds(prompts, tokens) for prompts in batches)

    def step_rows(self) -> Iterator[Row]:
        self.least(1, self._workload.max_batch, 16, FEW_TOKENS)
        counts = FEW_TOKENS, self._workload.more_tokens
        for batch, context in self._workload.steps:
            few, more = (self.least(2, batch, context, count) for count in counts)
            time_us = 1e6 * (more - few) / (counts[1] - counts[0])
            yield self._workload.step_row(batch, context, time_us)

    def other_rows(self) -> Iterator[Row]:
        for length in self._workload.prompts:
            runs = 3 if length <= 8192 else 2
            yield self._workload.prompt_row(length, 1e3 * self.least(runs, 1, length, 1))
        if not self._workload.traffic:
            return
        name = self._workload.name
        mixed = [self.ids(length) for length in self._rng.integers(100, 1025, MIXED_PROMPTS)]
        work = f"{name}, {MIXED_PROMPTS} prompts of 100 to 1,024 tokens, {MIXED_TOKENS} new each"
        yield Row(TRAFFIC, work, self.seconds(mixed, MIXED_TOKENS), "s")
        prefix = self.ids(PREFIX)
        sharing = [prefix + self.ids(32) for _ in range(SHARING_PROMPTS)]
        work = f"{name}, {SHARING_PROMPTS} prompts that share {PREFIX:,} tokens"
        yield Row(
            TRAFFIC,
            f"{work}, {SHARING_TOKENS} new each",
            self.seconds(sharing, SHARING_TOKENS),
            "s",
        )


def as_peer(row: Row, engine: str) -> Row:
    return row._replace(ours=None, peer=(engine, row.ours))
