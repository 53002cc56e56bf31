"""Paths, options and the choice of a reader."""

import os
import subprocess
import sys

import numpy as np
import pytest
from format_checks import assert_holds, noise, write

from gpu_pca import InputError, open_data
from gpu_pca.io.fetch.listing import list_input, natural_key
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.selection import select

VALUES = noise(6, 4, dtype=np.float64)


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "a[1].npy", VALUES)
    return tmp_path / "a[1].npy"


def test_natural_order():
    names = ["01", "1", "2", "10", "a/2", "a/10/x", "a 1/x", "a.png", "a1.png", "A2.png", "a10.png", "b", "é"]
    shuffled = np.random.default_rng(0).permutation(names).tolist()
    assert sorted(shuffled, key=natural_key) == names


def test_inputs_of_any_kind_stack_in_the_order_given(npy):
    source = open_data(npy, -VALUES, [str(npy), open_data(VALUES[:1])])
    assert_holds(source, np.concatenate([VALUES, -VALUES, VALUES, VALUES[:1]]))


def test_home_relative_and_linked_paths(npy, monkeypatch):
    monkeypatch.setenv("HOME", str(npy.parent))
    assert_holds(open_data("~/a[1].npy"), VALUES)
    (npy.parent / "deep/er").mkdir(parents=True)
    (npy.parent / "deep/link").symlink_to(npy.parent / "deep")
    monkeypatch.chdir(npy.parent / "deep")
    sources = [open_data(name) for name in ("link/../a[1].npy", "../*.npy", "link/../*.npy")]
    monkeypatch.chdir("er")
    for source in sources:
        assert_holds(source, VALUES)


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("1.jpg 2.jpg 1.csv 2.csv all.csv", "1.jpg 2.jpg"),
        ("1.jpg 1.txt 2.txt 3.txt", "1.jpg"),
        ("1.jpg 2.jpg photos.zip model.npz scores.npy", "1.jpg 2.jpg"),
        ("1.npy 2.npy plot.png model.npz", "1.npy 2.npy"),
        ("1.parquet README.txt", "1.parquet"),
        ("1.csv.gz 2.tsv notes.txt", "1.csv.gz 2.tsv"),
        ("1.txt 2.txt", "1.txt 2.txt"),
    ],
)
def test_a_mixed_folder_is_read_as_one_kind(tmp_path, names, read):
    listing = select(list_input(write(tmp_path, dict.fromkeys(names.split(), b""))))
    assert listing.files == read.split()
    assert all(name in listing.notes[0] for name in set(names.split()) - set(read.split()))


def test_tables_and_frames_reach_their_readers(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(VALUES, columns=list("abcd"))
    pytest.importorskip("pyarrow")
    frame[:2].to_csv(tmp_path / "part-2.csv", index=False)
    frame[2:].to_csv(tmp_path / "part-10.csv.zip", index=False)
    for data in (tmp_path, frame):
        source = open_data(data, columns=["c", "a"], decimal=".")
        assert source.feature_names == source.options.columns == ("c", "a")
        rows = np.concatenate([block.read().values for block in source.blocks(4)])
        np.testing.assert_array_equal(rows, VALUES[:, [2, 0]])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.npy", "does not exist"),
        ("*.npy", "No file matches"),
        ("empty", "holds no files"),
        ("phone", r"holds only 1\.jxl\. gpu-pca reads"),
        ("phone/1.jxl", "format of .* is not known"),
        ("pipe", "Save it to a file first"),
        ("s4://bucket/a.npy", "not a kind of URL"),
        ("", "does not exist"),
    ],
)
def test_paths_that_lead_to_no_data(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(write(tmp_path, {"phone/1.jxl": b"?"}))
    os.mkdir("empty")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        open_data(name)


@pytest.mark.parametrize(
    "option",
    [
        {"resize": 64},
        {"resize": (0, 4)},
        {"resize": (4.5, 4)},
        {"gray": "no"},
        {"columns": []},
        {"exclude": [None]},
        {"dataset": ""},
        {"skip_rows": -1},
        {"header": 0},
    ],
    ids=str,
)
def test_malformed_options(npy, option):
    with pytest.raises(InputError, match=f"^{next(iter(option))}="):
        open_data(npy, **option)


@pytest.mark.parametrize(
    "option",
    [{"resize": (2, 2)}, {"skip_bad": True}, {"columns": ("a",)}, {"dataset": "x"}, {"header": False}],
    ids=str,
)
def test_an_option_for_no_input_is_refused_but_a_stored_one_is_ignored(npy, option):
    for data in (npy, VALUES, open_data(npy)):
        with pytest.raises(InputError, match=f"{next(iter(option))}=.*no input is one"):
            open_data(data, **option)
    source = as_source(npy, ReadOptions(**option))
    assert source.schema.options == ReadOptions(**option)
    assert_holds(source, VALUES)


def test_an_option_for_one_of_the_inputs_is_enough(tmp_path, npy):
    write(tmp_path, {"a.png": np.full((9, 9), 7, np.uint8)})
    source = open_data(npy, tmp_path / "a.png", resize=(2, 2))
    assert assert_holds(source, np.vstack([VALUES, [7] * 4]).reshape(7, 2, 2)).labels["file"][-2:] == [
        "",
        "a.png",
    ]


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("h5py", "a.h5", "hdf5"), ("zarr", "a/zarr.json", "zarr"), ("tifffile", "a.tif", "images")],
)
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'pip install "gpu-pca\[{extra}\]"'):
        open_data(write(tmp_path, {name: b"II*\0"}))


def test_opening_an_array_imports_no_other_reader(npy):
    heavy = {"PIL", "h5py", "zarr", "tifffile", "pandas", "pyarrow", "scipy", "dask", "sklearn"}
    code = f"import sys, gpu_pca; gpu_pca.open_data({str(npy)!r}, [[0.0] * 4])"
    code += f"; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
