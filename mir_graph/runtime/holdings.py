"""What the open sequences hold on the device: every kind of state together, and the cache."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from mir_graph.backends.base import Backend, Buffer
from mir_graph.errors import PoolExhaustedError
from mir_graph.nn.limits import PAGE_SLOTS, pages_for
from mir_graph.nn.state import StateLayout
from mir_graph.ops.recurrent import REWIND_TOKENS
from mir_graph.ops.step import LAST_SAMPLED
from mir_graph.runtime.pool import Pool
from mir_graph.runtime.prefix_cache import Key, Prefix, PrefixCache
from mir_graph.runtime.spans import span_start, whole_until
from mir_graph.runtime.state_kinds import Pages, Recurrences, StateKind, WindowPages
from mir_graph.runtime.track import Feed, Track


def _ids_in(backend: Backend, slot_tokens: Buffer, page: int) -> list[int]:
    ids: list[int] = backend.read(slot_tokens.rows(page, page + 1))[0].tolist()
    return ids


class Holdings:
    """The open tracks are the truth, and the rest is worked out again if a change is cut short.

    `key_of` gives the cache its keys. Without it, nothing is cached.
    """

    def __init__(
        self,
        backend: Backend,
        layout: StateLayout,
        buffers: Mapping[str, Buffer],
        key_of: Callable[[list[int]], Key] | None,
    ) -> None:
        self._backend = backend
        self._slot_tokens, self._last_tokens = buffers["slot_tokens"], buffers["last_tokens"]
        self._copy_last_tokens = backend.row_copier([self._last_tokens])
        self.rows = Pool(layout.limits.state_rows)
        whole, windowed, recurrent = (
            [buffers[state.name] for state in states]
            for states in (layout.whole, layout.windowed, layout.per_sequence)
        )
        self.pages = Pages(backend, buffers["page_table"], [self._slot_tokens, *whole])
        self.windows = None
        if layout.window:
            self.windows = WindowPages(backend, buffers["window_table"], windowed, layout.window)
        self._recurrences = Recurrences(backend, self.rows, recurrent) if recurrent else None
        self._paged = [kind for kind in (self.pages, self.windows) if kind]
        self._kinds: list[StateKind] = [*self._paged, *filter(None, [self._recurrences])]
        self._cache = None
        if key_of:
            read = partial(_ids_in, backend, self._slot_tokens)
            self._cache = PrefixCache(self.pages.pool, key_of, read)
        self._open = OrderedDict[Track, None]()  # by when they last took a page
        self.torn = False

    def mend(self) -> None:
        """Counts everything afresh, and empties the cache."""
        self.torn = True
        for track in self._open:
            track.writable = track.cached_pages = 0
            track.prefix = None
        self.rows.recount(track.row for track in self._open)
        for kind in self._paged:
            kind.mend(self._open)
        if self._cache:
            self._cache.root = Prefix()
        self.torn = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self.torn:
            self.mend()
        self.torn = True
        yield
        self.torn = False

    def open(self, track: Track, parent: Track | None = None) -> None:
        """Gives a new track a row, and the tokens and state of `parent`."""
        if not self.rows.available:
            raise PoolExhaustedError(
                f"all {self.rows.count} sequences are open: close one, or load with a larger "
                "max_sequences",
                needed=1,
                free=0,
                unit="sequences",
            )
        with self._changing():
            track.row = self.rows.take()
            self._open[track] = None
            self._rewind(track, 0)
            if parent is not None:
                parent.writable = 0
                for kind in self._kinds:
                    kind.fork(parent, track)
                self._copy_last_tokens(parent.row, track.row)
                track.tokens, track.next_token = parent.tokens.copy(), parent.next_token
                track.prefix, track.cached_pages = parent.prefix, parent.cached_pages
                track.computed = parent.computed

    def close(self, track: Track) -> None:
        if track not in self._open:
            return
        with self._changing():
            self._offer(track, track.computed, unread=True)
            if self._recurrences:
                self._recurrences.snapshot(track, closing=True)
            del self._open[track]
            track.computed = 0
            for kind in self._paged:
                kind.rewind(track, 0)
                kind.shorten(track)
            self.rows.release(track.row)
            track.tokens, track.prefix, track.loan = [], None, None

    def truncate(self, track: Track, length: int) -> None:
        """Keeps `length` tokens. If some state cannot go back so far, they wait to run again."""
        track.next_token = None
        with self._changing():
            computed = self._reachable(track, min(length, track.computed))
            self._rewind(track, computed, length)

    def withdraw(self, track: Track, past: int, is_torn: bool) -> None:
        """Takes back a launch from `past` on that may not have run, or with `is_torn` only part."""
        with self._changing():
            length = past if track.tokens[past : past + 1] == [LAST_SAMPLED] else None
            self._rewind(track, self._reachable(track, min(past, track.computed)), length)
        if is_torn and self._recurrences:
            self.set_aside(track)

    def set_aside(self, track: Track, length: int = 0) -> None:
        """Gives up the state after `length` tokens, or all of it, and keeps the tokens."""
        self.read_tokens(track)
        track.next_token = self.read_next_token(track)
        with self._changing():
            self._offer(track, track.computed)
            self._rewind(track, self._reachable(track, min(length, track.computed)))

    @property
    def tracks(self) -> list[Track]:
        return list(self._open)

    def _reachable(self, track: Track, length: int) -> int:
        length = span_start(track.tokens, length)
        if all(kind.reaches(track, length) for kind in self._kinds):
            return length
        self.read_tokens(track, length)
        self._offer(track, length)
        return 0

    def _rewind(self, track: Track, computed: int, length: int | None = None) -> None:
        track.writable = 0
        for kind in self._kinds:
            kind.rewind(track, computed)
        track.computed = computed
        if length is not None:
            del track.tokens[length:]
        for kind in self._paged:
            kind.shorten(track)
        while track.prefix and track.cached_pages > computed // PAGE_SLOTS:
            track.cached_pages -= 1
            track.prefix = track.prefix.parent if track.cached_pages else None

    def resume(self, track: Track, most: int) -> int:
        """Gives a track with no state the longest cached prefix of its first `most` tokens.

        Returns how many of them have cached pages, which other kinds of state may not reach.
        """
        if self._cache is None or most < PAGE_SLOTS:
            return 0
        with self._changing():
            most = min(most, whole_until(track.tokens, 0, len(track.tokens)))
            path = self._cache.match(track.tokens, most // PAGE_SLOTS)
            votes = zip(*(kind.resumable(path) for kind in self._kinds), strict=True)
            count = max((count for count, vote in enumerate(votes, 1) if all(vote)), default=0)
            if count:
                self._rewind(track, 0)
                for kind in self._kinds:
                    kind.adopt(track, path[:count])
                track.prefix, track.cached_pages = path[count - 1], count
                track.computed = PAGE_SLOTS * count
        return PAGE_SLOTS * len(path)

    def next_prefix(self, track: Track) -> tuple[Prefix | None, Key] | None:
        """Names the next page that a track will cache, if a later one could have taken it over."""
        if self._cache is None or PAGE_SLOTS * (track.cached_pages + 1) >= len(track.tokens):
            return None
        return track.prefix, self._cache.key_at(track.tokens, track.cached_pages)

    def reserve(self, feeds: Sequence[Feed], kind: Pages) -> None:
        """Takes the pages of one kind that the feeds will write: all of them, or none."""
        needed, free = kind.needed(feeds), kind.pool.available
        if needed > free:
            raise PoolExhaustedError(
                f"the step needs {needed} more KV page(s) of {PAGE_SLOTS} tokens, and {free} of "
                f"{kind.pool.count} are free: close or truncate a sequence, or load with a larger "
                "kv_tokens",
                needed=PAGE_SLOTS * needed,
                free=PAGE_SLOTS * free,
                unit="tokens",
            )
        with self._changing():
            kind.reserve(feeds, needed)

    def grow(self, feeds: Sequence[Feed], busy: Collection[Feed]) -> list[int]:
        """Readies the feeds of one launch of the step `busy`, and returns its table entries."""
        self.reserve(feeds, self.pages)
        entries = self.pages.table_entries(feeds)
        if self.windows:
            self._free_windows(self.windows, feeds, busy)
            self.reserve(feeds, self.windows)
            entries += self.windows.table_entries(feeds)
            for track, _, _ in feeds:
                self._open.move_to_end(track)
        for track, past, tokens in feeds:
            track.writable = PAGE_SLOTS * pages_for(past + len(tokens))
        return entries

    def _free_windows(self, windows: Pages, feeds: Sequence[Feed], busy: Collection[Feed]) -> None:
        if windows.needed(feeds) <= windows.pool.available:
            return
        warnings.warn(
            "more sequences are open than the windowed layers have pages for, so idle ones will "
            "run their tokens again: pass max_sequences to make room for that many",
            stacklevel=2,
        )
        stepping = {track for track, _, _ in busy}
        for track in [track for track in self._open if track.computed and track not in stepping]:
            self.set_aside(track)
            if windows.needed(feeds) <= windows.pool.available:
                break

    def filled(self, feeds: Sequence[Feed]) -> None:
        """Called once these feeds, which each completed a page, are launched."""
        if not (self._cache or self.windows):
            return
        with self._changing():
            for track, _, tokens in feeds:
                self._offer(track, track.computed)
                if self._recurrences and len(tokens) >= REWIND_TOKENS:
                    self._recurrences.snapshot(track, closing=False)
                if self.windows:
                    self.windows.slide(track)

    def may_reach(self, ends: Mapping[Track, int]) -> None:
        """A launch may take these tracks to these lengths, past what the host knows."""
        if self._recurrences:
            for track, end in ends.items():
                self._recurrences.may_reach(track, end)

    def confirm(self, track: Track, length: int) -> None:
        """Such a launch did compute the track's tokens up to here."""
        past, track.computed = track.computed, length
        if length // PAGE_SLOTS > past // PAGE_SLOTS:
            self.filled([(track, past, track.tokens[past:length])])

    def _offer(self, track: Track, length: int, unread: bool = False) -> None:
        """Caches the full pages of `length` tokens: up to one with an unread token, or all."""
        if self._cache is None:
            return
        prefix, whole = track.prefix or self._cache.root, 0
        ids, keepers = self.pages.ids[track.row], self.pages.pool.keepers
        for index in range(track.cached_pages, length // PAGE_SLOTS):
            known = keepers.get(ids[index])  # by a fork
            key = () if isinstance(known, Prefix) else self._cache.key_at(track.tokens, index)
            if not unread and LAST_SAMPLED in key:
                break
            # Only now, or a loop that never reads its tokens would scan them all at every page.
            whole = whole or whole_until(track.tokens, PAGE_SLOTS * index, length)
            if whole < PAGE_SLOTS * (index + 1):
                break
            prefix = known if isinstance(known, Prefix) else prefix.child(key)
            for kind in self._paged:
                kind.offer(track, index, prefix)
            track.prefix, track.cached_pages = prefix, index + 1

    def read_tokens(self, track: Track, length: int | None = None) -> None:
        """Fills in those of the first `length` tokens that only the device knows. It may wait."""
        tokens = track.tokens
        places = [place for place, token in enumerate(tokens[:length]) if token == LAST_SAMPLED]
        if not places:
            return
        ids = self.pages.ids[track.row]
        pages = [ids[place // PAGE_SLOTS] for place in places]
        first = min(pages)
        stored = self._backend.read(self._slot_tokens.rows(first, max(pages) + 1))
        for place, page in zip(places, pages, strict=True):
            tokens[place] = int(stored[page - first, place % PAGE_SLOTS])

    def read_next_token(self, track: Track) -> int | None:
        if track.next_token != LAST_SAMPLED:
            return track.next_token
        held = self._backend.read(self._last_tokens.rows(track.row, track.row + 1))
        return int(held[0, track.computed % 2])
