"""SciPy's and CuPy's sparse matrices."""

import hashlib
from collections.abc import Iterator

import numpy as np

from gpu_pca.arrays import Array, gpu_of, spans, to_host
from gpu_pca.gpus import on_gpu
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source

_RUN = 256


class SparseSource(Source):
    """Blocks are CSR matrices. Another format is converted once, which copies its stored entries."""

    def __init__(self, matrix: Array, name: str = "the sparse matrix") -> None:
        super().__init__(Schema.of_array(name, matrix.shape, matrix.dtype), Access(has_panels=True, gpu=gpu_of(matrix)))
        with on_gpu(self.access.gpu):
            self.matrix = matrix.tocsr()
        self.amend(density=self.matrix.nnz / max(1, matrix.shape[0] * self.n_features))
        self._pointers = to_host(self.matrix.indptr)  # so that cutting a block needs no wait for a GPU
        edges = self._pointers[::_RUN]
        densest = np.diff(edges, append=self.matrix.nnz).max() / (max(1, min(_RUN, matrix.shape[0])) * self.n_features)
        self.amend(peak_density=float(densest))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(self.matrix.shape[0], max_rows):
            yield _Slice(self, rows, None)

    def panel(self, columns: slice) -> Block:
        return _Slice(self, slice(None), columns)

    def band(self, rows: slice) -> Array:
        """Rows as views. SciPy's own slicing copies entry by entry, at a third of the cost of a Krylov step."""
        matrix, start = self.matrix, self._pointers[rows.start]
        entries = slice(start, self._pointers[rows.stop])
        band = type(matrix)((rows.stop - rows.start, matrix.shape[1]), dtype=matrix.dtype)
        band.data, band.indices = matrix.data[entries], matrix.indices[entries]
        band.indptr = matrix.indptr[rows.start : rows.stop + 1] - start
        if (
            self.access.gpu is not None and matrix.has_canonical_format
        ):  # CuPy remembers it, and waits only the first time
            band.has_canonical_format = True
        return band

    def fingerprint(self) -> dict[str, str]:
        digest = hashlib.sha256()
        for part in (self.matrix.indptr, self.matrix.indices, self.matrix.data):
            digest.update(np.ascontiguousarray(to_host(part)).data)
        return {f"the values of {self.name}": digest.hexdigest()}


class _Slice(Block):
    def __init__(self, source: SparseSource, rows: slice, columns: slice | None) -> None:
        self.source, self.rows, self.columns = source, rows, columns
        self.size = rows.stop - rows.start if columns is None else columns.stop - columns.start

    def __reduce__(self) -> tuple[type[LoadedBlock], tuple[Batch, int]]:
        # A worker gets the slice, not the matrix.
        return LoadedBlock, (self.read(), self.size)

    def read(self) -> Batch:
        source = self.source
        with on_gpu(source.access.gpu):
            part = source.band(self.rows) if self.columns is None else source.matrix[:, self.columns]
            if not part.has_canonical_format:
                part = part.copy()  # it shares the caller's arrays
                part.sum_duplicates()
            return Batch(part if part.dtype == source.dtype else part.astype(source.dtype))
