"""Which device a job runs on."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpu_pca.backends.base import Backend
from gpu_pca.backends.cpu.native import cpu_backend
from gpu_pca.backends.cuda import driver
from gpu_pca.backends.cuda.driver import first_line
from gpu_pca.errors import InputError, Setting, advice
from gpu_pca.gpus import current_gpu, on_gpu

if TYPE_CHECKING:
    from gpu_pca.backends.cuda.backend import CudaBackend

DRIVER_NODE = "/dev/nvidiactl"
OLDEST_CUPY = (14, 2)
DEVICE_UNAVAILABLE = 46  # cudaErrorDevicesUnavailable


class GpuUnavailable(Exception):
    """Says why, and what would make the GPU usable."""


def select_backend(
    device: str,
    threads: int,
    device_memory_limit: int | None,
    data_gpu: int | None,
    cpu_seconds: float,
    say: Callable[[str], None] | None = None,
) -> Backend:
    """Return the backend for a validated `device`, for data on GPU `data_gpu` and a job of about `cpu_seconds`."""
    if device.startswith("cuda"):
        _, _, number = device.partition(":")
        try:
            return open_gpu(int(number) if number else None, device_memory_limit, data_gpu, say)
        except GpuUnavailable as problem:
            raise InputError(
                advice(
                    '{} was asked for, but {} To go without a GPU, use {device="cpu"}.',
                    Setting("device", device),
                    problem,
                )
            ) from None

    note = None
    if device == "auto":
        if data_gpu is None and not driver.pays_to_start(cpu_seconds):
            # Even loading the driver would take longer than many such jobs.
            if os.path.exists(DRIVER_NODE):
                note = 'The CPU was used: the job is too small to pay for starting a GPU. device="cuda" insists.'
        elif data_gpu is not None or driver.card_count():
            try:
                return open_gpu(data_gpu, device_memory_limit, data_gpu, say)
            except GpuUnavailable as problem:
                note = f"There is a GPU, but the CPU was used, because {problem}"
    if data_gpu is not None:  # tasks copy it from other threads, which know nothing of the caller's stream
        with on_gpu(data_gpu):
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
    backend = cpu_backend(threads)
    backend.notes += [note] if note else []
    return backend


def other_gpus(first: Backend, count: int, device: str, memory_limit: int | None) -> list[Backend]:
    """Open more GPUs, for `count` in all. Under device="auto", one that cannot be used is left out with a note."""
    opened: list[Backend] = []
    for number in [number for number in range(count) if f"cuda:{number}" != first.hardware.device][: count - 1]:
        try:
            opened.append(open_gpu(number, memory_limit))
        except GpuUnavailable as problem:
            if device != "auto":
                raise InputError(f"{count} GPUs were asked for, but {problem}") from None
            first.notes.append(f"One GPU was left out, because {problem}")
    return opened


def takes_time_to_start(device: str, cpu_seconds: float) -> bool:
    """Tell whether `select_backend` may spend seconds on starting CUDA."""
    return device != "cpu" and not driver.has_started() and (device != "auto" or driver.pays_to_start(cpu_seconds))


def open_gpu(
    number: int | None,
    memory_limit: int | None = None,
    data_gpu: int | None = None,
    say: Callable[[str], None] | None = None,
) -> "CudaBackend":
    """Return the backend on a GPU, or on the current one, once it has passed its self-checks."""
    if say and not driver.has_started() and driver.card_count():
        say(driver.start_message())
    try:
        import cupy
    except ImportError as error:
        raise GpuUnavailable(
            f"CuPy cannot be imported ({first_line(error)}). {driver.install_advice()}"
            if driver.card_count()
            else absence()
        ) from error
    if tuple(map(int, cupy.__version__.split(".")[:2])) < OLDEST_CUPY:
        raise GpuUnavailable(
            f"CuPy {cupy.__version__} is older than {OLDEST_CUPY[0]}.{OLDEST_CUPY[1]}. "
            f"Uninstall it. {driver.install_advice()}"
        )
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise GpuUnavailable(
            f"CuPy does not suit the driver ({first_line(error)}). Uninstall it. {driver.install_advice()}"
            if driver.card_count()
            else absence()
        ) from error
    if (number or 0) >= count:
        cards = "cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise GpuUnavailable(f"there is no such GPU. Choose {cards}." if count else absence())
    try:
        number = current_gpu() if number is None else number
        from gpu_pca.backends.cuda.backend import CudaBackend

        return CudaBackend(number, memory_limit, data_gpu)
    except Warning:  # the caller has turned warnings into errors
        raise
    except Exception as error:  # CuPy reports a missing library with half a dozen unrelated classes
        reason = first_line(error)
        if isinstance(error, MemoryError) or "out of memory" in reason.lower() or "ALLOC_FAILED" in reason:
            raise GpuUnavailable(f"the GPU's memory is full ({reason}). Free some of it.") from error
        if isinstance(error, cupy.cuda.runtime.CUDARuntimeError):  # about the card, and not about what is installed
            raise GpuUnavailable(_card_problem(number or 0, count, error)) from error
        raise GpuUnavailable(f"CUDA does not work ({reason}). {driver.install_advice()}") from error


def _card_problem(number: int, count: int, error: Any) -> str:
    others = " or ".join(f"cuda:{other}" for other in range(count) if other != number)
    choice = f", or choose {others}" if others else ""
    if error.status == DEVICE_UNAVAILABLE:
        return (
            f"cuda:{number} is busy: another process holds it in exclusive mode, or its compute mode forbids its use. "
            f"Wait until nvidia-smi shows that it is free{choice}."
        )
    return f"cuda:{number} cannot be started ({first_line(error)}). Check it with nvidia-smi{choice}."


def absence() -> str:
    if driver.cuda_version() is None:
        return "there is no GPU: no NVIDIA driver is installed."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "Check nvidia-smi." if visible is None else f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}."
    return f"there is no GPU that the NVIDIA driver lets this process use. {hint}"
