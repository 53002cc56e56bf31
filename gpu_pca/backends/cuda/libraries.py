"""cuBLAS and cuSOLVER, called directly: on views, in place, and whatever CUPY_TF32 says.

cuBLAS is column-major and sees the transpose of a row-major matrix, so out = L·R is put as outᵀ = Rᵀ·Lᵀ.

`cupy.linalg.eigh` either ignores a failure or checks for one with a reduction that takes seconds to compile. Nor does
it tell which orders are too large before it is given the matrix.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, cusolver

from gpu_pca.arrays import DOUBLE, HALF, SINGLE, Array
from gpu_pca.backends.cuda.memory import strides
from gpu_pca.backends.cuda.paths import PlainProducts

OP_N, OP_T = 0, 1
FILL_UPPER = 1
DEFAULT_ALGORITHM = -1
LARGEST_INT = 2**31 - 1
# By the operands' dtype: cudaDataType of the operands and of the result, and cublasComputeType_t.
TYPES = {np.dtype(np.int8): (3, 10, 72), HALF: (2, 0, 68), SINGLE: (0, 0, 68), DOUBLE: (1, 1, 70)}
# The values of alpha and beta, which cuBLAS reads through pointers in the result's type.
SCALARS = {dtype: np.array([-1, 0, 1], dtype) for dtype in (np.dtype(np.int32), SINGLE, DOUBLE)}
# Up to this order a triangle has too few tiles to fill a card, whereas GEMM can share out the summed axis.
LARGEST_GEMM_ORDER = 512

WITH_VECTORS = 1
FLOAT64 = 1
# Every release takes the first of these orders, and no card has the memory for the last.
DOUBTFUL_ORDERS = range(1 << 14, 1 << 18)


class CublasProducts(PlainProducts):
    """For the device that is current when it is made.

    The handle is our own and lasts as long as the process. CuPy's is made anew for each thread, and other
    code may have changed its math mode.
    """

    def __init__(self) -> None:
        self._handle = cublas.create()
        self._lock = threading.Lock()

    def gemm(self, left: Array, right: Array, out: Array, beta: int, alpha: int = 1) -> None:
        left, left_op, left_leading = _operand(left)
        right, right_op, right_leading = _operand(right)
        operands, result, compute = TYPES[left.dtype]
        with self._lock:
            cublas.gemmEx(
                *(self._handle, right_op, left_op, out.shape[1], out.shape[0], left.shape[1]),
                *(_pointer(alpha, out), right.data.ptr, operands, right_leading),
                *(left.data.ptr, operands, left_leading),
                *(_pointer(beta, out), out.data.ptr, result, _leading(out), compute, DEFAULT_ALGORITHM),
            )

    def syrk(self, terms: Array, out: Array, beta: int, alpha: int = 1) -> None:
        if len(out) <= LARGEST_GEMM_ORDER:
            self.gemm(terms.T, terms, out, beta, alpha)
            return
        terms, op, leading = _operand(terms)
        with self._lock:
            (cublas.ssyrk if terms.dtype == SINGLE else cublas.dsyrk)(
                *(self._handle, FILL_UPPER, op, len(out), len(terms)),
                *(_pointer(alpha, out), terms.data.ptr, leading),
                *(_pointer(beta, out), out.data.ptr, _leading(out)),
            )

    def add_stacked(self, terms: Array, out: Array) -> None:
        terms, op, leading = _operand(terms)
        count, order, _ = out.shape
        depth = len(terms) // count
        kind, _, compute = TYPES[terms.dtype]
        operand = (terms.data.ptr, kind, leading, depth * (leading if op == OP_N else 1))
        with self._lock:
            cublas.gemmStridedBatchedEx(
                *(self._handle, op, OP_T if op == OP_N else OP_N, order, order, depth),
                *(_pointer(1, out), *operand, *operand),
                *(_pointer(1, out), out.data.ptr, kind, order, order * order, count, compute, DEFAULT_ALGORITHM),
            )


def _leading(matrix: Array) -> int | None:
    """Return the leading dimension of a matrix with contiguous rows; None for any other."""
    rows, columns = matrix.shape
    row_stride, column_stride = strides(matrix)
    leading = row_stride if rows > 1 else columns
    return leading if (columns == 1 or column_stride == 1) and columns <= leading <= LARGEST_INT else None


def _operand(matrix: Array) -> tuple[Array, int, int]:
    """Return the matrix, copied if cuBLAS cannot address it; the operation that gives its transpose; its stride."""
    if leading := _leading(matrix):
        return matrix, OP_N, leading
    if leading := _leading(matrix.T):
        return matrix, OP_T, leading
    return cupy.ascontiguousarray(matrix), OP_N, matrix.shape[1]


def _pointer(scalar: int, out: Array) -> int:
    return int(SCALARS[out.dtype].ctypes.data + (scalar + 1) * out.itemsize)


def leading_eigh(matrix: Array, count: int) -> tuple[Array, Array]:
    """Solve as `Backend.leading_eigh`. cuSOLVER sees the transpose, so it reads our lower triangle and gives rows."""
    vectors = matrix.astype(DOUBLE, order="C")
    results = cupy.empty(len(matrix) + 1)  # the values and then the status, so that one wait fetches both
    with _problem(len(matrix), vectors.data.ptr, results.data.ptr) as problem:
        device_bytes, host_bytes = cusolver.xsyevd_bufferSize(*problem)
        on_device, on_host = cupy.empty(device_bytes, np.uint8), np.empty(host_bytes, np.uint8)
        status = results[-1:].data.ptr
        cusolver.xsyevd(*problem, on_device.data.ptr, device_bytes, on_host.ctypes.data, host_bytes, status)
        fetched = results.get()
    if failure := fetched[-1:].view(np.int32)[0]:
        raise np.linalg.LinAlgError(f"cuSOLVER's eigensolver did not converge (status {failure})")
    del on_device
    return fetched[-2::-1].copy(), vectors[::-1][:count].copy()


@cache
def largest_order() -> int:
    """Return the largest order that this release of cuSOLVER takes. That of CUDA 12 stops near 26,700."""
    return DOUBTFUL_ORDERS.start + bisect_left(DOUBTFUL_ORDERS, True, lo=1, key=_is_refused) - 1


def _is_refused(order: int) -> bool:
    """Tell whether an order is too large. Asking for the size of the work space needs no matrix."""
    with _problem(order, 0, 0) as problem:
        try:
            cusolver.xsyevd_bufferSize(*problem)
        except cusolver.CUSOLVERError:
            return True
    return False


@contextmanager
def _problem(order: int, matrix: int, values: int) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments with which both of cuSOLVER's calls begin, for arrays at these addresses."""
    handle, options = cupy.cuda.device.get_cusolver_handle(), cusolver.createParams()
    try:
        yield handle, options, WITH_VECTORS, FILL_UPPER, order, FLOAT64, matrix, order, FLOAT64, values, FLOAT64
    finally:
        cusolver.destroyParams(options)
