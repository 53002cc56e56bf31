"""HDF5 and zarr."""

import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from format_checks import assert_holds, noise, read_all

from gpu_pca import InputError, open_data
from gpu_pca.io.arrays import chunked

h5py = pytest.importorskip("h5py")
zarr = pytest.importorskip("zarr")

VALUES = noise(11, 3, 5, dtype=np.float32)


def write_hdf5(path, values=VALUES, userblock_size=0, **settings):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file.create_dataset("scans/x", data=values, **settings)
        file["y"] = np.arange(len(values))
        file["title"] = "scans"
    return path


def write_zarr(path, values=VALUES, **settings):
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, **settings)[...] = values
    return path


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"userblock_size": 512},
        {"dtype": ">f8"},
        {"chunks": (3, 2, 2)},
        {"chunks": (11, 1, 1), "compression": "gzip", "shuffle": True},
        {"chunks": (64, 3, 5), "maxshape": (None, 3, 5), "compression": "lzf"},
    ],
    ids=str,
)
def test_hdf5(tmp_path, settings):
    path = write_hdf5(tmp_path / "a.h5", **settings)
    assert_holds(open_data(path), VALUES)
    with h5py.File(path) as file:
        for data in (path, file, file["scans/x"]):
            assert_holds(open_data(data), VALUES, max_rows=7)


def test_hdf5_that_is_not_plain_bytes_in_the_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", (4, 3), "f4", fillvalue=7)
        file["flags"] = VALUES > 0
        file["link"] = h5py.ExternalLink(write_hdf5(tmp_path / "b.h5").name, "scans/x")
        virtual = h5py.VirtualLayout(VALUES.shape, "f4")
        virtual[:] = h5py.VirtualSource("b.h5", "scans/x", VALUES.shape)
        file.create_virtual_dataset("virtual", virtual)
    expected = {"unwritten": np.full((4, 3), 7), "/flags": VALUES > 0, "link": VALUES, "virtual": VALUES}
    for name, values in expected.items():
        assert_holds(open_data(tmp_path / "a.h5", dataset=name), values)
    with pytest.raises(InputError, match=r"several arrays: flags .*unwritten .*--dataset"):
        open_data(tmp_path / "a.h5")


def test_hdf5_being_written_in_memory_or_closed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", VALUES.shape, "f4")
        dataset[...] = VALUES
        assert_holds(open_data(dataset), VALUES)
    with pytest.raises(InputError, match="closed"):
        open_data(dataset)
    with h5py.File(tmp_path / "a.h5", "w", driver="core", backing_store=False) as file:
        source = open_data(file.create_dataset("x", data=-VALUES))
        block = next(source.blocks(11))
        np.testing.assert_array_equal(block.read().values, -VALUES.reshape(11, -1))
        assert source.fingerprint() != open_data(file.create_dataset("z", data=VALUES)).fingerprint()
        with pytest.raises(InputError, match="not in a file on disk"):
            pickle.dumps(block)


def test_hdf5_locked_by_another_process(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", chunks=True)
    hold = "import fcntl, sys; f = open(sys.argv[1]); fcntl.flock(f, fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, path], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        try:
            assert_holds(open_data(path), VALUES)
        finally:
            holder.communicate(b"\n")


def test_cut_hdf5(tmp_path):
    path = write_hdf5(tmp_path / "a.h5")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"a\.h5 cannot be read"):
        open_data(path)


@pytest.mark.parametrize(
    "settings",
    [
        {"zarr_format": 2, "chunks": (3, 2, 5)},
        {"zarr_format": 2, "chunks": (20, 3, 5), "order": "F", "compressors": None},
        {"chunks": (3, 2, 5)},
        {"chunks": (2, 3, 5), "shards": (6, 3, 5)},
    ],
    ids=str,
)
def test_zarr(tmp_path, settings):
    path = write_zarr(tmp_path / "a", **settings)
    for data in (path, zarr.open(path)):
        source = open_data(data)
        assert_holds(source, VALUES, max_rows=7)
        assert source.notes == ()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_groups_zips_and_folders_of_stores(tmp_path, zarr_format):
    path = tmp_path / "set/1.zarr"
    write_zarr(path, name="scans/x", zarr_format=zarr_format)
    shutil.copytree(path, tmp_path / "set/2.zarr")
    assert_holds(open_data(tmp_path / "set"), np.concatenate([VALUES, VALUES]))
    assert_holds(open_data(shutil.make_archive(tmp_path / "a.zarr", "zip", path)), VALUES)
    write_zarr(path, -VALUES, name="z", zarr_format=zarr_format)
    with pytest.raises(InputError, match=r"several arrays: scans/x .*, z "):
        open_data(path)
    assert_holds(open_data(path, dataset="z"), -VALUES)


