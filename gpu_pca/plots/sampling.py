"""A bounded sample of the scores that stream past, and how its labels become colours."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from gpu_pca.arrays import Array, largest
from gpu_pca.io.fetch.listing import natural_key
from gpu_pca.plots.style import COLOURS

DEFAULT_POINTS = 10_000
# This many rows are kept from each end of a component, so that a sample does not hide a group of outliers.
OUTERMOST = 50
# The labels of one row share about this many letters, since a cell may hold a whole document.
KEPT_LETTERS = 2_000
_PAIRED_LABELS = 8
_IDENTIFIER = re.compile(r"(^|[\W_])(id|name|file|key)$", re.IGNORECASE)

RAMP = "viridis"
# Up to this many groups are all named, each with its own pair of a colour and a shape. Of more, the commonest ten are.
MAX_GROUPS = 40
SHAPES = 10
REST_COLOUR = "#c9cdd4"
_ORDERED = re.compile(r"[-+\d.,:/ eETZ]*")


class ScoreSample:
    """A uniform random sample and the rows that stand out, the same however the rows are cut into batches.

    Each row draws a random key, and the `size` largest keys are kept. So are the `counts[j]` rows that lead by each
    measure j. By default the measures are the scores and their negatives. Call `settle` before reading the sample.
    """

    def __init__(
        self,
        components: Sequence[int],
        label_names: Sequence[str],
        size: int = DEFAULT_POINTS,
        counts: Sequence[int] | None = None,
    ) -> None:
        self.components, self.size, self.label_names = list(components), size, tuple(label_names)
        self.seen = 0
        # A caller who knows better may set these, once the sample has settled.
        self.names: Sequence[str] | None = None
        self.outliers: Array = np.zeros(0, int)  # rows that are marked in every plane
        self._counts = [size, *([OUTERMOST] * 2 * len(components) if counts is None else counts)]
        self._cutoffs = np.where(self._counts, -np.inf, np.inf)  # what a row must pass to be kept
        self._letters = int(np.clip(KEPT_LETTERS // max(1, len(label_names)), 120, 700))
        self._parts: list[list[Array]] = []
        self._waiting = 0
        self._random = np.random.default_rng(0)

    def add(
        self,
        scores: Array,
        labels: dict[str, Sequence[str]],
        measures: Array | None = None,
        values: Array | None = None,
        rows: Array | None = None,
    ) -> None:
        """Take the next rows, but not those with NaN scores. `rows` numbers them, if they are not consecutive."""
        measures = np.hstack([scores, -scores]) if measures is None else measures
        measures = np.column_stack([self._random.random(len(scores)), measures])
        new = np.flatnonzero((measures > self._cutoffs).any(axis=1) & ~np.isnan(scores[:, 0]))
        new = new[self._leaders(measures[new])[0]] if len(new) > self.size else new
        texts = np.empty((len(new), len(self.label_names)), object)
        for column, name in enumerate(self.label_names):
            texts[:, column] = [_short(labels[name][row], self._letters) for row in new.tolist()]
        numbers = self.seen + new if rows is None else rows[new]
        values = scores[:, :0] if values is None else values
        self._parts.append([numbers, scores[new], measures[new], values[new], texts])
        self.seen += len(scores)
        self._waiting += len(new) + 1
        if self._waiting > sum(self._counts) // 4:
            self.settle()

    def settle(self) -> None:
        """Drop the rows that later ones have displaced."""
        columns = [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]
        self._parts.clear()
        kept, self._cutoffs = self._leaders(columns[2])
        self._parts, self._waiting = [[column[kept] for column in columns]], 0
        self.rows, self.scores, measures, self.values, texts = self._parts[0]
        self.measures, self.is_random = measures[:, 1:], measures[:, 0] >= self._cutoffs[0]
        self.labels = dict(zip(self.label_names, texts.T, strict=True))

    def _leaders(self, measures: Array) -> tuple[Array, Array]:
        """Return the rows that lead by any measure, and each measure's last value among them."""
        chosen, cutoffs = np.zeros(len(measures), bool), np.full(len(self._counts), -np.inf)
        for column, count in enumerate(self._counts):
            chosen[leaders := largest(measures[:, column], count)] = True
            if len(leaders) == count:
                cutoffs[column] = measures[leaders, column].min(initial=np.inf)
        return np.flatnonzero(chosen), cutoffs

    def along(self, components: Sequence[int]) -> Array:
        return self.scores[:, [self.components.index(index) for index in components]]

    def far_rows(self, components: Sequence[int]) -> Array:
        """Return the rows that lie well beyond the farthest that a Gaussian cloud would have, the farthest first."""
        points = self.along(components)
        low, middle, high = np.quantile(points[self.is_random], [0.1, 0.5, 0.9], axis=0)
        spreads = np.maximum((high - low) / 2.563, 1e-6 * np.ptp(points, axis=0))  # a Gaussian's 80% span 2.563 σ
        distances = np.linalg.norm((points - middle) / np.where(spreads > 0, spreads, 1), axis=1)
        return largest(distances, int(np.count_nonzero(distances > 1 + np.sqrt(2 * np.log(self.seen)))))

    def drawn_rows(self, components: Sequence[int]) -> Array:
        """Return the random rows, the far ones, and the last at each end. More of those would draw a false rim."""
        points, drawn = self.along(components), self.is_random.copy()
        drawn[np.r_[self.outliers, self.far_rows(components), points.argmin(axis=0), points.argmax(axis=0)]] = True
        return np.flatnonzero(drawn)

    @cached_property
    def name_labels(self) -> tuple[str, ...]:
        """The label, or else the pair of labels, that tells the rows apart. An identifier is preferred."""
        own = [name for name in self.labels if not name.startswith("\0")]
        singles = [(name,) for name in sorted(own, key=lambda name: not _IDENTIFIER.search(name))]
        for names in (*singles, *combinations(own[:_PAIRED_LABELS], 2)):
            if len(set(zip(*(self.labels[name] for name in names), strict=True))) > 0.9 * len(self.rows):
                return names
        return ()

    def own_name(self, place: int) -> str:
        """Returns what the row's labels call it, which may be nothing."""
        return ", ".join(filter(str.strip, (self.labels[name][place] for name in self.name_labels)))

    def name(self, place: int) -> str:
        if self.names is not None:
            return self.names[place]
        return self.own_name(place) or f"Row {self.rows[place] + 1:,}"

    @property
    def is_whole(self) -> bool:
        return self.seen <= self.size

    def describe(self) -> str:
        return "" if self.is_whole else f"A random {self.size:,} of {self.seen:,} rows, and the outermost"


