"""One token stream in a model's KV pool."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, NoReturn, Self

from mir_graph.errors import UsageError
from mir_graph.runtime.engine import Engine
from mir_graph.runtime.handle import EngineHandle
from mir_graph.runtime.sampling import Sampling, check_sampling, checked_bitmask, pack_allowed
from mir_graph.runtime.spans import span_end
from mir_graph.runtime.track import Track


class Sequence:
    """Made by `Model.sequence` or `fork`. Its pages are freed by `close`, or when it is dropped.

    While `generate` continues it, it holds the prompt and all but the last of the tokens that the
    stream has handed out. What the stream has queued beyond those is never seen.
    """

    _closed = True  # until it is whole

    def __init__(self, handle: EngineHandle, track: Track) -> None:
        self._handle, self._track = handle, track
        self._closed = False

    def __len__(self) -> int:
        with self._handle.lock:
            return self._track.shown.length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<Sequence, closed>" if self._closed else f"<Sequence of {len(self)} tokens>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a sequence cannot be copied or pickled: use fork(), or keep its tokens()")

    def _open_track(self) -> Track:
        if self._closed:
            raise UsageError("the sequence is closed")
        return self._track

    @property
    def _has_token(self) -> bool:
        """Whether a step can feed it `None`."""
        return self._track.shown.next_token is not None

    def _own_track(self, engine: Engine) -> Track:
        """The track, taken back from any stream."""
        engine.recall(self._open_track())
        return self._track

    @property
    def sampling(self) -> Sampling:
        """How the next steps pick this sequence's token. It may be set between any two steps."""
        return self._track.choice.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        with self._handle.lock:
            check_sampling(sampling, self._handle.engine().vocab)
            self._open_track().choice.set_sampling(sampling)

    def allow(self, tokens: Any = None, *, bitmask: Any = None, copy: bool = True) -> None:
        """Limits the next steps to these token ids, or to a mask's. `None` allows all.

        A mask is a boolean, or 0 or 1, for each token. A `bitmask` is one packed into int32 words,
        as llguidance and xgrammar write it. Without `copy`, a bitmask is read while the next steps
        run: change it only between them, and then give it again.
        """
        if tokens is not None and bitmask is not None:
            raise UsageError("allow takes tokens or a bitmask, not both")
        with self._handle.lock:
            engine = self._handle.engine()
            if bitmask is None:
                bitmap = None if tokens is None else pack_allowed(tokens, engine.vocab)
                self._open_track().choice.allow(bitmap)
            else:
                words = checked_bitmask(bitmask, engine.vocab)
                masks = engine.sampler.masks
                (masks.allow if copy else masks.lend)(self._open_track(), words)

    def tokens(self) -> list[int]:
        """Its ids. It waits for queued steps if some were fed on the device."""
        with self._handle.turn() as engine:
            track = self._open_track()
            engine.holdings.read_tokens(track, track.shown.length)
            return track.tokens[: track.shown.length]

    def reuse(self, ids: Any) -> int:
        """Makes an empty sequence the longest cached prefix of `ids`, short of the last id.

        Returns its length, so that `ids[length:]` is what is left to feed.
        """
        with self._handle.turn() as engine:
            if length := self._open_track().shown.length:
                raise UsageError(f"reuse needs an empty sequence, and this has {length} tokens")
            tokens, track = engine.checked_ids(ids), self._own_track(engine)
            try:
                track.tokens = tokens[: min(len(tokens), engine.limits.max_context) - 1]
                engine.resume(track, len(track.tokens))
            finally:
                # Cached tokens have seen the rest of their span, so the sequence holds that too.
                del track.tokens[span_end(track.tokens, track.computed) :]
            track.choice.end_prompt(track.computed and len(tokens))
            self._handle.counts["reused_tokens"] += track.computed
            return len(track.tokens)

    def fork(self) -> Sequence:
        """A sequence with the same tokens and settings. Pages are shared until one is written."""
        with self._handle.turn() as engine:
            track = self._own_track(engine)
            twin = Sequence(self._handle, Track(track.choice.forked()))
            engine.open(twin._track, track)
            return twin

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens. Steps that are still queued are not disturbed."""
        with self._handle.turn() as engine:
            held = self._open_track().shown.length
            if not isinstance(length, numbers.Integral) or not 0 <= length <= held:
                raise UsageError(f"a sequence of {held} tokens cannot be cut to {length!r}")
            if length < held:
                track = self._own_track(engine)
                track.choice.truncated(int(length))
                engine.holdings.truncate(track, int(length))

    def close(self) -> None:
        """Frees the sequence's pages. Closing twice is harmless."""
        with self._handle.lock:
            self._abandon()
            self._handle.collect()

    def _abandon(self) -> None:
        if not self._closed:
            self._closed = True
            self._handle.abandoned.append((self._track, None))

    __del__ = _abandon

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tracks_of(handle: EngineHandle, engine: Engine, sequences: Iterable[Any]) -> list[Track]:
    """Those of a step's sequences, each taken back from any stream."""
    tracks = []
    for sequence in sequences:
        if type(sequence) is not Sequence or sequence._handle is not handle or sequence._closed:
            check_usable(sequence, handle, "the step")
        if sequence._track.loan:
            engine.recall(sequence._track)
        tracks.append(sequence._track)
    return tracks


def check_usable(sequence: object, handle: EngineHandle, holder: str) -> Track:
    if not isinstance(sequence, Sequence):
        raise UsageError(f"a step maps sequences to tokens, but has the key {sequence!r:.80}")
    if sequence._handle is not handle:
        raise UsageError(f"{holder} holds a sequence of another model")
    if sequence._closed:
        raise UsageError(f"{holder} holds a closed sequence")
    return sequence._track
