"""On a machine with several cards, a job touches only its own, and leaves the caller's choice as it was."""

import gc
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from gpu_pca import PCA, InputError, mean_and_covariance
from gpu_pca.arrays import gpu_of, to_host
from gpu_pca.backends import selection
from gpu_pca.gpus import on_gpu

DATA = np.random.default_rng(0).integers(0, 9, (240, 12)) * np.linspace(1, 3, 12)
VARIANCES = np.linalg.svd(DATA - DATA.mean(axis=0), compute_uv=False)[:3] ** 2 / (len(DATA) - 1)


@pytest.fixture
def first_is_busy(emulator, monkeypatch):
    """Three cards, of which another process holds the first. Any attempt to start that one fails the test."""
    from emulated_gpu import calls, contexts

    attempts, select = [], contexts.select

    def watched(device):
        if device == 0:
            attempts.append(threading.current_thread().name)
        return select(device)

    def with_context(function):
        """CUDA's runtime starts the current card even to destroy something that belongs to another."""

        def call(*arguments):
            if contexts.thread.device == 0:
                attempts.append(function.__name__)
            return function(*arguments)

        return call

    emulator.install(count=3)
    emulator.cards[0].busy = True
    monkeypatch.setattr(contexts, "select", watched)
    for name in ("cudaFree", "cudaEventDestroy", "cudaStreamDestroy"):
        function, kinds = calls.entry_points[name]
        monkeypatch.setitem(calls.entry_points, name, (with_context(function), kinds))
    return attempts


def on_card(cupy, number, data):
    with on_gpu(number):
        if scipy.sparse.issparse(data):
            from cupyx.scipy.sparse import csr_matrix

            return csr_matrix(data)
        # Not contiguous, so that reading a block takes a copy.
        return cupy.asarray(data.reshape(-1, 3, 4).transpose(0, 2, 1).copy()).transpose(0, 2, 1)


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized", "full"])
def test_no_solver_starts_card_0(cupy, first_is_busy, emulator, unchecked, solver):
    pca = PCA(3, device="cuda:1", svd_solver=solver, random_state=0)
    pca.fit_transform(DATA, sample_weight=np.ones(len(DATA)))
    assert_allclose(pca.explained_variance_, VARIANCES)
    gc.collect()
    assert not first_is_busy and not emulator.cards[2].has_context
    assert cupy.cuda.get_device_id() == 0


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("home", "device"), [(None, "cuda:1"), (1, "auto"), (2, "cuda:1")])
def test_no_method_starts_card_0(cupy, first_is_busy, emulator, kind, home, device):
    data = kind(DATA) if home is None else on_card(cupy, home, kind(DATA))
    pca = PCA(3, device=device, whiten=True)
    scores = pca.fit_transform(data)
    assert_allclose(pca.explained_variance_, VARIANCES)
    assert gpu_of(scores) == home
    assert_allclose(to_host(pca.transform(data)), to_host(scores), atol=1e-9)
    pca.inverse_transform(scores)
    pca.reconstruction_error(data)
    pca.score(data)
    PCA(3, device=device).fit(data, sample_weight=np.arange(len(DATA)) % 3)
    PCA(3, device=device).partial_fit(data).partial_fit(data).components_  # noqa: B018
    mean_and_covariance(data, device=device)
    del scores
    gc.collect()
    assert not first_is_busy and emulator.cards[2].has_context == (home == 2)
    assert cupy.cuda.get_device_id() == 0


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)])
def test_another_librarys_array_on_card_1_does_not_start_card_0(cupy, first_is_busy, protocol):
    with on_gpu(1):
        owner = cupy.asarray(DATA)
        data = SimpleNamespace(**{name: getattr(owner, name) for name in protocol})
    pca = PCA(3)
    assert gpu_of(pca.fit_transform(data)) == gpu_of(pca.transform(data)) == 1
    assert_allclose(pca.explained_variance_, VARIANCES)
    assert pca.report_.device == "cuda:1" and not first_is_busy


def test_the_callers_card_is_restored_also_after_an_error(cupy, emulator):
    emulator.install(count=3)
    with on_gpu(2):
        assert PCA(3, device="cuda").fit(DATA).report_.device == "cuda:2"
        with pytest.raises(InputError, match="NaN"):
            PCA(3, device="cuda:1").fit(np.where(DATA > 20, np.nan, DATA))
        assert cupy.cuda.get_device_id() == 2
    assert not emulator.counts.selections[0]


def test_a_busy_card_is_called_busy(first_is_busy):
    with pytest.raises(InputError, match=r"cuda:0 is busy.*choose cuda:1 or cuda:2") as refusal:
        PCA(3, device="cuda").fit(DATA)
    assert "Install" not in str(refusal.value)
    backend = selection.select_backend("auto", 1, None, None, cpu_seconds=1e3)
    assert backend.hardware.device == "cpu" and "cuda:0 is busy" in backend.notes[0]


def test_an_old_cupy_is_refused(cupy, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "14.1.1")
    with pytest.raises(InputError, match=r"CuPy 14\.1\.1 is older than 14\.2.*pip install"):
        PCA(3, device="cuda").fit(DATA)


@pytest.mark.any_card
def test_a_new_process_that_fits_on_the_last_card_is_still_on_the_first(cupy):
    """On real cards, this is what shows whether CUDA's runtime forgets a card along with the thread's context."""
    last = cupy.cuda.runtime.getDeviceCount() - 1
    script = (
        "import cupy, numpy, gpu_pca\n"
        f"gpu_pca.PCA(1, device='cuda:{last}').fit(numpy.eye(4))\n"
        "assert cupy.zeros(1).device.id == 0"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
