"""What the workers have and can see, asked before the first pass."""

import os
import shutil
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from gpu_pca.backends.base import Backend, Hardware
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.backends.selection import select_backend
from gpu_pca.errors import InputError
from gpu_pca.runtime.resources import available_cores, available_memory, resident_memory
from gpu_pca.version import VERSION

# Dask pauses a worker at 80% of its memory limit.
WORKER_LIMIT_SHARE = 0.75
MOST_FILES_CHECKED = 1000


@dataclass(frozen=True)
class Requirements:
    """What every worker must meet, one that joins late too."""

    files: dict[str, int | None]  # with their sizes; None for a folder
    device: str
    device_memory_limit: int | None
    cpu_seconds: float
    version: str = VERSION

    def backend(self, worker: str, threads: int) -> Backend:
        """Check the requirements on a worker, and resolve its device."""
        if self.version != VERSION:
            raise version_error(worker, VERSION)
        for path, size in self.files.items():
            if not os.access(path, os.R_OK) or _size(Path(path)) != size:
                other = "sees a different file at" if os.access(path, os.R_OK) else "cannot see"
                raise InputError(
                    f"The worker {worker} {other} {path}. Workers read the input themselves: put it on a file "
                    "system that every worker has at the same path."
                )
        try:
            return select_backend(self.device, threads, self.device_memory_limit, None, self.cpu_seconds)
        except InputError as error:
            raise InputError(f"On the worker {worker}: {error}") from None


@dataclass(frozen=True)
class WorkerInfo:
    host: str
    card: tuple[object, ...]  # the same for workers that share a GPU
    hardware: Hardware
    threads: int
    cores: int
    free_memory: int  # of its host, or its cgroup
    room: int | None  # under the limit that Dask holds it to
    sees_scratch: bool  # the driver's
    free_disk: int  # in its own
    notes: list[str]


@dataclass(frozen=True)
class Inventory:
    """The least that any worker has, since one plan is for all."""

    workers: int
    hardware: Hardware
    threads: int
    free_memory: int
    neighbours: int  # workers on the driver's host
    shares_scratch: bool
    scratch_bytes: int  # on their own disks, for equal shares
    notes: list[str]


def landmarks(paths: Sequence[Path]) -> dict[str, int | None]:
    """Return files spread through the input. A folder comes with an entry, or an empty mount point would pass."""
    chosen = [*paths[:: -(-len(paths) // MOST_FILES_CHECKED) or 1], *paths[-1:]]
    for folder in [path for path in chosen if path.is_dir()]:
        with os.scandir(folder) as entries:
            chosen += filter(None, [next((Path(e) for e in entries if e.name[0] != "." and os.path.exists(e)), None)])
    return {str(path): _size(path) for path in chosen}


def _size(path: Path) -> int | None:
    return None if path.is_dir() else path.stat().st_size


def version_error(worker: str, version: str | None) -> InputError:
    found = "cannot import gpu-pca" if version is None else f"has gpu-pca version {version}"
    return InputError(
        f"The worker {worker} {found}, and the driver has version {VERSION}. Install the same version on both."
    )


def take_inventory(client: Any, required: Requirements, scratch: Path) -> Inventory | None:
    """Ask the workers what they have. Return None if none has answered."""

    def version() -> str | None:  # nested, so that it is sent as code and needs nothing of ours to be installed
        try:
            return str(import_module("gpu_pca").__version__)  # the worker's own installation
        except ImportError:
            return None

    for worker, found in _ask(client, version).items():
        if found != VERSION:
            raise version_error(worker, found)
    infos = list(_ask(client, _describe_worker, required, scratch).values())
    return combined(infos) if infos else None


def _ask(client: Any, question: Any, *arguments: Any) -> dict[str, Any]:
    answers = client.run(question, *arguments, on_error="return")
    # An OSError is a worker that has just gone.
    answers = {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}
    for answer in answers.values():
        if isinstance(answer, Exception):
            raise answer
    return answers


def _describe_worker(required: Requirements, scratch: Path, dask_worker: Any) -> WorkerInfo:
    host, cores, limit = socket.gethostname(), available_cores(), dask_worker.memory_manager.memory_limit
    threads = min(cores, dask_worker.state.nthreads)
    backend = required.backend(dask_worker.address, threads)
    return WorkerInfo(
        host=host,
        card=(host, *_card(backend.hardware.device)),
        hardware=backend.hardware,
        threads=threads,
        cores=cores,
        free_memory=available_memory(),
        room=int(WORKER_LIMIT_SHARE * limit) - resident_memory() if limit else None,
        sees_scratch=os.access(scratch, os.W_OK),
        free_disk=shutil.disk_usage(dask_worker.local_directory).free,
        notes=backend.notes,
    )


def _card(device: str) -> tuple[object, ...]:
    """Identify a card: by its bus, since Slurm calls each task's own card 0, and a MIG slice by its name."""
    if device == "cpu":
        return ()
    properties = sys.modules["cupy"].cuda.runtime.getDeviceProperties(int(device.partition(":")[2]))
    name = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    return device, name, properties.get("pciDomainID"), properties.get("pciBusID")


def combined(infos: list[WorkerInfo]) -> Inventory:
    here = socket.gethostname()
    on_host, on_card = Counter(info.host for info in infos), Counter(info.card for info in infos)
    memory = [info.free_memory // (on_host[info.host] + (1 if info.host == here else 0)) for info in infos]
    memory += [info.room for info in infos if info.room is not None]
    cards = [info.hardware.memory // on_card[info.card] for info in infos if info.hardware.memory is not None]
    notes = list(dict.fromkeys(note for info in infos for note in info.notes))
    if len(cards) == len(infos):
        # A GPU's worker has one thread for tasks, and the cores beside it for reading.
        threads = min(max(info.threads, info.cores // on_host[info.host]) for info in infos)
        slowest = min((info.hardware for info in infos), key=lambda hardware: hardware.single_rate)
        block_bytes = max(1, min(slowest.block_bytes, min(cards) // 16))
        hardware = replace(slowest, device="cuda", memory=min(cards), block_bytes=block_bytes)
    else:
        threads = min(info.threads for info in infos)
        hardware, memory = cpu_hardware(threads), memory + cards
        if cards:
            notes.append(f"Only {len(cards)} of {len(infos)} workers have a GPU, so the job was planned for CPUs.")
    shared = all(info.sees_scratch for info in infos)
    disks = len(infos) * min(info.free_disk // on_host[info.host] for info in infos)
    return Inventory(len(infos), hardware, threads, max(0, min(memory)), on_host[here], shared, disks, notes)
