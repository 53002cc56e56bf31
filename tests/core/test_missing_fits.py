"""Each mode of `missing` gives the PCA of the rows as its definition fills them, with every solver."""

import numpy as np
import pytest
from gap_oracle import completed, hard_case, mean_filled, nearest_completion, noisy, with_gaps
from oracle import SOLVERS, assert_matches, planted, svd_pca
from scipy import sparse

from gpu_pca import PCA, AccuracyWarning, InputError, load, mean_and_covariance, merge

pytestmark = pytest.mark.filterwarnings("ignore:Dropped")
WHOLE = noisy(60, 12, offset=5.0)
X = with_gaps(WHOLE, 0.05)
GAPS = np.isnan(X)
COMPLETED = completed(X, 3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_dropped_rows_have_no_part_in_the_fit_and_no_scores(solver, device):
    kept, pca = ~GAPS.any(axis=1), PCA(3, missing="drop-rows", svd_solver=solver, whiten=True, device=device)
    with pytest.warns(UserWarning, match=f"Dropped {(~kept).sum()} of 60 rows"):
        scores = pca.fit_transform(X)
    assert_matches(pca, X[kept])
    exact = svd_pca(X[kept], 3)
    np.testing.assert_allclose(scores[kept], exact.scores / np.sqrt(exact.variances), atol=1e-4)
    assert pca.n_samples_ == kept.sum() and pca.report_.missing["dropped_rows"] == (~kept).sum()
    for result in (scores, pca.inverse_transform(scores), pca.reconstruction_error(X), pca.diagnostics(X).q):
        assert np.array_equal(np.isnan(np.asarray(result)).reshape(60, -1).all(axis=1), ~kept)


@pytest.mark.parametrize("solver", SOLVERS)
def test_dropped_columns_keep_their_place(solver, device, tmp_path):
    field, sea = WHOLE.copy(), np.r_[0, 2:7, 8:12]
    field[:, 1] = field[5, 7] = field[9] = np.nan  # land, a gap, and a day without values
    with pytest.warns(UserWarning, match=r"Dropped 1 of 60 rows, for no values. Dropped 2 of 12 columns.*X\[:, 7\]"):
        PCA(3, missing="drop-columns", scale=True, svd_solver=solver, device=device).fit(field).save(tmp_path / "m.npz")
    pca, rest = load(tmp_path / "m.npz"), np.delete(field, 9, axis=0)
    exact = svd_pca(rest[:, sea], 3, scale=True)
    np.testing.assert_allclose(pca.explained_variance_ratio_, exact.ratios, rtol=1e-5)
    np.testing.assert_allclose(pca.noise_variance_, exact.all_variances[3:].mean(), rtol=1e-5)
    np.testing.assert_allclose(pca.transform(rest), exact.scores, atol=1e-4)
    assert not pca.components_[:, [1, 7]].any()
    assert np.flatnonzero(np.isnan(pca.inverse_transform(exact.scores)).all(axis=0)).tolist() == [1, 7]
    alone = PCA(3, scale=True).fit(rest[:, sea])
    np.testing.assert_allclose(pca.score_samples(rest), alone.score_samples(rest[:, sea]), rtol=1e-4)


def test_components_of_no_variance_avoid_dropped_columns():
    field = planted(20, 6, [2, 1])
    field[0, 2] = np.nan
    components = PCA(missing="drop-columns").fit(field).components_
    np.testing.assert_allclose(components.T @ components, np.diag([1, 1, 0, 1, 1, 1]), atol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("settings", [{"scale": True}, {"center": False}])
def test_means_are_filled_in_at_the_cost_of_one_pass(solver, settings, device, tmp_path):
    pca = PCA(3, missing="mean", svd_solver=solver, device=device, **settings).fit(X)
    assert_matches(pca, mean_filled(X), **settings)
    assert pca.report_.passes == PCA(3, svd_solver=solver, **settings).fit(mean_filled(X)).report_.passes + 1
    pca.save(tmp_path / "m.npz")
    np.testing.assert_allclose(load(tmp_path / "m.npz").impute(X), mean_filled(X), rtol=1e-12)
    np.testing.assert_allclose(pca.transform(X), svd_pca(mean_filled(X), 3, **settings).scores, atol=1e-4)
    assert pca.report_.missing == {"values": GAPS.sum(), "filled": GAPS.sum(), "dropped_rows": 0, "dropped_columns": 0}


@pytest.mark.parametrize("solver", SOLVERS)
def test_imputing_reaches_the_fixed_point(solver, device):
    pca = PCA(3, missing="impute", svd_solver=solver, device=device).fit(X)
    filled = pca.impute(X)
    assert pca.report_.converged and np.array_equal(filled[~GAPS], X[~GAPS])
    np.testing.assert_allclose(filled, COMPLETED, atol=1e-3)
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(COMPLETED, 3).variances, rtol=1e-5)
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(filled, 3).variances, rtol=1e-5)
    np.testing.assert_allclose(pca.transform(X), pca.transform(filled), atol=1e-12)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (X * np.arange(1, 13), {"scale": True}),
        (X, {"center": False}),
        (with_gaps(noisy(15, 40), 0.1), {}),
        (with_gaps(noisy(300, 40, dtype=np.float32, offset=100), 0.1), {"precision": "single"}),
        (X.astype(np.float16), {}),
    ],
)
def test_imputing_other_kinds_of_data(data, settings, device):
    pca = PCA(3, missing="impute", device=device, **settings).fit(data)
    settings = {name: value for name, value in settings.items() if name != "precision"}
    exact = completed(data, 3, **settings)
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(exact, 3, **settings).variances, rtol=1e-5)
    np.testing.assert_allclose(pca.impute(data) / pca.scale_, exact / pca.scale_, atol=1e-3)


