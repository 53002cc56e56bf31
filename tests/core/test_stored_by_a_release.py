"""What version 0.1 stored with each of its features opens whole: models, pickles, and checkpoints in mid-fit.

The fixture was written by that release from the data below, and is never written again.
"""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
from oracle import ROOT, assert_matches, svd_pca

from gpu_pca import PCA, load, open_data

pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


def rows(n=60, d=12):
    """Returns three strong components and a little of the others, by arithmetic that no library's version changes."""
    row, column = np.ogrid[:n, :d]
    waves = sum(np.sin(row * (0.3 + at)) * np.cos(column * (0.7 + at)) * 8 / 2**at for at in range(3))
    return np.rint(256 * waves) / 256 + (row * row * (column + 1) + 7 * column * column + row) % 251 / 500 + column


def gappy_rows():
    X = rows()
    X[np.arange(0, 60, 4), np.arange(15) % 5] = np.nan
    return X


def pictures():
    return (rows(6, 8 * 8 * 3) * 7 % 256).astype(np.uint8).reshape(6, 8, 8, 3)


def patches():
    return pictures().reshape(6, 2, 4, 2, 4, 3).swapaxes(2, 3).reshape(24, -1)


def completed(X, k):
    """Returns the fixed point of regularised iterative PCA, by a float64 SVD in each step."""
    gaps, (n, d) = np.isnan(X), X.shape
    filled = np.where(gaps, np.nanmean(X, axis=0), X)
    for _ in range(500):
        pca = svd_pca(filled, k)
        noise = pca.all_variances[k:].sum() * (n - 1) / ((n - 1 - k) * (d - k) - gaps.sum())
        filled = np.where(gaps, pca.scores * (1 - noise / pca.variances) @ pca.components + pca.mean, X)
    return filled


def assert_completed(pca):
    """An iteration ends near its fixed point, so the mean too is held to the promised 1e-5."""
    expected = svd_pca(completed(gappy_rows(), 3), 3)
    np.testing.assert_allclose(pca.explained_variance_, expected.variances, rtol=1e-5)
    np.testing.assert_allclose(pca.mean_, expected.mean, atol=1e-5)
    np.testing.assert_allclose(pca.components_, expected.components, atol=2e-5)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(ROOT / "tests" / "fixtures" / "features-v2.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(params=["model file", "pickle"])
def opened(request, stored):
    if request.param == "pickle":
        return lambda name: pickle.loads((stored / f"{name}.pickle").read_bytes())
    return lambda name: load(stored / f"{name}.npz")


def test_kept_sums_take_more_rows_exactly(opened):
    assert_matches(opened("sums").partial_fit(rows()[40:]), rows(), rtol=1e-10, scale=True)


def test_zca_whitens(opened):
    X = rows()
    exact = svd_pca(X)
    expected = exact.scores / np.sqrt(exact.variances + 0.01) @ exact.components
    np.testing.assert_allclose(opened("zca").transform(X), expected, atol=1e-9)


def test_patches_are_cut_again(opened):
    pca = opened("patches")
    assert_matches(pca, patches())
    scores = pca.transform(open_data(pictures(), patches=4))
    np.testing.assert_allclose(scores, svd_pca(patches(), 3).scores.reshape(6, 2, 2, 3), atol=1e-2)


def test_pixels_are_cut_again(opened):
    pixels = pictures().reshape(-1, 3)
    scores = opened("pixels").transform(open_data(pictures(), feature_axis=-1))
    np.testing.assert_allclose(scores, svd_pca(pixels, 2).scores.reshape(6, 8, 8, 2), atol=1e-2)


def test_imputed_gaps_are_filled_again(opened):
    pca, filled = opened("impute"), completed(gappy_rows(), 3)
    assert_completed(pca)
    np.testing.assert_allclose(pca.transform(gappy_rows()), svd_pca(filled, 3).scores, atol=1e-3)


def test_gaps_take_the_mean_again(opened):
    X = gappy_rows()
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    np.testing.assert_allclose(opened("mean").transform(X), svd_pca(filled, 3).scores, atol=1e-9)


def test_dropped_columns_stay_out(opened):
    X = gappy_rows()
    np.testing.assert_allclose(opened("drop-columns").transform(X), svd_pca(X[:, 5:], 3).scores, atol=1e-9)


def test_rows_with_gaps_are_dropped_again(opened):
    X = gappy_rows()
    whole, scores = ~np.isnan(X).any(axis=1), opened("drop-rows").transform(X)
    np.testing.assert_allclose(scores[whole], svd_pca(X[whole], 3).scores, atol=1e-9)
    assert np.isnan(scores[~whole]).all()


@pytest.mark.parametrize("when", ["early", "late"])
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized"])
def test_a_checkpoint_in_the_middle_of_imputing_resumes(stored, solver, when):
    folder = stored / f"imputing-{solver}-{when}"
    pca = PCA(3, missing="impute", svd_solver=solver, checkpoint=folder).fit(gappy_rows())
    assert "resuming" in " ".join(pca.report_.notes)
    assert_completed(pca)


@pytest.mark.parametrize("when", ["in-rough-pass", "after-rough-pass", "in-thin-pass"])
def test_a_checkpoint_in_the_middle_of_mixed_precision_resumes(stored, tmp_path, device, when):
    X, folder = rows(400, 96).astype(np.float32), shutil.copytree(stored / f"mixed-{when}", tmp_path / "ck")
    pca = PCA(3, svd_solver="covariance_eigh", device=device, checkpoint=folder).fit(X)
    assert "resuming" in " ".join(pca.report_.notes)
    assert_matches(pca, X)
