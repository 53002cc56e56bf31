"""linear(), ZCA and variables(), by their definitions."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import SOLVERS, planted, planted_bytes, svd_pca
from PIL import Image

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main

X = planted(60, 8, 1 / np.arange(1, 9), offset=10.0) * np.arange(1, 9)
FRAME = pd.DataFrame(X, columns=list("abcdefgh"))


def run(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def zca(data, k, epsilon=0.0, **settings):
    exact = svd_pca(data, k, **settings)
    return exact.scores / np.sqrt(exact.variances + epsilon) @ exact.components


@pytest.mark.parametrize("settings", [{}, {"scale": True}, {"center": False}])
def test_the_layer_is_the_model(settings):
    exact = svd_pca(X, 3, **settings)
    whitened = exact.scores / np.sqrt(exact.variances + 0.1)
    pca = PCA(3, whiten_epsilon=0.1, **settings).fit(X)
    for whiten, expected in ((False, exact.scores), (True, whitened), ("zca", whitened @ exact.components)):
        weight, bias = pca.set_params(whiten=whiten).linear()
        np.testing.assert_allclose(X @ weight.T + bias, expected, atol=1e-9)
        np.testing.assert_allclose(pca.transform(X), expected, atol=1e-9)


def test_zca_is_the_inverse_root_of_the_covariance_and_can_be_undone(device, tmp_path):
    values, vectors = np.linalg.eigh(np.cov(X.T))
    expected = (X - X.mean(axis=0)) @ (vectors / np.sqrt(values)) @ vectors.T
    np.testing.assert_allclose(PCA(whiten="zca", device=device).fit_transform(X), expected, atol=1e-9)
    PCA(whiten="zca", device=device).fit(FRAME).save(tmp_path / "m.npz")
    pca = load(tmp_path / "m.npz").set_output(transform="pandas")
    white = pca.transform(FRAME)
    assert white.columns.tolist() == list("abcdefgh")
    np.testing.assert_allclose(pca.inverse_transform(white.iloc[:, ::-1]), X, atol=1e-9)
    pca.transform(FRAME, out=tmp_path / "white.csv")
    np.testing.assert_allclose(pca.inverse_transform(tmp_path / "white.csv"), X, atol=1e-9)


def test_zca_divides_a_direction_of_no_variance_by_the_root_of_epsilon():
    pca = PCA(whiten="zca", whiten_epsilon=0.01).fit([[-1, 0], [0, 0], [1, 0]])
    np.testing.assert_allclose(pca.transform([[0, 1]]), [[0, 10]], atol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"scale": True}, {"missing": "mean"}], ids=str)
def test_zca_of_wide_data_whitens_what_lies_outside_the_components(device, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, new = X[:5], X[5:]
    units = old.std(axis=0, ddof=1) if "scale" in settings else 1
    values, vectors = np.linalg.eigh(np.cov((old / units).T))
    expected = (new - old.mean(axis=0)) / units @ (vectors / np.sqrt(values + 0.01)) @ vectors.T
    pca = PCA(whiten="zca", whiten_epsilon=0.01, device=device, **settings).fit(old)
    weight, bias = pca.linear()
    pca.save("m.npz")
    np.save("new.npy", new)
    run("reconstruct m.npz new.npy --zca -o white.npy")
    run("transform m.npz new.npy -o z.npy --diagnostics d.csv")
    lazy = pca.transform(da.from_array(new, chunks=20)).compute()
    for found in (pca.transform(new), lazy, new @ weight.T + bias, np.load("white.npy"), np.load("z.npy")):
        np.testing.assert_allclose(found, expected, atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(expected), new, atol=1e-9)


def test_zca_of_a_dask_array_is_lazy():
    pca = PCA(8, whiten="zca").fit(X)
    white = pca.transform(da.from_array(X, chunks=(25, 8)))
    np.testing.assert_allclose(white.compute(), zca(X, 8), atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(white).compute(), X, atol=1e-9)


def test_zca_of_tokens_keeps_their_shape():
    tokens = X.reshape(6, 10, 8)
    pca = PCA(whiten="zca").fit(open_data(tokens, feature_axis=-1))
    np.testing.assert_allclose(pca.transform(tokens), zca(X, 8).reshape(6, 10, 8), atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(tokens)), tokens, atol=1e-9)


def test_wide_rows_are_whitened_without_the_square_matrix_which_is_refused():
    rows = np.random.default_rng(0).normal(size=(6, 20_000))
    pca = PCA(4, whiten="zca", memory_limit="100MB").fit(rows)
    np.testing.assert_allclose(pca.transform(rows), zca(rows, 4), atol=1e-9)
    with pytest.raises(InputError, match="Make it two layers"):
        pca.linear()
    weight, bias = pca.set_params(whiten=True).linear()
    np.testing.assert_allclose((rows @ weight.T + bias) @ pca.components_, zca(rows, 4), atol=1e-9)


def test_the_command_line_writes_whitened_rows_and_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = planted_bytes(12, 36)
    (tmp_path / "photos").mkdir()
    for number, row in enumerate(pixels):
        Image.fromarray(row.reshape(6, 6)).save(f"photos/{number}.png")
    run("fit photos -k 5 --zca --whiten-epsilon 30 -o m.npz --scores z.npy --diagnostics d.csv --report r.html")
    np.testing.assert_allclose(np.load("z.npy"), zca(pixels, 5, 30), atol=1e-6)
    run("reconstruct m.npz photos --zca --whiten-epsilon 0 -o white")
    written, expected = np.stack([Image.open(f"white/{number}.png") for number in range(12)]), zca(pixels, 5)
    expected = 127.5 + 255 / 8 * expected / np.sqrt(expected.var(axis=0, ddof=1).mean())
    np.testing.assert_allclose(written.reshape(12, 36), expected.clip(0, 255), atol=0.501)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("data", "scale"), [(X, False), (X, True), (planted_bytes(20, 30), False)])
def test_variables_are_the_correlations_with_the_scores(data, scale, solver, device, tmp_path):
    exact, d = svd_pca(data, 3, scale=scale), data.shape[1]
    PCA(3, scale=scale, svd_solver=solver, device=device).fit(data).save(tmp_path / "m.npz")
    found, expected = load(tmp_path / "m.npz").variables(), np.corrcoef(data.T, exact.scores.T)[:d, d:]
    np.testing.assert_allclose(found["correlation"], expected, atol=1e-5)
    np.testing.assert_allclose(found["cos2"], expected**2, atol=1e-5)
    np.testing.assert_allclose(found["contribution"], 100 * exact.components.T**2, atol=1e-3)


def test_a_constant_feature_has_no_correlation():
    found = PCA(2).fit(FRAME.assign(c=3.0)).variables()
    assert found["correlation"].isna().any(axis=1).to_dict() == {name: name == "c" for name in "abcdefgh"}


def test_a_file_without_the_columns_variances_says_so_unless_it_implies_them(tmp_path):
    def without(pca):
        pca.save(tmp_path / "new.npz")
        with np.load(tmp_path / "new.npz") as arrays:
            np.savez(tmp_path / "old.npz", **{name: arrays[name] for name in arrays if name != "column_variances"})
        return load(tmp_path / "old.npz")

    with pytest.raises(InputError, match=r"needs each column's variance.*Fit it again"):
        without(PCA(2).fit(X)).variables()
    for k, scale in ((2, True), (8, False)):
        expected = np.corrcoef(X.T, svd_pca(X, k, scale=scale).scores.T)[:8, 8:]
        np.testing.assert_allclose(without(PCA(k, scale=scale).fit(X)).variables()["correlation"], expected, atol=1e-9)
