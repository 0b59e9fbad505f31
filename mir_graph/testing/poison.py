"""Fills the memory that a launch must write before it reads, and sees what it wrote besides."""

from collections.abc import Iterable

import numpy as np

from mir_graph.backends.base import Backend, Buffer
from mir_graph.backends.instance import Instance
from mir_graph.graph.tensor import HostArray
from mir_graph.testing.views import POISON, View

_PIECE_BYTES = 16 << 20


def as_bytes(buffer: Buffer) -> Buffer:
    return buffer.view(0, (buffer.nbytes,), "uint8")


class Poisoner:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._piece = backend, backend.allocate((_PIECE_BYTES,), "uint8")
        backend.write(self._piece, np.full(_PIECE_BYTES, POISON, np.uint8))

    def __call__(self, buffers: Iterable[Buffer]) -> None:
        for buffer in map(as_bytes, buffers):
            for start in range(0, buffer.nbytes, _PIECE_BYTES):
                part = buffer.rows(start, min(start + _PIECE_BYTES, buffer.nbytes))
                self._backend.copy(part, self._piece.rows(0, part.nbytes))


def scratch(instance: Instance, regime: int) -> list[Buffer]:
    """The part of the arena that a regime uses, or its buffers where each is allocated apart."""
    placements = instance.plan.regimes[regime].placements
    buffers = [instance.runner.internal[regime][name] for name in placements]
    if instance.backend.separate_buffers or not buffers:
        return buffers
    start = buffers[0].address - next(iter(placements.values())).offset
    size = max(at.offset + at.bytes for at in placements.values())
    return [Buffer(start, (size,), "uint8", buffers[0].owner)]


def stray_write(view: View, nodes: list[int], before: HostArray, after: HostArray) -> int | None:
    """The first byte of the arena that changed, outside what these nodes are given to write."""
    changed, placements = before != after, view.plan.regimes[view.regime].placements
    for argument in (a for node in nodes for a in view.launches[node].buffers()):
        if argument.access != "read" and (at := placements.get(argument.buffer or "")):
            changed[at.offset : at.offset + at.bytes] = False
    return int(changed.argmax()) if changed.any() else None
