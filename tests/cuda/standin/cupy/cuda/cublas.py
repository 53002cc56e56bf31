"""cuBLAS by its documentation: column-major, with C int sizes, host scalars and int8 alignment rules."""

import ctypes

import numpy as np

from cupy._card import card, thread

INVALID_VALUE, NOT_SUPPORTED = 7, 15
_DATA_TYPES = {0: np.float32, 1: np.float64, 3: np.int8, 10: np.int32}
# The operands' type, the result's, and the compute type.
_COMBINATIONS = {(0, 0, 68), (1, 1, 70), (3, 10, 72)}


class CUBLASError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__({7: "CUBLAS_STATUS_INVALID_VALUE", 15: "CUBLAS_STATUS_NOT_SUPPORTED"}[status])


def create():
    return 1000 + thread.device


def gemmEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    B,
    Btype,
    ldb,
    beta,
    C,
    Ctype,
    ldc,
    computeType,
    algo,
):
    if Atype != Btype or (Atype, Ctype, computeType) not in _COMBINATIONS or algo != -1:
        raise CUBLASError(NOT_SUPPORTED)
    # The rules for tensor cores, not the looser ones under which cuBLAS merely gives an answer.
    if Atype == 3 and ((transa, transb) != (1, 0) or any(x % 16 for x in (A, B, C, lda, ldb, m, k)) or ldc % 4):
        raise CUBLASError(NOT_SUPPORTED)
    card.counts[f"gemm {np.dtype(_DATA_TYPES[Atype])}"] += m * n * k
    left = _matrix(A, _DATA_TYPES[Atype], m, k, lda, transa)
    right = _matrix(B, _DATA_TYPES[Btype], k, n, ldb, transb)
    _update(handle, left, right, _matrix(C, _DATA_TYPES[Ctype], m, n, ldc, 0), alpha, beta, True)


def ssyrk(handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
    _syrk(np.float32, handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc)


def dsyrk(handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
    _syrk(np.float64, handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc)


def _syrk(dtype, handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
    card.counts[f"syrk {np.dtype(dtype)}"] += n * n * k // 2
    factor, lower = _matrix(A, dtype, n, k, lda, trans), np.tri(n, dtype=bool)
    _update(handle, factor, factor.T, _matrix(C, dtype, n, n, ldc, 0), alpha, beta, lower.T if uplo else lower)


def _matrix(address, dtype, rows, columns, leading, transposed):
    """op(X), of `rows` by `columns`."""
    if transposed:
        return _matrix(address, dtype, columns, rows, leading, 0).T
    if not all(0 < size < 2**31 for size in (rows, columns, leading)) or leading < rows:
        raise CUBLASError(INVALID_VALUE)
    allocation, item = address.allocation, np.dtype(dtype).itemsize
    allocation.use()
    # NumPy refuses a matrix that reaches past the allocation.
    return np.ndarray((rows, columns), dtype, allocation.bytes, address - allocation.address, (item, item * leading))


def _update(handle, left, right, out, alpha, beta, where):
    assert handle == create(), "the handle belongs to another device"
    alpha, beta = (np.frombuffer(ctypes.string_at(x, out.itemsize), out.dtype)[0] for x in (alpha, beta))
    if out.dtype == np.int32 and not {alpha, beta} <= {0, 1}:
        raise CUBLASError(NOT_SUPPORTED)
    with np.errstate(all="ignore"):
        if out.dtype == np.int32:  # which wraps
            product = (left.astype(float) @ right.astype(float)).astype(np.int64).astype(np.int32)
        elif out.size <= 16:  # term by term, as a GPU thread adds; too slow for larger results
            product = np.cumsum(left[:, None, :] * right.T[None, :, :], axis=2)[:, :, -1]
        else:
            product = left @ right
        np.copyto(out, alpha * product + beta * out if beta else alpha * product, where=where)
