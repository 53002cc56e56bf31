"""The emulation does what the card tests trust it to do."""

import math
import threading
from fractions import Fraction

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

R_32F, R_16F, R_8I, R_32I, COMPUTE_32F, COMPUTE_32I = 0, 2, 3, 10, 68, 72


def rows_by_rows(cupy, left, right):
    """left · rightᵀ by gemmEx, for row-major float16 or int8 arrays on the device."""
    is_half = left.dtype == np.float16
    operands, result, compute = (R_16F, R_32F, COMPUTE_32F) if is_half else (R_8I, R_32I, COMPUTE_32I)
    out = cupy.empty((len(left), len(right)), np.float32 if is_half else np.int32)
    one, zero, depth = np.ones(1, out.dtype), np.zeros(1, out.dtype), left.shape[1]
    cupy.cuda.cublas.gemmEx(
        *(cupy.cuda.get_cublas_handle(), 1, 0, len(right), len(left), depth, one.ctypes.data),
        *(right.data.ptr, operands, right.strides[0] // right.itemsize),
        *(left.data.ptr, operands, left.strides[0] // left.itemsize),
        *(zero.ctypes.data, out.data.ptr, result, len(right), compute, -1),
    )
    return out


def exponent(value, least):
    return max(math.frexp(value)[1] - 1, least)


def cut(value, last_bit):
    return math.trunc(Fraction(value) / Fraction(2) ** last_bit) * Fraction(2) ** last_bit


def tensor_core_sum(left, right, group, extra_bits):
    """In exact arithmetic, by the description in native/tensor_cores.cpp."""
    total = 0.0
    for start in range(0, len(left), group):
        pairs = [(a, b) for a, b in zip(left[start:][:group], right[start:][:group], strict=True) if a and b]
        exponents = [exponent(a, -14) + exponent(b, -14) for a, b in pairs] + [exponent(total, -126)] * bool(total)
        last_bit = max(exponents, default=0) - 23 - extra_bits
        exact = sum(cut(term, last_bit) for term in [total, *(a * b for a, b in pairs)])
        total = float(cut(exact, exponent(exact, -126) - 23))
    return total


@pytest.mark.parametrize(("model", "group", "extra_bits"), [("h100", 16, 2), ("rtx4090", 8, 1)])
def test_float16_products_have_the_bits_of_the_tensor_cores_model(cupy, emulator, model, group, extra_bits):
    emulator.install(model)
    rng = np.random.default_rng(0)
    left, right = (rng.standard_normal((rows, 50)) * 4.0 ** rng.integers(-10, 4, (rows, 50)) for rows in (2, 67))
    left, right = left.astype("f2"), right.astype("f2")
    expected = [[tensor_core_sum(a, b, group, extra_bits) for b in right.tolist()] for a in left.tolist()]
    assert_array_equal(rows_by_rows(cupy, cupy.asarray(left), cupy.asarray(right)).get(), expected)


def test_long_float16_sums_fall_short(cupy, emulator):
    """Rounding to nearest would err both ways, and by ten times less."""
    terms = np.random.default_rng(0).random((8, 8192)).astype("f2")
    found = rows_by_rows(cupy, cupy.asarray(terms), cupy.asarray(terms)).get()
    errors = found / (terms.astype(float) @ terms.T.astype(float)) - 1
    assert errors.min() > -512 * 2.0**-22 and errors.max() < -1e-5


def test_int8_operands_must_suit_the_tensor_cores(cupy, emulator):
    operand = cupy.ones((32, 32), np.int8)
    assert (rows_by_rows(cupy, operand[:16, :16], operand[:16, :16]).get() == 16).all()
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
        rows_by_rows(cupy, operand[:16, :16], operand[:16, 4:20])


def pinned(values):
    import cupyx

    array = cupyx.empty_pinned(len(values))
    array[:] = values
    return array


def test_an_upload_is_as_late_as_it_may_be(cupy, emulator):
    stream, target, source = cupy.cuda.Stream(non_blocking=True), cupy.zeros(3), pinned([1, 1, 1])
    stream.wait_event(cupy.cuda.Stream.null.record())
    target.set(source, stream)
    assert not target.get().any()
    source[0] = 7
    stream.synchronize()
    assert_array_equal(target.get(), [7, 1, 1])


def test_a_download_arrives_when_the_host_waits(cupy, emulator):
    target = pinned([0, 0, 0])
    cupy.ones(3).get(out=target, blocking=False)
    assert not target.any()
    cupy.cuda.Stream.null.synchronize()
    assert target.all()


def test_a_copy_over_memory_in_use_is_a_misuse(cupy, emulator):
    with pytest.raises(RuntimeError, match="still using"):
        cupy.ones(3).set(pinned([1, 2, 3]), cupy.cuda.Stream(non_blocking=True))
    assert emulator.misuses.pop()


def test_a_product_that_reads_past_its_memory_is_a_misuse(cupy, emulator):
    with cupy.cuda.using_allocator(None):
        small = cupy.ones((4, 8), np.float16)
    with pytest.raises(RuntimeError):
        rows_by_rows(cupy, cupy.ndarray((5, 8), small.dtype, small.data), small)
    assert "not within one allocation" in emulator.misuses.pop()


def test_a_kernels_arguments_must_have_their_declared_types_and_be_on_its_device(cupy, emulator):
    code = 'typedef float float32; extern "C" __global__ void fill(float32* out, float32 value) { *out = value; }'
    fill, out = cupy.RawKernel(code, "fill"), cupy.zeros(1, np.float32)
    with pytest.raises(TypeError, match="float64 is passed as float32"):
        fill((1,), (1,), (out, 2.0))
    fill((1,), (1,), (out, np.float32(2)))
    assert out.get() == 2
    emulator.install(count=2)
    with cupy.cuda.Device(1), pytest.raises(RuntimeError, match="on another device"):
        fill((1,), (1,), (out, np.float32(3)))
    assert emulator.misuses.pop()


def test_counts(cupy, emulator):
    values = cupy.asarray(np.ones((100, 50)))
    cupy.ElementwiseKernel("T x", "T y", "y = 2 * x", "twice")(values.T @ values).get()
    counts = emulator.counts
    assert counts.bytes_moved == {"upload": 100 * 50 * 8, "download": 50 * 50 * 8}
    assert counts.multiplications == {"gemm float64": 50 * 50 * 100}
    assert (counts.launches, counts.kernels["twice"], counts.modules, counts.waits.total()) == (2, 1, 1, 1)
    assert counts.pinned_mallocs == 1 and emulator.pinned >= values.nbytes


def test_a_dry_run_counts_full_sizes_without_their_memory(cupy, emulator):
    before = psutil.Process().memory_info().rss
    with emulator.dry():
        data = cupy.ones((4096, 5_000_000), np.float16)
        rows_by_rows(cupy, data, data)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(45 << 30, np.uint8)
    assert emulator.counts.multiplications == {"gemm float16": 4096**2 * 5_000_000}
    assert emulator.cards[0].peak > data.nbytes and psutil.Process().memory_info().rss < before + (50 << 20)


def test_contexts_are_made_as_cuda_makes_them(cupy, emulator):
    """Leaving `with Device(1)` in a new thread selects device 0."""
    emulator.install(count=3)

    def work():
        with cupy.cuda.Device(1):
            cupy.ones(3)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert [card.has_context for card in emulator.cards] == [True, True, False]
    emulator.cards[2].busy = True
    with pytest.raises(RuntimeError, match="busy or unavailable"):
        cupy.cuda.Device(2).use()


def test_eigh_has_a_limit_on_cuda_12(cupy, emulator):
    with emulator.dry():
        matrix = cupy.empty((27_000, 27_000))
        cupy.linalg.eigh(matrix)
        emulator.cuda_version = 12090
        cupy.linalg.eigh(matrix[:26_000, :26_000])
        with pytest.raises(RuntimeError, match="INVALID_VALUE"):
            cupy.linalg.eigh(matrix)
