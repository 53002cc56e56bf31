"""A model's results for each row, in the kind of array that the rows came in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Literal

import numpy as np

from gpu_pca.api.frames import names_of_rows, scores_frame
from gpu_pca.api.likelihood import log_densities
from gpu_pca.api.notices import tell_omissions
from gpu_pca.arrays import DOUBLE, Array, DType, beside, is_on_gpu, module_of, result_dtype
from gpu_pca.core.diagnostics import COLUMNS, Limits, stream_diagnostics
from gpu_pca.core.features import in_component_order, open_like
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.core.reshaping import restore_shaped, restored_shape, stored_axis
from gpu_pca.core.transform import collect, open_scoring
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import aligned
from gpu_pca.io.fetch.urls import locate
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.recognition import list_column_of
from gpu_pca.io.row_labels import GridTracker
from gpu_pca.io.source import Source
from gpu_pca.reductions.base import dense
from gpu_pca.reductions.scores import Scored
from gpu_pca.runtime.progress import Progress

Quantity = Literal["scores", "errors", "log_densities", "imputed"]


def gather(job: Job, model: Model, quantity: Quantity, row_names: list[str] | None = None) -> Array:
    """The quantity for each of the job's rows: in the shape of their grid, or else flat, with their `row_names`."""
    grid = GridTracker()

    def note(labels: dict[str, Sequence[str]]) -> None:
        if row_names is None:
            grid.add(labels)
        else:
            row_names.extend(names_of_rows(job.source, labels))

    values = _gather(job, model, quantity, note)
    if not job.source.schema.grid:
        return values.reshape(len(values), *job.source.sample_shape) if quantity == "imputed" else values
    values = values.reshape(*grid.shape(len(values)), *values.shape[1:])
    if quantity == "imputed":
        return module_of(values).moveaxis(values, -1, stored_axis(model.read_options, values.ndim))
    return values


def _gather(job: Job, model: Model, quantity: Quantity, note: Callable[[dict[str, Sequence[str]]], None]) -> Array:
    def pick(scored: Scored) -> Array:
        note(scored.labels)
        if quantity == "scores":
            return scored.scores
        if quantity == "errors":
            return scored.errors
        if quantity == "imputed":
            return scored.rows
        values = log_densities(model, scored.scores, scored.errors)
        with beside(values):
            return values.astype(scored.scores.dtype, copy=False)

    if quantity == "imputed":
        return collect(job, model, pick, keeps_rows=True)
    if quantity == "log_densities":
        return collect(job, replace(model, whiten=False), pick, "scaled")
    if quantity == "scores":
        scores = collect(job, model, pick, final=True)
        return model.outputs(scores) if model.is_zca else scores
    errors, dtype = collect(job, model, pick, "original"), _error_dtype(model, job.source)
    with beside(errors):
        return errors if (errors > np.finfo(dtype).max).any() else errors.astype(dtype, copy=False)


def diagnostics_frame(job: Job, model: Model, limits: Limits, data: Any) -> Any:
    parts = list(stream_diagnostics(job, model, limits))
    if not parts:
        raise InputError(f"{job.source.name} has 0 sample(s), and a minimum of 1 is required.")
    columns = {name: np.concatenate([found[name] for found, _ in parts]) for name in COLUMNS}
    names = [name for _, labels in parts for name in names_of_rows(job.source, labels)]
    frame = scores_frame("pandas", columns["t2"][:, None], ["t2"], data, job.source, names).assign(**columns)
    frame.attrs.update(t2_limit=limits.t2, q_limit=limits.q, alpha=limits.alpha, n_components=limits.rank)
    return frame


def _error_dtype(model: Model, source: Source) -> DType:
    """The squares of float32 values may be out of float32's range."""
    greatest_spread = model.spread_range[1][1] if model.spread_range else 1.0
    return result_dtype(source.dtype) if 1e-12 < greatest_spread < 1e12 else DOUBLE


def read_scores(model: Model, data: Any) -> Array:
    """Scores as one array, from memory or from a file that `transform` wrote."""
    if (isinstance(data, np.ndarray) or is_on_gpu(data)) and data.shape[1:] == (0,):
        return data
    if model.is_zca:
        return model.scores_of(_whole(_open_whitened(model, data)))
    names = _score_columns(model, data)
    axis = -1 if model.read_options.cuts else None
    source = as_source(data, ReadOptions(columns=names, feature_axis=axis, gaps=model.missing != "error"))
    if names is None:
        tell_omissions(source, {})
        source = in_component_order(source, model)
    elif {f"PC{len(names) + 1}", f"pca{len(names)}"} & set(getattr(source, "unused", ())):
        raise InputError(
            f"{source.name} has more scores than this model's {len(names)} components. Pass the model's own scores."
        )
    return model.scores_of(_whole(source))