def _short(text: str, letters: int) -> str:
    # The checksum keeps apart labels that differ only in the part that is cut.
    if len(text) <= letters:
        return text
    end = letters // 2 - 8
    return f"{text[:end]}…#{zlib.crc32(text.encode(errors='replace')):08x}…{text[-end:]}"


@dataclass(frozen=True)
class Colouring:
    """Groups get a style each. Measurements, and numbers or dates too many to name, get a ramp."""

    title: str
    values: Array  # one for each row of a sample

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(map(str, self.values))

    @cached_property
    def named(self) -> list[str]:
        """The values that get a style of their own, in order."""
        commonest = self.counts.most_common(None if len(self.counts) <= MAX_GROUPS else len(COLOURS))
        return sorted((text for text, _ in commonest), key=natural_key)

    @property
    def names_most_rows(self) -> bool:
        return 2 * sum(self.counts[text] for text in self.named) >= len(self.values)

    @property
    def is_continuous(self) -> bool:
        if self.values.dtype.kind == "f":
            return len(self.counts) > len(COLOURS)
        return not self.names_most_rows and all(_ORDERED.fullmatch(text) for text in self.counts)

    def groups(self) -> tuple[Array, list[str]]:
        """Returns each row's group, and each group's name. The values that are not named share a last group."""
        places = {text: place for place, text in enumerate(self.named)}
        names = [text if text.strip() else "(blank)" for text in self.named]
        if rest := len(self.counts) - len(self.named):
            names.append(f"{rest:,} other{'s' * (rest > 1)}")
        return np.array([places.get(str(value), len(places)) for value in self.values]), names

    def styles(self) -> list[tuple[str, int]]:
        """Returns each group's colour and the number of its shape."""
        pairs = (divmod(place, len(COLOURS)) for place in range(len(self.named)))
        styles = [(COLOURS[colour], (turn + colour) % SHAPES) for turn, colour in pairs]
        return styles + [(REST_COLOUR, 0)] * (len(self.counts) > len(self.named))

    def ranks(self) -> tuple[Array, list[str]]:
        """Returns each row's place among the distinct values, and those in order, as numbers if they all are."""
        try:
            ordered = sorted(self.counts, key=lambda text: float(text.strip() or "-inf"))
        except ValueError:
            ordered = sorted(self.counts, key=natural_key)
        places = {text: place for place, text in enumerate(ordered)}
        return np.array([places[str(value)] for value in self.values]), ordered


def default_colouring(sample: ScoreSample) -> Colouring | None:
    """Chooses the first label that sorts the rows into a few groups, or else the one that makes the fewest."""
    options = [Colouring(name, texts) for name, texts in sample.labels.items() if not name.startswith("\0")]
    grouping = [one for one in options if 1 < len(one.counts) <= len(sample.rows) // 2 and one.names_most_rows]
    return min(grouping, key=lambda one: max(len(one.counts), len(COLOURS)), default=None)
