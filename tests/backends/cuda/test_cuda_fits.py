"""Whole fits on the GPU, against a float64 SVD and against the CPU."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ROOT

from gpu_pca import PCA, InputError

SOLVERS = ["covariance_eigh", "gram_eigh", "randomized", "full"]


def planted(n, d, dtype=np.float32):
    """Variances that fall as 1/i², about a mean that is not zero."""
    rng, rank = np.random.default_rng(0), min(n, d, 40)
    signal = rng.standard_normal((n, rank)) / np.arange(1, rank + 1) @ rng.standard_normal((rank, d))
    return (100 + 15 * signal + rng.standard_normal((n, d))).clip(0, 255).astype(dtype)


def assert_right(pca, data, scale=False):
    centred = data - data.mean(axis=0, dtype=float)
    _, singular, vectors = np.linalg.svd(centred / (centred.std(axis=0, ddof=1) if scale else 1), False)
    count = pca.n_components_
    assert pca.report_.device.startswith("cuda")
    assert_allclose(pca.explained_variance_, singular[:count] ** 2 / (len(data) - 1), rtol=1e-5)
    assert_allclose(abs((pca.components_ * vectors[:count]).sum(axis=1)), 1, atol=1e-6)


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u1", {}),
        ("u1", {"scale": True, "whiten": True}),
        ("f2", {"precision": "single"}),
        ("f4", {"precision": "single"}),
        ("f8", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_gpu_agrees_with_an_svd_and_with_the_cpu(cupy, solver, dtype, options, where):
    data = planted(*((150, 500) if solver == "gram_eigh" else (500, 150)), dtype)
    pca, on_cpu = (PCA(5, svd_solver=solver, device=device, **options) for device in ("cuda", "cpu"))
    scores = pca.fit_transform(cupy.asarray(data) if where == "device" else data)
    assert isinstance(scores, cupy.ndarray if where == "device" else np.ndarray)
    assert_right(pca, data, options.get("scale", False))
    expected = on_cpu.fit_transform(data)
    assert_allclose(pca.components_, on_cpu.components_, atol=1e-4)
    assert_allclose(cupy.asnumpy(scores), expected, atol=1e-4 * abs(expected).max())


@pytest.fixture
def limit(cupy):
    """A small device_memory_limit. On a real card it has to cover cuSOLVER's fixed work space."""
    return 1_000_000 if "EMULATED_GPU" in os.environ else 32_000_000


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_data_larger_than_the_device_limit(cuda, monkeypatch, limit, solver, dtype):
    memories, open_memory = [], cuda("memory").DeviceMemory.open
    monkeypatch.setattr(
        cuda("memory").DeviceMemory, "open", lambda self, size: (memories.append(self), open_memory(self, size))
    )
    side = 96 if solver == "gram_eigh" else 48
    long = int(1.5 * limit / side / np.dtype(dtype).itemsize)
    data = planted(*((side, long) if solver == "gram_eigh" else (long, side)), dtype)
    limit *= 1.4 if solver == "gram_eigh" else 1  # it must also hold the components
    pca = PCA(2, svd_solver=solver, device="cuda", device_memory_limit=limit)
    scores = pca.fit_transform(data)
    assert_right(pca, data)
    assert_allclose(scores, (data - pca.mean_) @ pca.components_.T, atol=1e-5 * abs(scores).max())
    assert 0 < memories[0].peak <= limit
    assert not pca.report_.notes


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_limit_that_a_refusal_quotes_is_enough(emulator, solver):
    data = planted(*((60, 900) if solver == "gram_eigh" else (300, 60)))
    pca = PCA(5, svd_solver=solver, device="cuda", device_memory_limit=1000)
    with pytest.raises(InputError, match="device_memory_limit") as refusal:
        pca.fit(data)
    pca.device_memory_limit = re.search(r"needs (\S+) on the GPU", str(refusal.value))[1]
    assert_right(pca.fit(data), data)
    assert not pca.report_.notes


def test_resident_blocks_and_a_sampled_start_do_not_mix(emulator):
    """Enough blocks that the iteration starts from a sample of them, and room to keep some."""
    data = planted(20_000, 64)
    data[10_000:] *= 3
    pca = PCA(3, svd_solver="randomized", device="cuda", device_memory_limit=3_000_000).fit(data)
    assert "sampling" in pca.report_.seconds
    assert emulator.counts.bytes_moved["upload"] < pca.report_.passes * data.nbytes
    assert_right(pca, data)


