"""A model's results for each row, in the kind of array that the rows came in."""

from dataclasses import replace
from os import PathLike
from typing import Any, Literal

import numpy as np

from gpu_pca.api.frames import names_of_rows, scores_frame
from gpu_pca.api.gaussian import log_densities
from gpu_pca.api.notices import tell_omissions
from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, beside, is_on_gpu, module_of, result_dtype
from gpu_pca.core.diagnostics import COLUMNS, Limits, stream_diagnostics
from gpu_pca.core.features import in_component_order
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.reconstruct import stored_axis
from gpu_pca.core.stored_scores import refuse_foreign_scores
from gpu_pca.core.transform import stream_scores
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import aligned
from gpu_pca.io.fetch.urls import locate
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.recognition import list_column_of
from gpu_pca.io.row_labels import GridTracker
from gpu_pca.io.source import Source
from gpu_pca.reductions.base import dense
from gpu_pca.reductions.scores import ErrorUnits, Scored

Quantity = Literal["scores", "errors", "log_densities", "imputed"]
_ERROR_UNITS: dict[Quantity, ErrorUnits] = {"errors": "original", "log_densities": "scaled"}


def gather(job: Job, model: Model, quantity: Quantity, row_names: list[str] | None = None) -> Array:
    """Return the quantity for each of the job's rows: in the shape of their grid, or else flat, with `row_names`."""
    grid, results = GridTracker(), _Results(job.source)

    def consume(scored: Scored) -> None:
        if row_names is None:
            grid.add(scored.labels)
        else:
            row_names.extend(names_of_rows(job.source, scored.labels))
        results.add(_quantity_of(scored, model, quantity))

    scorer = replace(model, whiten=False) if quantity == "log_densities" else model
    stream_scores(
        job, scorer, consume, _ERROR_UNITS.get(quantity), keeps_rows=quantity == "imputed", final=quantity == "scores"
    )
    values = results.whole()
    if quantity == "errors":
        dtype = error_dtype(model, job.source)
        with beside(values):
            values = values if (values > np.finfo(dtype).max).any() else values.astype(dtype, copy=False)
    if not job.source.schema.grid:
        return values.reshape(len(values), *job.source.sample_shape) if quantity == "imputed" else values
    values = values.reshape(*grid.shape(len(values)), *values.shape[1:])
    if quantity == "imputed":
        return module_of(values).moveaxis(values, -1, stored_axis(model.read_options, values.ndim))
    return values


def _quantity_of(scored: Scored, model: Model, quantity: Quantity) -> Array:
    if quantity == "scores":
        return scored.scores if scored.is_final else model.outputs(scored.scores, scored.rows)
    if quantity != "log_densities":
        return scored.errors if quantity == "errors" else scored.rows
    values = log_densities(model, scored.scores, scored.errors)
    with beside(values):
        return values.astype(scored.scores.dtype, copy=False)


class _Results:
    """One array of a result for each row of a source. It is filled in place if their number is known."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.n_rows = source.n_rows
        self.parts: list[Array] = []
        self.filled = 0

    def add(self, part: Array) -> None:
        if self.n_rows is None or len(part) == self.n_rows:
            self.parts.append(part)
            return
        with beside(part) as xp:
            if not self.parts:
                self.parts.append(xp.empty((self.n_rows, *part.shape[1:]), part.dtype))
            self.parts[0][self.filled : self.filled + len(part)] = part
        self.filled += len(part)

    def whole(self) -> Array:
        if not self.parts:
            raise InputError(f"{self.name} has 0 sample(s), and a minimum of 1 is required.")
        if self.filled not in (0, self.n_rows):
            raise InputError(
                f"{self.name} gave {self.filled} rows and promised {self.n_rows}. Did it change meanwhile?"
            )
        with beside(self.parts[0]) as xp:
            return self.parts[0] if len(self.parts) == 1 else xp.concatenate(self.parts)


def diagnostics_frame(job: Job, model: Model, limits: Limits, data: Any) -> Any:
    parts = list(stream_diagnostics(job, model, limits))
    if not parts:
        raise InputError(f"{job.source.name} has 0 sample(s), and a minimum of 1 is required.")
    columns = {name: np.concatenate([found[name] for found, _ in parts]) for name in COLUMNS}
    names = [name for _, labels in parts for name in names_of_rows(job.source, labels)]
    frame = scores_frame("pandas", columns["t2"][:, None], ["t2"], data, job.source, names).assign(**columns)
    frame.attrs.update(t2_limit=limits.t2, q_limit=limits.q, alpha=limits.alpha, n_components=limits.rank)
    return frame


def error_dtype(model: Model, source: Source) -> DType:
    """Choose the errors' dtype. The squares of float32 values may be out of float32's range."""
    greatest_spread = model.spread_range[1][1] if model.spread_range else 1.0
    return result_dtype(source.dtype) if 1e-12 < greatest_spread < 1e12 else DOUBLE


def read_scores(model: Model, data: Any) -> Array:
    """Return scores as one array, from memory or from a file that `transform` wrote."""
    if (isinstance(data, np.ndarray) or is_on_gpu(data)) and data.shape[1:] == (0,):
        return data
    is_plain = type(data) is np.ndarray and data.ndim == 2 and data.dtype in (SINGLE, DOUBLE) and data.size > 0
    if is_plain and not (model.is_zca or model.read_options.cuts):
        return model.scores_of(data)
    if model.is_zca:
        return model.scores_of(_whole(_open_whitened(model, data)))
    names = _score_columns(model, data)
    axis = -1 if model.read_options.cuts else None
    source = as_source(data, ReadOptions(columns=names, feature_axis=axis, gaps=model.missing != "error"))
    refuse_foreign_scores(model, source)
    if names is None:
        tell_omissions(source, {})
        source = in_component_order(source, model)
    elif {f"PC{len(names) + 1}", f"pca{len(names)}"} & set(getattr(source, "unused", ())):
        raise InputError(
            f"{source.name} has more scores than this model's {len(names)} components. Pass the model's own scores."
        )
    return model.scores_of(_whole(source))


def _open_whitened(model: Model, data: Any) -> Source:
    """Open ZCA's rows, which lie along the features' axes but are never in the notation of the fit's own files."""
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
    """Find the columns that still have the names we gave them, in any order and among any labels."""
    if isinstance(data, str | PathLike):
        return list_column_of(locate(data)) or tuple(model.score_names)
    present = set(map(str, getattr(data, "columns", ())))
    ours = (model.score_names, [f"pca{number}" for number in range(model.n_components)])
    return next((tuple(names) for names in ours if present.issuperset(names)), None)
