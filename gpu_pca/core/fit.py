"""A fit: plan, solve, plan again if the solver needs that, and finalize."""

import operator
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from gpu_pca.arrays import Array
from gpu_pca.backends.cpu.backend import SHARED_SIZE
from gpu_pca.core.accumulator import Accumulator
from gpu_pca.core.features import open_like
from gpu_pca.core.finalize import conditioning_warning, finalize, rows_hold_more
from gpu_pca.core.job import Job
from gpu_pca.core.missing import GappyFit
from gpu_pca.core.model import Model
from gpu_pca.core.model_file import save_model
from gpu_pca.core.options import Options
from gpu_pca.core.resuming import begin_attempt, recover, resumed_plan, rewound_plan
from gpu_pca.core.short_fit import ShortFit, short_fit
from gpu_pca.io.aligned import aligned_to_rows
from gpu_pca.io.marks import refuse_held
from gpu_pca.io.opening import as_source, open_inputs
from gpu_pca.io.options import AS_STORED, ReadOptions
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import LocatedSource, checked_weights, weighted
from gpu_pca.planner.passes import reading_schedule
from gpu_pca.planner.plan import Plan
from gpu_pca.planner.planner import Planner
from gpu_pca.reductions.base import array_bytes
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.segments import Schedule
from gpu_pca.sizes import MIB
from gpu_pca.solvers.base import Attempt, Need, Remedy, Solution
from gpu_pca.solvers.columns import check_count, check_rows

MAX_MEMORY_RETRIES = 4
# A shorter solve gains less from BLAS's threads than the next pass loses to them, as they spin on its cores.
SHORT_SOLVE_SECONDS = 0.02
MOST_PIECE_SCORE_BYTES = 4 * MIB


