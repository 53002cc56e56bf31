"""Which kernels are chosen, and that fits are right on them and on BLAS alike."""

import ctypes
import platform
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from oracle import assert_matches, planted, planted_bytes, svd_pca

from gpu_pca import PCA, InputError
from gpu_pca.arrays import SINGLE
from gpu_pca.backends.base import Allowance
from gpu_pca.backends.cpu import kernels, native
from gpu_pca.backends.cpu.kernels import SETTING, chosen_kernels
from gpu_pca.backends.cpu.variants import VARIANTS
from gpu_pca.backends.threads import libraries

# What Linux calls the features that each variant needs.
FEATURES = {
    "avx2": {"avx2", "fma", "f16c"},
    "avx2_vnni": {"avx2", "fma", "f16c", "avx_vnni"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx512_vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
}


@pytest.fixture
def choose_again(monkeypatch):
    monkeypatch.delenv(SETTING, raising=False)
    kernels._choose.cache_clear()
    yield
    kernels._choose.cache_clear()


@pytest.fixture
def built(choose_again):
    try:
        for name in ("processor", *VARIANTS):
            kernels._library(name)
    except kernels._Unavailable as problem:
        pytest.skip(str(problem))


@pytest.fixture(params=["blas", *VARIANTS])
def variant(request, monkeypatch):
    monkeypatch.setenv(SETTING, request.param)
    try:
        chosen_kernels()
    except InputError as error:
        pytest.skip(str(error))


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_processor_is_read_as_linux_reads_it(built):
    present = set(Path("/proc/cpuinfo").read_text().split())
    for name in VARIANTS:
        runs = kernels._library("processor")[f"runs_{name}"]
        runs.restype = ctypes.c_bool
        assert runs() == (FEATURES[name] <= present), name
    fastest = next((variant for name, variant in VARIANTS.items() if FEATURES[name] <= present), None)
    assert getattr(chosen_kernels().kernels, "variant", None) == fastest


def test_another_architecture_runs_on_blas_and_says_so(choose_again, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert chosen_kernels().description.startswith("BLAS, since the native kernels are for x86-64")
    X = planted_bytes(60, 20)
    assert_matches(PCA(3, device="cpu").fit(X), X)
    monkeypatch.setenv(SETTING, "avx2")
    with pytest.raises(InputError, match=f"x86-64.*unset {SETTING}"):
        PCA(3, device="cpu").fit(X)


def test_a_mistyped_setting_lists_the_choices(monkeypatch):
    monkeypatch.setenv(SETTING, "avx3")
    with pytest.raises(InputError, match="auto, blas, avx512_vnni"):
        PCA(3, device="cpu").fit(planted_bytes(60, 20))


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized"])
def test_fits_and_scores_match_the_svd(variant, solver):
    floats = planted(210, 90, 1 / np.arange(1, 91), offset=50, dtype="f4")
    for X, scale in [(planted_bytes(210, 90), False), (np.asfortranarray(floats), True)]:
        pca = PCA(4, svd_solver=solver, scale=scale, precision="single", device="cpu").fit(X)
        assert_matches(pca, X, scale=scale)
        scores = svd_pca(X, 4, scale=scale).scores
        np.testing.assert_allclose(pca.transform(X), scores, atol=1e-4 * abs(scores).max())


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
def test_krylov_products_of_bytes_in_fixed_point(built, monkeypatch, dtype, scale):
    """Every variant has the kernel, though it pays only with VNNI."""
    for name, value in {"LEAST_FIXED_POINT_WIDTH": 1, "DIGITS": 0, "CALL_SIZE": 20_000, "SHARED_SIZE": 1}.items():
        monkeypatch.setattr(native, name, value)
    X = planted_bytes(2500, 90)
    X[:, :30] = 255 - (X[:, 30:60] > np.quantile(X[:, 30:60], 0.998, axis=0))  # far from zero, and nearly constant
    X = X > 128 if dtype == "?" else (X ^ 128).view("i1") if dtype == "i1" else X
    pca = PCA(4, svd_solver="randomized", scale=scale, precision="single", device="cpu").fit(X)
    assert_matches(pca, X, scale=scale)


@pytest.mark.parametrize("threads", [1, 3])
def test_products_cut_into_many_calls_add_up(variant, monkeypatch, threads):
    for name, value in {"CALL_SIZE": 20_000, "SHARED_SIZE": 1, "LARGEST_PART": 50}.items():
        monkeypatch.setattr(native, name, value)
    X, backend = planted_bytes(131, 120), native.cpu_backend(threads)
    z = X.astype(int) - 128
    with backend.job(Allowance(tasks=1, threads=threads, read_ahead=0, work_bytes=1 << 20)):
        for gram, terms in [(False, z), (True, z.T)]:
            total = backend.symmetric_sum(terms.shape[1])
            np.testing.assert_array_equal(total.add_bytes(X, gram), z.sum(axis=0))
            total.add(terms[:7].astype(SINGLE), negate=True)
            np.testing.assert_array_equal(total.result(), terms[7:].T @ terms[7:])


@pytest.mark.parametrize(
    ("tasks", "flops", "on_blas", "on_kernels"), [(3, 1e9, 1, 1), (3, 1e12, 3, 3), (1, 1e9, 3, 1), (1, 1e12, 3, 3)]
)
def test_only_short_steps_leave_blas_asleep_and_only_if_no_pass_needs_it(variant, tasks, flops, on_blas, on_kernels):
    blas = on_kernels if chosen_kernels().kernels else on_blas
    backend, rng = native.cpu_backend(3), np.random.default_rng(0)
    left, right = rng.integers(-9, 9, (64, 500)), rng.integers(-9, 9, (1001, 500)).T
    out, allowance = np.full((64, 1001), np.nan), Allowance(tasks=tasks, threads=3, read_ahead=0, work_bytes=1 << 20)
    with threadpoolctl.threadpool_limits(3, "blas"), backend.job(allowance):
        with backend.iterating(flops):
            assert {library.num_threads for library in libraries()} == {blas}
            backend.dot(left.astype(float), right.astype(float), out)
        assert {library.num_threads for library in libraries()} == {3}
    np.testing.assert_array_equal(out, left @ right)


def test_a_fit_whose_steps_are_shared_out_matches_the_svd(monkeypatch):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 3)
    monkeypatch.setattr("gpu_pca.backends.cpu.backend.SHARED_SIZE", 1)
    monkeypatch.setattr("gpu_pca.planner.memory.ONE_BLOCK_BYTES", 0)
    X = np.random.default_rng(0).standard_normal((9000, 400), np.float32)  # flat, so that the iteration restarts
    pca = PCA(4, svd_solver="randomized", device="cpu").fit(X)
    assert "3 at a time" in pca.report_.plan and pca.report_.passes > 10
    assert_matches(pca, X)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "solver"),
    [((20_001, 45), "covariance_eigh"), ((700, 333), "covariance_eigh"), ((61, 15_001), "gram_eigh")],
)
def test_threads_share_the_one_block_of_a_short_fit(monkeypatch, shape, solver, dtype, order):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 3)
    X = np.asarray(planted_bytes(*shape), dtype, order)
    pca = PCA(5, svd_solver=solver, device="cpu")
    scores = pca.fit_transform(X)
    assert "1 at a time, on 3 threads" in pca.report_.plan
    assert_matches(pca, X)
    expected = svd_pca(X, 5).scores
    np.testing.assert_allclose(scores, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_an_error_on_any_thread_stops_shared_work(bad):
    backend, meeting, begun = native.cpu_backend(3), threading.Barrier(3, timeout=60), []

    def work(item):
        begun.append(item)
        if item < 3:
            meeting.wait()
        if item == bad:
            raise IndexError(item)
        time.sleep(0.01)

    with backend.job(Allowance(tasks=1, threads=3, read_ahead=0, work_bytes=1)), pytest.raises(IndexError):
        backend.share(work, range(10_000))
    assert len(begun) < 10_000
