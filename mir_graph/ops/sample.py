"""The choice of one token from each row of logits."""

from typing import Any, Literal

import numpy as np

from mir_graph.graph.expr import Int
from mir_graph.graph.graph import Tensor, apply
from mir_graph.graph.op import (
    Input,
    Op,
    Operands,
    OptionalInput,
    OptionalResult,
    OptionalState,
    Result,
    Shapes,
)
from mir_graph.graph.tensor import HostArray

# One sequence's settings as the kernel reads them. A top_k of 0 keeps every token.
SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("penalty", "f4"),
        ("masked", "i4"),
        ("seed", "u8"),
    ]
)
SETTINGS_WORDS = SETTINGS.itemsize // 4
_GREEDY = np.array((0, 0, 1, 0, 1, 0, 0), SETTINGS)
_LARGEST = float(np.finfo(np.float32).max)


def random_bits(seed: Any, counters: Any) -> HostArray:
    """Outputs `counters` of the SplitMix64 generator that starts at `seed`, as the kernels do."""
    step = np.atleast_1d(counters).astype(np.uint64) + 1
    z = np.asarray(seed, np.uint64) + step * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    bits: HostArray = z ^ z >> 31
    return bits


def bitmap_words(vocab: int) -> int:
    return -(-vocab // 32)


def _bits(words: HostArray, count: int) -> HostArray:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").astype(bool)


def _tame(logits: HostArray) -> HostArray:
    return np.nan_to_num(logits, nan=-_LARGEST)


def _draw(values: HostArray, settings: Any, length: int) -> int:
    """Filters by top-k, top-p and min-p in that order, keeping ties, and draws from the rest."""
    log_weights = (values.astype(np.float64) - values.max()) / settings["temperature"]
    if 0 < settings["top_k"] < len(values):
        log_weights[values < np.partition(values, -settings["top_k"])[-settings["top_k"]]] = -np.inf
    if settings["top_p"] < 1:
        ranked = np.sort(log_weights)[::-1]
        mass = np.cumsum(np.exp(ranked))
        last = np.searchsorted(mass, settings["top_p"] * mass[-1])
        log_weights[log_weights < ranked[last]] = -np.inf
    if settings["min_p"] > 0:
        log_weights[log_weights < np.log(settings["min_p"])] = -np.inf
    stream = random_bits(random_bits(settings["seed"], 0), length)
    uniform = ((random_bits(stream, np.arange(len(values))) >> 32) + 0.5) * 2.0**-32
    return int(np.argmax(log_weights - np.log(-np.log1p(-uniform))))


class Sample(Op):
    """Greedy without `settings`. The draw depends on the seed and the length, and nothing else.

    `settings`, `allowed` and `last_tokens` are indexed by `state_rows`. The log-probability is the
    model's own, before any penalty, mask or filter. NaN counts as the lowest logit.
    """

    kind: Literal["sample"] = "sample"
    logits: Input
    logit_rows: OptionalInput = None
    state_rows: OptionalInput = None
    lengths: OptionalInput = None
    settings: OptionalInput = None
    allowed: OptionalInput = None
    seen: OptionalInput = None
    # By the parity of the length, so that a step keeps the token it was fed and can be run again.
    last_tokens: OptionalState = None
    out: Result
    log_probs: OptionalResult = None
    # Above zero when any sequence needs that stage. Unneeded stages are disabled.
    any_random: Int = 0
    any_top_k: Int = 0
    any_top_p: Int = 0

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "logits", "float32", (None, None))
        rows, words = (t.logit_rows or t.logits).rows, bitmap_words(t.logits.width)
        for field in ("logit_rows", "state_rows", "lengths"):
            self.expect(t, field, "int32", (rows,))
        self.expect(t, "settings", "uint32", (None, SETTINGS_WORDS))
        self.expect(t, "allowed", "uint32", (None, words))
        self.expect(t, "seen", "uint32", (rows, words))
        self.expect(t, "last_tokens", "int32", (None, 2))
        if t.last_tokens and not t.lengths:
            self.refuse("last_tokens needs lengths")
        if t.settings and not (t.lengths and t.allowed and t.seen):
            self.refuse("settings need lengths, allowed and seen")
        return {"out": ((rows,), "int32"), "log_probs": ((rows,), "float32")}

    def run(self, a: Operands) -> None:
        for s in range(len(a.out)):
            row = s if a.state_rows is None else a.state_rows[s]
            settings = _GREEDY if a.settings is None else a.settings[row].view(SETTINGS)[0]
            values = raw = _tame(a.logits[s if a.logit_rows is None else a.logit_rows[s]])
            if (penalty := settings["penalty"]) != 1:
                penalized = _tame(np.where(raw > 0, raw / penalty, raw * penalty))
                values = np.where(_bits(a.seen[s], len(raw)), penalized, raw)
            if settings["masked"]:
                values = np.where(_bits(a.allowed[row], len(raw)), values, -np.inf)
            random = settings["temperature"] > 0
            token = _draw(values, settings, a.lengths[s]) if random else np.argmax(values)
            a.out[s] = token
            if a.log_probs is not None:
                a.log_probs[s] = raw[token] - raw.max() - np.log(np.exp(raw - raw.max()).sum())
            if a.last_tokens is not None:
                a.last_tokens[row, a.lengths[s] % 2] = token


def argmax(logits: Tensor) -> Tensor:
    """The int32 index of the largest of float32 `logits[rows, vocab]`. The lowest wins a tie."""
    return apply(Sample, logits=logits)[0]
