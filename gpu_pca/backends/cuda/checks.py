"""Small products with known answers, run once on each device before a process relies on it.

Operands are prepared and results compared on the host, since each new CuPy operation would have to be compiled.
"""

import threading
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np

from gpu_pca.arrays import DOUBLE, HALF, SINGLE, Array, to_host
from gpu_pca.backends.cuda.kernels import FusedKernels, SparseKernels
from gpu_pca.backends.cuda.libraries import LARGEST_GEMM_ORDER, CublasProducts, leading_eigh
from gpu_pca.backends.cuda.paths import OCCASIONAL, Paths, PlainKernels, PlainProducts, PlainSparse
from gpu_pca.backends.cuda.sums import DigitMultiplier

_lock = threading.Lock()
_checked: dict[int, Paths] = {}


def checked_paths(device: int) -> Paths:
    """Return the current device's paths. It raises if even plain CuPy does not work there."""
    with _lock:
        if device not in _checked:
            _check_libraries()
            paths, products = Paths(), CublasProducts()
            paths.candidates = {
                "kernels": (FusedKernels(), check_kernels),
                "floats": (products, check_float_products),
                "integers": (products, check_byte_products),
                "halves": (products, partial(check_half_products, paths)),
                "digits": (DigitMultiplier, partial(check_digit_products, paths)),
                "sparse": (SparseKernels(), check_sparse_kernels),
            }
            for name in [name for name in paths.candidates if name not in OCCASIONAL]:
                paths.works(name)
            _checked[device] = paths
        return _checked[device]


def _check_libraries() -> None:
    """Check NVRTC, cuBLAS and cuSOLVER, for which there is no substitute."""
    matrix = cupy.asarray(np.array([[2.0, 1.0], [1.0, 2.0]]))
    values, _ = leading_eigh(matrix @ matrix, 2)
    _expect("an eigenvalue problem", np.rint(values), np.array([9.0, 1.0]))


def check_kernels(kernels: PlainKernels) -> None:
    host = np.random.default_rng(0).integers(0, 256, (300, 70), np.uint8)
    values, shifted = cupy.asarray(host), host.astype(DOUBLE) - 128

    deviations = shifted - shifted[0]
    sums = np.stack([host[0], deviations.sum(axis=0), (deviations**2).sum(axis=0)])
    _expect("column sums", np.stack([part.get() for part in kernels.column_sums(values)]), sums)

    floats = cupy.empty(values.shape, SINGLE)
    kernels.shift(values, cupy.asarray(np.arange(70, dtype=SINGLE)), floats)
    _expect("a shift", floats, host - np.arange(70))

    packed, line_sums = cupy.empty((80, 304), np.int8), cupy.zeros(70, np.int64)
    kernels.pack_bytes(values.T, packed, line_sums, False)
    _expect("a transpose", packed, np.pad(shifted.T, ((0, 10), (0, 4))))
    _expect("sums of bytes", line_sums, shifted.sum(axis=0))

    total = cupy.zeros((70, 70), DOUBLE)
    tile = packed.get()[:, :80].astype(np.int32)
    kernels.widen(cupy.asarray(np.stack([3 * tile, -2 * tile])), total, 0, 0)
    kernels.mirror(total)
    _expect("widening", total, np.tril(shifted.T[:, :70]) + np.tril(shifted.T[:, :70], -1).T)


def check_sparse_kernels(kernels: PlainSparse) -> None:
    """Check one full column, so that many threads add to one place. A stand-in matrix spares loading cuSPARSE."""
    generator = np.random.default_rng(0)
    host = (generator.integers(1, 100, (300, 9)) * (generator.random((300, 9)) < 0.3)).astype(SINGLE)
    host[:, 4], weights = 1 + np.arange(300), np.arange(300.0) % 5
    rows, columns = host.nonzero()
    indices, pointers = (cupy.asarray(part.astype(np.int32)) for part in (columns, rows.searchsorted(np.arange(301))))
    data = cupy.asarray(host[rows, columns])
    matrix = SimpleNamespace(data=data, indices=indices, indptr=pointers, shape=host.shape, dtype=SINGLE)

    _expect("a sparse block made dense", kernels.dense(matrix, slice(7, 280)), host[7:280])
    origin = np.where(host.all(axis=0), host[2], 0).astype(DOUBLE)
    found = np.stack([part.get() for part in kernels.column_sums(matrix, cupy.asarray(weights), 2)])
    deviations = host - origin
    _expect("sparse column sums", found, np.stack([origin, weights @ deviations, weights @ deviations**2]))


