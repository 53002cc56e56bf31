"""Most of these tests run twice: against the stand-in for CuPy, and on a card if there is one."""

import os
import shutil
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

STANDIN = Path(__file__).with_name("standin")
# What is bound to one CuPy or the other once it has been imported.
BOUND = ("cupy.", "cupyx.", "gpu_pca.backends.cuda.")
UNBOUND = ("gpu_pca.backends.cuda", "gpu_pca.backends.cuda.driver", "gpu_pca.backends.cuda.kernel_files")
_standin_modules = {}


def _take_out_modules():
    names = [name for name in sys.modules if f"{name}.".startswith(BOUND) and name not in UNBOUND]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def _standin_in_place():
    if not shutil.which("g++"):
        pytest.skip("the CuPy stand-in needs g++ to run the kernels")
    others = _take_out_modules()
    sys.modules.update(_standin_modules)
    sys.path.insert(0, str(STANDIN))
    try:
        cupy = import_module("cupy")
        cupy._card.card.reset()
        yield cupy
    finally:
        sys.path.remove(str(STANDIN))
        _standin_modules.update(_take_out_modules())
        sys.modules.update(others)


def _on_card():
    try:
        cupy = import_module("cupy")
    except ImportError:
        cupy = None
    if not (cupy and cupy.cuda.is_available()):
        (pytest.fail if os.environ.get("GPU_PCA_REQUIRE_GPU") == "1" else pytest.skip)("no GPU")
    return cupy


@pytest.fixture(params=["standin", "card"])
def cupy(request):
    """The stand-in, and then the real CuPy on a card."""
    if request.param == "card":
        yield _on_card()
    else:
        with _standin_in_place() as module:
            yield module


@pytest.fixture
def standin():
    with _standin_in_place() as module:
        yield module


@pytest.fixture
def card(standin):
    """The stand-in's switches and counters."""
    return standin._card.card


@pytest.fixture
def cuda():
    """Imports a module of the CUDA backend, for the CuPy that is in place."""
    return lambda name: import_module(f"gpu_pca.backends.cuda.{name}")


@pytest.fixture
def working(cuda):
    """Opens a backend, a job and the calling thread's use of it, in one `with`."""
    from gpu_pca.backends.base import Allowance

    @contextmanager
    def open_backend(limit=None, work_bytes=1 << 24, resident_bytes=0, read_ahead=2, device=0, data_gpu=None):
        backend = cuda("backend").CudaBackend(device, limit, data_gpu)
        with backend.job(Allowance(1, 2, read_ahead, work_bytes, resident_bytes)), backend.activate():
            yield backend

    return open_backend


@pytest.fixture
def unchecked(standin, cuda, monkeypatch):
    """A process that has yet to run its self-checks."""
    monkeypatch.setattr(cuda("checks"), "_checked", {})
