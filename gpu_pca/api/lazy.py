"""A function of rows, mapped over a Dask array or data frame without computing it."""

import math
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from gpu_pca.arrays import Array, DType, beside, spans
from gpu_pca.io.arrays.encoding import Encoding
from gpu_pca.io.arrays.objects import encoding_of
from gpu_pca.sizes import MIB

# Chunks are cut where a task's rows, or its result, would be larger than both this and a chunk.
TASK_BYTES = 128 * MIB


def map_rows(
    data: Any, work: Callable[[Any], Array], shape: tuple[int, ...], dtype: DType, on_gpu: bool, name: str, gaps: bool
) -> Any:
    """A Dask array of the rows of `shape` that `work` makes from each band of whole rows."""
    xp = sys.modules["cupy"] if on_gpu else np
    meta = xp.empty((0,) * (1 + len(shape)), dtype)
    # One node of the graph holds the model, and it is named without hashing it.
    task = dask.delayed(_Task(work, shape, meta), name=f"{name}-model-{uuid.uuid4().hex}", traverse=False)
    if not isinstance(data, da.Array):
        parts = [dask.delayed(_run)(task, partition) for partition in data.to_delayed()]
        return da.concatenate([da.from_delayed(part, (np.nan, *shape), meta=meta) for part in parts])
    encoding = replace(encoding_of(data), gaps=gaps)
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
