"""The rows that every contender is given, in one file, and their variances in float64."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from gpu_pca.arrays import Array, DType, spans, to_host
from gpu_pca.io.source import Source, refusal_of, with_origins
from gpu_pca.scratch import writing_scratch
from gpu_pca.sizes import MIB

# The reference is an SVD up to this n·d·min(n, d), and has all eigenvalues of a square matrix up to this order.
SVD_WORK, ALL_EIGENVALUES = 2e9, 3000
# Below these shares of the largest variance, float64 does not give five digits: by an SVD, and by a squared matrix.
SVD_FLOOR, SQUARED_FLOOR = 1e-20, 1e-9
_NO_GAPS = "The peers take no gaps. Drop them, or fill them with `gpu-pca impute`."


@dataclass(frozen=True)
class Workload:
    """Rows in a .npy file, or sparse ones in a .npz file. Indexing reads a part, and keeps no page of the file."""

    about: str
    path: Path
    shape: tuple[int, int]
    dtype: DType

    ndim = 2

    @classmethod
    def of(cls, about: str, path: Path) -> "Workload":
        rows = scipy.sparse.load_npz(path) if path.suffix == ".npz" else np.load(path, mmap_mode="r")
        return cls(about, path, rows.shape, rows.dtype)

    @property
    def is_sparse(self) -> bool:
        return self.path.suffix == ".npz"

    def read(self) -> Array:
        return scipy.sparse.load_npz(self.path) if self.is_sparse else np.load(self.path)

    def __getitem__(self, part: Any) -> Array:
        return np.array(np.load(self.path, mmap_mode="r")[part])


def save_rows(source: Source, folder: Path) -> Path:
    """Write the rows of a source into the folder, and return their file."""

    def parts() -> Iterator[Array]:
        for block, origin in with_origins(source, max(1, 16 * MIB // source.row_bytes)):
            batch = block.read()
            if refusal := refusal_of(batch, origin, source.schema, remedy=_NO_GAPS):
                raise refusal
            yield to_host(batch.values)

    if source.schema.density is not None:
        scipy.sparse.save_npz(folder / "rows.npz", scipy.sparse.vstack(list(parts()), format="csr"), compressed=False)
        return folder / "rows.npz"
    with (folder / "rows.npy").open("wb") as file:
        header, n = {"descr": source.dtype.str, "fortran_order": False, "shape": (0, source.n_features)}, 0
        np.lib.format.write_array_header_1_0(file, header)  # NumPy leaves room in it for any number of rows
        for part in parts():
            with writing_scratch():
                file.write(part.tobytes())
            n += len(part)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (n, source.n_features)})
    return folder / "rows.npy"


def embedding_like(shape: tuple[int, int]) -> Array:
    """Make float32 rows with variances 1/i along random directions, and means from N(0, 1)."""
    rng, (n, d) = np.random.default_rng(0), shape
    mixing = (np.linalg.qr(rng.standard_normal((d, d)))[0] / np.sqrt(np.arange(1, d + 1))[:, None]).astype("f4")
    X = rng.standard_normal(shape, dtype=np.float32)
    for rows in spans(n, 8192):
        X[rows] = X[rows] @ mixing
    return np.add(X, rng.standard_normal(d, dtype=np.float32), out=X)


def float64_variances(X: Array, k: int) -> Array:
    """Return the leading variances by LAPACK or ARPACK, without our solvers. Those that float64 cannot give are 0."""
    n, d = X.shape
    if n * d * min(n, d) <= SVD_WORK:
        rows = X.toarray().astype(float) if scipy.sparse.issparse(X) else X[:].astype(float)
        values, floor = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False) ** 2, SVD_FLOOR
    else:
        values, floor = _scatter_eigenvalues(X, k), SQUARED_FLOOR
    return np.where(values > floor * values[0], values, 0)[:k] / (n - 1)


def _scatter_eigenvalues(X: Array, k: int) -> Array:
    """Return at least k of them, the largest first."""
    (n, d), side = X.shape, min(X.shape)
    is_sparse, is_small = scipy.sparse.issparse(X), side <= max(ALL_EIGENVALUES, 4 * k)
    if is_sparse and not is_small:
        X = X.astype(float)
        mean: Array = np.asarray(X.mean(axis=0)).ravel()
        matrix = LinearOperator((d, d), lambda v: X.T @ (X @ v - mean @ v), dtype=float)
    else:

        def dense(part: Array) -> Array:
            return (part.toarray() if is_sparse else part).astype(float)

        matrix = np.zeros((side, side))
        mean = sum(dense(X[rows]).sum(axis=0) for rows in spans(n if n >= d else 0, 4096)) / n
        for run in spans(max(n, d), 4096):
            part = dense(X[run]) if n >= d else dense(X[:, run]).T
            part -= mean if n >= d else part.mean(axis=1, keepdims=True)
            matrix += part.T @ part
    values = np.linalg.eigvalsh(matrix) if is_small else eigsh(matrix, k, which="LA", tol=1e-10)[0]
    return np.sort(values)[::-1]
