"""The kinds of state that sequences hold on the device, and how each forks, rewinds and is cached.

A sequence is known here by its row.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mir_graph.backends.base import Backend, Buffer
from mir_graph.nn.limits import PAGE_SLOTS, pages_for
from mir_graph.ops.recurrent import REWIND_TOKENS
from mir_graph.runtime.pool import Pool
from mir_graph.runtime.prefix_cache import Prefix
from mir_graph.runtime.track import Feed, Track

_GIVEN_UP = -1  # in place of a page that no query can see


class StateKind(ABC):
    @abstractmethod
    def fork(self, track: Track, twin: Track) -> None: ...

    @abstractmethod
    def reaches(self, track: Track, length: int) -> bool:
        """Whether `rewind` can go back to `length`. It can always go to 0, which is a reset."""

    @abstractmethod
    def rewind(self, track: Track, length: int) -> None:
        """Called before `track.computed` falls to `length`."""

    @abstractmethod
    def resumable(self, path: Sequence[Prefix]) -> Iterable[bool]:
        """For each of a run of cached prefixes, whether a sequence could go on from it."""

    @abstractmethod
    def adopt(self, track: Track, path: Sequence[Prefix]) -> None:
        """Gives a sequence that has no state that of the last of `path`."""


class Pages(StateKind):
    """The paged tensors that one page table serves. Forks share pages until one of them writes."""

    def __init__(self, backend: Backend, table: Buffer, tensors: Sequence[Buffer]) -> None:
        self._backend, self._table = backend, table
        self.pool = Pool(tensors[0].shape[0])
        self.ids: dict[int, list[int]] = defaultdict(list)
        self._copy_page, self._copy_table_row = map(backend.row_copier, (tensors, [table]))

    def mend(self, tracks: Iterable[Track]) -> None:
        """Counts the users of pages afresh, after a change that was cut short."""
        kept = {track.row: self.ids[track.row][: pages_for(track.computed)] for track in tracks}
        self.ids = defaultdict(list, kept)
        self.pool.recount(page for ids in kept.values() for page in ids if page != _GIVEN_UP)

    def needed(self, feeds: Sequence[Feed]) -> int:
        count, users = 0, self.pool.users
        writers: dict[int, int] = {}  # of each last page
        for track, past, tokens in feeds:
            ids = self.ids[track.row]
            count += max(0, pages_for(past + len(tokens)) - len(ids))
            if past % PAGE_SLOTS:
                tail = ids[past // PAGE_SLOTS]
                writers[tail] = writers.get(tail, 0) + 1
                count += writers[tail] < users[tail]  # if all its users append, the last keeps it
        return count

    def reserve(self, feeds: Sequence[Feed], needed: int) -> None:
        """Gives each sequence pages of its own for its tokens."""
        pool, spare = self.pool, self.pool.available - needed
        for track, past, tokens in feeds:
            ids, index = self.ids[track.row], past // PAGE_SLOTS
            if past % PAGE_SLOTS:
                tail = ids[index]
                if pool.users[tail] > 1:
                    self._copy(ids, index)
                elif tail in pool.keepers and spare:
                    spare -= 1
                    self._copy(ids, index)
                elif tail in pool.keepers:
                    pool.forget(tail)
            ids.extend(pool.take() for _ in range(pages_for(past + len(tokens)) - len(ids)))

    def _copy(self, ids: list[int], index: int) -> None:
        shared, own = ids[index], self.pool.take()
        self._copy_page(shared, own)
        ids[index] = own
        self.pool.release(shared)

    def table_entries(self, feeds: Sequence[Feed]) -> list[int]:
        """(Flat index, page) for each page that the feeds write, as `BeginStep` takes them."""
        words: list[int] = []
        for track, past, tokens in feeds:
            ids, base = self.ids[track.row], track.row * self._table.shape[1]
            for index in range(past // PAGE_SLOTS, pages_for(past + len(tokens))):
                words += base + index, ids[index]
        return words

    def offer(self, track: Track, index: int, prefix: Prefix) -> None:
        """Lets the cache keep a full page."""
        if (page := self.ids[track.row][index]) != _GIVEN_UP:
            prefix.keep(self.pool, page)

    def fork(self, track: Track, twin: Track) -> None:
        self._share(twin, self.ids[track.row][: pages_for(track.computed)])
        self._copy_table_row(track.row, twin.row)

    def reaches(self, track: Track, length: int) -> bool:
        return True

    def rewind(self, track: Track, length: int) -> None:
        ids, kept = self.ids[track.row], pages_for(length)
        for page in reversed(ids[kept:]):  # so that the cache loses the end of a prefix first
            if page != _GIVEN_UP:
                self.pool.release(page)

    def shorten(self, track: Track) -> None:
        """Ends a rewind, once `track.computed` has fallen."""
        del self.ids[track.row][pages_for(track.computed) :]

    def resumable(self, path: Sequence[Prefix]) -> Iterable[bool]:
        return [True] * len(path)

    def adopt(self, track: Track, path: Sequence[Prefix]) -> None:
        first = self._first_seen(PAGE_SLOTS * len(path))
        ids = [_GIVEN_UP] * first + [prefix.pieces[self.pool] for prefix in path[first:]]
        self._share(track, ids)
        entries = self._table.rows(track.row, track.row + 1).view(0, (len(ids),), "int32")
        self._backend.write(entries, np.array(ids, np.int32))

    def _share(self, track: Track, ids: list[int]) -> None:
        self.ids[track.row] = ids
        for page in ids:
            if page != _GIVEN_UP:
                self.pool.share(page)

    def _first_seen(self, position: int) -> int:
        """The index of the first page that a query at `position` reads."""
        return 0


class WindowPages(Pages):
    """Those of windowed layers. A sequence holds its window, and enough before it to rewind."""

    def __init__(
        self, backend: Backend, table: Buffer, tensors: Sequence[Buffer], window: int
    ) -> None:
        super().__init__(backend, table, tensors)
        self._window = window

    def _first_seen(self, position: int) -> int:
        return max(0, position - self._window + 1) // PAGE_SLOTS

    def slide(self, track: Track) -> None:
        ids, first = self.ids[track.row], self._first_seen(track.computed - REWIND_TOKENS)
        start = first
        while start and ids[start - 1] != _GIVEN_UP:
            start -= 1
        for index in range(start, first):
            page, ids[index] = ids[index], _GIVEN_UP
            self.pool.release(page)

    def table_entries(self, feeds: Sequence[Feed]) -> list[int]:
        words = super().table_entries(feeds)
        words[::2] = [~index for index in words[::2]]
        return words

    def reaches(self, track: Track, length: int) -> bool:
        return _GIVEN_UP not in self.ids[track.row][self._first_seen(length) : pages_for(length)]

    def resumable(self, path: Sequence[Prefix]) -> Iterator[bool]:
        first_held = 0
        for count, prefix in enumerate(path, 1):
            if self.pool not in prefix.pieces:
                first_held = count
            yield first_held <= self._first_seen(PAGE_SLOTS * count)


class Recurrences(StateKind):
    """The tensors with a row for each sequence.

    Their kernels start from zeros at position 0, and can start up to REWIND_TOKENS before the
    greatest length that a row has reached. So a row that the cache keeps, a snapshot, serves the
    start of the page that it ended in.
    """

    def __init__(self, backend: Backend, rows: Pool, tensors: Sequence[Buffer]) -> None:
        self._rows, self._copy_row = rows, backend.row_copier(tensors)
        self._peaks = [0] * rows.count  # the greatest length of each row, as of its last rewind

    def _peak(self, track: Track) -> int:
        return max(self._peaks[track.row], track.computed)

    def may_reach(self, track: Track, length: int) -> None:
        self._peaks[track.row] = max(self._peaks[track.row], length)

    def snapshot(self, track: Track, closing: bool) -> None:
        """Lets the cache keep a copy of the row, or the row itself if its sequence is closing."""
        prefix, rows = track.prefix, self._rows
        if not prefix or rows in prefix.pieces:
            return
        if not self.reaches(track, PAGE_SLOTS * track.cached_pages):
            return
        if closing:
            self._peaks[track.row] = self._peak(track)
            prefix.keep(rows, track.row)
        elif rows.available:
            row = rows.take()
            self._copy_row(track.row, row)
            self._peaks[row] = self._peak(track)
            prefix.keep(rows, row)
            rows.release(row)

    def fork(self, track: Track, twin: Track) -> None:
        self._copy_row(track.row, twin.row)
        self._peaks[twin.row] = self._peak(track)

    def reaches(self, track: Track, length: int) -> bool:
        return length >= self._peak(track) - REWIND_TOKENS

    def rewind(self, track: Track, length: int) -> None:
        self._peaks[track.row] = self._peak(track) if length else 0

    def resumable(self, path: Sequence[Prefix]) -> Iterable[bool]:
        return (self._rows in prefix.pieces for prefix in path)

    def adopt(self, track: Track, path: Sequence[Prefix]) -> None:
        row = path[-1].pieces[self._rows]
        self._rows.share(row)  # which makes it the last to be evicted
        self._copy_row(row, track.row)
        self._peaks[track.row] = self._peaks[row]
        self._rows.release(row)