def test_data_of_low_rank_is_recovered():
    whole = planted(80, 20, [9, 4, 1], offset=3.0)
    gappy = with_gaps(whole, 0.3)
    np.testing.assert_allclose(PCA(3, missing="impute").fit(gappy).impute(gappy), whole, atol=1e-5)
    np.testing.assert_allclose(PCA(3).fit(whole).impute(gappy), whole, atol=1e-7)


def test_a_model_of_every_component_fills_in_the_regression_on_the_other_columns():
    rows = WHOLE.copy()
    rows[:, 0] = np.nan
    others = np.c_[np.ones(60), WHOLE[:, 1:]]
    np.testing.assert_allclose(PCA().fit(WHOLE).impute(rows)[:, 0], others @ np.linalg.lstsq(others, WHOLE[:, 0])[0])


@pytest.mark.parametrize("mode", ["drop-rows", "mean", "impute"])
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_a_weight_counts_as_repeated_rows(mode, solver, device):
    weights = np.arange(60) % 3
    rows = np.repeat(X, weights, axis=0)
    exact = {"drop-rows": lambda: rows[~np.isnan(rows).any(axis=1)], "mean": lambda: mean_filled(rows)}
    pca = PCA(3, missing=mode, svd_solver=solver, device=device).fit(X, sample_weight=weights)
    expected = svd_pca(exact.get(mode, lambda: completed(rows, 3))(), 3)
    np.testing.assert_allclose(pca.explained_variance_, expected.variances, rtol=1e-5)


@pytest.mark.parametrize("mode", ["drop-rows", "drop-columns", "mean", "impute"])
def test_in_a_sparse_matrix_zeros_are_values(mode, device):
    values = np.where(abs(WHOLE - 5) < 0.5, 0, WHOLE - 5)
    values[[3, 3, 40], [0, 5, 5]] = np.nan
    exact = {
        "drop-rows": np.delete(values, [3, 40], axis=0),
        "drop-columns": np.delete(values, [0, 5], axis=1),
        "mean": mean_filled(values),
        "impute": completed(values, 2),
    }[mode]
    pca = PCA(2, missing=mode, svd_solver="randomized", device=device).fit(sparse.csr_array(values))
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(exact, 2).variances, rtol=1e-5)
    np.testing.assert_allclose(pca.transform(sparse.csr_array(values)), pca.transform(values), atol=1e-9)


@pytest.mark.parametrize("mode", ["mean", "impute"])
def test_rows_and_columns_with_no_values_or_with_one(mode):
    data = np.pad(X, ((0, 1), (0, 2)), constant_values=np.nan)
    data[:30, 13] = 0.1
    pca = PCA(3, missing=mode, scale=True).fit(data)
    assert (pca.report_.missing["dropped_rows"], pca.report_.missing["dropped_columns"]) == (1, 1)
    assert pca.scale_[13] == 1 and abs(pca.components_[:, 12:]).max() < 1e-12
    filled = pca.impute(data)
    assert np.isnan(pca.transform(data)[60]).all() and np.isnan(filled[:, 12]).all() and (filled[:, 13] == 0.1).all()
    np.testing.assert_allclose(filled[60, :12], pca.mean_[:12])


def test_too_many_components_do_not_fill_in_noise():
    whole = noisy(40, 12, noise=0.3)
    gappy = with_gaps(whole, 0.4)
    with pytest.warns(AccuracyWarning, match="too few to determine 8 components.*at most 5"):
        filled = PCA(8, missing="impute").fit(gappy).impute(gappy)
    assert np.linalg.norm(filled - whole) < 0.7 * np.linalg.norm(mean_filled(gappy) - whole)
    assert PCA(5, missing="impute").fit(gappy).report_.converged


def test_an_iteration_that_is_cut_short_says_so():
    with pytest.warns(AccuracyWarning, match="Imputing has not converged after 2 rounds.*Raise iterated_power"):
        assert not PCA(3, missing="impute", iterated_power=2).fit(X).report_.converged


