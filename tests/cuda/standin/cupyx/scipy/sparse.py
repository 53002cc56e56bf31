"""CSR matrices on the device, and their transposes."""

import cupy
import scipy.sparse
from cupy._array import lifted


class spmatrix:
    __array_priority__ = 101
    ndim = 2

    def __init__(self, arg1, shape=None):
        if scipy.sparse.issparse(arg1):
            matrix = arg1.asformat(self.format)
            arg1, shape = map(cupy.asarray, (matrix.data, matrix.indices, matrix.indptr)), matrix.shape
        self.data, self.indices, self.indptr = arg1
        self.shape, self.dtype, self.nnz = shape, self.data.dtype, self.data.size
        if self.dtype.char not in "?fd":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    def _host(self):
        parts = lifted(lambda *parts: dict(enumerate(parts)), "")(self.data, self.indices, self.indptr)
        return getattr(scipy.sparse, f"{self.format}_matrix")(tuple(parts.values()), self.shape)

    def get(self):
        parts = (self.data.get(), self.indices.get(), self.indptr.get())
        return getattr(scipy.sparse, f"{self.format}_matrix")(parts, self.shape)

    def astype(self, t):
        return type(self)((self.data.astype(t), self.indices.copy(), self.indptr.copy()), self.shape)

    @property
    def T(self):
        other = csc_matrix if self.format == "csr" else csr_matrix
        return other((self.data, self.indices, self.indptr), self.shape[::-1])

    def toarray(self):
        return cupy._array.stored(self._host().toarray())

    def __getitem__(self, index):
        cupy._card.card.wait()
        index = tuple(map(_on_host, index)) if isinstance(index, tuple) else _on_host(index)
        return type(self)(self._host()[index])

    def __matmul__(self, other):
        return lifted(self._host().__matmul__, "")(other)

    def __len__(self):
        raise TypeError("sparse matrix length is ambiguous; use getnnz() or shape[0]")


class csr_matrix(spmatrix):
    format = "csr"


class csc_matrix(spmatrix):
    format = "csc"


def _on_host(index):
    return index.get() if isinstance(index, cupy.ndarray) else index


def issparse(x):
    return isinstance(x, spmatrix)


def vstack(blocks, format=None):
    return csr_matrix(scipy.sparse.vstack([block._host() for block in blocks], format=format))
