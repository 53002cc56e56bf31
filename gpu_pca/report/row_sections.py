"""The parts of the page that show rows, and what it says of those that stand out."""

from dataclasses import dataclass

import numpy as np

from gpu_pca.arrays import Array, largest
from gpu_pca.core.anomalies import FAR_OUT, POORLY_RECONSTRUCTED, REASONS
from gpu_pca.plots.images import reconstruct_columns
from gpu_pca.plots.model_plots import feature_name
from gpu_pca.plots.score_maps import colour_tiles
from gpu_pca.plots.score_plots import draw_distances, draw_scores
from gpu_pca.report.data_uris import Embedded, embed_plot, embed_tile
from gpu_pca.report.row_summary import Detail, RowLabels, RowSummary, image_tiles_for
from gpu_pca.report.sections import Captioned, Section, reconstruction_ranks, shortened

# A clean set shows this many of the rows that come nearest, and a group this many of its own.
NEAREST_SHOWN, GROUP_SHOWN = 4, 6

# For each number of components, those that share a plot.
PLANES = {1: [[0]], 2: [[0, 1]], 3: [[0, 1], [0, 2]], 4: [[0, 1], [2, 3]]}
SMALL_TILE_BYTES = 12_000
FILLED, REASON = "values filled in", "stands out as"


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
    reason: str  # empty if it does not stand out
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


@dataclass(frozen=True)
class Row:
    name: str
    where: str  # empty if the name says as much
    labels: list[tuple[str, str]]
    t2: float
    q: float


class RowSections:
    def __init__(self, summary: RowSummary) -> None:
        self.summary, self.model, self.sample = summary, summary.model, summary.sample
        self.labels, self.outliers = RowLabels(self.sample, summary.is_cut), Outliers(summary)
        self.sample.names = self.labels.names
        self.sample.outliers = np.array([one.place for one in self.outliers.listed if one.reason], int)
        self.reasons = summary.ranked.reasons()
        self.images = image_tiles_for(self.model)
        # Those whose values the sample holds.
        self.features = [] if self.images else [feature_name(self.model, i) for i in summary.excerpt.preview_columns[0]]
        self.colouring = self.labels.colouring(summary.colour_by, self.features, self.sample.values)

    def row(self, place: int) -> Row:
        labels, summary = self.labels, self.summary
        name, where = labels.names[place], labels.where(place)
        filled = [(FILLED, f"{summary.gaps[place]:,.0f}")] if summary.gaps[place] else []
        others = [*filled, *labels.others(place)]
        return Row(name, "" if where == name else where, others, summary.t2[place], summary.q[place])

    def gappy_columns(self) -> list[tuple[str, int]]:
        """Returns the columns in which values were filled, with the number in each, the most first."""
        counts = self.summary.column_gaps
        return [(feature_name(self.model, at), counts[at]) for at in largest(counts, int(np.count_nonzero(counts)))]

    def outlier_section(self) -> Section:
        summary, listed = self.summary, self.outliers.listed
        is_drawn = self.sample.is_random | (summary.anomaly > 1)
        is_drawn[[one.place for one in listed]] = True
        positions = np.cumsum(is_drawn) - 1
        names = {int(positions[one.place]): self.labels.names[one.place] for one in listed if one.reason}
        plot = draw_distances(summary.t2[is_drawn], summary.q[is_drawn], summary.limits, names)
        pictures = [self._pictures(one.place, [summary.limits.rank]) if self.images else [] for one in listed]
        return {
            "plot": embed_plot(plot),
            "listed": [(self.row(one.place), one, tiles) for one, tiles in zip(listed, pictures, strict=True)],
            "groups": [
                (group, [(self.row(place), self._small_picture(place)) for place in group.examples])
                for group in self.outliers.groups
            ],
        }

    def score_plots(self) -> list[Captioned]:
        groups = [] if not self.colouring or self.colouring.is_continuous else self.colouring.groups()[1]
        return [
            Captioned(
                "Scores on " + " and ".join(f"PC{index + 1}" for index in plane),
                embed_plot(draw_scores(self.model, self.sample, plane, self.colouring, None)),
                shortened(groups),
            )
            for plane in PLANES[min(len(self.sample.components), len(PLANES))]
        ]

    def ends(self) -> list[list[list[tuple[Row, float, Embedded | None]]]]:
        """Returns each leading component's lowest rows and its highest, with their scores and pictures."""
        return [
            [
                [(self.row(place), self.sample.scores[place, index], self._small_picture(place)) for place in end]
                for end in self.summary.ends(index)
            ]
            for index in range(self.summary.leading)
        ]

    def colour_maps(self) -> list[Captioned]:
        if not (maps := self.summary.painter and self.summary.painter.maps):
            return []
        return [
            Captioned(one.name or f"Sample {number}", embed_tile(tile))
            for number, (one, tile) in enumerate(zip(maps, colour_tiles(maps), strict=True))
        ]

    def reconstructions(self) -> Section:
        ranks = reconstruction_ranks(self.model)
        examples = [(self.row(place), self._pictures(place, list(ranks))) for place in self.summary.examples()]
        return {"ranks": list(ranks.items()), "examples": examples}

    def _pictures(self, place: int, ranks: list[int]) -> list[Embedded]:
        """Returns the picture and its reconstructions, as thumbnails if no more was kept."""
        summary = self.summary
        if self.images and (detail := summary.detail(place)):
            return list(map(embed_tile, self.images.comparison(detail.values, detail.scores, ranks)))
        assert summary.thumbnails
        scores = summary.unwhitened(place)
        rebuilt = (reconstruct_columns(self.model, scores[:rank], summary.thumbnails.columns) for rank in ranks)
        return list(map(embed_tile, [summary.thumbnail(place), *map(summary.thumbnails.picture, rebuilt)]))

    def _small_picture(self, place: int) -> Embedded | None:
        if not self.images:
            return None
        detail = self.summary.detail(place)
        tile = self.images.picture(detail.values) if detail else self.summary.thumbnail(place)
        return embed_tile(tile, SMALL_TILE_BYTES)
