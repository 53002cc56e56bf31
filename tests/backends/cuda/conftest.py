"""These tests run on a card, or under scripts/emulate-gpu. The fixtures `cupy` and `emulator` are in ../conftest.py."""

from contextlib import contextmanager
from importlib import import_module

import pytest


@pytest.fixture
def cuda(cupy):
    """Imports a module of the CUDA backend, which cannot be done before CuPy is known to be there."""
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
def unchecked(emulator, cuda, monkeypatch):
    """A process that has yet to run its self-checks."""
    monkeypatch.setattr(cuda("checks"), "_checked", {})
