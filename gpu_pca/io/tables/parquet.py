"""A Parquet file: plain columns, or a column of lists."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet

from gpu_pca.arrays import even_spans
from gpu_pca.io.arrays.raw import Layout, fortran_strides
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import NUMBERS
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Placement
from gpu_pca.io.tables.arrow import Decoder, TypedSource
from gpu_pca.io.tables.columns import ROWS_WEIGHED, EmptyTableError, rows_of
from gpu_pca.io.tables.spark import is_spark_vector, list_lengths
from gpu_pca.io.transforms import SharedRows
from gpu_pca.sizes import MIB

# A row group can only be decoded from its start. Up to this size, tasks decode whole groups side by
# side; a file with larger ones is streamed in order.
MAX_WHOLE_GROUP_BYTES = 8 * MIB
# pyarrow holds the whole footer, with a record for each column of each group. Streaming needs only one copy of it.
_FOOTER_BYTES_PER_CHUNK = 1200
_MAX_SHARED_FOOTER_BYTES = 16 * MIB
_STREAMED_BYTES = 4 * MIB
# While streaming, each column holds a page as stored and unpacked, and its dictionary.
_BYTES_PER_OPEN_COLUMN = 4 * MIB
# A row group with more plain columns than this is decoded one column at a time, into a scratch file.
_MOST_OPEN_COLUMNS = 4
_BYTES_PER_LABEL = 64
_ALLOCATOR_BYTES = 48 * MIB
# Spark's vectors of this length or more are word counts or one-hot codes, and stay sparse. The length decides, so that
# all the parts of a table agree.
_SPARSE_LENGTH = 4096
_BYTES_PER_SPARSE_ENTRY = 32


class ParquetSource(TypedSource):
    def __init__(self, path: Location, options: ReadOptions) -> None:
        self.path = path.absolute()
        super().__init__(str(path), options, Access((self.path,), costly=True))
        with open_parquet(self.path) as file:
            self.amend(n_rows=file.metadata.num_rows)
            if not self.n_rows:
                raise EmptyTableError(f"{self.name} has no rows.")
            self.describe_schema(
                file.schema_arrow, lambda field: next(file.iter_batches(ROWS_WEIGHED, columns=[field]))[0]
            )
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            self.group_rows: list[int] = [group.num_rows for group in groups]
            largest = max(groups, key=lambda group: group.num_rows)
            label_sizes = self._stored_label_sizes(largest)
            row_bytes = self._vector_bytes(file.schema_arrow, groups)
        label_bytes = sum(label_sizes) / largest.num_rows
        partition = {key: value for key, value in _partition(self.path) if key not in self.columns.names}
        self.decoder = replace(self.decoder, constants=tuple(partition.items()))
        self.amend(
            label_names=self.schema.label_names + tuple(partition),
            label_types={**self.schema.label_types, **dict.fromkeys(partition, NUMBERS)},
        )
        self.batch_row_bytes = int(row_bytes + 2 * label_bytes + _BYTES_PER_LABEL * len(self.schema.label_names))
        group_bytes = largest.num_rows * self.batch_row_bytes
        footer = _FOOTER_BYTES_PER_CHUNK * len(groups) * largest.num_columns
        large_groups = group_bytes > MAX_WHOLE_GROUP_BYTES
        self.amend(sequential=large_groups or self.decoder.sparse or footer > _MAX_SHARED_FOOTER_BYTES)
        self.by_column = large_groups and not any(self.decoder.shapes) and self.n_features > _MOST_OPEN_COLUMNS
        open_columns = len(self.decoder.widths) if self.access.sequential and not self.by_column else 1
        pages = min(3 * group_bytes, _BYTES_PER_OPEN_COLUMN * open_columns)
        pages += sum(min(3 * size, _BYTES_PER_OPEN_COLUMN) for size in label_sizes)
        # A list's items are decoded with two levels of two bytes each, which outweighs small items.
        growth = 3 + (1 + 8 // self.dtype.itemsize if max(self.decoder.widths) > 1 else 0)
        kept_by_allocator = min(_ALLOCATOR_BYTES, 4 * self.row_bytes * sum(self.group_rows))
        decoded = growth * (_STREAMED_BYTES if self.access.sequential else group_bytes)
        self.amend(read_overhead=footer + kept_by_allocator + pages + decoded)
        self._place()

    def _place(self) -> None:
        files = self.access.files
        by_group = Placement.in_stretches(self.group_rows, False, files)
        self.amend(own_placement=Placement(True, True, files) if self.access.sequential else by_group)

    def _vector_bytes(self, schema: Any, groups: list[Any]) -> float:
        """What the features of a row take as they are decoded. Sets `density` if they stay sparse."""
        field, stored = self.decoder.fields[0], schema.field(self.decoder.fields[0]).type
        if len(self.decoder.shapes) > 1 or not is_spark_vector(stored) or self.n_features < _SPARSE_LENGTH:
            return self.row_bytes
        entries = [(leaf_values(group, f"{field}.values."), group.num_rows) for group in groups if group.num_rows]
        self.decoder = replace(self.decoder, sparse=True)
        self.amend(costly=False)  # only dense rows can be cached
        self.amend(density=sum(count for count, _ in entries) / sum(rows for _, rows in entries) / self.n_features)
        # The footer tells only the mean of each row group.
        self.amend(peak_density=min(1.0, 2 * max(count / rows for count, rows in entries) / self.n_features))
        return _BYTES_PER_SPARSE_ENTRY * self.schema.peak_density * self.n_features

    def _stored_label_sizes(self, group: Any) -> list[int]:
        labels = self.decoder.label_fields
        chunks = (group.column(i) for i in range(group.num_columns if labels else 0))
        return [chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in labels]

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._streamed(max_rows) if self.access.sequential else self._by_group(max_rows)

    def on_cluster(self, client: Any, decoder_bytes: int) -> "ParquetSource":
        """One process streams large row groups to save memory. Workers can only take them whole."""
        whole = copy.copy(self)
        whole.amend(
            sequential=False, read_overhead=whole.access.read_overhead + 6 * max(self.group_rows) * self.batch_row_bytes
        )
        whole._place()
        fits = whole.access.read_overhead <= decoder_bytes and not self.decoder.sparse
        return whole if self.access.sequential and fits else self

    def _by_group(self, max_rows: int) -> Iterator[Block]:
        # The footer grows with the number of groups, so they share one reading of it.
        with open_parquet(self.path) as file:
            first_row, metadata = 0, file.metadata
        for index, n_rows in enumerate(self.group_rows):
            group = _RowGroup(self.path, index, first_row, self.decoder, metadata)
            yield from group.blocks(even_spans(n_rows, max_rows))
            first_row += n_rows

    def _streamed(self, max_rows: int) -> Iterator[Block]:
        first_row, step = 0, max(1, _STREAMED_BYTES // self.batch_row_bytes)
        batches = self._through_scratch if self.by_column else self._side_by_side
        with open_parquet(self.path) as file:
            for index in range(len(self.group_rows)):
                for batch in batches(file, index, first_row, step):
                    for rows in even_spans(batch.values.shape[0], max_rows):
                        yield LoadedBlock(rows_of(batch, rows))
                first_row += self.group_rows[index]

    def pieces(self) -> Iterator[tuple[int, Any]]:
        with open_parquet(self.path) as file:
            for index, first_row in enumerate(accumulate(self.group_rows[:-1], initial=0)):
                values = leaf_values(file.metadata.row_group(index), f"{self.decoder.fields[0]}.")
                step = max(1, _STREAMED_BYTES * self.group_rows[index] // max(1, values * self.dtype.itemsize))
                for start, piece in _pieces(file, index, self.decoder.fields, step):
                    yield first_row + start, piece

    def seems_regular(self) -> bool:
        field = self.decoder.fields[0]
        with open_parquet(self.path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if any(leaf_values(group, f"{field}.") != group.num_rows * self.n_features for group in groups):
                return False
        return bool((list_lengths(next(self.pieces())[1][field]) == self.sample_shape[0]).all())

    def _side_by_side(self, file: Any, index: int, first_row: int, step: int) -> Iterator[Batch]:
        for start, piece in _pieces(file, index, self.decoder.fields, step):
            yield self.decoder.decode(piece, first_row + start)

    def _through_scratch(self, file: Any, index: int, first_row: int, step: int) -> Iterator[Batch]:
        decoder, shape = self.decoder, (self.group_rows[index], self.n_features)
        layout = Layout(Path(), 0, shape, self.dtype, fortran_strides(shape, self.dtype))
        with tempfile.TemporaryFile() as scratch:
            for field in decoder.fields[: self.n_features]:
                column = replace(decoder, fields=(field,), shapes=((),))
                for start, piece in _pieces(file, index, [field], max(1, _STREAMED_BYTES // 16)):
                    scratch.write(column.values(piece, first_row + start).tobytes())
            for start, piece in _pieces(file, index, decoder.label_fields, step):
                values = layout.read_from(scratch, slice(start, start + len(piece)), slice(0, self.n_features))
                yield Batch(values, decoder.labels(piece, first_row + start))


def leaf_values(group: Any, prefix: str) -> int:
    """How many values a row group has in the nested column whose path begins so."""
    chunks = map(group.column, range(group.num_columns))
    return sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(prefix))


def _pieces(file: Any, group: int, fields: Sequence[str], step: int) -> Iterator[tuple[int, Any]]:
    """Some columns of a row group, as tables of up to `step` rows, each after the number of rows before it."""
    start = 0
    for piece in file.iter_batches(step, [group], fields, use_threads=False):
        yield start, pa.Table.from_batches([piece])
        start += len(piece)


def _partition(path: Location) -> list[tuple[str, str]]:
    """The columns that a partitioned table keeps in the names of its folders, as in year=2024/part-0.parquet."""
    pairs = takewhile(all, (folder.name.partition("=") for folder in path.parents))
    return [(unquote(key), unquote(value)) for key, _, value in pairs][::-1]


@contextmanager
def open_parquet(path: Location, metadata: Any = None) -> Iterator[Any]:
    with reading(str(path)), path.open("rb") as file:
        yield parquet.ParquetFile(
            file, metadata=metadata, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )


class _RowGroup(SharedRows):
    def __init__(self, path: Location, index: int, first_row: int, decoder: Decoder, metadata: Any = None) -> None:
        super().__init__()
        self.path, self.index, self.first_row, self.decoder = path, index, first_row, decoder
        self.metadata = metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroup, (self.path, self.index, self.first_row, self.decoder)

    def decode(self) -> Batch:
        with open_parquet(self.path, self.metadata) as file:
            table = file.read_row_group(self.index, self.decoder.fields, use_threads=False)
            self.metadata = None
            return self.decoder.decode(table, self.first_row)

    def remote_ranges(self) -> Sequence[ByteRange]:
        if not isinstance(self.path, Url) or (metadata := self.metadata) is None:
            return ()
        group, fields = metadata.row_group(self.index), set(self.decoder.fields)
        ranges = []
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in fields or chunk.path_in_schema.partition(".")[0] in fields:
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                ranges.append(ByteRange(self.path, start, start + chunk.total_compressed_size))
        return ranges

    def locate(self, row: int) -> str:
        return self.decoder.place(self.first_row + row)
