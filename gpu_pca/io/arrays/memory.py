"""NumPy and CuPy arrays that the caller holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_pca.arrays import Array, DType, gpu_of, lazy_spans
from gpu_pca.gpus import on_gpu
from gpu_pca.io.arrays.encoding import Encoding
from gpu_pca.io.options import AS_STORED, ReadOptions
from gpu_pca.io.source import Access, Batch, Block, Schema, Source, fingerprint_of_values
from gpu_pca.io.tables import open_frame


class ArraySource(Source):
    def __init__(self, array: Array, name: str = "the array", options: ReadOptions = AS_STORED, **labels: Any) -> None:
        """`labels` are more fields of the schema."""
        gpu = gpu_of(array)
        self.array = np.asarray(array) if gpu is None and not np.ma.is_masked(array) else array
        schema = Schema.of_array(name, array.shape, array.dtype, options=options, **labels)
        # Flattening other layouts would copy the whole array, so they are flattened block by block.
        is_flat = array.ndim == 2 or self.array[:1].flags.c_contiguous
        super().__init__(schema, Access(has_panels=is_flat, in_memory=is_flat and schema.dtype == array.dtype, gpu=gpu))
        if np.ma.is_masked(array):
            self.amend(encoding=Encoding(), in_memory=False)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in lazy_spans(len(self.array), max_rows):
            yield _View(self.array[rows], rows.stop - rows.start, self.dtype)

    def panel(self, columns: slice) -> Block:
        flat = self.array.reshape(len(self.array), self.n_features)
        return _View(flat[:, columns], columns.stop - columns.start, self.dtype)

    def fingerprint(self) -> dict[str, str]:
        return fingerprint_of_values(self)


class FrameValues(ArraySource):
    """A pandas frame that is no more than an array with labels. A table's work for each column may outlast its fit."""

    def __init__(self, frame: Any, values: Array, options: ReadOptions, labels: dict[str, Any]) -> None:
        super().__init__(values, "the data frame", options, **labels)
        self.frame = frame

    @classmethod
    def of(cls, frame: Any, options: ReadOptions) -> "FrameValues | None":
        from gpu_pca.io.tables.frames import plain_labels, plain_values

        if options.gaps or (labels := plain_labels(frame)) is None or (values := plain_values(frame)) is None:
            return None
        return cls(frame, values, options, labels)

    def for_faults(self) -> Source:
        return open_frame(self.frame, self.schema.options)


class _View(Block):
    def __init__(self, view: Array, size: int, dtype: DType) -> None:
        self.view = view
        self.size = size
        self.dtype = dtype

    def read(self) -> Batch:
        with on_gpu(gpu_of(self.view)):
            return Batch(self.view.reshape(len(self.view), -1).astype(self.dtype, copy=False))