class Fit:
    """The one entry for a fit. Making it opens the data, and a `with` block holds its `job`, in which it is `run`.

    `data` is anything that `PCA.fit` takes or, with `reading` for the keywords of `open_data`, a list of inputs.
    `later_reads` is the number of passes for scores that the caller will ask of the same job. With `earlier`, the data
    is read as those rows were, and the result is the model of both.
    """

    job: Job

    def __init__(
        self,
        data: Any,
        options: Options,
        progress: Progress,
        sample_weight: Any = None,
        later_reads: int = 0,
        earlier: Accumulator | None = None,
        reading: dict[str, Any] | None = None,
    ) -> None:
        self.source = _opened(data, options, earlier, reading)
        self.options = options.for_features(self.source.schema)
        self.progress = progress
        self.sample_weight = aligned_to_rows(sample_weight, "sample_weight", data, self.source)
        self.later_reads = later_reads
        self.earlier = earlier
        self.statistics = earlier.statistics if earlier else None
        self.weights: Array | None = None
        self.notes = list(self.source.schema.notes)
        self._memory_retries = 0
        self._planner: tuple[tuple[object, ...], Planner] | None = None
        if earlier:
            earlier.check_settings(self.options)
            refuse_held(self.source, earlier.outline.input_marks)

    def run_short(self) -> ShortFit | None:
        """Fit with no job, if the rows are few and nothing is to be told meanwhile. Otherwise `run` is needed."""
        is_plain = self.sample_weight is None and not self.earlier and not self.progress.verbose
        return short_fit(self.source, self.options) if is_plain else None

    def locate_rows(self) -> None:
        """Label each row with its input and its line, for the passes that follow the fit."""
        self.source = LocatedSource(self.source)

    def __enter__(self) -> Self:
        n, d, wanted = self.source.estimated_rows, self.source.n_features, self.options.n_components
        width = 30 * (wanted + 10) if isinstance(wanted, int) else d
        flops = float(n) * d * (min(n, d, width) + 100)
        with ExitStack() as stack:
            job = Job(self.source, self.options, self.progress, flops, may_keep_rows=True)
            self.job = stack.enter_context(job)
            job.reserve(array_bytes(self.statistics))
            self.gaps = GappyFit(job, bool(self.earlier)) if self.options.expects_gaps(job.source.dtype) else None
            self._check_shape()
            stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self.job.__exit__(*failure)

    @property
    def planner(self) -> Planner:
        """Return the one planner, or a new one once rows are kept, counted or weighed, or memory is set aside."""
        job = self.job
        facts = job.source.schema, job.source.access, job.machine, self.weights
        if self._planner is None or any(map(operator.is_not, facts, self._planner[0])):
            weight = None if self.weights is None else float(self.weights.sum())
            planner = Planner(job.source, self.options, job.machine, weight, self.later_reads, self.statistics)
            self._planner = facts, planner
        return self._planner[1]

    def run(self, peak_memory: Callable[[Plan], int] | None = None) -> Model:
        """Find the model. `peak_memory` gives the memory of the caller's whole command, to be logged with each plan."""
        began, job = time.perf_counter(), self.job
        if finished := recover(job, self.sample_weight, self.earlier.identity if self.earlier else None):
            return finished
        self._count_rows()
        plan = resumed_plan(job, self.planner) or self.planner.choose()
        while True:
            job.progress.say(plan.describe(peak_memory(plan) if peak_memory else 0))
            warnings: list[str] = []
            try:
                result = self._attempt(plan, warnings)
            except MemoryError:
                if (
                    not job.machine.hardware.is_gpu
                    or job.source.access.once
                    or self._memory_retries == MAX_MEMORY_RETRIES
                ):
                    raise
                result = None
            if isinstance(result, Solution):
                break
            plan = self._plan_again(plan, result)
        dtype = self.earlier.dtype_with(job.source.original.dtype) if self.earlier else None
        if self.gaps or not self.later_reads:
            result = replace(result, left_vectors=None)
        model = finalize(job, plan, result, self.notes, warnings, began, dtype)
        if self.gaps:
            model = self.gaps.recorded(model)
        if self.earlier:
            model = self.earlier.continued(model, result)
            both = f"{model.report.input}, added to a model of {self.earlier.n_samples:,} rows"
            model = replace(model, report=replace(model.report, input=both))
        if job.journal:
            del result
            job.journal.finish(partial(save_model, model))
        return model

    def _attempt(self, plan: Plan, warnings: list[str]) -> Solution | Need:
        job, source = self.job, self._source_for(plan)
        begin_attempt(job, plan, self.notes, warnings)
        runner, planner = job.runner(plan.schedule, source, plan.passes_text(job.log.count)), self.planner
        seconds_with = cache(partial(planner.seconds_with, plan))
        attempt = Attempt(
            runner,
            self.options,
            plan.double,
            plan.cost,
            plan.solve_bytes,
            planner.weight,
            plan.step_seconds,
            seconds_with,
            warnings,
            self.statistics,
        )
        if self.gaps:
            result = self.gaps.solve(plan, attempt, source)
        else:
            cost = plan.cost
            is_short = cost.shareable and cost.flops > SHARED_SIZE and cost.solve_seconds < SHORT_SOLVE_SECONDS
            with job.backend.activate(), job.backend.without_blas_threads() if is_short else nullcontext():
                result = plan.solver.solve(attempt)
        if isinstance(result, Need) or not plan.solver.squares:
            return result
        may_reread = not (warnings or source.access.once or self.earlier) and self.options.precision != "single"
        holds_more = partial(rows_hold_more, job, source, self.gaps.filling if self.gaps else None)
        if warning := conditioning_warning(result, holds_more if may_reread else None):
            if need := attempt.need(
                Remedy.UNSQUARED, "some variances are too small for a solver that squares the data"
            ):
                return need
            warnings.append(warning)
        return result

    def _plan_again(self, plan: Plan, need: Need | None) -> Plan:
        """Plan for what a solver needs or, with None, for a GPU that ran out of memory."""
        if need:
            revised, reason = self.planner.revise(plan, need.remedy), need.reason
            assert revised is not None
        else:
            self._memory_retries += 1
            self.job.halve_device_memory()
            revised, reason = self.planner.choose(), "the GPU ran out of memory"
            if resumed := rewound_plan(self.job, self.planner):
                self.job.progress.say("The GPU ran out of memory, so the fit goes on in smaller blocks.")
                return resumed
        self.notes.append(f"Started again with {revised.solver.title}, because {reason}.")
        return replace(revised, reason=reason)

    def _check_shape(self) -> None:
        """Refuse too few rows. Weights count as rows, so with them the solver has to do this."""
        source = self.job.source
        if self.sample_weight is None:
            rows = source.n_rows and source.n_rows + (self.earlier.n_samples if self.earlier else 0)
            if rows is not None:
                check_rows(rows, source.name)
            check_count(self.options.n_components, rows, source.n_features)

    def _count_rows(self) -> None:
        """Count the rows where their number is unknown, and the planner or the weights need it."""
        job = self.job
        if (job.source.n_rows is None and self.sample_weight is not None) or self.planner.needs_row_count():
            self._read_ahead(max(job.machine.memory_limit // 4, self.planner.likely_cache_bytes()))
            self._check_shape()
        if self.sample_weight is not None:
            self.weights = checked_weights(self.sample_weight, job.source.estimated_rows)

    def _read_ahead(self, memory_bytes: int) -> None:
        job = self.job
        schedule = reading_schedule(job.source, job.machine.reserving(0 if job.cluster else memory_bytes))
        self._keep_rows(memory_bytes, schedule)
        job.fill_cache(schedule)

    def _keep_rows(self, memory_bytes: int, schedule: Schedule) -> None:
        """Keep the rows in pieces that suit the scores too, which for narrow rows take far more room than they do."""
        rows = schedule.part_rows
        if self.later_reads:
            room = min(MOST_PIECE_SCORE_BYTES, self.job.machine.memory_limit // (16 * self.job.machine.threads))
            rows = min(rows, max(1, room // (16 * max(1, self.planner.problem.k))))
        self.job.keep_rows(memory_bytes, rows)

    def _source_for(self, plan: Plan) -> Source:
        """Return the source as the plan needs it: kept, readable by columns, and weighted."""
        job = self.job
        if job.cache is None and plan.cache != "none":
            if plan.cost.by_columns:
                self._read_ahead(plan.cache_bytes)
            else:
                self._keep_rows(plan.cache_bytes, plan.schedule)
        elif job.head_start and job.source.estimated_rows * job.source.row_bytes <= 2 * plan.spare_host_bytes:
            self._keep_rows(3 * plan.spare_host_bytes, plan.schedule)
        elif job.cache and job.executor and plan.cost.by_columns and not job.cache.access.has_panels:
            job.fill_cache(job.executor.schedule)  # in the blocks of the attempt that began it
        return job.source if self.weights is None else weighted(job.source, self.weights)


def _opened(data: Any, options: Options, earlier: Accumulator | None, reading: dict[str, Any] | None) -> Source:
    if isinstance(data, Source):
        return data
    if earlier:
        return open_like(earlier.outline.with_missing(options.missing), data, **reading or {})
    own = AS_STORED if options.missing == "error" else ReadOptions(gaps=True)
    return as_source(data, own) if reading is None else open_inputs(data, own.overridden(reading))
