"""Few rows are fitted without a job, and must get what a job would give."""

import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import HARD_KINDS, assert_matches, hard_floats, planted, planted_bytes, svd_pca

from gpu_pca import PCA, InputError, open_data
from gpu_pca.backends.threads import Helpers

# Tall and wide: through a copy, and through the kernels.
SHAPES = [(300, 20), (20, 300), (30_000, 12), (24, 50_000)]
falling = 1 / np.arange(1, 12)


@pytest.fixture
def no_job(monkeypatch):
    monkeypatch.delattr("gpu_pca.core.fit.Job")
    monkeypatch.setattr("gpu_pca.core.short_fit.available_threads", lambda: 3)


def is_short(pca):
    return "too little to plan" in pca.report_.plan


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i2", "u1"])
@pytest.mark.parametrize(("center", "scale"), [(True, False), (True, True), (False, False), (False, True)])
def test_the_model_and_the_scores_are_those_of_the_svd(no_job, shape, dtype, center, scale):
    X = planted(*shape, falling)
    X = (15 * X / X.std() + 120).clip(0, 255).astype(dtype)
    X[:, 3] = 7
    pca = PCA(4, center=center, scale=scale, ddof=0, whiten=True, device="cpu", client=False)
    scores, truth = pca.fit_transform(X), svd_pca(X, 4, center, scale, ddof=0)
    assert_matches(pca, X, center=center, scale=scale, ddof=0)
    np.testing.assert_allclose(scores, truth.scores / np.sqrt(truth.variances), atol=1e-4)


@given(
    st.integers(2, 90),
    st.integers(1, 90),
    st.sampled_from([None, 0.9, 1]),
    st.sampled_from([0, 1e6, 1e12]),
    st.sampled_from("CF"),
)
def test_any_small_shape_and_offset(n, d, k, offset, order):
    X = np.asarray(planted(n, d, 1 / np.arange(1, min(n - 1, d) + 1), offset=offset), order=order)
    before = X.copy()
    pca = PCA(k, device="cpu").fit(X)
    assert is_short(pca) and np.array_equal(X, before)
    assert_matches(pca, X)


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(("rows", "k"), [(700, 3), (700, 40), (9000, 3)])
def test_hard_data(kind, rows, k):
    X = hard_floats(kind, rows, 110)
    assert_matches(PCA(k, device="cpu").fit(X), X)


@pytest.mark.parametrize("shape", [(400, 150), (150, 400), (400, 40)], ids=str)
@pytest.mark.parametrize("k", [2, 0.5])
def test_every_copy_of_a_repeated_variance_is_found(no_job, shape, k):
    X = planted(*shape, [3] * 6 + [1] * 30)
    assert_matches(PCA(k, device="cpu").fit(X), X)


@pytest.mark.parametrize("shape", [(3000, 50), (50, 3000), (9000, 200)], ids=str)
def test_components_of_bytes_have_the_bits_of_a_planned_fit(shape):
    X = planted_bytes(*shape)
    short, planned = (PCA(3, device="cpu", memory_limit=limit).fit(X) for limit in (None, "1GB"))
    assert is_short(short) and not is_short(planned)
    np.testing.assert_array_equal(short.explained_variance_, planned.explained_variance_)


def test_variances_that_squares_would_lose_are_left_to_a_planned_fit():
    X = planted(200, 6, 10.0 ** -np.arange(0, 18, 3))
    pca = PCA(device="cpu").fit(X)
    assert pca.report_.solver == "full"
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(X).variances, rtol=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_value_is_named(shape, bad, word):
    X = planted(*shape, falling)
    X[7, 2] = bad
    with pytest.raises(InputError, match=f"{word}: row 7 .* column 2"):
        PCA(2, device="cpu").fit(X)
    with pytest.raises(InputError, match=rf"'2' has .*{word}.* row 8 \(index '7'\)"):
        PCA(2, device="cpu").fit(pd.DataFrame(X))


