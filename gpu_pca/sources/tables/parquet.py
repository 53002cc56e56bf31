"""A Parquet file: plain columns, or a column of lists."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_pca.arrays import even_spans
from gpu_pca.errors import require
from gpu_pca.sizes import MIB
from gpu_pca.sources.base import Batch, Block, LoadedBlock, ReadOptions
from gpu_pca.sources.reading import reading
from gpu_pca.sources.tables.arrow import Decoder, TypedSource
from gpu_pca.sources.tables.columns import rows_of

# A row group can only be decoded from its start. Up to this size, tasks decode whole groups side by
# side; a file with larger ones is streamed in order.
MAX_WHOLE_GROUP_BYTES = 16 * MIB
_STREAMED_BYTES = 4 * MIB
# While streaming, each column holds a page as stored and unpacked, and its dictionary.
_BYTES_PER_OPEN_COLUMN = 4 * MIB
_BYTES_PER_LABEL = 64
_ALLOCATOR_BYTES = 48 * MIB
# The group that each thread decoded last.
_latest = threading.local()


class ParquetSource(TypedSource):
    costly = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.name, self.options = str(path), options
        self.path = path.absolute()
        self.files = (self.path,)
        with _opened(self.path) as file:
            self.n_rows = file.metadata.num_rows
            self.describe_schema(file.schema_arrow, lambda field: next(file.iter_batches(1, columns=[field]))[0])
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            self.group_rows: list[int] = [group.num_rows for group in groups]
            largest = max(groups, key=lambda group: group.num_rows, default=None)
            label_bytes = self._stored_label_bytes(largest) / max(1, *self.group_rows, 1)
        self.batch_row_bytes = int(self.row_bytes + 2 * label_bytes + _BYTES_PER_LABEL * len(self.label_names))
        group_bytes = max(self.group_rows, default=0) * self.batch_row_bytes
        self.sequential = group_bytes > MAX_WHOLE_GROUP_BYTES
        pages = min(3 * group_bytes, _BYTES_PER_OPEN_COLUMN * len(self.decoder.fields))
        # A list's items are decoded with two levels of two bytes each, which outweighs small items.
        growth = 4 + (8 // self.dtype.itemsize if max(self.decoder.widths) > 1 else 0)
        kept_by_allocator = min(_ALLOCATOR_BYTES, 4 * self.row_bytes * sum(self.group_rows))
        self.read_overhead = kept_by_allocator + pages + growth * (_STREAMED_BYTES if self.sequential else group_bytes)

    def _stored_label_bytes(self, group: Any) -> int:
        labels = self.decoder.fields[len(self.decoder.widths) :]
        chunks = (group.column(i) for i in range(group.num_columns if group and labels else 0))
        return sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in labels)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._streamed(max_rows) if self.sequential else self._by_group(max_rows)

    def _by_group(self, max_rows: int) -> Iterator[Block]:
        # The footer grows with the number of groups, so they share one reading of it.
        with _opened(self.path) as file:
            first_row, metadata = 0, file.metadata
        for index, n_rows in enumerate(self.group_rows):
            group = _RowGroup(self.path, index, first_row, self.decoder, metadata)
            yield from (_GroupRows(group, rows) for rows in even_spans(n_rows, max_rows))
            first_row += n_rows

    def _streamed(self, max_rows: int) -> Iterator[Block]:
        import pyarrow as pa

        first_row, step = 0, max(1, _STREAMED_BYTES // self.batch_row_bytes)
        with _opened(self.path) as file:
            for index in range(len(self.group_rows)):
                for piece in file.iter_batches(step, [index], self.decoder.fields, use_threads=False):
                    batch = self.decoder.decode(pa.table(piece), first_row)
                    yield from (LoadedBlock(rows_of(batch, rows)) for rows in even_spans(len(piece), max_rows))
                    first_row += len(piece)


def count_rows(path: Path) -> int:
    with _opened(path) as file:
        return int(file.metadata.num_rows)


@contextmanager
def _opened(path: Path, metadata: Any = None) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "tables", f"Reading {path}")
    with reading(str(path)), path.open("rb") as file:
        yield parquet.ParquetFile(
            file, metadata=metadata, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )


class _RowGroup:
    """Decodes once for all the blocks that share it, and lets go when each has had its rows."""

    def __init__(self, path: Path, index: int, first_row: int, decoder: Decoder, metadata: Any = None) -> None:
        self.path, self.index, self.first_row, self.decoder = path, index, first_row, decoder
        self.metadata = metadata
        self.lock = threading.Lock()
        self.batch: Batch | None = None
        self.rows_left = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroup, (self.path, self.index, self.first_row, self.decoder)

    def take(self, rows: slice) -> Batch:
        with self.lock:
            batch = self.batch = self.batch or self._decode()
            self.rows_left -= rows.stop - rows.start
            if self.rows_left <= 0:
                self.batch = None
        return rows_of(batch, rows)

    def _decode(self) -> Batch:
        # A sampling pass reads only some blocks of a group, and must not keep every group that it touched.
        if previous := getattr(_latest, "group", lambda: None)():
            previous.batch = None
        _latest.group = weakref.ref(self)
        with _opened(self.path, self.metadata) as file:
            table = file.read_row_group(self.index, self.decoder.fields, use_threads=False)
            self.metadata, self.rows_left = None, len(table)
            return self.decoder.decode(table, self.first_row)


class _GroupRows(Block):
    def __init__(self, group: _RowGroup, rows: slice) -> None:
        self.group, self.rows, self.size = group, rows, rows.stop - rows.start

    def read(self) -> Batch:
        return self.group.take(self.rows)

    def locate(self, row: int) -> str:
        return self.group.decoder.place(self.group.first_row + self.rows.start + row)
