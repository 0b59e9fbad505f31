"""What an agent's loop pays for masks and grammars, and gains from the prefix cache."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import mir_graph as mg
from benchmarks.comparing import (
    SUBJECT,
    cost_row,
    each_of,
    in_turns,
    random_ids,
    seconds,
    streamed_step_us,
)
from benchmarks.report import LOOP, PROMPTS, TRAFFIC, Row
from benchmarks.workloads import SHORT, Workload, compiled
from mir_graph.runtime import timing
from mir_graph.runtime.prompts import Prompter

BATCH, CHAT, STEPS = 64, 8192, 24
PROMPT_LENGTHS = range(100, 1025, 28)
_FIELDS = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "maximum": 120}}
_RECORD = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": {"type": "object", **_RECORD}, "minItems": 100}


def masks(model: mg.Model, name: str) -> Iterator[Row]:
    """As under a grammar: each step's tokens are read, and then one array gets the next masks.

    Working those out is the grammar's cost, so writing them is not timed.
    """
    sequences = timing.filled_sequences(model, BATCH, SHORT)
    inputs = timing.first_inputs(model, sequences)
    shape = 2, BATCH, mg.ceil_div(model.vocab_size, 32)
    bitmasks = cycle(np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32))
    rows = next(bitmasks).copy()

    def step_us(masked: bool, copy: bool = True) -> float:
        times = []
        for _ in range(STEPS // 2):
            rows[...] = next(bitmasks)
            start = time.perf_counter()
            for sequence, row in zip(sequences, rows, strict=True) if masked else ():
                sequence.allow(bitmask=row, copy=copy)
            model.step(inputs).tokens.numpy()
            times.append(time.perf_counter() - start)
        for sequence in sequences:
            sequence.allow(None)
            sequence.truncate(SHORT)
        return 1e6 * median(times)

    ways = partial(step_us, False), partial(step_us, True, False), partial(step_us, True)
    free, lent, copied = in_turns(3, *ways)
    work = f"{name}, what {BATCH} new masks add to a step"
    yield Row(LOOP, f"{work}, with `copy=False`", lent - free, "µs")
    yield Row(LOOP, f"{work}, copied as they are given", copied - free, "µs")


def next_turn(model: mg.Model, name: str) -> Iterator[Row]:
    chat = random_ids(model, CHAT)

    def first_token(turn: list[int]) -> None:
        next(model.generate(turn, max_tokens=1))

    first_token(chat)
    (taken,) = in_turns(timing.RUNS, lambda: seconds(first_token, chat + random_ids(model, 32)))
    yield Row(PROMPTS, f"{name}, 32 more tokens of a chat of {CHAT:,}", 1e3 * taken, "ms")


def sharing_nothing(model: mg.Model, workload: Workload) -> Iterator[Row]:
    def run_ms(subject: mg.Model) -> float:
        prompts = [random_ids(subject, length) for length in PROMPT_LENGTHS]
        return 1e3 * seconds(lambda: list(subject.generate(prompts, max_tokens=STEPS)))

    with load(workload, prefix_cache=False) as uncached:
        times = in_turns(3, partial(run_ms, uncached), partial(run_ms, model))
    work = f"{workload.name}, what the prefix cache costs prompts that share nothing"
    yield cost_row(TRAFFIC, work, *times, "ms")


def write_tokenizer(folder: Path, size: int) -> None:
    """Bytes and random words, half of them after a space. The last token ends a turn."""
    moved = [*range(33), *range(127, 161), 173]
    pieces = dict.fromkeys(chr(256 + moved.index(b) if b in moved else b) for b in range(256))
    rng, space = np.random.default_rng(0), chr(256 + ord(" "))
    letters = rng.integers(ord("a"), ord("z") + 1, 16 * size, np.uint8).tobytes().decode()
    for index, length in enumerate(rng.integers(2, 9, 2 * size).tolist()):
        pieces[space * (index % 2) + letters[8 * index : 8 * index + length]] = None
    vocabulary = dict(zip(pieces, range(size - 1), strict=False))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": size - 1, "content": "<|end|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": size - 1}))


def schema(model: mg.Model, name: str) -> Iterator[Row]:
    """It leaves the model a tokenizer, which a plan request lacks."""
    with TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), model.vocab_size)
        model._prompter = Prompter(replace(model._source, folder=Path(folder)), model.max_context)
        step_us = partial(streamed_step_us, model, STEPS)
        times = in_turns(3, partial(step_us, ignore_eos=True), partial(step_us, json_schema=SCHEMA))
    yield cost_row(LOOP, f"{name}, what a JSON schema costs batch 1", *times, "µs")


def load(workload: Workload, prefix_cache: bool = True) -> mg.Model:
    limits = {"max_batch": BATCH, "max_context": CHAT + 2 * SHORT, "kv_tokens": 4 * (CHAT + SHORT)}
    return compiled(workload.request, prefix_cache=prefix_cache, **limits)


def rows(workload: Workload = SUBJECT) -> Iterator[Row]:
    with load(workload) as model:
        yield from each_of(
            masks(model, workload.name),
            next_turn(model, workload.name),
            sharing_nothing(model, workload),
            schema(model, workload.name),
        )
