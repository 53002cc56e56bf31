"""netCDF, MATLAB and NIfTI files, as their own libraries write them."""

import gzip
import pickle
import struct

import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from format_checks import assert_holds, noise, read_all
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ROOT, svd_pca

from gpu_pca import PCA, InputError, load, open_data

STORED = (noise(9, 3, 5, dtype=np.uint16) // 2).astype(np.int16) - 9000
CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def write_netcdf(path, format="NETCDF3_CLASSIC", values=STORED, unlimited=True, times=True, lat=(-10, 0, 10), **attrs):
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, length in {"time": None if unlimited else len(values), "lat": 3, "lon": 5, "ends": 2}.items():
            file.createDimension(name, length)
        file.createVariable("lat", "f4", ["lat"])[:] = lat
        variable = file.createVariable("température", values.dtype, ["time", "lat", "lon"])
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:] = values
        if times:
            file.createVariable("time", "f8", ["time"]).bounds = "time_bnds"
            file.createVariable("time_bnds", "f8", ["time", "ends"])[:] = np.ones((len(values), 2))
    return path


def cut(path, share=0.7):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    return path


@pytest.mark.parametrize("format", [*CLASSIC, "NETCDF4"])
@pytest.mark.parametrize(("unlimited", "times"), [(True, True), (True, False), (False, True)])
def test_netcdf_is_read_and_unpacked(tmp_path, format, unlimited, times):
    assert_holds(open_data(write_netcdf(tmp_path / "a.nc", format, STORED, unlimited, times)), STORED)
    path = write_netcdf(tmp_path / "b.nc", format, STORED, unlimited, times, scale_factor=0.002, add_offset=273.15)
    with netCDF4.Dataset(path) as file:
        assert_holds(open_data(path, dataset="température"), file["température"][:])


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_unsigned_bytes_are_checked_against_their_unsigned_range(tmp_path, format):
    values = noise(9, 3, 5) % 251
    attributes = {"_Unsigned": "true", "valid_range": np.array([0, 250], "i2")}
    assert_holds(open_data(write_netcdf(tmp_path / "a.nc", format, values.view("i1"), **attributes)), values)
    values[4, 0, 2] = 253
    with pytest.raises(InputError, match=r"row 4 .* column 2, is outside"):
        PCA(1).fit(write_netcdf(tmp_path / "b.nc", format, values.view("i1"), **attributes))


def test_each_file_has_its_own_packing_and_order_of_latitudes(tmp_path):
    write_netcdf(tmp_path / "2020.nc", scale_factor=0.5)
    write_netcdf(tmp_path / "2021.nc", "NETCDF4", lat=(10, 0, -10), scale_factor=2.0, add_offset=7.0)
    rows = np.concatenate([STORED * 0.5, STORED[:, ::-1] * 2.0 + 7]).reshape(18, -1)
    assert_allclose(PCA(3).fit(tmp_path).explained_variance_, svd_pca(rows).variances[:3])


