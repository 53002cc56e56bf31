"""The public functions beside the estimator: `merge` and `mean_and_covariance`."""

from collections.abc import Iterable, Sized
from functools import partial
from itertools import count
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

from gpu_pca.api.estimator import PCA, from_model
from gpu_pca.api.notices import tell_omissions
from gpu_pca.arrays import Array
from gpu_pca.core.merging import ShardModel, merge_shards
from gpu_pca.core.model_file import load_model
from gpu_pca.core.options import Options
from gpu_pca.core.summing import scatter_of
from gpu_pca.errors import InputError, complete_rows_only
from gpu_pca.io.aligned import aligned_to_rows
from gpu_pca.io.fetch.urls import locate
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.runtime.progress import Progress, make_progress
from gpu_pca.solvers.columns import DOUBLE_SMALLEST_VARIANCE

Given: TypeAlias = PCA | str | PathLike[str]
_REMEDY = "Raise the limit, or use PCA, which finds the leading eigenvectors without that matrix."


def merge(models: Iterable[Given], n_components: int | float | None = None) -> PCA:
    """One model of all the rows behind `models`, which are fitted estimators or the paths of model files.

    It equals one fit if every model has its sums (`keep_sums=True`). Otherwise their components are merged, and an
    AccuracyWarning bounds the error. `n_components` is a number or a share of the variance; by default it is that of
    the models. Files, and the items of a generator, are held two at a time.
    """
    if isinstance(models, str) or not isinstance(models, Iterable):
        raise InputError(f"models must be a list of fitted estimators or of paths, not a {type(models).__name__}.")
    if isinstance(n_components, str):
        raise InputError(f"n_components={n_components!r} is not valid here. Give a number, or a share of the variance.")
    options, shards = Options.checked(n_components=n_components), map(_shard, count(), models)
    return from_model(merge_shards(list(shards) if isinstance(models, Sized) else shards, options, Progress()))


def _shard(position: int, given: object) -> ShardModel:
    if isinstance(given, str | PathLike):
        path = locate(given)
        return ShardModel(str(path), partial(load_model, path))
    if not isinstance(given, PCA) or not given.__sklearn_is_fitted__():
        kind = "a PCA that is not fitted" if isinstance(given, PCA) else f"a {type(given).__name__}"
        raise InputError(f"models[{position}] is {kind}. Give fitted gpu_pca.PCA estimators, or paths of model files.")
    return ShardModel(f"models[{position}]", lambda with_sums: given._model_with_sums, is_shared=True)


def mean_and_covariance(
    X: Any,
    *,
    correlation: bool = False,
    ddof: int = 1,
    sample_weight: Any = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
    device_memory_limit: int | str | None = None,
    client: Any = None,
    verbose: bool = False,
) -> tuple[Array, Array]:
    """The columns' means and their d×d covariance matrix, in one pass, as float64 NumPy arrays.

    Parameters
    ----------
    X : anything that `PCA.fit` takes
    correlation : bool
        Return the correlation matrix. A constant column's row and column are zero in it, the diagonal included.
    ddof, sample_weight, device, memory_limit, device_memory_limit, client, verbose
        As for `PCA`.
    """
    if not isinstance(correlation, bool | np.bool_):
        raise InputError(f"correlation={correlation!r} is not valid. It must be True or False.")
    options = Options.checked(
        ddof=ddof, device=device, memory_limit=memory_limit, device_memory_limit=device_memory_limit, client=client
    )
    with complete_rows_only("mean_and_covariance"):
        source = as_source(X, ReadOptions())
        sample_weight = aligned_to_rows(sample_weight, "sample_weight", X, source)
        scatter, skipped = scatter_of(source, options, make_progress(verbose), sample_weight, _REMEDY)
    moments, matrix = scatter.moments, scatter.matrix
    if moments.weight <= options.ddof:
        raise InputError(
            f"{source.name} counts as {moments.weight:g} row(s), which ddof={ddof} leaves nothing of. "
            "Give more rows or larger weights, or use ddof=0."
        )
    varies = moments.varies
    if (faint := np.flatnonzero(varies & (moments.squares < DOUBLE_SMALLEST_VARIANCE * moments.weight))).size:
        raise InputError(f"Column {faint[0]} varies so little that its squares underflow. Multiply it by a constant.")
    if correlation:
        _standardise(matrix, varies)
    else:
        matrix /= moments.weight - options.ddof
    tell_omissions(source, skipped)
    return moments.mean, matrix


def _standardise(matrix: Array, varies: Array) -> None:
    spreads = np.sqrt(np.where(varies, matrix.diagonal(), 1.0))
    for row, spread in zip(matrix, spreads, strict=True):
        row /= spread * spreads  # one divisor for both (i, j) and (j, i), which keeps the symmetry exact
    np.clip(matrix, -1, 1, out=matrix)
    np.fill_diagonal(matrix, varies)
