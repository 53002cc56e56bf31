""".npy, .npz and IDX files give the numbers that they store."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from format_checks import assert_holds, noise, read_all, write

from gpu_pca import InputError, open_data

VALUES = noise(11, 3, 5, dtype=np.float32)
FASHION = Path("/usr/share/datasets/fashion-mnist")


def idx_bytes(values, code):
    return struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape) + values.tobytes()


def saved(how, tmp_path, values):
    if how == "npy":
        np.save(tmp_path / "a.npy", values)
        return tmp_path / "a.npy"
    getattr(np, how)(tmp_path / "a.npz", X=values, y=np.arange(len(values)))
    return tmp_path / "a.npz"


@pytest.mark.parametrize("how", ["npy", "savez", "savez_compressed"])
@pytest.mark.parametrize("dtype", ["u1", "?", "<f2", ">f4", ">i2", "<f8", np.longdouble])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(11, 15), (11, 3, 5)], ids=str)
def test_layouts(tmp_path, how, dtype, order, shape):
    values = np.abs(10 * VALUES).reshape(shape).astype(dtype, order=order)
    source = open_data(saved(how, tmp_path, values))
    assert source.dtype.isnative
    assert_holds(source, values)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_npy_versions_and_a_false_suffix(tmp_path, version):
    with (tmp_path / "a.bin").open("wb") as file:
        np.lib.format.write_array(file, VALUES, version)
    assert_holds(open_data(tmp_path / "a.bin"), VALUES)


def test_uneven_shards_in_natural_order(tmp_path):
    shards = {
        "x_1": VALUES[:1],
        "x_2": VALUES[1:1],
        "x_3": VALUES[1:4],
        "x_10": np.asfortranarray(VALUES[4:]),
    }
    for name, values in shards.items():
        np.save(tmp_path / name, values)
    np.save(tmp_path / "labels", np.arange(11))
    write(tmp_path, {"preview.png": noise(4, 4), "._x_1.npy": b"?"})
    source = open_data(tmp_path)
    assert_holds(source, VALUES)
    assert "preview.png" in source.notes[0]
    assert "labels.npy" in source.notes[1]
    assert_holds(open_data(f"{tmp_path}/x_*.npy"), VALUES)
    assert list(source.blocks(4))[-1].origin.place(1, {}) == f"row 5 (counting from 0) of {tmp_path}/x_10.npy"


def test_shards_of_different_float_types_widen(tmp_path):
    np.save(tmp_path / "1", VALUES.astype(np.float16))
    np.save(tmp_path / "2", VALUES)
    assert_holds(open_data(tmp_path), np.concatenate([VALUES.astype(np.float16), VALUES]))


def test_a_mismatched_shard_is_named(tmp_path):
    np.save(tmp_path / "1", VALUES)
    np.save(tmp_path / "2", VALUES[:, :2])
    with pytest.raises(InputError, match=r"2\.npy have shape \(2, 5\), but those of .*1\.npy"):
        open_data(tmp_path)


@pytest.mark.parametrize("how", ["npy", "savez", "savez_compressed"])
@pytest.mark.parametrize("length", [0, 5, 60, 500])
def test_a_cut_file_is_named(tmp_path, how, length):
    path = saved(how, tmp_path, VALUES)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"a\.np[yz] .*cut short"):
        open_data(path)


def test_a_file_that_shrinks_or_goes_during_the_job(tmp_path):
    path = saved("npy", tmp_path, VALUES)
    source = open_data(path).source
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=r"a\.npy .*shorter"):
        read_all(source)
    path.unlink()
    with pytest.raises(InputError, match=r"a\.npy cannot be opened"):
        read_all(source)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("how", ["npy", "savez", "savez_compressed"])
def test_nothing_is_unpickled(tmp_path, how):
    path = saved(how, tmp_path, np.full((2, 2), Marker(tmp_path / "unpickled")))
    with pytest.raises(InputError, match="object"):
        open_data(path, dataset=None if how == "npy" else "X")
    assert not (tmp_path / "unpickled").exists()


def test_several_arrays_are_listed_until_one_is_chosen(tmp_path):
    np.savez(tmp_path / "a.npz", train=VALUES, test=VALUES[:2], y=np.arange(11))
    listed = r"train \(11, 3, 5\) float32, test \(2, 3, 5\) float32\. Choose one with --dataset"
    with pytest.raises(InputError, match=f"several arrays: {listed}"):
        open_data(tmp_path / "a.npz")
    with pytest.raises(InputError, match=f"no array named 'x'.* {listed}"):
        open_data(tmp_path / "a.npz", dataset="x")
    assert_holds(open_data(tmp_path / "a.npz", dataset="test"), VALUES[:2])


@pytest.mark.parametrize(("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")])
@pytest.mark.parametrize("name", ["a-idx3-ubyte", "a.idx3-ubyte.gz", "unpacked-idx3-ubyte.gz", "images"])
def test_idx(tmp_path, code, dtype, name):
    values = noise(11, 3, 5, dtype=dtype)
    data = idx_bytes(values, code)
    write(tmp_path, {name: gzip.compress(data) if name.startswith("a.") else data})
    assert_holds(open_data(tmp_path / name), values)


def test_damaged_idx(tmp_path):
    data = idx_bytes(noise(11, 3, 5), 8)
    packed = gzip.compress(data)
    wrong_crc = packed[:-8] + bytes(4) + packed[-4:]
    for content in (data[:-1], data[:6], b"", packed[:-20], gzip.compress(data[:-1]), wrong_crc):
        with pytest.raises(InputError, match=r"a-idx3-ubyte\.gz .*cut short"):
            read_all(open_data(write(tmp_path, {"a-idx3-ubyte.gz": content})))


@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist():
    path = FASHION / "t10k-images-idx3-ubyte.gz"
    expected = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    assert_holds(open_data(path), expected, max_rows=3000)
    assert open_data(FASHION).n_rows == 70_000


def test_a_folder_of_vectors_may_be_rows_or_columns(tmp_path):
    for name in ("height", "weight"):
        np.save(tmp_path / name, np.arange(5.0))
    with pytest.raises(InputError, match="only one-dimensional arrays"):
        open_data(tmp_path)
