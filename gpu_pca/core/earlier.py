"""Going on from a model: what it still says of its rows, and what the model that follows it inherits."""

import hashlib
import math
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_DOUBLE, Array, DType, result_dtype
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import AccuracyWarning, InputError
from gpu_pca.reductions.moments import Moments
from gpu_pca.reductions.scatter import Earlier, LowRankScatter
from gpu_pca.solvers.base import Solution
from gpu_pca.solvers.settings import Settings

# Settings that say how a model was found, and not what it is a model of.
_OF_THE_METHOD = ("svd_solver", "tol", "iterated_power", "n_oversamples", "random_state", "precision")
_APPROXIMATE = "The model is approximate"
_LEAST_SPARE = 10


def carried_rank(count: int) -> int:
    """The directions to carry from batch to batch, or from shard to shard, for a result with `count` of them."""
    return count + max(count, _LEAST_SPARE)


def shared_settings(model: Model) -> dict[str, Any]:
    """Those that a model of more rows has in common with this one."""
    own = {"n_components", "keep_sums", *_OF_THE_METHOD}
    return {name: model.parameters.get(name, unset) for name, unset in vars(Settings()).items() if name not in own}


def options_for_update(model: Model, asked: Options, stated: Collection[str]) -> Options:
    """The model's settings, except those that are `stated` or that differ from their defaults in `asked`."""
    unset, count = vars(Settings()), asked.n_components
    kept = {name: value for name, value in shared_settings(model).items() if getattr(asked, name) == unset[name]}
    options = replace(asked, **{name: value for name, value in kept.items() if name not in stated})
    if model.sums:
        before = model.parameters["n_components"]
        count = count or (before if isinstance(before, float) else model.n_components)
        return replace(options, n_components=count, keep_sums=True)
    check_treatment(model.treatment, options)
    if options.share and model.discarded:
        raise InputError(
            "The model has no sums, so the components that a share of the variance takes can no longer be counted. "
            "Give n_components as a whole number, or leave it out."
        )
    return replace(options, n_components=count or model.n_components)


def check_treatment(treatment: tuple[bool, bool], options: Options) -> None:
    """For a model without sums. Its components stand for the rows only as those were centred and scaled."""
    if treatment != (options.center, options.scale):
        raise InputError(
            "Centring and scaling cannot change in an update of a model that has no sums. Leave them as they were, "
            "or fit all the rows again."
        )
    if options.keep_sums:
        raise InputError(
            "The model has no sums, and new rows cannot bring them back. Go on without keep_sums, or fit all the rows "
            "again with it."
        )


def statistics_behind(model: Model, options: Options) -> Earlier:
    if not model.sums and model.feature_weights != options.feature_weights:
        raise InputError(
            "feature_weights cannot change in an update of a model that has no sums. Leave them as they were, or fit "
            "all the rows again."
        )
    return model.sums or low_rank_behind(model)


def low_rank_behind(model: Model, name: str = "The model") -> LowRankScatter:
    factor, divisor = model.components.astype(DOUBLE), model.divisor
    if abs(factor @ factor.T - np.eye(len(factor))).max(initial=0) > 1e-3:
        raise InputError(
            f"{name} has components that were changed after its fit. Go on from the model as it was fitted."
        )
    factor *= np.sqrt(model.variances * divisor)[:, None]
    shown = np.einsum("ij,ij->j", factor, factor)  # what the components show of each column's sum of squares
    units = np.ones(len(shown)) if model.scale is None else model.scale**2
    if not model.parameters["scale"]:
        constant = (shown <= (32 * EPS_DOUBLE) ** 2 * shown.sum()) & (not model.discarded)
        # Only the total of what was discarded is known, and only the total matters.
        mean = model.mean
        squares = (shown + model.discarded * divisor / len(shown)) * units
    else:
        mean, constant = _scaled_columns(model, shown, name)
        squares = units * divisor * (np.ravel(model.feature_weights) ** 2 if model.feature_weights else 1)
    if model.scale is not None:
        factor *= model.scale
    empty = constant & (model.parameters["center"] or mean == 0)
    factor[:, empty] = 0
    weight = divisor + model.parameters["ddof"]
    moments = Moments(model.n_samples, weight, mean.copy(), np.zeros(len(mean)), np.where(constant, 0, squares))
    # No direction outside the components has more variance than the last of them, nor more than all that is left.
    most = min(model.discarded, model.shortfall + model.variances.min(initial=math.inf))
    return LowRankScatter(moments, factor, np.where(empty, 0, most * divisor * units), model.parameters["center"])


