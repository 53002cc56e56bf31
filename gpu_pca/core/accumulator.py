"""Rows that are no longer at hand. `partial_fit`, `merge` and `--update` all go on from an `Accumulator`."""

import copy
import hashlib
import math
import time
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_DOUBLE, Array, DType, result_dtype
from gpu_pca.core.finalize import conditioning_warning, finalize
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.core.short_fit import has_room
from gpu_pca.core.summing import checked_finite, scatter_plan
from gpu_pca.errors import AccuracyWarning, InputError, advice
from gpu_pca.io.source import Access, Block, Schema, Source
from gpu_pca.pickling import StablePickle
from gpu_pca.planner.plan import Plan
from gpu_pca.planner.planner import Planner
from gpu_pca.reductions.base import array_bytes, map_arrays
from gpu_pca.reductions.moments import Moments
from gpu_pca.reductions.scatter import Earlier, LowRankScatter, ScatterStatistics
from gpu_pca.runtime.cluster.clients import find_client
from gpu_pca.runtime.progress import Progress
from gpu_pca.settings import Settings
from gpu_pca.solvers import covariance, update
from gpu_pca.solvers.base import Attempt, Solution

# Settings that say how a model was found, and not what it is a model of.
_OF_THE_METHOD = ("svd_solver", "tol", "iterated_power", "n_oversamples", "random_state", "precision")
_LEAST_SPARE = 10


class Purpose(NamedTuple):
    """What an accumulator is solved for."""

    name: str  # of the rows, for the report
    reason: str  # for the plan
    remedy: str  # for a matrix that cannot fit
    held_bytes: int  # the caller's, with its d×d matrix
    passes: int


