"""A bounded sample of the scores that stream past."""

import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from gpu_pca.arrays import Array, largest

DEFAULT_POINTS = 10_000
# This many rows are kept from each end of a component, so that a sample does not hide a group of outliers.
OUTERMOST = 50
# The labels of one row share about this many letters, since a cell may hold a whole document.
KEPT_LETTERS = 2_000
_PAIRED_LABELS = 8
_IDENTIFIER = re.compile(r"(^|[\W_])(id|name|file|key)$", re.IGNORECASE)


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
        """The next rows, of which those with NaN scores are passed over. `rows` numbers them, if they have gaps."""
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
        """The rows that lead by any measure, and each measure's last value among them."""
        chosen, cutoffs = np.zeros(len(measures), bool), np.full(len(self._counts), -np.inf)
        for column, count in enumerate(self._counts):
            chosen[leaders := largest(measures[:, column], count)] = True
            if len(leaders) == count:
                cutoffs[column] = measures[leaders, column].min(initial=np.inf)
        return np.flatnonzero(chosen), cutoffs

    def along(self, components: Sequence[int]) -> Array:
        return self.scores[:, [self.components.index(index) for index in components]]

    def far_rows(self, components: Sequence[int]) -> Array:
        """The rows that lie well beyond the farthest that a Gaussian cloud would have, the farthest first."""
        points = self.along(components)
        low, middle, high = np.quantile(points[self.is_random], [0.1, 0.5, 0.9], axis=0)
        spreads = np.maximum((high - low) / 2.563, 1e-6 * np.ptp(points, axis=0))  # a Gaussian's 80% span 2.563 σ
        distances = np.linalg.norm((points - middle) / np.where(spreads > 0, spreads, 1), axis=1)
        return largest(distances, int(np.count_nonzero(distances > 1 + np.sqrt(2 * np.log(self.seen)))))

    def drawn_rows(self, components: Sequence[int]) -> Array:
        """The random rows, the far ones, and the last at each end. More of the outermost would draw a false rim."""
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
