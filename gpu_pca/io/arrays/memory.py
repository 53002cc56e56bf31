"""NumPy and CuPy arrays that the caller holds."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from gpu_pca.arrays import Array, DType, gpu_of, lazy_spans, to_host
from gpu_pca.gpus import on_gpu
from gpu_pca.io.arrays.encoding import Encoding
from gpu_pca.io.options import AS_STORED, ReadOptions
from gpu_pca.io.source import Access, Batch, Block, Schema, Source
from gpu_pca.sizes import MIB


class ArraySource(Source):
    def __init__(self, array: Array, name: str = "the array", options: ReadOptions = AS_STORED) -> None:
        gpu = gpu_of(array)
        self.array = np.asarray(array) if gpu is None and not np.ma.is_masked(array) else array
        schema = Schema.of_array(name, array.shape, array.dtype, options=options)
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


def fingerprint_of_values(source: Source) -> dict[str, str]:
    """Hash all the rows, where no file's size and time can stand for them."""
    blocks = source.blocks(max(1, 4 * MIB // source.row_bytes))
    return fingerprint_of((block.read().values for block in blocks), source.name)


def fingerprint_of(arrays: Iterable[Array], name: str) -> dict[str, str]:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(to_host(array)).data)
        if np.ma.is_masked(array):
            digest.update(np.ascontiguousarray(array.mask).data)
    return {f"the values of {name}": digest.hexdigest()}


class _View(Block):
    def __init__(self, view: Array, size: int, dtype: DType) -> None:
        self.view = view
        self.size = size
        self.dtype = dtype

    def read(self) -> Batch:
        with on_gpu(gpu_of(self.view)):
            return Batch(self.view.reshape(len(self.view), -1).astype(self.dtype, copy=False))