def _open_whitened(model: Model, data: Any) -> Source:
    """ZCA's rows lie along the features' axes, but are never in the notation of the fit's own files."""
    if model.read_options.cuts:
        return as_source(data, ReadOptions(feature_axis=-1))
    source = as_source(data, ReadOptions(columns=model.feature_names, gaps=model.missing != "error"))
    return aligned(source, model, "the model")


def _whole(source: Source) -> Array:
    parts = [dense(block.read().values) for block in source.blocks(max(1, source.estimated_rows))]
    if not parts:
        return np.empty((0, source.n_features), source.dtype)
    scores = parts[0] if len(parts) == 1 else module_of(parts[0]).concatenate(parts)
    return scores.reshape(*source.schema.grid, -1) if source.schema.grid else scores


def _score_columns(model: Model, data: Any) -> tuple[str, ...] | None:
    """Columns that still have the names we gave them are found by name, in any order and among any labels."""
    if isinstance(data, str | PathLike):
        return list_column_of(locate(data)) or tuple(model.score_names)
    present = set(map(str, getattr(data, "columns", ())))
    ours = (model.score_names, [f"pca{number}" for number in range(model.n_components)])
    return next((tuple(names) for names in ours if present.issuperset(names)), None)


def lazy_results(data: Any, source: Source, model: Model, quantity: Quantity, options: Options) -> Any:
    """For a Dask array or data frame, which `source` describes."""
    shape: tuple[int, ...] = (model.n_outputs,) if quantity == "scores" else ()
    if quantity == "imputed":
        if source.schema.grid and stored_axis(model.read_options, data.ndim) == 0:
            moved = lazy_results(np.moveaxis(data, 0, -1), source, _features_last(model), quantity, options)
            return np.moveaxis(moved, -1, 0)
        shape = data.shape[1:] if source.schema.grid else source.sample_shape
    elif source.schema.grid:
        shape = (*source.schema.grid[1:], *shape)
        if stored_axis(model.read_options, data.ndim) == 0:  # a band of chunks must hold whole rows
            data, model = data.transpose(*range(1, data.ndim), 0), _features_last(model)
    work = _ChunkResults(model, quantity, replace(options, client=False))
    dtypes = {"errors": _error_dtype(model, source), "scores": model.output_dtype(source.dtype)}
    dtype = dtypes.get(quantity, result_dtype(source.dtype))
    return _lazily(data, source, work, shape, dtype, quantity)


def lazy_restored(scores: Any, source: Source, model: Model) -> Any:
    shape, dtype = source.sample_shape, result_dtype(source.dtype)
    row_shape = shape[-1:] if model.read_options.cuts else shape
    model.restore(model.scores_of(np.empty((0, *row_shape))))  # a wrong width is refused now, not at compute()
    axis = stored_axis(model.read_options, len(shape) + 1)
    if axis == 0:
        return np.moveaxis(lazy_restored(scores, source, _features_last(model)), -1, 0)
    return _lazily(
        scores, source, _ChunkRestored(model), restored_shape(model, (0, *shape[:-1]))[1:], dtype, "restored"
    )


def _features_last(model: Model) -> Model:
    return replace(model, read_options=replace(model.read_options, feature_axis=-1))


def _lazily(
    data: Any, source: Source, work: Callable[[Any], Array], shape: tuple[int, ...], dtype: DType, name: str
) -> Any:
    from gpu_pca.api.lazy import map_rows

    return map_rows(data, work, shape, dtype, source.access.gpu is not None, f"pca-{name}", source.schema.options.gaps)


@dataclass(frozen=True, eq=False)
class _ChunkResults:
    model: Model
    quantity: Quantity
    options: Options

    def __call__(self, chunk: Any) -> Array:
        source = open_like(self.model, chunk)
        source.amend(name="a chunk of the Dask collection")
        with open_scoring(self.model, source, self.options, Progress()) as job:
            job.machine = replace(job.machine, threads=1)  # Dask runs the chunks side by side
            result = gather(job, self.model, self.quantity)
        if self.quantity == "errors" and result.dtype != _error_dtype(self.model, source):
            raise InputError("The reconstruction errors are too large for float32. Convert the rows to float64.")
        return result


@dataclass(frozen=True, eq=False)
class _ChunkRestored:
    model: Model

    def __call__(self, chunk: Any) -> Array:
        return restore_shaped(self.model, read_scores(self.model, chunk))
