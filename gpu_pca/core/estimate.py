"""What a whole command will take: its memory by the plan, and its time and outputs by a timed sample of its rows."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import NamedTuple

import numpy as np
import psutil

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, result_dtype
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.backends.cpu.native import NativeBackend
from gpu_pca.backends.threads import blas_limit
from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.core.job import Job
from gpu_pca.core.transform import BATCH_BYTES
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.outputs.rows import open_rows
from gpu_pca.io.source import Source
from gpu_pca.planner.memory import Reading, fitting_beside
from gpu_pca.planner.passes import scoring_cost, with_filling
from gpu_pca.planner.plan import Plan
from gpu_pca.planner.planner import Planner
from gpu_pca.runtime.progress import format_duration
from gpu_pca.runtime.resources import resident_memory
from gpu_pca.sizes import MIB, format_size

SAMPLE_SECONDS = 0.25
SAMPLE_VALUES = 1 << 19  # of scores, which are written and deleted

# What neither a plan nor a sample shows. Times are those of a core that multiplies as fast as the planner assumes.
INTERPRETER_SECONDS, PAGE_SECONDS, FILE_SECONDS, WORKERS_SECONDS = 0.2, 1.5, 0.005, 1.0
SAVED_BYTES_PER_SECOND, RANKED_ROWS_PER_SECOND = 7e8, 2e5
PAGE_BYTES, PAGE_BYTES_PER_PICTURE = 2 * MIB, 1000
# Memory: for code that is paged in as it first runs, Arrow in a worker, the ranking, the page, and each writer.
CODE_BYTES, ARROW_BYTES, RANKING_BYTES, DRAWING_BYTES = (size * MIB for size in (8, 72, 32, 56))
WRITER_BYTES = {".csv": 24 * MIB, ".parquet": 56 * MIB}
MARGIN = 1.08


class Estimate(NamedTuple):
    seconds: float
    peak_memory: int
    output_bytes: int

    @classmethod
    def of_start_up(cls, began: float) -> "Estimate":
        """Return what a command has taken so far. It `began` at this `time.perf_counter`."""
        return cls(INTERPRETER_SECONDS + time.perf_counter() - began, resident_memory() + CODE_BYTES, 0)

    def __str__(self) -> str:
        return (
            f"Estimate for the whole command: about {format_duration(self.seconds)}, up to "
            f"{format_size(self.peak_memory)} of memory, and {format_size(self.output_bytes)} of output"
        )


@dataclass(frozen=True)
class Outputs:
    """The files that a command writes beside a model."""

    scores: Location | None = None
    list_column: str | None = None
    diagnostics: Location | None = None
    report: Location | None = None

    @property
    def table_bytes(self) -> int:
        """The memory of the writers of tables."""
        return sum(WRITER_BYTES.get(path.suffix.lower(), 0) for path in (self.scores, self.diagnostics) if path)

    @property
    def rankings(self) -> int:
        """The number of passes that rank the rows."""
        return bool(self.diagnostics) + bool(self.report)

    @property
    def passes(self) -> int:
        """The number of passes for scores. One that ranks the rows writes their scores too."""
        return self.rankings or bool(self.scores)


class ModelSize(NamedTuple):
    """The shape of a model and of its scores."""

    n_components: int
    width: int  # of a row of scores
    dtype: DType  # of the scores
    has_gaps: bool
    new_bytes: int = 0  # the model's memory, if it is still to be made
    saved_bytes: int = 0

    @classmethod
    def planned(cls, planner: Planner, is_saved: bool) -> "ModelSize":
        problem, settings = planner.problem, planner.settings
        own = result_dtype(problem.dtype)
        dtype = np.dtype(settings.dtype or own)
        beside = problem.d * (24 + 8 * problem.d * bool(settings.keep_sums))
        held = beside + problem.d * problem.k * own.itemsize
        saved = held if dtype == DOUBLE else beside + problem.d * problem.k * SINGLE.itemsize
        width = problem.d if settings.whiten == "zca" else problem.k
        return cls(problem.k, width, dtype, settings.expects_gaps(problem.dtype), held, saved * is_saved)


class Estimator:
    """Sizes a job that is open and has read nothing yet. `began` is when its command did, by `time.perf_counter`."""

    def __init__(self, job: Job, result: ModelSize, outputs: Outputs, began: float) -> None:
        self.job, self.result, self.outputs, self.began = job, result, outputs, began
        if outputs.table_bytes:  # Arrow is loaded now, so that its memory is counted
            import_module("gpu_pca.io.outputs.tables")
        self.idle_bytes = resident_memory() + CODE_BYTES
        self.processes = 1  # those on this machine that work on the rows
        if job.cluster:
            self.processes = job.cluster.inventory.neighbours
            self.idle_bytes += self.processes * (CODE_BYTES + ARROW_BYTES * ("pyarrow" in sys.modules))
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    self.idle_bytes += child.memory_info().rss

    def peak_memory(self, plan: Plan | None = None, at_once: int = 1) -> int:
        """Return the most that the job's processes on this machine hold together, with the `plan` of any fit."""
        outputs = self.outputs
        scoring = self._scoring_bytes(is_kept=plan is not None and plan.cache == "memory")
        working = at_once * (self.processes * scoring + outputs.table_bytes)
        working += 6 * BATCH_BYTES * (self.result.width > self.result.n_components and bool(outputs.scores))  # for ZCA
        working += RANKING_BYTES * bool(outputs.rankings) + DRAWING_BYTES * bool(outputs.report)
        if plan:
            kept = min(plan.cache_bytes, plan.host_bytes)
            working = max(self.processes * plan.host_bytes + plan.driver_bytes, kept + working)
        return int(MARGIN * (self.idle_bytes + self.job.machine.reserved + working + self.result.new_bytes))

    def _scoring_bytes(self, is_kept: bool) -> int:
        source, machine, outputs, k = self.job.source, self.job.machine, self.outputs, self.result.n_components
        if not outputs.passes:
            return 0
        cost = scoring_cost(source, machine, k, DOUBLE, self._working_dtype, bool(outputs.rankings))
        cost = with_filling(cost, source, k) if self.result.has_gaps else cost
        limit, reading = machine.usable_memory, Reading.by_rows(source, machine)
        reading = replace(reading, views=True, costly=False, overhead=0) if is_kept else reading
        footprint = fitting_beside(cost, reading, machine, limit, limit)[0]
        if not (cost.shareable and isinstance(self.job.backend, NativeBackend)):
            return footprint.host_bytes
        # The kernels need no work buffer, so of the room for those only the scores take any.
        allowance = footprint.schedule.allowance
        room = allowance.work_bytes * (allowance.tasks * cost.work_copies if allowance.tasks > 1 else 1)
        return footprint.host_bytes - max(0, room - source.estimated_rows * cost.score_line_bytes)

    @property
    def _working_dtype(self) -> DType:
        return DOUBLE if self.outputs.rankings or self.job.source.dtype.itemsize > 4 else SINGLE

    def estimate(self, plan: Plan | None = None, files: int = 0, scale: float = 1.0, at_once: int = 1) -> Estimate:
        """Time a sample.

        The job's source may stand for so many `files`, which hold `scale` times its rows and are scored `at_once`.
        """
        job, result, outputs = self.job, self.result, self.outputs
        start_up, memory = Estimate.of_start_up(self.began).seconds, self.peak_memory(plan, at_once)
        source, hardware, pace = job.given_source, job.machine.hardware, _pace()
        rows, workers = scale * source.estimated_rows, job.cluster.inventory.workers if job.cluster else at_once

        read_seconds, labels = _read_sample(source, max(1, SAMPLE_VALUES // result.width))
        reads = 1 if plan and plan.cache != "none" else outputs.passes + (plan.cost.passes if plan else 0)
        reading = reads * rows * read_seconds / (workers * (1 if job.source.access.sequential else job.machine.threads))

        rate = hardware.double_rate if self._working_dtype == DOUBLE else hardware.single_rate
        values = rows * source.n_features * (source.schema.density or 1)
        scoring = outputs.passes * 2 * values * (result.n_components + 16) / (rate * workers)
        arithmetic = (scoring + (plan.seconds if plan else 0)) * (1 if hardware.is_gpu else pace)

        written = np.array([pace * result.saved_bytes / SAVED_BYTES_PER_SECOND, result.saved_bytes])
        diagnosed = (
            result._replace(width=6, dtype=DOUBLE),
            replace(outputs, scores=outputs.diagnostics, list_column=None),
        )
        for shape, file in ((result, outputs), diagnosed):
            if file.scores:
                for_file, for_row = _write_sample(source, labels, shape, file.scores.suffix, file.list_column)
                written += max(1, files) * for_file + rows * for_row
        if outputs.report:
            written += (
                pace * PAGE_SECONDS,
                PAGE_BYTES + min(4 * MIB, PAGE_BYTES_PER_PICTURE * rows * source.schema.is_image),
            )
        writing = (written[0] + pace * files * FILE_SECONDS) / (workers if files else 1)

        rest = pace * (outputs.rankings * rows / RANKED_ROWS_PER_SECOND + WORKERS_SECONDS * bool(job.cluster))
        return Estimate(float(start_up + reading + arithmetic + writing + rest), memory, int(written[1]))


def _pace() -> float:
    """Return how many times as long as the planner assumes a core of this machine takes for a product."""
    order, times = 768, []
    left, right = np.ones((2, order, order), SINGLE)
    with blas_limit(1):
        for _ in range(3):
            began = time.perf_counter()
            np.matmul(left, right)
            times.append(time.perf_counter() - began)
    return min(times) * cpu_hardware(1).single_rate / (2 * order**3)


def _read_sample(source: Source, most_labels: int) -> tuple[float, dict[str, list[str]]]:
    """Read the first rows for a short while. Return the seconds for each, and the labels of some."""
    labels: dict[str, list[str]] = {name: [] for name in source.schema.label_names}
    rows, began = 0, time.perf_counter()
    row_bytes = source.row_bytes * (source.schema.density or 1)
    for block in source.blocks(max(1, min(int(2 * MIB / row_bytes), source.estimated_rows // 64))):
        batch = block.read()
        for name, texts in labels.items():
            texts += batch.labels[name][: most_labels - len(texts)]
        rows += block.size
        if time.perf_counter() - began > SAMPLE_SECONDS:
            break
    return (time.perf_counter() - began) / max(1, rows), labels


def _write_sample(
    source: Source, labels: dict[str, list[str]], result: ModelSize, suffix: str, list_column: str | None
) -> tuple[Array, Array]:
    """Write random numbers beside the labels. Return the seconds and the bytes: for a file, and for each row."""
    count = max(1, min([source.estimated_rows, SAMPLE_VALUES // result.width, *map(len, labels.values())]))
    names, types = [f"PC{number}" for number in range(1, result.width + 1)], source.schema.label_types
    values = np.random.default_rng(0).standard_normal((count, result.width))
    measures: list[Array] = []
    with temporary(scratch_path()) as folder:
        folder.mkdir(mode=0o700)
        for rows in (1, 1, count):  # the first only loads the writer
            began, path = time.perf_counter(), folder / f"{len(measures)}{suffix}"
            with open_rows(path, names, result.dtype, [*labels], label_types=types, list_column=list_column) as writer:
                writer.write(values[:rows], {name: (texts or [""])[:rows] for name, texts in labels.items()})
            measures.append(np.array([time.perf_counter() - began, path.stat().st_size]))
    _, one, many = measures
    for_row = np.maximum(many - one, 0) / max(1, count - 1)
    return one - for_row, for_row
