"""Rows from a model and a file of their scores, without the data."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np

from gpu_pca.arrays import result_dtype, spans
from gpu_pca.core.model import Model
from gpu_pca.core.reconstruct import restore_shaped, stored_axis
from gpu_pca.errors import InputError, advice
from gpu_pca.io.grids.rows import patches_of
from gpu_pca.io.opening import as_source
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.recognition import model_behind, unguarded
from gpu_pca.io.source import Batch, Block, LoadedBlock, Source, concatenate, refusal_of, with_origins
from gpu_pca.io.subsets import readable_rows
from gpu_pca.io.transforms import MappedSource
from gpu_pca.sizes import MIB

# Rows of float16 that were normalised have length 1 to within this.
_UNIT_TOLERANCE = 2e-3


def open_scores(model: Model, data: Any, **reading: Any) -> Source:
    """Open what `transform` wrote. A table's other columns are labels. `reading` holds keywords of `open_data`."""
    options = ReadOptions(feature_axis=-1 if model.read_options.cuts else None, gaps=True).overridden(reading)
    source = as_source(data, options)
    refuse_foreign_scores(model, source)
    present = source.schema.feature_names
    if present is None or options.columns:
        return source
    names = model.output_names
    if not model.is_zca:
        prefix, first = ("pca", 0) if "pca0" in present else ("PC", 1)
        found = sum(bool(re.fullmatch(prefix + r"\d+", name)) for name in present)
        names = [f"{prefix}{first + number}" for number in range(max(1, found))]
    others = tuple(name for name in present if name not in set(names))
    return as_source(data, replace(options, columns=tuple(names), exclude=(*(options.exclude or ()), *others)))


def refuse_foreign_scores(model: Model, scores: Source) -> None:
    """Refuse files that say that another model wrote them. A second fit of the same rows counts as the same model."""
    own = model.signature
    for path in scores.access.files:
        theirs = model_behind(path) or own
        if theirs[0] != own[0] or not all(map(partial(math.isclose, rel_tol=1e-4), theirs, own)):
            raise InputError(
                f"{path} holds the scores of another model, or of this one with other whitening, and would give wrong "
                "rows. Use the model that wrote it, or score the data again."
            )


