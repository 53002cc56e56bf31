"""How a fitted model treats the gaps in the rows that it is given."""

from dataclasses import replace

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_SINGLE
from gpu_pca.core.model import Model
from gpu_pca.errors import InputError
from gpu_pca.reductions.gaps import Filling
from gpu_pca.solvers.completion import LEAST_NOISE, Counts, filling_dtype, shrinkage_of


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


def filling_of(model: Model, precision: str) -> Filling | None:
    """None where a gap is an error."""
    if (mode := model.missing) == "error":
        return None
    plain = Filling(model.mean, most_gaps(mode, model.n_used), model.dropped_columns)
    if mode == "drop-rows":
        return plain
    if mode == "mean":
        means = model.mean if model.parameters["center"] else model.column_means
        if means is None:
            raise InputError('This model is not centred, and has no means to fill in. Fit it with missing="mean".')
        return Filling(means, plain.most_gaps, model.dropped_columns)
    rows = model.divisor + model.parameters["ddof"]
    counts = Counts(rows, model.n_used, model.filled_weight, model.parameters["center"])
    variances = model.variances
    noise = counts.noise(model.n_components, max(0.0, model.total_variance - float(variances.sum())))
    if model.n_components >= counts.rank:
        # With every direction, any noise below the least variance gives a gap its Gaussian conditional mean.
        noise = float(variances[: counts.rank].min()) / 2
    shrinkage = shrinkage_of(variances, noise, LEAST_NOISE if model.components.dtype == DOUBLE else 8 * EPS_SINGLE)
    if not (used := np.count_nonzero(shrinkage)):
        return plain
    basis = model.components[:used] * np.sqrt(shrinkage[:used])[:, None]
    if model.column_variances is not None:  # rounding must not make a constant column vary
        basis *= model.column_variances > 0
    return replace(
        plain, basis=basis, scale=model.scale, dtype=filling_dtype(variances, shrinkage, precision == "double")
    )


def gaps_lines(filled: int, dropped: int) -> list[str]:
    """What a pass for scores did about gaps."""
    lines = [f"Filled {counted(filled, 'missing value')}."] if filled else []
    return lines + ([f"Wrote NaN for {counted(dropped, 'row')} with missing values."] if dropped else [])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
