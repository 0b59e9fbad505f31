"""Where a checkpoint keeps a weight: under a name, or within, across or among stored tensors.

Every part of a resident matrix keeps the matrix's rows, and its columns in proportion. So one
view serves codes, scales and biases alike, and packed weights are cut and joined exactly.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self, TypeVar

import numpy as np

from mir_graph.errors import MirGraphError, UsageError
from mir_graph.graph.tensor import HostArray
from mir_graph.ops.encodings import BAND_ROWS
from mir_graph.weights.formats.weight_format import Arrays, Gathering, Shape, WeightFormat
from mir_graph.weights.tensors import Tensors, View


@dataclass(frozen=True)
class Piece:
    """A stored module which, seen through `views`, fills a weight from index `first` on."""

    module: str
    shape: Shape
    format: WeightFormat
    views: tuple[View, ...] = ()
    first: int = 0
    columns: int | None = None  # after the views, if they cut rows short

    def arrays(self, tensors: Tensors, packed: bool = True) -> Arrays:
        """What it adds to each part of a weight: in its own resident layout, or as floats."""
        stored = self.format.read(tensors, self.module, self.shape)
        self._check(tensors, stored)
        if packed:
            parts = self.format.repack(stored, self.shape)
        else:
            parts = {"weight": self.format.dequantize(stored, self.shape)}
        return {part: self._viewed(array) for part, array in parts.items()}

    def gathering(self, tensors: Tensors) -> Gathering | None:
        """Its packed `arrays`, for a device to make. Views move rows, so they apply to `starts`."""
        if self.columns is not None:
            return None
        stored = self.format.read(tensors, self.module, self.shape)
        if (whole := self.format.gathering(stored, self.shape)) is None:
            return None
        self._check(tensors, stored)
        others = {part: self._viewed(array) for part, array in whole.others.items()}
        return whole._replace(starts=self._viewed(whole.starts), others=others)

    def is_banded(self) -> bool:
        """Whether it is one matrix in which, after its views, each band has one row of scales."""
        if len(self.shape) != 2 or (rows := self.format.band_rows(self.shape)) == 1:
            return False
        blocks = self._viewed(np.arange(self.shape[0])[:, None] // rows).ravel()
        return bool((blocks == blocks[::BAND_ROWS].repeat(BAND_ROWS)[: len(blocks)]).all())

    def _check(self, tensors: Tensors, stored: Arrays) -> None:
        for key, array in stored.items():
            if not self.format.is_sound(key, array):
                name = self.module + self.format.expected(self.shape)[key].suffix
                raise tensors.fault(name, " holds NaN, or a scale that is out of range")

    def _viewed(self, array: HostArray) -> HostArray:
        for view in self.views:
            array = view(array)
        return array

    def through(self, view: View) -> "Piece":
        return replace(self, views=(*self.views, view))


class Finder(Protocol):
    """Looks names up as matrices, as biases or as vectors."""

    @property
    def axis(self) -> int:
        """The axis of the outputs, counted from the end."""

    @property
    def has_files(self) -> bool: ...

    def has(self, name: str) -> bool: ...
    def pieces(self, name: str, shape: Shape) -> list[Piece]: ...
    def transposed(self) -> Self: ...
    def unpacked(self) -> Self: ...


AnyFinder = TypeVar("AnyFinder", bound=Finder)


class Location(ABC):
    def _inner(self, finder: AnyFinder) -> AnyFinder:
        """The finder of its sources."""
        return finder

    @abstractmethod
    def _names(self) -> Iterator[str]:
        """The names whose presence shows that a checkpoint has this."""

    @abstractmethod
    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]: ...

    @abstractmethod
    def _sources(self, finder: Finder, shape: Shape) -> list[tuple["Place", Shape]]: ...


Place = str | Location


def names_in(place: Place) -> Iterator[str]:
    return iter([place]) if isinstance(place, str) else place._names()


def pieces_of(place: Place, finder: Finder, shape: Shape) -> list[Piece]:
    return finder.pieces(place, shape) if isinstance(place, str) else place._pieces(finder, shape)


def sources_of(
    place: Location, finder: AnyFinder, shape: Shape
) -> list[tuple[Place, AnyFinder, Shape]]:
    """The places that `place` is made from, each with its finder and its shape."""
    return [(source, place._inner(finder), size) for source, size in place._sources(finder, shape)]


class OneOf(Location):
    """Spellings of one weight. The first that a checkpoint has, in a fitting shape, is used."""

    def __init__(self, first: Place, *others: Place) -> None:
        self.spellings = first, *others

    def __repr__(self) -> str:
        return f"OneOf{self.spellings}"

    def _names(self) -> Iterator[str]:
        for spelling in self.spellings:
            yield from names_in(spelling)

    def _present(self, finder: Finder) -> list[Place]:
        present = [one for one in self.spellings if any(map(finder.has, names_in(one)))]
        return present or [self.spellings[0]]

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        faults = []
        for spelling in self._present(finder):
            try:
                return pieces_of(spelling, finder, shape)
            except MirGraphError as fault:
                faults.append(fault)
        raise faults[0]

    def _sources(self, finder: Finder, shape: Shape) -> list[tuple[Place, Shape]]:
        return [(self._present(finder)[0], shape)]


@dataclass(frozen=True)
class _Within(Location):
    """A view of one other place."""

    place: Place

    def _names(self) -> Iterator[str]:
        return names_in(self.place)

    def _whole(self, shape: Shape, axis: int) -> Shape:
        """The shape of `place`."""
        return shape

    def _sources(self, finder: Finder, shape: Shape) -> list[tuple[Place, Shape]]:
        return [(self.place, self._whole(shape, finder.axis))]

    def _viewed(self, finder: Finder, shape: Shape, view: View) -> list[Piece]:
        pieces = pieces_of(self.place, self._inner(finder), self._whole(shape, finder.axis))
        return [piece.through(view) for piece in pieces]


@dataclass(frozen=True)
class Rows(_Within):
    """The output rows `take` of a fused tensor, which has `of` rows."""

    of: int
    take: Sequence[int]

    def _whole(self, shape: Shape, axis: int) -> Shape:
        if len(self.take) != shape[axis] or not 0 <= min(self.take) <= max(self.take) < self.of:
            raise UsageError(
                f"Rows of {next(self._names())} must take {shape[axis]} of its {self.of} rows, "
                f"not {self.take!r:.80}"
            )
        sizes = list(shape)
        sizes[axis] = self.of
        return tuple(sizes)

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        rows: slice | list[int]
        if isinstance(self.take, range) and self.take.step > 0:  # a view, where a list would copy
            rows = slice(self.take.start, self.take.stop, self.take.step)
        else:
            rows = list(self.take)
        index = ..., rows, *[slice(None)] * (-1 - finder.axis)
        return self._viewed(finder, shape, lambda array: array[index])


@dataclass(frozen=True)
class ByHead(_Within):
    """A matrix for each head, as floats: the rows `take` among each head's `of` rows."""

    of: int
    take: range
    transposed: bool = False

    def _whole(self, shape: Shape, axis: int) -> Shape:
        return shape[0] * self.of, shape[1 if self.transposed else 2]

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        def view(array: HostArray) -> HostArray:
            rows = array.reshape(shape[0], self.of, -1)[:, self.take.start : self.take.stop]
            return rows.swapaxes(1, 2) if self.transposed else rows

        return self._viewed(finder, shape, view)