@pytest.mark.parametrize("solver", SOLVERS)
def test_host_data_is_copied_once_for_all_passes_and_the_scores(emulator, solver):
    data = planted(*((60, 4000) if solver == "gram_eigh" else (4000, 60)), "f8")
    PCA(1, device="cuda").fit(data[:9, :9])  # the self-checks
    emulator.reset_counts()
    PCA(2, svd_solver=solver, device="cuda").fit_transform(data)
    assert data.nbytes <= emulator.counts.bytes_moved["upload"] < 1.2 * data.nbytes


def test_device_data_never_visits_the_host_and_nothing_stays_behind(cupy, emulator):
    data = cupy.asarray(planted(4000, 60))
    PCA(1, device="cuda").fit(data[:9])
    emulator.reset_counts()
    before = emulator.cards[0].allocated
    scores = PCA(2).fit_transform(data)
    assert emulator.counts.bytes_moved["download"] + emulator.counts.bytes_moved["upload"] < scores.nbytes
    del scores
    assert emulator.cards[0].allocated == before


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_input_that_the_callers_stream_has_yet_to_write(cupy, limit, device):
    import cupyx

    data = planted(limit // 300, 50)
    pinned, target = cupyx.empty_pinned(data.shape, data.dtype), cupy.zeros(data.shape, data.dtype)
    pinned[...] = data
    cupy.cuda.Stream.null.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        target.set(pinned)
        pca = PCA(3, device=device, device_memory_limit=limit).fit(target)
    assert_allclose(pca.explained_variance_, PCA(3, device="cpu").fit(data).explained_variance_, rtol=1e-5)


@pytest.mark.parametrize("home", [None, 0, 1])
def test_a_second_card(cupy, emulator, home):
    emulator.install(count=2)
    data = values = planted(3000, 50)
    if home is not None:
        with cupy.cuda.Device(home):
            values = cupy.asarray(data)
    pca = PCA(3, device="cuda:1", device_memory_limit="1MB", whiten=True)
    scores = pca.fit_transform(values)
    assert_right(pca, data)
    assert pca.report_.device == "cuda:1" and cupy.cuda.Device().id == 0
    assert home is None or scores.device.id == home
    assert_allclose(cupy.asnumpy(scores).std(axis=0, ddof=1), 1, rtol=1e-5)


def test_a_card_that_fills_up_during_the_fit(emulator, cuda, monkeypatch):
    """The plan counted on memory that is gone by the time of the first pass."""
    PCA(1, device="cuda").fit(planted(9, 9))
    monkeypatch.setattr(cuda("backend"), "usable_memory", lambda device: 16_000_000)
    emulator.cards[0].capacity = emulator.cards[0].allocated + 1_500_000
    data = planted(20_000, 50)
    pca = PCA(3, device="cuda").fit(data)
    assert_right(pca, data)
    assert pca.n_samples_ == 20_000 and "ran out of memory" in pca.report_.notes[0]


@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse_rows_with_weights(cupy, solver):
    data = planted(200, 30, "f8") * (np.random.default_rng(0).random((200, 30)) < 0.3) * 0.8 ** np.arange(30)
    weights = np.arange(200) % 3
    pca = PCA(3, svd_solver=solver, device="cuda").fit(scipy.sparse.csr_array(data), sample_weight=weights)
    assert_right(pca, data.repeat(weights, axis=0))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_nan_is_named(cupy, solver):
    data = planted(300, 40)
    data[123, 7] = np.nan
    with pytest.raises(InputError, match=r"NaN: row 123 .*column 7"):
        PCA(2, svd_solver=solver, device="cuda").fit(cupy.asarray(data))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_narrow_floats_in_single_precision(cupy, solver, dtype):
    data = planted(*((150, 500) if solver == "gram_eigh" else (500, 150)), dtype)
    assert_right(PCA(5, svd_solver=solver, device="cuda", precision="single").fit(data), data)


@pytest.mark.any_card
def test_cupy_tf32_changes_no_bit(cupy, tmp_path):
    """In a new process, since CuPy reads the variable once."""
    np.save(tmp_path / "data.npy", data := planted(300, 140))
    script = (
        "import sys, numpy as np\n"
        "from gpu_pca import PCA\n"
        "data = np.load(sys.argv[1] + '/data.npy')\n"
        f"pcas = [PCA(5, svd_solver=solver, device='cuda', precision='single') for solver in {SOLVERS}]\n"
        "np.save(sys.argv[1] + '/scores.npy', [pca.fit_transform(data) for pca in pcas])"
    )
    environment = {**os.environ, "CUPY_TF32": "1"}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=environment, cwd=ROOT)
    for solver, scores in zip(SOLVERS, np.load(tmp_path / "scores.npy"), strict=True):
        assert_array_equal(scores, PCA(5, svd_solver=solver, device="cuda", precision="single").fit_transform(data))
