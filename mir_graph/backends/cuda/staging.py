"""A ring of pinned host memory, for data that queued work reads after the call has returned."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.driver import check
from mir_graph.backends.cuda.work_queue import WorkQueue
from mir_graph.graph.expr import round_up

PIECE_BYTES = 256 << 10
_PIECES = 16


class Staging:
    """An event guards each piece, so the host waits only if it gets a whole ring ahead."""

    def __init__(self, queue: WorkQueue) -> None:
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP
        self._base = int(check(cu.cuMemHostAlloc(PIECE_BYTES * _PIECES, flags)))
        queue.release_with(self, cu.cuMemFreeHost, self._base)
        self._left = [queue.event() for _ in range(_PIECES)]
        self._context = queue.context
        self._piece = self._used = 0

    def put(self, source: Any, size: int) -> int:
        """As `take`, for a copy of `source`."""
        address = self.take(size)
        ctypes.memmove(address, source, size)
        return address

    def take(self, size: int) -> int:
        """The address of so many bytes. Queue what reads them before the next call."""
        assert size <= PIECE_BYTES
        if self._used + size > PIECE_BYTES:
            self._left[self._piece].record()
            following = (self._piece + 1) % _PIECES
            with self._context:  # a repeated step has entered only `launching`
                self._left[following].wait()
            self._piece, self._used = following, 0
        address = self._base + self._piece * PIECE_BYTES + self._used
        self._used += round_up(size, 128)
        return address
