"""A value that its container marks as missing is never a number, however it reaches us."""

from collections import deque

import dask.array as da
import numpy as np
import pytest
from format_checks import assert_holds, noise
from oracle import assert_matches

from gpu_pca import PCA, InputError, open_data

h5py = pytest.importorskip("h5py")
netCDF4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

WHOLE = noise(12, 5, dtype=np.float32)
GAP = np.zeros(WHOLE.shape, bool)
GAP[7, 3] = True
MASKED = np.ma.masked_array(WHOLE, GAP)
AT_THE_GAP = r"missing: row 7 \(counting from 0\) of .*, column 3,"


def holding(marker, dtype=np.float32):
    return np.where(GAP, marker, WHOLE).astype(dtype)


def assert_refused(data, reason=""):
    with pytest.raises(InputError, match=f"{AT_THE_GAP}.*{reason}"):
        PCA(2).fit(data)


def write_hdf5(path, values, attributes=(), **settings):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **settings).attrs.update(attributes)
    return path


def write_zarr(path, values, **settings):
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=(5, 2), **settings)[...] = values
    return path


def write_with_xarray(folder, kind, values, **encoding):
    dataset, encoding = xr.Dataset({"x": (("time", "place"), values)}), {"x": encoding}
    if kind.startswith("zarr"):
        dataset.to_zarr(folder / "a.zarr", zarr_format=int(kind[-1]), encoding=encoding)
        return folder / "a.zarr"
    dataset.to_netcdf(folder / "a.nc", engine=kind, encoding=encoding)
    return folder / "a.nc"


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "netcdf4", "h5netcdf"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"_FillValue": -9999},
        {"_FillValue": 0},
        {"missing_value": 1e20, "_FillValue": None},
        {"_FillValue": -32768, "dtype": "i2", "scale_factor": 0.0001},
    ],
    ids=str,
)
def test_what_xarray_writes_for_nan(tmp_path, kind, encoding):
    path = write_with_xarray(tmp_path, kind, holding(np.nan), **encoding)
    assert_refused(path)
    for chunks in (None, {}):
        with xr.open_dataset(path, mask_and_scale=False, chunks=chunks) as undecoded:
            assert_refused(undecoded.x)


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "netcdf4"])
def test_a_declared_fill_that_no_value_equals_changes_nothing(tmp_path, kind):
    assert_matches(PCA(2).fit(write_with_xarray(tmp_path, kind, WHOLE, _FillValue=-9999)), WHOLE)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_fills(tmp_path, zarr_format):
    counts = (noise(12, 5) > 200).astype(np.int32) * (np.arange(12) < 5)[:, None].astype(np.int32)
    with pytest.warns(UserWarning, match="chunks are absent, and read as 0"):
        pca = PCA(2).fit(write_zarr(tmp_path / "0.zarr", counts, fill_value=0, zarr_format=zarr_format))
    assert_matches(pca, counts)
    path = write_zarr(tmp_path / "a.zarr", holding(-9999), fill_value=-9999, zarr_format=zarr_format)
    moved = da.from_zarr(path).astype("f8").rechunk(4)[:10]
    for data in (path, zarr.open(path), da.from_zarr(path), da.from_zarr(path, inline_array=True), moved):
        assert_refused(data, "holds -9999")
    with pytest.raises(InputError, match="holds -9999"):
        PCA(2).fit(WHOLE).transform(da.from_zarr(path)).compute()


def test_a_graph_that_computes_with_a_marked_array_gets_a_note(tmp_path):
    stored = da.from_zarr(write_zarr(tmp_path / "a.zarr", holding(-9999), fill_value=-9999))
    source = open_data(da.where(stored == -9999, 0, stored))
    assert_holds(source, holding(0))
    assert "missing if it holds -9999" in source.notes[0]


@pytest.mark.parametrize("compute", [lambda a: (a - a.mean(0)) / a.std(0), lambda a: np.log1p(a**2) * 2 + 1])
def test_arithmetic_on_a_marked_value_is_refused(tmp_path, compute):
    whole = da.from_zarr(write_zarr(tmp_path / "whole.zarr", WHOLE, fill_value=-9999))
    assert_matches(PCA(2).fit(compute(whole)), compute(whole).compute())
    with pytest.raises(InputError, match="computed from one with missing values"):
        PCA(2).fit(compute(da.from_zarr(write_zarr(tmp_path / "a.zarr", holding(-9999), fill_value=-9999))))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_a_packed_value_at_the_end_of_its_valid_range_is_data(tmp_path, dtype):
    rng = np.random.default_rng(0)
    for number in range(10):
        stored = (rng.standard_normal((12, 5)) * 100).astype(dtype)
        scale, offset = rng.uniform([0.001, 0], [0.1, 300]).astype("f8" if dtype == "f8" else "f4")
        attributes = {"scale_factor": scale, "add_offset": offset, "valid_min": stored.min(), "valid_max": stored.max()}
        xr.DataArray(stored, attrs=attributes).to_netcdf(path := tmp_path / f"{number}.nc")
        values = xr.load_dataarray(path)
        assert_holds(open_data(values), values.values)
        with pytest.raises(InputError, match="valid range"):
            PCA(2).fit(values.assign_attrs(valid_min=stored.min() + 1))