def test_a_packed_fill_value_is_still_missing(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", scale_factor=0.5, missing_value=STORED[2, 1, 0])
    with pytest.raises(InputError, match=r"missing: row 2 .* column 5"):
        PCA(1).fit(path)


def test_packed_objects_are_unpacked_like_their_files(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=STORED, attributes={"scale_factor": 0.25})
    with h5py.File(write_netcdf(tmp_path / "a.nc", "NETCDF4", scale_factor=0.25)) as file:
        for data in (tmp_path / "a.zarr", array, file["température"]):
            assert_holds(pickle.loads(pickle.dumps(open_data(data))), STORED / 4)


@pytest.mark.parametrize("stored", ["i2", "f4", "f8"])
def test_packed_values_are_unpacked_for_any_model_that_can_be_told(tmp_path, stored):
    values = (STORED // 4 * 4).astype(stored)
    numbers = ((values - 8) / 4).astype(stored)
    path = write_netcdf(tmp_path / "a.nc", "NETCDF4", numbers, scale_factor=4.0, add_offset=8.0)
    for fitted_on in (values, path):
        PCA(2).fit(fitted_on).save(tmp_path / "model.npz")
        for data in (path, open_data(path)):
            scores = load(tmp_path / "model.npz").transform(data)
            assert_allclose(scores, svd_pca(values.reshape(9, -1), 2).scores, atol=0.05)


def test_a_model_of_the_first_release_may_be_of_packed_numbers(tmp_path):
    pca = load(ROOT / "tests" / "fixtures" / "model-v1.npz")  # of float64, so integers can be told
    numbers = noise(9, pca.n_features_in_).astype("i2")
    for stored in ("i2", "f8"):
        with h5py.File(tmp_path / f"{stored}.h5", "w") as file:
            file.create_dataset("x", data=numbers.astype(stored)).attrs["scale_factor"] = 0.25
    assert_allclose(pca.transform(tmp_path / "i2.h5"), pca.transform(numbers / 4))
    for data in (tmp_path / "f8.h5", open_data(tmp_path / "f8.h5")):
        with pytest.raises(InputError, match="values or packed ones"):
            pca.transform(data)


def test_a_model_of_real_values_is_given_real_values(tmp_path):
    pca = PCA(2).fit(STORED / 4)
    assert_allclose(pca.transform(write_netcdf(tmp_path / "a.nc", scale_factor=0.25)), pca.transform(STORED / 4))


def test_a_cut_or_oversized_netcdf_is_refused_at_opening(tmp_path):
    for share, message in ((0.8, "is cut short"), (0.1, "ends within its header")):
        with pytest.raises(InputError, match=message):
            open_data(cut(write_netcdf(tmp_path / "a.nc"), share))
    whole = write_netcdf(tmp_path / "a.nc").read_bytes()
    for offset, message in ((4, "is cut short"), (16, "longer than the limit of 16 MiB")):
        (tmp_path / "a.nc").write_bytes(whole[:offset] + b"\x7f\xff\xff\xff" + whole[offset + 4 :])
        with pytest.raises(InputError, match=message):
            open_data(tmp_path / "a.nc")


def write_matlab_73(path, variables, **settings):
    """As MathWorks lays it out: a text header, axes reversed, and the class in an attribute."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["#refs#/a"] = np.ones((4, 4))
        for key, values in variables.items():
            if scipy.sparse.issparse(values):
                item = file.create_group(key)
                item.update(data=values.data, ir=values.indices.astype("u8"), jc=values.indptr.astype("u8"))
                item.attrs["MATLAB_sparse"] = np.uint64(values.shape[0])
            else:
                item = file.create_dataset(key, data=np.atleast_2d(values).T, **settings)
            item.attrs["MATLAB_class"] = np.bytes_(
                {"float64": "double", "uint16": "char"}.get(values.dtype.name, values.dtype.name)
            )
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


MATLAB_WRITERS = {
    "v6": scipy.io.savemat,
    "v7": lambda path, variables: scipy.io.savemat(path, variables, do_compression=True),
    "v7.3": write_matlab_73,
    "v7.3 compressed": lambda path, variables: write_matlab_73(path, variables, compression="gzip"),
}


@pytest.mark.parametrize("write", MATLAB_WRITERS.values(), ids=MATLAB_WRITERS)
def test_matlab_rows_are_those_that_matlab_shows(tmp_path, write):
    path, sparse = tmp_path / "a.mat", scipy.sparse.random(9, 7, 0.3, "csc", random_state=0)
    write(path, {"X": STORED, "rate": np.array(50.0), "y": np.arange(9.0)[:, None]})
    assert_holds(open_data(path), STORED)
    write(path, {"X": STORED, "S": sparse})
    assert_array_equal(read_all(open_data(path, dataset="S")).values.toarray(), sparse.toarray())
    with pytest.raises(InputError, match=r"several arrays: .*X \(9, 3, 5\) int16"):
        open_data(path)
    with pytest.raises(InputError, match="cut short"):
        open_data(cut(path, 0.95), dataset="X")


def test_matlab_variables_that_are_not_plain_arrays(tmp_path):
    path = tmp_path / "a.mat"
    write_matlab_73(path, {"run/X": STORED, "title": noise(4, 6, dtype=np.uint16)})
    assert_holds(open_data(path), STORED)
    assert_holds(open_data(path, dataset="run.X"), STORED)
    with pytest.raises(InputError, match="title is not an array of real numbers"):
        open_data(path, dataset="title")
    scipy.io.savemat(path, {"run": {"X": STORED}})
    with pytest.raises(InputError, match=r"save\(file, '-struct', 'run'\)"):
        open_data(path)
    scipy.io.savemat(path, {"X": STORED * 1j})
    with pytest.raises(InputError, match="Complex data"):
        PCA(1).fit(path)


def test_a_matlab_variable_is_weighed_before_it_is_loaded(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"X": np.ones((9, 7))})
    whole = path.read_bytes()
    path.write_bytes(whole.replace(struct.pack("<ii", 9, 7), struct.pack("<ii", 9 * 10**8, 7)))
    with pytest.raises(InputError, match="limit is 4 GiB"):
        open_data(path)
    path.write_bytes(whole.replace(struct.pack("<ii", 9, 7), struct.pack("<ii", 9 * 10**6, 7)))
    with pytest.raises(InputError, match="memory"):
        PCA(1, memory_limit="200MB").fit(path)


SERIES = noise(4, 3, 5, 6, dtype=np.float32)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("stored", ["f4", "i2"])
def test_each_nifti_volume_is_a_row(tmp_path, suffix, kind, stored):
    nibabel.save(kind(SERIES, np.eye(4), dtype=stored), path := tmp_path / f"run{suffix}")
    whole = assert_holds(open_data(path), np.moveaxis(nibabel.load(path).get_fdata(), 3, 0))
    assert whole.labels["file"][5] == f"{path}#6"
    with pytest.raises(InputError, match="cut short"):
        PCA(1).fit(cut(path, 0.9))


def test_nifti_files_are_matched_by_their_orientation(tmp_path):
    for number, orientation in enumerate(
        [[[0, 1], [1, 1], [2, 1]], [[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, 1]]]
    ):
        image = nibabel.Nifti1Image(SERIES[..., number], np.eye(4))
        nibabel.save(image.as_reoriented(np.array(orientation)), tmp_path / f"subject{number}.nii.gz")
    assert_holds(open_data(tmp_path), np.moveaxis(SERIES[..., :3], 3, 0))


@pytest.mark.parametrize(("shape", "message"), [((30000,) * 3, "past the limit"), ((99, 99, 99, 999), "can unpack to")])
def test_an_oversized_nifti_is_refused_from_its_header(tmp_path, shape, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_offset(352)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "a.nii.gz")
