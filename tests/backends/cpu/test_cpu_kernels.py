"""Each variant of the native kernels against sums in int64 and float64.

Here they run on the processor, if it can. scripts/check-kernels runs all of them, emulated and sanitized.
"""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpu_pca.arrays import DOUBLE, SINGLE
from gpu_pca.backends.cpu.kernels import BYTES, SETTING, FixedPoint, Kernels, Operand, chosen_kernels
from gpu_pca.backends.cpu.native import SparseProductSum
from gpu_pca.backends.cpu.variants import VARIANTS
from gpu_pca.errors import InputError

STORED = ["?", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", "g", ">f4", ">i2"]
# Depth, and the lanes of each side: single values, and sizes just past a tile and past each level of blocking.
SHAPES = [(1, 1, 1), (3, 2, 5), (1, 40, 33), (67, 13, 35), (1031, 7, 66), (9, 401, 17), (6, 5, 1057), (21, 211, 290)]


@pytest.fixture(params=list(VARIANTS))
def kernels(request, monkeypatch):
    if folder := os.environ.get("GPU_PCA_TEST_LIBRARIES"):
        return Kernels(ctypes.CDLL(str(Path(folder, f"{request.param}.so"))), VARIANTS[request.param])
    monkeypatch.setenv(SETTING, request.param)
    try:
        return chosen_kernels().kernels
    except InputError as error:
        pytest.skip(str(error))


def random_values(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "fb":
        return (rng.standard_normal(shape) > 0 if dtype.kind == "b" else rng.standard_normal(shape)).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), endpoint=True).astype(dtype)


def layouts(values):
    """The same values in each way that NumPy can hold them. All end with their allocation, so overruns are caught."""
    yield values.copy()
    yield np.asfortranarray(values)
    yield values[::-1, ::-1].copy()[::-1, ::-1]
    for order in "CF":
        spaced = np.zeros((2 * len(values) - 1, 3 * values.shape[1] - 2), values.dtype, order)[::2, ::3]
        spaced[:] = values
        yield spaced
    unaligned = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    unaligned[:] = values
    yield unaligned


def signed(values):
    return values.astype(np.int64) - 128 * (values.dtype.kind == "u")


def product_of(kernels, left, right, dtype, **settings):
    """Added to ones, inside a border that must stay as it is."""
    framed = np.ones((left.lanes + 2, right.lanes + 2))
    kernels.add_product(framed[1:-1, 1:-1], left, right, dtype, **settings)
    assert (framed[[0, -1]] == 1).all() and (framed[:, [0, -1]] == 1).all()
    return framed[1:-1, 1:-1] - 1


def assert_product(found, left, right, dtype):
    """Within a few roundings of the lengths of the two vectors, which bound each entry."""
    bound = np.outer(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0))
    assert (abs(found - left.T @ right) <= 16 * np.finfo(dtype).eps * bound + 1e-15).all()


@pytest.mark.parametrize(("depth", "rows", "columns"), SHAPES)
def test_byte_products_are_exact_in_any_layout(kernels, depth, rows, columns):
    a, b = random_values((depth, rows), "u1"), random_values((depth, columns), "i1", seed=1)
    for left, right in zip(layouts(a), layouts(b), strict=True):
        found = product_of(kernels, Operand(left), Operand(right), BYTES)
        np.testing.assert_array_equal(found, signed(a).T @ signed(b))
    found = product_of(kernels, Operand(b.T.copy(), 1), Operand(a), BYTES, sign=-1.0)
    np.testing.assert_array_equal(found, -signed(b).T @ signed(a))


