"""Choosing a device, falling back from a fast path, and `doctor`."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse
from click.testing import CliRunner
from numpy.testing import assert_allclose
from oracle import ROOT, assert_matches, planted

from gpu_pca import PCA, InputError
from gpu_pca.backends import selection
from gpu_pca.backends.cuda import driver
from gpu_pca.cli.doctor import doctor

LONG = 1e3


def select(device, cpu_seconds=LONG, data_gpu=None, limit=None):
    return selection.select_backend(device, 1, limit, data_gpu, cpu_seconds)


@pytest.fixture
def machine(monkeypatch):
    """Sets what the driver reports, and whether CuPy can be imported."""

    def describe(version, cards, cupy=True):
        monkeypatch.setattr(driver, "cuda_version", lambda: version)
        monkeypatch.setattr(driver, "card_count", lambda: cards)
        if not cupy:
            monkeypatch.setitem(sys.modules, "cupy", None)

    return describe


def test_a_small_job_loads_neither_cupy_nor_the_driver():
    script = (
        "import sys; from gpu_pca.backends.selection import select_backend, driver\n"
        "import gpu_pca.cli.doctor\n"
        "assert select_backend('auto', 1, None, None, 0.5).hardware.device == 'cpu'\n"
        "assert 'cupy' not in sys.modules and not driver.driver_library.cache_info().misses"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_without_a_driver(machine):
    machine(None, 0, cupy=False)
    backend = select("auto")
    assert backend.hardware.device == "cpu" and not backend.notes
    with pytest.raises(InputError, match=r'no NVIDIA driver.*device="cpu"'):
        select("cuda")
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 0
    assert all(word in result.output for word in ("BLAS", "Threads", "Memory", "CUDA driver", "on the CPU"))


@pytest.mark.parametrize(
    ("version", "advice"),
    [((12, 4), "cupy-cuda12x[ctk]"), ((13, 0), "cupy-cuda13x[ctk]"), ((11, 8), "Update")],
)
def test_a_card_without_cupy(machine, version, advice):
    machine(version, 1, cupy=False)
    backend = select("auto")
    assert backend.hardware.device == "cpu" and advice in backend.notes[0]
    with pytest.raises(InputError) as refusal:
        select("cuda")
    result = CliRunner().invoke(doctor)
    assert advice in str(refusal.value) and advice in result.output and result.exit_code == 1


def test_a_card_without_cublas(unchecked, cuda, machine, monkeypatch):
    def missing():
        raise ImportError('Failure finding "libcublas.so.13"')

    machine((13, 0), 1)
    monkeypatch.setattr(cuda("libraries").cublas, "create", missing)
    assert "libcublas" in select("auto").notes[0]
    with pytest.raises(InputError, match=r"libcublas.*pip install"):
        select("cuda")
    assert CliRunner().invoke(doctor).exit_code == 1


def test_hidden_absent_and_full_cards(emulator, unchecked, monkeypatch):
    with pytest.raises(InputError, match=r"no such GPU\. Choose cuda:0"):
        select("cuda:1")
    emulator.cards[0].capacity = emulator.cards[0].allocated
    with pytest.raises(InputError, match="memory is full"):
        select("cuda")
    emulator.install(count=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        select("cuda")
    assert CliRunner().invoke(doctor).exit_code == 0


def test_auto_takes_the_card_for_long_jobs_and_for_data_that_is_on_it(emulator, monkeypatch):
    emulator.install(count=2)
    monkeypatch.setattr(selection, "DRIVER_NODE", __file__)
    assert select("auto").hardware.device == "cuda:0"
    assert select("auto", 1e-6, data_gpu=1).hardware.device == "cuda:1"
    assert select("cuda:1", 1e-6, limit=12345).hardware.memory == 12345
    assert select("cpu").hardware.device == "cpu" and not select("cpu").notes
    small = select("auto", 1e-6)
    assert small.hardware.device == "cpu" and "too small" in small.notes[0]


def test_doctor_lists_each_card_and_check(cupy):
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 0, result.output
    assert result.output.count("passed") == 3 * cupy.cuda.runtime.getDeviceCount()


def break_kernels(cuda, monkeypatch):
    monkeypatch.setattr(cuda("kernels").FusedKernels, "mirror", lambda self, matrix: None)


def refuse_int8(cuda, monkeypatch):
    from emulated_gpu import cublas

    monkeypatch.delitem(cublas.COMBINATIONS, ("int8", "int32"))


def round_products(dtype, through):
    def plant(cuda, monkeypatch):
        from emulated_gpu import cublas, handles

        def rounded(out, *rest):
            handles.update(out, *rest)
            if out.dtype == dtype:
                out[...] = through(out)

        monkeypatch.setattr(cublas, "update", rounded)

    return plant


@pytest.mark.parametrize(
    ("plant", "title"),
    [
        (break_kernels, "fused kernels"),
        (refuse_int8, "int8"),
        (round_products(np.int32, lambda out: out.astype(np.float32)), "int8"),
        (round_products(np.float32, lambda out: (out.view(np.int32) >> 13 << 13).view(np.float32)), "float"),
    ],
)
def test_a_faulty_fast_path_gives_way_with_a_warning_and_a_note(unchecked, cuda, monkeypatch, plant, title):
    plant(cuda, monkeypatch)
    data = np.random.default_rng(0).integers(0, 256, (400, 140), np.uint8)
    expected = np.linalg.svd(data - data.mean(axis=0), compute_uv=False)[:3] ** 2 / 399
    with pytest.warns(RuntimeWarning, match=title):
        PCA(3, device="cuda").fit(data)
    with warnings.catch_warnings(action="error"):  # it warns once, and notes it every time
        for values in (data, data.astype(np.float32)):
            pca = PCA(3, device="cuda", svd_solver="covariance_eigh", precision="single").fit(values)
            assert_allclose(pca.explained_variance_, expected, rtol=1e-6)
            assert [note for note in pca.report_.notes if title in note and "Plain CuPy" in note]
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 1 and result.output.count("FAILED") == 1


def test_faulty_float16_products_are_found_when_first_needed(unchecked, cuda, working, monkeypatch):
    from emulated_gpu import cublas

    monkeypatch.setattr(cublas, "_tensor_core_product", lambda left, right: (left / 64 @ right).astype("f4") * 64)
    with working() as backend:
        assert backend.hardware.half_rate and not backend.notes
        with pytest.warns(RuntimeWarning, match="float16"):
            assert backend.half_sum(4) is None
    with working() as backend:
        assert not backend.hardware.half_rate and "float16" in backend.notes[0]
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 1 and "FAILED (a float16 product" in result.output


@pytest.mark.parametrize("kernel", ["_scatter", "_count", "_origin", "_sum"])
def test_faulty_sparse_kernels_give_way_when_first_needed(unchecked, cuda, monkeypatch, kernel):
    monkeypatch.setattr(cuda("kernels"), kernel, lambda *_: None)
    X = planted(200, 30, 1 / np.arange(1, 31)) * (np.random.default_rng(0).random((200, 30)) < 0.3)
    assert not PCA(3, device="cuda").fit(X).report_.notes
    with pytest.warns(RuntimeWarning, match="sparse"):
        pca = PCA(3, device="cuda").fit(scipy.sparse.csr_array(X))
    assert_matches(pca, X)
    assert "sparse blocks do not work" in pca.report_.notes[0]
    assert CliRunner().invoke(doctor).exit_code == 1


def test_faulty_products_of_floats_and_bytes_give_way_to_floats(unchecked, cuda, monkeypatch):
    monkeypatch.setattr(cuda("sums"), "_join", lambda *arguments: arguments[-1].fill(0))
    X = np.random.default_rng(0).integers(0, 256, (20, 300), np.uint8)
    with pytest.warns(RuntimeWarning, match="floats and bytes"):
        assert_matches(PCA(3, svd_solver="gram_eigh", device="cuda").fit(X), X)


def test_a_shape_that_cublas_refuses_after_the_check(unchecked, cuda, monkeypatch):
    data = np.random.default_rng(0).integers(0, 256, (400, 40), np.uint8)
    before = PCA(3, device="cuda").fit(data)
    refuse_int8(cuda, monkeypatch)
    with pytest.warns(RuntimeWarning, match="NOT_SUPPORTED"):
        after = PCA(3, device="cuda").fit(data)
    assert (after.explained_variance_ == before.explained_variance_).all()
    assert not before.report_.notes and "int8" in after.report_.notes[0]