@dataclass(frozen=True)
class Transposed(_Within):
    """A matrix that is stored as `[in, out]`, or a bare parameter `[experts, in, out]`.

    Of quantized formats it affects only FP8, and of stacks none that is a module's `weight`.
    """

    def _inner(self, finder: AnyFinder) -> AnyFinder:
        return finder.transposed()

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        return pieces_of(self.place, self._inner(finder), shape)


@dataclass(frozen=True)
class Reshaped(_Within):
    """Unpacked values that are stored as `shape`, and are in order once permuted by `axes`."""

    shape: Sequence[int]
    axes: Sequence[int] | None = None

    def _whole(self, shape: Shape, axis: int) -> Shape:
        return tuple(self.shape)

    def _inner(self, finder: AnyFinder) -> AnyFinder:
        return finder.unpacked()

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        axes = self.axes or range(len(self.shape))
        return self._viewed(finder, shape, lambda array: array.transpose(axes).reshape(shape))


@dataclass(frozen=True)
class Cut(_Within):
    """A stack of `n` matrices from one with `n` times their rows, or their columns."""

    along: Literal["rows", "columns"]

    def _whole(self, shape: Shape, axis: int) -> Shape:
        count, rows, *columns = shape
        if self.along == "rows":
            return count * rows, *columns
        if not columns:
            raise UsageError(f"the bias of {next(self._names())} has no columns to cut")
        return rows, count * columns[0]

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        count = shape[0]
        if self.along == "rows":
            return self._viewed(finder, shape, lambda a: a.reshape(count, -1, *a.shape[1:]))
        pieces = self._viewed(finder, shape, lambda a: a.reshape(len(a), count, -1).swapaxes(0, 1))
        return [replace(piece, columns=shape[-1]) for piece in pieces]


@dataclass(frozen=True)
class Each(Location):
    """One module for each expert, whose number stands in place of "{}"."""

    name: str

    def _names(self) -> Iterator[str]:
        # Two, so that an error can name the first when only it is missing.
        return map(self.name.format, range(2))

    def _sources(self, finder: Finder, shape: Shape) -> list[tuple[Place, Shape]]:
        count = shape[0] if finder.has_files else 1  # whose format a config gives to them all
        return [(self.name.format(expert), shape[1:]) for expert in range(count)]

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        return [
            replace(piece.through(lambda array: array[np.newaxis]), first=expert)
            for expert, (place, one) in enumerate(self._sources(finder, shape))
            for piece in pieces_of(place, finder, one)
        ]


class Join(Location):
    """Places one after another on the first axis, each with its length there."""

    def __init__(self, *parts: tuple[Place, int]) -> None:
        self.parts = parts

    def __repr__(self) -> str:
        return f"Join{self.parts}"

    def _names(self) -> Iterator[str]:
        for place, _ in self.parts:
            yield from names_in(place)

    def _sources(self, finder: Finder, shape: Shape) -> list[tuple[Place, Shape]]:
        if (total := sum(count for _, count in self.parts)) != shape[0]:
            raise UsageError(f"the Join of {next(self._names())} has {total} rows, not {shape[0]}")
        return [(place, (count, *shape[1:])) for place, count in self.parts]

    def _pieces(self, finder: Finder, shape: Shape) -> list[Piece]:
        pieces, first = [], 0
        for place, part in self._sources(finder, shape):
            pieces += [replace(p, first=first + p.first) for p in pieces_of(place, finder, part)]
            first += part[0]
        return pieces
