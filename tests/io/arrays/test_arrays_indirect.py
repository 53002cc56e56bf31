"""Arrays whose values, shape or labels are kept somewhere else: links, virtual datasets, copies of metadata."""

import os
import subprocess
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from format_checks import assert_holds, noise
from oracle import svd_pca

from gpu_pca import PCA, InputError, open_data

h5py = pytest.importorskip("h5py")
zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = noise(12, 5, dtype=np.float32)


def write_hdf5(path, members, **settings):
    with h5py.File(path, "w") as file:
        for key, member in members.items():
            if isinstance(member, h5py.VirtualLayout):
                file.create_virtual_dataset(key, member)
            elif isinstance(member, np.ndarray):
                file.create_dataset(key, data=member, **settings)
            else:
                file[key] = member
    return path


def virtual(file_name, key="x", shape=VALUES.shape):
    layout = h5py.VirtualLayout(shape, "f4")
    layout[: len(VALUES)] = h5py.VirtualSource(file_name, key, VALUES.shape)[: len(VALUES)]
    return layout


def test_an_external_link_is_an_array_like_any_other(tmp_path):
    target = write_hdf5(tmp_path / "frames.h5", {"x": VALUES})
    path = write_hdf5(tmp_path / "a.h5", {"data": h5py.ExternalLink("frames.h5", "x"), "mask": VALUES > 0})
    with pytest.raises(InputError, match=r"several arrays: data .*mask .*--dataset"):
        open_data(path)
    assert_holds(open_data(path, dataset="data"), VALUES)
    target.unlink()
    with pytest.raises(InputError, match=r"data is a link to frames\.h5:x, which cannot be opened.*--dataset"):
        open_data(path)
    assert_holds(open_data(path, dataset="mask"), VALUES > 0)


def test_links_in_circles_and_second_names_add_no_array(tmp_path):
    links = {"alias": h5py.SoftLink("/g/x"), "g/up": h5py.SoftLink("/"), "self": h5py.ExternalLink("a.h5", "/")}
    assert_holds(open_data(write_hdf5(tmp_path / "a.h5", {"g/x": VALUES} | links)), VALUES)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"y": VALUES}, r"the dataset x of .*b\.h5, which has none of that name"),
        ({"x": VALUES[:6]}, r"more values from b\.h5:x than its shape \(6, 5\) holds"),
        ({"x": virtual("lost.h5")}, r"lost\.h5, which is missing"),
        ({"x": virtual("a.h5")}, "takes its values from itself"),
    ],
    ids=["no dataset", "too short", "its own source is lost", "a circle"],
)
def test_a_virtual_dataset_whose_source_is_not_all_there(tmp_path, source, message):
    path = write_hdf5(tmp_path / "a.h5", {"x": virtual("b.h5")})
    write_hdf5(tmp_path / "b.h5", source)
    with pytest.raises(InputError, match=message):
        open_data(path)
    write_hdf5(tmp_path / "b.h5", {"x": VALUES})
    assert_holds(open_data(path), VALUES)


def test_a_virtual_dataset_of_a_numbered_series_of_files(tmp_path):
    for number in range(3):
        write_hdf5(tmp_path / f"part{number}.h5", {"x": VALUES[4 * number : 4 * number + 4]})
    space = h5py.h5s.create_simple((0, 5), (h5py.h5s.UNLIMITED, 5))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (4, 1), (4, 5))
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((4, 5)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_FLOAT, space, dcpl=settings)
    before = open_data(tmp_path / "a.h5").fingerprint()
    assert_holds(open_data(tmp_path / "a.h5"), VALUES)
    os.utime(tmp_path / "part2.h5", (1, 1))
    assert open_data(tmp_path / "a.h5").fingerprint() != before


def test_a_virtual_dataset_with_a_gap_or_a_marked_source(tmp_path):
    write_hdf5(tmp_path / "b.h5", {"x": VALUES}, fillvalue=VALUES.min())
    source = open_data(write_hdf5(tmp_path / "a.h5", {"x": virtual("b.h5", shape=(14, 5))}))
    assert "10 of 70 values are absent" in source.notes[0]
    with pytest.raises(InputError, match="A value is missing"):
        PCA(2).fit(source)


@pytest.mark.parametrize("settings", [{}, {"chunks": (5, 5)}], ids=str)
@pytest.mark.parametrize("member", [h5py.ExternalLink("b.h5", "x"), virtual("b.h5"), virtual("between.h5")])
def test_the_fingerprint_follows_the_file_that_holds_the_values(tmp_path, member, settings):
    write_hdf5(tmp_path / "between.h5", {"x": virtual("b.h5")})
    os.utime(write_hdf5(tmp_path / "b.h5", {"x": VALUES}, **settings), (1, 1))
    path = write_hdf5(tmp_path / "a.h5", {"x": member})
    before = open_data(path).fingerprint()
    assert open_data(path).identifiable and open_data(path).fingerprint() == before
    write_hdf5(tmp_path / "b.h5", {"x": -VALUES}, **settings)
    assert open_data(path).fingerprint() != before


