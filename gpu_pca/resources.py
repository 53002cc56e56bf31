"""What this process may use of the machine."""

import psutil

from gpu_pca.backends.blas import blas_threads


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def available_threads() -> int:
    """A limit that the user has set on BLAS holds for our own threads too."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return int(min(cores, blas_threads() or cores))


def peak_memory() -> int:
    """The process's peak resident size so far."""
    import resource
    import sys

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