@dataclass(frozen=True, eq=False)
class Accumulator(StablePickle):
    """All that is known of earlier rows: the sums of some, and the components of others.

    It is immutable, so rows that are refused change nothing.
    """

    outline: Model  # has no components: it says how rows are read, which inputs are held, and what was reported
    sums: ScatterStatistics | None = None
    low_rank: LowRankScatter | None = None
    # (center, scale), where the statistics were rebuilt from components and serve no other setting.
    treatment: tuple[bool, bool] | None = None
    identity: str = ""  # of the model that it began with, for a checkpoint
    # Of `partial_fit`: short batches and their weights, which are not yet in `sums`, and how much they hold.
    waiting: tuple[tuple[Array, Array], ...] = ()
    waiting_rows: int = 0
    waiting_weight: float = 0.0
    result: Model | None = None  # where each batch is solved as it comes, the model after the last

    @classmethod
    def of(cls, model: Model) -> "Accumulator":
        """Begin with a model's rows."""
        outline, identity = outline_of(model), f"{mark_of(model)}, k = {model.n_components}"
        if model.sums:
            return cls(outline, model.sums, identity=identity)
        return cls(outline, None, low_rank_behind(model), model.treatment, identity, result=model)

    @property
    def statistics(self) -> Earlier | None:
        """What a solver adds to the matrix of the later rows."""
        return self.low_rank or self.sums

    @property
    def n_samples(self) -> int:
        parts = [part.moments for part in (self.sums, self.low_rank) if part]
        rows = self.waiting_rows + sum(part.rows for part in parts)
        return max(rows, int(self.waiting_weight + sum(part.weight for part in parts)))

    def check_settings(self, options: Options) -> None:
        """Refuse settings for which the statistics do not stand."""
        if self.treatment not in (None, (options.center, options.scale)):
            raise InputError(
                "Centring and scaling cannot change in an update of a model that has no sums. Leave them as they were, "
                "or fit all the rows again."
            )
        if self.treatment and options.keep_sums:
            raise InputError(
                "The model has no sums, and new rows cannot bring them back. "
                + advice("Go on without {keep_sums}, or fit all the rows again with it.")
            )
        if self.treatment and self.outline.feature_weights != options.feature_weights:
            raise InputError(
                advice("{feature_weights} cannot change in an update of a model that has no sums. ")
                + "Leave them as they were, or fit all the rows again."
            )

    def with_sums(self, later: ScatterStatistics) -> "Accumulator":
        """Add the sums of more rows. Their matrix is overwritten, so that a third is never held."""
        if self.sums is None:
            return replace(self, sums=later)
        if self.sums.whole and later.whole:
            return replace(self, sums=later.merge(self.sums))
        # A merge overwrites the earlier matrix, and the two have the same sum if they swap.
        earlier, later = replace(self.sums, matrix=later.matrix), replace(later, matrix=self.sums.matrix)
        with np.errstate(over="ignore", invalid="ignore"):
            return replace(self, sums=checked_finite(earlier.merge(later)))

    def with_outline(self, other: Model) -> "Accumulator":
        """Take over what another model says of its rows, beside their statistics."""
        ours = self.outline
        # New rows are read as images were, if any were, and matched by the labels that either has.
        reader = other if other.is_image and not ours.is_image else ours
        outline = replace(
            reader,
            report=ours.report.joined(other.report),
            stored_dtype=self.dtype_with(np.dtype(other.stored_dtype)).name,
            feature_axes=ours.feature_axes or other.feature_axes,
            parts=tuple(sorted({*ours.parts, *other.parts})),
            input_marks=tuple(sorted({*ours.input_marks, *other.input_marks})),
        )
        return replace(self, outline=outline)

    def dtype_with(self, later: DType) -> DType:
        """Return the dtype of all the rows. Results are in float32 only if they would be for both."""
        own = np.dtype(self.outline.stored_dtype)
        return np.promote_types(own, later) if result_dtype(own) == result_dtype(later) else DOUBLE

    def continued(self, model: Model, solution: Solution) -> Model:
        """Complete the model of a solution that was found from these rows, and perhaps from more."""
        outline, scale = self.outline, solution.columns.scale
        inherited = ("sample_shape", "feature_names", "feature_axes", "is_image", "read_options", "parts")
        model = replace(
            model,
            report=model.report.joined(outline.report, as_earlier=True),
            input_marks=outline.input_marks + model.input_marks,
            **{name: getattr(outline, name) for name in inherited},
        )
        if self.low_rank is None or not (lost := self.low_rank.lost).any():
            return model
        # By Weyl's inequality, no variance is short by more than the norm of what was lost.
        norm = float((lost if scale is None else lost / scale**2).max()) / model.divisor
        shortfall = max(0.0, min(norm, model.total_variance - float(model.variances.sum())))
        if not model.parameters["scale"]:  # the columns' own variances were lost with the sums
            model = replace(model, spread_range=None, column_variances=None)
        return replace(model, shortfall=shortfall, tail=None)

    def check_room(self, options: Options, purpose: Purpose) -> None:
        """Refuse a matrix that could be summed and not solved."""
        if has_room(self.outline.n_features) and not options.memory_limit and not options.device_memory_limit:
            return
        with self._job(self.outline.n_features, options, purpose, Progress()) as job:
            _dense_plan(job, purpose)

    def solve(self, options: Options, purpose: Purpose, progress: Progress) -> Model:
        """Find the model of these rows alone, with no pass. None may be waiting."""
        began = time.perf_counter()
        sums, low_rank = self.sums, self.low_rank
        n_rows = max(sums.moments.rows, int(sums.moments.weight)) if sums else 1
        with self._job(n_rows, options, purpose, progress) as job:
            job.reserve(array_bytes(low_rank))
            plan = replace(_dense_plan(job, purpose) if sums else _low_rank_plan(job, low_rank), reason=purpose.reason)
            job.log.count = purpose.passes
            attempt = Attempt(job.runner(plan.schedule), options, True, plan.cost, plan.solve_bytes, earlier=low_rank)
            with job.backend.activate():
                solution = _decompose_copy(attempt, sums) if sums else update.decompose(attempt, None)
            solution = replace(solution, sums=sums if options.keep_sums else None)
            warned = [*filter(None, [*attempt.warnings, conditioning_warning(solution)])]
            return self.continued(finalize(job, plan, solution, [], warned, began), solution)

    def _job(self, n_rows: int, options: Options, purpose: Purpose, progress: Progress) -> Job:
        source, d = _Described(self.outline, n_rows, purpose.name), self.outline.n_features
        return Job(source, here(options, source), progress, flops=10.0 * d * d * min(d, n_rows))