def _scaled_columns(model: Model, shown: Array, name: str) -> tuple[Array, Array]:
    """The columns' means, and which of them are constant. Those have a scale of 1, and so may one that varies."""
    if model.uncentred is not None:
        return model.uncentred[0], model.uncentred[1] == 0
    if not model.parameters["center"]:
        raise InputError(
            f"{name} was scaled and not centred by an earlier release, and lacks the means from which new scales "
            "would follow. Fit it again."
        )
    if model.feature_weights:
        return model.mean, model.column_variances == 0
    # Each column that varies adds 1 to the total variance.
    order = np.argsort(np.where(model.scale == 1, shown, np.inf), kind="stable")
    constant = np.zeros(len(shown), bool)
    constant[order[: max(0, len(shown) - round(model.total_variance))]] = True
    return model.mean, constant & (model.scale == 1)


def mark_of(model: Model) -> str:
    """The same for two fits of the same rows, whatever their number of components, and otherwise not."""
    fractions, exponents = np.frexp(np.append(model.mean, model.total_variance))
    # Rounded, since two fits differ in their last digits. Adding zero turns −0 into 0.
    numbers = np.rint(fractions * 2.0**36) + 0.0, exponents.astype(np.int64), np.rint(model.components[:1] * 2**9) + 0.0
    return hashlib.sha256(
        b"".join(part.astype(DOUBLE).tobytes() for part in (np.array(model.n_samples), *numbers))
    ).hexdigest()[:16]


def outline_of(model: Model) -> Model:
    """What a model hands on beside its statistics: how rows are read, what it is made of, and what it had to report."""
    if model.filled_weight or model.dropped_columns is not None:
        raise InputError(
            "A model whose gaps were filled, or whose columns were dropped, cannot be merged or updated: that was "
            'decided from its own rows alone. Fit all the rows at once, or use missing="drop-rows".'
        )
    # With sums, nothing is left of the solver's doubts. The bound is stated afresh.
    warned = [] if model.sums else [text for text in model.report.warnings if not text.startswith(_APPROXIMATE)]
    outline = replace(model.truncated(0), sums=None, parts=model.parts or (mark_of(model),))
    return replace(outline, report=replace(outline.report, warnings=warned))


def common_dtype(first: DType, second: DType) -> DType:
    """Results are in float32 only if they would be for both."""
    return np.promote_types(first, second) if result_dtype(first) == result_dtype(second) else DOUBLE


def continued(model: Model, outline: Model, earlier: Earlier, solution: Solution) -> Model:
    """`model` is that of the solution, which was found from `earlier` and more rows."""
    before, report, scale = outline.report, model.report, solution.columns.scale
    report = replace(
        report,
        skipped={**before.skipped, **report.skipped},
        notes=[*dict.fromkeys([*before.notes, *report.notes])],
        warnings=[*dict.fromkeys([*before.warnings, *report.warnings])],
    )
    inherited = ("sample_shape", "feature_names", "feature_axes", "is_image", "read_options", "parts")
    model = replace(model, report=report, **{name: getattr(outline, name) for name in inherited})
    if not isinstance(earlier, LowRankScatter) or not earlier.lost.any():
        return model
    # By Weyl's inequality, no variance is short by more than the norm of what was lost.
    norm = float((earlier.lost if scale is None else earlier.lost / scale**2).max()) / model.divisor
    shortfall = max(0.0, min(norm, model.total_variance - float(model.variances.sum())))
    if not model.parameters["scale"]:  # the columns' own variances were lost with the sums
        model = replace(model, spread_range=None, column_variances=None)
    return replace(model, shortfall=shortfall, tail=None)


def with_bound_stated(model: Model) -> Model:
    """Warn of a shortfall, and put the warning into the report."""
    if not model.shortfall or not model.n_components:
        return model
    bound, variances = _rounded_up(model.shortfall), model.variances[model.variances > 0]
    shares = [f"{_rounded_up(100 * bound / variance):,g}%" for variance in (*variances[:1], *variances[-1:])]
    text = f"{_APPROXIMATE}, since it was built on components without their sums. "
    text += f"Each variance may be too low by up to {bound:g}"
    text += f", which is {shares[0]} of the first and {shares[1]} of the last. " if shares else ". "
    if len(variances) < model.n_components:
        text += f"Nothing is known of variances from {len(variances) + 1} on, which are reported as 0. "
    text += "More components narrow that. For an exact result, use keep_sums=True from the start, or fit all at once."
    warnings.warn(text, AccuracyWarning, stacklevel=3)
    return replace(model, report=replace(model.report, warnings=[*model.report.warnings, text]))


def _rounded_up(number: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1)
    return math.ceil(number / unit) * unit
