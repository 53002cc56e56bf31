"""From a solver's eigenpairs to a model: null directions, signs and the report are decided here, once."""

import platform
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_DOUBLE, Array, DType, dtype_name, spans, to_host
from gpu_pca.core.job import Job
from gpu_pca.core.model import FitReport, Model
from gpu_pca.core.options import AtMost, Options
from gpu_pca.errors import AccuracyWarning, advice
from gpu_pca.io.marks import input_marks
from gpu_pca.io.source import Source
from gpu_pca.linalg.orthonormal import complete
from gpu_pca.planner.passes import scoring_schedule
from gpu_pca.planner.plan import Plan
from gpu_pca.reductions.gaps import FilledPass, Filling
from gpu_pca.reductions.residual import ResidualPass
from gpu_pca.reductions.scores import Projection, ScoresPass
from gpu_pca.runtime.resources import peak_memory
from gpu_pca.solvers.base import Solution, component_dtype
from gpu_pca.version import VERSION

# Loadings this close to the largest are tied with it, or rounding would decide a sign on symmetric data.
TIED = 1e-3
# Even in float64, such a solver resolves variances only down to this share of the largest.
SQUARED_RANGE = 1e-9
# Rows that hold more than this share of the trace beside the components hold a variance that an SVD would find.
LOST_SHARE = 1e-20
_REMEDY = advice(
    'Use {svd_solver="full"}, or ask for fewer components. Look for rows with huge values, and use {scale=True} if the '
    "columns have different units."
)


def finalize(
    job: Job,
    plan: Plan,
    solution: Solution,
    notes: list[str],
    warned: list[str],
    began: float,
    dtype: DType | None = None,
) -> Model:
    """Make the model. `began` is by `time.perf_counter`. `dtype` is that of the rows, if the source has only some."""
    source, log = job.source.original, job.log
    with job.backend.activate():
        solution = replace(solution, components=to_host(solution.components))
    notes = [*notes, *source.schema.notes, *job.backend.notes]
    flops = plan.cost.flops if solution.flops is None else solution.flops
    report = report_of(source, solution, plan.solver.name, plan.describe(), log.count, flops, notes, began)
    model, job.own_scores = model_of(source, job.options, solution, report, dtype)
    total = time.perf_counter() - began
    report = replace(
        report,
        device=plan.device,
        skipped=dict(log.skipped),
        warnings=list(map(str, warned)),
        seconds={**log.seconds, "solving": total - sum(log.seconds.values()), "total": total},
        peak_memory=peak_memory(),
        emulated=job.machine.hardware.emulated,
    )
    for warning in warned:
        warnings.warn(warning, AccuracyWarning, stacklevel=5)
    return replace(model, report=report)


def report_of(
    source: Source,
    solution: Solution,
    solver: str,
    plan: str,
    passes: int,
    flops: float,
    notes: list[str],
    began: float,
) -> FitReport:
    """Report what every fit has. A job adds its device, its stages, its warnings and what it skipped."""
    residuals, total = np.zeros(len(solution.components)), time.perf_counter() - began
    residuals[: len(solution.values)] = solution.residuals
    return FitReport(
        solver=solver,
        device="cpu",
        passes=passes,
        residuals=residuals,
        converged=solution.converged,
        precision=solution.precision,
        plan=plan,
        input=source.describe(int(solution.columns.n_samples)),
        notes=[*dict.fromkeys(map(str, notes))],
        seconds={"solving": total, "total": total},
        flops=flops,
        peak_memory=peak_memory(),
        versions=versions(),
    )


def model_of(
    source: Source, options: Options, solution: Solution, report: FitReport, dtype: DType | None = None
) -> tuple[Model, Array | None]:
    """Return the model of a solution on the host, and the rows' scores if the solution has its left vectors."""
    dtype = source.dtype if dtype is None else dtype
    columns, components, known = solution.columns, solution.components, len(solution.values)
    complete(components, known)
    signs, scores = fix_signs(components), None
    if solution.left_vectors is not None:
        scores = np.zeros((solution.left_vectors.shape[1], len(components)))
        scores[:, :known] = to_host(solution.left_vectors).T * (signs[:known] * np.sqrt(solution.values))
    variances = np.zeros(len(components))
    variances[:known] = solution.values / columns.divisor
    parameters = options.settings()
    if isinstance(options.n_components, AtMost):
        parameters["n_components"] = len(components)
    ends = None if columns.spread_range is None else columns.spread_range.tolist()
    model = Model(
        components=_owned(components, component_dtype(dtype, solution.values, columns.trace)),
        variances=variances,
        total_variance=float(columns.trace / columns.divisor),
        mean=columns.mean if options.center else np.zeros(len(columns.mean)),
        scale=columns.scale,
        n_samples=int(columns.n_samples),
        divisor=float(columns.divisor),
        whiten=options.whiten,
        stored_dtype=dtype_name(dtype),
        parameters=parameters,
        report=report,
        sums=solution.sums,
        tail=solution.tail,
        uncentred=None if options.center or columns.varies is None else np.stack([columns.mean, columns.varies]),
        column_variances=None if columns.diagonal is None else columns.diagonal / columns.divisor,
        spread_range=ends and ((int(ends[0]), ends[2]), (int(ends[1]), ends[3])),
        **described(source),
    )
    return model.narrowed(), scores


