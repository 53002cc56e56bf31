"""Fits on the threads of a host program."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import ROOT, assert_matches, planted
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

from gpu_pca import PCA
from gpu_pca.backends import threads as blas_threads
from gpu_pca.backends.threads import blas_limit
from gpu_pca.reductions.scatter import ScatterPass

X = planted(40_000, 30, 1 / np.arange(1, 31))


def settings():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def run_python(code):
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_first_fits_of_a_process_may_come_from_several_threads():
    run_python("""
import numpy as np
from concurrent.futures import ThreadPoolExecutor
from gpu_pca import PCA
rows = [np.random.default_rng(0).normal(size=(n, 30)) for n in (60_000, 50, 60_000, 500)]
with ThreadPoolExecutor(4) as pool:
    fits = list(pool.map(lambda X: [PCA(2).fit(X) for _ in range(1 if len(X) > 500 else 30)][-1], rows))
for X, fit in zip(rows, fits):
    np.testing.assert_allclose(fit.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[:-3:-1])
""")


def test_a_library_that_is_half_imported_is_left_out_of_the_report(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", type(sys)("distributed"))
    assert "distributed" not in PCA(1, device="cpu").fit(X[:10]).report_.versions


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 3)
    with threadpool_limits(3, "blas"):
        OpenBLASController.clear_controlling_thread()  # as if the process had started with three
        yield


def test_overlapping_fits_leave_blas_as_it_was(three_threads, monkeypatch):
    """The first to start is the first to end, so the limit is lifted by another thread than the one that set it."""
    first_began, second_began, first_ended, seen = threading.Event(), threading.Event(), threading.Event(), set()
    fold = ScatterPass.fold

    def held(work, *arguments):
        began, may_end = (first_began, second_began) if work.width == 30 else (second_began, first_ended)
        began.set()
        assert may_end.wait(60)
        seen.update(settings())
        return fold(work, *arguments)

    monkeypatch.setattr(ScatterPass, "fold", held)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(PCA(2, svd_solver="covariance_eigh", device="cpu").fit, X)
        assert first_began.wait(60)
        second = pool.submit(PCA(2, svd_solver="covariance_eigh", device="cpu").fit, X[:, :29])
        assert_matches(first.result(), X)
        first_ended.set()
        assert_matches(second.result(), X[:, :29])
    assert (seen, settings()) == ({1}, {3})


def test_a_limit_that_holds_for_one_thread_is_set_on_each_task(three_threads, monkeypatch):
    local, seen, fold = threading.local(), set(), ScatterPass.fold

    class Mkl(SimpleNamespace):
        num_threads = property(lambda self: getattr(local, "threads", 3))

        def set_num_threads(self, threads):
            local.threads = threads

    mkl = Mkl(internal_api="mkl", filepath="libmkl_rt.so")
    monkeypatch.setattr(blas_threads, "libraries", lambda: [mkl])
    monkeypatch.setattr(ScatterPass, "fold", lambda *arguments: seen.add(mkl.num_threads) or fold(*arguments))
    PCA(2, svd_solver="covariance_eigh", device="cpu").fit(X)
    assert (seen, mkl.num_threads) == ({1}, 3)


def test_nested_limits_unwind(three_threads):
    with blas_limit(2):
        with blas_limit(1):
            assert (settings(), blas_threads.blas_threads()) == ({1}, 3)
        assert settings() == {2}
    assert settings() == {3}


def test_a_blas_that_is_loaded_after_the_first_fit_is_limited_too():
    run_python("""
import threadpoolctl, numpy
from gpu_pca.backends.threads import blas_limit
with blas_limit(1):
    pass
import scipy.linalg
with blas_limit(5):
    assert {library["num_threads"] for library in threadpoolctl.threadpool_info()} == {5}
""")
