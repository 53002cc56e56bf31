"""Features are matched and chosen by label, rows lie where the user means, and files stay as they were opened."""

import contextlib
import os
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from click.testing import CliRunner
from oracle import assert_matches, planted, planted_bytes
from PIL import Image

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
xarray = pytest.importorskip("xarray")
VALUES = planted(30, 12, [9, 4, 1])
GENES = [f"g{number}" for number in range(12)]
MAPS = xarray.DataArray(
    VALUES.reshape(30, 3, 4),
    {"time": pd.date_range("2020-01-01", periods=30), "lat": [10.0, 20, 30], "lon": [20.0, 40, 60, 80]},
    name="heat",
)


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with contextlib.chdir(tmp_path):
        yield


def run(command, code=0):
    result = CliRunner().invoke(main, shlex.split(command))
    assert bool(result.exit_code) == bool(code), result.output
    return result.output


def stored(array, kind, name="maps"):
    if kind == "memory":
        return array
    if kind == "zarr":
        pytest.importorskip("zarr")
        array.to_zarr(f"{name}.zarr", mode="w")
        return f"{name}.zarr"
    pytest.importorskip("netCDF4")
    encoding = {"heat": {"zlib": True}} if kind == "NETCDF4" else {}
    array.to_netcdf(f"{name}.nc", format=kind, encoding=encoding)
    return f"{name}.nc"