def test_sources_that_no_fingerprint_identifies(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    assert open_data(np.load(tmp_path / "a.npy", mmap_mode="r"), VALUES).identifiable
    for data in (da.from_array(VALUES), np.load(tmp_path / "a.npy", mmap_mode="r+")):
        assert not open_data(VALUES, data).identifiable


def test_a_plugin_filter_is_loaded_or_named(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    path = write_hdf5(tmp_path / "a.h5", {"x": np.ones((99, 50))}, chunks=(99, 50), **hdf5plugin.Zstd())
    # In a process that has not imported the plugin.
    read = "import gpu_pca, sys; print(next(gpu_pca.open_data(sys.argv[1]).blocks(99)).read().values.sum())"
    assert subprocess.check_output([sys.executable, "-c", read, path]).strip() == b"4950.0"
    write_hdf5(path, {"x": VALUES}, compression=40_000, allow_unknown_filter=True)
    with pytest.raises(InputError, match=r"filter 40000, which is not installed.*HDF5_PLUGIN_PATH"):
        open_data(path)


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    dataset = file.create_dataset("x", data=[[1, 2], [3, 5]], maxshape=(None, 2))
    file.flush()
    print(flush=True), input()
    file.swmr_mode = True
    print(flush=True), input()
    dataset.resize(3, axis=0)
    dataset[2] = 7
    dataset.flush()
    print(flush=True), input()
"""


def test_a_file_that_another_program_is_writing(tmp_path):
    path = tmp_path / "a.h5"
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=-1, stdout=-1, bufsize=0) as writer:

        def step():
            writer.stdin.write(b"\n")
            writer.stdout.readline()

        writer.stdout.readline()
        with pytest.raises(InputError, match=r"open for writing in another program.*SWMR"):
            open_data(path)
        step()
        early = open_data(path)
        assert "still being written. The 2 rows" in early.notes[0]
        step()
        assert_holds(early, [[1, 2], [3, 5]])
        assert_holds(open_data(path), [[1, 2], [3, 5], [7, 7]])
        step()
    assert open_data(path).notes == ()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stale_consolidated_metadata(tmp_path, zarr_format):
    path = tmp_path / "a.zarr"
    array = zarr.open_group(path, zarr_format=zarr_format).create_array("x", shape=(6, 5), dtype="f4", chunks=(3, 5))
    array[...] = VALUES[:6]
    zarr.consolidate_metadata(path)
    array.append(VALUES[6:])
    assert zarr.open(path)["x"].shape == (6, 5)
    for data in (path, zarr.open(path), zarr.open(path)["x"]):
        assert_holds(open_data(data), VALUES)


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "netcdf4", "h5netcdf"])
def test_coordinates_in_files_align_the_features(tmp_path, kind):
    xr = pytest.importorskip("xarray")
    values = noise(12, 3, 2, dtype=np.float64)
    coordinates = {"lat": np.float32([10.1, 20.1, 30.1]), "band": np.array(["red", "blue"], object)}
    field = xr.DataArray(values, dims=("time", "lat", "band"), coords=coordinates, name="x")

    def saved(array, name):
        if kind.startswith("zarr"):
            array.to_zarr(tmp_path / f"{name}.zarr", zarr_format=int(kind[-1]))
            return tmp_path / f"{name}.zarr" / ("x" if name == "turned" else "")
        array.to_netcdf(tmp_path / f"{name}.nc", engine=kind)
        return tmp_path / f"{name}.nc"

    turned = field[:, ::-1, ::-1].transpose("time", "band", "lat")
    pca, turned_path = PCA(2).fit(saved(field, "plain")), saved(turned, "turned")
    for data in (turned_path, turned, saved(field.drop_vars(coordinates), "bare")):
        np.testing.assert_allclose(pca.transform(data), svd_pca(values, 2).scores, atol=1e-9)
    with pytest.raises(InputError, match=r"lacks 10\.1 along 'lat'"):
        pca.transform(saved(field.assign_coords(lat=[0, 20.1, 30.1]), "moved"))


def test_a_vast_array_that_was_never_written_is_refused_at_once(tmp_path):
    for key, chunks in (("chunked", (1000, 10)), ("contiguous", None)):
        with h5py.File(tmp_path / f"{key}.h5", "w") as file:
            file.create_dataset("x", (10**12, 10), "f4", chunks=chunks)
    zarr.create_array(tmp_path / "a.zarr", shape=(10**12, 10), dtype="f4", chunks=(1000, 10))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"\(1000000000000, 10\) stands for .* never written"):
            open_data(path)


def test_the_blocks_of_a_vast_array_are_not_listed_ahead():
    stored = zarr.create_array({}, shape=(10**8, 10), dtype="f4", chunks=(100, 10))
    for source in (open_data(stored), open_data(np.broadcast_to(VALUES[0], (10**8, 5)))):
        tracemalloc.start()
        assert next(source.blocks(100)).size == 100
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20


def test_tall_narrow_dask_chunks_are_not_held_together():
    def column(block_id):
        return np.arange(50_000.0)[:, None] + block_id[1]

    source = open_data(da.map_blocks(column, chunks=((50_000,), (1,) * 100), dtype=float))
    rows = 0
    tracemalloc.start()
    for block in source.blocks(2000):
        assert (block.read().values == np.arange(rows, rows + block.size)[:, None] + np.arange(100)).all()
        rows += block.size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 50_000
    assert peak < 50_000 * 100 * 8 / 4
