"""How a fitted model treats the gaps in the rows that it is given."""

from dataclasses import replace

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_SINGLE, Array
from gpu_pca.core.model import Model
from gpu_pca.errors import InputError, advice
from gpu_pca.reductions.gaps import Filling
from gpu_pca.solvers.completion import LEAST_FREEDOM, LEAST_NOISE, Counts, filling_dtype, shrinkage_of


def most_gaps(mode: str, columns: int) -> int:
    """A row with more is dropped. One with no value at all is dropped in every mode."""
    return 0 if mode == "drop-rows" else int(columns) - 1


def for_imputing(model: Model) -> Model:
    """Gaps are filled from the components, unless the model is set to fill in the means."""
    if model.read_options.patches:
        raise InputError(
            "A model of patches cannot impute, since a pixel may lie in several patches or in none. Use "
            "`gpu-pca reconstruct` or inverse_transform(transform(X)), which rebuild every pixel."
        )
    return replace(model.with_missing("mean" if model.missing == "mean" else "impute"), whiten=False)


def filling_of(model: Model, precision: str, for_values: bool = False) -> Filling | None:
    """Return how the model fills gaps for the scores, or `for_values` that are handed back; None if gaps are errors."""
    if (mode := model.missing) == "error":
        return None
    plain = Filling(model.mean, most_gaps(mode, model.n_used), model.dropped_columns)
    if mode == "drop-rows":
        return plain
    if mode == "mean":
        means = model.mean if model.parameters["center"] else model.column_means
        if means is None:
            raise InputError(
                advice('This model is not centred, and has no means to fill in. Fit it with {missing="mean"}.')
            )
        return Filling(means, plain.most_gaps, model.dropped_columns)
    variances, counts, noise = model.variances, _counts(model), _noise(model)
    # Among fewer rows than columns, each component gathers the noise of many columns. The fit must allow for that, and
    # the values that completed it are to come back. A row's own scores feel only the noise of one column.
    if not (for_values and model.filled_weight):
        noise *= counts.rank / counts.columns
    shrinkage = shrinkage_of(variances, noise, LEAST_NOISE if model.components.dtype == DOUBLE else 8 * EPS_SINGLE)
    if not (used := np.count_nonzero(shrinkage)):
        return plain
    basis = model.components[:used] * np.sqrt(shrinkage[:used])[:, None]
    if model.column_variances is not None:  # rounding must not make a constant column vary
        basis *= model.column_variances > 0
    return replace(
        plain, basis=basis, scale=model.scale, dtype=filling_dtype(variances, shrinkage, precision == "double")
    )


def _counts(model: Model) -> Counts:
    rows = model.divisor + model.parameters["ddof"]
    return Counts(rows, model.n_used, model.filled_weight, model.parameters["center"])


def _noise(model: Model) -> float:
    """Return the variance that noise alone would give a component of the fit."""
    counts = _counts(model)
    if model.n_components >= counts.rank:
        # With every direction, any noise below the least variance gives a gap its Gaussian conditional mean.
        return float(model.variances[: counts.rank].min()) / 2
    return counts.noise(model.n_components, max(0.0, model.total_variance - float(model.variances.sum())))


def unexplained(model: Model, variances: Array) -> Array:
    """Return each column's variance, less its part in these variances along the leading components."""
    components, whole = model.components[: len(variances)], model.column_variances
    whole = model.total_variance / model.n_features if whole is None else whole
    return np.maximum(whole - np.einsum("k,kd,kd->d", variances, components, components), 0)


def with_deficits(model: Model, seen: Array, imputed: bool) -> Model:
    """Return the model with what its filled rows lack of complete ones, given the share of each column that was seen.

    Gaps are taken to fall at random within a column. With q for the share seen along a component, s for its shrinkage
    and ψ for the noise along it, complete rows of variance λ give filled ones (q²·(λ − ψ) + q·ψ) / (1 − (1 − q)·s)².
    """
    variances, counts, total = model.variances, _counts(model), model.total_variance
    k, d, overall = model.n_components, counts.columns, 1 - counts.filled / (counts.rows * counts.columns)
    shrinkage = shrinkage_of(variances, _noise(model)) * imputed
    # A filled value leaves no residual. A real one would, and the more so the more its column pulls the scores.
    leverages = np.minimum(np.einsum("k,kd,kd->d", shrinkage, model.components, model.components), 1 - 1e-6)
    spent = float(shrinkage.sum())
    freedom = max(1 - (1 - overall) * d * counts.rows / ((d - spent) * (counts.rows - spent)), LEAST_FREEDOM * overall)
    noises = unexplained(model, variances * (shrinkage > 0))
    noises *= 1 + (1 - seen) / seen * (1 + leverages / (1 - leverages) / freedom)
    q, noise = (np.einsum("kd,kd,d->k", model.components, model.components, one) for one in (seen, noises))
    complete = np.maximum(noise + (variances * (1 - (1 - q) * shrinkage) ** 2 - q * noise) / q**2, variances)
    left = 0.0 if model.holds_all_variance else max(0.0, total - float(variances.sum()))
    complete_left = left and max(left, float(noises.sum() - complete[shrinkage == 0].sum()))
    tail, residuals = model.tail, unexplained(model, variances)
    if tail and tail[0] and left and residuals.any():
        # Gaps shrink the diagonal of the residuals' covariance by q, and its other entries by q².
        diagonals = residuals / total, residuals / seen * (complete_left / total / (residuals / seen).sum())
        before, after = (d / (d - k) * (one @ one) + one.sum() ** 2 / counts.rows for one in diagonals)
        squares = float(after + max(tail[0] - before, 0) / overall**4)
        tail = squares, max(tail[1] * (squares / tail[0]) ** 1.5, float((diagonals[1] ** 3).sum()))
    return replace(model, deficits=np.append(complete - variances, complete_left - left), tail=tail)


def as_if_complete(model: Model) -> Model:
    """Return the model with the variances that complete rows have, which are larger than those of filled rows."""
    if not model.filled_weight or not model.total_variance:
        return model
    if model.deficits is None:  # a file may say only how many values were filled
        share = 1 - model.filled_weight / (_counts(model).rows * model.n_used)
        model = with_deficits(model, np.full(model.n_features, share), model.missing != "mean")
    assert model.deficits is not None
    total = model.total_variance + float(model.deficits.sum())
    unit = model.total_variance / total
    tail = model.tail and (model.tail[0] * unit**2, model.tail[1] * unit**3)
    variances = model.variances + model.deficits[:-1] * (model.variances > 0)
    return replace(model, variances=variances, total_variance=total, tail=tail)


def gaps_lines(filled: int, dropped: int) -> list[str]:
    """What a pass for scores did about gaps."""
    lines = [f"Filled {counted(filled, 'missing value')}."] if filled else []
    return lines + ([f"Wrote NaN for {counted(dropped, 'row')} with missing values."] if dropped else [])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
