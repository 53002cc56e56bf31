"""Weighted features, each result against a float64 SVD of the data after it was centred, scaled and weighted."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose
from oracle import SOLVERS, planted, planted_bytes, svd_pca
from scipy.stats import multivariate_normal
from sklearn.base import clone

from gpu_pca import PCA, AccuracyWarning, InputError, load, merge

X = planted(60, 12, 0.6 ** np.arange(12), offset=280)
W = np.random.default_rng(0).uniform(0.1, 3, 12)
LAT = np.float32([-60.1, 0, 45.3])
FIELD = xr.DataArray(X.reshape(60, 3, 4), {"time": range(60), "lat": LAT, "lon": [0, 90, 180, 270]})
AREA = np.sqrt(np.cos(np.radians(FIELD.lat.astype(float))))
TABLE = pd.DataFrame(X, columns=list("abcdefghijkl"))


def weighted(data=X, weights=W, center=True, scale=False, count=3):
    data = np.asarray(data, float).reshape(len(data), -1)
    spreads = data.std(axis=0, ddof=1) if scale else np.ones(data.shape[1])
    rows = (data - center * data.mean(axis=0)) / np.where(spreads > 0, spreads, 1) * weights
    return svd_pca(rows, count, center=False)


def assert_is(pca, expected, data=X, rtol=1e-5):
    assert_allclose(pca.explained_variance_, expected.variances[: pca.n_components_], rtol=rtol)
    assert_allclose(pca.transform(data), expected.scores, atol=10 * rtol * abs(expected.scores).max())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("center", "scale"), [(True, False), (True, True), (False, False), (False, True)])
@pytest.mark.parametrize("kind", ["floats", "bytes", "sparse"])
def test_every_solver(solver, center, scale, kind, device):
    values = {"floats": X - 279, "bytes": planted_bytes(60, 12), "sparse": (X - 280).clip(0)}[kind]
    data = scipy.sparse.csr_array(values) if kind == "sparse" else values
    pca = PCA(3, feature_weights=W, svd_solver=solver, center=center, scale=scale, device=device)
    expected = weighted(values, W, center, scale)
    assert_allclose(pca.fit_transform(data), expected.scores, atol=1e-4 * abs(expected.scores).max())
    assert_is(pca, expected, data)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_the_size_of_the_weights_costs_no_accuracy(solver, factor):
    data = X.astype(np.float32)
    pca = PCA(3, feature_weights=factor * W, svd_solver=solver).fit(data)
    assert_is(pca, weighted(data, factor * W), data)


def test_wide_data_in_several_panels(tmp_path):
    np.save(tmp_path / "wide.npy", wide := planted_bytes(20, 400_000))
    weights = np.linspace(0.1, 2, 400_000)
    pca = PCA(3, feature_weights=weights, memory_limit="100MB").fit(tmp_path / "wide.npy")
    assert_is(pca, weighted(wide, weights), wide)


@pytest.mark.parametrize("scale", [False, True])
def test_all_that_a_model_does(tmp_path, scale):
    PCA(3, feature_weights=W, scale=scale).fit(X).save(tmp_path / "model.npz")
    pca, whole = pickle.loads(pickle.dumps(load(tmp_path / "model.npz"))), weighted(scale=scale, count=12)
    units = (X.std(axis=0, ddof=1) if scale else 1) / W
    scores, components, variances = whole.scores[:, :3], whole.components[:3], whole.variances
    rebuilt = scores @ components * units + X.mean(axis=0)
    assert_allclose(pca.feature_weights, W)
    assert_allclose(pca.transform(X[:1]), scores[:1])
    assert_allclose(pca.inverse_transform(scores), rebuilt)
    assert_allclose(pca.reconstruction_error(X), ((X - rebuilt) ** 2).sum(axis=1))
    assert_allclose(pca.diagnostics(X).q, (whole.scores[:, 3:] ** 2).sum(axis=1))
    assert_allclose(X @ pca.linear()[0].T + pca.linear()[1], scores, atol=1e-9)
    assert_allclose(pca.variables()["correlation"], np.corrcoef(X.T, scores.T)[:12, 12:])
    noise = variances[3:].mean()
    covariance = (components.T * (variances[:3] - noise) @ components + noise * np.eye(12)) * np.outer(units, units)
    assert_allclose(pca.score_samples(X), multivariate_normal(X.mean(axis=0), covariance).logpdf(X))
    assert_allclose(pca.truncated(2).transform(X), scores[:, :2])
    assert_allclose(clone(pca).fit(X).transform(X), scores)


@pytest.mark.filterwarnings("ignore:Dropped")
def test_gaps():
    gappy = X.copy()
    gappy[::7, 2] = gappy[:, 5] = np.nan
    kept = ~np.isin(np.arange(12), [2, 5])
    assert_is(PCA(3, feature_weights=W, missing="drop-columns").fit(gappy), weighted(X[:, kept], W[kept]), gappy)
    gappy[:, 5] = X[:, 5]
    for mode in ("mean", "impute"):
        pca = PCA(3, feature_weights=W, missing=mode).fit(gappy)
        assert_allclose(pca.impute(gappy), PCA(3, missing=mode).fit(gappy * W).impute(gappy * W) / W, rtol=1e-6)
        assert_allclose(pca.explained_variance_, weighted(pca.impute(gappy)).variances[:3], rtol=1e-4)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("settings", [{"n_components": 3, "keep_sums": True}, {"n_components": 12}], ids=str)
def test_merges_and_updates(tmp_path, scale, settings):
    data = np.column_stack([X[:, :11], np.ones(60)])
    expected = weighted(data, scale=scale)
    for name, rows in (("a", data[:25]), ("b", data[25:])):
        PCA(feature_weights=W, scale=scale, **settings).fit(rows).save(tmp_path / f"{name}.npz")
    assert_is(merge([tmp_path / "a.npz", tmp_path / "b.npz"], 3), expected, data)
    assert_is(load(tmp_path / "a.npz").partial_fit(data[25:]).truncated(3), expected, data)
    assert_is(PCA(3, feature_weights=W, scale=scale).partial_fit(data[:25]).partial_fit(data[25:]), expected, data)
    for other in (None, W[::-1]):
        with pytest.raises(InputError, match="feature_weights"):
            merge([tmp_path / "a.npz", PCA(feature_weights=other, scale=scale, **settings).fit(data[25:])])


@pytest.mark.parametrize("scale", [False, True])
def test_without_sums_the_error_stays_within_the_stated_bound(tmp_path, scale):
    expected = weighted(scale=scale).variances[:3]
    for number, rows in enumerate(np.split(X, 6)):
        PCA(3, feature_weights=W, scale=scale).fit(rows).save(tmp_path / f"{number}.npz")
    for go_on in (lambda: merge(sorted(tmp_path.iterdir())), lambda: load(tmp_path / "0.npz").partial_fit(X[10:])):
        with pytest.warns(AccuracyWarning, match="too low by up to") as warned:
            variances = go_on().explained_variance_
        bound = float(str(warned[0].message).partition("up to ")[2].partition(",")[0])
        assert (variances <= expected * (1 + 1e-9)).all() and (variances >= expected - bound).all()
    with pytest.raises(InputError, match="feature_weights cannot change"):
        load(tmp_path / "0.npz").set_params(feature_weights=W[::-1]).partial_fit(X[10:])


@pytest.mark.parametrize(
    "weights",
    [
        AREA,
        AREA.sortby("lat", ascending=False),
        AREA.values[:, None],
        np.repeat(AREA.values, 4),
        AREA.to_series()[::-1],
        (AREA * xr.ones_like(FIELD.lon)).T,
        (AREA * xr.ones_like(FIELD.lon)).T.to_series(),
    ],
)
def test_weights_are_matched_to_a_field(weights, tmp_path):
    expected = weighted(X, np.repeat(AREA.values, 4))
    PCA(3, feature_weights=weights).fit(FIELD).save(tmp_path / "model.npz")
    upside_down = FIELD.sortby("lat", ascending=False)
    assert_is(load(tmp_path / "model.npz"), expected, upside_down)
    assert_allclose(load(tmp_path / "model.npz").fit(upside_down).explained_variance_, expected.variances[:3])
    assert_is(PCA(3, feature_weights=weights).partial_fit(FIELD[:9]).partial_fit(upside_down[9:]), expected, FIELD)


def test_weights_are_matched_to_columns_and_stacked_cells():
    by_name = pd.Series([*W, 7], [*TABLE.columns, "unused"])[::-1]
    for weights in (by_name, by_name.to_dict(), pd.Series(W), list(W)):
        assert_is(PCA(3, feature_weights=weights).fit(TABLE), weighted(), TABLE)
    cells = FIELD.stack(cell=("lat", "lon"))
    assert_is(PCA(3, feature_weights=AREA).fit(cells), weighted(X, np.repeat(AREA.values, 4)), cells)


@pytest.mark.parametrize(
    ("weights", "data", "message"),
    [
        (W * (np.arange(12) != 4), X, r"feature_weights\[4\] is 0"),
        (np.where(np.arange(12) == 1, np.nan, W), X, r"feature_weights\[1\] is nan"),
        (W[:5], X, "does not broadcast"),
        (AREA.values, FIELD, r"weights\[:, None\]"),
        (AREA, FIELD.values, "no labels to match"),
        (AREA.rename(lat="y"), FIELD, "runs along y"),
        (AREA[1:], FIELD, "1 of the labels, such as -60.1"),
        (pd.Series(W, list("aacdefghijkl")), TABLE, "label twice"),
        (["heavy"] * 12, X, "must hold numbers"),
    ],
)
def test_refusals(weights, data, message):
    with pytest.raises(InputError, match=message):
        PCA(2, feature_weights=weights).fit(data)


def test_files_of_weights(tmp_path):
    np.save(tmp_path / "w.npy", W)
    np.savetxt(tmp_path / "w.txt", W)
    pd.Series(W, TABLE.columns.rename("name"), name="weight")[::-1].to_csv(tmp_path / "long.csv")
    pd.DataFrame([W], columns=TABLE.columns).iloc[:, ::-1].to_csv(tmp_path / "wide.csv", index=False)
    for path in tmp_path.iterdir():
        assert_is(PCA(3, feature_weights=path).fit(TABLE), weighted(), TABLE)


def test_a_table_of_weights_may_have_numbers_for_labels(tmp_path):
    AREA.rename("weight").to_pandas()[::-1].to_csv(tmp_path / "area.csv")
    spectra = TABLE.set_axis([str(400 + 10 * i) for i in range(TABLE.shape[1])], axis=1)
    pd.Series(W, spectra.columns.rename("nm"), name="weight")[::-1].to_csv(tmp_path / "nm.csv")
    pca = PCA(3, feature_weights=tmp_path / "area.csv").fit(FIELD)
    assert_allclose(pca.explained_variance_, weighted(X, np.repeat(AREA.values, 4)).variances, rtol=1e-6)
    assert_is(PCA(3, feature_weights=tmp_path / "nm.csv").fit(spectra), weighted(), spectra)


@pytest.mark.slow
def test_the_command_line(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "gpu_pca", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    AREA.to_netcdf(tmp_path / "area.nc")
    for name, part in {"a.nc": FIELD[:25], "b.nc": FIELD[25:].sortby("lat", ascending=False), "all.nc": FIELD}.items():
        part.to_netcdf(tmp_path / name)
    fit = ["fit", "a.nc", "-k", "3", "--feature-weights", "area.nc", "--keep-sums", "--checkpoint", "saved"]
    json.loads(run(*fit, "-o", "a.npz", "--json"))
    run("fit", "b.nc", "--update", "a.npz", "-o", "both.npz")
    run("transform", "both.npz", "all.nc", "-o", "scores.npy")
    assert_allclose(np.load(tmp_path / "scores.npy"), weighted(X, np.repeat(AREA.values, 4)).scores, atol=1e-6)
