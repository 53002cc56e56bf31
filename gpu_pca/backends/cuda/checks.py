"""Small products with known answers, run once on each device before a process relies on it."""

import os
import threading
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array
from gpu_pca.backends.cuda.blas import LARGEST_GEMM_ORDER, CublasProducts
from gpu_pca.backends.cuda.driver import first_line
from gpu_pca.backends.cuda.kernels import FusedKernels
from gpu_pca.backends.cuda.layout import carve_like
from gpu_pca.backends.cuda.paths import Paths
from gpu_pca.backends.cuda.plain import DIGITS, PlainKernels, PlainProducts

_lock = threading.Lock()
_checked: dict[tuple[int, bool], Paths] = {}


def checked_paths(device: int) -> Paths:
    """For the current device. It raises if even plain CuPy does not work there."""
    # Off by default, until a card has shown that it pays.
    split = os.environ.get("GPU_PCA_SPLIT_PRODUCTS") == "1"
    with _lock:
        if (device, split) not in _checked:
            _check_libraries()
            paths, products = Paths(split=split), CublasProducts()
            candidates: list[tuple[str, Any, Callable[[Any], None]]] = [
                ("kernels", FusedKernels(), check_digit_kernels if split else check_kernels),
                ("floats", products, check_float_products),
                ("integers", products, check_byte_products),
            ]
            for name, fast, check in candidates:
                try:
                    check(fast)
                except MemoryError:
                    raise
                except Exception as error:  # NVRTC's, cuBLAS's and the driver's share no narrower class
                    paths.give_up(name, first_line(error))
                else:
                    setattr(paths, name, fast)
            _checked[device, split] = paths
        return _checked[device, split]


def _check_libraries() -> None:
    """NVRTC, cuBLAS and cuSOLVER, for which there is no substitute."""
    matrix = cupy.asarray(np.array([[2.0, 1.0], [1.0, 2.0]]))
    with cupyx.errstate(linalg="raise"):
        values, _ = cupy.linalg.eigh(matrix @ matrix + 1)
    _expect("an eigenvalue problem", cupy.rint(values), np.array([1.0, 11.0]))


def check_kernels(kernels: PlainKernels) -> None:
    host = np.random.default_rng(0).integers(0, 256, (300, 70), np.uint8)
    values, shifted = cupy.asarray(host), host.astype(DOUBLE) - 128

    deviations = shifted - shifted[0]
    sums = np.stack([host[0], deviations.sum(axis=0), (deviations**2).sum(axis=0)])
    _expect("column sums", cupy.stack(kernels.column_sums(values)), sums)

    floats = carve_like(cupy.empty(values.size, SINGLE), values)
    kernels.shift(values, cupy.asarray(np.arange(70, dtype=SINGLE)), floats)
    _expect("a shift", floats, host - np.arange(70))

    packed, line_sums = cupy.empty((80, 304), np.int8), cupy.zeros(70, np.int64)
    kernels.pack_bytes(values.T, packed, line_sums, False)
    _expect("a transpose", packed, np.pad(shifted.T, ((0, 10), (0, 4))))
    _expect("sums of bytes", line_sums, shifted.sum(axis=0))

    total = cupy.zeros((70, 70), DOUBLE)
    kernels.widen(packed[:, :80].astype(np.int32), total, 0, 0)
    kernels.mirror(total)
    _expect("widening", total, np.tril(shifted.T[:, :70]) + np.tril(shifted.T[:, :70], -1).T)


def check_digit_kernels(kernels: PlainKernels) -> None:
    check_kernels(kernels)
    host = np.random.default_rng(0).integers(-(1 << 22), 1 << 22, (300, 70))
    values, digits = cupy.asarray(host.astype(SINGLE)), cupy.empty((DIGITS, 80, 304), np.int8)
    _expect("column peaks", kernels.column_peaks(values), abs(host).max(axis=0))
    kernels.pack_digits(values.T, digits, cupy.ones(70, SINGLE))
    joined = sum(digits[place].astype(np.int32) * 256**place for place in range(DIGITS))
    _expect("digits", joined, np.pad(host.T, ((0, 10), (0, 4))))


def check_float_products(products: PlainProducts) -> None:
    """Odd 12-bit factors, whose products float32 holds exactly and TF32 does not."""
    generator, order = np.random.default_rng(0), LARGEST_GEMM_ORDER + 16
    host = generator.integers(-15, 16, (32, order)).astype(DOUBLE)
    host[0] = 2 * generator.integers(1024, 1400, order) + 1
    for dtype in (SINGLE, DOUBLE):
        terms, out = cupy.asarray(host.astype(dtype)), cupy.empty((order, order), dtype)
        products.gemm(terms.T, terms[:, ::-1].copy(), out, 0)
        products.syrk(terms, out, 1, -1)
        _expect(f"a {dtype} product", cupy.tril(out), np.tril(host.T @ (host[:, ::-1] - host)))


def check_byte_products(products: PlainProducts) -> None:
    """Both extremes, and odd sums past 2²⁴, which a detour through float32 would round."""
    host = np.random.default_rng(0).integers(-128, 128, (272, 2064), np.int8)
    host[0], host[1], host[1, 0] = -128, 127, 0
    packed, out = cupy.asarray(host), cupy.empty((144, 272), np.int32)
    for beta in (0, 1):
        products.gemm(packed[:144], packed.T, out, beta)
    exact = host.astype(DOUBLE)
    _expect("an int8 product", out, 2 * exact[:144] @ exact.T)


def _expect(what: str, found: Array, expected: Array) -> None:
    if not np.array_equal(found.get(), expected):
        raise ArithmeticError(f"{what} came out wrong")
