"""What can be known without importing CuPy: what the driver says, how long a start takes, and the kernels' sources."""

import ctypes
import os
import re
import sys
from functools import cache
from itertools import islice
from pathlib import Path

from gpu_pca.gpus import driver_library

# Estimates. Loading covers importing CuPy, making a context, and loading cuBLAS and cuSOLVER.
LOADING_SECONDS = 3.0
WARM_SECONDS = 0.05
KERNEL_SECONDS = 0.14  # for NVRTC to compile one
# For a folder of photos, with its scores. A test keeps this true. Mixed precision takes a third more.
FIRST_FIT_KERNELS = 30

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has them inside the package; a checkout, installed or not, beside it.
FOLDER = (_PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent) / "kernels" / "cuda"


def cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, or None without a driver. This does not start CUDA."""
    driver, version = driver_library(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def card_count() -> int:
    """Count the GPUs that this process may use. This starts CUDA."""
    driver, count = driver_library(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def install_advice() -> str:
    """Say how to get the CuPy, with its CUDA libraries, that suits the driver."""
    major, _ = cuda_version() or (13, 0)
    if major < 12:
        return f"Update the NVIDIA driver: it supports CUDA {major}, and 12 or later is needed."
    return f'Install CuPy and the CUDA libraries with `pip install "cupy-cuda{min(major, 13)}x[ctk]"`.'


def first_line(error: BaseException) -> str:
    """Return a message's first line, since CuPy's and NVRTC's can run to pages."""
    return next(iter(str(error).strip(" =\n").splitlines()), type(error).__name__)


def has_started() -> bool:
    return "gpu_pca.backends.cuda.backend" in sys.modules


def start_seconds() -> float:
    return WARM_SECONDS if has_started() else LOADING_SECONDS + KERNEL_SECONDS * _kernels_to_compile()


def pays_to_start(cpu_seconds: float) -> bool:
    """The first comparison spares a short job a look into the cache of kernels."""
    return cpu_seconds >= WARM_SECONDS and cpu_seconds >= start_seconds()


def start_message() -> str:
    text = "Starting the GPU: loading CuPy and CUDA's libraries"
    if not _kernels_to_compile():
        return f"{text}."
    if (folder := _kernel_cache()) is None:
        return f"{text}, then compiling kernels. Unset CUPY_CACHE_IN_MEMORY to keep them for later runs."
    return f"{text}, then compiling kernels, which takes some seconds. They are kept in {folder} for later runs."


def _kernel_cache() -> Path | None:
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return None
    return Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))


def _kernels_to_compile() -> int:
    """Guess how many, since CuPy names its files by hashes. A cache with less than half a fit's kernels is new."""
    folder = _kernel_cache()
    kept = len(list(islice(folder.glob("*.cubin"), FIRST_FIT_KERNELS))) if folder and os.path.isdir(folder) else 0
    return FIRST_FIT_KERNELS - kept if 2 * kept < FIRST_FIT_KERNELS else 0


@cache
def kernel_source(name: str) -> str:
    """Return a file with its includes written out, since CuPy's disk cache would not notice a change in them."""
    text = (FOLDER / name).read_text(encoding="ascii")
    return re.sub(r'^#include "(.+)"$', lambda match: kernel_source(match[1]), text, flags=re.MULTILINE)
