"""From a solver's eigenpairs to a model: null directions, signs and the report are decided here, once."""

import platform
import sys
import time
import warnings
from dataclasses import replace

import numpy as np

from gpu_pca.arrays import Array, DType, is_on_gpu, spans, to_host
from gpu_pca.core.fit_report import FitReport
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.options import AtMost
from gpu_pca.errors import AccuracyWarning
from gpu_pca.linalg.orthonormal import complete
from gpu_pca.planner.plan import Plan
from gpu_pca.runtime.resources import peak_memory
from gpu_pca.solvers.base import Solution, component_dtype
from gpu_pca.version import VERSION

# Loadings this close to the largest are tied with it, or rounding would decide a sign on symmetric data.
TIED = 1e-3
# With fewer loadings, the host fixes the signs in less time than a GPU takes to compile the kernels for it.
LEAST_SIGNED_IN_PLACE = 1 << 22


def finalize(
    job: Job,
    plan: Plan,
    solution: Solution,
    notes: list[str],
    warned: list[str],
    began: float,
    dtype: DType | None = None,
) -> Model:
    """`began` is the fit's start, by `time.perf_counter`. `dtype` is that of the rows, if the source has only some."""
    source, options, log = job.source.original, job.options, job.log
    dtype = source.dtype if dtype is None else dtype
    columns, known, ends = solution.columns, len(solution.values), solution.columns.spread_range
    signed = known if solution.components.size >= LEAST_SIGNED_IN_PLACE else 0
    with job.backend.activate():
        signs = fix_signs(solution.components[:signed])
        components = to_host(solution.components)
    complete(components, known)
    signs = np.concatenate([signs, fix_signs(components[signed:])])
    if solution.left_vectors is not None:
        job.own_scores = np.zeros((solution.left_vectors.shape[1], len(components)))
        job.own_scores[:, :known] = to_host(solution.left_vectors).T * (signs[:known] * np.sqrt(solution.values))
    variances, residuals = np.zeros((2, len(components)))
    variances[:known], residuals[:known] = solution.values / columns.divisor, solution.residuals

    parameters = options.settings()
    if isinstance(options.n_components, AtMost):
        parameters["n_components"] = len(components)
    total = time.perf_counter() - began
    report = FitReport(
        solver=plan.solver.name,
        device=plan.device,
        passes=log.count,
        residuals=residuals,
        converged=solution.converged,
        precision=solution.precision,
        plan=plan.describe(),
        input=source.describe(int(columns.n_samples)),
        skipped=dict(log.skipped),
        notes=[*dict.fromkeys([*notes, *source.schema.notes, *job.backend.notes])],
        warnings=warned,
        seconds={**log.seconds, "solving": total - sum(log.seconds.values()), "total": total},
        flops=plan.cost.flops if solution.flops is None else solution.flops,
        peak_memory=peak_memory(),
        versions=versions(),
        emulated=job.machine.hardware.emulated,
    )
    for warning in warned:
        warnings.warn(warning, AccuracyWarning, stacklevel=5)
    return Model(
        components=_owned(components, component_dtype(dtype, solution.values, columns.trace)),
        variances=variances,
        total_variance=float(columns.trace / columns.divisor),
        mean=columns.mean if options.center else np.zeros(len(columns.mean)),
        scale=columns.scale,
        n_samples=int(columns.n_samples),
        divisor=float(columns.divisor),
        whiten=options.whiten,
        sample_shape=source.sample_shape,
        feature_names=source.schema.feature_names,
        feature_axes=source.schema.feature_axes,
        is_image=source.schema.is_image,
        stored_dtype=dtype.name,
        read_options=replace(source.schema.options, gaps=False),
        parameters=parameters,
        report=report,
        sums=solution.sums,
        tail=solution.tail,
        uncentred=None if options.center or columns.varies is None else np.stack([columns.mean, columns.varies]),
        column_variances=None if columns.diagonal is None else columns.diagonal / columns.divisor,
        spread_range=None if ends is None else ((int(ends[0]), float(ends[2])), (int(ends[1]), float(ends[3]))),
    ).narrowed()


def fix_signs(components: Array) -> Array:
    """Make each row's first loading of largest magnitude positive. Returns what each row was multiplied by."""
    if is_on_gpu(components) and len(components):
        from gpu_pca.backends.cuda.kernels import make_first_large_positive

        return make_first_large_positive(components, 1 - TIED)
    signs = np.ones(len(components))
    for rows in spans(len(components), (1 << 18) // components.shape[1]):
        block = components[rows]
        sizes = abs(block)
        first = (sizes >= (1 - TIED) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
        signs[rows] = np.sign(block[np.arange(len(block)), first])
        block *= signs[rows, None]
    return signs


def versions() -> dict[str, str]:
    """Of the libraries that are loaded. One that another thread is still importing has no version yet."""
    names = ("numpy", "scipy", "dask", "distributed", "cupy")
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    loaded = {name: str(version) for name, version in found.items() if version}
    return {"gpu-pca": VERSION, "python": platform.python_version(), **loaded}


def _owned(components: Array, dtype: DType) -> Array:
    """In C order, and no view that keeps a larger array alive."""
    is_part = components.base is not None and components.base.size > components.size
    return np.array(components, dtype, order="C", copy=True if is_part else None)