@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
@pytest.mark.parametrize("axis", [0, 1])
def test_symmetric_byte_products_fill_the_lower_triangle(kernels, dtype, axis):
    for shape in [(1, 1), (37, 101), (230, 45), (5, 1100)][: 4 - axis]:
        values = random_values(shape, dtype)
        operand, z = Operand(values, axis), signed(values).T if axis else signed(values)
        found = product_of(kernels, operand, operand, BYTES, diagonal=0)
        kernels.mirror(found)
        np.testing.assert_array_equal(found, z.T @ z)
        np.testing.assert_array_equal(kernels.byte_sums(values), signed(values).sum(axis=0))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_extreme_bytes_overflow_nothing(kernels, dtype):
    """Enough terms to pass 2³¹, and pairs of them that would saturate 16 bits."""
    limits, depth = np.iinfo(dtype), 140_000
    values = np.tile(np.array([limits.min, limits.max], dtype), (depth, 1))
    ends = np.array([-128, 127])
    for stored in (values, np.asfortranarray(values)):
        operand = Operand(stored)
        np.testing.assert_array_equal(product_of(kernels, operand, operand, BYTES), depth * np.outer(ends, ends))
        np.testing.assert_array_equal(kernels.byte_sums(stored), depth * ends)
        powers = kernels.power_sums(stored, values[0, ::-1].astype(float))
        np.testing.assert_array_equal(powers, [[-255 * depth, 255 * depth], [255**2 * depth] * 2])


@pytest.mark.parametrize(("depth", "rows", "columns"), SHAPES)
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_float_products_in_any_layout(kernels, dtype, depth, rows, columns):
    a, b = random_values((depth, rows), "f4"), random_values((depth, columns), "f4", seed=1)
    for left, right in zip(layouts(a), layouts(b), strict=True):
        found = product_of(kernels, Operand(left), Operand(right), dtype)
        assert_product(found, a.astype(float), b.astype(float), dtype)


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_every_stored_type_is_shifted_scaled_and_weighted(kernels, dtype, stored):
    values, rng = random_values((19, 37), stored), np.random.default_rng(2)
    shift = values[0].astype(float)
    scale, factor = (abs(values.astype(float)).max(axis=0) + 1) * rng.uniform(1, 2, 37), rng.uniform(1, 2, 19)
    z = (values.astype(float) - shift) / scale * factor[:, None]
    for held in layouts(values):
        for axis, terms in enumerate([z, z.T]):
            operand = Operand(held, axis, shift, scale, factor)
            found = product_of(kernels, operand, operand, dtype, diagonal=0)
            kernels.mirror(found)
            assert_product(found, terms, terms, dtype)


@pytest.mark.parametrize(("stored", "offset"), [("f8", 1e12), ("i4", 2e9), ("u8", 2.0**50)])
def test_values_are_shifted_before_they_are_rounded(kernels, stored, offset):
    small = np.random.default_rng(0).integers(0, 9, (50, 20)).astype(float)
    operand = Operand((small + offset).astype(stored), shift=np.full(20, offset))
    np.testing.assert_array_equal(product_of(kernels, operand, operand, SINGLE), small.T @ small)


@pytest.mark.parametrize(("dtype", "result"), [(SINGLE, SINGLE), (SINGLE, DOUBLE), (DOUBLE, DOUBLE)])
@pytest.mark.parametrize(
    ("rows", "count", "depth"), [(1, 1, 1), (9, 2, 29), (2, 9, 1031), (131, 64, 2500), (50, 70, 600), (7, 5, 0)]
)
def test_a_product_replaces_its_result_and_nothing_beside_it(kernels, dtype, result, rows, count, depth):
    rng = np.random.default_rng(0)
    values, vectors, start = (rng.integers(-9, 9, shape) for shape in ((rows, depth), (count, depth), count))
    for given in (values.astype("f4"), np.asfortranarray(values, "f8"), values.astype("i2")):
        frame = np.full((rows + 2, count + 2), np.nan, result)
        left, right = Operand(given, 1, np.full(depth, 3.0)), Operand(vectors.astype("f4"), 1)
        kernels.set_product(frame[1:-1, 1:-1], left, right, dtype, start.astype(float))
        np.testing.assert_array_equal(frame[1:-1, 1:-1], (values - 3) @ vectors.T + start)
        assert np.isnan(frame).sum() == frame.size - rows * count


def test_long_single_precision_sums_keep_their_digits(kernels):
    values = np.full((100_000, 2), 0.1, "f4")
    found = product_of(kernels, Operand(values), Operand(values), SINGLE)
    np.testing.assert_allclose(found, len(values) * float(values[0, 0]) ** 2, rtol=4e-6)


