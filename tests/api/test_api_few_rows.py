"""Small arrays are scored without a pass, and must get what a pass would give."""

import numpy as np
import pandas as pd
import pytest
from oracle import planted, svd_pca

from gpu_pca import PCA, InputError


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("dtype", "result"), [("f4", "f4"), ("f8", "f8"), ("i2", "f8")])
def test_one_row_needs_no_pass(monkeypatch, dtype, result, whiten):
    X = (100 * planted(60, 9, 1 / np.arange(1, 10), offset=50)).astype(dtype)
    pca, truth = PCA(3, scale=True, whiten=whiten, device="cpu").fit(X), svd_pca(X, 3, scale=True)
    by_a_pass = pca.transform(X[:1].view(np.memmap))
    monkeypatch.delattr("gpu_pca.api.fitted.open_scoring")
    scores = pca.transform(X[:1])
    np.testing.assert_allclose(scores, truth.scores[:1] / (np.sqrt(truth.variances) if whiten else 1), rtol=1e-5)
    assert scores.dtype == by_a_pass.dtype == result


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_in_a_constant_column_is_named(bad):
    X = planted(60, 9, 1 / np.arange(1, 10))
    X[:, 4] = 1
    pca, X[0, 4] = PCA(3, device="cpu").fit(X), bad
    with pytest.raises(InputError, match="olumn 4"):
        pca.transform(X[:1])


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f2", "F"), ("u1", "C"), ("f8", "F")])
def test_many_rows_get_the_same_scores_and_a_bad_one_is_named(dtype, order):
    X = (20 * planted(500, 90, 1 / np.arange(1, 31), offset=6)).astype(dtype)
    pca, truth = PCA(5, whiten=True, device="cpu", client=False).fit(X), svd_pca(X, 5)
    many = np.array(np.tile(X, (101, 1)), order=order)
    expected = np.tile(truth.scores / np.sqrt(truth.variances), (101, 1))
    np.testing.assert_allclose(pca.transform(many), expected, atol=1e-5)
    if many.dtype.kind == "f":
        many[40_000, 7] = np.nan
        with pytest.raises(InputError, match="40000"):
            pca.transform(many)


@pytest.mark.parametrize("columns", [list("abcdef"), range(6), np.arange(6) / 2], ids=["names", "default", "numbers"])
def test_a_few_rows_of_a_frame_need_no_pass_unless_they_must_be_matched(monkeypatch, columns):
    frame = pd.DataFrame(planted(50, 6, [6, 5, 4, 3, 2, 1], offset=3), columns=columns)
    pca, expected = PCA(3).fit(frame), svd_pca(frame, 3).scores[:4]
    np.testing.assert_allclose(pca.transform(frame.iloc[:4, ::-1]), expected, atol=1e-10)
    with pytest.raises(InputError, match="row 2"):
        pca.transform(frame[:4].mask(frame[:4] == frame.iloc[1, 1]))
    monkeypatch.delattr("gpu_pca.api.fitted.open_scoring")
    np.testing.assert_allclose(pca.transform(frame[:4]), expected, atol=1e-10)
