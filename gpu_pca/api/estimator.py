"""The scikit-learn estimator: its arguments, its fitting and its state. `fitted` has what it then does."""

import copy
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.exceptions import NotFittedError

from gpu_pca.api.applying import gather
from gpu_pca.api.few_rows import scores_of_rows
from gpu_pca.api.fitted import FittedMethods, framed_scores, is_dask
from gpu_pca.api.gaussian import check_mle_shape, most_likely_count
from gpu_pca.api.notices import tell_omissions, tell_unmatched_names, warn
from gpu_pca.arrays import Array
from gpu_pca.compat import upgraded_estimator
from gpu_pca.core.accumulator import Accumulator
from gpu_pca.core.batches import add_batch, batches_behind, flushed, no_batches, solve_batches
from gpu_pca.core.features import open_like
from gpu_pca.core.fit import Fit
from gpu_pca.core.model import APPLIED, Model
from gpu_pca.core.model_file import load_model
from gpu_pca.core.options import OPTIONS, Options
from gpu_pca.errors import InputError, complete_rows_only
from gpu_pca.io.aligned import aligned_to_rows
from gpu_pca.io.fetch.urls import locate
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Source
from gpu_pca.pickling import StablePickle
from gpu_pca.runtime.progress import make_progress

# Where the work runs, which may change after a fit.
_MACHINE = ("device", "precision", "memory_limit", "device_memory_limit", "client")
_NORMALIZERS = ("auto", "QR", "LU", "none")


def machine_options(arguments: dict[str, Any]) -> Options:
    return Options.checked(**{name: arguments[name] for name in _MACHINE})


@dataclass(frozen=True)
class Request(StablePickle):
    """The arguments of `PCA`, as the engine's options and the few that only the estimator knows."""

    options: Options  # "mle" asks the engine for every component
    as_given: dict[str, Any]  # what a saved model must hold, and `options` does not

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Request":
        given = {name: value for name, value in arguments.items() if name in OPTIONS}
        normalizer = arguments["power_iteration_normalizer"]
        if not isinstance(normalizer, str) or normalizer not in _NORMALIZERS:
            raise InputError(
                f"power_iteration_normalizer={normalizer!r} is not valid. It must be one of {', '.join(_NORMALIZERS)}."
            )
        if arguments["copy"] not in (True, False):
            raise InputError(f"copy={arguments['copy']!r} is not valid. It must be True or False.")
        as_given = {"copy": bool(arguments["copy"]), "power_iteration_normalizer": normalizer}
        if given["random_state"] is None:
            as_given["random_state"] = None
        if isinstance(given["n_components"], str) and given["n_components"] == "mle":
            given["n_components"], as_given["n_components"] = None, "mle"
        return cls(Options.checked(**given), as_given)

    @property
    def is_mle(self) -> bool:
        return "n_components" in self.as_given

    def without_mle(self) -> "Request":
        """Forget "mle", for a model of which too little is left to judge the number of components by."""
        return replace(self, as_given={name: value for name, value in self.as_given.items() if name != "n_components"})

    def on(self, machine: Options) -> "Request":
        return replace(self, options=replace(self.options, **{name: getattr(machine, name) for name in _MACHINE}))

    def check_shape(self, n_samples: int | None, n_features: int) -> None:
        if self.is_mle and n_samples is not None and n_samples > 1:
            check_mle_shape(n_samples, n_features)

    def least_samples(self, n_features: int) -> int:
        count = n_features if self.is_mle else self.options.n_components
        return max(2, self.options.ddof + 1, count if isinstance(count, int) else 0)

    def finish(self, model: Model) -> Model:
        if self.is_mle:
            model = model.truncated(most_likely_count(model))
        return model.having(parameters=model.parameters | self.as_given)


class _TooFewRowsError(InputError, NotFittedError):  # type: ignore[misc]
    """Also an AttributeError, so that `hasattr` answers where there is no result yet."""


