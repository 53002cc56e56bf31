"""The resources of one run over a source: its device or cluster, its cache, its checkpoints and its executor."""

import math
import shutil
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from gpu_pca.arrays import Array
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.backends.selection import other_gpus, select_backend, takes_time_to_start
from gpu_pca.backends.threads import blas_limit, blas_threads
from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.core.options import Options
from gpu_pca.errors import InputError, advice
from gpu_pca.io.cache import PIECE_BYTES, CachedSource, RowCache, WorkerCache
from gpu_pca.io.fetch.urls import local
from gpu_pca.io.source import Source
from gpu_pca.planner.plan import Driver, Machine
from gpu_pca.prefetch import prefetch
from gpu_pca.reductions.base import CountPass
from gpu_pca.runtime.cluster.clients import LocalWorkers, find_client, joined_cluster
from gpu_pca.runtime.cluster.inventory import Requirements, landmarks
from gpu_pca.runtime.executor import CardsExecutor, Executor, ThreadExecutor
from gpu_pca.runtime.journal import Identity, Journal
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.resources import available_memory, available_threads
from gpu_pca.runtime.runner import PassLog, Runner
from gpu_pca.runtime.segments import Schedule
from gpu_pca.sizes import MIB

if TYPE_CHECKING:
    from gpu_pca.runtime.cluster.session import Cluster

# Of the free memory, so that a job does not drive the machine to its very edge.
MEMORY_SHARE = 0.9
# While a GPU starts, rows are decoded into up to this share of the memory, in pieces that suit any plan.
HEAD_START_SHARE = 0.25
HEAD_START_PIECE_BYTES = 4 * MIB
# However much is free, a thread takes no more than this in order to decode beside the others.
MOST_DECODER_BYTES = 1024 * MIB


