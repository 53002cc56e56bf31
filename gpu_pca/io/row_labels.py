"""What names a row and says where it is: its origin, its position on a grid, and the types of its labels.

There may be billions of rows on a grid, so their labels are worked out only when someone asks for them.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from gpu_pca.arrays import Array, lazy_spans

_TEXTS_AT_ONCE = 1 << 14

# What a row is known by: its line in a text, its number in an array, its image's file, or its place on a grid.
RowKind = Literal["line", "row", "image", "position"]


class Origin(NamedTuple):
    """Where some rows are in the user's inputs. With their labels, it names each for a message or a report."""

    name: str  # of the input
    lines: Sequence[int]  # one for each row, counted from 1
    kind: RowKind = "line"

    @property
    def has_lines(self) -> bool:
        return self.kind in ("line", "row")

    def place(self, row: int, labels: Mapping[str, Sequence[str]] | None = None) -> str:
        """Return the words for one of the rows, in a message."""
        if self.kind == "line":
            return f"line {self.lines[row]} of {self.name}"
        if self.kind == "row" or not labels:
            return f"row {self.lines[row] - 1} (counting from 0) of {self.name}"
        what = f"image {labels['file'][row]}" if self.kind == "image" else f"row at {position_name(labels, row)}"
        return f"the {what} in {self.name}"


def position_name(labels: Mapping[str, Sequence[str]], row: int) -> str:
    """Name a row that was cut from a sample, as in "a.png, y 2, x 5"."""
    return ", ".join(
        texts[row] if name == "file" else f"{name} {texts[row]}" for name, texts in labels.items() if name != "folder"
    )


@dataclass(frozen=True)
class Run:
    """Consecutive rows of the grid of some samples, in C order. The grid's first axis runs over the samples."""

    grid: tuple[int, ...]
    start: int
    stop: int
    sample_shape: tuple[int, ...] = ()  # of what the rows were cut from

    def __len__(self) -> int:
        return self.stop - self.start

    def by_sample(self) -> Iterator["Run"]:
        """Yield the part of it in each sample, on a grid of that one sample."""
        each = math.prod(self.grid[1:])
        for first in range(self.start - self.start % each, self.stop, each) if len(self) else ():
            yield Run((1, *self.grid[1:]), max(0, self.start - first), min(each, self.stop - first), self.sample_shape)

    def indices(self, axis: int) -> Array:
        return np.arange(self.start, self.stop) // math.prod(self.grid[axis + 1 :]) % self.grid[axis]


@dataclass(frozen=True)
class Axis:
    """Labels a row by its index along one axis: with `texts[index]`, or else with the number first + step · index."""

    number: int
    texts: Sequence[str] | None = None
    first: int = 0
    step: int = 1
    dtype: str | None = None  # the NumPy type of the coordinates that `texts` stand for, unless they are texts

    def values(self, run: Run) -> list[Any]:
        """Return the labels, with positions as integers and coordinates in their own type."""
        dtype = "int64" if self.texts is None else self.dtype
        return list(np.array(self.label(run)).astype(dtype)) if dtype else self.label(run)

    def label(self, run: Run) -> list[str]:
        indices = run.indices(self.number)
        if self.texts is None:
            return list(map(str, (self.first + self.step * indices).tolist()))
        return [self.texts[index] for index in indices.tolist()]


class Positions(Sequence[str]):
    """One label of some rows, which takes no memory for each row."""

    def __init__(self, pieces: Sequence[tuple[Run, Axis]]) -> None:
        self.pieces = tuple(pieces)
        self._edges = list(accumulate((len(run) for run, _ in self.pieces), initial=0))

    def __len__(self) -> int:
        return self._edges[-1]

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice) -> Sequence[str]: ...
    def __getitem__(self, rows: int | slice) -> str | Sequence[str]:
        chosen = range(len(self))[rows]
        if isinstance(chosen, int):
            return next(iter(self[chosen : chosen + 1]))
        if chosen.step != 1:
            return [self[row] for row in chosen]
        pieces = []
        for number in range(bisect_right(self._edges, chosen.start) - 1, len(self.pieces)):
            (run, axis), edge = self.pieces[number], self._edges[number]
            if edge >= chosen.stop:
                break
            start, stop = max(0, chosen.start - edge), min(len(run), chosen.stop - edge)
            pieces.append((replace(run, start=run.start + start, stop=run.start + stop), axis))
        return Positions(pieces)

    def __iter__(self) -> Iterator[str]:
        for run, axis in self.pieces:
            for part in lazy_spans(len(run), _TEXTS_AT_ONCE):
                yield from axis.label(replace(run, start=run.start + part.start, stop=run.start + part.stop))

    def values(self) -> list[Any]:
        return [value for run, axis in self.pieces for value in axis.values(run)]

    def after(self, samples: int) -> "Positions":
        """Number them as they come behind that many other samples."""
        return Positions(
            [(run, replace(one, first=one.first + samples * (not one.number))) for run, one in self.pieces]
        )


