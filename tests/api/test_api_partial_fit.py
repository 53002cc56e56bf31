import copy
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from oracle import assert_matches, planted, planted_bytes, svd_pca
from sklearn.exceptions import NotFittedError

from gpu_pca import PCA, AccuracyWarning, InputError, load, merge
from gpu_pca.solvers import covariance

X = planted(1500, 6, 3.0 ** -np.arange(6), offset=1e6)


def fed(pca, *batches):
    for batch in batches:
        pca.partial_fit(batch)
    return pca


@pytest.mark.parametrize("size", [1, 7, 600, 1500])
@pytest.mark.parametrize("settings", [{}, {"scale": True, "ddof": 0}], ids=str)
def test_batches_of_any_size_are_exact(size, settings, device):
    pca = fed(PCA(4, device=device, **settings), *np.split(X, range(size, 1500, size)))
    assert pca.n_samples_ == 1500
    assert_matches(pca, X, rtol=1e-11, **settings)


@pytest.mark.parametrize("k", [None, 0.9, "mle"])
def test_every_way_to_ask_for_components(k):
    pca, direct = fed(PCA(k, whiten=True), X[:700], X[700:]), PCA(k, whiten=True).fit(X)
    np.testing.assert_allclose(pca.transform(X), direct.transform(X), atol=1e-7)
    assert pca.noise_variance_ == pytest.approx(direct.noise_variance_)


def test_dtypes_may_be_mixed():
    data = planted_bytes(2100, 5)
    single = fed(PCA(), data[:700].astype(np.float32), data[700:710].astype(np.float32))
    assert single.components_.dtype == np.float32
    for pca in (
        fed(single, data[710:]),
        fed(PCA(), data[:700], data[700:1400].astype(np.float16), data[1400:].tolist()),
    ):
        assert pca.components_.dtype == np.float64
        assert_matches(pca, data, rtol=1e-11)


@pytest.mark.filterwarnings("ignore:No header found")
def test_streamed_batches_with_weights(tmp_path):
    weights = np.arange(1500) % 3
    np.save(tmp_path / "a.npy", X[:600])
    np.savetxt(tmp_path / "b.csv", X[600:900], delimiter=",")
    lazy = da.from_array(X[900:1490], chunks=(50, 4))
    pca = PCA(3)
    batches = [tmp_path / "a.npy", tmp_path / "b.csv", lazy[lazy[:, 0] > 0], *X[1490:, None]]
    for batch, part in zip(batches, np.split(weights, [600, 900, *range(1490, 1500)]), strict=True):
        pca.partial_fit(batch, sample_weight=part)
    assert pca.n_samples_ == weights.sum()
    assert_matches(pca, X.repeat(weights, axis=0), rtol=1e-11)


def test_a_reused_buffer_and_columns_in_another_order():
    pca, buffer = PCA(), np.empty((10, 6))
    for start in range(0, 50, 10):
        buffer[:] = X[start : start + 10]
        pca.partial_fit(buffer)
    assert_matches(pca, X[:50])
    frame = pd.DataFrame(X, columns=list("abcdef"))
    assert_matches(fed(PCA(), frame[:20], frame[20:40].iloc[:, ::-1], frame[40:].iloc[:, ::-1]), X)


def test_it_solves_only_when_asked_and_carries_on_after_a_pickle(monkeypatch):
    solves, decompose = [], covariance.decompose
    monkeypatch.setattr(covariance, "decompose", lambda *given: solves.append(1) or decompose(*given))
    pca = pickle.loads(pickle.dumps(fed(PCA(3), X[:600], X[600:610])))
    assert (pca.n_samples_, pca.n_features_in_, len(solves)) == (610, 6, 0)
    assert_matches(pca, X[:610])
    earlier = copy.copy(pca)
    pca = fed(pickle.loads(pickle.dumps(pca)), X[610:620], X[620:])
    assert len(solves) == 1
    assert_matches(pca, X)
    assert_matches(earlier.partial_fit(X[-1:]), X[[*range(610), -1]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [3, 700])
@pytest.mark.parametrize(
    ("spoil", "weight", "message"),
    [
        (lambda batch: np.r_[batch, [[np.nan] * 6]], None, "NaN"),
        (lambda batch: np.full_like(batch, 1e200), None, "overflow"),
        (lambda batch: batch[:, :5], None, "5 features"),
        (lambda batch: batch[:0], None, "0 sample"),
        (lambda batch: batch, [1, 2], "sample_weight"),
        (lambda batch: batch, [0, 0], "sample_weight"),
        (lambda batch: batch, [[1], [2, 3]], "sample_weight"),
        (lambda batch: batch, -1, "sample_weight"),
    ],
)
def test_a_bad_batch_changes_nothing(spoil, weight, message, rows):
    for pca in (fed(PCA(2), X[:20], X[20:30]), PCA().fit(X)):
        before = pickle.dumps(pca)
        with pytest.raises(InputError, match=message):
            pca.partial_fit(spoil(X[:rows]), sample_weight=weight)
        assert pickle.dumps(pca) == before


def test_too_few_rows_for_a_result_is_no_dead_end():
    pca = PCA(3).partial_fit(X[:1])
    assert not hasattr(pca, "components_")
    assert "PCA" in pca._repr_html_()
    with pytest.raises(NotFittedError, match=r"seen 1 sample.*needs 3"):
        pca.transform(X)
    assert_matches(pca.partial_fit(X[1:9]), X[:9])


@pytest.mark.parametrize("settings", [{}, {"scale": True}, {"center": False, "ddof": 0}], ids=str)
@pytest.mark.parametrize("first", [4, 500])
def test_a_model_that_holds_all_the_variance_is_carried_on(settings, first, tmp_path):
    data = np.insert(X - 1e6 + 1, 2, 0.1, axis=1)
    PCA(**settings).fit(data[:first]).save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz").partial_fit(data[first:])
    expected = PCA(svd_solver="full", **settings).fit(data)
    np.testing.assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-9)
    np.testing.assert_allclose(pca.scale_, expected.scale_, rtol=1e-9)
    with pytest.raises(InputError, match="cannot change"):
        pca.set_params(scale=not pca.scale).partial_fit(data)


