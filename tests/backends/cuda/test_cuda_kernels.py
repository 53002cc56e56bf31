"""The kernels, and their plain CuPy counterparts, against NumPy on ragged shapes and odd layouts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_pca.backends.base import exact_in
from gpu_pca.backends.cuda.driver import kernel_source

SHAPES = [(1, 1), (1, 300), (300, 1), (17, 3), (129, 257), (400, 132)]
LAYOUTS = {
    "rows": lambda a: a,
    "columns": lambda a: a.T.copy().T,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda a: spaced(a),
}


def spaced(array):
    import cupy

    wide = cupy.zeros((2 * len(array), 3 * array.shape[1] + 1), array.dtype)
    wide[::2, 1::3] = array
    return wide[::2, 1::3]


def sample(shape, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return (100 * rng.standard_normal(shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def padding(shape):
    return [(0, -length % 16) for length in shape]


def check_column_sums(cupy, kernels, values):
    host = values.get().astype(float)
    first, sums, squares = (part.get() for part in kernels.column_sums(values))
    assert_array_equal(first, host[0])
    deviations = host - host[0]
    assert (abs(sums - deviations.sum(axis=0)) <= 1e-13 * abs(deviations).sum(axis=0)).all()
    assert_allclose(squares, (deviations**2).sum(axis=0), rtol=1e-13)


def check_shift(cupy, kernels, values, working="f4"):
    from gpu_pca.backends.cuda.memory import carve_like

    exact = exact_in(values.dtype, np.dtype(working))
    shift, out = sample(values.shape[1], exact), carve_like(cupy.empty(values.size, working), values)
    kernels.shift(values, cupy.asarray(shift), out)
    assert_array_equal(out.get(), (values.get().astype(exact) - shift).astype(working))


def check_pack_bytes(cupy, kernels, values):
    shifted = values.get().astype(int) - 128 * (values.dtype.kind == "u")
    expected = np.pad(shifted, padding(values.shape))
    for axis in (0, 1):
        out, sums = cupy.empty(expected.shape, np.int8), cupy.ones(values.shape[1 - axis], np.int64)
        kernels.pack_bytes(values, out, sums, axis == 0)
        assert_array_equal(out.get(), expected)
        assert_array_equal(sums.get(), 1 + shifted.sum(axis=axis))


def check_pack_halves(cupy, kernels, values):
    """Weights are powers of four, so that only the subtraction and the last rounding are inexact."""
    host = values.get().astype(float)
    shift = host[:, 0].copy()
    units = 2.0 ** (np.frexp(abs(host - shift[:, None]).max(axis=1))[1] - 12)
    for weights in (None, 4.0 ** (np.arange(host.shape[1]) % 3)):
        exact = (host - shift[:, None]) / units[:, None] * (1 if weights is None else np.sqrt(weights))
        out = cupy.empty(np.pad(exact, padding(host.shape)).shape, "f2")
        kernels.pack_halves(values, out, *(None if a is None else cupy.asarray(a) for a in (shift, units, weights)))
        assert_allclose(out.get(), np.pad(exact, padding(host.shape)), rtol=2.0**-11 + 1e-7, atol=2.0**-25)


def check_widen(cupy, kernels, values):
    """A tile that crosses the diagonal, and whose last row and column are padding."""
    host, top, left = values.get().astype(float), 3, 2
    order = max(top + 1, len(host) + top - 1)
    for units in (None, 2.0 ** (np.arange(order) % 7)):
        total, expected = cupy.ones((order, order)), np.zeros((order + 400, order + 400))
        kernels.widen(values.copy(), total, top, left, None if units is None else cupy.asarray(units))
        expected[top : top + len(host), left : left + host.shape[1]] = host
        scale = 1 if units is None else np.outer(units, units)
        assert_array_equal(np.tril(total.get()), np.tril(1 + expected[:order, :order] * scale))


def check_mirror(cupy, kernels, values):
    host = sample((len(values),) * 2, "f8")
    matrix = cupy.asarray(np.where(np.tri(len(host)), host, np.nan))
    kernels.mirror(matrix)
    assert_array_equal(matrix.get(), np.tril(host) + np.tril(host, -1).T)


CASES = [
    (check_column_sums, "u1"),
    (check_shift, "u1"),
    (check_pack_bytes, "u1"),
    (check_pack_halves, "f4"),
    (check_widen, "i4"),
    (check_mirror, "f8"),
]
each_kernel = pytest.mark.parametrize(("check", "dtype"), CASES, ids=[check.__name__ for check, _ in CASES])


@pytest.fixture(params=["fused", "plain"])
def kernels(request, cupy, cuda, monkeypatch):
    monkeypatch.setattr(cuda("paths"), "STRIP_VALUES", 5000)
    return cuda("kernels").FusedKernels() if request.param == "fused" else cuda("paths").PlainKernels()


@each_kernel
def test_ragged_shapes_in_any_layout(cupy, kernels, check, dtype):
    for shape in SHAPES:
        for layout in LAYOUTS.values():
            check(cupy, kernels, layout(cupy.asarray(sample(shape, dtype))))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
def test_every_stored_dtype(cupy, kernels, dtype):
    values = cupy.asarray(sample((300, 37), dtype))
    check_column_sums(cupy, kernels, values)
    check_shift(cupy, kernels, values, "f4")
    check_shift(cupy, kernels, values, "f8")
    if values.itemsize == 1:
        check_pack_bytes(cupy, kernels, values)
    if dtype in ("u1", "i2", "i8", "f2", "f8"):
        check_pack_halves(cupy, kernels, values)
    if dtype == "f4":
        check_widen(cupy, kernels, values)


def test_every_float16_and_subnormal_float32_is_read_exactly(cupy, cuda):
    halves = np.arange(1 << 16).astype(np.uint16).view("f2").reshape(256, 256)
    for host in (halves, np.arange(1, 257, dtype=np.uint32).view("f4")[None]):
        out = cupy.empty(host.shape)
        cuda("kernels").FusedKernels().shift(cupy.asarray(host), cupy.zeros(256), out)
        with np.errstate(invalid="ignore"):
            assert_array_equal(out.get(), host.astype(float))


@pytest.mark.parametrize("check", [check_column_sums, check_shift, check_pack_bytes])
def test_offsets_past_32_bits(cupy, cuda, check):
    """A window of an array of 4.5 GB, most of which is never touched."""
    window = cupy.empty((135, 1 << 25), np.uint8)[:, -40:]
    window[...] = cupy.asarray(sample(window.shape, "u1"))
    for values in (window, window.T, window[::-1]):
        check(cupy, cuda("kernels").FusedKernels(), values)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@each_kernel
def test_under_sanitizers(cupy, emulator, cuda, check, dtype, sanitizer):
    emulator.sanitizer = sanitizer
    shapes = {check_mirror: [(37, 1)], check_column_sums: [(259, 131)]}.get(check, [(131, 67), (3, 258)])
    for shape, layout in zip(shapes * 2, ("rows", "columns"), strict=False):
        check(cupy, cuda("kernels").FusedKernels(), LAYOUTS[layout](cupy.asarray(sample(shape, dtype))))


@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "report"),
    [
        ("thread", "__syncthreads();", "", "data race"),
        ("address", "i < order && ", "", "heap-buffer-overflow"),
    ],
)
def test_the_sanitizers_find_a_planted_fault(cupy, emulator, sanitizer, right, wrong, report):
    emulator.sanitizer = sanitizer
    kernel = cupy.RawKernel(kernel_source("mirror.cu").replace(right, wrong), "mirror")
    with pytest.raises(RuntimeError, match=report):
        kernel((4,), (256,), (cupy.zeros((37, 37)), 37))
