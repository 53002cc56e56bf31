"""T², Q and cos² by their definitions, and limits that flag what they promise."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import SOLVERS, planted, svd_pca

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main

X = planted(60, 8, 1 / np.arange(1, 9), offset=10.0) * np.arange(1, 9)
SPECTRA = {"falling": 1 / np.arange(1, 31), "one left out": np.r_[100, 50, 30, 20, np.ones(26)]}


def by_definition(data, k, **settings):
    exact = svd_pca(data, k, **settings)
    lengths, held = (((data - exact.mean) / exact.scale) ** 2).sum(axis=1), (exact.scores**2).sum(axis=1)
    return np.column_stack([(exact.scores**2 / exact.variances).sum(axis=1), lengths - held, held / lengths])


@pytest.mark.parametrize("whiten", [False, True])
def test_distances_are_those_of_their_definitions(whiten, device):
    frame = pd.DataFrame(X, index=[f"row {number}" for number in range(60)])
    pca = PCA(4, scale=True, whiten=whiten, device=device).fit(frame)
    for k in (None, 2):
        found = pca.diagnostics(frame, k)
        np.testing.assert_allclose(found[["t2", "q", "cos2"]], by_definition(X, k or 4, scale=True), rtol=1e-9)
        assert found.index.equals(frame.index)
        assert found.outlier.equals((found.t2 > found.attrs["t2_limit"]) | (found.q > found.attrs["q_limit"]))


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized", "full"])
def test_about_alpha_of_gaussian_rows_are_flagged(spectrum, solver):
    old, new = np.random.default_rng(0).normal(size=(2, 10_000, 30)) * np.sqrt(SPECTRA[spectrum])
    pca = PCA(3, svd_solver=solver).fit(old)
    for rows in (old, new):
        for alpha in (0.01, 0.05):
            assert pca.diagnostics(rows, alpha=alpha).outlier.mean() == pytest.approx(alpha, rel=0.3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_and_a_saved_or_truncated_model_give_the_same_limits(solver, device, tmp_path):
    expected = PCA(svd_solver="full").fit(X).diagnostics(X, 2).attrs
    PCA(4, svd_solver=solver, device=device).fit(X).truncated(2).save(tmp_path / "m.npz")
    assert load(tmp_path / "m.npz").diagnostics(X).attrs == pytest.approx(expected, rel=0.02)


def test_a_stray_that_takes_a_component_of_its_own_is_found():
    rows = np.random.default_rng(0).normal(size=(100, 300)) / np.sqrt(np.arange(1, 301))
    rows[7] = 3
    found = PCA(10).fit(rows).diagnostics(rows)
    assert found.q.idxmin() == found.t2.idxmax() == 7
    assert found.outlier[7] and found.outlier.sum() <= 4


def test_with_a_component_for_each_row_nothing_is_flagged_and_the_remedy_works():
    rows = np.random.default_rng(0).normal(size=(30, 100))
    rows[3] *= 5
    pca = PCA().fit(rows)
    with pytest.warns(UserWarning, match="no row can stand out.*n_components=6"):
        found = pca.diagnostics(rows)
    np.testing.assert_allclose(found.t2, 29**2 / 30)
    assert not found.outlier.any()
    assert np.flatnonzero(pca.diagnostics(rows, 6).outlier).tolist() == [3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_no_residual_but_leaving_the_span_is(dtype):
    rows = planted(200, 6, [3, 2, 1], dtype=dtype)
    pca = PCA(3).fit(rows)
    found = pca.diagnostics(np.vstack([rows, np.eye(6, dtype=dtype)[:1] / 10]))
    assert np.flatnonzero(found.q > found.attrs["q_limit"]).tolist() == [200]


@pytest.mark.parametrize("arguments", [{"alpha": 0}, {"alpha": "1%"}, {"n_components": 3}, {"n_components": True}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(InputError, match=f"{next(iter(arguments))}=.* is not valid"):
        PCA(2).fit(X).diagnostics(X, **arguments)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_file_names_each_row_s_input_and_line(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(X, columns=list("abcdefgh"), index=pd.Index([f"=n{i}" for i in range(60)], name="line"))
    (tmp_path / "a.csv").write_text(frame[:20].to_csv().replace("\n=n5,", "\n\n=n5,"))
    frame[20:].to_parquet("b.parquet")
    read = getattr(pd, f"read_{suffix}")
    for line in (
        f"fit a.csv b.parquet -k 3 -o m.npz --scores z.npy --diagnostics fit.{suffix} --alpha 0.2",
        f"transform m.npz a.csv b.parquet --diagnostics transform.{suffix} --alpha 0.2",
    ):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        found = read(f"{line.split()[0]}.{suffix}")
        assert found.columns.tolist() == ["line", "input", "_line", "t2", "q", "cos2", "outlier", "anomaly", "reason"]
        assert found.input.tolist() == [str(tmp_path / "a.csv")] * 20 + [str(tmp_path / "b.parquet")] * 40
        assert found._line.astype(int).tolist() == [*range(2, 7), *range(8, 23), *range(1, 41)]
        np.testing.assert_allclose(found[["t2", "q", "cos2"]], by_definition(X, 3), rtol=1e-9)
        assert found.outlier.dtype == bool and f"{found.outlier.sum()} of 60 rows" in result.stderr
        assert found.outlier.tolist() == load("m.npz").diagnostics(frame, alpha=0.2).outlier.tolist()
    np.testing.assert_allclose(np.load("z.npy"), svd_pca(X, 3).scores, atol=1e-9)


def test_diagnostics_beside_the_data_are_not_read_as_data(tmp_path):
    pd.DataFrame(X, columns=list("abcdefgh")).to_csv(tmp_path / "x.csv", index=False)
    PCA(2).fit(tmp_path).diagnostics(tmp_path, out=tmp_path / "found.csv")
    assert [file.name for file in open_data(tmp_path).files] == ["x.csv"]
