"""What the report shows of the rows, gathered in one pass and in memory that does not grow with their number."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix

import numpy as np

from gpu_pca.arrays import Array, largest, to_host
from gpu_pca.core.anomalies import REASONS, Ranked
from gpu_pca.core.diagnostics import DEFAULT_ALPHA, Ranker, unwhitened
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.transform import scores_file, stream_scores
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import INPUT, LINE
from gpu_pca.plots.arguments import check_components
from gpu_pca.plots.images import ImageTiles
from gpu_pca.plots.sampling import DEFAULT_POINTS, OUTERMOST, Colouring, ScoreSample, default_colouring
from gpu_pca.plots.score_maps import MapPainter
from gpu_pca.reductions.excerpt import Excerpt
from gpu_pca.reductions.scores import Scored

LISTED_ROWS, LISTED_PICTURES, EXAMPLES, COLOUR_MAPS = 20, 12, 4, 12
LEADING_COMPONENTS, ROWS_AT_AN_END = 6, 4
# The explorer has this many components, values of a table's row, and outliers beside its random rows.
EXPLORED_COMPONENTS, EXPLORED_FEATURES, EXPLORED_OUTLIERS = 50, 20, 500
TILE_SIDE = 256
# Thumbnails share these pixels, so few pictures get large ones.
THUMBNAIL_PIXELS, MAX_THUMBNAIL_SIDE = DEFAULT_POINTS * 32 * 32, 128
# For an outlier, the page names the feature that is most to blame, unless there are more features than this.
MAX_EXPLAINED_FEATURES = 50_000
# The sample's first measures, of which only two choose rows. The leading scores follow, then their negatives, and
# then the parts of the anomaly.
_ANOMALY, _EXAMPLE, _T2, _Q, _GAPS, _GROUP, _SCORES = range(7)

ORIGIN_LABELS = (INPUT, LINE)
# Colours the rows by the input that they came from, unless a column has this name.
BY_INPUT = "input"
_TEXT_SUFFIX = re.compile(r"\.(csv|tsv|txt)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Detail:
    """What is kept of a row that the page may show in full."""

    scores: Array  # all of them, not whitened
    values: Array  # only the features in `RowSummary.excerpt.columns`


def image_tiles_for(model: Model, side: int = TILE_SIDE) -> ImageTiles | None:
    return ImageTiles(model, model.sample_shape, side) if model.has_pictures else None


def shown_components(model: Model, most: int) -> range:
    """Returns the leading components. Those of no variance are arbitrary directions, and are not drawn."""
    return range(min(most, int(np.count_nonzero(model.variances))))


class RowSummary:
    """A sample of the rows, with their scores, labels and previews. A row is known by its place in the sample."""

    def __init__(self, model: Model, source: Source, alpha: float = DEFAULT_ALPHA, colour_by: str | None = None):
        self.model, self.colour_by = model, colour_by
        self._ranker = Ranker(model, alpha)
        self.limits = self._ranker.limits
        side = int(math.sqrt(THUMBNAIL_PIXELS / np.clip(source.estimated_rows, 1, DEFAULT_POINTS)))
        self.thumbnails = image_tiles_for(model, min(side, MAX_THUMBNAIL_SIDE))
        self.leading = len(shown_components(model, LEADING_COMPONENTS))
        self.excerpt = self._excerpt(colour_feature(source, colour_by))
        components = shown_components(model, EXPLORED_COMPONENTS) or [0]
        counts = [EXPLORED_OUTLIERS, EXAMPLES, 0, 0, 0, 0, *[OUTERMOST] * 2 * self.leading, *[0] * len(REASONS)]
        self.sample = ScoreSample(components, (*source.schema.label_names, *ORIGIN_LABELS), counts=counts)
        counts = [self.excerpt.outliers, EXAMPLES, 0, 0, 0, 0, *[self.excerpt.ends[1]] * 2 * self.leading]
        self._details = ScoreSample(range(model.n_components), (), 0, counts)
        self._random = np.random.default_rng(1)
        self.is_cut = source.schema.grid is not None
        self.painter = MapPainter(source.schema.grid, COLOUR_MAPS, side=TILE_SIDE) if source.schema.grid else None
        self.beyond_limits = self.strays = self._added = 0
        self.group_sizes = Counter[int]()
        self.column_gaps = np.zeros(len(self.excerpt.columns), int)
        self.dropped_rows = self.filled_rows = self.filled_values = 0
        self.input = ""
        self.notes = source.schema.notes
        self.skipped: dict[str, str] = {}

    def _excerpt(self, coloured: int | None) -> Excerpt:
        model, variances = self.model, self.limits.variances
        if self.thumbnails and (images := image_tiles_for(model)):
            previews = self.thumbnails.offsets[:, None] + self.thumbnails.columns
            ends = self.leading, ROWS_AT_AN_END
            return Excerpt(variances, images.columns, LISTED_PICTURES, ends, EXAMPLES, previews)
        explained = np.einsum("k,kd,kd->d", model.ratios, model.components, model.components)
        if coloured is not None:
            explained[coloured] = np.inf
        columns = np.arange(model.n_features if model.n_features <= MAX_EXPLAINED_FEATURES else 0)
        previews = np.sort(largest(explained, EXPLORED_FEATURES))[None]
        return Excerpt(variances, columns, LISTED_ROWS, (0, 0), EXAMPLES, previews)

    def add(self, scored: Scored) -> None:
        """Takes a part of the pass. Its rows enter the sample in `settle`, when their anomaly is known."""
        scores, extract, limits = to_host(scored.scores), scored.extract, self.limits
        assert extract is not None
        if not len(scores):
            return
        plain = unwhitened(self.model, scores)
        found = limits.measure(plain[:, : limits.rank], scored.errors, scored.gaps)
        self.beyond_limits += int(found.outlier.sum())
        with np.errstate(over="ignore"):
            excess = (np.c_[found.t2, found.q] / np.maximum([limits.t2, limits.q], np.finfo(float).tiny)).max(axis=1)
        lots = np.full(len(scores), -np.inf)
        lots[extract.examples] = self._random.random(len(extract.examples))
        is_dropped = np.isnan(scores[:, 0])  # the samples pass over these
        gaps = np.where(is_dropped, 0, 0 if scored.gaps is None else to_host(scored.gaps))
        self.dropped_rows += int(is_dropped.sum())
        self.filled_rows += int(np.count_nonzero(gaps))
        self.filled_values += int(gaps.sum())
        self.column_gaps += extract.column_gaps
        leading = scores[:, : self.leading]
        measures = np.column_stack([excess, lots, found.t2, found.q, gaps, np.zeros(len(gaps)), leading, -leading])
        rows = extract.rows
        self._details.add(plain[rows], {}, measures[rows], extract.values, self._added + rows)
        self._added += len(scores)
        previews = self.thumbnails.levels(extract.previews) if self.thumbnails else extract.previews
        kept = scores[:, : len(self.sample.components)], measures[:, :_SCORES], previews
        self._ranker.add(replace(scored, scores=scores[:, : limits.rank]), kept)
        if self.painter:
            try:
                self.painter.add(scores[:, self.sample.components[:3]], scored.labels)
            except InputError:  # the rows do not lie in a picture, as the tokens of a text do not
                self.painter = None

    def settle(self) -> None:
        """Ranks every row, and draws the sample."""
        for scored, ranked, (scores, measures, previews) in self._ranker.replay():
            self.strays += int(np.count_nonzero((ranked.anomaly > 1) & (ranked.group == 0)))
            self.group_sizes.update(ranked.group[ranked.group > 0].tolist())
            measures[:, _ANOMALY], measures[:, _GROUP] = ranked.anomaly, ranked.group
            leading = scores[:, : self.leading]
            labels = {**dict.fromkeys(ORIGIN_LABELS, [""] * len(scores)), **scored.labels}
            self.sample.add(scores, labels, np.column_stack([measures, leading, -leading, ranked.parts]), previews)
        self.sample.settle()
        self._details.settle()
        measures = self.sample.measures
        self.anomaly, self.t2, self.q, self.gaps = measures[:, [_ANOMALY, _T2, _Q, _GAPS]].T
        self.ranked = Ranked(self.anomaly, measures[:, -len(REASONS) :], measures[:, _GROUP].astype(int))

    @property
    def scored_rows(self) -> int:
        return self._added - self.dropped_rows

    def examples(self) -> Array:
        lots = self.sample.measures[:, _EXAMPLE]
        return np.sort(largest(lots, min(EXAMPLES, int(np.isfinite(lots).sum()))))

    def ends(self, component: int) -> tuple[Array, Array]:
        """Returns the lowest rows and the highest, each with the most extreme first."""
        scores = self.sample.measures[:, _SCORES + component]
        count = min(ROWS_AT_AN_END, len(scores) // 2)
        return largest(-scores, count), largest(scores, count)

    def detail(self, place: int) -> Detail | None:
        """Returns all of a row that led by T², Q or a score, or of any row of a narrow table."""
        if len(found := np.flatnonzero(self._details.rows == self.sample.rows[place])):
            return Detail(self._details.scores[found[0]], self._details.values[found[0]])
        is_whole = not self.thumbnails and self.sample.values.shape[1] == self.model.n_features
        return Detail(self.unwhitened(place), self.sample.values[place]) if is_whole else None

    def unwhitened(self, place: int) -> Array:
        return unwhitened(self.model, self.sample.scores[[place]])[0]

    def thumbnail(self, place: int) -> Array:
        assert self.thumbnails is not None
        return self.sample.values[place].reshape(self.thumbnails.shape)


def summarize_rows(
    job: Job,
    model: Model,
    scores_path: Location | None = None,
    alpha: float = DEFAULT_ALPHA,
    colour_by: str | None = None,
    list_column: str | None = None,
) -> RowSummary:
    """Read the job's source once. The same pass writes the scores, if a path is given."""
    check_components(model)
    summary = RowSummary(model, job.source, alpha, colour_by)
    with scores_file(job.source, model, scores_path, list_column) if scores_path else nullcontext() as write:

        def consume(scored: Scored) -> None:
            summary.add(scored)
            if write:
                write(scored)

        summary.skipped = stream_scores(job, model, consume, "scaled", summary.excerpt)
    if not summary.scored_rows + summary.dropped_rows:
        raise InputError(f"{job.source.name} has no rows to show. Leave it out to report on the model alone.")
    if not summary.scored_rows:
        raise InputError(
            f"Every row of {job.source.name} has a missing value, and this model drops such rows. Fit it with "
            "--missing impute to score them, or leave the input out to report on the model alone."
        )
    summary.settle()
    summary.input = job.source.original.describe(summary.sample.seen)
    return summary


