"""Checking the arguments of a plot, and reading the rows that it shows."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_pca.api.notices import tell_omissions
from gpu_pca.arrays import Array, spans, to_host
from gpu_pca.core.features import open_like
from gpu_pca.core.model import Model, is_drawable
from gpu_pca.core.transform import open_scoring, stream_scores
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import aligned_to_rows
from gpu_pca.io.source import Source
from gpu_pca.plots.images import ImageTiles
from gpu_pca.plots.sampling import Colouring, ScoreSample, default_colouring
from gpu_pca.plots.score_maps import MapPainter, ScoreMap
from gpu_pca.reductions.base import dense
from gpu_pca.runtime.progress import make_progress

if TYPE_CHECKING:
    from gpu_pca.api.estimator import PCA

MAX_SIDE = 512
Labels = dict[str, Sequence[str]]


def model_of(pca: "PCA") -> Model:
    model = getattr(pca, "_model", None)
    if not isinstance(model, Model):
        raise InputError(f"A plot needs a fitted gpu_pca.PCA, and this {type(pca).__name__} is not one. Fit one first.")
    check_components(model)
    return model


def check_components(model: Model) -> None:
    if not model.n_components:
        raise InputError("This model has no components to plot. Fit it with n_components of 1 or more.")


def checked_count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}={value!r} is not valid. It must be a whole number, at least 1.")
    return int(value)


def checked_components(model: Model, name: str, given: Any, lengths: Sequence[int] | None = None) -> list[int]:
    """Check one number or several, each from 1 to the number of components."""
    numbers = np.atleast_1d(given)
    if not numbers.size or numbers.dtype.kind not in "iu" or numbers.min() < 1 or numbers.max() > model.n_components:
        raise InputError(f"{name}={given!r} is not valid. This model's components are 1 to {model.n_components}.")
    if numbers.ndim > 1 or (lengths and len(numbers) not in lengths):
        how_many = " or ".join(map(str, lengths)) if lengths else "a list"
        raise InputError(f"{name}={given!r} is not valid. Give {how_many} of them.")
    return [int(number) for number in numbers]


def sample_scores(
    pca: "PCA", X: Any, components: list[int], label: Any, size: int
) -> tuple[ScoreSample, Colouring | None]:
    """Return a sample of the scores of X on these components, from one pass, and how to colour it."""
    model = model_of(pca)
    source = open_like(model, X)
    names, given = source.schema.label_names, None
    if isinstance(label, str):
        if label not in source.schema.label_names:
            known = ", ".join(map(repr, source.schema.label_names[:20])) or "none"
            raise InputError(f"{source.name} has no label {label!r}. Its labels are: {known}. Or pass a value a row.")
    elif label is not None and label is not False:
        given = np.asarray(to_host(aligned_to_rows(label, "label", X, source)))
        _check_labels(given, source.n_rows)

    sample = ScoreSample(components, names, checked_count("max_points", size))
    _stream_components(pca, source, components, sample.add)
    _check_rows(sample.seen, source.name)
    sample.settle()
    if given is not None:
        _check_labels(given, sample.seen)
        return sample, Colouring(str(getattr(label, "name", None) or ""), given[sample.rows])
    if isinstance(label, str):
        return sample, Colouring(label, sample.labels[label])
    return sample, default_colouring(sample) if label is None else None


def maps_of(pca: "PCA", X: Any, components: list[int], count: int, shape: Sequence[int] | None) -> list[ScoreMap]:
    """Return the maps of the first `count` images of X. The others are not read."""
    source = open_like(model_of(pca), X)
    if source.schema.grid is None:
        raise InputError(
            f"The rows of {source.name} are whole samples, so each has only one colour. Fit on pixels, tokens or "
            "patches, with gpu_pca.open_data(data, feature_axis=-1) or patches=(8, 8), and pass data of that kind."
        )
    painter = MapPainter(source.schema.grid, count, shape)

    def paint(scores: Array, labels: Labels) -> None:
        painter.add(scores, labels)
        if painter.is_done:
            raise _Enough

    _stream_components(pca, source, components, paint)
    _check_rows(len(painter.maps), source.name)
    return painter.maps


class _Enough(Exception):
    """Ends a pass early."""


def _stream_components(
    pca: "PCA", source: Source, components: list[int], consume: Callable[[Array, Labels], None]
) -> None:
    """Hand `consume` the scores on these components, which count from 0, with the rows' labels."""
    model = model_of(pca)
    part = replace(model, components=model.components[components], variances=model.variances[components])
    part, shown = (part, slice(None)) if model.missing == "error" else (model, components)  # all of them fill a gap
    with open_scoring(part, source, pca._scoring_options(), make_progress(pca.verbose)) as job:
        with suppress(_Enough):
            stream_scores(job, part, lambda scored: consume(to_host(scored.scores)[:, shown], scored.labels))
        tell_omissions(source, job.log.skipped, model)


def _check_labels(labels: Array, rows: int | None) -> None:
    if labels.ndim != 1 or rows not in (None, len(labels)):
        have = "" if rows is None else f", and there are {rows:,} rows"
        raise InputError(f"label has shape {labels.shape}{have}. Pass one value for each row, or a column's name.")


def _check_rows(count: int, name: str) -> None:
    if not count:
        raise InputError(f"{name} has no rows to plot.")


def image_tiles_of(pca: "PCA", shape: Sequence[int] | None) -> ImageTiles:
    model = model_of(pca)
    shape = model.sample_shape if shape is None else tuple(shape)
    if not is_drawable(shape) or min(shape) < 1 or math.prod(shape) != model.n_features:
        raise InputError(
            f"Samples of shape {shape} are not pictures of this model's {model.n_features:,} features. "
            "Pass shape=(height, width) or shape=(height, width, 3)."
        )
    return ImageTiles(model, shape, MAX_SIDE)


def first_comparisons(images: ImageTiles, X: Any, count: int, ranks: Sequence[int]) -> list[list[Array]]:
    """Return the first rows of X beside their reconstructions. The other rows are not read."""
    model = images.model
    source = open_like(model, X)
    batches = (dense(to_host(block.read().values)) for block in source.blocks(count))
    comparisons = []
    for number, row in enumerate(islice(chain.from_iterable(batches), count)):
        if model.dropped_columns is not None:
            row = np.where(model.dropped_columns, model.mean, row)
        if not np.isfinite(row).all():
            raise InputError(f"Row {number} of {source.name} contains NaN or infinity. Drop it or fill it in.")
        centred = (row - model.mean) / (1 if model.scale is None else model.scale)
        parts = spans(max(ranks), (1 << 20) // model.n_features)
        scores = np.concatenate([model.components[part] @ centred for part in parts])
        comparisons.append(images.comparison(row[images.columns], scores, ranks))
    _check_rows(len(comparisons), source.name)
    return comparisons
