"""Worker processes on this machine, which listen on loopback and answer only to the job's key."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster

from gpu_pca.backends.cuda.driver import card_count
from gpu_pca.cleanup import before_exit
from gpu_pca.errors import InputError
from gpu_pca.runtime.cluster.security import private_settings
from gpu_pca.runtime.resources import available_cores, available_memory
from gpu_pca.sizes import MIB, format_size

HOST = "127.0.0.1"
# An idle worker, with its libraries.
WORKER_BYTES = 100 * MIB


def visible_gpus() -> list[str]:
    """Return the GPUs as CUDA_VISIBLE_DEVICES names them: numbers, UUIDs or MIG instances, up to a bad entry."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(number) for number in range(card_count())]
    names = (name.strip() for name in listed.split(","))
    return list(takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names))


def worker_environments(count: int, device: str) -> list[dict[str, str]]:
    """Return each worker's environment, which gives out the GPUs in turn unless `device` names the one to use."""
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    return [{"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {} for number in range(count)]


@contextmanager
def local_client(count: int, device: str, scratch: Path) -> Iterator[Any]:
    """Start a cluster whose files all lie in the job's `scratch` folder, and yield its client."""
    if count * WORKER_BYTES > (free := available_memory()):
        raise InputError(
            f"{count:,} workers need {format_size(count * WORKER_BYTES)} before they have read anything, and only "
            f"{format_size(free)} is free. Ask for fewer (--workers)."
        )
    with ExitStack() as stack:
        stack.enter_context(before_exit(_kill_workers))
        settings = {
            **private_settings(),
            "temporary-directory": str(scratch),
            # With a fixed threshold, malloc maps and clears fresh pages for every block.
            "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
            "distributed.worker.profile.enabled": False,
            # Dask gives up on a killed worker whose replacement takes 15 s to start, as it may on a busy node.
            "distributed.deploy.lost-worker-timeout": "10m",
        }
        stack.enter_context(dask.config.set(settings))
        common = {"host": HOST, "protocol": "tls", "dashboard": False, "dashboard_address": f"{HOST}:0"}
        # The plan bounds memory. Dask's own limit would pause or kill a worker that keeps to it.
        each = {"nthreads": max(1, available_cores() // count), "memory_limit": 0, "silence_logs": logging.CRITICAL}
        workers = {
            number: {"cls": Nanny, "options": {**common, **each, "env": environment}}
            for number, environment in enumerate(worker_environments(count, device))
        }
        scheduler = {"cls": Scheduler, "options": {**common, "port": 0}}
        with _deaf_children():
            cluster = stack.enter_context(SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL))
        yield stack.enter_context(Client(cluster, set_as_default=False, direct_to_workers=True))


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Block signals for the workers that start within, so that the driver answers a signal to the whole job."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    signals = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    # Started here, since starting it unblocks signals; and muted, or it reports the semaphores of killed workers.
    sys.warnoptions.append(muted := "ignore:resource_tracker")  # a child interpreter inherits these
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.remove(muted)
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _kill_workers() -> None:
    for process in multiprocessing.active_children():
        process.kill()
