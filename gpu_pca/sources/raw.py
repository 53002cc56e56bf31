"""An uncompressed array at an offset in a file: what .npy and IDX files, and the scratch cache, come down to.

Files are read, never mapped: mapped pages would count towards the process's resident memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpu_pca.arrays import Array, DType, spans
from gpu_pca.errors import InputError
from gpu_pca.sources.base import Batch, Block, Source, checked_dtype, checked_shape


@dataclass(frozen=True)
class Layout:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: DType
    fortran: bool = False

    def read(self, rows: slice, columns: slice) -> Array:
        """A window of the array, whose trailing axes are flattened in C order."""
        n, sample = self.shape[0], self.shape[1:]
        if not self.fortran:
            return self._read_runs(range(rows.start, rows.stop), math.prod(sample), columns)
        indices = np.unravel_index(np.arange(columns.start, columns.stop), sample)
        return self._read_runs(np.ravel_multi_index(indices, sample, order="F").tolist(), n, rows).T

    def _read_runs(self, lines: range | list[int], line_length: int, run: slice) -> Array:
        """The same run of items from each of some lines, as stored."""
        out = np.empty((len(lines), run.stop - run.start), self.dtype)
        adjacent = isinstance(lines, range) and out.shape[1] == line_length
        targets = out.view(np.uint8).reshape(1, -1) if adjacent else out.view(np.uint8)
        with self.path.open("rb", buffering=1024) as file:
            for line, target in zip(lines, targets, strict=False):
                file.seek(self.offset + (line * line_length + run.start) * self.dtype.itemsize)
                if file.readinto(target) != target.size:
                    raise InputError(
                        f"{self.path} became shorter while it was being read. Run the job again."
                    )
        return out


class RawSource(Source):
    has_panels = True

    def __init__(self, layout: Layout, name: str | None = None) -> None:
        self.layout = layout
        self.name = name or str(layout.path)
        self.files = (layout.path,)
        self.dtype = checked_dtype(layout.dtype, self.name)
        self.sample_shape = checked_shape(layout.shape, self.name)
        self.n_rows = layout.shape[0]
        needed = layout.offset + math.prod(layout.shape) * layout.dtype.itemsize
        if (present := layout.path.stat().st_size) < needed:
            raise InputError(
                f"{self.name} is cut short: its header calls for {needed:,} bytes and it has {present:,}. "
                "Copy or write it again."
            )

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(self.layout.shape[0], max_rows):
            yield _Window(self, rows, slice(0, self.n_features), rows.stop - rows.start)

    def panel(self, columns: slice) -> Block:
        return _Window(self, slice(0, self.n_rows), columns, columns.stop - columns.start)


class _Window(Block):
    def __init__(self, source: RawSource, rows: slice, columns: slice, size: int) -> None:
        self.source, self.rows, self.columns, self.size = source, rows, columns, size

    def read(self) -> Batch:
        return Batch(self.source.layout.read(self.rows, self.columns).astype(self.source.dtype, copy=False))

    def locate(self, row: int) -> str:
        return f"row {self.rows.start + row} (counting from 0) of {self.source.name}"