class RestoredSource(MappedSource):
    """The fit's data as stored scores restore it. It has that data's dtype, but its blocks hold unrounded floats.

    The `suffix` of the output decides whether patches and pixels are joined into pictures. Scores of length 1 are
    taken to be normalised, and refused, unless they `are_plain`.
    """

    def __init__(self, scores: Source, model: Model, suffix: str, are_plain: bool = False) -> None:
        self.model, self.are_plain = _leading(model, scores), are_plain
        options, labels, grid = model.read_options, scores.schema.label_names, scores.schema.grid
        are_pixels = options.pixel_type is not None and options.feature_axis in (-1, 3)
        has_places = labels[-2:] == ("y", "x") or len(grid or ()) == 3
        self.joins = bool(options.patches or are_pixels) and has_places and suffix not in (".csv", ".parquet")
        self.is_one_array = suffix == ".npy"
        super().__init__(
            scores,
            dtype=np.dtype(model.stored_dtype),
            sample_shape=model.sample_shape,
            feature_names=model.feature_names,
            options=options,
            notes=(),
            is_image=model.is_image and not options.cuts,
        )
        if self.joins:
            shape = next((picture.values.shape[1:] for picture in self._pictures()), model.sample_shape)
            self.amend(sample_shape=shape, grid=None, n_rows=grid and grid[0], is_image=options.pixel_type is not None)
        elif grid is None and options.cuts and stored_axis(options, 2) == 0 and len(labels) < 2:  # a transposed table
            self.amend(grid=(len(readable_rows(scores)),), label_names=labels or ("row",))
        elif grid is None or options.patches:
            self.amend(grid=None)
        if self.schema.is_image and suffix not in (".csv", ".parquet") and "file" not in labels:
            self.amend(label_names=("file",))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Restore the rows. Those that need a name, and have none, get their number."""
        numbers, digits = count(), len(str(self.estimated_rows - 1))
        for batch in self._pictures() if self.joins else self._rows(max_rows):
            if self.is_one_array and self.joins and batch.values.shape[1:] != self.sample_shape:
                raise InputError(f"The pictures of {self.name} differ in size. Write image files to a folder.")
            for name in set(self.schema.label_names[:1]) - batch.labels.keys():
                batch.labels[name] = [f"{next(numbers):0{digits}}" for _ in batch.values]
            yield LoadedBlock(batch)

    def _rows(self, max_rows: int) -> Iterator[Batch]:
        for batch in self._scores():
            for rows in spans(len(batch.values), max_rows):
                yield Batch(self.model.restore(batch.values[rows]), _labels_of(batch, rows))

    def _pictures(self) -> Iterator[Batch]:
        """Join each picture's patches or pixels. The next one begins where the position is (0, 0) again."""
        *names, down, across = self.source.schema.label_names
        held: list[Batch] = []
        for batch in self._scores():
            places = zip(batch.labels[down], batch.labels[across], strict=True)
            starts = {row for row, place in enumerate(places) if place == ("0", "0")}
            for start, stop in pairwise(sorted({0, *starts, len(batch.values)})):
                if held and start in starts:
                    yield self._picture(concatenate(held), names, down, across)
                    held = []
                held.append(Batch(batch.values[start:stop], _labels_of(batch, slice(start, stop))))
        if held:
            yield self._picture(concatenate(held), names, down, across)

    def _picture(self, scores: Batch, names: Sequence[str], down: str, across: str) -> Batch:
        options = self.model.read_options
        steps = patches_of(options).stride if options.patches and not self.source.schema.grid else (1, 1)
        places = [list(scores.labels[name]) for name in (down, across)]
        grid = tuple(len(set(texts)) for texts in places)
        is_whole = math.prod(grid) == len(scores.values) and all(len(set(scores.labels[one])) == 1 for one in names)
        if not is_whole or places != (np.indices(grid).reshape(2, -1).T * steps).T.astype(str).tolist():
            raise InputError(
                f"The rows of {self.name} do not make whole pictures. Keep all of a picture's rows, in the order in "
                "which they were written, or restore them to a .csv or .parquet file."
            )
        picture = restore_shaped(self.model, scores.values.reshape(1, *grid, -1))
        if not self.is_one_array:  # a stride longer than the patch leaves gaps
            np.nan_to_num(picture, copy=False)
        is_grey = not options.patches and self.model.n_features == 1
        return Batch(picture[..., 0] if is_grey else picture, {name: [scores.labels[name][0]] for name in names})

    def _scores(self) -> Iterator[Batch]:
        """Read and check the scores, in the precision in which the fit's data is restored."""
        source, model, is_checked = self.source, self.model, self.are_plain
        is_csv = any(path.suffix.lower() == ".csv" for path in source.access.files)
        for block, origin in with_origins(source, max(1, MIB // source.row_bytes)):
            batch = block.read()
            remedy = advice('If its row was dropped when it was scored, add {missing="drop-rows"}.')
            if refusal := refusal_of(batch, origin, source.schema, model.missing != "error", remedy):
                raise refusal
            values = batch.values.astype(result_dtype(self.dtype))
            if not is_checked and (lengths := (found := np.linalg.norm(values, axis=1))[found > 0]).size:
                if (abs(lengths - 1) < _UNIT_TOLERANCE).all():
                    raise InputError(
                        f"The rows of {source.name} have length 1, so they seem to be normalised, and no rows can be "
                        + advice("restored from such scores. Score and restore them with {normalize=False}.")
                    )
                is_checked = True
            labels = {name: list(map(unguarded, texts)) if is_csv else texts for name, texts in batch.labels.items()}
            yield Batch(model.scores_of(values), labels)


def _leading(model: Model, scores: Source) -> Model:
    """Return the model with the components that there are scores for."""
    width = scores.sample_shape[-1]
    if len(scores.sample_shape) > 1 or width > model.n_outputs or (model.is_zca and width < model.n_outputs):
        raise InputError(
            f"{scores.name} has rows of shape {scores.sample_shape}, but this model's scores have "
            f"{'' if model.is_zca else 'at most '}{model.n_outputs:,} columns. Give a file that `fit --scores` or "
            "`transform` wrote with this model."
        )
    return model if width == model.n_outputs else model.truncated(width)


def _labels_of(batch: Batch, rows: slice) -> dict[str, Sequence[str]]:
    return {name: texts[rows] for name, texts in batch.labels.items()}