def _dense_plan(job: Job, purpose: Purpose) -> Plan:
    # Any weight makes it a plan for float64 sums, whatever the rows' dtype.
    return scatter_plan(job, 1.0, purpose.remedy, purpose.held_bytes)


def _low_rank_plan(job: Job, low_rank: LowRankScatter | None) -> Plan:
    plan = Planner(job.source, job.options, job.machine, earlier=low_rank).plan_for(update.SOLVER, double=True)
    if not isinstance(plan, Plan):
        raise InputError(advice("The job cannot fit: it {}.", plan.message))
    return plan


def _decompose_copy(attempt: Attempt, sums: ScatterStatistics) -> Solution:
    moved = map_arrays(sums, attempt.backend.to_device)
    own = replace(moved, matrix=sums.matrix.copy()) if moved.matrix is sums.matrix else moved
    solution = covariance.decompose(attempt, own)
    assert isinstance(solution, Solution)  # the attempt offers no remedy
    return solution


def here(options: Options, source: Source) -> Options:
    """Return options for work in this process: beside a cluster on the CPU, since `device` is then the workers'."""
    on_cluster = options.client or find_client(options.client, source, options.device)
    return replace(options, client=False, checkpoint=None, device="cpu" if on_cluster else options.device)


class _Described(Source):
    """Describes the rows for the plan and the model. They cannot be read."""

    def __init__(self, outline: Model, n_rows: int, name: str) -> None:
        schema = Schema(
            name, np.dtype(outline.stored_dtype), outline.sample_shape, n_rows, options=outline.read_options
        )
        super().__init__(schema, Access(in_memory=True))

    def describe(self, counted: int | None = None) -> str:
        """`n_rows` counts only the rows behind a d×d matrix, which is what a plan needs."""
        whole = copy.copy(self)
        whole.amend(n_rows=counted)
        return Source.describe(whole)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        raise TypeError(f"{self.name} are not kept")


def carried_rank(count: int) -> int:
    """Return how many directions to carry from batch to batch, or shard to shard, for a result with `count`."""
    return count + max(count, _LEAST_SPARE)


def shared_settings(model: Model) -> dict[str, Any]:
    """Return the settings that a model of more rows has in common with this one."""
    own = {"n_components", "keep_sums", *_OF_THE_METHOD}
    return {name: model.parameters.get(name, unset) for name, unset in vars(Settings()).items() if name not in own}


def options_for_update(model: Model, asked: Options, stated: Collection[str]) -> Options:
    """Return the model's settings, except those that are `stated` in `asked`."""
    count = asked.n_components
    options = replace(asked, **{name: value for name, value in shared_settings(model).items() if name not in stated})
    if model.sums:
        before = model.parameters["n_components"]
        count = count or (before if isinstance(before, float) else model.n_components)
        return replace(options, n_components=count, keep_sums=True)
    if options.share and model.discarded:
        raise InputError(
            "The model has no sums, so the components that a share of the variance takes can no longer be counted. "
            + advice("Give {n_components} as a whole number, or leave it out.")
        )
    return replace(options, n_components=count or model.n_components)


def low_rank_behind(model: Model, name: str = "The model") -> LowRankScatter:
    factor, divisor = model.components.astype(DOUBLE), model.divisor
    if abs(factor @ factor.T - np.eye(len(factor))).max(initial=0) > 1e-3:
        raise InputError(
            f"{name} has components that were changed after its fit. Go on from the model as it was fitted."
        )
    factor *= np.sqrt(model.variances * divisor)[:, None]
    shown = np.einsum("ij,ij->j", factor, factor)  # what the components show of each column's sum of squares
    units = np.ones(len(shown)) if model.scale is None else model.scale**2
    if not model.parameters["scale"]:
        constant = (shown <= (32 * EPS_DOUBLE) ** 2 * shown.sum()) & (not model.discarded)
        # Only the total of what was discarded is known, and only the total matters.
        mean = model.mean
        squares = (shown + model.discarded * divisor / len(shown)) * units
    else:
        mean, constant = _scaled_columns(model, shown, name)
        squares = units * divisor * (np.ravel(model.feature_weights) ** 2 if model.feature_weights else 1)
    if model.scale is not None:
        factor *= model.scale
    empty = constant & (model.parameters["center"] or mean == 0)
    factor[:, empty] = 0
    weight = divisor + model.parameters["ddof"]
    moments = Moments(model.n_samples, weight, mean.copy(), np.zeros(len(mean)), np.where(constant, 0, squares))
    # No direction outside the components has more variance than the last of them, nor more than all that is left.
    most = min(model.discarded, model.shortfall + model.variances.min(initial=math.inf))
    return LowRankScatter(moments, factor, np.where(empty, 0, most * divisor * units), model.parameters["center"])


