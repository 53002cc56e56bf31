"""Arrow's typed columns, from Parquet or from a table in memory, as rows of numbers."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import types

from gpu_pca.arrays import DOUBLE, Array, DType, is_instance, spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrow_buffers import dtype_of
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.recognition import PARQUET_LABELS
from gpu_pca.io.row_labels import kept_type
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Source, fingerprint_of_values
from gpu_pca.io.tables.cells import Kind, quoted
from gpu_pca.io.tables.columns import ROWS_WEIGHED, TableSource, is_placeholder, notation_of
from gpu_pca.io.tables.converter import (
    Converter,
    counted_from,
    is_list,
    is_plain_number,
    list_lengths,
    storage_of,
    texts_of,
)
from gpu_pca.io.transforms import MappedSource


@dataclass(frozen=True)
class BatchMaker:
    """Makes a batch from a piece of an Arrow table. It is all that a block needs to know of its source."""

    name: str
    converter: Converter
    feature_fields: tuple[str, ...]  # the columns' names as stored
    label_fields: dict[str, str]  # the same, by label name
    # The label name and values of a pandas range index, which is stored in the schema and not as a column.
    index: tuple[str, range] | None
    constants: dict[str, str]  # labels that are the same in every row
    sparse: bool  # the one feature column holds Spark's vectors, which are not to be made dense

    @property
    def fields(self) -> list[str]:
        return [*self.feature_fields, *self.label_fields.values()]

    def place(self, row: int) -> str:
        return f"row {row + 1} of {self.name}"

    def batch(self, table: Any, first_row: int) -> Batch:
        return Batch(self.values(table, first_row), self.labels(table, first_row))

    def values(self, table: Any, first_row: int) -> Array:
        place, columns = counted_from(first_row, self.place), table.select(self.feature_fields)
        if self.sparse:
            return self.converter.sparse_values(columns[0].combine_chunks(), 0, place)
        return self.converter.table_values(columns, place)

    def labels(self, table: Any, first_row: int) -> dict[str, Sequence[str]]:
        labels: dict[str, Sequence[str]] = {}
        if self.index:
            name, numbers = self.index
            labels[name] = list(map(str, numbers[first_row : first_row + len(table)]))
        labels |= {name: texts_of(table[field]) for name, field in self.label_fields.items()}
        return labels | {name: [text] * len(table) for name, text in self.constants.items()}


class TypedSource(TableSource):
    """A table whose schema says what its columns hold."""

    index: tuple[str, range] | None = None  # a range index that labels the rows
    range_index: tuple[str, range] | None = None  # one that may
    constants: tuple[tuple[str, str], ...] = ()

    def describe_schema(self, schema: Any, first_rows: Callable[[str], Any], codes: Collection[int] = ()) -> None:
        """Choose the columns. `first_rows` gives the start of one, up to ROWS_WEIGHED values."""
        names, stored = schema.names, schema.types
        if len(set(names)) < len(names):
            raise InputError(f"{self.name} has several columns with the same name. Rename them.")
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        own_labels = json.loads((schema.metadata or {}).get(PARQUET_LABELS, b"[]"))
        kinds = [
            Kind.ROW_NAMES if name in index or name in own_labels or is_placeholder(name) else kind_of_type(one)
            for name, one in zip(names, stored, strict=True)
        ]
        first_values = cache(lambda i: _values(first_rows(names[i])))
        shapes = self.find_vectors(names, kinds, first_values)
        self.choose_columns(names, kinds, True, [i for i in codes if kinds[i] is Kind.NUMBER])
        self.refuse_lost_data(kinds, first_values)
        features, labels = self.columns.features, self.columns.labels
        shapes |= {i: self._shape(names[i], first_rows(names[i])) for i in features if is_list(storage_of(stored[i]))}
        dtype = np.result_type(*{_dtype(stored[i]) for i in features})
        self.converter = Converter.of(self, kinds, shapes, dtype, notation_of(self.options))
        self.follow_converter()
        self.has_tokens = len(self.sample_shape) == 2 and self.options.feature_axis in (-1, 2)
        self.amend(label_types={name: kept_type(stored[i]) for name, i in labels.items()})
        self.feature_fields: tuple[str, ...] = tuple(names[i] for i in features)
        self.label_fields: dict[str, str] = {name: names[i] for name, i in labels.items()}

    def describe_like(self, other: "TypedSource") -> None:
        """Take the columns that were chosen for a table of the same schema."""
        self.columns = other.columns
        self.converter = other.converter
        self.feature_fields = other.feature_fields
        self.label_fields = other.label_fields
        self.follow_converter()
        self.amend(
            feature_names=other.schema.feature_names,
            label_names=tuple(self.label_fields),
            label_types={name: other.schema.label_types[name] for name in self.label_fields},
        )

    def find_range_index(self, schema: Any) -> None:
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        if len(index) == 1 and isinstance(stored := index[0], dict):
            name, numbers = stored["name"], range(stored["start"], stored["stop"], stored["step"])
            if len(numbers) == self.n_rows:
                self.range_index = ("row" if name is None else str(name), numbers)
                if name is not None or numbers != range(len(numbers)):
                    self.label_by_range_index()

    def label_by_range_index(self) -> None:
        if self.range_index and self.range_index[0] not in self.schema.label_names:
            self.index = self.range_index
            self.amend(
                label_names=(self.index[0], *self.schema.label_names),
                label_types={**self.schema.label_types, self.index[0]: pa.int64()},
            )

    @property
    def maker(self) -> BatchMaker:
        is_sparse = self.schema.density is not None
        fields = (self.feature_fields, self.label_fields)
        return BatchMaker(self.name, self.converter, *fields, self.index, dict(self.constants), is_sparse)

    @abstractmethod
    def pieces(self) -> Iterator[tuple[int, Any]]:
        """Yield the chosen columns as small Arrow tables, each after the number of rows before it."""

    def seems_regular(self) -> bool:
        """Say whether, at a glance, every row's lists have the lengths of the first's."""
        return False

    def _shape(self, field: str, column: Any) -> tuple[int, ...]:
        """Return the shape of the first cell of a column of lists or tensors."""
        stored = column.type
        if isinstance(stored, pa.FixedShapeTensorType):
            order = stored.permutation or list(range(len(stored.shape)))
            if any(order[axis] != position for position, axis in enumerate(order)):
                raise InputError(
                    f"The tensors in column {quoted(field)} of {self.name} have the permutation {order}, which "
                    "pyarrow's writer and Arrow's specification take in opposite senses. Write them again from "
                    "numpy.ascontiguousarray(array)."
                )
            return tuple(stored.shape[axis] for axis in order)
        if not is_list(storage_of(stored)):
            return ()
        first = getattr(column, "storage", column)[:1]
        if not len(first) or not (length := int(list_lengths(first)[0])):
            raise InputError(f"Column {quoted(field)} has no numbers at row 1 of {self.name}. Remove empty rows.")
        return (length, *self._shape(field, first.flatten()))


class ArrowSource(TypedSource):
    """A pyarrow table or a polars data frame."""

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self.table = data.to_arrow() if is_instance(data, "polars", "DataFrame") else pa.table(data)
        super().__init__("the table", options, Access(), len(self.table))
        self.describe_schema(self.table.schema, lambda field: self.table[field].slice(0, ROWS_WEIGHED).combine_chunks())
        self.find_range_index(self.table.schema)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(len(self.table), max_rows):
            yield _Slice(self.table.slice(rows.start, rows.stop - rows.start), rows.start, self.maker)

    def pieces(self) -> Iterator[tuple[int, Any]]:
        yield 0, self.table

    def fingerprint(self) -> dict[str, str]:
        return fingerprint_of_values(self)


class _Slice(Block):
    def __init__(self, table: Any, first_row: int, maker: BatchMaker) -> None:
        self.table = table
        self.first_row = first_row
        self.maker = maker
        self.size = len(table)

    def read(self) -> Batch:
        return self.maker.batch(self.table, self.first_row)

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow would pickle the whole table behind a slice.
        return LoadedBlock, (self.read(),)


def with_any_lengths(table: Source) -> Source:
    """Return a table whose lists of tokens may differ in length. Any other is returned as it is."""
    return (
        _Ragged(table) if isinstance(table, TypedSource) and table.has_tokens and not table.seems_regular() else table
    )


class _Ragged(MappedSource):
    """Reads the column of tokens once more, as it is opened, to count them."""

    def __init__(self, table: TypedSource) -> None:
        super().__init__(table, sequential=True, own_placement=None)
        self.table = table
        self.counts = Counter(shape for _, piece in table.pieces() for shape in self._shapes(piece))
        if (0, self.sample_shape[1]) in self.counts:
            raise InputError(f"Column {quoted(table.feature_fields[0])} of {self.name} has empty rows. Remove them.")

    def _shapes(self, piece: Any) -> list[tuple[int, ...]]:
        chunks = piece[self.table.feature_fields[0]].chunks
        lengths = (list_lengths(getattr(chunk, "storage", chunk)).tolist() for chunk in chunks)
        return [(length, self.sample_shape[1]) for part in lengths for length in part]

    def shape_counts(self) -> dict[tuple[int, ...], int]:
        return self.counts

    def shaped_blocks(self, most: Callable[[tuple[int, ...]], int]) -> Iterator[tuple[Block, tuple[int, ...]]]:
        for first_row, piece in self.table.pieces():
            start = 0
            for shape, alike in groupby(self._shapes(piece)):
                maker = replace(self.table.maker, converter=replace(self.table.converter, shapes={0: shape}))
                count = len(list(alike))
                for rows in spans(count, most(shape)):
                    part = piece.slice(start + rows.start, rows.stop - rows.start)
                    yield LoadedBlock(maker.batch(part, first_row + start + rows.start)), shape
                start += count

    def with_gaps(self, allowed: bool) -> Source | None:
        return self if allowed == self.table.options.gaps else None

    def for_tasks(self, client: Any, decoder_bytes: int) -> Self:
        return self


def kind_of_type(stored: Any) -> Kind:
    stored = storage_of(stored)
    if is_plain_number(stored) or types.is_decimal(stored):
        return Kind.NUMBER
    if is_list(stored) and kind_of_type(stored.value_type) is Kind.NUMBER:
        return Kind.VECTOR
    if types.is_nested(getattr(stored, "storage_type", stored)) or "binary" in str(stored):
        return Kind.OTHER
    return Kind.EMPTY if types.is_null(stored) else Kind.TEXT


def _dtype(stored: Any) -> DType:
    if is_list(stored := storage_of(stored)):
        return _dtype(stored.value_type)
    return dtype_of(stored) if is_plain_number(stored) else DOUBLE


def _values(column: Any) -> list[object]:
    """Return a column's cells, to be weighed. Dates weigh nothing, and Python cannot hold all of Arrow's."""
    return [] if types.is_temporal(column.type) else list(getattr(column, "storage", column).to_pylist())