class _Solved:
    """An ordinary fitted attribute, except that reading it after `partial_fit` solves first."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, pca: "PCA | None", owner: type) -> Any:
        if pca is None:
            return self
        pca._solve()
        return vars(pca)[self.name]


class PCA(FittedMethods, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal component analysis of data of any size, on a GPU or the CPU.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A number, a share of the variance between 0 and 1, Minka's estimate, or all min(n, d).
    copy, power_iteration_normalizer
        Accepted as in scikit-learn, with no effect. The input is never changed.
    whiten : bool or "zca"
        Give the scores unit variance. "zca" then turns them back, so that `transform` returns d whitened features.
    whiten_epsilon : float
        Added to each variance before whitening divides by its root.
    normalize : bool
        Give each row of scores length 1, after whitening.
    dtype : "float16", "float32", "float64" or None
        The type of the scores. Either of the first two also keeps the components as float32, where that spoils no
        score. None gives float32 for float32 data, and float64 for any other.
    svd_solver : "auto", "covariance_eigh", "gram_eigh", "randomized", "full" or "arpack"
        "auto" takes the cheapest that fits in memory and is accurate enough.
    tol : float
        The randomized solver stops at ‖Cv − λv‖ ≤ tol·λ. 0 is automatic.
    iterated_power : int or "auto"
        A cap on the randomized solver's passes.
    n_oversamples : int
        Extra vectors in the randomized solver's block.
    random_state : int, RandomState, Generator or None
        None is a fixed seed.
    center, scale : bool
        Subtract each column's mean; divide by its standard deviation.
    feature_weights : array, series, xarray, dict, path or None
        A positive factor for each feature, applied after centring and scaling. An array broadcasts to a sample, and
        the others are matched by label.
    ddof : int
        Variances and `scale` divide by n − ddof.
    missing : "error", "drop-rows", "drop-columns", "mean" or "impute"
        What to do about NaN and other missing values. "impute" fills them from the components, until a fit of the
        filled data changes nothing. Dropped rows have NaN scores, and dropped columns have loadings of 0.
    device : "auto", "cpu", "cuda" or "cuda:N"
    precision : "auto", "single" or "double"
    memory_limit, device_memory_limit : int, str or None
        For each process: bytes, or text such as "8GB". By default, what is free.
    client : distributed.Client, str, False or None
        A client, or a scheduler's address or file. By default the active client, else threads, which False asks for
        in any case. It is not pickled.
    checkpoint : path or None
        A folder from which an interrupted `fit` resumes.
    keep_sums : bool
        Keep the d×d sums in the model and its file, so that `merge` and a later `partial_fit` are exact.
    verbose : bool
        Print the plan and the progress to standard error.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_, noise_variance_
        As in scikit-learn, and always NumPy. So are n_components_, n_samples_, n_features_in_ and feature_names_in_.
    scale_ : array
        What each column is divided by: its standard deviation with `scale`, over any feature weight.
    sample_shape_ : tuple
        The shape of one sample before it was flattened.
    report_ : object
        How the fit went: its solver, device, passes, residuals and converged.
    """

    components_, explained_variance_, explained_variance_ratio_ = _Solved(), _Solved(), _Solved()
    singular_values_, noise_variance_, n_components_ = _Solved(), _Solved(), _Solved()
    mean_, scale_, report_ = _Solved(), _Solved(), _Solved()
    # The model without the arrays that the attributes above hold, so that a caller may assign to those.
    _rest = _Solved()
    # What `partial_fit` has summed, and the arguments at its last call.
    _batches: tuple[Accumulator, Request] | None = None
    # For a pickle from before these arguments.
    keep_sums, whiten_epsilon, missing = False, 0.0, "error"
    dtype: Any = None
    normalize = False
    feature_weights: Any = None

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool | str = False,
        whiten_epsilon: float = 0.0,
        normalize: bool = False,
        dtype: Any = None,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        center: bool = True,
        scale: bool = False,
        feature_weights: Any = None,
        ddof: int = 1,
        missing: str = "error",
        device: str = "auto",
        precision: str = "auto",
        memory_limit: int | str | None = None,
        device_memory_limit: int | str | None = None,
        client: Any = None,
        checkpoint: str | PathLike[str] | None = None,
        keep_sums: bool = False,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.whiten_epsilon = whiten_epsilon
        self.normalize = normalize
        self.dtype = dtype
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.center = center
        self.scale = scale
        self.feature_weights = feature_weights
        self.ddof = ddof
        self.missing = missing
        self.device = device
        self.precision = precision
        self.memory_limit = memory_limit
        self.device_memory_limit = device_memory_limit
        self.client = client
        self.checkpoint = checkpoint
        self.keep_sums = keep_sums
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components of an array, a sparse matrix, a data frame, a path, a list of paths or `open_data`.

        Trailing axes are flattened. A row of weight w counts as w rows. `y` is ignored.
        """
        request = Request.of(self.__dict__)
        fit = self._opened(X, request, sample_weight)
        if short := fit.run_short():
            self._take(fit.source, request.finish(short.model))
            return self
        with fit:
            self._run_planned(fit, request)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """`fit(X).transform(X)`, without decoding files or filling a GPU a second time."""
        library = self._output_library()
        if is_dask(X) and library is None:
            return self.fit(X, sample_weight=sample_weight).transform(X)
        request = Request.of(self.__dict__)
        fit = self._opened(X, request, sample_weight, later_reads=1)
        model = None
        if short := fit.run_short():
            model = self._take(fit.source, request.finish(short.model))
            is_plain = library is None and fit.source.schema.grid is None
            if is_plain and (scores := scores_of_rows(model, short.rows, request.options, short.scores)) is not None:
                return scores
        with fit:
            model = model or self._run_planned(fit, request)
            if library is None:
                return gather(fit.job, model, "scores")
            return framed_scores(fit.job, model, X, library, self.get_feature_names_out())

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of any size to a new, fitted or loaded model. A batch that is refused changes nothing.

        With the d×d sums, the result is that of `fit` on all the rows, and is solved when it is next asked for. If the
        model has none, or they cannot fit, its components are updated, and an AccuracyWarning bounds the error.
        """
        with complete_rows_only("partial_fit"):
            return self._add_batch(X, sample_weight, Request.of({**self.__dict__, "missing": "error"}))

    def _add_batch(self, X: Any, sample_weight: Any, request: Request) -> Self:
        if self.__sklearn_is_fitted__():
            before = self._batches[0] if self._batches else None
            outline = before.outline if before else self._model
            source = open_like(outline.with_missing("error"), X)
            tell_unmatched_names(source, outline)
            before = before or batches_behind(outline, request.options)
        else:
            source, outline = as_source(X, ReadOptions()), None
            before = no_batches(source)
        request = replace(request, options=request.options.for_features(before.outline))
        sample_weight = aligned_to_rows(sample_weight, "sample_weight", X, source)
        sums = add_batch(before, source, sample_weight, request.options, make_progress(self.verbose))
        request = request.without_mle() if sums.result else request
        told, skipped = before.outline.report.skipped, sums.outline.report.skipped
        tell_omissions(source, {name: why for name, why in skipped.items() if name not in told}, outline)
        for name, attribute in vars(PCA).items():
            if isinstance(attribute, _Solved):
                self.__dict__.pop(name, None)
        self._describe(sums.outline, sums.n_samples)
        self._batches = sums, request.on(Options())
        return self

    def truncated(self, n_components: int | float) -> Self:
        """A new estimator with only the leading components: a number of them, or enough for a share of the variance."""
        model = self._model
        count = None if isinstance(n_components, str) else Options.checked(n_components=n_components).n_components
        if isinstance(count, float):
            count = model.count_for(count)
        if count is None or count > model.n_components:
            raise InputError(
                f"The model has {model.n_components} components, and cannot be cut to {n_components!r}. "
                "Ask for no more than that, or fit again with a larger n_components."
            )
        other: Self = clone(self).set_params(n_components=count)
        other._adopt(copy.deepcopy(model.truncated(count)))
        return other

    @property
    def _model(self) -> Model:
        """The model as the attributes, and the arguments that need no new fit, stand now."""
        rest: Model = self._rest
        applied = ((name, OPTIONS[name].checked(getattr(self, name))) for name in APPLIED)
        parameters = {name: value for name, value in rest.parameters.items() if name not in APPLIED}
        parameters |= {name: value for name, value in applied if name == "whiten" or value != OPTIONS[name].default}
        return rest.having(
            components=np.asarray(self.components_),
            variances=np.asarray(self.explained_variance_),
            mean=np.asarray(self.mean_, np.float64),
            scale=np.asarray(self.scale_, np.float64) if parameters["scale"] or rest.feature_weights else None,
            whiten=parameters["whiten"],
            parameters=parameters,
        )

    @property
    def _model_with_sums(self) -> Model:
        """The model with the sums of `partial_fit`, which it otherwise holds only on request."""
        model, batches = self._model, self._batches and self._batches[0]
        if model.sums or not batches or not (batches.sums or batches.waiting) or batches.treatment:
            return model
        return replace(model, sums=flushed(batches, self._scoring_options()).sums)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """pca0, pca1, …; for ZCA, the names of the features."""
        names = OneToOneFeatureMixin if self.whiten == "zca" else ClassNamePrefixFeaturesOutMixin
        return names.get_feature_names_out(self, input_features)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have `transform` and `fit_transform` return "pandas" or "polars" frames, or the "default" arrays."""
        super().set_output(transform=transform)
        self._transform_output = transform or self._transform_output
        return self

    def _scoring_options(self) -> Options:
        return machine_options(self.__dict__)

    def _opened(self, X: Any, request: Request, sample_weight: Any, later_reads: int = 0) -> Fit:
        fit = Fit(X, request.options, make_progress(self.verbose), sample_weight, later_reads)
        if fit.sample_weight is None:
            request.check_shape(fit.source.n_rows, fit.source.n_features)
        return fit

    def _run_planned(self, fit: Fit, request: Request) -> Model:
        model = request.finish(fit.run())
        return self._take(fit.job.source, model)

    def _take(self, source: Source, model: Model) -> Model:
        self._adopt(model)
        self.__dict__.pop("_batches", None)
        tell_omissions(source.original, model.report.skipped)
        if model.report.omissions:
            warn(" ".join(model.report.omissions))
        return model

    def _solve(self) -> None:
        if self._batches is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with appropriate arguments "
                "before using this estimator."
            )
        sums, request = self._batches
        request = request.on(self._scoring_options())
        if sums.n_samples < (needed := request.least_samples(sums.outline.n_features)):
            raise _TooFewRowsError(
                f"partial_fit has seen {sums.n_samples} sample(s), and a result needs {needed}. Give it more rows."
            )
        self._adopt(request.finish(solve_batches(sums, request.options, make_progress(self.verbose))))

    def _adopt(self, model: Model) -> None:
        self._describe(model, model.n_samples)
        self.__dict__.update(
            components_=model.components,
            explained_variance_=model.variances,
            explained_variance_ratio_=model.ratios,
            singular_values_=np.sqrt(model.variances * model.divisor),
            noise_variance_=model.noise_variance,
            n_components_=model.n_components,
            mean_=model.mean,
            scale_=np.ones(model.n_features) if model.scale is None else model.scale,
            report_=model.report,
            _rest=model.having(components=None, variances=None, mean=None, scale=None),
        )

    def _describe(self, model: Model, n_samples: int) -> None:
        """The attributes that need no solve."""
        self.n_samples_, self.n_features_in_, self.sample_shape_ = n_samples, model.n_features, model.sample_shape
        if model.feature_names is None:
            self.__dict__.pop("feature_names_in_", None)
        else:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return "n_samples_" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"] if self.dtype is None else []
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A client is a connection of this process."""
        return {**super().__getstate__(), "client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_estimator(state))

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = copy.copy(self)
        other.__dict__.update(copy.deepcopy(self.__getstate__(), memo), client=self.client)
        return other

    def __sklearn_clone__(self) -> Self:
        detached = copy.copy(self)
        detached.client = None
        other: Self = BaseEstimator.__sklearn_clone__(detached)
        other.client = self.client
        return other.set_output(transform=self._transform_output) if self._transform_output else other


def from_model(model: Model) -> PCA:
    known = PCA._get_param_names()
    pca = PCA(**{name: value for name, value in model.parameters.items() if name in known})
    pca._adopt(model)
    return pca


def load(path: str | PathLike[str]) -> PCA:
    """The fitted estimator that `PCA.save` or `gpu-pca fit -o` wrote."""
    return from_model(load_model(locate(path), with_sums=True))
