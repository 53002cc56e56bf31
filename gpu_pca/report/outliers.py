"""The rows and the groups that stand out, with what the page says of each."""

from dataclasses import dataclass

import numpy as np

from gpu_pca.arrays import Array, largest
from gpu_pca.core.anomalies import FAR_OUT, POORLY_RECONSTRUCTED, REASONS
from gpu_pca.plots.image_tiles import reconstruct_columns
from gpu_pca.plots.loading_plots import feature_name
from gpu_pca.report.row_summary import Detail, RowSummary

# A clean set shows this many of the rows that come nearest, and a group this many of its own.
NEAREST_SHOWN, GROUP_SHOWN = 4, 6


@dataclass(frozen=True)
class Blame:
    """The measured feature that adds most to a row's distance."""

    feature: str
    value: float
    expected: float  # the reconstruction if `is_rebuilt`, and else the mean
    is_rebuilt: bool


@dataclass(frozen=True)
class Outlier:
    place: int
    anomaly: float
    reason: str  # empty within the limit
    component: int | None = None  # the one that adds most to T², for a row that is far out
    blame: Blame | None = None


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    examples: Array


class Outliers:
    """The leading rows of the ranking. The rows of a group are shown together, and not one by one."""

    def __init__(self, summary: RowSummary) -> None:
        self.summary, anomaly, groups = summary, summary.anomaly, summary.ranked.group
        alone = np.where(groups > 0, -1, anomaly)
        count = min(summary.strays, summary.excerpt.outliers) or NEAREST_SHOWN * (not summary.group_sizes)
        self.listed = [self._explain(place) for place in largest(alone, count) if alone[place] > 0]
        self.groups = []
        for number, size in sorted(summary.group_sizes.items()):
            members = np.flatnonzero(groups == number)
            self.groups.append(Group(f"group {number}", size, members[:: -(-len(members) // GROUP_SHOWN) or 1]))

    def _explain(self, place: int) -> Outlier:
        summary, limits = self.summary, self.summary.limits
        anomaly, parts, detail = float(summary.anomaly[place]), summary.ranked.parts[place], summary.detail(place)
        if anomaly <= 1:
            return Outlier(int(place), anomaly, "")
        component = blame = None
        if detail and parts.argmax() == FAR_OUT:
            component = int((np.square(detail.scores[: limits.rank]) / limits.variances).argmax())
        if detail and not summary.thumbnails and np.isfinite(detail.values).any():
            blame = self._blame(detail, bool(parts[POORLY_RECONSTRUCTED] > parts[FAR_OUT]))
        return Outlier(int(place), anomaly, REASONS[parts.argmax()], component, blame)

    def _blame(self, detail: Detail, by_q: bool) -> Blame:
        model, limits = self.summary.model, self.summary.limits
        scores, scale = detail.scores[: limits.rank], 1 if model.scale is None else model.scale
        if by_q:
            expected = reconstruct_columns(model, scores, self.summary.excerpt.columns)
            shares = np.abs(detail.values - expected) / scale
        else:  # the terms of T² = x · Pᵀ Λ⁻¹ z
            expected, weights = model.mean, (scores / limits.variances) @ model.components[: limits.rank]
            shares = (detail.values - expected) / scale * weights
        index = int(np.nanargmax(shares))
        return Blame(feature_name(model, index), float(detail.values[index]), float(expected[index]), by_q)
