"""How a sequence picks its next token."""

from __future__ import annotations

import copy
import math
import numbers
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mir_graph.backends import dlpack
from mir_graph.errors import BindingError, UsageError
from mir_graph.graph.tensor import HostArray
from mir_graph.ops.sample import MASKED, MOST_OFFSETS, OFFSET, OFFSETS, SETTINGS, bitmap_words

MOST_BANS = 64
MOST_BIASES = MOST_OFFSETS - MOST_BANS
_WORDS = np.dtype(np.int32), np.dtype(np.uint32)
_LIKE_A_MASK = 32  # more zeros and ones than this are not meant as ids
_NONE_ALLOWED = "no token is allowed; pass None to allow all"


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in this order: penalties, bias, mask, temperature, top-k, top-p, min-p.

    A temperature of 0 is greedy, and a `top_k` of 0 keeps all tokens. The repetition penalty
    divides the positive logits, and multiplies the negative ones, of every token in the sequence.
    A token that came after the prompt loses `presence_penalty`, and `frequency_penalty` for each
    time that it came. `logit_bias` maps ids to what is added to their logits. With a `seed`, the
    draw at each position is fixed by the seed and the position alone.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "temperature": (numbers.Real, 0, 1e30, "zero or more"),
            "top_k": (numbers.Integral, 0, math.inf, "an integer, zero or more"),
            "top_p": (numbers.Real, 0, 1, "from 0 to 1"),
            "min_p": (numbers.Real, 0, 1, "from 0 to 1"),
            "repetition_penalty": (numbers.Real, 1e-30, 1e30, "above zero"),
            "presence_penalty": (numbers.Real, -1e20, 1e20, "a finite number"),
            "frequency_penalty": (numbers.Real, -1e20, 1e20, "a finite number"),
            "seed": (numbers.Integral, 0, 2**64 - 1, "None or an integer from 0 to 2**64 - 1"),
        }
        for name, (kind, low, high, wanted) in rules.items():
            value: Any = getattr(self, name)
            if not (name == "seed" and value is None) and not (
                isinstance(value, kind) and low <= getattr(self, name) <= high
            ):
                raise UsageError(f"{name} must be {wanted}, not {value!r}")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_biases(self.logit_bias))


def _checked_biases(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping) or len(biases) > MOST_BIASES:
        raise UsageError(
            f"logit_bias must be a dict of up to {MOST_BIASES} ids, not {biases!r:.80}"
        )
    for token, bias in biases.items():
        is_id = isinstance(token, numbers.Integral) and int(token) >= 0
        if not (is_id and isinstance(bias, numbers.Real) and float(bias) <= 1e30):
            raise UsageError(
                "logit_bias must be a dict from token ids to finite numbers or -inf, "
                f"but has {token!r:.40}: {bias!r:.40}"
            )
    return {int(token): float(bias) for token, bias in biases.items()}


def check_sampling(sampling: object, vocab: int) -> None:
    if not isinstance(sampling, Sampling):
        raise UsageError(f"sampling must be an mg.Sampling, not {sampling!r:.80}")
    if (highest := max(sampling.logit_bias or [0])) >= vocab:
        raise UsageError(f"logit_bias has the id {highest}, outside the vocabulary of {vocab}")


GREEDY = Sampling()
Bitmap = bytes | memoryview  # a bit for each token. A view is of a row that its sequence rewrites


