"""Data on which a plain implementation is silently wrong. docs/reference/accuracy.md has the safeguards."""

import numpy as np
import pytest
import scipy.sparse
from oracle import HARD_KINDS, SOLVERS, assert_matches, hard_floats, planted, planted_bytes, svd_pca

from gpu_pca import PCA, AccuracyWarning, InputError
from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.io.source import Batch
from gpu_pca.linalg.orthonormal import extend_basis
from gpu_pca.reductions.moments import measure

SQUARING = SOLVERS[:3]
falling = 1 / np.arange(1, 41)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Small jobs are done in double outright. These must take the single-precision path, in several tasks."""
    monkeypatch.setattr("gpu_pca.planner.planner.CHEAP_SECONDS", 0)
    monkeypatch.setattr("gpu_pca.planner.memory.MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 2)


def fitted(X, k, solver, device, **settings):
    return PCA(k, svd_solver=solver, device=device, **settings).fit(X)


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
def test_a_first_block_far_from_the_rest(device, solver):
    X = planted(60_000, 40, falling, dtype=np.float32)
    X[:20, 0] += 3000
    assert_matches(fitted(X, 8, solver, device, memory_limit="4MB"), X)


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
def test_discrete_data(device, solver):
    rng = np.random.default_rng(0)
    X = (rng.random((100_000, 30)) < np.linspace(0.02, 0.45, 30)).astype(np.float32)
    assert_matches(fitted(X, 6, solver, device, precision="single"), X, rtol=2e-6 if solver != "randomized" else 1e-5)


def test_the_shift_is_a_multiple_of_a_power_of_two_near_the_spread():
    X = np.random.default_rng(0).standard_normal((500, 3)) * [1.5, 100, 0] + [0.377, 1234.5, 0.1]
    shift, _ = measure(CpuBackend(1), Batch(X)).shift(X.dtype, np.dtype("f4"))
    assert shift.tolist() == [np.rint(X[:, 0].mean() * 2) / 2, np.rint(X[:, 1].mean() / 32) * 32, 0.1]


@pytest.mark.parametrize("solver", SQUARING)
@pytest.mark.parametrize(("offset", "precision"), [(1e7, "single"), (1e12, "auto")])
def test_a_large_offset(device, solver, offset, precision):
    X = planted(600, 40, falling, offset=offset)
    assert_matches(fitted(X, 8, solver, device, precision=precision), X)


@pytest.mark.parametrize("solver", SQUARING)
def test_bytes_near_255(device, solver):
    rng = np.random.default_rng(0)
    X = (255 - (rng.random((900, 200)) < 0.3 / np.arange(1, 201))).astype(np.uint8)
    assert_matches(fitted(X, 8, solver, device), X, rtol=1e-5 if solver == "randomized" else 1e-12)


@pytest.mark.parametrize(("solver", "shape"), [("covariance_eigh", (9000, 70)), ("gram_eigh", (70, 9000))])
def test_byte_sums_are_the_same_for_every_chunking(device, monkeypatch, solver, shape):
    X = planted_bytes(*shape)
    X[: len(X) // 2, : X.shape[1] // 2] = 0  # the largest products there are
    results = [fitted(X, 5, solver, device, memory_limit=limit) for limit in ("2MB", "5MB", None)]
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 1)
    results.append(fitted(X, 5, solver, device))
    assert len({pca.report_.plan.split("blocks:")[1].splitlines()[0] for pca in results}) > 1
    for pca in results:
        assert np.array_equal(pca.explained_variance_, results[0].explained_variance_)
        assert pca.report_.precision == "exact"
    assert_matches(results[0], X, rtol=1e-11)


def test_transform_subtracts_the_mean_first(device):
    X = planted(2000, 40, falling * 100, offset=1e6, dtype=np.float32)
    scores = PCA(5, device=device).fit(X).transform(X)
    np.testing.assert_allclose(scores, svd_pca(X, 5).scores, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_column_has_scale_one(device, solver, dtype):
    X = planted(700, 40, falling, dtype=dtype)
    X[:, 7] = 1234.567
    pca = fitted(X, 5, solver, device, scale=True)
    assert pca.scale_[7] == 1 and np.abs(pca.components_[:, 7]).max() < 1e-6
    assert_matches(pca, X, scale=True)


@pytest.mark.parametrize("solver", SQUARING)
def test_single_precision_is_kept_where_it_is_enough(solver):
    X = planted(800, 40, falling, dtype=np.float32)
    pca = fitted(X, 8, solver, "cpu")
    assert pca.report_.precision == "single"
    assert_matches(pca, X)


@pytest.mark.parametrize("solver", SQUARING)
def test_single_precision_gives_way_on_a_steep_spectrum(device, solver):
    X = planted(500, 60, 10.0 ** -np.arange(0, 12, 0.5), dtype=np.float32)
    pca = fitted(X, 16, solver, device)
    assert pca.report_.precision == "double"
    assert_matches(pca, X)
    with pytest.warns(AccuracyWarning):
        assert fitted(X, 16, solver, device, precision="single").report_.warnings


def test_covariance_judges_precision_by_the_columns_not_by_the_spectrum():
    rng = np.random.default_rng(0)
    graded = (rng.standard_normal((5000, 8)) * 10.0 ** -np.arange(0, 4, 0.5)).astype(np.float32)
    correlated = planted(5000, 8, [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.01], dtype=np.float32)
    for X, precision in ((graded, "single"), (correlated, "double")):
        pca = fitted(X, 8, "covariance_eigh", "cpu")
        assert pca.report_.precision == precision
        assert_matches(pca, X)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("size", [1e18, 1e25, 1e-22])
@pytest.mark.parametrize("scale", [False, True])
def test_values_whose_squares_leave_float32(device, solver, size, scale):
    X = (planted(400, 40, falling * 30) * size).astype(np.float32)
    pca = fitted(X, 5, solver, device, scale=scale, whiten=True)
    assert_matches(pca, X, scale=scale)
    np.testing.assert_allclose(pca.transform(X).std(axis=0, ddof=1), 1, rtol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("size", "message"), [(1e200, "overflow"), (1e-170, "underflow"), (1e-150, "underflow")])
def test_values_whose_squares_leave_float64(device, solver, size, message):
    with pytest.raises(InputError, match=message):
        fitted(planted(50, 40, falling) * size, 3, solver, device)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("size", [1e120, 1e-120])
def test_extreme_values_that_float64_can_square(device, solver, size):
    X = planted(80, 40, falling) * size
    assert_matches(fitted(X, 3, solver, device), X)


def test_beyond_a_squared_solver_auto_takes_the_svd_and_the_others_warn(device):
    X = planted(400, 30, 10.0 ** -np.arange(13))
    pca = fitted(X, 13, "auto", device)
    assert pca.report_.solver == "full"
    assert_matches(pca, X, rtol=1e-8)
    for solver in SQUARING:
        with pytest.warns(AccuracyWarning) as caught:
            fitted(X, 13, solver, device)
        assert any("to 13 are below 1e-09" in str(warning.message) for warning in caught)


def test_columns_in_very_different_units_are_not_zeroed_silently(device):
    X = np.random.default_rng(0).standard_normal((300, 3)) * [1e9, 2, 1]
    pca = fitted(X, 3, "auto", device)
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(X).variances, rtol=1e-6)
    for solver in SQUARING:
        with pytest.warns(AccuracyWarning, match="reported as 0.*scale=True"):
            fitted(X, 3, solver, device)
    with pytest.warns(AccuracyWarning, match="reported as 0"):
        fitted(X * [1e9, 1, 1], 3, "full", device)


def test_the_svd_warns_at_its_own_limit(device):
    with pytest.warns(AccuracyWarning, match="Variances 3 to 3 are below 1e-20"):
        fitted(planted(100, 10, [1, 1e-10, 1e-23]), 3, "full", device)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("offset", [0, 1e3])
def test_variances_at_rounding_level_are_zero_and_whiten_to_zero(device, solver, offset):
    X = planted(200, 30, [3, 2, 1], offset=offset)
    pca = fitted(X, 6, solver, device, whiten=True)
    assert pca.explained_variance_[3:].tolist() == [0, 0, 0]
    assert not pca.transform(X)[:, 3:].any()
    np.testing.assert_allclose(pca.components_, fitted(X, 6, "full", "cpu").components_, atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("spacing", [1e-3, 1e-4, 2e-5])
def test_krylov_does_not_stop_inside_a_cluster(device, seed, spacing):
    spectrum = np.concatenate([1 - spacing * np.arange(40), 0.1 / np.arange(1, 61)])
    X = planted(260, 200, spectrum, seed, dtype=np.float32)
    assert_matches(fitted(X, 5, "randomized", device, random_state=seed), X)


def test_krylov_finds_every_copy_of_a_repeated_variance(device):
    X = planted(300, 200, np.concatenate([np.full(24, 5.0), 1 / np.arange(1, 61)]))
    pca = fitted(X, 25, "randomized", device, n_oversamples=1)
    np.testing.assert_allclose(pca.explained_variance_, [5.0] * 24 + [1], rtol=1e-5)


def test_krylov_restarts_its_way_through_pure_noise(device):
    X = np.random.default_rng(0).standard_normal((900, 600)).astype(np.float32)
    pca = fitted(X, 10, "randomized", device)
    assert pca.report_.passes > 10
    assert_matches(pca, X)


@pytest.mark.slow
def test_auto_leaves_a_flat_spectrum_to_a_direct_solver():
    X = np.random.default_rng(0).standard_normal((2600, 2400), dtype=np.float32)
    pca = PCA(3, device="cpu").fit(X)
    assert pca.report_.solver in ("covariance_eigh", "gram_eigh") and "flat" in pca.report_.notes[0]
    expected = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False)[:3] ** 2 / 2599
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-5)


def test_krylov_finds_rare_rows_that_its_sample_missed():
    X = np.zeros((80_000, 60), np.float32)
    X[:, :40] = planted(80_000, 40, falling[:12])
    X[[1, 2, 3], [45, 50, 55]] = [600, 500, 400]
    pca = fitted(X, 4, "randomized", "cpu", memory_limit="3MB")
    assert "sampling" in pca.report_.seconds
    assert_matches(pca, X)


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_a_block_of_low_rank_or_inside_the_basis_is_still_made_orthonormal(rank):
    rng = np.random.default_rng(rank)
    basis = np.linalg.qr(rng.standard_normal((30, 18)))[0].T
    outside = rng.standard_normal((15, rank)) @ rng.standard_normal((rank, 30))
    block = 1e8 * rng.standard_normal((15, 18)) @ basis + outside
    together = np.concatenate([basis, extend_basis(block, basis, rng)])
    np.testing.assert_allclose(together @ together.T, np.eye(30), atol=1e-13)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_the_null_component_of_wide_data_is_a_unit_vector(device, dtype):
    X = planted_bytes(20, 3000).astype(dtype)
    pca = fitted(X, 20, "gram_eigh", device)
    assert pca.explained_variance_[-1] == 0
    assert_matches(pca, X)


def test_signs_agree_on_mirrored_images(device):
    images = planted_bytes(150, 64).reshape(-1, 8, 8)
    X = np.concatenate([images, images[:, :, ::-1]])
    for solver in SOLVERS:
        np.testing.assert_allclose(fitted(X, 12, solver, device).components_, svd_pca(X, 12).components, atol=1e-3)


@pytest.mark.parametrize("far", [1, 30])
@pytest.mark.parametrize("dtype", ["f4", "i4", "u2"])
def test_column_statistics_of_columns_near_and_far_from_zero(dtype, far):
    X = np.random.default_rng(0).standard_normal((3000, 40)) * 5 + np.geomspace(30, 450, 40)
    X[:, :far] += 60_000
    X[:, -1], X[:, -2] = 0.1 if dtype == "f4" else 77, 0
    X = X.astype(dtype)
    moments, exact = measure(CpuBackend(1), Batch(X)), X.astype(float)
    np.testing.assert_allclose(moments.mean, exact.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(moments.squares[:-2], 3000 * exact.var(axis=0)[:-2], rtol=1e-10)
    assert not moments.squares[-2:].any() and not moments.offset[-2:].any()


@pytest.mark.parametrize("solver", [*SQUARING, "auto"])
@pytest.mark.parametrize("cause", ["a sentinel row", "an offset that is not removed"])
def test_variances_lost_beside_a_huge_one_are_not_taken_for_zeros(device, solver, cause):
    X, center = planted(600, 40, falling, dtype=np.float32), cause == "a sentinel row"
    if center:
        X[17] = 2**31 - 1
    else:
        X = X.astype(float) + 1e8
    if solver == "auto":
        expected = svd_pca(X, 3, center=center).variances
        np.testing.assert_allclose(fitted(X, 3, solver, device, center=center).explained_variance_, expected, rtol=1e-5)
    else:
        with pytest.warns(AccuracyWarning, match="from 2 on are lost"):
            fitted(X, 3, solver, device, center=center)


@pytest.mark.parametrize("solver", [*SQUARING, "auto"])
@pytest.mark.parametrize("kind", ["float32", "bytes", "sparse"])
def test_true_zeros_pass_that_check(device, solver, kind):
    X = planted(300, 200, [3, 2, 1], offset=2, dtype=np.float32)
    X = X if kind == "float32" else np.tile(planted_bytes(4, 200), (20, 1))
    pca = fitted(scipy.sparse.csr_array(X) if kind == "sparse" else X, 6, solver, device)
    assert pca.report_.solver != "full" and not pca.explained_variance_[3:].any()
    np.testing.assert_allclose(pca.explained_variance_[:3], svd_pca(X, 3).variances, rtol=1e-5)


def test_long_sparse_sums_of_equal_values():
    rng, n = np.random.default_rng(0), 200_000
    shares = 1 / np.arange(1, 61) ** 2
    columns = rng.choice(60, n, p=shares / shares.sum())
    pca = fitted(scipy.sparse.csr_array((np.ones(n), columns, np.arange(n + 1))), 3, "randomized", "cpu")
    seen = np.bincount(columns) / n
    expected = np.linalg.eigvalsh(np.diag(seen) - np.outer(seen, seen))[::-1][:3] * n / (n - 1)
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-8)
    assert pca.report_.passes < 20


@pytest.mark.parametrize("offset", [30, 1e4])
@pytest.mark.parametrize("scale", [False, True])
def test_full_columns_far_from_zero_in_a_sparse_matrix(offset, scale):
    X = np.random.default_rng(0).poisson(1 / np.arange(1, 101), (20_000, 100)).astype(np.float32)
    X[:, :20] += (offset * X[:, :20].std(axis=0)).round()
    X[:, 20:26] += X[:, :6] - X[:, :6].min(axis=0)
    pca = PCA(5, svd_solver="randomized", scale=scale, device="cpu").fit(scipy.sparse.csr_array(X))
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(X, 5, scale=scale).variances, rtol=1e-8)
    assert pca.report_.passes < 20


def test_long_dense_sums_of_equal_values(device):
    X = np.where(np.random.default_rng(0).random((2_000_000, 1)) < 0.3, 0.1, 0.7).astype(np.float32)
    variance = fitted(X, 1, "randomized", device).explained_variance_
    np.testing.assert_allclose(variance, X.astype(float).var(ddof=1), rtol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_tiny_weights(device, solver):
    X = planted(300, 40, falling, dtype=np.float32)
    assert_matches(
        PCA(4, svd_solver=solver, ddof=0, device=device).fit(X, sample_weight=np.full(300, 1e-46)), X, ddof=0
    )


@pytest.mark.parametrize("total", [1 - 1e-16, 1, 1 + 1e-7])
def test_weights_that_sum_to_one_leave_nothing_to_divide_by(total):
    with pytest.raises(InputError, match=r"weights sum to 1.*ddof=0"):
        PCA(2).fit(planted(64, 5, falling[:5]), sample_weight=np.full(64, total / 64))


@pytest.mark.parametrize("solver", SQUARING)
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_roundings_that_add_up(kind, solver):
    X = hard_floats(kind, 354, 40, seed=3)
    k = 1 if kind == "far row" else 20
    np.testing.assert_allclose(fitted(X, k, solver, "cpu").explained_variance_, svd_pca(X, k).variances, rtol=1e-5)


def test_huge_values_do_not_swallow_the_small_terms_of_the_second_gram_pass(device):
    X, spikes = (np.random.default_rng(0).random((1000, 1500), "f4") < 0.02).astype("f4"), np.arange(40)
    X[:, :40] = 0
    X[spikes, spikes] = 1000 + 200 * spikes
    np.testing.assert_allclose(
        fitted(X, 40, "gram_eigh", device).explained_variance_, svd_pca(X, 40).variances, rtol=1e-6
    )


@pytest.mark.parametrize(("decay", "precision"), [(1.3, "single"), (3, "double")])
def test_all_the_components_of_long_data_take_one_pass(decay, precision):
    X = planted(100_000, 40, falling**decay, dtype=np.float32)
    pca = fitted(X, None, "covariance_eigh", "cpu")
    assert (pca.report_.precision, pca.report_.passes) == (precision, 1)
    assert_matches(pca, X)


def test_a_gram_matrix_in_single_precision_serves_far_below_a_dominant_variance():
    X = planted(800, 3000, np.append(3e3, falling), dtype=np.float32)
    pca = fitted(X, 5, "gram_eigh", "cpu")
    assert (pca.report_.precision, pca.report_.passes) == ("single", 2)
    assert_matches(pca, X)