def test_the_default_names_the_option_and_the_remedy_works_after_a_fit():
    pca = PCA(3).fit(WHOLE)
    for call in (PCA(3).fit, pca.transform):
        with pytest.raises(InputError, match=r'Input contains NaN.*missing= \(--missing\) to "drop-rows"'):
            call(X)
    scores = pca.set_params(missing="impute").transform(X)
    assert abs(scores - svd_pca(WHOLE, 3).scores).max() < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCA(missing="drop").fit(X), "missing='drop' is not valid"),
        (lambda: PCA(missing="impute").fit(X), "needs a number of components below 12.*at most 11"),
        (lambda: PCA(0.9, missing="impute").fit(X), "needs a number of components"),
        (lambda: PCA(missing="drop-rows").fit(with_gaps(X, 0.6)), "Only 0 of the 60 rows"),
        (lambda: PCA(missing="drop-columns").fit(with_gaps(X, 0.6)), "Every column"),
        (lambda: PCA(missing="mean").fit(X * np.nan), "Every value"),
        (lambda: PCA(missing="mean").fit(np.vstack([X, np.full(12, np.inf)])), "infinity: row 60"),
        (lambda: PCA(2, missing="impute").fit(X).transform(np.vstack([X, np.full(12, np.inf)])), "infinity: row 60"),
        (lambda: PCA(missing="mean").partial_fit(X), "partial_fit takes only complete rows"),
        (lambda: mean_and_covariance(X), "mean_and_covariance takes only complete rows"),
        (lambda: merge([PCA(missing="mean").fit(part) for part in (X[:30], X[30:])]), "cannot be merged"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_shards_without_their_incomplete_rows_merge_exactly():
    merged = merge([PCA(3, missing="drop-rows", keep_sums=True).fit(part) for part in (X[:30], X[30:])])
    assert_matches(merged, X[~GAPS.any(axis=1)])
    assert np.array_equal(np.isnan(merged.transform(X)[:, 0]), GAPS.any(axis=1))


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_the_gap_of_a_dominant_row_is_filled(solver, device):
    whole = np.outer([5000, *range(1, 10)], [1.0, 2, 3, 4])
    gappy = np.where(whole == 20_000, np.nan, whole)
    pca = PCA(1, missing="impute", svd_solver=solver, device=device).fit(gappy)
    assert pca.report_.converged
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(whole, 1).variances, rtol=1e-5)
    np.testing.assert_allclose(pca.impute(gappy), whole, rtol=1e-5)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))])
def test_slow_progress_is_not_taken_for_convergence(seed):
    gappy, k = hard_case(seed)
    pca = PCA(k, missing="impute").fit(gappy)
    exact = svd_pca(nearest_completion(gappy, k, pca.impute(gappy)), k)
    assert pca.report_.converged
    np.testing.assert_allclose(pca.explained_variance_, exact.variances, rtol=1e-5)


@pytest.mark.parametrize("mode", ["impute", "mean"])
@pytest.mark.parametrize("share", [0.2, 0.4, np.linspace(0, 0.7, 40)], ids=["20%", "40%", "by column"])
@pytest.mark.parametrize("signal", [0, 100])
def test_a_fit_with_gaps_flags_about_alpha_of_new_rows(mode, share, signal, tmp_path):
    rng = np.random.default_rng(0)
    spreads = np.sqrt(1 + signal * (np.arange(40) < 5) / np.arange(1, 41))
    rows = rng.normal(size=(12_000, 40)) * spreads @ np.linalg.qr(rng.normal(size=(40, 40)))[0]
    PCA(5, missing=mode, tol=1e-3).fit(with_gaps(rows[:2000], share)).save(tmp_path / "m.npz")
    pca = load(tmp_path / "m.npz")
    assert 0.003 < pca.diagnostics(rows[2000:]).outlier.mean() < 0.02
    assert pca.diagnostics(rows[2000:], n_components=3).outlier.mean() < 0.03
    if mode == "impute":
        assert 0.001 < pca.diagnostics(with_gaps(rows[2000:], share, seed=1)).outlier.mean() < 0.02


@pytest.mark.parametrize(("k", "share"), [(2, 0), (2, 0.05), (None, 0)])
def test_gappy_rows_of_wide_data_are_scored_near_their_complete_selves(k, share):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 2)) * [0.3, 0.2] @ rng.normal(size=(2, 2000)) + rng.normal(size=(200, 2000))
    pca = PCA(k, missing="impute").fit(with_gaps(rows[:60], share))
    whole, gappy = (pca.transform(one)[:, 0] for one in (rows[60:], with_gaps(rows[60:], 0.9)))
    # The exact posterior mean keeps 18 / 19 of a score, from a tenth of a variance of 180 beside noise of 1.
    assert 0.85 < gappy @ whole / (whole @ whole) < 1.05