@pytest.mark.parametrize("chunks", [None, (5, 2)])
@pytest.mark.parametrize(
    ("marker", "attributes"),
    [
        (-999.9, {"missing_value": -999.9}),
        (-2, {"missing_value": [-1, -2]}),
        (-9999, {"_FillValue": np.bytes_("-9999")}),
        (99, {"valid_range": [-10, 10]}),
        (99, {"valid_max": 10}),
        (-99, {"valid_min": -10}),
    ],
    ids=str,
)
def test_hdf5_attributes(tmp_path, chunks, marker, attributes):
    path = write_hdf5(tmp_path / "a.h5", holding(marker), attributes, chunks=chunks)
    with h5py.File(path) as file:
        for data in (path, file["x"], da.from_array(file["x"], 4)):
            assert_refused(data)
    assert_holds(open_data(write_hdf5(tmp_path / "b.h5", WHOLE, attributes, chunks=chunks)), WHOLE)


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized", "full"])
def test_every_solver_and_method_refuses_it(tmp_path, solver):
    path = write_hdf5(tmp_path / "a.h5", holding(-9999), fillvalue=-9999)
    fitted = PCA(2, svd_solver=solver).fit(WHOLE)
    for method in (PCA(2, svd_solver=solver).fit, PCA(2).partial_fit, fitted.transform, fitted.reconstruction_error):
        with pytest.raises(InputError, match=AT_THE_GAP):
            method(path)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i4"])
def test_a_cell_that_netcdf_never_wrote(tmp_path, dtype):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 12)
        file.createDimension("place", 5)
        variable = file.createVariable("x", dtype, ("time", "place"))
        for row, column in np.argwhere(~GAP):
            variable[row, column] = row + column
    assert_refused(tmp_path / "a.nc", "default fill")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert_refused(file["x"])
    with xr.open_dataset(tmp_path / "a.nc") as dataset:
        assert_refused(dataset.x, "default fill")


def test_a_variable_of_h5netcdf(tmp_path):
    h5netcdf = pytest.importorskip("h5netcdf")
    with h5netcdf.File(write_with_xarray(tmp_path, "h5netcdf", holding(np.nan), _FillValue=-9999)) as file:
        assert_refused(file["x"], "holds -9999")


def test_white_is_data_among_netcdf_bytes(tmp_path):
    pixels = np.where(GAP, 255, noise(12, 5))
    assert_holds(open_data(path := write_with_xarray(tmp_path, "netcdf4", pixels)), pixels)
    with netCDF4.Dataset(path) as file:
        assert_holds(open_data(file["x"]), pixels)


def test_a_valid_range_of_packed_values_that_xarray_has_unpacked(tmp_path):
    path = write_with_xarray(tmp_path, "netcdf4", holding(30), dtype="i2", scale_factor=0.001, _FillValue=-32768)
    with netCDF4.Dataset(path, "a") as file:
        file["x"].valid_range = np.array([-10_000, 10_000], "i2")
    with xr.open_dataset(path) as dataset:
        assert_refused(dataset.x, "valid range")
        assert_matches(PCA(2).fit(dataset.x[:7]), dataset.x[:7].values)


MASKS = {
    "array": lambda rows: rows,
    "list of rows": list,
    "deque of rows": deque,
    "nested lists": lambda rows: [list(row) for row in rows],
    "list of Dask rows": lambda rows: list(da.from_array(rows, 4)),
    "Dask": lambda rows: da.from_array(rows, (5, 2)),
    "Dask, masked lazily": lambda rows: da.ma.masked_array(da.from_array(rows.data, (5, 2)), np.ma.getmaskarray(rows)),
}


@pytest.mark.parametrize("wrap", MASKS.values(), ids=MASKS)
def test_masks(wrap):
    assert_refused(wrap(MASKED), "is masked")
    assert_matches(PCA(2).fit(wrap(np.ma.masked_array(WHOLE, False))), WHOLE)


def test_a_mask_that_xarray_turns_into_nan():
    for rows in (MASKED, da.from_array(MASKED, 4)):
        with pytest.raises(InputError, match=r"NaN: row 7 .* column 3"):
            PCA(2).fit(xr.DataArray(rows))


def test_masks_in_lazy_transforms_scores_and_weights():
    pca = PCA(5).fit(WHOLE)
    with pytest.raises(InputError, match="is masked"):
        pca.transform(da.from_array(MASKED, (5, 2))).compute()
    with pytest.raises(InputError, match=AT_THE_GAP):
        pca.inverse_transform(MASKED)
    weights = np.ma.masked_array(np.ones(12), GAP[:, 3])
    with pytest.raises(InputError, match=r"masked entries.*filled\(0\)"):
        PCA(2).fit(WHOLE, sample_weight=weights)
    assert_matches(PCA(2).fit(WHOLE, sample_weight=weights.filled(0)), np.delete(WHOLE, 7, 0))


def test_the_remedy_for_a_value_that_is_data_after_all(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", holding(-1), fillvalue=-1)) as file:
        assert_refused(file["x"], "plain NumPy array")
        assert_matches(PCA(2).fit(np.asarray(file["x"])), holding(-1))


def test_a_whole_dataset_is_refused_with_the_names_of_its_variables():
    with pytest.raises(InputError, match="one of its variables: x, y"):
        open_data(xr.Dataset({"x": (("a", "b"), WHOLE), "y": (("a", "b"), WHOLE)}))
