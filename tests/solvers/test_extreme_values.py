"""Rows whose scale hides the answer from a careless method. Each result is right, or says that it is not."""

import dask.array as da
import numpy as np
import pytest
from oracle import planted, svd_pca

from gpu_pca import PCA, AccuracyWarning, InputError

pytestmark = pytest.mark.usefixtures("either_way")


def counts_with_a_sentinel(value):
    X = np.random.default_rng(0).poisson(0.03, (5000, 12))
    X[17] = value
    return X


def test_one_huge_row_does_not_zero_the_other_variances(device):
    X = counts_with_a_sentinel(2**31 - 1)
    variances = PCA(3, device=device).fit(X).explained_variance_
    np.testing.assert_allclose(variances, svd_pca(X, 3).variances, rtol=1e-5)
    np.testing.assert_allclose(variances, [1.1e16, 0.0347, 0.0327], rtol=0.01)


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
def test_a_solver_that_cannot_see_past_a_huge_row_says_so(device, solver):
    with pytest.warns(AccuracyWarning, match='svd_solver="full"'):
        PCA(3, svd_solver=solver, device=device).fit(counts_with_a_sentinel(2**31 - 1))


def test_a_row_too_huge_for_any_solver_gets_a_warning(device):
    with pytest.warns(AccuracyWarning, match="Variances 2 to 3 are below"):
        PCA(3, device=device).fit(counts_with_a_sentinel(10**12))


@pytest.mark.parametrize("precision", ["auto", "double"])
@pytest.mark.parametrize(("n", "d", "offset"), [(500, 8, 1e6), (20, 300, 1e4)])
def test_float32_far_from_zero_scores_rightly_without_centring(device, n, d, offset, precision):
    X = (np.random.default_rng(0).standard_normal((n, d)) * np.linspace(3, 1, d) + offset).astype(np.float32)
    pca, expected = PCA(3, center=False, precision=precision, device=device), svd_pca(X, 3, center=False)
    for scores in (pca.fit_transform(X), pca.transform(X)):
        assert scores.dtype == np.float32
        spreads = np.sqrt(expected.variances)
        np.testing.assert_allclose(scores / spreads, expected.scores / spreads, atol=1e-4)


def test_the_errors_of_huge_float32_values_are_finite(device):
    X = (planted(200, 6, 1 / np.arange(1, 7)) * 1e20).astype(np.float32)
    centred = X - X.mean(axis=0, dtype=np.float64)
    expected = (centred**2).sum(axis=1) - (svd_pca(X, 2).scores ** 2).sum(axis=1)
    np.testing.assert_allclose(PCA(2, device=device).fit(X).reconstruction_error(X), expected, rtol=1e-4)


def test_scores_beyond_float32_are_refused(device):
    X = np.repeat(np.float32([[3e38], [-3e38], [1e38]]), 16, axis=1)
    with pytest.raises(InputError, match="so large"):
        PCA(1, device=device).fit_transform(X)


def test_the_errors_of_rows_far_beyond_the_model_s_are_finite_or_refused():
    X = planted(200, 6, 1 / np.arange(1, 7), dtype=np.float32)
    pca = PCA(2).fit(X)
    np.testing.assert_allclose(
        pca.reconstruction_error(X * 1e20), 1e40 * pca.reconstruction_error(X).astype(float), 1e-3
    )
    with pytest.raises(InputError, match="Convert the rows to float64"):
        pca.reconstruction_error(da.from_array(X * 1e20)).compute()


@pytest.mark.parametrize("n", [30, 1000])
def test_the_rounding_of_float32_rows_on_a_line_is_no_cause_for_a_warning(device, n):
    X = planted(n, 6, [1.0], dtype=np.float32)
    variances = PCA(3, svd_solver="covariance_eigh", device=device).fit(X).explained_variance_
    np.testing.assert_allclose(variances, [1, 0, 0], rtol=1e-6)
