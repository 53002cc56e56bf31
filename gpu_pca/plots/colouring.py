"""How a label becomes colours."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.io.fetch.listing import natural_key
from gpu_pca.plots.sampling import ScoreSample
from gpu_pca.plots.style import COLOURS

RAMP = "viridis"
# Up to this many groups are all named, each with its own pair of a colour and a shape. Of more, the commonest ten are.
MAX_GROUPS = 40
SHAPES = 10
REST_COLOUR = "#c9cdd4"
_ORDERED = re.compile(r"[-+\d.,:/ eETZ]*")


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
