"""Arrow's typed columns, from Parquet or from a table in memory, as rows of numbers."""

import json
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from gpu_pca.arrays import DOUBLE, Array, DType, is_instance, spans
from gpu_pca.errors import InputError
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.outputs.recognition import PARQUET_LABELS
from gpu_pca.io.row_labels import kept_type
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, checked_dtype
from gpu_pca.io.tables.cells import Kind, Notation, bad_cell, first_bad, quoted
from gpu_pca.io.tables.columns import ROWS_WEIGHED, TableSource, digest_of, is_placeholder, notation_of
from gpu_pca.io.tables.spark import is_spark_vector, list_lengths, spark_rows
from gpu_pca.io.tables.vectors import row_shape, stack_cells, unlike_the_first


@dataclass(frozen=True)
class Decoder:
    """Turns Arrow columns into a batch. It is all that a block needs to know of its source."""

    name: str
    fields: tuple[str, ...]  # the names of the features as stored, then those of the labels
    label_names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of a cell of each feature column: () for a number
    dtype: DType
    notation: Notation
    # The label name and values of a pandas range index, which is stored in the schema and not as a column.
    index: tuple[str, range] | None = None
    # Labels that are the same in every row, each with its text.
    constants: tuple[tuple[str, str], ...] = ()
    gaps: bool = False
    # The one feature column holds Spark's vectors, which are not to be made dense.
    sparse: bool = False

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))

    @property
    def label_fields(self) -> tuple[str, ...]:
        return self.fields[len(self.shapes) :]

    def place(self, row: int) -> str:
        return f"row {row + 1} of {self.name}"

    def decode(self, table: Any, first_row: int) -> Batch:
        return Batch(self.values(table, first_row), self.labels(table, first_row))

    def values(self, table: Any, first_row: int) -> Array:
        widths = self.widths
        if self.sparse:
            field = self.fields[0]
            return spark_rows(
                table[field].combine_chunks(), widths[0], field, lambda row: self.place(first_row + row), self.gaps
            )
        # Column by column into a matrix stored that way, but lists as they lie.
        values = np.empty((len(table), sum(widths)), self.dtype, order="F" if max(widths) == 1 else "C")
        start = 0
        for field, shape, width in zip(self.fields, self.shapes, widths, strict=False):
            row = 0
            for chunk in table[field].chunks:
                numbers = self._numbers(_storage(chunk), field, shape, first_row + row)
                values[row : row + len(chunk), start : start + width] = numbers
                row += len(chunk)
            start += width
        return values

    def labels(self, table: Any, first_row: int) -> dict[str, Sequence[str]]:
        texts = (texts_of(table[field]) for field in self.label_fields)
        labels = dict(zip(self.label_names, texts, strict=True))
        if self.index:
            name, numbers = self.index
            labels = {name: list(map(str, numbers[first_row : first_row + len(table)])), **labels}
        return labels | {name: [text] * len(table) for name, text in self.constants}

    def _numbers(self, column: Any, field: str, shape: tuple[int, ...], first_row: int) -> Array:
        def place(row: int) -> str:
            return self.place(first_row + row)

        width = math.prod(shape)
        if is_spark_vector(column.type):
            return spark_rows(column, width, field, place, self.gaps).toarray()
        if shape and not _is_list(column.type):
            column = pa.array(stack_cells(texts_of(column), shape, field, place).ravel())
        for depth, length in enumerate(shape if _is_list(column.type) else ()):
            lengths = list_lengths(column)
            if len(wrong := np.flatnonzero(lengths != length)):
                found = (*shape[:depth], lengths[wrong[0]], *shape[depth + 1 :])
                raise unlike_the_first(field, found, place(wrong[0] // math.prod(shape[:depth])), shape)
            column = column.flatten()
        if _is_plain_number(column.type):
            # Missing values become NaN.
            numbers = (column.cast(pa.uint8()) if column.type == pa.bool_() else column).to_numpy(zero_copy_only=False)
        else:
            notation = Notation() if types.is_decimal(column.type) else self.notation
            numbers = notation.parse_all(texts_of(column))
        numbers = numbers.reshape(-1, width)
        cells = None if _is_plain_number(column.type) else lambda at: texts_of(column.take(at))
        if bad := first_bad(numbers, self.gaps, cells):
            row, item = bad
            raise bad_cell(field, place(row), texts_of(column.slice(row * width + item, 1))[0])
        return numbers


class TypedSource(TableSource):
    """A table whose schema says what its columns hold."""

    def describe_schema(self, schema: Any, first_rows: Callable[[str], Any]) -> None:
        """`first_rows` gives the start of a column, up to ROWS_WEIGHED values."""
        if len(set(schema.names)) < len(schema):
            raise InputError(f"{self.name} has several columns with the same name. Rename them.")
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        own_labels = json.loads((schema.metadata or {}).get(PARQUET_LABELS, b"[]"))
        names, types = schema.names, list(map(_tensor_storage, schema.types))
        kinds = [
            Kind.ROW_NAMES if name in index or name in own_labels or is_placeholder(name) else kind_of_type(stored)
            for name, stored in zip(names, types, strict=True)
        ]
        first_values = cache(lambda i: _values(first_rows(names[i])))
        found = self.find_vectors(names, kinds, first_values)
        self.choose_columns(names, kinds, named=True)
        self.refuse_lost_data(kinds, first_values)
        columns = self.columns
        shapes = tuple(
            found.get(i) or ((self._list_length(names[i], first_rows),) if _is_list(types[i]) else ())
            for i in columns.features
        )
        self.amend(
            sample_shape=row_shape(shapes),
            label_types={name: kept_type(types[i]) for name, i in columns.labels.items()},
            dtype=checked_dtype(np.result_type(*map(_dtype, {types[i] for i in columns.features})), self.name),
        )
        fields = tuple(names[i] for i in (*columns.features, *columns.labels.values()))
        gaps, notation = self.schema.options.gaps, notation_of(self.schema.options)
        self.amend(dtype=DOUBLE if gaps and self.dtype.kind != "f" else self.dtype)
        self.decoder = Decoder(self.name, fields, self.schema.label_names, shapes, self.dtype, notation, gaps=gaps)

        self.range_index: tuple[str, range] | None = None
        if len(index) == 1 and isinstance(stored := index[0], dict):
            name, numbers = stored["name"], range(stored["start"], stored["stop"], stored["step"])
            if len(numbers) == self.n_rows:
                self.range_index = ("row" if name is None else str(name), numbers)
                if name is not None or numbers != range(len(numbers)):
                    self.label_by_range_index()

    @abstractmethod
    def pieces(self) -> Iterator[tuple[int, Any]]:
        """The decoder's columns as small Arrow tables, each after the number of rows before it."""

    def seems_regular(self) -> bool:
        """Whether, at a glance, every row's lists have the lengths of the first's."""
        return False

    def label_by_range_index(self) -> None:
        if self.range_index and self.range_index[0] not in self.schema.label_names:
            self.amend(
                label_names=(self.range_index[0], *self.schema.label_names),
                label_types={**self.schema.label_types, self.range_index[0]: pa.int64()},
            )
            self.decoder = replace(self.decoder, index=self.range_index)

    def _list_length(self, field: str, first_rows: Callable[[str], Any]) -> int:
        length = int(list_lengths(_storage(first_rows(field)))[0]) if self.n_rows else 0
        if not length:
            raise InputError(f"Column {quoted(field)} has no numbers at row 1 of {self.name}. Remove empty rows.")
        return length


class ArrowSource(TypedSource):
    """A pyarrow table or a polars data frame."""

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self.table = data.to_arrow() if is_instance(data, "polars", "DataFrame") else pa.table(data)
        super().__init__("the table", options, Access(), len(self.table))
        self.describe_schema(self.table.schema, lambda field: self.table[field].slice(0, ROWS_WEIGHED).combine_chunks())

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(len(self.table), max_rows):
            yield _Slice(self.table.slice(rows.start, rows.stop - rows.start), rows.start, self.decoder)

    def pieces(self) -> Iterator[tuple[int, Any]]:
        yield 0, self.table

    def fingerprint(self) -> dict[str, str]:
        return digest_of(self)


class _Slice(Block):
    def __init__(self, table: Any, first_row: int, decoder: Decoder) -> None:
        self.table, self.first_row, self.decoder, self.size = table, first_row, decoder, len(table)

    def read(self) -> Batch:
        return self.decoder.decode(self.table, self.first_row)

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow would pickle the whole table behind a slice.
        return LoadedBlock, (self.read(),)


def _storage(column: Any) -> Any:
    return getattr(column, "storage", column)


def _tensor_storage(stored: Any) -> Any:
    """Only extension types that wrap lists are opened: the integers behind a pandas period are no feature."""
    inner = getattr(stored, "storage_type", stored)
    return inner if _is_list(inner) else stored


def _is_list(stored: Any) -> bool:
    return bool(types.is_list(stored) or types.is_large_list(stored) or types.is_fixed_size_list(stored))


def _is_plain_number(stored: Any) -> bool:
    return bool(types.is_floating(stored) or types.is_integer(stored) or types.is_boolean(stored))


def kind_of_type(stored: Any) -> Kind:
    if _is_plain_number(stored) or types.is_decimal(stored):
        return Kind.NUMBER
    if _is_list(stored) and kind_of_type(stored.value_type) is Kind.NUMBER:
        return Kind.VECTOR
    if types.is_nested(stored) or "binary" in str(stored):
        return Kind.OTHER
    return Kind.EMPTY if types.is_null(stored) else Kind.TEXT


def _dtype(stored: Any) -> DType:
    if _is_list(stored):
        return _dtype(stored.value_type)
    # Older releases of Arrow need pandas for `to_pandas_dtype`.
    return np.dtype(pa.nulls(0, stored).to_numpy(zero_copy_only=False).dtype) if _is_plain_number(stored) else DOUBLE


def _values(column: Any) -> list[object]:
    """Dates weigh nothing, and Python cannot hold all of Arrow's."""
    return [] if types.is_temporal(column.type) else list(_storage(column).to_pylist())


def texts_of(column: Any) -> list[str]:
    if types.is_temporal(column.type) and not types.is_duration(column.type):
        column = column.cast(pa.string())
    return ["" if value is None else str(value) for value in column.to_pylist()]
