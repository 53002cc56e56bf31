"""cuBLAS, with the parameter names of its manual."""

import ctypes

import numpy as np

from emulated_gpu import build
from emulated_gpu.calls import DTYPES, Failure, Int, entry_point, for_floats, objects, put, without_effect
from emulated_gpu.contexts import current_card
from emulated_gpu.handles import has_handles, scalar, update
from emulated_gpu.hardware import machine

INVALID_VALUE, NOT_SUPPORTED = 7, 15
OP_N, OP_T = 0, 1
# By the dtypes of the operands and of the result: the compute types. Small ones are the older cudaDataType.
COMBINATIONS = {
    ("int8", "int32"): (72,),
    ("float16", "float32"): (68, 0),
    ("float16", "float16"): (68, 0),
    ("float32", "float32"): (68, 0),
    ("float64", "float64"): (70, 1),
}
# A result up to this size is summed term by term, as a GPU thread sums it. That is too slow for larger ones.
LARGEST_SUMMED_IN_ORDER = 16

has_handles("cublas", INVALID_VALUE)
without_effect("cublasSetMathMode", "cublasSetPointerMode")
entry_point(lambda _handle, mode: put(mode, 0), "cublasGetMathMode")
entry_point(lambda _handle, mode: put(mode, 0), "cublasGetPointerMode")
entry_point(lambda _handle, version: put(version, 130000), "cublasGetVersion")


def product(left, right):
    if left.dtype == np.int8:  # int32 sums wrap
        return (left.astype(float) @ right.astype(float)).astype(np.int64).astype(np.int32)
    if left.dtype == np.float16:
        return _tensor_core_product(left, right)
    if left.size and len(left) * right.shape[1] <= LARGEST_SUMMED_IN_ORDER:
        return np.cumsum(left[:, None, :] * right.T[None, :, :], axis=2)[:, :, -1]
    return left @ right


def _tensor_core_product(left, right):
    """One float32 accumulator for each entry, which is the worst that cuBLAS may choose."""
    left, right = (np.ascontiguousarray(operand, np.float32) for operand in (left, right))
    out, model = np.empty((len(left), right.shape[1]), np.float32), current_card().model
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (left, right, out))
    build.core().tensor_core_product(*pointers, *out.shape, len(right), model.fused_terms, model.extra_bits)
    rounded = left @ right
    return np.where(np.isfinite(rounded), out, rounded)


@entry_point
def cublasGemmEx(
    handle, transa: Int, transb: Int, m: Int, n: Int, k: Int,
    alpha, A, Atype: Int, lda: Int, B, Btype: Int, ldb: Int, beta, C, Ctype: Int, ldc: Int, computeType: Int,
):  # fmt: skip
    handle, dtype, result = objects[handle], DTYPES[Atype], DTYPES[Ctype]
    if Atype != Btype or computeType not in COMBINATIONS.get((dtype.name, result.name), ()):
        raise Failure(NOT_SUPPORTED)
    alpha, beta = (scalar(address, np.float32 if result == np.float16 else result) for address in (alpha, beta))
    if dtype == np.int8:
        # The rules for the tensor cores, not the looser ones under which cuBLAS merely gives an answer.
        is_aligned = not any(number % 16 for number in (A, B, C, lda, ldb, m, k)) and not ldc % 4
        if (transa, transb) != (OP_T, OP_N) or not is_aligned or not {alpha, beta} <= {0, 1}:
            raise Failure(NOT_SUPPORTED)
    left, right = handle.matrix(A, m, k, lda, dtype, transa), handle.matrix(B, k, n, ldb, dtype, transb)
    out = handle.matrix(C, m, n, ldc, result)
    if handle.start("gemm", dtype, m, n, k):
        update(out, product(left, right), alpha, beta)