KINDS = ["memory", "zarr", "NETCDF4", "NETCDF3_64BIT"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", [("lat", "lon", "time"), ("lat", "time", "lon")], ids="-".join)
def test_maps_whose_times_are_not_first(kind, dims):
    data = stored(MAPS.transpose(*dims), kind)
    with pytest.raises(InputError, match=r"each lat would be a row.*--sample-dim time"):
        PCA(2).fit(data)
    PCA(2).fit(open_data(data, sample_dim="time")).save("m.npz")
    assert_matches(pca := load("m.npz"), VALUES)
    usual = PCA(2).fit(MAPS)
    for model, given in [(pca, data), (pca, stored(MAPS, kind, "usual")), (usual, data)]:
        np.testing.assert_allclose(model.transform(given), usual.transform(VALUES), atol=1e-9)
    assert_matches(PCA(2).fit(open_data(data, sample_dim="lat")), MAPS.transpose(*dims).values.reshape(3, -1))
    with pytest.raises(InputError, match=r"no dimension 'day'.*'time'"):
        open_data(data, sample_dim="day")


@pytest.mark.parametrize("kind", ["memory", "NETCDF4"])
def test_times_are_left_out_by_their_coordinates(kind):
    times = MAPS.indexes["time"]
    data = open_data(stored(MAPS, kind), exclude_rows=[times[2], "2020-01-05"])
    assert_matches(pca := PCA(2).fit(data), np.delete(VALUES, [2, 4], 0))
    assert list(data.labels.time) == list(times.delete([2, 4]).astype(str))
    assert list(pca.scores(data[:3]).index) == list(times[[0, 1, 3]])


@pytest.mark.parametrize("kind", ["memory", "NETCDF4"])
def test_a_cube_with_its_bands_last_is_asked_about_and_series_are_not(kind):
    cube = stored(xarray.DataArray(VALUES.reshape(5, 6, 12), dims=["y", "x", "band"], name="heat"), kind)
    with pytest.raises(InputError, match=r"--sample-dim band.*--feature-axis 2"):
        PCA(2).fit(cube)
    assert_matches(PCA(2).fit(open_data(cube, feature_axis=2)), VALUES)
    assert_matches(PCA(2).fit(stored(xarray.DataArray(VALUES, dims=["station", "time"], name="heat"), kind)), VALUES)


@pytest.mark.parametrize("kind", ["memory", "NETCDF4"])
def test_weights_are_matched_to_the_rows_by_their_coordinates(kind):
    weights = xarray.DataArray(np.arange(30) % 3, {"time": MAPS.time})
    data = open_data(stored(MAPS.transpose("lat", "lon", "time"), kind), sample_dim="time")
    pca = PCA(2).fit(data, sample_weight=weights[::-1])
    np.testing.assert_allclose(pca.mean_, np.average(VALUES, 0, weights.values))


def test_sample_dim_needs_names_and_stands_alone():
    with pytest.raises(InputError, match="have no names"):
        open_data(VALUES, sample_dim="time")
    with pytest.raises(InputError, match="cannot be combined"):
        open_data(MAPS, sample_dim="time", feature_axis=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_region_is_chosen_by_its_coordinates_and_found_again(kind):
    data, region = stored(MAPS, kind), MAPS.sel(lat=[10, 30], lon=[20, 40, 60]).values.reshape(30, -1)
    for options in ({"exclude": ["lat=20", 80]}, {"columns": ["10", "30.0", "lon=20", 40, 60]}):
        pca = PCA(2).fit(open_data(data, **options))
        assert_matches(pca, region)
        np.testing.assert_allclose(pca.transform(data), pca.transform(region), atol=1e-9)
    pca = PCA(2).fit(MAPS.sel(lat=[10, 30], lon=[20, 40, 60]))
    np.testing.assert_allclose(pca.transform(data), pca.transform(region), atol=1e-9)
    for name, message in [("20", "Write lat=20"), ("25", "no feature '25'")]:
        with pytest.raises(InputError, match=message):
            open_data(data, exclude=name)


@pytest.mark.parametrize("kind", ["memory", "h5ad", "zarr"])
@pytest.mark.parametrize("matrix", [np.array, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
def test_a_model_of_some_genes_takes_them_from_all(kind, matrix):
    data = pytest.importorskip("anndata").AnnData(matrix(VALUES), var=pd.DataFrame(index=GENES))
    if kind != "memory":
        getattr(data, f"write_{kind}")(path := f"cells.{kind}")
        data = path
    chosen = [7, 2, 9, 4]
    names = [GENES[at] for at in chosen]
    assert_matches(PCA(2).fit(open_data(data, exclude=GENES[:3])), VALUES[:, 3:])
    for pca in (PCA(2).fit(open_data(data, columns=names)), PCA(2).fit(pd.DataFrame(VALUES[:, chosen], columns=names))):
        assert_matches(pca, VALUES[:, chosen])
        assert list(pca.feature_names_in_) == names
        for given in (data, open_data(data)):
            np.testing.assert_allclose(pca.transform(given), pca.transform(VALUES[:, chosen]), atol=1e-9)
    with pytest.raises(InputError, match="lacks 'other'"):
        PCA(1).fit(pd.DataFrame(VALUES[:, :2], columns=["g1", "other"])).transform(data)


def test_a_fill_value_counts_only_in_a_feature_that_is_kept():
    MAPS.where(MAPS.lat < 30).to_netcdf("x.nc", encoding={"heat": {"_FillValue": -999.0}}, format="NETCDF3_64BIT")
    assert_matches(pca := PCA(2).fit(open_data("x.nc", exclude="lat=30")), VALUES[:, :8])
    np.testing.assert_allclose(PCA(2).fit(MAPS[:, :2]).transform("x.nc"), pca.transform(VALUES[:, :8]), atol=1e-9)
    with pytest.raises(InputError, match="NaN"):
        PCA(2).fit(open_data("x.nc", exclude="lat=10"))


def test_the_features_of_labelled_batches_are_chosen():
    assert_matches(PCA(2).fit(open_data(iter([MAPS[:20], MAPS[20:]]), exclude="lat=10")), VALUES[:, 4:])


def test_numbered_columns_do_not_say_which_are_wanted():
    with pytest.raises(InputError, match="X has 12 features"):
        PCA(2).fit(pd.DataFrame(VALUES[:, :5])).transform(pd.DataFrame(VALUES))


@pytest.mark.parametrize("suffix", ["nc", "h5ad"])
def test_the_advice_to_exclude_an_identifier_works(suffix):
    values = np.column_stack([VALUES, 1000.0 * np.arange(30)])
    if suffix == "nc":
        stored(xarray.DataArray(values, {"band": [*GENES, "id"]}, ["sample", "band"], "heat"), "NETCDF4", "x")
    else:
        pytest.importorskip("anndata").AnnData(values, var=pd.DataFrame(index=[*GENES, "id"])).write_h5ad("x.h5ad")
    name = re.search(r"of column '(\w+)' is .* with --exclude", run(f"fit x.{suffix} -k 2"))[1]
    run(f"fit x.{suffix} -k 2 --exclude {name} -o m.npz")
    assert_matches(load("m.npz"), VALUES)


def test_maps_in_time_get_no_advice_to_cut_them():
    stored(xarray.DataArray(planted(5, 900, [2, 1]).reshape(5, 30, 30), dims=MAPS.dims, name="heat"), "NETCDF4")
    assert "--feature-axis" not in run("fit maps.nc -k 2")


@pytest.mark.parametrize("given", ["sample", "sample/barcodes.tsv sample/features.tsv sample/matrix.mtx"])
def test_the_advice_for_a_10x_folder_works(given):
    os.mkdir("sample")
    scipy.io.mmwrite("sample/matrix.mtx", scipy.sparse.coo_matrix(VALUES.T))
    pd.Series(GENES).to_csv("sample/features.tsv", header=False, index=False)
    pd.Series(["AAAC-1"] * 30).to_csv("sample/barcodes.tsv", header=False, index=False)
    path, flag = re.search(r"Give (\S+) with (--\w+)", run(f"fit {given} -k 2", 2)).groups()
    run(f"fit {path} {flag} -k 2 -o m.npz")
    assert_matches(load("m.npz"), VALUES)


@pytest.mark.parametrize("options", [{"transpose": False}, {"feature_axis": 1}], ids=str)
def test_a_user_s_word_on_what_a_row_is_overrides_the_model_s(options):
    square = VALUES[:12]
    pca = PCA(2).fit(open_data(square.T, transpose=True))
    pca.save("m.npz")
    np.save("x.npy", square)
    run(f"transform m.npz x.npy -o s.npy {'--no-transpose' if 'transpose' in options else '--feature-axis 1'}")
    data = open_data(square, **options)
    for scores in (pca.transform(data), pca.transform(data[:]), np.load("s.npy")):
        np.testing.assert_allclose(scores, (square - pca.mean_) @ pca.components_.T, atol=1e-9)


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["s2_blue", "s2_green", "s2_red"], [0, 1, 2]),
        (["sceneTwoRed", "sceneTwoBlue", "sceneTwoGreen"], [2, 0, 1]),
        (["b_red", "b_Blue", "b_green"], [2, 0, 1]),
    ],
)
def test_the_band_files_of_a_second_scene(names, order):
    pixels = planted_bytes(48, 3)
    for scene, files, bands in [("one", ["s1_blue", "s1_green", "s1_red"], range(3)), ("two", names, order)]:
        os.mkdir(scene)
        for file, band in zip(files, bands, strict=True):
            Image.fromarray(pixels[:, band].reshape(6, 8)).save(f"{scene}/{file}.png")
    pca = PCA(2).fit(open_data("one", feature_axis=0))
    np.testing.assert_allclose(pca.transform("two").reshape(48, 2), (pixels - pca.mean_) @ pca.components_.T, atol=1e-3)
    os.rename("one/s1_red.png", "one/s1_infrared.png")
    with pytest.raises(InputError, match="lacks 'red'"):
        pca.transform("one")


def test_band_files_are_not_matched_by_their_order():
    pixels = planted_bytes(48, 3)
    scenes = {
        "one": "s1b2 s1b3 s1b4",
        "two": "s2_B02 s2_B03 s2_B04",
        "other": "b5 b6 b7",
        "bare": "0 1 2",
        "words": "r g b",
    }
    for scene, files in scenes.items():
        os.mkdir(scene)
        for band, file in enumerate(files.split()):
            Image.fromarray(pixels[:, band].reshape(6, 8)).save(f"{scene}/{file}.png")
    pca = PCA(2).fit(open_data("one", feature_axis=0))
    np.testing.assert_allclose(pca.transform("two").reshape(48, 2), (pixels - pca.mean_) @ pca.components_.T, atol=1e-3)
    for scene in ("other", "bare", "words"):
        with pytest.raises(InputError, match=r"Name its files for their bands.*s1b2"):
            pca.transform(scene)


def save_image(path, rows):
    os.makedirs(path, exist_ok=True)
    for number, row in enumerate(np.abs(rows * 20).astype(np.uint8)):
        Image.fromarray(row.reshape(3, 4)).save(f"{path}/{number}.png")


WRITERS = {
    "x.npy": np.save,
    "x.npz": np.savez_compressed,
    "x.csv": lambda path, rows: np.savetxt(path, rows, delimiter=","),
    "x.parquet": lambda path, rows: pd.DataFrame(rows, columns=GENES).to_parquet(path),
    "x.nc": lambda path, rows: MAPS.copy(data=rows.reshape(30, 3, 4)).to_netcdf(path, format="NETCDF3_64BIT"),
    "x.zarr": lambda path, rows: pytest.importorskip("zarr").save_array(path, rows, overwrite=True),
    "x.mat": lambda path, rows: scipy.io.savemat(path, {"x": rows}),
    "photos": save_image,
}


@pytest.mark.parametrize("path", WRITERS)
def test_a_file_that_is_replaced_during_a_fit_is_refused(path):
    def late_batches():
        yield np.ones((100_000, 12))
        WRITERS[path](path, VALUES[::-1] * 2)
        yield np.ones((1, 12))

    WRITERS[path](path, VALUES)
    with pytest.raises(InputError, match=f"changed while it was being read: .*{path}"):
        PCA(2).fit(open_data(path, late_batches()))


def test_a_file_that_is_replaced_while_it_is_opened_is_refused():
    def batches():
        np.save("x.npy", VALUES[:5])
        yield VALUES

    np.save("x.npy", VALUES)
    with pytest.raises(InputError, match=r"changed while it was being opened: x\.npy"):
        open_data("x.npy", batches())


def test_scores_of_a_file_that_changes_are_not_written():
    def late_batches():
        yield np.ones((100_000, 12))
        np.save("x.npy", VALUES[::-1])

    np.save("x.npy", VALUES)
    with pytest.raises(InputError, match="changed while"):
        PCA(2).fit(VALUES).transform(open_data("x.npy", late_batches()), out="scores.npy")
    assert os.listdir() == ["x.npy"]


def test_not_transposing_leaves_other_rows_as_the_model_has_them():
    tokens = VALUES.reshape(5, 6, 12)
    assert PCA(2).fit(open_data(tokens, feature_axis=-1)).transform(open_data(tokens, transpose=False)).shape == (
        5,
        6,
        2,
    )


@pytest.mark.parametrize("path", ["x.csv", "x.parquet"])
def test_gaps_do_not_open_a_table_again(path, monkeypatch):
    WRITERS[path](path, np.vstack([VALUES, [[1] + [np.nan] * 11]]))
    data = open_data(path, path)
    monkeypatch.setattr("gpu_pca.io.opened.read_inputs", None)
    assert_matches(PCA(2, missing="drop-rows").fit(data), np.vstack([VALUES, VALUES]))


def test_opened_data_follows_a_file_that_is_replaced_between_fits():
    np.save("x.npy", VALUES)
    assert_matches(PCA(2).fit(data := open_data("x.npy")), VALUES)
    np.save("x.npy", other := VALUES[:20, :7].astype(np.float32))
    assert_matches(PCA(2).fit(data), other)


def test_gaps_do_not_open_an_array_again(monkeypatch):
    gappy = MAPS.where(MAPS.time != MAPS.time[3])
    gappy.to_netcdf("x.nc", encoding={"heat": {"_FillValue": -999.0}}, format="NETCDF3_64BIT")
    data = open_data("x.nc")
    monkeypatch.setattr("gpu_pca.io.opened.read_inputs", None)
    assert_matches(PCA(2, missing="drop-rows").fit(data), np.delete(VALUES, 3, 0))
    with pytest.raises(InputError, match="missing"):
        PCA(2).fit(data)