def test_a_file_and_a_frame_with_row_names_need_no_job(no_job, monkeypatch, tmp_path):
    X = planted(200, 20, falling, offset=3)
    np.save(tmp_path / "x.npy", X)
    monkeypatch.delattr("gpu_pca.api.fitted.open_scoring")
    for data in (tmp_path / "x.npy", pd.DataFrame(X, index=pd.date_range("2020", periods=200))):
        scores = PCA(3, device="cpu").fit(data).transform(data)
        np.testing.assert_allclose(scores, svd_pca(X, 3).scores, atol=1e-10)


def test_more_rows_can_follow_exactly(no_job):
    X = planted(500, 20, 1 / np.arange(1, 21), offset=1e4, dtype="f4")
    assert_matches(PCA(3, device="cpu").fit(X[:300]).partial_fit(X[300:]), X, rtol=1e-10)


@pytest.mark.parametrize("columns", [list("abcd"), range(4), range(10, 2, -2)], ids=str)
def test_a_plain_frame_gives_the_labels_of_any_other(columns):
    frame = pd.DataFrame(planted(50, 4, [4, 3, 2, 1]), columns=columns)
    plain, other = (PCA(2).fit(one) for one in (frame, frame.astype("Float64")))
    pd.testing.assert_frame_equal(plain.loadings(), other.loadings())
    np.testing.assert_allclose(plain.transform(frame.iloc[:, ::-1]), svd_pca(frame, 2).scores, atol=1e-10)


@pytest.mark.parametrize("offset", [0, 3, 30, 1e3, 1e5])
@pytest.mark.parametrize("rows", [5, 3000])
def test_scores_in_single_precision_keep_their_digits_at_any_distance_from_zero(offset, rows):
    X = planted(3000, 70, 1 / np.arange(1, 71) ** 1.5, offset=offset / 8, dtype="f4")
    pca = PCA(20, device="cpu").fit(X)
    exact = (X[:rows] - pca.mean_) @ pca.components_.T.astype(float)
    assert abs((pca.transform(X[:rows]) - exact) / np.sqrt(pca.explained_variance_)).max() < 3e-5


@pytest.mark.parametrize("width", [8, 256, 4000])
@pytest.mark.parametrize("offset", [0.3, 1, 3, 10, 125])
def test_a_mean_in_the_first_column_does_not_round_the_terms_after_it(width, offset):
    X = np.random.default_rng(0).standard_normal((250, width)).astype("f4")
    X[:, 0] = X[:, 0] * (1.5 + np.sqrt(width / 250)) + offset
    pca = PCA(5, device="cpu").fit(X)
    exact = (X - pca.mean_) @ pca.components_.T.astype(float)
    assert abs((pca.transform(X) - exact) / np.sqrt(pca.explained_variance_)).max() < 1e-5


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)], ids=str)
@pytest.mark.parametrize("labelled", [False, True])
def test_a_frame_of_another_byte_order(shape, labelled):
    X = planted(*shape, falling)
    frame = pd.DataFrame(X.astype(">f8")).add_prefix("c")
    data = open_data(frame.assign(name="x"), columns=list(frame)) if labelled else frame
    np.testing.assert_allclose(PCA(2, device="cpu").fit_transform(data), svd_pca(X, 2).scores, atol=1e-10)


def test_one_row_is_too_few_whatever_is_asked_for():
    with pytest.raises(InputError, match="at least two rows"):
        PCA("mle").fit(np.ones((1, 3)))


@pytest.mark.parametrize("shape", [(100, 4), (30, 20), (20, 300)], ids=str)
def test_a_planned_fit_takes_the_same_solver(shape):
    X = planted(*shape, [3, 2, 1])
    short, planned = (PCA(2, device="cpu", memory_limit=limit).fit(X) for limit in (None, "1GB"))
    assert short.report_.solver == planned.report_.solver


def test_helpers_do_each_item_once_and_hand_back_an_error():
    helpers, done, met = Helpers(2), [], threading.Barrier(3, timeout=30)
    helpers.share(lambda item: (met.wait(), done.append(item)), range(9))
    assert sorted(done) == list(range(9))

    def fail_beside(caller):
        met.wait()
        if threading.get_ident() != caller:
            raise KeyError

    with pytest.raises(KeyError):
        helpers.share(fail_beside, [threading.get_ident()] * 3)
    helpers.close()