@entry_point
def cublasGemmStridedBatchedEx(
    handle, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha, A, Atype: Int, lda: Int, strideA,
    B, Btype: Int, ldb: Int, strideB, beta, C, Ctype: Int, ldc: Int, strideC, batchCount: Int, computeType: Int,
):  # fmt: skip
    operations = machine.counts.operations
    before = len(operations)
    for batch in range(batchCount):
        left = A + batch * strideA * DTYPES[Atype].itemsize, Atype, lda
        right = B + batch * strideB * DTYPES[Btype].itemsize, Btype, ldb
        out = C + batch * strideC * DTYPES[Ctype].itemsize, Ctype, ldc
        cublasGemmEx(handle, transa, transb, m, n, k, alpha, *left, *right, beta, *out, computeType)
    operations[before:] = [operations[before]._replace(batch=batchCount)]


@entry_point
def cublasSgemmEx(
    handle, transa: Int, transb: Int, m: Int, n: Int, k: Int,
    alpha, A, Atype: Int, lda: Int, B, Btype: Int, ldb: Int, beta, C, Ctype: Int, ldc: Int,
):  # fmt: skip
    cublasGemmEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, 68)


@for_floats("cublas{}gemm")
def gemm(
    dtype, handle, transa: Int, transb: Int, m: Int, n: Int, k: Int,
    alpha, A, lda: Int, B, ldb: Int, beta, C, ldc: Int,
):  # fmt: skip
    kind = 0 if dtype == np.float32 else 1
    cublasGemmEx(handle, transa, transb, m, n, k, alpha, A, kind, lda, B, kind, ldb, beta, C, kind, ldc, kind)


@for_floats("cublas{}syrk")
def syrk(dtype, handle, is_upper: Int, trans: Int, n: Int, k: Int, alpha, A, lda: Int, beta, C, ldc: Int):
    handle = objects[handle]
    factor, out = handle.matrix(A, n, k, lda, dtype, trans), handle.matrix(C, n, n, ldc, dtype)
    if handle.start("syrk", dtype, n, n, k):
        lower = np.tri(n, dtype=bool)
        update(
            out, product(factor, factor.T), scalar(alpha, dtype), scalar(beta, dtype), lower.T if is_upper else lower
        )


@for_floats("cublas{}dot")
def dot(dtype, handle, n: Int, x, incx: Int, y, incy: Int, result):
    """With the result on the device."""
    handle = objects[handle]
    left, right = handle.matrix(x, 1, n, incx, dtype), handle.matrix(y, 1, n, incy, dtype)
    out = handle.vector(result, 1, dtype)
    if handle.start("dot", dtype, 1, 1, n):
        out[...] = left[0] @ right[0]


@for_floats("cublas{}geam")
def geam(dtype, handle, transa: Int, transb: Int, m: Int, n: Int, alpha, A, lda: Int, beta, B, ldb: Int, C, ldc: Int):
    handle, alpha, beta = objects[handle], scalar(alpha, dtype), scalar(beta, dtype)
    first, out = handle.matrix(A, m, n, lda, dtype, transa), handle.matrix(C, m, n, ldc, dtype)
    second = handle.matrix(B, m, n, ldb, dtype, transb) if beta else None
    if handle.start("geam", dtype, m, n):
        out[...] = alpha * first + beta * second if beta else alpha * first


@for_floats("cublas{}trsm")
def trsm(
    dtype, handle, is_right: Int, is_upper: Int, trans: Int, is_unit: Int, m: Int, n: Int,
    alpha, A, lda: Int, B, ldb: Int,
):  # fmt: skip
    from scipy.linalg import get_blas_funcs

    handle, order = objects[handle], n if is_right else m
    triangle, out = handle.matrix(A, order, order, lda, dtype), handle.matrix(B, m, n, ldb, dtype)
    if handle.start("trsm", dtype, m, n):
        solve = get_blas_funcs("trsm", dtype=dtype)
        out[...] = solve(scalar(alpha, dtype), triangle, out, is_right, not is_upper, trans, is_unit)
