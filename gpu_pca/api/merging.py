"""`gpu_pca.merge`"""

from collections.abc import Iterable, Sized
from functools import partial
from itertools import count
from os import PathLike
from typing import TypeAlias

from gpu_pca.api.estimator import PCA, from_model
from gpu_pca.core.merging import Shard, merge_shards
from gpu_pca.core.model_file import load_model
from gpu_pca.core.options import Options
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import locate
from gpu_pca.runtime.progress import Progress

Given: TypeAlias = PCA | str | PathLike[str]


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


def _shard(position: int, given: object) -> Shard:
    if isinstance(given, str | PathLike):
        path = locate(given)
        return Shard(str(path), partial(load_model, path))
    if not isinstance(given, PCA) or not given.__sklearn_is_fitted__():
        kind = "a PCA that is not fitted" if isinstance(given, PCA) else f"a {type(given).__name__}"
        raise InputError(f"models[{position}] is {kind}. Give fitted gpu_pca.PCA estimators, or paths of model files.")
    return Shard(f"models[{position}]", lambda with_sums: given._model_with_sums, is_shared=True)
