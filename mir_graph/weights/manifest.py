"""The weights that a model declares, and where its checkpoint has each of them."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from mir_graph.errors import CheckpointError, UsageError
from mir_graph.graph.graph import Graph, Tensor
from mir_graph.graph.tensor import DType, HostArray, widen
from mir_graph.ops.packed import Encoded, Format, Matrix, Reordered
from mir_graph.weights.finding import Lookup, Names
from mir_graph.weights.formats.weight_format import Shape, flat_bytes, type_name
from mir_graph.weights.places import Piece, Place, names_in, pieces_of
from mir_graph.weights.quantization import Purpose, Quantization
from mir_graph.weights.tensors import Tensors

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Declaration:
    """One matrix, bias or vector."""

    name: str
    shape: Shape
    place: Place
    lookup: Lookup
    center: float  # of its random values
    spread: float
    dtype: DType = "bf16"
    convert: Callable[[HostArray], HostArray] | None = None
    pieces: Sequence[Piece] = ()
    resident: Format = Format()  # noqa: RUF009

    def tensor(self, part: str) -> str:
        """The graph's name for a part of the resident layout."""
        return f"{self.name}.{part}" if self.lookup.what == "matrix" else self.name

    @cached_property
    def is_banded(self) -> bool:
        is_one = self.resident.packed and len(self.shape) == 2 and len(self.pieces) == 1
        return is_one and self.pieces[0].is_banded()

    def can_take(self, piece: Piece) -> bool:
        """Whether new weights are packed as these are."""
        is_alike = shared_layout([piece, self.pieces[0]]) is not None
        return is_alike and (piece.is_banded() or not self.is_banded)

    @property
    def parts(self) -> dict[str, tuple[Shape, DType]]:
        if self.resident.packed:
            return self.resident.parts(self.shape)
        return {"weight": (self.shape, self.dtype)}


