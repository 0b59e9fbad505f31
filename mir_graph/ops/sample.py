"""The choice of one token from each row of logits."""

from typing import Any, Literal

import numpy as np

from mir_graph.graph.expr import Int, ceil_div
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
        ("flags", "i4"),
        ("seed", "u8"),
    ]
)
SETTINGS_WORDS = SETTINGS.itemsize // 4
MASKED, OFFSET = 1, 2  # flags: the sequence's row of `allowed` applies; its row of `offsets` does

# What is added to one sequence's logits. The first `bans` of its `count` entries hold only while
# it is shorter than `banned_until`. The penalties count its tokens from `counted_from` on.
MOST_OFFSETS = 512
OFFSETS = np.dtype(
    [
        ("presence", "f4"),
        ("frequency", "f4"),
        ("counted_from", "i4"),
        ("bans", "i4"),
        ("banned_until", "i4"),
        ("count", "i4"),
        ("entries", [("token", "i4"), ("bias", "f4")], MOST_OFFSETS),
    ]
)
OFFSETS_WORDS = OFFSETS.itemsize // 4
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
    return ceil_div(vocab, 32)


def held_tokens(slot_tokens: HostArray, table: HostArray, length: int) -> HostArray:
    """The ids of a sequence whose pages `table` lists."""
    return slot_tokens[table[: ceil_div(int(length), slot_tokens.shape[1])]].reshape(-1)[:length]


def _bits(words: HostArray, count: int) -> HostArray:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").astype(bool)


def tame(logits: HostArray) -> HostArray:
    return np.nan_to_num(logits, nan=-_LARGEST)


def log_softmax(logits: HostArray) -> HostArray:
    """Of one row. NaN counts as the lowest logit, and a row with no higher one gives NaN."""
    tamed = tame(logits)
    shifted = tamed - (tamed.max() if tamed.max() > -_LARGEST else np.nan)
    result: HostArray = shifted - np.log(np.exp(shifted).sum())
    return result


def _offsets(own: Any, tokens: HostArray, vocab: int) -> HostArray:
    counted = tokens[own["counted_from"] :]
    counts = np.bincount(counted[(counted >= 0) & (counted < vocab)], minlength=vocab)
    added = -np.where(counts, own["presence"] + own["frequency"] * counts, 0).astype(np.float32)
    entries = own["entries"][0 if len(tokens) < own["banned_until"] else own["bans"] : own["count"]]
    np.add.at(added, entries["token"], entries["bias"])
    return added


def _draw(values: HostArray, settings: Any, length: int) -> tuple[int, float]:
    """Filters by top-k, top-p and min-p in that order, keeping ties, and draws from the rest.

    Returns the token, and the logarithm of the chance that it had.
    """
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
    token = int(np.argmax(log_weights - np.log(-np.log1p(-uniform))))
    return token, log_weights[token] - np.log(np.exp(log_weights).sum())


class Sample(Op):
    """Greedy without `settings`. The draw depends on the seed and the length, and nothing else.

    `settings`, `allowed`, `offsets`, `page_table` and `last_tokens` are indexed by `state_rows`.
    `log_probs` are the model's own, and `sampled_log_probs` those after every penalty, mask and
    filter. NaN counts as the lowest logit, and a row with no higher one has a NaN in `log_probs`.
    """

    kind: Literal["sample"] = "sample"
    logits: Input
    logit_rows: OptionalInput = None
    state_rows: OptionalInput = None
    lengths: OptionalInput = None
    settings: OptionalInput = None
    allowed: OptionalInput = None
    seen: OptionalInput = None
    offsets: OptionalInput = None
    slot_tokens: OptionalInput = None
    page_table: OptionalInput = None
    # By the parity of the length, so that a step keeps the token it was fed and can be run again.
    last_tokens: OptionalState = None
    out: Result
    log_probs: OptionalResult = None
    sampled_log_probs: OptionalResult = None
    # Above zero when any sequence needs that stage. Unneeded stages are disabled.
    any_random: Int = 0
    any_top_k: Int = 0
    any_top_p: Int = 0
    skipped: Int = 0  # 1 leaves the results to a later launch. No stage may be needed then

    def shapes(self, t: Operands) -> Shapes:
        self.expect(t, "logits", "float32", (None, None))
        rows, words = (t.logit_rows or t.logits).rows, bitmap_words(t.logits.width)
        for field in ("logit_rows", "state_rows", "lengths"):
            self.expect(t, field, "int32", (rows,))
        self.expect(t, "settings", "uint32", (None, SETTINGS_WORDS))
        self.expect(t, "allowed", "uint32", (None, words))
        self.expect(t, "seen", "uint32", (rows, words))
        self.expect(t, "last_tokens", "int32", (None, 2))
        self.expect(t, "offsets", "uint32", (None, OFFSETS_WORDS))
        self.expect(t, "slot_tokens", "int32", (None, None))
        self.expect(t, "page_table", "int32", (None, None))
        if t.offsets and not (t.settings and t.slot_tokens and t.page_table):
            self.refuse("offsets need settings, slot_tokens and page_table")
        if t.last_tokens and not t.lengths:
            self.refuse("last_tokens needs lengths")
        if t.settings and not (t.lengths and t.allowed and t.seen):
            self.refuse("settings need lengths, allowed and seen")
        return {
            "out": ((rows,), "int32"),
            "log_probs": ((rows,), "float32"),
            "sampled_log_probs": ((rows,), "float32"),
        }

    def run(self, a: Operands) -> None:
        for s in range(0 if a.skipped else len(a.out)):
            row = s if a.state_rows is None else a.state_rows[s]
            settings = _GREEDY if a.settings is None else a.settings[row].view(SETTINGS)[0]
            values = raw = tame(a.logits[s if a.logit_rows is None else a.logit_rows[s]])
            if (penalty := settings["penalty"]) != 1:
                penalized = tame(np.where(raw > 0, raw / penalty, raw * penalty))
                values = np.where(_bits(a.seen[s], len(raw)), penalized, raw)
            if a.offsets is not None and settings["flags"] & OFFSET:
                held = held_tokens(a.slot_tokens, a.page_table[row], a.lengths[s])
                values = tame(values + _offsets(a.offsets[row].view(OFFSETS)[0], held, len(raw)))
            if settings["flags"] & MASKED:
                values = np.where(_bits(a.allowed[row], len(raw)), values, -np.inf)
            if settings["temperature"] > 0:
                token, log_chance = _draw(values, settings, a.lengths[s])
            else:
                token, log_chance = int(np.argmax(values)), 0.0
            a.out[s] = token
            if a.log_probs is not None:
                a.log_probs[s] = log_softmax(raw)[token]
            if a.sampled_log_probs is not None:
                a.sampled_log_probs[s] = log_chance
            if a.last_tokens is not None:
                a.last_tokens[row, a.lengths[s] % 2] = token


def argmax(logits: Tensor) -> Tensor:
    """The int32 index of the largest of float32 `logits[rows, vocab]`. The lowest wins a tie."""
    return apply(Sample, logits=logits)[0]
