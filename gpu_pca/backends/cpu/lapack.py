"""A dense eigen-solve in LAPACK's three stages, so that no work is spent on vectors that are not wanted."""

import numpy as np
from scipy.linalg import eigh_tridiagonal, lapack

from gpu_pca.arrays import Array

# One at a time, a vector of the tridiagonal matrix takes about this many times as long as when all are found together.
SINGLE_VECTOR_COST = 6
# A bound on LAPACK's block size, for its work space.
_BLOCK = 64


def staged_eigh(matrix: Array, count: int, reach: float) -> tuple[Array, Array]:
    """Solve as `Backend.leading_eigh`, for an order of at least 2."""
    order = len(matrix)
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(matrix.T, lower=True, lwork=_BLOCK * order)
    found = 0
    if SINGLE_VECTOR_COST * count <= order:
        found, values, vectors, failure = lapack.dstemr(
            diagonal, np.append(beside, 0), 2, 0, 0, order - count + 1, order
        )
        found = found if found == count and not failure else 0  # it can come back short on a cluster of equal values
    if not found:
        found, (values, vectors) = order, eigh_tridiagonal(diagonal, beside, check_finite=False)
    values = values[:found][::-1].copy()
    if reach:
        count = min(count, int(np.searchsorted(values.clip(0).cumsum(), reach, side="right")) + 1)
    rows = vectors.T[found - count : found][::-1].copy()
    turned, _, _ = lapack.dormqr("L", "N", reflectors[1:, :-1], scales, rows.T[1:], _BLOCK * (count + _BLOCK + 1))
    rows[:, 1:] = turned.T
    return values, rows