class Manifest:
    """Declares weights in any number of graphs. With `tensors`, each is checked at once.

    A `name` is the graph's, and a `place` is the checkpoint's, which by default is the same.
    """

    def __init__(self, quantization: Quantization | None = None, tensors: Tensors | None = None):
        self.quantization, self.tensors = quantization or Quantization(), tensors
        self.declarations: dict[str, Declaration] = {}
        self.constants: dict[str, HostArray] = {}
        self.ignored: list[str] = []
        self.names = Names()
        self.rounds_inputs = True  # to FP8, in large steps, where the checkpoint says so
        self._joins: dict[tuple[object, ...], bool] = {}

    def alias(self, old: str, new: str) -> None:
        """Also looks for each name with `old` replaced by `new`."""
        if (old, new) not in self.names.aliases:
            self.names.aliases.append((old, new))

    def ignore(self, *patterns: str) -> None:
        """Shell patterns of stored tensors that the model does as well without."""
        self.ignored += [pattern for pattern in patterns if pattern not in self.ignored]

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """For products whose rows are not a step's tokens, by which rounding is decided."""
        before, self.rounds_inputs = self.rounds_inputs, False
        try:
            yield
        finally:
            self.rounds_inputs = before

    def matrix(
        self,
        graph: Graph,
        name: str,
        shape: Sequence[int],
        place: Place | None = None,
        role: Purpose = "linear",
        reach: float | None = None,
    ) -> Matrix:
        """A module's matrix or stack of experts. Random values keep the size of the input."""
        spread = reach or math.sqrt(3 / shape[-1])
        lookup = self._lookup("matrix", -2, role)
        declared = self._declare(Declaration(name, tuple(shape), place or name, lookup, 0, spread))
        parts = declared.parts.items()
        tensors = {part: graph.weight(declared.tensor(part), *spec) for part, spec in parts}
        resident = declared.resident
        if resident.encoding == "w8a8" and not (self.rounds_inputs and role == "linear"):
            resident = resident._replace(encoding="fp8")
        matrix = resident.matrix(tensors)
        if isinstance(matrix, Encoded):
            matrix = replace(matrix, banded=declared.is_banded)
        order = declared.pieces[0].format.column_order()
        if order is None or not declared.resident.packed:
            return matrix
        # Projections of one input have one order, and so share a name and the sorted input.
        shared = f"column_order.{hashlib.sha256(order.tobytes()).hexdigest()[:16]}"
        if shared not in graph._tensors:
            self.constant(graph, shared, order)
        return Reordered(matrix, Tensor(shared, order.shape, "int32", graph))

    def unpacked(self, graph: Graph, name: str, shape: Sequence[int], place: Place) -> Tensor:
        """A matrix that is held in bf16, however it is stored."""
        lookup, spread = self._lookup("matrix"), math.sqrt(3 / shape[-1])
        declared = Declaration(name, tuple(shape), place, lookup, 0, spread)
        if name not in self.declarations:
            pieces = pieces_of(place, lookup, declared.shape)
            self.declarations[name] = replace(declared, pieces=pieces)
        return graph.weight(declared.tensor("weight"), shape)

    def bias(
        self, graph: Graph, name: str, shape: Sequence[int], place: Place | None = None
    ) -> Tensor:
        """The bias of the matrix that has this `name` and `place`."""
        lookup = self._lookup("bias", -1)
        self._declare(Declaration(f"{name}.bias", tuple(shape), place or name, lookup, 0, 0.25))
        return graph.weight(f"{name}.bias", shape)

    def vector(
        self,
        graph: Graph,
        name: str,
        shape: Sequence[int],
        place: Place | None = None,
        dtype: DType = "bf16",
        center: float = 0.0,
        spread: float = 0.25,
        convert: Callable[[HostArray], HostArray] | None = None,
    ) -> Tensor:
        """A tensor that is never packed. `convert` maps its stored values, one by one."""
        lookup = self._lookup("vector", -len(shape))
        self._declare(
            Declaration(name, tuple(shape), place or name, lookup, center, spread, dtype, convert)
        )
        return graph.weight(name, shape, dtype)

    def constant(self, graph: Graph, name: str, array: HostArray) -> Tensor:
        """A weight that no checkpoint holds."""
        self.constants[name] = array
        return graph.weight(name, array.shape, type_name(array))

    def holds(self, place: Place) -> bool:
        return self.tensors is not None and any(map(self._lookup("matrix").has, names_in(place)))

    def stored_shape(self, name: str) -> Shape | None:
        if self.tensors is None:
            return None
        stored = self.names.stored(self.tensors, name, ("",))
        return None if stored is None else self.tensors[stored].shape

    def differ(self, one: str, other: str) -> bool:
        """Whether both modules are stored, with unequal weights."""
        if self.tensors is None:
            return False
        modules = [self.names.stored(self.tensors, name, (".weight",)) for name in (one, other)]
        if None in modules:
            return False
        a, b = (np.atleast_1d(self.tensors[f"{module}.weight"]) for module in modules)
        spans = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(a), _ROWS_AT_ONCE))
        return a.shape != b.shape or any(
            (flat_bytes(a[rows].astype(b.dtype, copy=False)) != flat_bytes(b[rows])).any()
            for rows in spans
        )

    def scale(self, *names: str) -> float | None:
        """The first of these small tensors that is stored. Of one for each head, the largest."""
        if self.tensors is None:
            return None
        stored = (self.names.stored(self.tensors, name, ("",)) for name in names)
        if (name := next(filter(None, stored), None)) is None:
            return None
        largest = float(widen(self.tensors[name]).max(initial=0))
        if not 0 < largest < math.inf:
            raise self.tensors.fault(name, f" is {largest}, and no positive scale")
        return largest

    def peak(self, name: str) -> float:
        """The largest magnitude that is stored for a bias or a vector. Without files, zero."""
        if self.tensors is None or name not in self.declarations:
            return 0.0
        stored = (piece.arrays(self.tensors)["weight"] for piece in self.declarations[name].pieces)
        return max(float(abs(widen(values)).max()) for values in stored)

    def joins(self, shape: Sequence[int], place: Place, role: Purpose = "linear") -> bool:
        """Whether the pieces of `place` make one matrix as they are packed."""
        key = repr(place), role, *shape  # each graph asks again, of perhaps hundreds of experts
        if key not in self._joins:
            pieces = pieces_of(place, self._lookup("matrix", -2, role), tuple(shape))
            self._joins[key] = shared_layout(pieces) is not None
        return self._joins[key]

    def _lookup(
        self, what: Literal["matrix", "bias", "vector"], axis: int = -2, role: Purpose = "linear"
    ) -> Lookup:
        return Lookup(self.names, self.quantization, self.tensors, what, axis, role)

    def _declare(self, new: Declaration) -> Declaration:
        if known := self.declarations.get(new.name):
            if known.shape != new.shape:
                raise UsageError(
                    f"{new.name} is declared as {list(known.shape)} and as {list(new.shape)}"
                )
            return known
        pieces = pieces_of(new.place, new.lookup, new.shape)
        resident = shared_layout(pieces)
        reordered = any(piece.format.order for piece in pieces)
        if reordered and (len(new.shape) > 2 or new.lookup.role == "embedding"):
            warnings.warn(
                "This checkpoint has experts or an embedding in activation order (g_idx), which "
                "are held unpacked, at 16 bits a weight. One without that order stays packed.",
                stacklevel=1,
            )
            resident = Format()
        elif resident is None and len(new.shape) > 2:
            first = pieces[0]
            odd = next((p for p in pieces if shared_layout([first, p]) is None), first)
            raise CheckpointError(
                f"{first.module} and {odd.module} are experts of one layer, but are packed "
                "differently. Use a checkpoint that packs a layer's experts alike."
            )
        self.declarations[new.name] = replace(new, pieces=pieces, resident=resident or Format())
        return self.declarations[new.name]


def shared_layout(pieces: Sequence[Piece]) -> Format | None:
    """The resident layout of all `pieces`, unless they differ or a cut goes through a group."""
    (layout, _), *others = {(p.format.resident(p.shape), p.format.order) for p in pieces}
    cuts_a_group = layout.packed and any((p.columns or 0) % layout.scale_columns for p in pieces)
    return None if others or cuts_a_group else layout
