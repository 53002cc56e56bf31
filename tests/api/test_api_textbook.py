"""The textbook's PCA: reconstruction, choosing k, the likelihood, the covariance and powers of the scores."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from oracle import SOLVERS, planted, planted_bytes, svd_pca
from scipy.stats import multivariate_normal

from gpu_pca import PCA, InputError, ScorePowers, mean_and_covariance

VARIANCES = np.array([8, 4, 2, 1, 0.5, 0.5])
X = planted(60, 6, VARIANCES, offset=10.0)
MIXED_UNITS = X * [1, 10, 1e3, 1e-2, 5, 1]


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_total_error_is_the_discarded_variance(solver, device):
    errors = PCA(2, svd_solver=solver, device=device).fit(X).reconstruction_error(X)
    assert errors.sum() / 59 == pytest.approx(VARIANCES[2:].sum(), rel=1e-9)


def test_no_other_subspace_does_better():
    pca, rng = PCA(2).fit(X), np.random.default_rng(0)
    best = pca.reconstruction_error(X).sum()
    for nudge in np.logspace(-4, 1, 100):
        basis = np.linalg.qr((pca.components_ + nudge * rng.standard_normal((2, 6))).T)[0]
        centred = X - X.mean(axis=0) - nudge * rng.standard_normal(6)
        assert ((centred - centred @ basis @ basis.T) ** 2).sum() > best


@pytest.mark.parametrize("data", [X, X.T], ids=["tall", "wide"])
def test_the_error_is_zero_with_every_component(data):
    pca = PCA(min(len(data) - 1, data.shape[1])).fit(data)
    assert pca.reconstruction_error(data).max() < 1e-24
    assert pca.truncated(pca.n_components_ - 1).reconstruction_error(data).max() > 1e-3


@pytest.mark.parametrize("whiten", [False, True])
def test_errors_are_in_the_original_units(whiten):
    pca, exact = PCA(2, scale=True, whiten=whiten).fit(MIXED_UNITS), svd_pca(MIXED_UNITS, 2, scale=True)
    restored = exact.scores @ exact.components * exact.scale + exact.mean
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(MIXED_UNITS)), restored, rtol=1e-10)
    np.testing.assert_allclose(pca.reconstruction_error(MIXED_UNITS), ((MIXED_UNITS - restored) ** 2).sum(axis=1))


def test_uncentred_gives_the_eigenvectors_of_the_second_moment():
    pca = PCA(center=False, ddof=0).fit(X)
    values, vectors = np.linalg.eigh(X.T @ X / 60)
    np.testing.assert_allclose(pca.explained_variance_, values[::-1], rtol=1e-9)
    np.testing.assert_allclose(abs(pca.components_[0] @ vectors[:, -1]), 1)


def test_named_tables():
    frame = pd.DataFrame(X, columns=list("abcdef"), index=[f"row {i}" for i in range(60)])
    pca, exact = PCA(2).fit(frame), svd_pca(X, 2)
    summary = [[8**0.5, 0.5, 0.5], [2, 0.25, 0.75]]
    names, columns = ["PC1", "PC2"], ["standard_deviation", "proportion_of_variance", "cumulative_proportion"]
    pd.testing.assert_frame_equal(pca.summary(), pd.DataFrame(summary, names, columns))
    pd.testing.assert_frame_equal(pca.loadings(), pd.DataFrame(exact.components.T, frame.columns, names))
    pd.testing.assert_frame_equal(pca.scores(frame), pd.DataFrame(exact.scores, frame.index, names))


@pytest.mark.parametrize(("share", "count"), [(0.1, 1), (0.51, 2), (0.87, 3), (0.9, 4), (0.999, 6)])
def test_choosing_k_afterwards_equals_fitting_with_it(share, count):
    whole, direct = PCA().fit(X), PCA(share).fit(X)
    assert whole.n_components_for(share) == direct.n_components_ == count
    for cut in (whole.truncated(share), whole.truncated(count)):
        assert cut.n_components == cut.n_components_ == len(cut.report_.residuals) == count
        assert cut.noise_variance_ == pytest.approx(direct.noise_variance_)
        np.testing.assert_allclose(cut.score_samples(X), direct.score_samples(X))
        assert not np.shares_memory(cut.mean_, whole.mean_)


def test_a_share_or_count_out_of_reach():
    assert PCA().fit(planted(20, 6, [2, 1])).n_components_for(1) == 2
    pca = PCA(2).fit(X)
    with pytest.raises(InputError, match=r"explain 0\.75 .*n_components=0\.9"):
        pca.n_components_for(0.9)
    for share in (0, 95, "0.5", np.nan):
        with pytest.raises(InputError, match="share="):
            pca.n_components_for(share)
    for count in (3, None, "mle"):
        with pytest.raises(InputError, match="has 2 components"):
            pca.truncated(count)


@pytest.mark.parametrize("k", [2, 6])
def test_the_likelihood_is_a_density_in_the_original_units(k):
    pca, exact = PCA(k, scale=True).fit(MIXED_UNITS), svd_pca(MIXED_UNITS, scale=True)
    spectrum = exact.variances.copy()
    spectrum[k:] = spectrum[k:].sum() / max(1, 6 - k)
    covariance = exact.components.T * spectrum @ exact.components * np.outer(exact.scale, exact.scale)
    np.testing.assert_allclose(pca.get_covariance(), covariance, rtol=1e-9)
    np.testing.assert_allclose(pca.get_precision(), np.linalg.inv(covariance), rtol=1e-7)
    deviations = MIXED_UNITS - exact.mean
    distances = (deviations * np.linalg.solve(covariance, deviations.T).T).sum(axis=1)
    expected = -(distances + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    np.testing.assert_allclose(pca.score_samples(MIXED_UNITS), expected, rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [2, 3, 5])
def test_without_noise_rows_in_the_span_keep_their_order_and_others_are_ruled_out(k, dtype):
    plane = np.rint(8 * X[:, :2])
    flat = np.hstack([plane, plane, np.ones((60, 1))]).astype(dtype)
    pca = PCA(k).fit(flat)
    assert pca.noise_variance_ == 0
    densities, within = pca.score_samples(flat), multivariate_normal(plane.mean(axis=0), np.cov(plane.T)).logpdf(plane)
    np.testing.assert_allclose(densities - densities[0], within - within[0], atol=1e-4)
    assert -np.inf < pca.score(flat + np.eye(5)[4]) < -1e3
    np.testing.assert_allclose(pca.get_precision(), np.linalg.pinv(np.cov(flat.T), 1e-12), atol=1e-8)


def test_the_likelihood_of_images_needs_no_square_matrix():
    images = np.random.default_rng(0).integers(0, 256, (5, 400, 500), dtype=np.uint8)
    pca, exact = PCA(2).fit(images), svd_pca(images)
    noise, kept = exact.variances[2:].mean(), exact.variances[:2]
    distances = (exact.scores**2 / [*kept, noise, noise, noise]).sum(axis=1)
    volume = np.log(2 * np.pi * kept).sum() + (200_000 - 2) * np.log(2 * np.pi * noise)
    np.testing.assert_allclose(pca.score_samples(images) + volume / 2, -distances / 2, rtol=0, atol=0.1)
    with pytest.raises(InputError, match="200,000 × 200,000"):
        pca.set_params(memory_limit="1GB").get_covariance()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    "data",
    [np.full((5, 3), 7.0), np.c_[X, np.ones(60)], np.c_[X, X], X[:2], X[:, :1]],
    ids=lambda data: str(data.shape),
)
def test_degenerate_data_gives_no_nan_and_no_method_changes_anything(data, scale):
    data = data.copy()
    data.flags.writeable = False
    pca = PCA(whiten=True, scale=scale).fit(data)
    before = pickle.dumps(pca)
    results = [getattr(pca, name)(data[:1]) for name in ("transform", "scores", "reconstruction_error", "score")]
    results += [getattr(pca, name)() for name in ("summary", "loadings", "get_covariance", "get_precision")]
    results += [pca.truncated(0.9).transform(data), *mean_and_covariance(data, correlation=scale)]
    assert all(np.isfinite(np.asarray(result)).all() for result in results)
    scores = pca.transform(data)
    scores.flags.writeable = False
    np.testing.assert_allclose(pca.inverse_transform(scores), data)
    assert pickle.dumps(pca) == before


@pytest.mark.parametrize("data", [X + 1e8, X.astype(np.float32), planted_bytes(200, 7)], ids=["far", "single", "bytes"])
def test_mean_and_covariance(data, device, tmp_path):
    np.save(tmp_path / "x.npy", data)
    near = data.astype(np.float64) - data[0]
    for given in (data, tmp_path / "x.npy", da.from_array(data, chunks=(7, 2))):
        mean, covariance = mean_and_covariance(given, device=device)
        np.testing.assert_allclose(mean, near.mean(axis=0) + data[0], rtol=1e-14)
        np.testing.assert_allclose(covariance, np.cov(near.T), rtol=1e-11)
    correlation = mean_and_covariance(data, correlation=True, device=device)[1]
    np.testing.assert_allclose(correlation, np.corrcoef(near.T), rtol=1e-11)
    assert (correlation == correlation.T).all() and (correlation.diagonal() == 1).all()


def test_weighted_covariance_of_a_table(tmp_path):
    pd.DataFrame(X, columns=list("abcdef")).to_csv(tmp_path / "x.csv", index=False)
    weights = np.arange(60) % 4
    covariance = mean_and_covariance(tmp_path / "x.csv", sample_weight=weights, ddof=0)[1]
    np.testing.assert_allclose(covariance, np.cov(X.T, fweights=weights, ddof=0), rtol=1e-11)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (X[:1], {}, "ddof=1"),
        (X[:0], {}, "0 sample"),
        (X * 1e-170, {}, "underflow"),
        (X * 1e170, {}, "overflow"),
        (X, {"correlation": "pearson"}, "correlation="),
        (np.zeros((2, 9000)), {"memory_limit": "100MB"}, "9,000 × 9,000 .* use PCA"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_covariance_that_cannot_be_given(data, arguments, message):
    with pytest.raises(InputError, match=message):
        mean_and_covariance(data, **arguments)


def test_score_powers():
    scores, expected = [[2, -3], [10**7, 0]], [[2, -3, 4, 9, 8, -27], [1e7, 0, 1e14, 0, 1e21, 0]]
    np.testing.assert_allclose(ScorePowers(3).fit_transform(scores), expected, rtol=1e-15)
    lazy = ScorePowers(3).fit_transform(da.from_array(np.array(scores), chunks=1))
    np.testing.assert_allclose(lazy.compute(), expected, rtol=1e-15)
    named = ScorePowers().set_output(transform="pandas").fit_transform(PCA(2).fit(X).scores(X))
    assert list(named) == ["PC1", "PC2", "PC1^2", "PC2^2"]
    with pytest.raises(InputError, match="degree=0"):
        ScorePowers(0).fit(scores)
    with pytest.raises(InputError, match="not finite in float32"):
        ScorePowers(6).fit_transform(np.array(scores, np.float32))
