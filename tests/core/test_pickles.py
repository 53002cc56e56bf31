"""Pickles of every format open, and carry on."""

import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
from oracle import ROOT, assert_matches, svd_pca

from gpu_pca import PCA


def released(name, version=1):
    return pickle.loads((ROOT / "tests" / "fixtures" / f"pickles-v{version}" / f"{name}.pickle").read_bytes())


def fixture_rows():
    rows, columns = np.ogrid[:40, :6]
    return np.sin(rows * (columns + 1.0)) * (columns + 1) + np.cos(rows) + columns


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_fitted_estimator_transforms_and_takes_more_rows(version):
    pca, X = released("fitted", version), pd.DataFrame(fixture_rows(), columns=list("abcdef"))
    assert_matches(pca, X[:30], rtol=1e-12, scale=True)
    expected = svd_pca(X[:30], 3, scale=True)
    np.testing.assert_allclose(pca.transform(X[:30]), expected.scores / np.sqrt(expected.variances), atol=1e-12)
    assert (list(pca.feature_names_in_), pca.report_.solver) == (list("abcdef"), "covariance_eigh")
    assert_matches(pca.partial_fit(X[30:]), X, rtol=1e-12, scale=True)


@pytest.mark.parametrize("name", ["partial-fit", "partial-fit-solved"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_estimator_in_the_middle_of_partial_fit_goes_on(name, version):
    X, repeats = fixture_rows(), np.r_[np.ones(20, int), 1:6, np.ones(15, int)]
    assert_matches(released(name, version), np.repeat(X[:25], repeats[:25], axis=0), rtol=1e-12)
    assert_matches(released(name, version).partial_fit(X[25:]), np.repeat(X, repeats, axis=0), rtol=1e-12)


def test_an_opened_array_can_be_fitted():
    assert_matches(PCA(3).fit(released("open-data-array")), fixture_rows(), rtol=1e-12)


def test_score_powers_transform():
    scores = fixture_rows()[:, :2]
    np.testing.assert_array_equal(released("score-powers").transform(scores)[:, :2], scores)


def test_a_pickled_estimator_names_no_module_that_may_move():
    X = pd.DataFrame(fixture_rows())
    pca = PCA(2).partial_fit(X[:20]).partial_fit(X[20:])
    assert pca.n_components_ == 2
    texts = {argument for _, argument, _ in pickletools.genops(pickle.dumps(pca)) if isinstance(argument, str)}
    assert {text for text in texts if text.startswith("gpu_pca")} == {"gpu_pca.api.estimator", "gpu_pca.pickling"}