def check_float_products(products: PlainProducts) -> None:
    """Check odd 12-bit factors, whose products float32 holds exactly and TF32 does not."""
    generator, order = np.random.default_rng(0), LARGEST_GEMM_ORDER + 16
    host = generator.integers(-15, 16, (32, order)).astype(DOUBLE)
    host[0] = 2 * generator.integers(1024, 1400, order) + 1
    for dtype in (SINGLE, DOUBLE):
        terms, out = cupy.asarray(host.astype(dtype)), cupy.empty((order, order), dtype)
        products.gemm(terms.T, cupy.asarray(host[:, ::-1].astype(dtype, order="C")), out, 0)
        products.syrk(terms, out, 1, -1)
        _expect(f"a {dtype} product", np.tril(out.get()), np.tril(host.T @ (host[:, ::-1] - host)))
    runs, stack = host[:, :40].reshape(2, 16, 40), cupy.zeros((2, 40, 40), SINGLE)
    products.add_stacked(cupy.asarray(host[:, :40].astype(SINGLE)), stack)
    _expect("a stack of products", stack, runs.transpose(0, 2, 1) @ runs)


def check_byte_products(products: PlainProducts) -> None:
    """Check both extremes, and odd sums past 2²⁴, which a detour through float32 would round."""
    host = np.random.default_rng(0).integers(-128, 128, (272, 2064), np.int8)
    host[0], host[1], host[1, 0] = -128, 127, 0
    packed, out = cupy.asarray(host), cupy.empty((144, 272), np.int32)
    for beta in (0, 1):
        products.gemm(packed[:144], packed.T, out, beta)
    exact = host.astype(DOUBLE)
    _expect("an int8 product", out, 2 * exact[:144] @ exact.T)


def check_digit_products(paths: Paths, multiplier: type[DigitMultiplier]) -> None:
    """Check whole numbers of three digits and either sign, whose products float64 holds exactly."""
    generator = np.random.default_rng(0)
    left = generator.integers(-(2**22), 2**22, (3, 40)).astype(DOUBLE)
    values, shift = generator.integers(0, 256, (40, 70), np.uint8), np.arange(70.0)
    multiply = multiplier(cupy.asarray(left), SINGLE, paths, 1 << 20)
    ((_, product),) = multiply(cupy.asarray(values), cupy.asarray(shift))
    _expect("a product of floats and bytes", product, left @ (values - shift))


def check_half_products(paths: Paths, products: PlainProducts) -> None:
    """Check values that float16 must round, and sums that float32 holds exactly and float16 does not."""
    whole = np.random.default_rng(0).choice([-1, 1], (60, 70)) * np.arange(129, 269, 2)
    shift, units = 1000.0 * np.arange(70), 2.0 ** (np.arange(70) % 5)
    values = cupy.asarray((shift + units * (whole - 1 / 32)).astype(SINGLE))
    packed, tile, total = cupy.empty((80, 64), HALF), cupy.empty((80, 80), SINGLE), cupy.zeros((70, 70), DOUBLE)
    paths.kernels.pack_halves(values.T, packed, cupy.asarray(shift), cupy.asarray(units), None)
    for beta in (0, 1):
        products.gemm(packed, packed.T, tile, beta)
    paths.kernels.widen(tile, total, 0, 0, cupy.asarray(units))
    _expect("a float16 product", np.tril(total.get()), np.tril(2 * (whole * units).T @ (whole * units)))


def _expect(what: str, found: Array, expected: Array) -> None:
    if not np.array_equal(to_host(found), expected):
        raise ArithmeticError(f"{what} came out wrong")