def test_zarr_in_memory_and_by_a_relative_path(tmp_path, monkeypatch):
    assert_holds(open_data(zarr.array(VALUES)), VALUES)
    monkeypatch.chdir(tmp_path)
    source = open_data(zarr.open(write_zarr("a.zarr")))
    monkeypatch.chdir(tmp_path / "a.zarr")
    assert_holds(source, VALUES)


def test_zarr_chunks_that_are_damaged_changed_or_absent(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", chunks=(3, 3, 5))
    before = open_data(path).fingerprint()
    (path / "c/1/0/0").write_bytes(b"?")
    assert open_data(path).fingerprint() != before
    with pytest.raises(InputError, match=r"a\.zarr cannot be read"):
        read_all(open_data(path))
    (path / "c/1/0/0").unlink()
    assert "1 of 4 chunks are absent" in open_data(path).notes[0]


@pytest.mark.parametrize("chunks", [(2, 3, 5), (5, 2, 2), (11, 1, 1)], ids=str)
@pytest.mark.parametrize("max_rows", [1, 3, 8, 100])
@pytest.mark.parametrize("band_bytes", [1, 1 << 20], ids=["through scratch", "in memory"])
def test_each_chunk_is_unpacked_once(tmp_path, monkeypatch, chunks, max_rows, band_bytes):
    source_path = write_hdf5(tmp_path / "a.h5", chunks=chunks, compression="gzip")
    monkeypatch.setattr(chunked, "_BAND_BYTES", band_bytes)
    monkeypatch.setattr(chunked, "_TILE_CHUNKS", 4)
    reads, plain_read = [], h5py.Dataset.__getitem__

    def counted(dataset, place):
        reads.extend(
            tuple(s.start // c for s, c in zip(one, chunks, strict=True)) for one in dataset.iter_chunks(place)
        )
        return plain_read(dataset, place)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    rows = [block.read().values for block in open_data(source_path).blocks(max_rows)]
    np.testing.assert_array_equal(np.vstack(rows), VALUES.reshape(11, -1))
    assert len(reads) == len(set(reads)) > 1
    assert_holds(open_data(source_path), VALUES, max_rows)


@pytest.mark.parametrize("chunks", [(4096, 1), (1024, 256)], ids=str)
def test_memory_stays_within_the_stated_overhead(tmp_path, monkeypatch, chunks):
    values = np.zeros((4096, 256), np.float32)
    monkeypatch.setattr(chunked, "_BAND_BYTES", 1 << 20)
    monkeypatch.setattr(chunked, "_TILE_BYTES", 1 << 18)
    source = open_data(write_hdf5(tmp_path / "a.h5", values, chunks=chunks, compression="lzf"))
    tracemalloc.start()
    blocks = source.blocks(64) if source.sequential else list(source.blocks(64))
    assert sum(len(block.read().values) for block in blocks) == 4096
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < min(values.nbytes, source.read_overhead + 3 * 64 * source.row_bytes)


def test_a_sample_of_the_blocks_does_not_keep_the_bands(tmp_path):
    values = np.zeros((4096, 256), np.float32)
    blocks = list(open_data(write_hdf5(tmp_path / "a.h5", values, chunks=(256, 64), compression="lzf")).blocks(8))
    tracemalloc.start()
    sample = [block.read() for block in blocks[::32]]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(sample) == 16
    assert held < values.nbytes / 4


def test_hdf5_values_that_are_not_there(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("begun", (12, 5), "f4", chunks=(3, 5))[:6] = 1
        virtual = h5py.VirtualLayout(VALUES.shape, "f4")
        virtual[:] = h5py.VirtualSource("lost.h5", "x", VALUES.shape)
        file.create_virtual_dataset("virtual", virtual)
    assert "2 of 4 chunks are absent" in open_data(tmp_path / "a.h5", dataset="begun").notes[0]
    with pytest.raises(InputError, match=r"lost\.h5, which is missing"):
        open_data(tmp_path / "a.h5", dataset="virtual")


def test_a_dense_array_does_not_stand_in_for_a_sparse_matrix(tmp_path):
    with h5py.File(tmp_path / "cells.h5ad", "w") as file:
        file.update({"X/data": [1.0], "X/indices": [0], "X/indptr": [0, 1], "obsm/X_umap": VALUES})
    with pytest.raises(InputError, match="holds a sparse matrix"):
        open_data(tmp_path / "cells.h5ad")
    assert_holds(open_data(tmp_path / "cells.h5ad", dataset="obsm/X_umap"), VALUES)


def test_arrays_from_several_folders_are_announced(tmp_path):
    for name in ("images/0.zarr", "texts/0.zarr"):
        write_zarr(tmp_path / name)
    assert "2 folders, 'images' to 'texts'" in open_data(tmp_path).notes[0]
    assert open_data(tmp_path / "images").notes == ()
