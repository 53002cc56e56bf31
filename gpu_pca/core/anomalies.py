"""One ranking of the rows that are unlike the rest of their set.

T² and Q miss strays that come in a group, since the group takes a component of its own. So each row is also measured
by its distance to the neighbour at a tenth of the set, which no smaller group can supply. Real data is seldom
Gaussian, so every measure is counted from the set's own median, in units of the set's own spread.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import SINGLE, Array, spans
from gpu_pca.core.model import Model, picture_axes

# The measures. Those from UNLIKE on are distances to the neighbour. Only pictures have the four that name their looks.
FAR_OUT, POORLY_RECONSTRUCTED, BLANK, LONE_COLOURS, UNLIKE, COLOURS, SHAPES = range(7)
REASONS = (
    "far out",
    "poorly reconstructed",
    "blank",
    "unusual colours",
    "unlike the rest",
    "unusual colours",
    "unusual shapes",
)

# A picture is judged by a grid of this many pixels a side.
PROBE_SIDE = 24
# Fewer rows than this say too little of their own spread, and are ranked by the limits of T² and Q alone.
MIN_ROWS = 16
NEIGHBOUR_SHARE, NEAREST = 0.1, 5
# The spread of a measure is taken at this quantile, which a tenth of strays leaves among the ordinary rows.
SPREAD_QUANTILE = 0.85
# T², Q and contrast have long tails in real data, so they count for less than the distances to other rows.
OWN_WEIGHT = 0.6
# In a varied set, colours that no other picture shares say more than the distance to a tenth of the set does.
# Such a picture is a few times as far from its nearest as all but the MOST_LONE loneliest are from theirs.
MOST_LONE = 8
# A group holds a share of the set between these. Up to STRAY_GROUP it is no part of what is ordinary.
SMALLEST_GROUP, STRAY_GROUP, LARGEST_GROUP = 0.05, 0.125, 0.25
_GROUPED_REFERENCES, _MOST_CLUSTERS = 500, 6


def probe_columns(model: Model) -> Array | None:
    """Returns the features by which pictures are judged, as pixels × channels, or None for other rows."""
    if not model.has_pictures:
        return None
    _, lengths, strides = picture_axes(model.sample_shape)
    middles = (np.arange(PROBE_SIDE) + 0.5) / PROBE_SIDE
    lines, pixels = ((middles * lengths[axis]).astype(int) * strides[axis] for axis in (0, 1))
    return (lines[:, None] + pixels).reshape(-1, 1) + np.arange(min(3, lengths[2])) * strides[2]


def reference_count(rows: int) -> int:
    """Returns how many random rows each row is compared with. A vast set gets fewer, for speed."""
    return int(np.clip(2e7 // max(rows, 1), 256, 1000))


@dataclass(frozen=True)
class Traits:
    """What the ranking knows of some rows. `scores` and `rest` are in units of the total variance."""

    t2: Array
    q: Array
    scores: Array  # the leading ones, not whitened
    rest: Array  # the squared length of what those scores leave
    pixels: Array | None = None  # rows × PROBE_SIDE² × channels, in standard deviations from the mean level

    def __len__(self) -> int:
        return len(self.t2)

    def __getitem__(self, rows: Array | slice) -> "Traits":
        return Traits(*(values[rows] for values in vars(self).values() if values is not None))

    @classmethod
    def joined(cls, parts: Sequence["Traits"]) -> "Traits":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(values) for values in fields if values[0] is not None))

    def views(self) -> list[Array]:
        """Returns the rows as points, for each measure from UNLIKE on."""
        if self.pixels is None:
            return [self.scores]
        half = PROBE_SIDE // 2
        grey = self.pixels.mean(axis=2).reshape(-1, half, 2, half, 2).mean(axis=(2, 4)).reshape(len(self), -1)
        grey -= grey.mean(axis=1, keepdims=True)
        shapes = grey / (half * np.hypot(grey.std(axis=1, keepdims=True), 0.05))
        return [self.scores, np.sqrt(_histograms(self.pixels)), shapes]

    def own_measures(self) -> list[Array]:
        """Returns the measures up to BLANK, which need no other row."""
        contrast = np.ones(len(self)) if self.pixels is None else self.pixels.std(axis=1).max(axis=1)
        return [np.sqrt(self.t2), np.sqrt(self.q), -np.log(contrast + 0.01)]


def _histograms(pixels: Array) -> Array:
    """Returns the shares of four levels in each of three channels, or of twelve levels of grey."""
    count, size, channels = pixels.shape
    levels = 4 if channels == 3 else 12
    steps = np.clip((pixels / 4 + 0.5) * levels, 0, levels - 1).astype(np.uint8)
    bins, width = sum(steps[..., channel] * levels**channel for channel in range(channels)), levels**channels
    places = bins + width * np.arange(count)[:, None]
    return (np.bincount(places.ravel(), minlength=width * count).reshape(count, width) / size).astype(SINGLE)


class Ranked(NamedTuple):
    """The ranking of some rows."""

    anomaly: Array  # a multiple of the limit, so that a row stands out above 1
    parts: Array  # rows × measures: what each measure alone would give
    group: Array  # counted from 1, or 0 for a row in none

    def reasons(self) -> Array:
        """Returns the words for each row, which are empty for an ordinary one."""
        words = np.array(
            ["", *REASONS, *(f"group {number + 1}" for number in range(self.group.max(initial=0)))], object
        )
        codes = np.where(self.anomaly > 1, 1 + self.parts.argmax(axis=1), 0)
        return words[np.where(self.group > 0, len(REASONS) + self.group, codes)]


class _Spread:
    """Counts a measure from its median, in units that are standard deviations if it is Gaussian."""

    def __init__(self, values: Array, least: float) -> None:
        self.median, high = np.quantile(values, [0.5, SPREAD_QUANTILE])
        self.unit = max(high - self.median, least) / NormalDist().inv_cdf(SPREAD_QUANTILE)

    def __call__(self, values: Array) -> Array:
        return (values - self.median) / self.unit


def _gap(squares: Array) -> Array:
    """Returns the mean squared distance to the few nearest references but one, which may be the row itself."""
    count = int(np.clip(squares.shape[1] // 8, 1, NEAREST))
    nearest = np.partition(squares, count, axis=1)[:, : count + 1].clip(0)
    return (nearest.sum(axis=1) - nearest.min(axis=1)) / count


class _Ordinary:
    """The spread of each measure among some reference rows."""

    def __init__(self, references: Traits) -> None:
        self.views, self.rest = references.views(), references.rest
        self.neighbour = max(2, math.ceil(NEIGHBOUR_SHARE * len(references)))
        self.own = [_Spread(values, 0.02 * np.median(abs(values)) + 1e-150) for values in references.own_measures()]
        distances = self.squared_distances(references)
        reaches = [self._reach(view, squares) for view, squares in enumerate(distances)]
        if references.pixels is not None:
            gaps = _gap(distances[COLOURS - UNLIKE])
            factor = max(2, math.log(len(gaps)) / 2)  # a larger set has lonelier ordinary pictures
            self.lone_gap = factor * max(np.quantile(gaps, max(0.9, 1 - MOST_LONE / len(gaps))), 0.02)
        self.spreads = [_Spread(reach, 0.01) for reach in reaches]
        self.deviations = [spread(reach) for spread, reach in zip(self.spreads, reaches, strict=True)]

    def squared_distances(self, rows: Traits) -> list[Array]:
        """Returns rows × references for each view. What the scores leave of two rows is taken as orthogonal."""
        matrices = []
        for view, (points, references) in enumerate(zip(rows.views(), self.views, strict=True)):
            squares = points @ (-2 * references.T)
            squares += np.square(points).sum(axis=1, keepdims=True) + (0 if view else rows.rest[:, None])
            squares += np.square(references).sum(axis=1) + (0 if view else self.rest)
            matrices.append(squares)
        return matrices

    def _reach(self, view: int, squares: Array) -> Array:
        """Returns the logarithm of the distance to the neighbour. Differences below the floors are noise."""
        square = np.partition(squares, self.neighbour, axis=1)[:, self.neighbour].clip(0)
        if UNLIKE + view == COLOURS:  # Bhattacharyya's distance, which has no ceiling as Hellinger's has
            square = -2 * np.log((1 - square / 2).clip(0.01))
        return np.log(square + (0.01 if view else 1e-12)) / 2

    def measure(self, rows: Traits, limit: float = 0) -> Array:
        """Returns rows × measures, in standard deviations above the ordinary. Lone colours count from `limit`."""
        found = np.zeros((len(rows), len(REASONS)))
        for measure, (spread, values) in enumerate(zip(self.own, rows.own_measures(), strict=True)):
            found[:, measure] = OWN_WEIGHT * spread(values)
        for view, squares in enumerate(self.squared_distances(rows)):
            if UNLIKE + view == COLOURS:
                times = _gap(squares) / self.lone_gap
                found[:, LONE_COLOURS] = limit * np.sqrt(times) * (times > 1)
            own = self.spreads[view](self._reach(view, squares))
            # The edge of a cloud has ordinary rows beside it, and a stray has strays or nothing.
            far = np.flatnonzero(own > 1)
            nearest = np.argpartition(squares[far], NEAREST, axis=1)[:, : NEAREST + 1]
            found[:, UNLIKE + view] = 0.8 * own
            found[far, UNLIKE + view] = np.maximum(
                (own[far] + self.deviations[view][nearest].mean(1)) / 2, 0.8 * own[far]
            )
        return found.clip(0)


def _combined(parts: Array) -> Array:
    """The distances to other rows support each other, and the other measures stand alone."""
    return np.maximum(parts[:, :UNLIKE].max(axis=1), np.linalg.norm(parts[:, UNLIKE:], axis=1))


def _lowered_to_a_gap(deviations: Array, limit: float, alpha: float) -> float:
    """Returns the limit, or a lower one if no row passes it but the leading rows are cut off from the others.

    In a Gaussian's tail, the gap below the m-th largest value z is exponential, with a mean of 1 / (m · z).
    """
    leading = np.sort(deviations)[::-1][: math.ceil(NEIGHBOUR_SHARE * len(deviations)) + 1]
    above, below = leading[:-1], leading[1:]
    if leading[0] > limit:
        return limit
    counts = np.arange(1, len(leading))
    is_gap = (counts * below * (above - below) > math.log(1 / alpha)) & (above > np.maximum(1.1 * below, limit / 2))
    return float(np.sqrt(above * below)[is_gap].min(initial=limit))


class Ranking:
    """Ranks the rows of a set against `references`, a random sample of it.

    The limit is what the oddest of `rows` Gaussian rows passes with a chance of `alpha`. No row is far out or poorly
    reconstructed within the model's own `limits` of T² and Q.
    """

    def __init__(self, references: Traits, rows: int, alpha: float, limits: tuple[float, float]) -> None:
        self.limits = np.maximum(limits, np.finfo(float).tiny)
        chance = alpha / max(rows, 1)
        # The three distances of a picture are correlated, and count as two degrees of freedom.
        self.limit = (
            -NormalDist().inv_cdf(chance / 2) if references.pixels is None else math.sqrt(-2 * math.log(chance))
        )
        self.ordinary: _Ordinary | None = None
        if len(references) < MIN_ROWS:
            return
        self.grouped = _Ordinary(references[:_GROUPED_REFERENCES])
        self.groups = self._find_groups(references[:_GROUPED_REFERENCES])
        shares = np.bincount(self.groups) / len(self.groups)
        self.is_stray_group = (shares <= STRAY_GROUP) & (np.arange(len(shares)) > 0)
        references = references[~self.is_stray_group[self._group_of(references)]]
        self.ordinary = _Ordinary(references)
        self.limit = _lowered_to_a_gap(_combined(self.ordinary.measure(references)), self.limit, alpha)

    def rank(self, rows: Traits) -> Ranked:
        """Returns the ranking of rows of the set. It is NaN for a row whose scores are."""
        with np.errstate(over="ignore"):
            times_the_limit = np.sqrt(np.column_stack([rows.t2, rows.q]) / self.limits)
        parts, group = np.zeros((len(rows), len(REASONS))), np.zeros(len(rows), int)
        parts[:, :BLANK] = times_the_limit
        if self.ordinary is None:
            return Ranked(_combined(parts), parts, group)
        whole = np.flatnonzero(~np.isnan(rows.q))
        for span in spans(len(whole), 512):
            some = rows[whole[span]]
            parts[whole[span]] = self.ordinary.measure(some, self.limit) / self.limit
            group[whole[span]] = self._group_of(some)
        parts[:, :BLANK] = np.minimum(parts[:, :BLANK], times_the_limit)
        anomaly = _combined(parts)
        # The rows of a group come just above the limit, so that they do not bury the single strays.
        is_grouped = self.is_stray_group[group]
        group[~is_grouped & (anomaly > 1)] = 0
        anomaly[is_grouped] = 1 + np.log1p(anomaly[is_grouped]) / 100
        return Ranked(anomaly, parts, group)

    def _apart(self, rows: Traits) -> Array:
        """Returns the squared distances to the grouped references over all views, each in its own ordinary unit."""
        views = zip(self.grouped.squared_distances(rows), self.grouped.spreads, strict=True)
        return sum(squares / math.exp(2 * spread.median) for squares, spread in views)

    def _group_of(self, rows: Traits) -> Array:
        return self.groups[self._apart(rows).argmin(axis=1)] if self.groups.any() else np.zeros(len(rows), int)

    def _find_groups(self, references: Traits) -> Array:
        """Returns each reference's group. A cluster is one if its rows would be strays among the others alone."""
        from scipy.cluster import hierarchy

        count, groups = len(references), np.zeros(len(references), int)
        distances = np.sqrt(self._apart(references)[np.triu_indices(count, 1)].clip(0))
        _, nodes = hierarchy.to_tree(hierarchy.linkage(distances, "ward"), rd=True)
        clusters = [part for node in nodes[:-_MOST_CLUSTERS:-1] for part in (node.left, node.right)]
        for cluster in sorted(clusters, key=lambda cluster: -cluster.count):
            members = np.isin(np.arange(count), cluster.pre_order())
            if not max(NEAREST, SMALLEST_GROUP * count) < cluster.count <= LARGEST_GROUP * count:
                continue
            is_two_lumps = cluster.dist > 3 * max(cluster.left.dist, cluster.right.dist)
            if is_two_lumps or groups[members].any():
                continue
            parts = _Ordinary(references[~members]).measure(references[members])
            # A large cluster may well be one ordinary class among a few, so it must lie further off.
            needed = self.limit if cluster.count > STRAY_GROUP * count else 0.7 * self.limit
            if np.quantile(np.linalg.norm(parts[:, UNLIKE:], axis=1), 0.1) > needed:
                groups[members] = groups.max() + 1
        return groups