class Job:
    """Use it in a `with` block, which frees buffers and scratch files. `flops` is a guess, to choose a device.

    A job that `may_keep_rows` begins to decode them while its GPU starts. By default it has all the `threads` that are
    available.
    """

    def __init__(
        self,
        source: Source,
        options: Options,
        progress: Progress,
        flops: float,
        may_keep_rows: bool = False,
        threads: int = 0,
    ) -> None:
        self.source = self.given_source = source
        self.options, self.progress = options, progress
        self.log = PassLog()
        self.executor: Executor | None = None  # of the latest pass
        self.cache: CachedSource | None = None
        self.cluster: Cluster | None = None
        self.journal: Journal | None = None
        self.own_scores: Array | None = None  # of the source, where its fit gave them without a pass
        self.worker_notes: list[str] = []  # what workers have found in the files that they read
        self._scratch = scratch_path(options.checkpoint)
        self._running = ExitStack()
        threads, free = threads or available_threads(), int(MEMORY_SHARE * available_memory())
        cpu_seconds = flops / cpu_hardware(threads).single_rate
        cluster = find_client(options.client, source, options.device)
        cards = cluster.own_cards(source, options.device) if isinstance(cluster, LocalWorkers) else 0
        # On a cluster, the driver solves on its CPU.
        device = "cpu" if cluster is not None and cards < 2 else options.device
        self.head_start: CachedSource | None = None
        with ExitStack() as starting:
            if may_keep_rows and options.checkpoint is None and takes_time_to_start(device, cpu_seconds):
                self._decode_meanwhile(starting, threads, min(options.memory_limit or free, free))
            self.backend = select_backend(
                device, threads, options.device_memory_limit, source.access.gpu, cpu_seconds, progress.say
            )
            self.backends = [self.backend]  # one for each GPU that this process uses
            if cards > 1 and self.backend.hardware.is_gpu:
                self.backends += other_gpus(self.backend, cards, device, options.device_memory_limit)
                cluster = None
        if not self.backend.hardware.is_gpu:
            self.head_start = None
        hardware = min((one.hardware for one in self.backends), key=lambda own: own.memory or 0)
        hardware, free = hardware.sharing(free)
        scratch_bytes = int(MEMORY_SHARE * shutil.disk_usage(self._scratch.parent).free)
        limit, segmented = options.memory_limit or free, options.checkpoint is not None
        hardware = replace(hardware, device=self.backend.hardware.device)
        self.machine = Machine(hardware, threads, limit, free, scratch_bytes, segmented, cards=len(self.backends))
        with ExitStack() as stack:
            if (blas_threads() or 0) > threads:  # BLAS knows of neither a quota nor Slurm
                stack.enter_context(blas_limit(threads))
            if cluster is not None:
                self._join(cluster, stack, cpu_seconds)
            elif threads > 1 and source.access.sequential and not self.head_start:
                self.source = source.for_tasks(None, min(min(limit, free) // (4 * threads), MOST_DECODER_BYTES))
            stack.callback(self._stop_executor)
            self._held = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._held.__exit__(kind, error, trace)
        if isinstance(error, MemoryError):
            raise InputError(
                f"Out of memory on {self.machine.hardware.device} ({error}). "
                + advice("Set a lower {memory_limit} or {device_memory_limit}, so that the job takes smaller blocks.")
            ) from error

    def _decode_meanwhile(self, stack: ExitStack, threads: int, memory: int) -> None:
        """Decode the first rows until the stack is closed. A fault ends that quietly, since a pass will meet it too."""
        source, access = self.source, self.source.access
        is_plain = not (access.once or access.is_remote) and access.gpu is None and access.dask_array is None
        if not access.costly or not is_plain or (access.sequential and not source.schema.is_image):
            return
        budget = int(HEAD_START_SHARE * memory)
        readers = min(threads, budget // (access.read_overhead + 4 * max(HEAD_START_PIECE_BYTES, source.row_bytes)))
        if not readers or source.schema.density is not None:
            return
        cache = RowCache(source.n_features, source.dtype, self._scratch, memory)
        self.head_start = cached = CachedSource(source, cache, HEAD_START_PIECE_BYTES // source.row_bytes)
        stop = threading.Event()

        def decode() -> None:
            pieces = takewhile(
                lambda _: not stop.is_set() and cache.used_bytes < budget, cached.blocks(cached.piece_rows)
            )
            with suppress(Exception):
                deque(prefetch(lambda piece: piece.read(), pieces, readers), maxlen=0)

        thread = threading.Thread(target=decode, name="gpu-pca-head-start")
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)

    def _join(self, given: Any, stack: ExitStack, cpu_seconds: float) -> None:
        """Join a cluster. From now on, `machine` describes a worker, and `source` is as workers read it."""
        options, own = self.options, self.machine
        files = landmarks(local(self.source.access.placement.files))
        required = Requirements(files, options.device, options.device_memory_limit, cpu_seconds)
        cluster = self.cluster = stack.enter_context(joined_cluster(given, required, self._scratch, self.progress))
        inventory, free = cluster.inventory, int(MEMORY_SHARE * cluster.inventory.free_memory)
        hardware, free = inventory.hardware.sharing(free)
        limit = options.memory_limit or free
        cluster.task_bytes = min(limit, free) // (8 * inventory.threads)
        self.source = self.given_source.for_tasks(cluster.client, decoder_bytes=4 * cluster.task_bytes)
        if self.source.access.placement.streams and not cluster.can_require(
            landmarks(local(self.source.access.placement.files))
        ):
            self.source = self.given_source.for_tasks(cluster.client, decoder_bytes=0)  # the driver decodes them all
        reading = cluster.placement = self.source.access.placement
        driver_bytes = min(own.memory_limit, own.free_memory // 2 if inventory.neighbours else own.free_memory)
        cluster.driver_bytes = driver_bytes // 4 if reading.through_driver else 0
        driver = Driver(own.hardware, driver_bytes - cluster.driver_bytes, inventory.workers, reading.holds_rows)
        scratch_bytes = (
            own.scratch_bytes if cluster.uses_driver_scratch else int(MEMORY_SHARE * inventory.scratch_bytes)
        )
        self.machine = Machine(hardware, inventory.threads, limit, free, scratch_bytes, True, driver)
        self.backend.notes += inventory.notes
        if reading.through_driver and self.source.access.files:
            self.backend.notes.append(
                f"Workers could not read {self.source.name} in parts, so the driver read it and sent them the rows. "
                "They read .npy, zarr, HDF5, Parquet and image files themselves, and CSV or compressed files where "
                "there are several that they all can see."
            )

    def open_journal(self, folder: Path, identity: Identity) -> Journal:
        journal = Journal(folder, self.options.checkpoint_every, identity, self._scratch, self.progress)
        self._held.enter_context(journal.opened())
        self.journal = journal
        return journal

    def record(self) -> dict[str, Any]:
        """What this run had and used, beyond what a model keeps."""
        cluster, journal = self.cluster, self.journal
        return {
            "threads": self.machine.threads,
            "memory_limit": self.machine.memory_limit,
            "workers": max(cluster.most_workers, cluster.inventory.workers) if cluster else self.machine.own_workers,
            "worker_peak_memory": cluster.peak_memory if cluster else 0,
            "received_bytes": cluster.received_bytes if cluster else 0,
            "checkpoint": str(journal.folder.path) if journal else None,
            "checkpoint_seconds": journal.seconds if journal else 0.0,
        }

    def runner(self, schedule: Schedule, source: Source | None = None, planned: str = "") -> Runner:
        """Return a runner for the job's source, or a wrapper of it. A GPU keeps its blocks under one schedule."""
        source = source or self.source
        self.head_start = None  # the plan has no memory for it
        if self.executor is None or self.executor.schedule != schedule or self.executor.source is not source:
            self._stop_executor()
            # The cards share the threads that read.
            ahead = -(-schedule.allowance.read_ahead // len(self.backends))
            for backend in self.backends:
                self._running.enter_context(backend.job(replace(schedule.allowance, read_ahead=ahead)))
            self.executor = self._running.enter_context(self._new_executor(source, schedule))
        return Runner(self.executor, self.log, self.progress, self.journal, planned)

    def _new_executor(self, source: Source, schedule: Schedule) -> Executor:
        if len(self.backends) > 1:
            return CardsExecutor(source, self.backends, schedule)
        if self.cluster is None:
            return ThreadExecutor(source, self.backend, schedule)
        from gpu_pca.runtime.cluster.executor import ClusterExecutor
        from gpu_pca.runtime.cluster.kept_rows import read_streams

        if any(file.listing is None for file in self.cluster.placement.streams):
            began = time.perf_counter()
            self.worker_notes = read_streams(self.cluster, source, schedule, PIECE_BYTES)
            self.backend.notes += self.worker_notes
            self.log.seconds["reading the files"] = time.perf_counter() - began
        return ClusterExecutor(self.cluster, source, self.backend, schedule)

    def keep_rows(self, memory_bytes: int, block_rows: int) -> None:
        """From now on, keep decoded rows: in memory up to `memory_bytes`, and the rest in scratch files."""
        source = self.source
        cache: RowCache | None = None
        if self.cluster is None:
            folder = self._held.enter_context(temporary(self._scratch))
            self.reserve(memory_bytes)
            if self._takes_up_head_start(memory_bytes, block_rows):
                return
            cache = RowCache(source.n_features, source.dtype, folder, memory_bytes)
        elif not self.cluster.uses_driver_scratch:
            self.cluster.keeps_rows = True
            cache = WorkerCache(source.n_features, source.dtype)
        elif self.machine.scratch_bytes:
            cache = RowCache(
                source.n_features, source.dtype, self._scratch, shared=self.cluster.inventory.shares_scratch
            )
        # No task of this process will read a cluster's rows, or those that a resumed pass goes past.
        saved = self.journal and self.journal.unfinished
        unread_rows = math.inf if self.cluster else saved.position.done if saved else 0
        self.source = self.cache = CachedSource(source, cache, block_rows, unread_rows)

    def _takes_up_head_start(self, memory_bytes: int, block_rows: int) -> bool:
        cached, self.head_start = self.head_start, None
        if cached is None or cached.cache is None or cached.cache.used_bytes > memory_bytes:
            return False
        if min(cached.piece_rows, cached.estimated_rows) > block_rows:
            return False
        cached.cache.memory_bytes = memory_bytes
        cached.pieces = None  # so that a pass checks that the files have not changed
        self.source = self.cache = cached
        return True

    def fill_cache(self, schedule: Schedule) -> None:
        """Read every row, after which their number is known and they can be read by columns."""
        assert self.cache is not None
        self.cache.completed(self.runner(schedule).reduce_aside(CountPass()).rows)
        if self.cluster is None and (cache := self.cache.cache):
            self.reserve(cache.used_bytes - cache.memory_bytes)  # gives back what the rows did not take
            cache.memory_bytes = cache.used_bytes

    def reserve(self, host_bytes: int) -> None:
        """Later plans have this much less memory."""
        self.machine = self.machine.reserving(host_bytes)

    def halve_device_memory(self) -> None:
        self.machine = self.machine.with_half_the_gpu()
        self._stop_executor()

    def _stop_executor(self) -> None:
        self.executor = None
        self._running.close()
