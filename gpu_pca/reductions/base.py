"""What a pass is: arithmetic on consecutive batches, whose results are either streamed or merged."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

import numpy as np

from gpu_pca.arrays import Array, is_sparse, to_host
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Batch

# Arrays and plain numbers, as files hold them. The names are part of a file format, and outlive those in the code.
Stored: TypeAlias = dict[str, Any]


class Statistics(ABC):
    """What some rows, or some columns, add up to."""

    @abstractmethod
    def merge(self, later: Self) -> Self:
        """The statistics of both. To save memory, this value's matrices are overwritten; `later` is left alone."""

    @abstractmethod
    def stored(self) -> Stored: ...

    @classmethod
    @abstractmethod
    def from_stored(cls, stored: Stored) -> Self: ...


Result = TypeVar("Result")
Summed = TypeVar("Summed", bound=Statistics)
Value = TypeVar("Value")


class Pass(ABC, Generic[Result]):
    """The arithmetic of one read of the data. Each kind is a frozen dataclass, so a task can be retried."""

    title: ClassVar[str]
    # Batches are panels of columns, not blocks of rows.
    by_columns: ClassVar[bool] = False
    # There is a result for each batch. Otherwise there is one in all, at the end, unless there was no batch.
    yields_per_batch: ClassVar[bool] = False
    # Rows (or columns) that a task must cover to pay for handing back its result.
    min_segment: ClassVar[int] = 1
    # NaN is expected, so only infinity is at fault.
    takes_gaps: ClassVar[bool] = False
    # Batches come as they were read, and are not sent to a device.
    on_host: ClassVar[bool] = False
    # Its results are too large to hold twice, so `combine` itself fetches one that lies on another card.
    merges_across_cards: ClassVar[bool] = False

    @abstractmethod
    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Result]:
        """Work through consecutive batches, none of them empty. Panels begin at column `start`."""

    def least_segment(self, work_bytes: int) -> int:
        return self.min_segment


class Reduction(Pass[Summed]):
    """A pass whose results merge into one total."""

    statistics: ClassVar[type[Statistics]]
    stored_name: ClassVar[str] = ""  # in a checkpoint

    def combine(self, backend: Backend, total: Summed | None, part: Summed) -> Summed:
        return part if total is None else total.merge(part)


def map_arrays(value: Value, move: Callable[[Array], Array]) -> Value:
    """The same pass, statistics or stored form, with `move` applied to each array: to a device, or to the host."""
    found: Any = value
    if is_dataclass(found) and not isinstance(found, type):
        own = {field.name: map_arrays(getattr(found, field.name), move) for field in fields(found)}
        found = found if all(item is getattr(found, name) for name, item in own.items()) else replace(found, **own)
    elif isinstance(found, dict):
        found = {name: map_arrays(item, move) for name, item in found.items()}
    elif getattr(found, "ndim", 0):
        found = move(found)
    moved: Value = found
    return moved


def array_bytes(value: object) -> int:
    """Add up the sizes of all the arrays that `map_arrays` would move."""
    if is_dataclass(value) or isinstance(value, dict):
        return sum(map(array_bytes, (value if isinstance(value, dict) else vars(value)).values()))
    return getattr(value, "nbytes", 0)


def dense(values: Array) -> Array:
    """Return rows on the host as a dense array. Within a pass, `Backend.dense` does it."""
    return values.toarray() if is_sparse(values) else values


@dataclass(frozen=True, eq=False)
class Total(Statistics):
    """One float64 array, added up."""

    value: Array

    def merge(self, later: "Total") -> "Total":
        return Total(self.value + later.value)

    def stored(self) -> Stored:
        return {"total": self.value}

    @classmethod
    def from_stored(cls, stored: Stored) -> "Total":
        return cls(stored["total"])


@dataclass(frozen=True)
class RowCount(Statistics):
    rows: int

    def merge(self, later: "RowCount") -> "RowCount":
        return RowCount(self.rows + later.rows)

    def stored(self) -> Stored:
        return {"rows": self.rows}

    @classmethod
    def from_stored(cls, stored: Stored) -> "RowCount":
        return cls(int(stored["rows"]))


@dataclass(frozen=True)
class CountPass(Reduction[RowCount]):
    """Reads every block, which also fills a cache."""

    title = "decoding"
    statistics = RowCount
    on_host = True

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[RowCount]:
        yield RowCount(sum(batch.values.shape[0] for batch in batches))


@dataclass(frozen=True)
class RowHashPass(Pass[Array]):
    """A 64-bit hash of each row, which does not depend on how the rows are cut into blocks.

    It is Σ word · multiplier modulo 2⁶⁴. Words have at most 32 bits, so two rows collide with a chance below 2⁻³².
    """

    title = "identifying the data"
    on_host = True
    yields_per_batch = True

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Array]:
        multipliers = None
        for batch in batches:
            values = to_host(batch.values)
            values = np.ascontiguousarray(values.toarray() if is_sparse(values) else values)
            words = values.view(f"u{min(4, values.itemsize)}")
            if multipliers is None:  # from a standard, since a random generator may change between versions
                multipliers = np.frombuffer(hashlib.shake_128().digest(8 * words.shape[1]), "<u8")
            yield np.einsum("ij,j->i", words, multipliers).astype("<u8", copy=False)
