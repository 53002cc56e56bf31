"""Each array format, written by its own library with seeded options, is read as that library reads it."""

import io
import pickle
import struct
import zlib

import dask
import dask.array as da
import h5py
import netCDF4
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
import zarr
from format_checks import read_all
from numpy.testing import assert_allclose, assert_array_equal
from oracle import svd_pca

from gpu_pca import PCA, InputError, load, open_data

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata|Text columns|Dropped|.*chunks are absent")

SEEDS = range(16)
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8"]


def pick(random, options):
    return options[random.integers(len(options))]


def numbers(random, dtype, shape=None):
    """Integers span their whole type, up to 32 bits."""
    shape = shape or (int(random.integers(9, 14)), *map(int, random.integers(2, 5, random.integers(1, 4))))
    if np.dtype(dtype).kind not in "iu":
        return random.normal(size=shape).clip(0 if dtype == "?" else -9).astype(dtype)
    limits = np.iinfo(dtype if np.dtype(dtype).itemsize < 8 else "i4")
    return random.integers(limits.min + 2, limits.max, shape).astype(dtype)


def assert_read_as(data, expected, rtol=1e-12):
    """What the reader masks is a gap, and is refused by default."""
    expected = np.ma.filled(np.ma.asarray(expected).astype(float), np.nan).reshape(len(expected), -1)
    gaps = np.isnan(expected)
    if gaps.any():
        with pytest.raises(InputError, match=r"missing|NaN"):
            PCA(1).fit(data)
        values = np.asarray(PCA(1, missing="mean").fit(data).impute(data)).reshape(expected.shape)
        means = np.ma.masked_invalid(expected).mean(axis=0).filled(np.nan)
        assert_allclose(values, np.where(gaps, means, expected), rtol=1e-5, atol=1e-5 * np.nanmax(abs(expected)))
    else:
        values = read_all(open_data(data)).values
        values = values.toarray() if scipy.sparse.issparse(values) else values
        assert_allclose(values, expected, rtol=rtol, atol=rtol * abs(expected).max())


