"""What a launch reads besides its tokens comes from providers, each of which knows one thing."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mir_graph.backends.base import Backend, Buffer, Event
from mir_graph.backends.instance import Instance
from mir_graph.runtime.track import Feed, Track

_GAP_BYTES = 64 << 10  # sending this much again is quicker than another copy


@dataclass(slots=True)
class Batch:
    """One launch, as the providers hand it on."""

    feeds: list[Feed]
    ids: list[int]  # the tokens of all feeds, as the graph embeds them
    chunks: bool  # it needs the graph for chunks
    may_sample_later: bool = False  # it leaves one row of logits for each feed, of known length
    samples_later: bool = False  # so its own sampler is skipped
    switches: tuple[str, ...] = ()  # the step variables that are 1 for it


class Provider:
    switches: tuple[str, ...] = ()  # all that it may turn on
    instances: Mapping[str, Instance] = {}  # its own graphs, by name

    def prepare(self, batch: Batch) -> None:
        """Puts on the device what the launch needs."""
        raise NotImplementedError

    def check(self, given: Any, ids: list[int]) -> list[int]:
        """The caller's checked ids, with whatever else its tokens carried."""
        return ids

    def identify(self, tokens: list[Any]) -> list[Hashable]:
        """Tokens as the prefix cache must compare them."""
        return tokens

    def restart(self, track: Track) -> None:
        """The track got state for tokens that were not launched in its row."""

    def forget(self) -> None:
        """Drops what it has computed with the weights."""


class RowTable:
    """A table on the device with a row for each sequence, whose changes are sent together."""

    def __init__(self, backend: Backend, buffer: Buffer) -> None:
        self._backend, self._buffer = backend, buffer
        self._rows: list[bytes | memoryview]
        self._rows = [bytes(buffer.nbytes // buffer.shape[0])] * buffer.shape[0]
        self._changed: set[int] = set()

    def update(self, row: int, data: bytes | memoryview) -> None:
        """A view may have been written since it was sent, and so always counts as a change."""
        held = self._rows[row]
        if type(data) is not bytes or type(held) is not bytes or data != held:
            assert len(data) == len(held)
            self._changed.add(row)
            self._rows[row] = data

    def send(self, after: Event | None = None) -> None:
        """`after` is as for `Backend.write_rows`."""
        if not self._changed:
            return
        rows, size = sorted(self._changed), len(self._rows[0])
        gaps = [(a, b) for a, b in pairwise(rows) if (b - a - 1) * size > _GAP_BYTES]
        firsts, lasts = [rows[0], *(b for _, b in gaps)], [*(a for a, _ in gaps), rows[-1]]
        for first, last in zip(firsts, lasts, strict=True):
            self._write(first, last + 1, after)
        self._changed.clear()

    def _write(self, start: int, stop: int, after: Event | None) -> None:
        rows = list(map(bytes, self._rows[start:stop]))
        self._backend.write_rows(self._buffer.rows(start, stop), rows, after)
