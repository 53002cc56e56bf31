"""Rows with weights."""

from typing import Any

import numpy as np

from gpu_pca.arrays import Array, from_host, gpu_of, module_of, to_host
from gpu_pca.errors import InputError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.source import Batch, Source
from gpu_pca.io.transforms import MappedSource, Window


def checked_weights(sample_weight: Any, n_rows: int) -> Array:
    if np.ma.is_masked(sample_weight):
        raise InputError("sample_weight has masked entries. To give those rows no weight, pass its filled(0).")
    try:
        weights = np.asarray(to_host(sample_weight), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must hold numbers, one for each row: {error}") from error
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}. Give one weight for each of the {n_rows} rows.")
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise InputError(f"sample_weight[{bad[0]}] is {weights[bad[0]]}. Weights must be finite and not negative.")
    if not weights.any():
        raise InputError("Every sample_weight is zero. Give at least some rows a non-zero weight.")
    return weights


def weighted(source: Source, weights: Array) -> Source:
    """Give each row its weight. Rows of weight zero are left out, so that a constant column cannot seem to vary."""
    in_memory = source.access.in_memory and bool(weights.all())
    return MappedSource(
        source, _weigh, per_row={"weights": weights}, transparent=True, weights=weights, in_memory=in_memory
    )


def _weigh(batch: Batch, window: Window) -> Batch:
    weights = window.per_row["weights"]
    if batch.values.shape[0] != len(weights):
        raise InputError("sample_weight cannot be matched to rows once files are skipped. Remove those files.")
    values, kept = batch.values, np.flatnonzero(weights)
    if len(kept) == len(weights):
        return Batch(values, weights=np.array(weights))
    with on_gpu(gpu_of(values)):
        return Batch(values[from_host(module_of(values), kept)], weights=weights[kept], kept=kept)