class Choice:
    """All that decides one sequence's draws. A change that the device must see is a `version`."""

    def __init__(self, sampling: Sampling = GREEDY) -> None:
        self.sampling = sampling
        self.mask: Bitmap | None = None
        self.version, self.sent = 0, -1
        self.settings_sent = False  # so that a new mask costs no more than its bytes
        self.stages = 0  # a bit for each of SAMPLER_STAGES that it needs, once it is sent
        self._own_seed = secrets.randbits(64)  # used while the settings give none
        self._allowed: Bitmap | None = None  # the owner's mask, which a stream may narrow
        self._prompt_length = 0
        # A stream's own limits, which go when it lets go of the sequence.
        self._guided: bytes | None = None
        self._banned: Collection[int] = ()
        self._banned_until = 0

    def forked(self) -> Choice:
        twin = Choice(self.sampling)
        twin.allow(None if self._allowed is None else bytes(self._allowed))
        twin.end_prompt(self._prompt_length)
        return twin

    def mirrored(self) -> Choice:
        """For a draft model, which guesses best if it draws with the same random numbers."""
        twin = copy.copy(self)
        twin.sent, twin.settings_sent = -1, False
        twin.mask = self.mask and bytes(self.mask)
        return twin

    def _settings_changed(self) -> None:
        self.settings_sent = False
        self.version += 1

    def set_sampling(self, sampling: Sampling) -> None:
        if sampling != self.sampling:
            self._settings_changed()
        self.sampling = sampling

    def allow(self, bitmap: bytes | None) -> None:
        self._set_masks(bitmap, self._guided)

    def allow_in_place(self, bitmap: memoryview) -> None:
        """As `allow` while no stream guides it, for a row that was just written."""
        if self.mask is None:
            self.settings_sent = False
        self.version += 1
        self.mask = self._allowed = bitmap

    def guide(self, bitmap: bytes | None) -> None:
        self._set_masks(self._allowed, bitmap)

    def _set_masks(self, allowed: Bitmap | None, guided: bytes | None) -> None:
        mask = allowed or guided
        if allowed and guided:
            both = np.frombuffer(allowed, np.uint32) & np.frombuffer(guided, np.uint32)
            if not both.any():
                raise UsageError(
                    "the sequence's mask allows none of the tokens that its grammar does"
                )
            mask = both.tobytes()
        if (mask is None) != (self.mask is None):
            self._settings_changed()
        if mask is not self.mask:  # a row in place may no longer hold what the device was sent
            self.version += isinstance(self.mask, memoryview) or mask != self.mask
        self.mask, self._allowed, self._guided = mask, allowed, guided

    def ban(self, tokens: Collection[int], until: int) -> None:
        """Rules `tokens` out while the sequence is shorter than `until`."""
        if tokens or self._banned:
            self._settings_changed()
        self._banned, self._banned_until = tokens, until

    def lift_limits(self, length: int) -> None:
        """A stream lets go of the sequence, at this length."""
        self.end_prompt(min(length, self._prompt_length))
        self.guide(None)
        self.ban((), 0)

    def end_prompt(self, length: int) -> None:
        """The presence and frequency penalties count the tokens from here."""
        is_counted = self.sampling.presence_penalty or self.sampling.frequency_penalty
        if is_counted and length != self._prompt_length:
            self._settings_changed()
        self._prompt_length = length

    def truncated(self, length: int) -> None:
        self.end_prompt(min(length, self._prompt_length))
        if self.sampling.temperature and self.sampling.seed is None:
            self._settings_changed()
        self._own_seed = secrets.randbits(64)  # so that a retry draws afresh

    def rows(self, vocab: int) -> tuple[bytes, bytes | None]:
        """Its rows of the sampler's `settings` and `offsets`. It also sets `stages`."""
        sampling, offsets = self.sampling, self._offsets()
        temperature, top_p, penalty = np.array(
            [sampling.temperature, sampling.top_p, sampling.repetition_penalty], np.float32
        ).tolist()
        random = temperature > 0
        top_k = int(sampling.top_k) if random and sampling.top_k < vocab else 0
        top_p = top_p if random else 1
        seed = self._own_seed if sampling.seed is None else sampling.seed
        flags = MASKED * (self.mask is not None) + OFFSET * (offsets is not None)
        row = temperature, top_k, top_p, sampling.min_p, penalty, flags, seed if random else 0
        self.stages = (penalty != 1) + 2 * random + 4 * (top_k > 0) + 8 * (top_p < 1)
        return np.array(row, SETTINGS).tobytes(), offsets

    def _offsets(self) -> bytes | None:
        sampling = self.sampling
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        if not (any(penalties) or sampling.logit_bias or self._banned):
            return None
        entries = [(token, -math.inf) for token in self._banned]
        entries += (
            (token, max(bias, -3e38)) for token, bias in (sampling.logit_bias or {}).items()
        )
        header = (
            *penalties,
            self._prompt_length,
            len(self._banned),
            self._banned_until,
            len(entries),
        )
        row = np.array([(*header, (0, 0))], OFFSETS)
        row["entries"][0, : len(entries)] = entries
        return row.tobytes()


def _on_host(name: str, given: Any) -> HostArray:
    try:
        return dlpack.on_host(name, given)
    except BindingError as error:
        raise UsageError(str(error)) from None


def pack_allowed(tokens: Any, vocab: int) -> bytes:
    """A bitmap, from token ids or from a mask over the vocabulary."""
    given = _on_host("allow", list(tokens) if isinstance(tokens, set | frozenset) else tokens)
    mask = np.zeros(32 * bitmap_words(vocab), bool)
    is_flat = given.ndim == 1 and (given.dtype.kind in "biu" or not given.size)
    is_binary = is_flat and given.size > 2 and given.min() >= 0 and given.max() <= 1
    if given.shape == (vocab,) and (is_binary or given.dtype == bool):
        mask[:vocab] = given
    elif is_flat and given.dtype != bool and not (is_binary and given.size > _LIKE_A_MASK):
        if (wrong := given[(given < 0) | (given >= vocab)]).size:
            raise UsageError(
                f"the allowed token {wrong[0]} is outside the vocabulary of {vocab}. If these are "
                "packed bits, pass them as bitmask="
            )
        mask[given.astype(np.int64)] = True
    else:
        raise UsageError(
            f"allowed tokens are a list of ids or a mask of {vocab} booleans, not "
            f"{'a mask of ' if is_binary else ''}{given.dtype}{list(given.shape)}"
        )
    if not mask.any():
        raise UsageError(_NONE_ALLOWED)
    return np.packbits(mask, bitorder="little").tobytes()


def checked_bitmask(bitmask: Any, vocab: int) -> HostArray:
    """A packed row, in which bit `t % 32` of word `t // 32` allows token `t`."""
    given = bitmask if type(bitmask) is np.ndarray else _on_host("bitmask", bitmask)
    whole, rest = divmod(vocab, 32)
    words = whole + (rest > 0)
    if given.dtype not in _WORDS or (given.shape != (words,) and given.shape != (1, words)):
        raise UsageError(
            f"a bitmask for the model's {vocab} tokens is int32[{words}], not "
            f"{given.dtype}{list(given.shape)}: make it with vocab_size={vocab}"
        )
    if not (whole and given.item(0)):
        in_last_word = given.item(-1) % (1 << rest)
        if not (in_last_word or np.count_nonzero(given[..., :whole])):
            raise UsageError(_NONE_ALLOWED)
    return given
