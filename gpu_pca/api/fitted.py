"""What a fitted `PCA` does with its model. None of it changes the estimator or the input."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import get_config

from gpu_pca.api import frames
from gpu_pca.api.applying import Quantity, diagnostics_frame, gather, read_scores
from gpu_pca.api.few_rows import few_scores, scores_of_rows
from gpu_pca.api.gaussian import covariance_matrix, linear_layer
from gpu_pca.api.notices import tell_omissions, tell_unmatched_names, warn
from gpu_pca.arrays import Array, beside, is_instance
from gpu_pca.core.diagnostics import DEFAULT_ALPHA, Limits, write_diagnostics
from gpu_pca.core.features import open_like
from gpu_pca.core.filling import for_imputing
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.model_file import save_model
from gpu_pca.core.options import Options
from gpu_pca.core.reconstruct import restore_shaped, write_imputed
from gpu_pca.core.short_fit import all_rows, is_at_hand
from gpu_pca.core.transform import open_scoring, write_scores
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location, locate
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.outputs.atomic import check_output
from gpu_pca.io.outputs.rows import check_list_column, check_rows_path
from gpu_pca.io.source import Source
from gpu_pca.runtime.progress import make_progress


def is_dask(data: object) -> bool:
    return is_instance(data, "dask.array", "Array") or is_instance(data, "dask.dataframe", "DataFrame")


class FittedMethods(ABC):
    """Not a scikit-learn class, whose wrapper around `transform` could handle neither `out` nor a file's row names."""

    verbose: bool
    _transform_output: str | None = None  # as `set_output` was told

    @property
    @abstractmethod
    def _model(self) -> Model: ...

    @abstractmethod
    def get_feature_names_out(self, input_features: Any = None) -> Array: ...

    @abstractmethod
    def _scoring_options(self) -> Options: ...

    def transform(self, X: Any, *, out: str | PathLike[str] | None = None, list_column: str | None = None) -> Array:
        """The scores of each row: NumPy for NumPy and files, CuPy for CuPy, and a lazy Dask array for Dask.

        Files are read as the fit read its own, and a table's columns are matched by name. With `out`, the scores
        stream to that .npy, .csv or .parquet file; the result is a read-only memory map of a local .npy, else None.
        Rows that were cut from samples of one shape keep it: (n, t, d) tokens give scores of (n, t, k).
        In Parquet, `list_column` names one column of lists that takes the place of the k columns.
        """
        if list_column is not None:
            check_list_column(list_column, None if out is None else _path(out, "out"))
        if out is not None:
            return self._write(X, out, lambda job, model, path: write_scores(job, model, path, list_column))
        library = self._output_library()
        if library is None:
            scores = None if self.verbose else few_scores(self._model, X, self._scoring_options())
            return self._apply(X, "scores") if scores is None else scores
        return self._apply_framed(X, library, self.get_feature_names_out())

    def inverse_transform(self, X: Any) -> Array:
        """Rows in the original units, from their scores. Reshape a row to `sample_shape_` to get an image.

        A model that was fitted with `feature_axis` or `patches` gives back the shape that its rows were cut from.
        """
        model = self._model
        if is_dask(X):
            from gpu_pca.api.lazy import lazy_restored

            return lazy_restored(X, as_source(X, ReadOptions()), model)
        return restore_shaped(model, read_scores(model, X))

    def impute(self, X: Any, out: str | PathLike[str] | None = None) -> Any:
        """X with its gaps filled and every other value as it is. A pandas frame gives a frame; else as `transform`.

        The gaps take the columns' means if `missing="mean"`, and otherwise what the components make of their row.
        """
        model = for_imputing(self._model)
        if out is not None:
            return self._write(X, out, write_imputed, model=model)
        values = self._apply(X, "imputed", model)
        return frames.with_values(X, values, model) if is_instance(X, "pandas", "DataFrame") else values

    def reconstruction_error(self, X: Any) -> Array:
        """Each row's squared distance from its reconstruction, in the original units."""
        return self._apply(X, "errors")

    def score_samples(self, X: Any) -> Array:
        """Each row's log-likelihood under probabilistic PCA, in the original units. It forms no d×d matrix."""
        return self._apply(X, "log_densities")

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        densities = self.score_samples(X)
        with beside(densities):
            return float(densities.mean(dtype=np.float64))

    def get_covariance(self) -> Array:
        """The d×d covariance of probabilistic PCA, in the original units."""
        return covariance_matrix(self._model, False, self._scoring_options().memory_limit)

    def get_precision(self) -> Array:
        """The inverse of `get_covariance()`; a generalised inverse where that is singular."""
        return covariance_matrix(self._model, True, self._scoring_options().memory_limit)

    def summary(self) -> Any:
        """A pandas frame of each component's standard deviation, proportion of variance and cumulative proportion."""
        return frames.summary_frame(self._model)

    def loadings(self) -> Any:
        """A pandas frame with a row for each feature and the columns PC1, PC2, …: `components_`, transposed.

        The index of a labelled array's features holds its coordinates, so `.to_xarray()` gives maps.
        """
        return frames.loadings_frame(self._model)

    def varimax(self, n_components: int | float | None = None) -> tuple[Any, Any]:
        """Rotate the leading components, each times its standard deviation, as R's `varimax` does by default.

        Returns two pandas frames with the columns RC1, RC2, …: the rotated loadings, and the rotation.
        """
        model = self._model
        return frames.varimax_frames(model, model.checked_count(n_components))

    def variables(self) -> Any:
        """A pandas frame of how each feature relates to each component, under the features' names.

        `["correlation"]` is that of the feature with the scores, `["cos2"]` its square, and `["contribution"]` the
        feature's share of the component, in per cent. Each is d × k.
        """
        return frames.variables_frame(self._model)

    def linear(self) -> tuple[Array, Array]:
        """(weight, bias) in float64, with `transform(X) == X @ weight.T + bias` for rows that have no gaps."""
        return linear_layer(self._model, self._scoring_options().memory_limit)

    def scores(self, X: Any) -> Any:
        """`transform(X)` as a pandas frame, with the rows' own names and the columns PC1, PC2, …"""
        frames.check_library("pandas")
        return self._apply_framed(X, "pandas", self._model.output_names)

    def diagnostics(
        self,
        X: Any,
        n_components: int | float | None = None,
        alpha: float = DEFAULT_ALPHA,
        out: str | PathLike[str] | None = None,
    ) -> Any:
        """A pandas frame of how well each row belongs, under the rows' own names.

        `t2` is Hotelling's T² within the leading `n_components`, `q` the squared residual outside them, after scaling,
        and `cos2` the share of the row that they hold. `outlier` marks the rows beyond either limit, which about
        `alpha` of Gaussian rows are. The frame's `attrs` hold the limits. `anomaly` ranks the rows against each other,
        as the report does: above 1 a row stands out, and `reason` says how. With `out`, the rows stream to that file
        with their input and line, and the result is as for `transform`.
        """
        limits = Limits.of(self._model, n_components, alpha)
        if limits.warning:
            warn(limits.warning)
        if out is not None:
            return self._write(X, out, lambda job, model, path: write_diagnostics(job, model, limits, path), True)
        frames.check_library("pandas")
        model, source = self._open(X)
        return self._run(model, source, lambda job: diagnostics_frame(job, model, limits, X))

    def n_components_for(self, share: float) -> int:
        """How many components it takes to pass a share of the variance, as `n_components=share` would choose."""
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
            raise InputError(f"share={share!r} is not valid. It must be above 0 and at most 1, such as 0.95.")
        return self._model.count_for(float(share))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as an .npz file, which `load` and the command line read."""
        model, file = self._model, _path(path, "path")
        check_output(file)
        save_model(model, file)

    def _output_library(self) -> str | None:
        """Return the library that `set_output` or scikit-learn's configuration asks for."""
        library: str = self._transform_output or get_config()["transform_output"]
        if library == "default":
            return None
        frames.check_library(library)
        return library

    def _open(self, X: Any, model: Model | None = None) -> tuple[Model, Source]:
        model = model or self._model
        source = open_like(model, X)
        tell_unmatched_names(source, model)
        return model, source

    def _run(self, model: Model, source: Source, work: Callable[[Job], Array], located: bool = False) -> Array:
        with open_scoring(model, source, self._scoring_options(), make_progress(self.verbose), located) as job:
            result = work(job)
            tell_omissions(source.original, job.log.skipped, model)
        return result

    def _apply(self, X: Any, quantity: Quantity, model: Model | None = None) -> Array:
        model, source = self._open(X, model)
        if is_dask(X) and (source.schema.grid is None or is_instance(X, "dask.array", "Array")):
            from gpu_pca.api.lazy import lazy_results

            tell_omissions(source, {}, model)
            return lazy_results(X, source, model, quantity, self._scoring_options())
        options = self._scoring_options()
        if quantity == "scores" and not (self.verbose or source.schema.grid) and is_at_hand(source, options):
            with suppress(InputError):  # a pass words it
                if (scores := scores_of_rows(model, all_rows(source), options)) is not None:
                    tell_omissions(source, {}, model)
                    return scores
        return self._run(model, source, lambda job: gather(job, model, quantity))

    def _apply_framed(self, X: Any, library: str, columns: Any) -> Any:
        model, source = self._open(X)
        return self._run(model, source, lambda job: framed_scores(job, model, X, library, columns))

    def _write(
        self,
        X: Any,
        out: Any,
        write: Callable[[Job, Model, Location], object],
        located: bool = False,
        model: Model | None = None,
    ) -> Array:
        path = _path(out, "out")
        check_rows_path(path)
        model, source = self._open(X, model)
        check_output(path, [*source.access.files, *_mapped_files(X)])
        self._run(model, source, lambda job: write(job, model, path), located)
        return np.load(path, mmap_mode="r") if isinstance(path, Path) and path.suffix.lower() == ".npy" else None


def framed_scores(job: Job, model: Model, data: Any, library: str, columns: Any) -> Any:
    names: list[str] = []
    return frames.scores_frame(library, gather(job, model, "scores", names), columns, data, job.source, names)


def _mapped_files(data: Any) -> list[Path]:
    """The file behind a memory map, which a source does not list if it reads the caller's own view."""
    while isinstance(data, np.ndarray):
        if name := getattr(data, "filename", None):
            return [Path(name)]
        data = data.base
    return []


def _path(given: Any, argument: str) -> Location:
    if not isinstance(given, str | PathLike):
        raise InputError(f"{argument} must be the name of a file to write, not a {type(given).__name__}.")
    return locate(given)
