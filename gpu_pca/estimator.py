"""The scikit-learn estimator."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpu_pca.arrays import Array, is_on_gpu
from gpu_pca.engine.fitting import Fit, open_fit
from gpu_pca.engine.scoring import collect, open_like, open_scoring
from gpu_pca.model import Model
from gpu_pca.model_file import load_model, save_model
from gpu_pca.options import Options
from gpu_pca.outputs.atomic import check_output
from gpu_pca.progress import make_progress
from gpu_pca.sources.base import ReadOptions
from gpu_pca.sources.opening import as_source


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal component analysis of data of any size, on a GPU or the CPU."""

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        center: bool = True,
        scale: bool = False,
        ddof: int = 1,
        device: str = "auto",
        precision: str = "auto",
        memory_limit: int | str | None = None,
        device_memory_limit: int | str | None = None,
        client: Any = None,
        checkpoint: str | PathLike[str] | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.center = center
        self.scale = scale
        self.ddof = ddof
        self.device = device
        self.precision = precision
        self.memory_limit = memory_limit
        self.device_memory_limit = device_memory_limit
        self.client = client
        self.checkpoint = checkpoint
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        with open_fit(as_source(X, ReadOptions()), self._options(), make_progress(self.verbose)) as job:
            self._adopt(Fit(job, sample_weight).run())
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        with open_fit(as_source(X, ReadOptions()), self._options(), make_progress(self.verbose)) as job:
            self._adopt(Fit(job, sample_weight, later_reads=1).run())
            return collect(job, self._model, lambda scored: scored.scores)

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        source = open_like(self._model, X)
        with open_scoring(self._model, source, self._options(), make_progress(self.verbose)) as job:
            return collect(job, self._model, lambda scored: scored.scores)

    def inverse_transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._model.restore(X if is_on_gpu(X) else np.asarray(X))

    def save(self, path: str | PathLike[str]) -> None:
        check_is_fitted(self)
        check_output(Path(path))
        save_model(self._model, Path(path))

    def _options(self) -> Options:
        return Options.checked(**{name: value for name, value in vars(self).items() if name in Options.__annotations__})

    def _adopt(self, model: Model) -> None:
        self._model = model
        self.components_ = model.components
        self.explained_variance_ = model.variances
        self.explained_variance_ratio_ = model.ratios
        self.singular_values_ = np.sqrt(model.variances * model.divisor)
        self.mean_ = model.mean
        self.scale_ = np.ones(model.n_features) if model.scale is None else model.scale
        self.n_components_ = self._n_features_out = model.n_components
        self.n_samples_ = model.n_samples
        self.n_features_in_ = model.n_features
        self.sample_shape_ = model.sample_shape
        self.report_ = model.report


def load(path: str | PathLike[str]) -> PCA:
    """The fitted estimator that `PCA.save` or `gpu-pca fit -o` wrote."""
    model = load_model(Path(path))
    pca = PCA(**model.parameters)
    pca._adopt(model)
    return pca
