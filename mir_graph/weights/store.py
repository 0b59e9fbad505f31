"""Puts a graph's weights on a backend: from a checkpoint, or as seeded random numbers."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from mir_graph.backends import dlpack
from mir_graph.backends.base import Backend, Strided, size_of
from mir_graph.errors import UsageError
from mir_graph.weights.formats.unpacked import Unpacked
from mir_graph.weights.formats.weight_format import type_name
from mir_graph.weights.given import NewWeights
from mir_graph.weights.manifest import Declaration, Manifest
from mir_graph.weights.places import Piece, names_in, pieces_of
from mir_graph.weights.random_weights import fill_random
from mir_graph.weights.unused import report_unused, unused_tensors
from mir_graph.weights.uploading import Uploader


@contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = "Loading weights", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)


class WeightStore:
    """Owns the resident weights of all that `manifest` declares. Without files they are random."""

    def __init__(
        self, backend: Backend, manifest: Manifest, seed: int = 0, progress: bool = True
    ) -> None:
        self._backend, self._manifest = backend, manifest
        report_unused(manifest)
        specs = {name: (a.shape, type_name(a)) for name, a in manifest.constants.items()}
        for declared in manifest.declarations.values():
            specs |= {declared.tensor(part): spec for part, spec in declared.parts.items()}
        self.buffers = backend.allocate_together(specs, evictable=True)
        self.fill(seed, progress)

    def fill(self, seed: int = 0, progress: bool = True) -> None:
        """Gives every buffer the values of the checkpoint, or random ones."""
        manifest, tensors = self._manifest, self._manifest.tensors
        for name, array in manifest.constants.items():
            self._backend.write(self.buffers[name], np.ascontiguousarray(array))
        if tensors is None:
            for declared in manifest.declarations.values():
                fill_random(self._backend, declared, self.buffers, seed)
            return
        declarations = manifest.declarations.values()
        total = sum(size_of(*spec) for d in declarations for spec in d.parts.values())
        work = [(declared, piece) for declared in declarations for piece in declared.pieces]
        on_device = self._backend.dlpack_device != dlpack.HOST
        with _progress_bar(total, progress) as advance:
            Uploader(self._backend, self.buffers, on_device).put(work, tensors, advance)

    def update(
        self, arrays: Mapping[str, Any], once_checked: Callable[[], None] = lambda: None
    ) -> None:
        """Replaces weights in place, under any of their spellings, once all have been checked."""
        given = NewWeights(self._backend, arrays)
        work = [
            (declared, piece)
            for declared in self._manifest.declarations.values()
            for piece in pieces_of(
                declared.place,
                replace(declared.lookup, tensors=given, partial=True),
                declared.shape,
            )
        ]
        for declared, piece in work:
            if declared.resident.packed and not declared.can_take(piece):
                raise UsageError(
                    f"{piece.module} is packed in this model, and its new weights are not packed "
                    "alike. Load the model from an unquantized checkpoint to update it."
                )
        if unknown := unused_tensors(self._manifest, given, work):
            raise UsageError(f"The model has no weight named {unknown[0]!r:.200}. Check the name.")
        self._check_ties(given)
        direct, through_host = [], []
        for declared, piece in work:
            if source := _on_device(declared, piece, given):
                rows = piece.first, piece.first + source.buffer.shape[0]
                direct.append((self.buffers[declared.tensor("weight")].rows(*rows), source))
            else:
                through_host.append((declared, piece))
        once_checked()
        try:
            for target, source in direct:
                self._backend.convert(target, source)
            # On the host, since an allocation that failed now would leave a mix of weights.
            Uploader(self._backend, self.buffers, on_device=False).put(through_host, given)
        finally:
            self._backend.synchronize()  # the caller may change its arrays once we return

    def _check_ties(self, given: NewWeights) -> None:
        """A tied head may come too, as it does in a state dict, but not with other values."""
        manifest = self._manifest
        for declared in manifest.declarations.values():
            modules = names_in(declared.place) if declared.lookup.role == "embedding" else ()
            stored = (manifest.names.stored(given, f"{name}.weight", ("",)) for name in modules)
            for one, other in pairwise(dict.fromkeys(filter(None, stored))):
                if not given.are_equal(one, other):
                    raise UsageError(
                        f"{one} and {other} differ, but are one weight in this model. Load it "
                        "with tie_word_embeddings false to hold both."
                    )


def _on_device(declared: Declaration, piece: Piece, given: NewWeights) -> Strided | None:
    """What the device can copy of a piece as it is. Otherwise its array is brought to the host."""
    if not isinstance(piece.format, Unpacked):
        return None
    name = piece.module + piece.format.suffix
    is_direct = name in given.on_device and not declared.convert
    source = given.located(name, piece.arrays(given)["weight"]) if is_direct else None
    if source is None:
        given.fetch(name)
    return source