@pytest.mark.parametrize("stored", STORED)
def test_column_sums(kernels, stored):
    for shape in [(1, 1), (7, 300), (530, 19)]:
        values = random_values(shape, stored)
        origin = values[0].astype(float)
        deviations = values.astype(float) - origin
        for held in layouts(values):
            sums, squares = kernels.power_sums(held, origin)
            assert (abs(sums - deviations.sum(axis=0)) <= 1e-13 * abs(deviations).sum(axis=0)).all()
            np.testing.assert_allclose(squares, (deviations**2).sum(axis=0), rtol=1e-13)
            if values.itemsize == 1:
                np.testing.assert_array_equal(kernels.byte_sums(held), signed(values).sum(axis=0))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_sums_and_no_others(kernels, bad):
    values = random_values((40, 35), "f4")
    values[17, 33] = bad
    spoilt = np.arange(35) == 33
    np.testing.assert_array_equal(~np.isfinite(kernels.power_sums(values, np.zeros(35))[1]), spoilt)
    found = product_of(kernels, Operand(values), Operand(values), SINGLE)
    np.testing.assert_array_equal(~np.isfinite(found), spoilt | spoilt[:, None])


def test_repeated_rows_that_share_their_memory(kernels):
    row = random_values((1, 50), "u1")
    operand = Operand(np.broadcast_to(row, (33, 50)))
    np.testing.assert_array_equal(product_of(kernels, operand, operand, BYTES), 33 * signed(row).T @ signed(row))


def test_shapes_that_do_not_fit_never_reach_the_library(kernels):
    operand = Operand(np.ones((4, 3), "f4"))
    for total, right in [
        (np.zeros((3, 4)), operand),
        (np.zeros((3, 3), "f4"), operand),
        (np.zeros((3, 3)), Operand(np.ones((5, 3), "f4"))),
        (np.zeros((3, 3)), Operand(operand.values, shift=np.zeros(2))),
    ]:
        with pytest.raises(ValueError):
            kernels.add_product(total, operand, right, SINGLE)
    with pytest.raises(TypeError):
        kernels.add_product(np.zeros((3, 3)), operand, operand, BYTES)


def sparse_rows(shape, density, stored, index):
    """With an empty row, an empty column and a full one."""
    values = random_values(shape, stored) * (np.random.default_rng(1).random(shape) < density)
    values[:, -1], values[:, 0], values[len(values) // 2] = 1, 0, 0
    matrix = csr_array(values)
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    return matrix, values.astype(DOUBLE)


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE])
@pytest.mark.parametrize(
    ("shape", "count", "stored", "index"),
    [
        ((3, 2), 1, "f4", "i4"),
        ((40, 2100), 17, "f8", "i8"),
        ((1030, 30), 33, "u1", "i4"),
        ((21, 70), 70, "f4", "i8"),
        ((9, 11), 24, "i4", "i4"),
    ],
)
def test_sparse_products_are_shifted_and_weighted(kernels, dtype, shape, count, stored, index):
    matrix, values = sparse_rows(shape, 0.1, stored, index)
    vectors, shift = random_values((count, shape[1]), dtype, 2), values.mean(axis=0)
    for weights in (None, np.random.default_rng(3).random(shape[0])):
        total = np.zeros(vectors.shape)
        product = SparseProductSum(kernels, vectors, total)
        product.add(matrix, shift, weights)
        product.flush()
        scores = (values - shift) @ vectors.T * (1 if weights is None else weights[:, None])
        sizes = (abs(values) + abs(shift)) @ abs(vectors.T)
        bound = 16 * np.finfo(dtype).eps * sizes.T @ (abs(values) + abs(shift))
        assert (abs(total - scores.T @ (values - shift)) <= bound).all()