def joined_labels(parts: Sequence[Sequence[str]]) -> Sequence[str]:
    lazy = [part for part in parts if isinstance(part, Positions)]
    if lazy and all(isinstance(part, Positions) or not len(part) for part in parts):
        return Positions([piece for part in lazy for piece in part.pieces])
    return list(chain.from_iterable(parts))


def runs_of(labels: Mapping[str, Any]) -> list[Run]:
    """Return the runs of a batch's rows, or none unless they lie on a grid."""
    return next(([run for run, _ in one.pieces] for one in labels.values() if isinstance(one, Positions)), [])


class GridTracker:
    """Follows the rows of a pass, to find the shape in which they lie. A stream cannot tell that beforehand."""

    def __init__(self) -> None:
        self._grids: set[tuple[int, ...]] = set()

    def add(self, labels: Mapping[str, Any]) -> None:
        if len(self._grids) < 2:
            self._grids.update([run.grid[1:] for run in runs_of(labels)] or [()])

    def shape(self, n_rows: int) -> tuple[int, ...]:
        """Return the grid's shape, which is (n_rows,) unless every sample had the same."""
        each = next(iter(self._grids)) if len(self._grids) == 1 else ()
        return (n_rows // math.prod(each), *each)


# Labels travel as text. A source says what type each had, so that Parquet scores can be joined to their input.
# This one is for numbers in a file that has no types, such as a CSV. They get one when all have been seen.
NUMBERS = "numbers"
# For rows' positions on a grid, which are int64. Naming that type would load Arrow.
POSITIONS = "int64"

# By label name, an Arrow type or one of those. A label that is absent is text.
LabelTypes = Mapping[str, Any]


def kept_type(stored: Any) -> Any:
    """Return the Arrow type to restore from the texts of such a column, or None if they stay texts."""
    import pyarrow as pa
    from pyarrow import types

    if types.is_dictionary(stored):  # a categorical, whose codes may be too narrow for all the files together
        return pa.dictionary(pa.int32(), kept_type(stored.value_type) or pa.string())
    kinds = (types.is_integer, types.is_float32, types.is_float64, types.is_boolean, types.is_decimal)
    times = (types.is_timestamp, types.is_date, types.is_time)
    return stored if any(test(stored) for test in (*kinds, *times)) else None


def common_types(parts: Sequence[tuple[Sequence[str], LabelTypes]]) -> LabelTypes:
    """Join the types of stacked sources, each given with its label names. Where they differ, the values decide."""
    found: dict[str, list[Any]] = {}
    for names, types in parts:
        for name in names:
            found.setdefault(name, []).append(types.get(name))
    return {
        name: kinds[0] if len(set(map(str, kinds))) == 1 else NUMBERS
        for name, kinds in found.items()
        if all(kind is not None for kind in kinds)
    }


def restored(texts: Any, wanted: Any) -> Any:
    """Convert an Arrow array of texts to another type. An empty text is a missing value."""
    import pyarrow as pa
    from pyarrow import compute, types

    from gpu_pca.io.arrow_buffers import POOL, arrow_texts

    if wanted == pa.string():
        return texts
    # Arrow would import pandas to convert a Python value, which takes a third of a second and 50 MB.
    is_empty = compute.equal(texts, arrow_texts([""])[0], memory_pool=POOL)
    texts = compute.if_else(is_empty, pa.nulls(1, pa.string())[0], texts, memory_pool=POOL)
    if types.is_dictionary(wanted):
        return restored(texts, wanted.value_type).dictionary_encode()
    if types.is_time(wanted):  # Arrow parses a time of day only after a date
        texts = compute.binary_join_element_wise("1970-01-01", texts, " ").cast(pa.timestamp(wanted.unit))
    return compute.cast(texts, wanted, memory_pool=POOL)
