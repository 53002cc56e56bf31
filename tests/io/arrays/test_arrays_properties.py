"""Seeded random arrays, through every container: one answer, and no row lost without a word."""

import gzip
import struct

import dask.array as da
import numpy as np
import pytest
from format_checks import assert_holds, read_all
from oracle import assert_matches
from scipy import sparse

from gpu_pca import PCA, InputError, open_data

h5py = pytest.importorskip("h5py")
tifffile = pytest.importorskip("tifffile")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

IDX_CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}


def random_array(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(8, 40)), *rng.integers(2, 6, 1 + seed % 3))
    values = rng.normal(60, 15, shape).clip(0, 127).astype(list(IDX_CODES)[seed % len(IDX_CODES)])
    return values, tuple(int(rng.integers(-(-length // 3), length + 1)) for length in shape)


def idx_bytes(values):
    header = struct.pack(f">HBB{values.ndim}I", 0, IDX_CODES[values.dtype.name], values.ndim, *values.shape)
    return header + values.astype(values.dtype.newbyteorder(">")).tobytes()


def write_files(folder, values, chunks):
    np.save(folder / "c.npy", values)
    np.save(folder / "fortran.npy", np.asfortranarray(values, values.dtype.newbyteorder()))
    np.savez(folder / "stored.npz", values)
    np.savez_compressed(folder / "packed.npz", np.asfortranarray(values))
    (folder / "a-idx3-ubyte").write_bytes(idx_bytes(values))
    (folder / "b-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(values)))
    for name, settings in (("plain", {}), ("chunked", {"chunks": chunks, "compression": "gzip"})):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=values, **settings)
    xr.DataArray(values).to_netcdf(folder / "a.nc")
    if values.ndim == 3:
        tifffile.imwrite(folder / "a.tif", values, photometric="minisblack")


def containers(folder, values, chunks):
    write_files(folder, values, chunks)
    for version in (2, 3):
        settings = {"shape": values.shape, "dtype": values.dtype, "chunks": chunks, "zarr_format": version}
        zarr.create_array(folder / f"{version}.zarr", **settings)[...] = values
    (folder / "shards").mkdir()
    for number, shard in enumerate(np.array_split(values, 11)):
        np.save(folder / "shards" / f"part_{number}.npy", shard)
    yield from ((path.name, path) for path in sorted(folder.iterdir()))
    yield "memory map", np.load(folder / "c.npy", mmap_mode="r")
    yield "lists", values.tolist()
    yield "masked rows", list(np.ma.masked_array(values))
    yield "Dask", da.from_array(values, chunks)
    yield "Dask from zarr", da.from_zarr(folder / "3.zarr")
    yield "xarray", xr.DataArray(values).chunk(chunks[0])
    yield "zarr in memory", zarr.array(values, chunks=chunks)
    if values.ndim == 2:
        yield "sparse", sparse.coo_array(values)


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_every_container_gives_the_same_rows_and_the_same_model(tmp_path, seed):
    values, chunks = random_array(seed)
    for name, data in containers(tmp_path, values, chunks):
        print(name)  # shown if it fails
        source = open_data(data)
        if name != "sparse":
            assert_holds(source, values, max_rows=5 + seed)
        assert source.notes == ()
        assert_matches(PCA(2).fit(source), values)


@pytest.mark.parametrize("seed", range(6))
def test_a_file_that_is_cut_or_added_to_loses_no_row_without_a_word(tmp_path, seed):
    values, chunks = random_array(seed)
    write_files(tmp_path, values, chunks)
    rng = np.random.default_rng(seed)
    for path in sorted(tmp_path.iterdir()):
        whole = path.read_bytes()
        for length in rng.integers(0, len(whole), 4):
            path.write_bytes(whole[:length])
            try:
                rows = read_all(open_data(path)).values
            except InputError as error:
                assert path.name in str(error)
            else:  # only padding or metadata was cut
                np.testing.assert_array_equal(rows, values.reshape(len(values), -1))
        if path.suffix in (".npy", "", ".gz"):  # as when an array is saved twice to one open file
            path.write_bytes(2 * whole)
            try:
                source = open_data(path)
                read_all(source)
                said = " ".join(source.notes)
            except InputError as error:
                said = str(error)
            assert f"after the {len(values)} rows that its header calls for" in said


def npy_bytes(header):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + bytes(64)


def npy_of_shape(shape):
    return npy_bytes(repr({"descr": "<f4", "fortran_order": False, "shape": shape}))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", npy_bytes("{" + "-" * 9000 + "1}")),
        ("a.npy", npy_of_shape((0, 10**400))),
        ("a.npy", npy_of_shape((2, -3))),
        ("a.npy", npy_of_shape((2, *[1] * 70))),
        ("a-idx3-ubyte.gz", gzip.compress(struct.pack(">HBB40I", 0, 8, 40, *[2**32 - 1] * 40))),
        ("a-idx3-ubyte.gz", gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 2, 65536, 65536))),
    ],
    ids=["deep nesting", "vast and empty", "negative", "many axes", "vast", "more than gzip can hold"],
)
def test_headers_that_claim_the_impossible_are_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} cannot be read: its header"):
        open_data(tmp_path / name)