def test_sparse_column_sums(kernels):
    matrix, values = sparse_rows((50, 40), 0.2, "f4", "i4")
    weights, origin = np.random.default_rng(3).random(50), np.linspace(-1, 1, 40)
    deviations = np.where(values != 0, values - origin, 0)
    expected = np.stack([(values != 0).sum(axis=0), weights @ deviations, weights @ deviations**2], axis=1)
    np.testing.assert_allclose(kernels.sparse_power_sums(matrix, weights, origin), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("column", [-1, 4])
def test_a_sparse_index_outside_the_shape_never_reaches_the_library(kernels, column):
    matrix, _ = sparse_rows((5, 4), 0.5, "f4", "i4")
    matrix.indices[-1] = column
    with pytest.raises(InputError, match="indices outside its shape"):
        kernels.sparse_power_sums(matrix, None, np.zeros(4))


@pytest.mark.parametrize(("depth", "rows", "columns"), SHAPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_fixed_point_rows_keep_24_bits_and_multiply_bytes_exactly(kernels, depth, rows, columns, axis):
    floats = random_values((rows, depth), "f8") * np.logspace(-3, 3, rows)[:, None]
    floats[rows // 2 + 1 :: 5] = 0
    left = FixedPoint.nearest(floats)
    rounded = left.units[:, None] * (256 ** np.arange(3) @ left.digits.reshape(rows, 3, depth))
    assert (abs(rounded - floats) <= 1.01 * 2.0**-24 * abs(floats).max(axis=1, keepdims=True)).all()
    values = random_values((depth, columns), "u1")
    found = product_of(kernels, left, Operand(values.T.copy() if axis else values, axis), BYTES, sign=-1.0)
    assert_product(-found, rounded.T, signed(values), DOUBLE)


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE])
@pytest.mark.parametrize("shape", [(1, 1), (300, 7), (37, 101), (3, 290), (2, 530)])
def test_an_operand_times_itself(kernels, dtype, shape):
    for values in layouts(random_values(shape, "f2")):
        operand = Operand(values)
        found = product_of(kernels, operand, operand, dtype, diagonal=0, short_runs=dtype == SINGLE)
        kernels.mirror(found)
        assert_product(found, values.astype(float), values.astype(float), dtype)


def rounded_product(kernels, left, right, seed=0):
    framed = np.zeros((left.lanes + 2, (right or left).lanes + 2))
    steps = kernels.add_rounded_product(framed[1:-1, 1:-1], left, right, seed)
    assert not framed[[0, -1]].any() and not framed[:, [0, -1]].any()
    return framed[1:-1, 1:-1], np.split(steps, [left.lanes])


@pytest.mark.parametrize(("depth", "rows", "columns"), [*SHAPES[:6], (3, 1024, 1024), (300, 140, 35)])
def test_rounded_products_are_within_their_steps(kernels, depth, rows, columns):
    a, b = (
        random_values((depth, rows), "f4") * np.logspace(-9, 9, rows, dtype="f4"),
        random_values((depth, columns), "i2"),
    )
    for left, right in list(zip(layouts(a), layouts(b), strict=True))[: 1 if rows > 1000 else None]:
        for other, operand in ((right, Operand(right)), (left, None)):
            found, (own, others) = rounded_product(kernels, Operand(left), operand)
            x, y = left.astype(float), other.astype(float)
            lengths = np.linalg.norm(x, axis=0), np.linalg.norm(y, axis=0)
            assert (own <= lengths[0] / 32_000).all() and (others <= lengths[1] / 32_000).all()
            # Each term errs by less than one step, and their sum by at most six standard deviations.
            wrong = abs(found - x.T @ y) > 3 * (np.outer(own, lengths[1]) + np.outer(lengths[0], others))
            assert not (wrong if operand else np.tril(wrong)).any()


@pytest.mark.parametrize("large", [1, 2, 3, 256])
def test_rounding_overflows_nothing_and_has_no_bias(kernels, large):
    """Every run is the same, and its squares sum to almost 2³¹ units. Only randomness lets the errors cancel."""
    run = np.where(np.arange(256) < large, 0.7, 0.013)[:, None] * np.array([1, -1, 0.3, 0], "f4")
    values = np.tile(run, (400, 1)).astype("f4")
    found, exact = rounded_product(kernels, Operand(values), None)[0], values.astype(float).T @ values
    np.testing.assert_allclose(np.tril(found), np.tril(exact), rtol=6e-6)
