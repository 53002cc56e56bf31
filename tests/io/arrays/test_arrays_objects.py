"""Arrays that the caller holds."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from format_checks import assert_holds, noise
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_pca import InputError, open_data
from gpu_pca.io import layout

VALUES = noise(12, 4, 6, dtype=np.float32)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="maps are traced to their files on Linux only")


class Exported:
    """Another library's tensor."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.device


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        np.ndarray.tolist,
        list,
        Exported,
        np.ma.array,
        memoryview,
        lambda a: a.astype("O"),
    ],
)
def test_array_likes(convert):
    assert_holds(open_data(convert(VALUES)), VALUES)


def test_arrays_are_not_copied():
    for data in (VALUES, Exported(VALUES)):
        assert np.shares_memory(next(open_data(data).blocks(5)).read().values, VALUES)


def test_dask_and_sparse_arrays():
    import dask.array
    import scipy.sparse

    assert open_data(dask.array.from_array(VALUES, chunks=5)).sample_shape == (4, 6)
    assert open_data(scipy.sparse.eye_array(4, format="csr")).density == 0.25


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_cuda_arrays_go_to_cupy_and_never_through_the_host(monkeypatch, protocol):
    class OnCard:
        shape, dtype, ndim, device = (3, 2), np.dtype("f4"), 2, SimpleNamespace(id=1)

        def __len__(self):
            return 3

    entry = "from_dlpack" if protocol == "dlpack" else "asarray"
    runtime = SimpleNamespace(
        getDevice=lambda: 0, setDevice=lambda _: None, pointerGetAttributes=lambda _: SimpleNamespace(device=1)
    )
    cupy = SimpleNamespace(ndarray=OnCard, cuda=SimpleNamespace(runtime=runtime), **{entry: lambda _: OnCard()})
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    described = SimpleNamespace(__cuda_array_interface__={"data": (256, False)})
    data = Exported(VALUES, (2, 1)) if protocol == "dlpack" else described
    assert open_data(data).gpu == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [3]], "not a rectangular array"),
        (np.array([[1, "a"]], object), "more than numbers"),
        (np.array([[1, {}]], object), "more than numbers"),
        ([["1", "2"]], "not numbers"),
        (np.ones(3), "Expected 2D array"),
        (np.ones((3, 2), complex), "Complex data"),
        (iter([object()]), "gives items of type object"),
        (None, "got NoneType"),
        (Exported(VALUES, (8, 0)), "neither in host memory nor on a CUDA device"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(InputError, match=message):
        open_data(data)


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    path = tmp_path_factory.mktemp("mapped") / "with space.bin"
    path.write_bytes(bytes(5000) + VALUES.tobytes())
    return np.memmap(path, np.float32, "r", offset=5000, shape=VALUES.shape)


@on_linux
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    axes=st.permutations(range(3)),
    starts=st.tuples(*[st.sampled_from([None, 2])] * 3),
    steps=st.tuples(*[st.sampled_from([1, 1, 1, -1, 2, -2, 5])] * 3),
    flatten=st.booleans(),
    gap=st.sampled_from([0, 16, 8192]),
    slab=st.sampled_from([8, 100, 1 << 20]),
)
@pytest.mark.slow
def test_any_view_of_a_map_is_read_through_its_file(mapped, axes, starts, steps, flatten, gap, slab):
    def view(array):
        array = array.transpose(axes)[tuple(map(slice, starts, [None] * 3, steps))]
        return array[:, 0] if flatten else array

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_SMALL_GAP", gap)
        patch.setattr(layout, "SLAB_BYTES", slab)
        source = open_data(np.asarray(view(mapped)))
        assert source.files == (mapped.filename,)
        assert_holds(source, view(VALUES), max_rows=5)


def test_maps_that_differ_from_the_file_as_it_was(tmp_path):
    path = tmp_path / "a.npy"
    for mode in ("c", "r+"):
        np.save(path, VALUES)
        array = np.load(path, mmap_mode=mode)
        array *= 2
        assert_holds(open_data(array), 2 * VALUES)
    np.save(tmp_path / "b.npy", VALUES)
    (tmp_path / "b.npy").replace(path)
    assert_holds(open_data(array), 2 * VALUES)
    assert_holds(open_data(array + 1), 2 * VALUES + 1)


@on_linux
def test_reading_a_map_leaves_none_of_it_resident(tmp_path):
    import psutil

    np.save(tmp_path / "a.npy", np.ones((2048, 1024), np.float32))
    array = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert sum(block.read().values.sum() for block in open_data(array[1:, 24:]).blocks(100)) == 2047 * 1000
    assert [one.rss for one in psutil.Process().memory_maps() if one.path == str(array.filename)] == [0]
