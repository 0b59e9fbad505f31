"""The sampler's table of masks, which a grammar rewrites for every sequence at every step."""

from contextlib import suppress

from mir_graph.backends.base import Backend, Buffer, Event
from mir_graph.errors import UsageError
from mir_graph.graph.tensor import HostArray
from mir_graph.runtime.sampling import Bitmap
from mir_graph.runtime.step_inputs import RowTable
from mir_graph.runtime.track import Track


class MaskTable(RowTable):
    """Once it is `mirror`ed, a packed mask is copied on the host only once: to its row of pinned
    memory, from which the device takes it. While a send may still read that, masks are bytes."""

    def __init__(self, backend: Backend, buffer: Buffer) -> None:
        super().__init__(backend, buffer)
        self._mirror: HostArray | None = None
        self._places: list[tuple[HostArray, memoryview]] = []  # each row of it, and its bytes
        self._sent = backend.event()
        self._is_free: bool | None = False  # whether rows may be written. None: ask the device

    def mirror(self) -> None:
        if self._mirror is None:
            mirror = self._backend.pinned(self._buffer.shape, "int32")
            self._places = [(row, row.data.cast("B")) for row in mirror]
            self._mirror, self._is_free = mirror, True

    def allow(self, track: Track, words: HostArray) -> None:
        """Gives a track a copy of a checked bitmask."""
        if self._is_free is None:
            self._is_free = False
            with suppress(UsageError), self._backend.active:  # refused during a caller's capture
                self._is_free = self._sent.done()
        if self._is_free and track.loan is None:
            row, bitmap = self._places[track.row]
            row[...] = words
            track.choice.allow_in_place(bitmap)
        else:
            track.choice.allow(words.tobytes())

    def lend(self, track: Track, words: HostArray) -> None:
        """Gives it the caller's own row, which is copied only as it is sent."""
        if words.flags.c_contiguous and track.loan is None:
            track.choice.allow_in_place(words.data.cast("B"))
        else:
            self.allow(track, words)

    def update(self, row: int, data: Bitmap) -> None:
        is_mirrored = self._places and data is self._places[row][1]
        super().update(row, data if is_mirrored else bytes(data))

    def send(self, after: Event | None = None) -> None:
        if self._mirror is None or not self._changed:
            super().send(after)
            return
        self._is_free = None
        try:
            super().send(after)
        finally:
            self._sent.record()

    def _write(self, start: int, stop: int, after: Event | None) -> None:
        if self._mirror is not None and bytes not in map(type, self._rows[start:stop]):
            target = self._buffer.rows(start, stop)
            self._backend.write_pinned(target, self._mirror[start:stop], after)
        else:
            super()._write(start, stop, after)