@pytest.mark.parametrize("seed", range(3 * len(SEEDS)))
def test_netcdf(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "a.nc"
    format = pick(random, ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4", "NETCDF4"])
    has_unsigned = format in ("NETCDF4", "NETCDF3_64BIT_DATA")
    stored = numbers(random, pick(random, ["i1", "i2", "i2", "i4", "f4", "f8", *["u1", "u2"] * has_unsigned]))
    attributes, meant = {}, stored
    if stored.dtype.kind == "i" and random.random() < 0.5:
        attributes["_Unsigned"], meant = "true", stored.view(f"u{stored.itemsize}")
    attributes |= pick(
        random, [{}, {"scale_factor": -0.25}, {"add_offset": 9.5}, {"scale_factor": 2, "add_offset": 1.0}]
    )
    low, high = np.sort(meant, None)[[1, -2]].view(stored.dtype)
    marks = [{"valid_range": [low, high]}, {"valid_min": low}, {"valid_max": high}, {"missing_value": [low, high]}]
    attributes |= pick(random, [{}, {}, *marks])
    settings = (
        {"zlib": True, "shuffle": seed % 2, "chunksizes": (4, *stored.shape[1:])} if random.random() < 0.5 else {}
    )
    with netCDF4.Dataset(path, "w", format=format) as file:
        names = [f"d{axis}" for axis in range(stored.ndim)]
        for name, length in zip(names, (pick(random, [None, len(stored)]), *stored.shape[1:]), strict=True):
            file.createDimension(name, length)
        if random.random() < 0.5:
            file.createVariable("d0", "i2", ["d0"])[:] = np.arange(len(stored))
        fill = high if random.random() < 0.3 else None
        variable = file.createVariable("x", stored.dtype, names, fill_value=fill, **settings)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[:] = stored
    with netCDF4.Dataset(path) as file:
        file["x"].set_auto_mask(False)
        expected = file["x"][:]
        # netCDF4's own mask takes a default fill among bytes, and fails on some unsigned ones.
        is_missing = (stored == fill) | np.isin(stored, attributes.get("missing_value", []))
        limits = np.array([low, high]).view(meant.dtype)
        is_missing |= (meant < limits[0]) & bool({"valid_range", "valid_min"} & attributes.keys())
        is_missing |= (meant > limits[1]) & bool({"valid_range", "valid_max"} & attributes.keys())
        expected = np.ma.masked_array(expected, is_missing)
        if stored.itemsize > 1:
            file["x"].set_auto_mask(True)
            assert_array_equal(np.ma.getmaskarray(file["x"][:]), is_missing)
        file["x"].set_auto_maskandscale(False)
        for data in (path, file["x"], pickle.loads(pickle.dumps(open_data(file["x"])))):
            assert_read_as(data, expected, 1e-6)
    for decodes in (False, True)[: 1 + ("missing_value" not in attributes)]:
        with xr.open_dataset(path, mask_and_scale=decodes, chunks=pick(random, [None, {}])) as dataset:
            assert_read_as(dataset.x, expected, 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_what_xarray_writes_to_zarr(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "a.zarr"
    values = numbers(random, "f8", (10, 3, 4))
    values[3, 1, 2] = pick(random, [np.nan, 0.5])
    packed = {"dtype": pick(random, ["i2", "i4"]), "scale_factor": 0.001, "add_offset": 0.5, "_FillValue": -30000}
    unsigned = {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.04, "add_offset": -4.0, "_FillValue": -1}
    encoding = pick(random, [{}, {"dtype": "f4", "_FillValue": -9999.0}, packed, unsigned])
    bounds = {"t": ("t", np.arange(10), {"bounds": "t_ends"}), "t_ends": (("t", "ends"), np.ones((10, 2)))}
    dataset = xr.Dataset({"x": (("t", "lat", "lon"), values), **bounds})
    dataset.x.encoding = encoding | {"chunks": tuple(map(int, random.integers(1, 5, 3)))}
    dataset.to_zarr(path, zarr_format=2 + seed % 2, consolidated=bool(seed % 3))
    expected = xr.open_zarr(path, consolidated=False).x.values
    for data in (path, zarr.open(path)["x"], da.from_zarr(path, "x"), list(da.from_zarr(path, "x"))):
        assert_read_as(data, expected, 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_hdf5_zarr_and_numpy(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = numbers(random, pick(random, [*INTEGERS, "f2", "f4", "f8", "?", ">i2", ">f4", ">f8"]))
    chunks = tuple(int(random.integers(1, length + 1)) for length in values.shape)
    filters = pick(random, [{}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}, {"fletcher32": True}])
    storage = pick(random, [{}, {"chunks": chunks, **filters}, {"maxshape": (None,) * values.ndim}])
    with h5py.File(
        tmp_path / "a.h5", "w", libver=pick(random, [None, "latest"]), userblock_size=512 * (seed % 2)
    ) as file:
        file.create_dataset("group/x", data=values, track_order=bool(seed % 3), **storage)
    layout = pick(
        random, [{"zarr_format": 2, "order": "F"}, {"zarr_format": 2}, {"shards": (2 * chunks[0], *chunks[1:])}]
    )
    zarr.create_array(
        tmp_path / "a.zarr", data=values, chunks=chunks, compressors=pick(random, [None, "auto"]), **layout
    )
    ordered = pick(random, [np.ascontiguousarray, np.asfortranarray])(values)
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, ordered, version=pick(random, [(1, 0), (2, 0), (3, 0)]))
    pick(random, [np.savez, np.savez_compressed])(tmp_path / "a.npz", labels=np.arange(5), x=ordered)
    for path in tmp_path.iterdir():
        assert_read_as(path, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_sparse_files_with_repeated_entries(tmp_path, seed):
    random = np.random.default_rng(seed)
    dtype = ["?", "i1", "u2", "f4"][seed % 4]
    entries = numbers(random, dtype, (60,)), (random.integers(0, 9, 60), random.integers(0, 9, 60))
    matrix = pick(random, [scipy.sparse.coo_array, scipy.sparse.coo_matrix])(entries, (9, 9))
    if form := [None, "csr", "csc"][seed % 3]:  # built by hand, since converting would sum the repeats
        major, minor = (matrix.row, matrix.col)[:: 1 if form == "csr" else -1]
        order = np.argsort(major, kind="stable")
        vectors = matrix.data[order], minor[order], np.searchsorted(major[order], np.arange(10))
        matrix = getattr(scipy.sparse, f"{form}_array")(vectors, (9, 9))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix, compressed=bool(seed % 2))
    for data in (tmp_path / "a.npz", matrix):
        assert_read_as(data, scipy.sparse.load_npz(tmp_path / "a.npz").toarray(), 1e-6)
    symmetry = pick(random, ["general", "symmetric", "skew-symmetric"])
    square = matrix.astype("i4" if dtype != "f4" else "f8")
    square = {"general": square, "symmetric": square + square.T, "skew-symmetric": square - square.T}[symmetry]
    field = pick(random, [None, "real", "pattern"][: 3 - (symmetry == "skew-symmetric")])
    scipy.io.mmwrite(tmp_path / "a.mtx", square, "a comment\nof two lines", field, pick(random, [None, 4]), symmetry)
    assert_read_as(tmp_path / "a.mtx", scipy.io.mmread(tmp_path / "a.mtx").toarray())


def matlab_object(compressed):
    """A `string` as MATLAB saves it: of the opaque class, with three names and no shape."""

    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat(inner := io.BytesIO(), {"a": np.ones((6, 1), "u4")})
    names = b"".join(element(1, name) for name in (b"title", b"MCOS", b"string"))
    whole = element(14, element(6, struct.pack("<II", 17, 0)) + names + inner.getvalue()[128:])
    return struct.pack("<II", 15, len(packed := zlib.compress(whole))) + packed if compressed else whole


@pytest.mark.parametrize("seed", SEEDS)
def test_matlab(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "a.mat"
    values = numbers(random, pick(random, [*INTEGERS, "f4", "f8", "?"]), (700, 3) if seed % 4 == 0 else None)
    values = scipy.sparse.csc_array(values.astype(float)) if values.ndim == 2 and seed % 3 == 0 else values
    others = {"rate": 50.0, "names": np.array(["a", "b"], object), "unit": "mV", "info": {"n": 1}}
    scipy.io.savemat(
        path, {**others, "X": values}, do_compression=bool(seed % 2), oned_as=pick(random, ["row", "column"])
    )
    whole = path.read_bytes()
    path.write_bytes(whole[:128] + matlab_object(seed % 2) + whole[128:])
    expected = scipy.io.loadmat(path, variable_names=["X"])["X"]
    assert_read_as(path, expected.toarray() if scipy.sparse.issparse(expected) else expected)
    path.write_bytes(whole[:128] + matlab_object(seed % 2))
    with pytest.raises(InputError, match="table2array"):
        open_data(path)


@pytest.mark.parametrize("seed", SEEDS)
def test_nifti(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / ["a.nii", "a.nii.gz"][seed % 2]
    shape = (4, 3, 2, *pick(random, [(), (5,), (1, 3), (5, 3), (5, 1), (4, 2, 3)]))
    kind = pick(random, [nibabel.Nifti1Image, nibabel.Nifti2Image])
    header = kind.header_class(endianness=pick(random, "<>"))
    image = kind(numbers(random, "f4", shape), np.diag([-2.0, 1, 3, 1]), header, dtype=pick(random, ["u1", "i2", "f4"]))
    if random.random() < 0.5:
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a comment"))
    nibabel.save(image, path)
    expected = nibabel.load(path).get_fdata()
    assert_read_as(path, np.moveaxis(expected, 3, 0) if len(shape) > 3 else expected[None])


def test_nifti_files_must_lie_on_one_grid(tmp_path):
    series = numbers(np.random.default_rng(0), "f4", (4, 3, 2, 6))
    affine = nibabel.affines.from_matvec(2 * nibabel.eulerangles.euler2mat(0.1, 0.2), [-90, 20.3, 7])
    nibabel.save(image := nibabel.Nifti1Image(series, affine), tmp_path / "a.nii")
    PCA(2).fit(tmp_path / "a.nii").save(tmp_path / "model.npz")
    in_metres = nibabel.Nifti2Image(series, np.diag([0.001] * 3 + [1]) @ affine)
    in_metres.header.set_xyzt_units("meter")
    for pca in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(PCA(2).fit(tmp_path / "a.nii")))):
        for same in (image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), in_metres):
            nibabel.save(same, tmp_path / "b.nii")
            expected = svd_pca(np.moveaxis(series, 3, 0).reshape(6, -1), 2).scores
            assert_allclose(pca.transform(tmp_path / "b.nii"), expected, atol=1e-4)
        for other in (affine @ np.diag([1.5, 1, 1, 1]), affine + np.eye(4, k=3)):
            nibabel.save(nibabel.Nifti1Image(series, other), tmp_path / "b.nii")
            with pytest.raises(InputError, match="another grid"):
                pca.transform(tmp_path / "b.nii")
    with pytest.raises(InputError, match="another grid"):
        PCA(2).fit([tmp_path / "a.nii", tmp_path / "b.nii"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_anndata(tmp_path, seed):
    anndata, random = pytest.importorskip("anndata"), np.random.default_rng(seed)
    values = numbers(random, pick(random, ["f4", "f8", "i2"]), (12, 5))
    form = [np.array, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix][seed % 3]
    cells = pd.DataFrame({"kind": pd.Categorical(["T", "B", None] * 4)}, [f"cell{i}" for i in range(12)])
    data = anndata.AnnData(form(values), cells, pd.DataFrame(index=list("abcdé")), layers={"half": form(values / 2)})
    data.obs_names.name = pick(random, [None, "barcode"])
    pca, expected = PCA(2).fit(data), svd_pca(values, 2).scores
    swapped = data[:, [1, 0, 2, 4, 3]].copy()
    swapped.write_h5ad(tmp_path / "a.h5ad", compression=pick(random, [None, "gzip", "lzf"]))
    with anndata.settings.override(zarr_write_format=2 + seed % 2):
        swapped.write_zarr(tmp_path / "a.zarr")
    with h5py.File(tmp_path / "a.h5ad") as file:
        for stored in (*tmp_path.iterdir(), zarr.open(tmp_path / "a.zarr"), file):
            assert_allclose(pca.scores(stored).loc[cells.index], expected, rtol=1e-4, atol=1e-4)
            layer = pickle.loads(pickle.dumps(open_data(stored, dataset="layers/half")))
            assert_read_as(layer, values[:, [1, 0, 2, 4, 3]] / 2)
            assert read_all(layer).labels["kind"] == ["T", "B", ""] * 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_tensor_files(tmp_path, seed):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(seed)
    dtype = getattr(
        torch, pick(random, ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float32", "float64"])
    )
    whole = torch.from_numpy(numbers(random, "u1", (12, 4, 3)) % 7).to(dtype)
    view = pick(random, [whole, whole[3:], whole[::2, 1], whole.permute(1, 2, 0), whole[:, :, 1:]])
    torch.save(pick(random, [view, {"train": [view], "n": 3}, (torch.ones(3), view)]), tmp_path / "a.pt")
    pytest.importorskip("safetensors.torch").save_file(
        {"x": view.contiguous(), "y": torch.ones(3)}, tmp_path / "a.safetensors"
    )
    for data in (*tmp_path.iterdir(), [list(sample) for sample in view]):
        assert_read_as(data, view.double().numpy())


DASK_MOVES = {
    "nothing": lambda array: array,
    "slicing": lambda array: array[1:, ::-1],
    "a list of rows": lambda array: array[[4, 0, 2]],
    "rechunk": lambda array: array.rechunk((5, 1, 3)),
    "reshape": lambda array: array.reshape(8, -1),
    "transpose": lambda array: array.transpose(0, 2, 1),
    "concatenate": lambda array: np.concatenate([array, array]),
    "stack": lambda array: np.stack([array, array], 1),
    "astype": lambda array: array.astype("f4"),
}


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("move", DASK_MOVES)
def test_the_names_of_dasks_layers_still_tell_what_a_graph_reads_and_moves(tmp_path, move, inline):
    stored = numbers(np.random.default_rng(0), "i2", (8, 2, 3))
    zarr.create_array(tmp_path / "a.zarr", data=stored, chunks=(3, 2, 3), attributes={"scale_factor": 0.5})
    array = DASK_MOVES[move](da.from_zarr(tmp_path / "a.zarr", inline_array=inline))
    expected = array.compute().astype(float) / 2
    assert_read_as(array, expected)
    assert_allclose(
        PCA(2).fit(expected).transform(array).compute(), svd_pca(expected.reshape(len(array), -1), 2).scores
    )


def test_packing_that_cannot_be_told_is_refused(tmp_path):
    stored = numbers(np.random.default_rng(0), "i2", (8, 3))
    half, twice, both = (
        zarr.create_array(tmp_path / f"{number}.zarr", data=stored, attributes={"scale_factor": scale})
        for number, scale in enumerate([0.5, 2, [0.5, 2, 2]])
    )
    assert_read_as(open_data(half, twice), np.concatenate([stored / 2, stored * 2.0]))
    for number, scale in enumerate([0.5, 2.0]):
        xr.DataArray(
            stored, {"t": range(8 * number, 8 * number + 8)}, ("t", "x"), "v", {"scale_factor": scale}
        ).to_netcdf(tmp_path / f"{number}.nc")
    with h5py.File(tmp_path / "octave.mat", "w") as file:
        file.create_dataset("X/value", data=stored.T).parent.attrs["OCTAVE_NEW_FORMAT"] = 1
    assert_read_as(dask.optimize(da.from_zarr(half) * 0.5)[0], stored / 2)
    for data, message in [
        (xr.open_mfdataset(sorted(tmp_path.glob("*.nc")), mask_and_scale=False).v, "only the first one's"),
        (tmp_path / "octave.mat", "axes reversed"),
        (da.concatenate([da.from_zarr(half), da.from_zarr(twice)]), "packed in different ways"),
        (da.from_zarr(half) - da.from_zarr(half).mean(0), "computed from packed numbers"),
        (xr.DataArray(da.from_zarr(half)) - 1, "computed from packed numbers"),
        (both, "Make it one number"),
        (xr.DataArray(stored / 2, attrs={"scale_factor": 0.5}), "may be unpacked already"),
    ]:
        with pytest.raises(InputError, match=message):
            PCA(1).fit(data)


def test_masks_in_tall_and_narrow_dask_chunks():
    values = numbers(np.random.default_rng(0), "i2", (60_000, 120))
    masked = np.ma.masked_equal(values, values[59_000, 7])
    hidden = da.from_array(values, (60_000, 10)).map_blocks(
        np.ma.masked_equal, values[59_000, 7], meta=np.empty((0, 0), "i2")
    )
    pca = PCA(1, missing="drop-rows", memory_limit="60MB")
    with pytest.raises(InputError, match=r"map_blocks\(numpy.ma.asarray\)"):
        pca.fit(hidden)
    assert pca.fit(hidden.map_blocks(np.ma.asarray)).n_samples_ == (~masked.mask.any(axis=1)).sum()
