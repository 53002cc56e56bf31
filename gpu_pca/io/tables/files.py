"""Several table files, one below the other, with their columns matched by name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Access, Block, Schema, Source
from gpu_pca.io.tables.cells import listed
from gpu_pca.io.tables.columns import EmptyTableError, TableSource

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# Studying a text file takes tens of milliseconds, and its names take memory. So files wait until they are read, once
# so many of them or of their columns are open.
_OPENED_AT_ONCE = 20
_MOST_OPEN_NAMES = 100_000


def format_of(path: Location) -> Literal["text", "workbook", "parquet"]:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return "parquet"
    return "workbook" if path.suffix.lower() in WORKBOOK_SUFFIXES else "text"


def open_files(paths: Sequence[Location], options: ReadOptions) -> list[Source]:
    """Open the parts of a table, in the given order."""
    from gpu_pca.io.tables.arrow import TypedSource, with_any_lengths

    def opened(number: int, first: TableSource | None = None) -> Source | EmptyTableError:
        path = paths[number]
        is_late = first and (number >= _OPENED_AT_ONCE or number * first.n_features > _MOST_OPEN_NAMES)
        if first and is_late and format_of(path) == format_of(first.access.files[0]) == "text":
            return _Waiting(path, first)
        try:
            return _open_like(path, first) if first else _open(path, options)
        except EmptyTableError as error:  # Spark and Dask leave parts without rows
            return error

    outcomes = []
    for number in range(len(paths)):
        outcomes.append(first := opened(number))
        if isinstance(first, TableSource):
            break
    else:
        raise next(one for one in outcomes if isinstance(one, EmptyTableError))
    # Each takes a few requests in a row. Text is studied in Python, for which threads would gain little.
    is_waiting = isinstance(first, TypedSource) and any(isinstance(path, Url) for path in paths)
    outcomes += side_by_side(partial(opened, first=first), range(len(outcomes), len(paths)), is_waiting)
    parts = [one for one in outcomes if isinstance(one, Source)]
    # The first slice of a frame has an index that says nothing, until the other slices follow it.
    if isinstance(first, TypedSource) and any(isinstance(p, TypedSource) and p.index for p in parts):
        first.label_by_range_index()
    if empty := len(paths) - len(parts):
        first.add_notes(f"Passed over {empty:,} of {len(paths):,} files, which have no rows.")
    return list(map(with_any_lengths, parts))


def _open(path: Location, options: ReadOptions, like: TableSource | None = None) -> TableSource:
    if format_of(path) == "parquet":
        from gpu_pca.io.tables.parquet import ParquetSource

        return ParquetSource(path, options, like if isinstance(like, ParquetSource) else None)
    if format_of(path) == "workbook":
        from gpu_pca.io.tables.workbook import SheetSource

        return SheetSource(path, options)
    from gpu_pca.io.tables.text import TextSource

    return TextSource(path, options)


def _open_like(path: Location, first: TableSource) -> TableSource:
    # An identifier stays one, although codes such as 0999 lose their zeros further on.
    exclude = (*(first.options.exclude or ()), *(first.columns.names[i] for i in first.codes)) or None
    options = replace(first.options, columns=first.schema.feature_names or first.options.columns, exclude=exclude)
    part = _open(path, options, first)
    if first.options.columns is None and first.schema.feature_names and part.unused:
        raise InputError(
            f"{part.name} has columns of numbers that {first.name} lacks: {listed(part.unused)}. "
            "Name the ones to use with --columns."
        )
    if part.n_features != first.n_features and not first.has_tokens:
        raise InputError(
            f"The rows of {part.name} have {part.n_features} numbers, but those of {first.name} have "
            f"{first.n_features}. Stack only tables with the same columns."
        )
    return part


class _Waiting(Source):
    """A text file that is taken to be like the first until its turn comes."""

    def __init__(self, path: Location, first: TableSource) -> None:
        self.first = first
        growth = path.stat().st_size / first.access.files[0].stat().st_size
        guessed_rows = max(1, round(first.estimated_rows * growth))
        super().__init__(
            Schema(str(path), first.dtype, first.sample_shape, None, guessed_rows, options=first.options),
            Access((path.absolute(),), costly=True, sequential=True, read_overhead=first.access.read_overhead),
        )

    def blocks(self, max_rows: int) -> Iterator[Block]:
        with suppress(EmptyTableError):
            yield from _open_like(self.access.files[0], self.first).blocks(max_rows)
