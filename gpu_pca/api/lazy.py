"""A model's results, mapped over a Dask array or data frame without computing it."""

import math
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from gpu_pca.api.applying import Quantity, error_dtype, gather, read_scores
from gpu_pca.arrays import Array, DType, beside, result_dtype, spans
from gpu_pca.core.features import open_like
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.core.reconstruct import restore_shaped, restored_shape, stored_axis
from gpu_pca.core.transform import open_scoring
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.encoding import Encoding
from gpu_pca.io.arrays.objects import encoding_of
from gpu_pca.io.source import Source
from gpu_pca.runtime.progress import Progress
from gpu_pca.sizes import MIB

# Chunks are cut where a task's rows, or its result, would be larger than both this and a chunk.
TASK_BYTES = 128 * MIB


def lazy_results(data: Any, source: Source, model: Model, quantity: Quantity, options: Options) -> Any:
    """Return a Dask array of results for a Dask array or data frame, which `source` describes."""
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
    dtypes = {"errors": error_dtype(model, source), "scores": model.output_dtype(source.dtype)}
    dtype = dtypes.get(quantity, result_dtype(source.dtype))
    return _map_rows(data, source, work, shape, dtype, quantity)


def lazy_restored(scores: Any, source: Source, model: Model) -> Any:
    shape, dtype = source.sample_shape, result_dtype(source.dtype)
    row_shape = shape[-1:] if model.read_options.cuts else shape
    model.restore(model.scores_of(np.empty((0, *row_shape))))  # a wrong width is refused now, not at compute()
    axis = stored_axis(model.read_options, len(shape) + 1)
    if axis == 0:
        return np.moveaxis(lazy_restored(scores, source, _features_last(model)), -1, 0)
    return _map_rows(
        scores, source, _ChunkRestored(model), restored_shape(model, (0, *shape[:-1]))[1:], dtype, "restored"
    )


def _features_last(model: Model) -> Model:
    return replace(model, read_options=replace(model.read_options, feature_axis=-1))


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
        if self.quantity == "errors" and result.dtype != error_dtype(self.model, source):
            raise InputError("The reconstruction errors are too large for float32. Convert the rows to float64.")
        return result


@dataclass(frozen=True, eq=False)
class _ChunkRestored:
    model: Model

    def __call__(self, chunk: Any) -> Array:
        return restore_shaped(self.model, read_scores(self.model, chunk))


def _map_rows(
    data: Any, source: Source, work: Callable[[Any], Array], shape: tuple[int, ...], dtype: DType, title: str
) -> Any:
    """Make a Dask array of the rows of `shape` that `work` makes from each band of whole rows."""
    xp = np if source.access.gpu is None else sys.modules["cupy"]
    name = f"pca-{title}"
    meta = xp.empty((0,) * (1 + len(shape)), dtype)
    # One node of the graph holds the model, and it is named without hashing it.
    task = dask.delayed(_Task(work, shape, meta), name=f"{name}-model-{uuid.uuid4().hex}", traverse=False)
    if not isinstance(data, da.Array):
        parts = [dask.delayed(_run)(task, partition) for partition in data.to_delayed()]
        return da.concatenate([da.from_delayed(part, (np.nan, *shape), meta=meta) for part in parts])
    encoding = replace(encoding_of(data), gaps=source.schema.options.gaps)
    if encoding.markers or encoding.unpacks:  # a chunk does not know the attributes of its store
        data = data.map_blocks(_decoded, encoding, meta=meta_from_array(data, dtype=encoding.dtype(data.dtype)))
    array = _in_bands(data, math.prod(shape) * dtype.itemsize)
    axes = tuple(range(array.ndim))
    new_axes = dict(enumerate(shape, array.ndim))
    result_axes = (0, *new_axes)
    return da.blockwise(
        _run, result_axes, task, None, array, axes, new_axes=new_axes, concatenate=True, meta=meta, token=name
    )


def _decoded(chunk: Array, encoding: Encoding) -> Array:
    rows = chunk.reshape(len(chunk), math.prod(chunk.shape[1:]))
    return encoding.decode(rows, "a chunk of the Dask collection").reshape(chunk.shape)


def _in_bands(array: Any, result_row_bytes: int) -> Any:
    if any(math.isnan(length) for length in array.shape[1:]):
        array = array.copy().compute_chunk_sizes()
    if math.isnan(array.shape[0]) or not array.size:
        return array
    row_bytes = max(math.prod(array.shape[1:]) * array.dtype.itemsize, result_row_bytes)
    height = max(TASK_BYTES, math.prod(array.chunksize) * array.dtype.itemsize) // row_bytes
    if height >= array.chunksize[0]:
        return array
    return array.rechunk({0: tuple(rows.stop - rows.start for n in array.chunks[0] for rows in spans(n, height))})


class _Task:
    def __init__(self, work: Callable[[Any], Array], shape: tuple[int, ...], meta: Array) -> None:
        self.work, self.shape, self.meta = work, shape, meta


def _run(task: _Task, chunk: Any) -> Array:
    if not chunk.shape[0]:
        return task.meta.reshape(0, *task.shape)
    result = task.work(chunk)
    with beside(result):
        return result.astype(task.meta.dtype, copy=False)
