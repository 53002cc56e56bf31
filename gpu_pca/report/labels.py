"""What the page calls a row, and what it colours the rows by."""

import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.errors import InputError
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import INPUT, LINE
from gpu_pca.plots.colouring import Colouring, default_colouring
from gpu_pca.plots.sampling import ScoreSample

ORIGIN_LABELS = (INPUT, LINE)
# Colours the rows by the input that they came from, unless a column has this name.
BY_INPUT = "input"
_TEXT_SUFFIX = re.compile(r"\.(csv|tsv|txt)\b", re.IGNORECASE)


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
