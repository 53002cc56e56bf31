"""What this process may use of the machine, within its cgroups and its Slurm allocation."""

import math
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from gpu_pca.backends.threads import blas_threads
from gpu_pca.sizes import MIB

PROC = Path("/proc/self")
# Version 1 writes "no limit" as a huge number.
_UNLIMITED = 1 << 60


@dataclass(frozen=True)
class _MemoryGroup:
    limit: int
    usage: Path
    statistics: Path
    prefix: str  # of the statistics that include the groups below

    def free(self) -> int:
        """Return what is left under the limit. Cached pages of files are charged to it, but given up on demand."""
        words = _words(self.statistics)
        counts = dict(zip(words[::2], words[1::2], strict=False))
        cached = sum(int(counts.get(f"{self.prefix}{name}", 0)) for name in ("active_file", "inactive_file"))
        return self.limit - max(0, (_number(self.usage) or 0) - cached)


def available_memory() -> int:
    sizes = [psutil.virtual_memory().available, *(group.free() for group in _limits(PROC)[0])]
    if allocated := _slurm_memory():
        sizes.append(allocated - resident_memory())
    return max(0, int(min(sizes)))


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allocated = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")
    return min(cores, _limits(PROC)[1] or cores, allocated or cores)


def available_threads() -> int:
    """Return how many threads to use. A limit that the user has set on BLAS holds for our own threads too."""
    cores = available_cores()
    return min(cores, blas_threads() or cores)


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_memory() -> int:
    """Return the process's peak resident size so far."""
    counted = _counted_peak()
    # On Linux the count starts from the parent's peak. Until it rises, only a slower file tells this process's own.
    if counted <= _FIRST_PEAK and (status := _text(PROC / "status").partition("VmHWM:")[2]):
        return 1024 * int(status.split(maxsplit=1)[0])
    return counted


def _counted_peak() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_FIRST_PEAK = _counted_peak()


def _slurm(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def _slurm_memory() -> int:
    """Return Slurm's memory limit for this node, which no cgroup may enforce, or 0 if there is none."""
    cpus = _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or 1
    by_gpu = _slurm("MEM_PER_GPU") * (_slurm("GPUS_ON_NODE") or 1)
    return MIB * (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus or by_gpu)


@cache
def _limits(proc: Path) -> tuple[list[_MemoryGroup], int | None]:
    """Return the groups that limit memory, and the quota in cores. Reading them outlasts a small fit."""
    groups, quotas = [], []
    for folder in _cgroup_folders(proc):
        for limit_names, usage, prefix in (
            (("memory.max", "memory.high"), "memory.current", ""),
            (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
        ):
            limit = min(_number(folder / name) or _UNLIMITED for name in limit_names)
            if limit < _UNLIMITED:
                groups.append(_MemoryGroup(limit, folder / usage, folder / "memory.stat", prefix))
        times = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(times) == 2 and times[0].isdecimal():
            quotas.append(math.ceil(int(times[0]) / int(times[1])))
    return groups, min(quotas, default=None)


def _cgroup_folders(proc: Path) -> list[Path]:
    """Find the process's own groups and all above them. Slurm sets its limits a few levels up."""
    own = {}
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    folders: list[Path] = []
    for line in _text(proc / "mountinfo").splitlines():
        mount, _, described = line.partition(" - ")
        kind, *_, flags = described.split()
        names = [""] if kind == "cgroup2" else flags.split(",") if kind == "cgroup" else []
        for name in {"", "memory", "cpu"}.intersection(names, own):
            # A container's mount starts at its own group, not at the root.
            root, point = mount.split()[3:5]
            below = own[name].relative_to(root) if own[name].is_relative_to(root) else PurePosixPath()
            folders += [Path(point, step) for step in (below, *below.parents)]
    return list(dict.fromkeys(folders))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None
