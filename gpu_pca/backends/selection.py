"""Which device a job runs on."""

from gpu_pca.backends.base import Backend
from gpu_pca.backends.cpu import CpuBackend
from gpu_pca.errors import InputError


def select_backend(
    device: str, threads: int, device_memory_limit: int | None, data_gpu: int | None, cpu_seconds: float
) -> Backend:
    """The backend for a validated `device`, for data on GPU `data_gpu` and a job of about `cpu_seconds`."""
    if device.startswith("cuda"):
        raise InputError(f'device="{device}" was asked for, but there is no GPU. Use device="cpu".')
    return CpuBackend(threads)
