"""A Parquet file: plain columns, or a column of lists."""

import copy
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gpu_pca.arrays import Array, even_spans
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.layout import Layout, fortran_strides
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import NUMBERS
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Placement
from gpu_pca.io.tables.arrow import BatchMaker, TypedSource
from gpu_pca.io.tables.columns import ROWS_WEIGHED, EmptyTableError, rows_of
from gpu_pca.io.tables.converter import counted_from, is_spark_vector, list_lengths
from gpu_pca.io.transforms import SharedRows
from gpu_pca.prefetch import prefetch
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

# A row group can only be decoded from its start. Up to this size, tasks decode whole groups side by
# side; a file with larger ones is streamed in order, unless memory is ample.
MAX_WHOLE_GROUP_BYTES = 8 * MIB
# pyarrow holds the whole footer, with a record for each column of each group. Streaming needs only one copy of it.
_FOOTER_BYTES_PER_CHUNK = 1200
_MAX_SHARED_FOOTER_BYTES = 16 * MIB
_STREAMED_BYTES = 4 * MIB
# While streaming, each column holds a page as stored and unpacked, and its dictionary.
_BYTES_PER_OPEN_COLUMN = 4 * MIB
# A row group with more plain columns than this is decoded by columns, on a few threads.
_MOST_OPEN_COLUMNS = 4
_MOST_THREADS = 4
_COLUMNS_OF_A_TASK = 64
_BYTES_PER_LABEL = 64
_ALLOCATOR_BYTES = 48 * MIB
# Spark's vectors of this length or more are word counts or one-hot codes, and stay sparse. The length decides, so that
# all the parts of a table agree.
_SPARSE_LENGTH = 4096
_BYTES_PER_SPARSE_ENTRY = 32


class _Footers(threading.local):
    """Keeps the footer that each thread read last. Row groups share it, and a table's other files' take no memory."""

    path: Location | None = None
    metadata: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Footers, ()

    @contextmanager
    def open(self, path: Location) -> Iterator[Any]:
        with open_parquet(path, self.metadata if path is self.path else None) as file:
            self.path, self.metadata = path, file.metadata
            yield file