@pytest.mark.parametrize("solver", ["full", "covariance_eigh"])
@pytest.mark.parametrize("settings", [{}, {"scale": True, "center": False}], ids=str)
def test_a_fit_of_narrow_data_is_carried_on(solver, settings):
    pca = PCA(2, svd_solver=solver, **settings).fit(X[:300] - 1e6)
    for estimator in (copy.copy(pca), pca):
        assert_matches(estimator.partial_fit(X[300:] - 1e6), X - 1e6, rtol=1e-9, **settings)


def test_earlier_data_is_never_forgotten_in_silence(tmp_path):
    PCA(2).fit(X).save(tmp_path / "model.npz")
    for pca in (load(tmp_path / "model.npz"), PCA(2, svd_solver="randomized").fit(X), fed(PCA(), X).truncated(2)):
        with pytest.warns(AccuracyWarning, match="may be too low by up to"):
            assert pca.partial_fit(X).n_samples_ == 3000


@pytest.mark.parametrize("settings", [{"n_components": 0.5}, {"n_components": 2, "keep_sums": True}], ids=str)
def test_a_matrix_that_cannot_fit_points_to_what_can(settings):
    wide, pca = np.eye(3, 20_000) * [[1], [2], [3]], PCA(memory_limit="500MB", **settings)
    with pytest.raises(InputError, match=r"20,000 × 20,000 .* a whole number of components .* give fit all the data"):
        pca.partial_fit(wide)
    assert_matches(pca.set_params(n_components=2, keep_sums=False).partial_fit(wide), wide)


def test_variances_beyond_the_covariance_are_warned_of():
    pca = PCA().partial_fit(planted(50, 3, [1, 1e-3, 1e-12]))
    with pytest.warns(AccuracyWarning, match="Variances 3"):
        pca.summary()


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("settings", [{}, {"scale": True}, {"center": False}], ids=str)
def test_the_first_rows_of_wide_data_are_solved_without_their_matrix(dtype, settings, device):
    wide = planted_bytes(400, 600).astype(dtype).reshape(400, 20, 30)
    pca = fed(PCA(4, device=device, **settings), *np.split(wide[:120], 4))
    assert pca.report_.solver == "gram_eigh" and pca.sample_shape_ == (20, 30) and pca.n_samples_ == 120
    assert pca.components_.dtype == PCA(4).fit(wide).components_.dtype
    assert_matches(pca, wide[:120], rtol=1e-10, **settings)
    other = fed(PCA(4, device=device, **settings), wide[120:150])
    assert_matches(merge([pca, other]), wide[:150], rtol=1e-10, **settings)
    pca = fed(pickle.loads(pickle.dumps(pca)), *np.split(wide[120:], 4))
    assert pca.report_.solver == "covariance_eigh"
    assert_matches(pca, wide, rtol=1e-10, **settings)


def test_waiting_rows_keep_their_weights_and_labels():
    frame, weights = pd.DataFrame(planted_bytes(40, 600) / 7).add_prefix("g"), np.arange(40) % 3
    factors = pd.Series(np.linspace(1, 2, 600), frame.columns)
    pca = PCA(3, feature_weights=factors[::-1])
    pca.partial_fit(frame[:20], sample_weight=weights[:20])
    pca.partial_fit(frame.iloc[20:, ::-1], sample_weight=weights[20:])
    expected = svd_pca(np.repeat((frame * factors).to_numpy(), weights, axis=0), 3)
    np.testing.assert_allclose(pca.explained_variance_, expected.variances, rtol=1e-10)
    assert list(pca.feature_names_in_) == list(frame)
    with pytest.raises(InputError, match="NaN"):
        pca.partial_fit(frame[:3] * np.nan)


def test_waiting_rows_hold_the_largest_integers():
    rows = np.random.default_rng(0).integers(0, 2**62, (20, 600))
    rows[0, :5] = 2**63 - 1
    assert_matches(PCA(2).partial_fit(rows), rows)


@pytest.mark.parametrize("sizes", [(620, 620, 1300), (410, 410, 1300), (410,) * 4], ids=str)
def test_waiting_rows_stay_within_the_memory_limit(sizes):
    rows, pca = np.random.default_rng(0).random((1300, 2500), "f4"), PCA(3, device="cpu", memory_limit="156MiB")
    tracemalloc.start()
    try:
        assert fed(pca, *(rows[:size] for size in sizes)).n_components_ == 3
        assert tracemalloc.get_traced_memory()[1] <= 156 << 20
    finally:
        tracemalloc.stop()
