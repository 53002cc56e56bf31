"""Products and symmetric sums on the GPU, against exact arithmetic and against the CPU backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_pca.arrays import DOUBLE, SINGLE
from gpu_pca.backends.base import byte_shift
from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.errors import NonFiniteError


@pytest.fixture
def small_tiles(cupy, cuda, monkeypatch):
    """Several ragged tiles and runs, and SYRK, at sizes that are quick."""
    sizes = {"INT8_TILE_HEIGHT": 48, "INT8_TILE_WIDTH": 64, "FLOAT_TILE_HEIGHT": 70, "SINGLE_RUNS": 2}
    for name, size in {**sizes, "LARGEST_DOUBLE_ORDER": 0}.items():
        monkeypatch.setattr(cuda("sums"), name, size)
    monkeypatch.setattr(cuda("libraries"), "LARGEST_GEMM_ORDER", 20)
    monkeypatch.setattr(cuda("sums"), "LARGEST_STACKED_ORDER", 0)


def byte_sums(backend, blocks, gram):
    total = backend.symmetric_sum(blocks[0].shape[0 if gram else 1])
    sums = [total.add_bytes(backend.to_device(block), gram) for block in blocks]
    return total.result(), sums


def relative_error(found, terms):
    """Of each entry of termsᵀ·terms, in units of the geometric mean of its row's and column's diagonals."""
    exact = terms.T.astype(float) @ terms.astype(float)
    lengths = np.sqrt(exact.diagonal())
    return (abs(found - exact) / lengths / lengths[:, None]).max()


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("room", [1 << 30, 0], ids=["held tiles", "scratch tiles"])
@pytest.mark.parametrize("gram", [False, True], ids=["scatter", "gram"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_byte_sums_have_the_bits_of_the_cpus(small_tiles, cuda, working, monkeypatch, dtype, gram, room, plain):
    monkeypatch.setattr(cuda("memory").DeviceMemory, "room", room)
    data = np.random.default_rng(0).integers(0, 256, (700, 75 if plain else 150), np.uint8).view(dtype)
    blocks = [block.T.copy() if gram else block for block in np.split(data, [1, 300])]
    with working(work_bytes=20_000) as backend:
        if plain:
            backend.paths = cuda("paths").Paths()
        total, sums = byte_sums(backend, blocks, gram)
    on_cpu, cpu_sums = byte_sums(CpuBackend(1), blocks, gram)
    shifted = data.astype(np.int64) - byte_shift(data.dtype)
    assert_array_equal(total.get(), shifted.T @ shifted)
    assert total.get().tobytes() == on_cpu.tobytes()
    for found, expected in zip(sums, cpu_sums, strict=True):
        assert_array_equal(found.get(), expected, strict=True)


@pytest.mark.parametrize("rows", [[131_072], [70_000, 61_071, 1, 70_000], [300_000]], ids=str)
def test_byte_sums_are_widened_before_they_overflow(cupy, working, rows):
    with working() as backend:
        total, _ = byte_sums(backend, [np.zeros((count, 2), np.uint8) for count in rows], gram=False)
    assert_array_equal(total.get(), np.full((2, 2), 128.0**2 * sum(rows)))


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(SINGLE, 2e-6), (DOUBLE, 1e-14)])
def test_float_sums(cupy, small_tiles, cuda, working, dtype, tolerance, order, plain):
    terms = np.random.default_rng(0).standard_normal((1300, 150)).astype(dtype, order)
    few = np.random.default_rng(1).standard_normal((3, 300))
    with working() as backend:
        if plain:
            backend.paths = cuda("paths").Paths()
        total, on_card = backend.symmetric_sum(150), cupy.asarray(terms)
        for part in (on_card[:1], on_card[1:1], on_card[1:], cupy.asarray(few)[:, ::2]):
            total.add(part)
        total.add(cupy.asarray(few[:, ::2].copy()), negate=True)
        found = total.result().get()
    assert_array_equal(found, found.T)
    assert relative_error(found, terms) < tolerance


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [512, 700, 256 * 7 + 3])
def test_shallow_products_are_made_many_at_a_call(cupy, emulator, cuda, working, monkeypatch, rows, order):
    monkeypatch.setattr(cuda("sums"), "MOST_LAYERS", 3)
    monkeypatch.setattr(cuda("sums"), "SINGLE_RUNS", 2)
    terms = np.random.default_rng(0).standard_normal((rows, 40)).astype(SINGLE, order)
    with working() as backend:
        total, on_card = backend.symmetric_sum(40), cupy.asarray(terms)
        emulator.reset_counts()
        total.add(on_card)
        assert relative_error(total.result().get(), terms) < 2e-6
    products = emulator.counts.operations
    assert max(call.k for call in products) == 256 and len(products) <= -(-rows // 768) + 1


@pytest.mark.parametrize("order", [4, 600])
def test_single_precision_keeps_its_promise_where_every_term_rounds_alike(cupy, cuda, working, monkeypatch, order):
    monkeypatch.setattr(cuda("sums"), "LARGEST_DOUBLE_ORDER", 0)
    rng = np.random.default_rng(0)
    for _ in range(30 if order == 4 else 1):
        terms = (rng.choice([-1, 1], (4096, 1)) * rng.uniform(0.1, 1, order)).astype(SINGLE)
        with working() as backend:
            total = backend.symmetric_sum(order)
            total.add(cupy.asarray(terms))
            assert relative_error(total.result().get(), terms) < 5e-6


@pytest.mark.parametrize("kind", ["gaussian", "float16", "float64", "outliers", "two values", "units", "weights"])
def test_half_sums_have_three_digits(cupy, cuda, small_tiles, working, monkeypatch, kind):
    monkeypatch.setattr(cuda("sums"), "HALF_TERMS", 256)
    rng = np.random.default_rng(0)
    terms, weights = rng.standard_normal((900, 70)), rng.uniform(0, 1e6, 900) if kind == "weights" else None
    values = {
        "float16": terms.astype("f2"),
        "float64": terms + 1e9,
        "outliers": (terms * np.where(rng.random(terms.shape) < 2e-3, 1e7, 1)).astype(SINGLE),
        "two values": (np.sign(terms) * rng.uniform(0.1, 1, 70)).astype(SINGLE, order="F"),
        "units": (terms * np.logspace(-30, 30, 70)).astype(SINGLE),
    }.get(kind, terms.astype(SINGLE) + 5)
    shift = values.mean(axis=0, dtype=float).astype(values.dtype).astype(float)
    terms = (values - shift) * np.sqrt(1 if weights is None else weights[:, None])
    units = 2.0 ** (np.frexp(np.linalg.norm(terms, axis=0))[1] - 15)
    with working(work_bytes=100_000) as backend:
        total = backend.half_sum(70)
        total.add_halves(*(None if a is None else cupy.asarray(a) for a in (values, shift, units, weights)))
        found = total.result().get()
    assert_array_equal(found, found.T)
    assert relative_error(found, terms) < 2.0**-10 + 1e-5


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(SINGLE, 1e-7), (DOUBLE, 1e-13)])
@pytest.mark.parametrize(("stored", "low", "high"), [("u1", 0, 256), ("u1", 250, 256), ("i1", -128, 128)])
def test_rows_times_bytes(cupy, working, stored, low, high, dtype, tolerance, order):
    rng = np.random.default_rng(0)
    values = rng.integers(low, high, (300, 210)).astype(stored, order)
    left = (rng.standard_normal((5, 300)) * np.logspace(-40, 40, 5)[:, None]).astype(DOUBLE, order)
    left[1] = np.eye(300)[7] * -(1 - 2.0**-53)  # the largest value that the digits must hold
    shift, found = values.mean(axis=0), np.full((5, 210), np.nan)
    with working(work_bytes=60_000) as backend:
        multiply = backend.byte_multiplier(cupy.asarray(left), dtype)
        for columns, product in multiply(cupy.asarray(values), cupy.asarray(shift)):
            found[:, columns] = product.get()
    exact = left @ (values - shift)
    assert columns.start > 0
    assert (np.linalg.norm(found - exact, axis=1) < tolerance * np.linalg.norm(exact, axis=1)).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_sum_of_squares_takes_no_copy(cupy, cuda, working, monkeypatch, order):
    monkeypatch.setattr(cuda("backend"), "DOT_TERMS", 7000)
    host = np.random.default_rng(0).standard_normal((150, 150))
    matrix = cupy.asarray(host, order=order)
    with working(limit=host.nbytes // 10) as backend:
        assert backend.sum_of_squares(matrix) == pytest.approx((host**2).sum(), rel=1e-13)


def test_only_one_triangle_is_computed(cupy, emulator, cuda, working, monkeypatch):
    emulator.install("rtx4090")
    monkeypatch.setattr(cuda("sums"), "INT8_TILE_HEIGHT", 80)
    with working() as backend:
        emulator.reset_counts()
        byte_sums(backend, [np.ones((64, 640), np.uint8)] * 3, gram=False)
        assert emulator.counts.multiplications["gemm int8"] < 0.6 * 3 * 64 * 640**2
        assert emulator.counts.kernels["widen"] == 8  # each tile once, and not once for each block
        backend.symmetric_sum(640).add(cupy.ones((64, 640), SINGLE))
        assert emulator.counts.multiplications["syrk float32"] == 64 * 640**2 // 2
        assert set(emulator.counts.multiplications) == {"gemm int8", "syrk float32"}


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE])
def test_matmul_in_any_layout(cupy, working, dtype):
    rng = np.random.default_rng(0)
    layouts = [
        cupy.asarray,
        lambda a: cupy.asarray(a.T.copy()).T,
        lambda a: cupy.asarray(np.pad(a, 3))[3:-3, 3:-3],
        lambda a: cupy.asarray(a.repeat(2, axis=0).repeat(2, axis=1)[::-1].copy())[::-2, ::2],
    ]
    with working() as backend:
        for m, k, n in [(5, 9000, 7), (1, 30, 7), (7, 30, 1), (6, 1, 5), (1, 1, 1), (3, 0, 2), (0, 3, 2)]:
            left, right = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((m, k), (k, n)))
            for first in layouts:
                for second in layouts:
                    found = backend.matmul(first(left), second(right))
                    assert_array_equal(found.get(), left @ right, strict=True)
        with pytest.raises(TypeError, match="cannot multiply"):
            backend.matmul(cupy.ones((2, 3)), cupy.ones((2, 3)))


def test_shifted_subtracts_before_it_casts_and_reuses_its_buffer(cupy, working):
    values = 1e9 + np.random.default_rng(0).standard_normal((50, 20))
    with working() as backend:
        first = backend.shifted(cupy.asarray(values), cupy.full(40, 1e9)[::2], SINGLE)
        assert_array_equal(first.get(), (values - 1e9).astype(SINGLE), strict=True)
        assert backend.shifted(cupy.asarray(values[:9]), cupy.zeros(20), SINGLE).data.ptr == first.data.ptr


def test_leading_pairs(cupy, working):
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((40, 40)))[0]
    with working() as backend:
        values, found = backend.leading_eigh(cupy.asarray(vectors.T * np.arange(40, 0, -1) @ vectors), 3)
    assert_allclose(values, np.arange(40, 0, -1), rtol=1e-13)
    assert_allclose(abs(found.get() @ vectors[:3].T), np.eye(3), atol=1e-12)


def test_a_failed_factorisation_raises(cupy, working):
    indefinite = -cupy.eye(3)
    cupy.linalg.cholesky(indefinite)  # silently, as CuPy does
    with pytest.raises(np.linalg.LinAlgError), working():
        cupy.linalg.cholesky(indefinite)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_raises_on_leaving(cupy, working, bad):
    with pytest.raises(NonFiniteError), working() as backend:
        for values in ([1.0, 2.0], [1.0, bad], [3.0]):
            backend.check_finite(cupy.asarray(np.array(values)))
    with backend.activate():
        backend.check_finite(cupy.ones(3))  # the earlier one is forgotten


def test_rows_times_bytes_past_the_terms_that_int32_holds(cupy, working):
    """Every digit is near its extreme, so one run of all the terms would overflow."""
    values = np.zeros((140_000, 3), np.uint8)
    left = np.full((1, len(values)), float(0x7F7F7F7F7F7F))
    with working() as backend:
        ((_, product),) = backend.byte_multiplier(cupy.asarray(left), DOUBLE)(cupy.asarray(values), cupy.arange(3.0))
        found = product.get()
    np.testing.assert_allclose(found, left @ (values - np.arange(3.0)), atol=1e-13 * 128 * left.sum())