class ParquetSource(TypedSource):
    has_room_for_group = False

    def __init__(self, path: Location, options: ReadOptions, like: "ParquetSource | None" = None) -> None:
        """Open a file. If it has the columns of `like`, it shares their description, as there may be thousands."""
        self.path = path.absolute()
        super().__init__(str(path), options, Access((self.path,), costly=True))
        self.footers: _Footers = like.footers if like else _Footers()
        with open_parquet(self.path) as file:
            self.amend(n_rows=file.metadata.num_rows)
            if not self.n_rows:
                raise EmptyTableError(f"{self.name} has no rows.")
            stored = file.schema_arrow
            if like and like.stored is not None and like.stored.equals(stored) and not like.converter.shapes:
                self.describe_like(like)
            else:
                codes = [i for i in self.named_as_identifiers(stored.names) if pa.types.is_integer(stored[i].type)]
                self.describe_schema(
                    stored, lambda name: next(file.iter_batches(ROWS_WEIGHED, columns=[name]))[0], codes
                )
            self.stored: Any = None if like else stored
            self.find_range_index(stored)
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            self.group_rows: list[int] = [group.num_rows for group in groups]
            self.remote_ranges = list(map(self._ranges, groups)) if isinstance(path, Url) else [()] * len(groups)
            self.constants = tuple(pair for pair in _partition(self.path) if pair[0] not in self.columns.names)
            self.amend(
                label_names=self.schema.label_names + tuple(dict(self.constants)),
                label_types={**self.schema.label_types, **dict.fromkeys(dict(self.constants), NUMBERS)},
            )
            self._choose_reading(groups, self._feature_bytes(stored, groups))

    def _choose_reading(self, groups: list[Any], feature_bytes: float) -> None:
        """Choose between whole row groups and a stream, and count the memory that either needs."""
        largest = max(groups, key=lambda group: group.num_rows)
        labels = set(self.label_fields.values())
        chunks = map(largest.column, range(largest.num_columns if labels else 0))
        label_sizes = [chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in labels]
        label_bytes = 2 * sum(label_sizes) / largest.num_rows + _BYTES_PER_LABEL * len(self.schema.label_names)
        self.batch_row_bytes = int(feature_bytes + label_bytes)
        group_bytes = largest.num_rows * self.batch_row_bytes
        footer = _FOOTER_BYTES_PER_CHUNK * len(groups) * largest.num_columns
        large_groups = group_bytes > MAX_WHOLE_GROUP_BYTES
        sequential = large_groups or self.schema.density is not None or footer > _MAX_SHARED_FOOTER_BYTES
        self.by_column = large_groups and not self.converter.shapes and self.n_features > _MOST_OPEN_COLUMNS
        open_columns = _MOST_THREADS if self.by_column else len(self.feature_fields) if sequential else 1
        pages = min(3 * group_bytes, _BYTES_PER_OPEN_COLUMN * open_columns)
        pages += sum(min(3 * size, _BYTES_PER_OPEN_COLUMN) for size in label_sizes)
        # A list's items are decoded with two levels of two bytes each, which outweighs small items.
        growth = 3 + (1 + 8 // self.dtype.itemsize if self.converter.shapes else 0)
        kept_by_allocator = min(_ALLOCATOR_BYTES, 4 * self.row_bytes * sum(self.group_rows))
        decoded = growth * (_STREAMED_BYTES if sequential else group_bytes)
        self._read(sequential, footer + kept_by_allocator + pages + decoded)

    def _read(self, sequential: bool, read_overhead: int) -> None:
        files = self.access.files
        placement = (
            Placement(True, True, files) if sequential else Placement.in_stretches(self.group_rows, False, files)
        )
        self.amend(sequential=sequential, read_overhead=read_overhead, own_placement=placement)

    def _feature_bytes(self, stored: Any, groups: list[Any]) -> float:
        """Return what the features of a row take as they are decoded. Sets `density` if they stay sparse."""
        field, *others = self.feature_fields
        if others or not is_spark_vector(stored.field(field).type) or self.n_features < _SPARSE_LENGTH:
            return self.row_bytes
        entries = [(leaf_values(group, f"{field}.values."), group.num_rows) for group in groups if group.num_rows]
        self.amend(
            costly=False,  # only dense rows can be cached
            density=sum(count for count, _ in entries) / sum(rows for _, rows in entries) / self.n_features,
            # The footer tells only the mean of each row group.
            peak_density=min(1.0, 2 * max(count / rows for count, rows in entries) / self.n_features),
        )
        return _BYTES_PER_SPARSE_ENTRY * self.schema.peak_density * self.n_features

    def _ranges(self, group: Any) -> Sequence[ByteRange]:
        """Return the bytes of a remote row group's chosen columns, with neighbours joined."""
        assert isinstance(self.path, Url)
        fields = set(self.maker.fields)
        ranges: list[ByteRange] = []
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in fields or chunk.path_in_schema.partition(".")[0] in fields:
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                stop = start + chunk.total_compressed_size
                if ranges and ranges[-1].stop == start:
                    start = ranges.pop().start
                ranges.append(ByteRange(self.path, start, stop))
        return ranges

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._streamed(max_rows) if self.access.sequential else self._by_group(max_rows)

    def for_tasks(self, client: Any, decoder_bytes: int) -> "ParquetSource":
        """With room, let tasks decode large row groups whole and side by side, or else put them together in memory."""
        if not self.access.sequential or self.schema.density is not None:
            return self
        group_bytes = max(self.group_rows) * self.batch_row_bytes
        side_by_side = self.access.read_overhead + 6 * group_bytes
        # Blocks of one group are still in use while the next, perhaps of another file, is decoded.
        in_memory = self.access.read_overhead + 2 * group_bytes
        shares_columns = client is None and self.by_column
        roomy = copy.copy(self)
        if side_by_side <= decoder_bytes and not (shares_columns and len(self.group_rows) == 1):
            roomy._read(False, side_by_side)
        elif in_memory <= decoder_bytes and shares_columns:
            roomy.has_room_for_group = True
            roomy._read(True, in_memory)
        else:
            return self
        return roomy

    def _first_rows(self) -> Iterator[tuple[int, int]]:
        return enumerate(accumulate(self.group_rows[:-1], initial=0))

    def _by_group(self, max_rows: int) -> Iterator[Block]:
        maker = self.maker
        for index, first_row in self._first_rows():
            group = _RowGroup(self.path, index, first_row, maker, self.footers, self.remote_ranges[index])
            yield from group.blocks(even_spans(self.group_rows[index], max_rows))

    def _streamed(self, max_rows: int) -> Iterator[Block]:
        step = max(1, _STREAMED_BYTES // self.batch_row_bytes)
        batches = self._by_columns if self.by_column else self._side_by_side
        with open_parquet(self.path) as file:
            for index, first_row in self._first_rows():
                for batch in batches(file, index, first_row, step):
                    for rows in even_spans(batch.values.shape[0], max_rows):
                        yield LoadedBlock(rows_of(batch, rows))

    def pieces(self) -> Iterator[tuple[int, Any]]:
        with open_parquet(self.path) as file:
            for index, first_row in self._first_rows():
                values = leaf_values(file.metadata.row_group(index), f"{self.feature_fields[0]}.")
                step = max(1, _STREAMED_BYTES * self.group_rows[index] // max(1, values * self.dtype.itemsize))
                for start, piece in _pieces(file, index, self.maker.fields, step):
                    yield first_row + start, piece

    def seems_regular(self) -> bool:
        field = self.feature_fields[0]
        with open_parquet(self.path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if any(leaf_values(group, f"{field}.") != group.num_rows * self.n_features for group in groups):
                return False
        lists = next(self.pieces())[1][field].chunk(0)
        is_tensor = isinstance(lists.type, pa.FixedShapeTensorType)
        return is_tensor or bool((list_lengths(getattr(lists, "storage", lists)) == self.sample_shape[0]).all())

    def _side_by_side(self, file: Any, index: int, first_row: int, step: int) -> Iterator[Batch]:
        maker = self.maker
        for start, piece in _pieces(file, index, maker.fields, step):
            yield maker.batch(piece, first_row + start)

    def _by_columns(self, file: Any, index: int, first_row: int, step: int) -> Iterator[Batch]:
        """Decode a group's columns on a few threads, and lay them end to end in memory or in a scratch file."""
        maker, (height, width) = self.maker, (self.group_rows[index], self.n_features)
        layout = Layout(Path(), 0, (height, width), self.dtype, fortran_strides((height, width), self.dtype))
        held = np.empty(height * width if self.has_room_for_group else 0, self.dtype)

        def copy_columns(columns: slice) -> None:
            with open_parquet(self.path, file.metadata) as own:
                for position in range(columns.start, columns.stop):
                    for start, piece in _pieces(own, index, [self.feature_fields[position]], _STREAMED_BYTES // 32):
                        place, at = counted_from(first_row + start, maker.place), position * height + start
                        values = self.converter.column_values(position, piece[0].chunk(0), place)
                        if scratch:
                            scratch.write(at, values)
                        else:
                            held[at : at + len(values)] = values[:, 0]

        def rows_of_group(rows: slice) -> Array:
            if not scratch:
                return held.reshape(width, height).T[rows]
            with scratch.opened() as columns:
                return layout.read_from(columns, rows, slice(0, width))

        with nullcontext() if self.has_room_for_group else closing(ScratchArray(self.dtype)) as scratch:
            threads = min(pa.cpu_count(), _MOST_THREADS)
            list(prefetch(copy_columns, even_spans(width, min(_COLUMNS_OF_A_TASK, -(-width // threads))), threads))
            for start, piece in _pieces(file, index, list(self.label_fields.values()), step):
                yield Batch(rows_of_group(slice(start, start + len(piece))), maker.labels(piece, first_row + start))


def leaf_values(group: Any, prefix: str) -> int:
    """Count the values that a row group has in the nested column whose path begins so."""
    chunks = map(group.column, range(group.num_columns))
    return sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(prefix))


def _pieces(file: Any, group: int, fields: Sequence[str], step: int) -> Iterator[tuple[int, Any]]:
    """Yield some columns of a row group, as tables of up to `step` rows, each after the number of rows before it."""
    start = 0
    for piece in file.iter_batches(step, [group], fields, use_threads=False):
        yield start, pa.Table.from_batches([piece])
        start += len(piece)


def _partition(path: Location) -> list[tuple[str, str]]:
    """Return the columns that a partitioned table keeps in the names of its folders, as in year=2024/0.parquet."""
    pairs = takewhile(all, (folder.name.partition("=") for folder in path.parents))
    return [(unquote(key), unquote(value)) for key, _, value in pairs][::-1]


@contextmanager
def open_parquet(path: Location, metadata: Any = None) -> Iterator[Any]:
    # Arrow reads a file of its own without the interpreter lock.
    with reading(str(path)), path.open("rb") if isinstance(path, Url) else pa.OSFile(os.fsencode(path)) as file:
        yield parquet.ParquetFile(
            file, metadata=metadata, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )


class _RowGroup(SharedRows):
    def __init__(
        self,
        path: Location,
        index: int,
        first_row: int,
        maker: BatchMaker,
        footers: _Footers,
        ranges: Sequence[ByteRange] = (),
    ) -> None:
        super().__init__()
        self.path = path
        self.index = index
        self.first_row = first_row
        self.maker = maker
        self.footers = footers
        self.ranges = ranges

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroup, (self.path, self.index, self.first_row, self.maker, self.footers)

    def decode(self) -> Batch:
        with self.footers.open(self.path) as file:
            table = file.read_row_group(self.index, self.maker.fields, use_threads=False)
            return self.maker.batch(table, self.first_row)

    def remote_ranges(self) -> Sequence[ByteRange]:
        return self.ranges