def _scaled_columns(model: Model, shown: Array, name: str) -> tuple[Array, Array]:
    """Return the columns' means, and which are constant. Those have a scale of 1, and so may one that varies."""
    if model.uncentred is not None:
        return model.uncentred[0], model.uncentred[1] == 0
    if not model.parameters["center"]:
        raise InputError(
            f"{name} was scaled and not centred by an earlier release, and lacks the means from which new scales "
            "would follow. Fit it again."
        )
    if model.feature_weights:
        return model.mean, model.column_variances == 0
    # Each column that varies adds 1 to the total variance.
    order = np.argsort(np.where(model.scale == 1, shown, np.inf), kind="stable")
    constant = np.zeros(len(shown), bool)
    constant[order[: max(0, len(shown) - round(model.total_variance))]] = True
    return model.mean, constant & (model.scale == 1)


def mark_of(model: Model) -> str:
    """Return a mark that only fits of the same rows share, whatever their number of components."""
    fractions, exponents = np.frexp(np.append(model.mean, model.total_variance))
    # Rounded, since two fits differ in their last digits. Adding zero turns −0 into 0.
    numbers = np.rint(fractions * 2.0**36) + 0.0, exponents.astype(np.int64), np.rint(model.components[:1] * 2**9) + 0.0
    return hashlib.sha256(
        b"".join(part.astype(DOUBLE).tobytes() for part in (np.array(model.n_samples), *numbers))
    ).hexdigest()[:16]


def outline_of(model: Model) -> Model:
    """Return what a model hands on beside its statistics: how rows are read, what it holds, and what it reported."""
    if model.filled_weight or model.dropped_columns is not None:
        raise InputError(
            "A model whose gaps were filled, or whose columns were dropped, cannot be merged or updated: that was "
            + advice('decided from its own rows alone. Fit all the rows at once, or use {missing="drop-rows"}.')
        )
    # With sums, nothing is left of the solver's doubts. The bound comes last, and is stated afresh.
    doubts = model.report.warnings[:-1] if model.shortfall else model.report.warnings
    outline = replace(model.truncated(0), sums=None, parts=model.parts or (mark_of(model),))
    return replace(outline, report=replace(outline.report, warnings=[] if model.sums else doubts))


def with_bound_stated(model: Model, warns: bool = True) -> Model:
    """Put a warning of any shortfall last in the report, and give it."""
    if not model.shortfall:
        return model
    bound, variances = _rounded_up(model.shortfall), model.variances[model.variances > 0]
    shares = [f"{_rounded_up(100 * bound / variance):,g}%" for variance in (*variances[:1], *variances[-1:])]
    text = "The model is approximate, since it was built on components without their sums. "
    text += f"Each variance may be too low by up to {bound:g}"
    text += f", which is {shares[0]} of the first and {shares[1]} of the last. " if shares else ". "
    if len(variances) < model.n_components:
        text += f"Nothing is known of variances from {len(variances) + 1} on, which are reported as 0. "
    text += "More components narrow that. "
    text += advice("For an exact result, use {keep_sums=True} from the start, or fit all at once.")
    if warns and model.n_components:
        warnings.warn(text, AccuracyWarning, stacklevel=3)
    return replace(model, report=replace(model.report, warnings=[*model.report.warnings, str(text)]))


def _rounded_up(number: float) -> float:
    """Round up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1)
    return math.ceil(number / unit) * unit