def colour_feature(source: Source, colour_by: str | None) -> int | None:
    """Returns the feature that `--color-by` names, or None if it names a label. Any other name is refused."""
    features = source.schema.feature_names or ()
    if colour_by is None or colour_by in source.schema.label_names:
        return None
    if colour_by in features:
        return features.index(colour_by)
    if colour_by == BY_INPUT:
        return None
    choices = [*source.schema.label_names[:20], BY_INPUT, *features[:10]]
    raise InputError(
        f"--color-by {colour_by!r} names no label or column of {source.name}. "
        f"Choose one such as {', '.join(map(repr, choices))}."
    )


class RowLabels:
    """The words for the rows of a sample."""

    def __init__(self, sample: ScoreSample, is_cut: bool) -> None:
        """A row that `is_cut` from a sample, as a pixel is, takes all its labels to name it."""
        self.sample, self.is_cut = sample, is_cut
        self.own = {name: texts for name, texts in sample.labels.items() if name not in ORIGIN_LABELS}
        distinct = list(set(sample.labels[INPUT]))
        self.has_several_inputs = len(distinct) > 1
        # The page's head has the full paths, so here the folder that they share is left out.
        start = commonprefix(distinct).rfind("/") + 1  # noqa: RUF071
        self.inputs = np.array([name[start:] for name in sample.labels[INPUT]], object)

    def where(self, place: int) -> str:
        """Says where the row is in the inputs. It says nothing of an image, or if the row's number says as much."""
        name, line = self.inputs[place], self.sample.labels[LINE][place]
        if not line:
            return name if self.has_several_inputs else ""
        unit = "line" if _TEXT_SUFFIX.search(name) else "row"
        if unit == "row" and not self.own and not self.has_several_inputs and int(line) == self.sample.rows[place] + 1:
            return ""
        return f"{name}, {unit} {int(line):,}"

    @cached_property
    def names(self) -> list[str]:
        sample = self.sample
        if self.is_cut and self.own:
            parts = [texts if title == "file" else f"{title} " + texts for title, texts in self._positions()]
            return [", ".join(words) for words in zip(*parts, strict=True)]
        return [sample.own_name(place) or self._stand_in(place) for place in range(len(sample.rows))]

    def _positions(self) -> list[tuple[str, Array]]:
        return [(title, texts) for title, texts in self.own.items() if title != "folder"]

    def _stand_in(self, place: int) -> str:
        return self.where(place) or f"Row {self.sample.rows[place] + 1:,}"

    def others(self, place: int) -> list[tuple[str, str]]:
        """Returns the row's labels, apart from its name."""
        pairs = [(name, texts[place]) for name, texts in self.own.items() if name not in self.sample.name_labels]
        return [(name, text) for name, text in pairs if text.strip() and not self.is_cut]

    def colouring(self, colour_by: str | None, features: Sequence[str], values: Array) -> Colouring | None:
        """Colours by a label, by one of the `features` that `values` holds, or by the input."""
        if colour_by is not None and colour_by in self.own:
            return Colouring(colour_by, self.own[colour_by])
        if colour_by is not None and colour_by in features:
            column = values[:, features.index(colour_by)].astype(float)
            known = column[~np.isnan(column)]
            if not np.array_equal(known, known.round().clip(-1e15, 1e15)):
                return Colouring(colour_by, column)
            if len(known) == len(column):
                return Colouring(colour_by, column.astype(int))
            return Colouring(colour_by, np.array(["" if np.isnan(one) else f"{one:.0f}" for one in column], object))
        by_input = Colouring(BY_INPUT, self.inputs)
        if colour_by == BY_INPUT:
            return by_input
        is_grouping = self.has_several_inputs and by_input.names_most_rows
        return default_colouring(self.sample) or (by_input if is_grouping else None)
