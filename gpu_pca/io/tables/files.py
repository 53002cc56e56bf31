"""Several table files, one below the other, with their columns matched by name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.grids.rows import make_rows
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Access, Block, Schema, Source
from gpu_pca.io.stacked import stack
from gpu_pca.io.tables.arrow import TypedSource
from gpu_pca.io.tables.cells import listed
from gpu_pca.io.tables.columns import EmptyTableError, TableSource
from gpu_pca.io.tables.formats import format_of
from gpu_pca.io.tables.ragged import has_tokens, with_any_lengths

# Studying a text file takes tens of milliseconds, so those past this many wait until they are read.
_OPENED_AT_ONCE = 20


def open_files(paths: Sequence[Location], options: ReadOptions) -> Source:
    def opened(number: int, first: TableSource | None = None) -> Source | EmptyTableError:
        path = paths[number]
        if first and number >= _OPENED_AT_ONCE and format_of(path) == format_of(first.access.files[0]) == "text":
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
    if isinstance(first, TypedSource) and any(isinstance(p, TypedSource) and p.decoder.index for p in parts):
        first.label_by_range_index()
    if empty := len(paths) - len(parts):
        first.add_notes(f"Passed over {empty:,} of {len(paths):,} files, which have no rows.")
    if has_tokens(first):
        return stack([make_rows(with_any_lengths(part) if has_tokens(part) else part, options) for part in parts])
    return stack(parts)


def _open(path: Location, options: ReadOptions) -> TableSource:
    if format_of(path) == "parquet":
        from gpu_pca.io.tables.parquet import ParquetSource

        return ParquetSource(path, options)
    if format_of(path) == "workbook":
        from gpu_pca.io.tables.workbook import SheetSource

        return SheetSource(path, options)
    from gpu_pca.io.tables.text import TextSource

    return TextSource(path, options)


def _open_like(path: Location, first: TableSource) -> TableSource:
    part = _open(
        path, replace(first.schema.options, columns=first.schema.feature_names or first.schema.options.columns)
    )
    if first.schema.options.columns is None and first.schema.feature_names and part.unused:
        raise InputError(
            f"{part.name} has columns of numbers that {first.name} lacks: {listed(part.unused)}. "
            "Name the ones to use with --columns."
        )
    if part.n_features != first.n_features and not has_tokens(first):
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
        super().__init__(
            Schema(str(path), first.dtype, first.sample_shape, None, max(1, round(first.estimated_rows * growth))),
            Access((path.absolute(),), costly=True, sequential=True, read_overhead=first.access.read_overhead),
        )

    def blocks(self, max_rows: int) -> Iterator[Block]:
        with suppress(EmptyTableError):
            yield from _open_like(self.access.files[0], self.first).blocks(max_rows)
