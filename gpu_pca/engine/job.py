"""The resources of one run over a source: its device, its cache and its runner."""

import secrets
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from gpu_pca.backends.cpu import cpu_hardware
from gpu_pca.backends.selection import select_backend
from gpu_pca.engine.pacing import Machine
from gpu_pca.errors import InputError
from gpu_pca.leftovers import temporary
from gpu_pca.options import Options
from gpu_pca.passes.runner import Pacing, Runner
from gpu_pca.progress import Progress
from gpu_pca.resources import available_memory, available_threads
from gpu_pca.sizes import MIB
from gpu_pca.sources.base import Source
from gpu_pca.sources.cache import CachedSource, Store

# Of the free memory, so that a job does not drive the machine to its very edge.
MEMORY_SHARE = 0.9
PIECE_BYTES = 16 * MIB


class Job:
    """Use it in a `with` block, which frees buffers and scratch files. `flops` is a guess, to choose a device."""

    def __init__(self, source: Source, options: Options, progress: Progress, flops: float) -> None:
        self.source, self.options, self.progress = source, options, progress
        threads, free = available_threads(), int(MEMORY_SHARE * available_memory())
        cpu_seconds = flops / cpu_hardware(threads).single_rate
        self.backend = select_backend(options.device, threads, options.device_memory_limit, source.gpu, cpu_seconds)
        self._scratch = Path(tempfile.gettempdir())
        scratch_bytes = int(MEMORY_SHARE * shutil.disk_usage(self._scratch).free)
        self.machine = Machine(self.backend.hardware, threads, options.memory_limit or free, free, scratch_bytes)
        self.runner: Runner | None = None
        self.cache: CachedSource | None = None
        self._files, self._device = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._files:
            self._device.close()
        if isinstance(error, MemoryError):
            raise InputError(
                f"Out of memory on {self.machine.hardware.device} ({error}). Set a lower memory_limit or "
                "device_memory_limit, so that the job takes smaller blocks."
            ) from error

    def pace(self, pacing: Pacing, source: Source | None = None) -> Runner:
        """The runner, set to `pacing`. Under an unchanged one, a GPU keeps the blocks it holds."""
        runner, source = self.runner, source or self.source
        if runner is None or runner.pacing != pacing or runner.source is not source:
            self._device.close()
            self._device.enter_context(self.backend.job(pacing.allowance))
        if runner is None:
            runner = self.runner = Runner(source, self.backend, pacing, self.progress)
        runner.source, runner.pacing = source, pacing
        return runner

    def keep_rows(self, memory_bytes: int, block_rows: int) -> CachedSource:
        """From now on, keep decoded rows: in memory up to `memory_bytes`, and the rest in scratch files."""
        source = self.source
        folder = self._files.enter_context(temporary(self._scratch / f"gpu-pca-{secrets.token_hex(8)}"))
        store = Store(source.n_features, source.dtype, memory_bytes, folder)
        piece_rows = max(1, min(block_rows, PIECE_BYTES // source.row_bytes))
        self.source = self.cache = CachedSource(source, piece_rows, store)
        return self.cache

    def set_aside(self, host_bytes: int) -> None:
        """Later plans have this much less memory."""
        machine = self.machine
        limit, free = machine.memory_limit - host_bytes, machine.free_memory - host_bytes
        self.machine = replace(machine, memory_limit=limit, free_memory=free)

    def halve_device_memory(self) -> None:
        hardware = self.machine.hardware
        self.machine = replace(self.machine, hardware=replace(hardware, memory=(hardware.memory or 0) // 2))
        self._device.close()
