"""SciPy's and CuPy's sparse matrices."""

import hashlib
from collections.abc import Iterator

import numpy as np

from gpu_pca.arrays import Array, DType, is_on_gpu, spans, to_host
from gpu_pca.sources.base import Batch, Block, Source, checked_dtype, checked_shape


class SparseSource(Source):
    """Blocks are CSR matrices. Another format is converted once, which copies its stored entries."""

    has_panels = True

    def __init__(self, matrix: Array, name: str = "the sparse matrix") -> None:
        self.name = name
        self.sample_shape = checked_shape(matrix.shape, name)
        self.dtype = checked_dtype(matrix.dtype, name)
        self.matrix = matrix.tocsr()
        self.n_rows = matrix.shape[0]
        self.density = self.matrix.nnz / max(1, matrix.shape[0] * self.n_features)
        self.gpu = self.matrix.data.device.id if is_on_gpu(matrix) else None

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(self.matrix.shape[0], max_rows):
            yield _Slice(self.matrix, (rows, slice(None)), rows.stop - rows.start, self.dtype)

    def panel(self, columns: slice) -> Block:
        return _Slice(self.matrix, (slice(None), columns), columns.stop - columns.start, self.dtype)

    def fingerprint(self) -> dict[str, str]:
        digest = hashlib.sha256()
        for part in (self.matrix.indptr, self.matrix.indices, self.matrix.data):
            digest.update(np.ascontiguousarray(to_host(part)).data)
        return {f"the values of {self.name}": digest.hexdigest()}


class _Slice(Block):
    def __init__(self, matrix: Array, window: tuple[slice, slice], size: int, dtype: DType) -> None:
        self.matrix, self.window, self.size, self.dtype = matrix, window, size, dtype

    def __reduce__(self) -> tuple[type["_Slice"], tuple[object, ...]]:
        # A worker gets the slice, not the matrix.
        return _Slice, (self.matrix[self.window], (slice(None), slice(None)), self.size, self.dtype)

    def read(self) -> Batch:
        part = self.matrix[self.window]
        if not part.has_canonical_format:
            part = part.copy()  # a slice of everything may share the caller's arrays
            part.sum_duplicates()
        return Batch(part if part.dtype == self.dtype else part.astype(self.dtype))
