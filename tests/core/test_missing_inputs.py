"""However a format marks a gap, it is read as one; and the command line counts what it did."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from gap_oracle import completed, mean_filled, noisy, with_gaps
from oracle import assert_matches

from gpu_pca import PCA, InputError, open_data, plots
from gpu_pca.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Dropped|Text columns")
X = with_gaps(np.rint(100 * noisy(40, 6)), 0.08)
GAPS = np.isnan(X)
FRAME = pd.DataFrame(X, columns=list("abcdef"))
STORED = np.where(GAPS, -9999, X).astype(np.int16)


def text(path, gap, **settings):
    FRAME.to_csv(path / "x.csv", index=False, na_rep=gap, **settings)
    return path / "x.csv"


def parquet(path):
    FRAME.astype("Int16").to_parquet(path / "x.parquet")
    return path / "x.parquet"


def workbook(path):
    FRAME.to_excel(path / "x.xlsx", index=False)
    return path / "x.xlsx"


def hdf5(path):
    with pytest.importorskip("h5py").File(path / "x.h5", "w") as file:
        file["x"] = np.where(GAPS, STORED, 2 * (STORED - 7))
        file["x"].attrs.update(_FillValue=np.int16(-9999), scale_factor=0.5, add_offset=7.0)
    return path / "x.h5"


def zarr_array(path):
    array = pytest.importorskip("zarr").create_array(path / "x.zarr", shape=X.shape, dtype="i2", fill_value=-9999)
    array[:] = STORED
    return array


INPUTS = {
    "empty cells": lambda path: text(path, ""),
    "NA and decimal commas": lambda path: text(path, "NA", sep=";", decimal=","),
    "#N/A": lambda path: text(path, "#N/A"),
    "nulls in Parquet": parquet,
    "a sheet": workbook,
    "a nullable frame": lambda path: FRAME.astype("Int64"),
    "a frame of texts": lambda path: FRAME.astype(object).fillna("?"),
    "a masked array": lambda path: np.ma.masked_equal(STORED, -9999),
    "a list of masked rows": lambda path: list(np.ma.masked_equal(STORED, -9999)),
    "masked chunks": lambda path: da.from_array(np.ma.masked_equal(STORED, -9999), chunks=(15, 3)),
    "packed HDF5": hdf5,
    "zarr": zarr_array,
    "zarr through Dask": lambda path: da.from_zarr(zarr_array(path)),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_a_gap_is_a_gap_in_every_format(kind, tmp_path):
    data = INPUTS[kind](tmp_path)
    for given in (data, open_data(data)):
        with pytest.raises(InputError, match="missing="):
            PCA(2).fit(given)
        pca = PCA(2, missing="mean").fit(given)
        assert_matches(pca, mean_filled(X))
    np.testing.assert_allclose(np.asarray(pca.impute(data), float), mean_filled(X), rtol=1e-12)


def test_a_stream_is_kept_for_the_rounds(monkeypatch):
    monkeypatch.setattr("gpu_pca.io.arrays.batches.HELD_BYTES", 0)
    batches = open_data(FRAME[start : start + 10] for start in range(0, 40, 10))
    np.testing.assert_allclose(PCA(2, missing="impute").fit(batches).impute(FRAME), completed(X, 2), atol=0.05)


def test_a_word_is_not_a_gap(tmp_path):
    path = text(tmp_path, "")
    path.write_text(path.read_text() + "1,,3,see note,5,6\n")
    with pytest.raises(InputError, match="'see note', which is not a plain number, at line 42"):
        PCA(2, missing="mean").fit(path)


def test_a_frame_comes_back_with_only_its_gaps_changed():
    frame = FRAME.assign(name="x", count=range(40)).set_axis(range(100, 140))
    pca = PCA(2, missing="mean").fit(frame)
    given = frame.iloc[:, ::-1]
    pd.testing.assert_frame_equal(pca.impute(given), given.fillna(FRAME.mean()))


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_an_array_keeps_its_shape(axis, tmp_path):
    cube = X.reshape(40, 2, 3) if axis is None else np.moveaxis(X.reshape(8, 5, 6), -1, axis)
    exact = (
        mean_filled(X).reshape(cube.shape) if axis is None else np.moveaxis(mean_filled(X).reshape(8, 5, 6), -1, axis)
    )
    pca = PCA(2, missing="mean").fit(open_data(cube, feature_axis=axis))
    for filled in (pca.impute(cube), pca.impute(cube, out=tmp_path / "x.npy"), pca.impute(da.from_array(cube, 4))):
        np.testing.assert_allclose(np.asarray(filled), exact, rtol=1e-12)


def test_a_plot_shows_the_scores_that_transform_gives():
    pca = PCA(3, missing="impute").fit(X)
    points = plots.scores(pca, X).collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(points, axis=0), np.sort(pca.transform(X)[:, :2], axis=0), atol=1e-9)


def test_the_command_line_counts_what_it_drops_and_fills(tmp_path, monkeypatch):
    def run(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    monkeypatch.chdir(tmp_path)
    FRAME.rename_axis("name").rename("n{}".format).to_csv("x.csv")
    incomplete = GAPS.any(axis=1)
    fit = run("fit x.csv -k 2 --missing drop-rows -o rows.npz --scores z.csv --diagnostics d.csv --report r.html")
    for page in (fit.stdout, (tmp_path / "r.html").read_text()):
        assert f"Dropped {incomplete.sum()} of 40 rows" in page
    for name, column in (("z.csv", "PC1"), ("d.csv", "t2")):
        assert pd.read_csv(name)[column].isna().tolist() == incomplete.tolist()
    assert f"NaN for {incomplete.sum()} rows" in run("transform rows.npz x.csv -o z.npy").stderr
    assert f"Filled {GAPS.sum()} missing" in run("transform rows.npz x.csv --missing impute -o z.npy").stderr

    assert json.loads(run("fit x.csv -k 2 --missing impute -o m.npz --json").stdout)["missing"]["filled"] == GAPS.sum()
    assert f"Filled {GAPS.sum()} missing values" in run("impute m.npz x.csv -o filled.csv").stderr
    filled = pd.read_csv("filled.csv", index_col="name")
    assert filled.index[-1] == "n39" and np.array_equal(filled.to_numpy()[~GAPS], X[~GAPS])
    np.testing.assert_allclose(filled, completed(X, 2), atol=0.05)