def described(source: Source) -> dict[str, Any]:
    """Return the fields of a model that say what its rows are, and where they came from."""
    options = source.schema.options
    return {
        "sample_shape": source.sample_shape,
        "feature_names": source.schema.feature_names,
        "feature_axes": source.schema.feature_axes,
        "is_image": source.schema.is_image,
        "read_options": replace(options, gaps=False) if options.gaps else options,
        "input_marks": input_marks(source),
    }


def conditioning_warning(solution: Solution, holds_more: Callable[[Solution], bool] | None = None) -> str | None:
    """Warn of what a solver that squares the data cannot resolve. `holds_more` checks zeros against the rows."""
    values, columns = solution.values, solution.columns
    if not len(values):
        return None
    if values[-1] < (least := SQUARED_RANGE * values[0]):
        first = np.count_nonzero(values >= least) + 1
        return (
            f"Variances {first} to {len(values)} are below {SQUARED_RANGE:g} of the largest, and may be off "
            "by more than 1e-5. " + _REMEDY
        )
    has_zeros = len(values) < min(len(solution.components), columns.rank)
    if has_zeros and (columns.least_diagonal < SQUARED_RANGE * values[0] or (holds_more and holds_more(solution))):
        return f"Variances from {len(values) + 1} on are lost beside the largest, and are reported as 0. " + _REMEDY
    return None


def rows_hold_more(job: Job, source: Source, filling: Filling | None, solution: Solution) -> bool:
    """Tell whether the rows lie further from the components' span than rounding explains. It takes a pass."""
    values, columns = solution.values, solution.columns
    mean = columns.mean if job.options.center else np.zeros(len(columns.mean))
    with job.backend.activate():
        projection = Projection(to_host(solution.components[: len(values)]), mean, columns.scale, DOUBLE)
    schedule = scoring_schedule(job.source, job.machine, ScoresPass(projection, "scaled", filling=filling))
    runner, work = job.runner(schedule, source), ResidualPass(projection)
    with job.backend.activate():
        error, beyond = to_host(runner.reduce_aside(FilledPass(work, filling) if filling else work).value).tolist()
    # A component that is off by an angle δ leaves λ·δ² of its own variance outside the span.
    angles = 4 * solution.residuals + 1000 * EPS_DOUBLE * (columns.trace / values)
    # The rounding of long rows tilts the span a little, which shows beyond the rounding of a few short ones.
    return bool(beyond > max(error / 20, min(LOST_SHARE * columns.trace, values @ angles**2)))


def fix_signs(components: Array) -> Array:
    """Make each row's first loading of largest magnitude positive. Returns what each row was multiplied by."""
    signs = np.ones(len(components))
    for rows in spans(len(components), (1 << 18) // components.shape[1]):
        block = components[rows]
        sizes = abs(block)
        first = (sizes >= (1 - TIED) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
        signs[rows] = np.sign(block[np.arange(len(block)), first])
        block *= signs[rows, None]
    return signs


def versions() -> dict[str, str]:
    """Return the versions of the loaded libraries. One that another thread is still importing has none yet."""
    names = ("numpy", "scipy", "dask", "distributed", "cupy")
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    loaded = {name: str(version) for name, version in found.items() if version}
    return {"gpu-pca": VERSION, "python": platform.python_version(), **loaded}


def _owned(components: Array, dtype: DType) -> Array:
    """Return the components in C order, and as no view that keeps a larger array alive."""
    is_part = components.base is not None and components.base.size > components.size
    return np.array(components, dtype, order="C", copy=True if is_part else None)
