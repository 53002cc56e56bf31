"""The resources that a plan may use, what the planner decides, and how that is told to the user."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpu_pca.backends.base import Hardware
from gpu_pca.errors import advice
from gpu_pca.io.source import Source
from gpu_pca.runtime.segments import Schedule
from gpu_pca.sizes import format_size
from gpu_pca.solvers.base import Solver
from gpu_pca.solvers.cost import Cost

# Where decoded rows are kept between passes.
Cache = Literal["none", "memory", "scratch"]
_CACHE_TEXT = {"none": "", "memory": "; decoded rows kept in memory", "scratch": "; decoded rows kept in TMPDIR"}


@dataclass(frozen=True)
class Driver:
    """The process that sends a cluster its tasks."""

    hardware: Hardware
    memory: int
    workers: int
    sends_rows: bool = False  # they reach a worker with each task, so there is no use in its keeping them


@dataclass(frozen=True)
class Machine:
    hardware: Hardware
    threads: int
    memory_limit: int  # the user's, or else the same as `free_memory`
    free_memory: int
    scratch_bytes: int
    # Passes are cut into many tasks even where one would do, for a checkpoint or a cluster.
    segmented: bool = False
    # On a cluster. The other fields then describe one worker.
    driver: Driver | None = None
    reserved: int = 0  # bytes that have been taken off both `memory_limit` and `free_memory`
    cards: int = 1  # GPUs like `hardware`, which this process uses side by side

    @property
    def own_workers(self) -> int:
        """The workers that are threads of this process, with a GPU each."""
        return self.cards if self.cards > 1 else 0

    @property
    def usable_memory(self) -> int:
        return min(self.memory_limit, self.free_memory)

    def holds(self, source: Source) -> bool:
        """Whether the rows are on the GPU that does the work."""
        return self.hardware.device == f"cuda:{source.access.gpu}"

    def reserving(self, size: int) -> "Machine":
        """What is left when this process holds so many bytes for something else."""
        if self.driver:
            return replace(self, driver=replace(self.driver, memory=self.driver.memory - size))
        limit, free = self.memory_limit - size, self.free_memory - size
        return replace(self, memory_limit=limit, free_memory=free, reserved=self.reserved + size)

    def with_half_the_gpu(self) -> "Machine":
        """Return the machine with half the GPU's memory, for when another program has taken some."""
        return replace(self, hardware=replace(self.hardware, memory=(self.hardware.memory or 0) // 2))

    def limit_text(self) -> str:
        size = format_size(self.usable_memory + self.reserved)
        is_set = self.memory_limit < self.free_memory
        return advice("{memory_limit} is {}", size) if is_set else f"only {size} is free"


@dataclass(frozen=True)
class Plan:
    solver: Solver
    double: bool
    cost: Cost
    seconds: float
    schedule: Schedule
    device: str
    cache: Cache
    cache_bytes: int  # of host memory
    host_bytes: int
    device_bytes: int
    solve_bytes: int  # what the solver may take for its own arrays
    spare_host_bytes: int
    kernels: str = ""
    reason: str = ""
    # On a cluster. The blocks and the memory above are then each worker's.
    workers: int = 0
    driver_bytes: int = 0
    own_workers: int = 0  # in this process, with a GPU each

    @property
    def step_seconds(self) -> float:
        """The time of one more step of an iteration."""
        return self.cost.step_seconds * self.seconds / self.cost.seconds

    @property
    def copy_bytes(self) -> int:
        """Room beside the solver for a checkpoint's copy of the sums."""
        if self.workers or self.device_bytes:  # the solver may take all that is spare, and seldom takes most of it
            return (self.solve_bytes - self.cost.solve_bytes) // 8
        return self.spare_host_bytes

    def passes_text(self, done: int = 0) -> str:
        return f"{'about ' if self.solver.iterative or self.solver.rough else ''}{done + self.cost.passes}"

    def to_json(self, peak_memory: int = 0) -> dict[str, Any]:
        return {
            "solver": self.solver.name,
            "device": self.device,
            "passes": self.cost.passes,
            "memory": self.host_bytes,
            "device_memory": self.device_bytes,
            "workers": self.workers or self.own_workers,
            "plan": self.describe(peak_memory),
        }

    def describe(self, peak_memory: int = 0) -> str:
        """Word the plan. `peak_memory` is that of the whole command, where it is known."""
        cost, block, allowance = self.cost, self.schedule.block, self.schedule.allowance
        passes = f"{self.passes_text()} {'pass' if cost.passes == 1 else 'passes'}"
        arithmetic = "exact integer sums" if cost.exact else "double precision" if self.double else "single precision"
        rough = f"float16 sums refined in {arithmetic}"
        if self.device == "cpu":
            rough = f"16-bit sums, refined in {arithmetic} if need be"
        arithmetic = rough if self.solver.rough else arithmetic
        blocks = f"panels of {block:,} columns" if cost.by_columns else f"{block:,} rows"
        threads, memory = _counted(allowance.threads, "thread"), format_size(self.host_bytes)
        if self.device_bytes:
            memory += f", and {format_size(self.device_bytes)} on {'each' if self.own_workers else 'the'} GPU"
        if self.own_workers:
            threads += f", which serve {self.own_workers} workers with a GPU each"
        if self.workers:
            threads += f" in each of {_counted(self.workers, 'worker')}"
            memory += f" in each worker, and {format_size(self.driver_bytes)} in the driver"
        if peak_memory:
            memory = f"{format_size(peak_memory)} for the whole command; the fit's passes take {memory}"
        kernels = f"\n  kernels: {self.kernels}" if self.kernels else ""
        return (
            f"Plan: {self.solver.name} on {self.device}, {arithmetic}, {passes}\n"
            f"  why: {self.reason}\n"
            f"  blocks: {blocks}, {allowance.tasks} at a time, on {threads}{kernels}\n"
            f"  memory: {memory}{_CACHE_TEXT[self.cache]}"
        )


@dataclass(frozen=True)
class Refusal:
    """Why a solver cannot run. The two texts read on from its name."""

    solver: Solver
    shortage: str
    remedy: str
    needed: float = math.inf  # bytes
    of_host_memory: bool = False  # what falls short is this process's own memory

    def __str__(self) -> str:
        return self.message

    @property
    def message(self) -> str:
        return self.shortage + ". " + self.remedy


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
