"""Alignment by label: of a source's features with a model's, and of weights or colours with the rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from gpu_pca.arrays import Array, beside, from_host, is_instance, to_host
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import (
    FeatureAxes,
    Label,
    LabelledAxis,
    MismatchError,
    as_written,
    can_pick,
    dimension_axis,
    feature_order,
    index_axis,
    is_numbering,
    listed,
)
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Batch, Source
from gpu_pca.io.transforms import MappedSource, Window


class Features(Protocol):
    """A schema or a model."""

    @property
    def sample_shape(self) -> tuple[int, ...]: ...
    @property
    def feature_names(self) -> tuple[str, ...] | None: ...
    @property
    def feature_axes(self) -> FeatureAxes | None: ...


def axes_of(features: Features) -> FeatureAxes | None:
    if features.feature_axes:
        return features.feature_axes
    return (LabelledAxis((), features.feature_names),) if features.feature_names else None


def column_labels(features: Features) -> Sequence[Label] | None:
    """Return a label for each feature, where the features lie along one axis and are more than numbered."""
    if features.feature_names:
        return features.feature_names
    axes = features.feature_axes
    labels = axes[0].labels if axes and len(axes) == 1 else None
    return None if labels is None or is_numbering(labels) else labels


def aligned(source: Source, wanted: Features, whose: str, may_pick: bool = False) -> Source:
    """Put the features in the order of `wanted`. If either has no labels, the order stays.

    With `may_pick`, features that are not wanted are left out. The caller checks the number of features.
    """
    have, want = axes_of(source.schema), axes_of(wanted)
    spare = source.n_features - math.prod(wanted.sample_shape)
    if not have or not want or spare < 0 or (spare and not (may_pick and can_pick(have, want))):
        return source
    # A table with repeated names has them twice: numbered (a, a.1) in its names, and as written in its axes.
    # Like is compared with like.
    if (
        source.schema.feature_names
        and wanted.feature_names
        and not (source.schema.feature_axes and wanted.feature_axes)
    ):
        have, want = (LabelledAxis((), source.schema.feature_names),), (LabelledAxis((), wanted.feature_names),)
    remedy = "Give it the same labels."
    given, needed = source.schema.feature_names, wanted.feature_names
    if source.schema.features_are_files and given and needed and not set(needed) <= set(given):
        have, want = (LabelledAxis((), _telling_words(given)),), (LabelledAxis((), _telling_words(needed)),)
        remedy = f"Name its files for their bands, as the others were: {listed(needed)}."
    try:
        order = feature_order(have, source.sample_shape, want, wanted.sample_shape)
    except MismatchError as mismatch:
        raise InputError(
            f"The features of {source.name} do not match those of {whose}: {mismatch}. {remedy} "
            "If its features are in the right order as they are, pass its values alone, as an array or an .npy file."
        ) from None
    if np.array_equal(order, np.arange(source.n_features)):
        return source
    reordered = ReorderedSource(source, order, wanted)
    if spare:
        labels = column_labels(source.schema)
        what = listed([labels[at] for at in np.delete(range(len(labels)), order)]) if labels else f"{spare:,} in all"
        reordered.add_notes(f"{source.name}: left out features that {whose} does not have: {what}.")
    return reordered


def _telling_words(files: tuple[str, ...]) -> tuple[str, ...]:
    """Label files by the words and numbers that tell them apart, as the 2 in scene7_B02.tif."""
    stems = (re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\.\w+(?=#\d+$|$)", "", file)) for file in files)
    words = [[word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", stem.casefold())] for stem in stems]
    before = _shared_start(words)
    after = _shared_start([one[before:][::-1] for one in words])
    return tuple("_".join(one[before : len(one) - after]) for one in words)


def _shared_start(lists: list[list[str]]) -> int:
    return sum(1 for _ in takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False)))


def chosen_features(source: Source, options: ReadOptions) -> Source:
    """Apply `exclude` and `columns` to an array whose features have labels. `lat=45` names a label of one dimension.

    New data for a model need not have what its fit left out, and is matched to the model's own features afterwards.
    """
    for names, keeps in ((options.exclude, False), (options.columns, True)):
        if not names or not (axes := axes_of(source.schema)) or (keeps and names == source.schema.feature_names):
            continue
        try:
            named = _named_positions(axes, names, source.name, keeps, strict=keeps or not options.for_model)
        except InputError:
            if options.for_model:
                continue
            raise
        kept = [
            (chosen or list(range(length))) if keeps else sorted(set(range(length)) - set(chosen))
            for chosen, length in zip(named, _lengths(source, axes), strict=True)
        ]
        source = _with_only(source, axes, kept)
    return source


def _lengths(source: Source, axes: FeatureAxes) -> tuple[int, ...]:
    return source.sample_shape if len(axes) > 1 else (source.n_features,)


def _named_positions(axes: FeatureAxes, names: Sequence[str], whose: str, keeps: bool, strict: bool) -> list[list[int]]:
    """Return the positions that the names stand for, along each axis."""
    places: dict[tuple[int, Label], list[int]] = {}
    for number, axis in enumerate(axes):
        for position, label in enumerate(axis.labels or ()):
            places.setdefault((number, label if isinstance(label, str) else as_written(label)), []).append(position)
    dimensions = {", ".join(axis.names): number for number, axis in enumerate(axes)}
    chosen: list[list[int]] = [[] for _ in axes]
    unknown = []
    for name in dict.fromkeys(names):
        dimension, _, value = name.partition("=")
        meanings = [(number, name) for number in range(len(axes))]
        meanings += [(dimensions[dimension], value)] if dimension in dimensions else []
        keys = ((at, text if (at, text) in places else as_written(text)) for at, text in meanings)
        found = [key for key in keys if key in places]
        if len(found) > 1:
            raise InputError(
                f"{name!r} is in several dimensions of {whose}. Write {axes[found[0][0]].names[0]}={name}."
            )
        if not found:
            unknown.append(name)
        elif keeps and len(places[found[0]]) > 1:
            raise InputError(f"{whose} has several features named {name!r}. Rename them, or choose with --exclude.")
        else:
            chosen[found[0][0]] += places[found[0]]
    if unknown and strict:
        known = "; ".join(listed(axis.labels) for axis in axes if axis.labels) or "none"
        flag = "--columns" if keeps else "--exclude"
        raise InputError(f"{whose} has no feature {listed(unknown)}. Give {flag} some of its labels: {known}.")
    return chosen


def _with_only(source: Source, axes: FeatureAxes, kept: list[list[int]]) -> Source:
    order = np.arange(source.n_features).reshape(_lengths(source, axes))[np.ix_(*(np.array(one, int) for one in kept))]
    if not order.size:
        raise InputError(f"{source.name} has 0 feature(s) left after --exclude. Leave out fewer.")
    if np.array_equal(order.ravel(), np.arange(source.n_features)):
        return source
    schema = source.schema
    picked = tuple(
        replace(axis, labels=axis.labels and tuple(axis.labels[at] for at in positions))
        for axis, positions in zip(axes, kept, strict=True)
    )
    names = schema.feature_names and tuple(schema.feature_names[at] for at in order.flat)
    wanted = replace(schema, sample_shape=order.shape, feature_names=names, feature_axes=schema.feature_axes and picked)
    return ReorderedSource(source, order.ravel(), wanted)


class ReorderedSource(MappedSource):
    """Has the features at the positions `order`, under the labels of `wanted`."""

    def __init__(self, source: Source, order: Array, wanted: Features) -> None:
        super().__init__(source, partial(_reorder, order), in_memory=False, has_panels=False)
        self.block_rows = partial(_share, len(order), len(order) + source.n_features)
        self.order = order
        self.amend(
            sample_shape=wanted.sample_shape, feature_names=wanted.feature_names, feature_axes=wanted.feature_axes
        )


def _share(taken: int, held: int, max_rows: int) -> int:
    """Shorten a block, so that it fits together with the features that are taken from it."""
    return max_rows * taken // held


def _reorder(order: Array, batch: Batch, _window: Window) -> Batch:
    with beside(batch.values) as xp:
        return replace(batch, values=batch.values[:, from_host(xp, order)])


def _lies_on_grid(shape: tuple[int, ...], source: Source) -> bool:
    known = slice(1 if source.n_rows is None else 0, None)  # a stream's samples are counted later
    return len(shape) > 1 and source.schema.grid is not None and shape[known] == source.schema.grid[known]


def aligned_to_rows(values: Any, argument: str, data: Any, source: Source) -> Any:
    """Put a pandas series or an xarray with a value for each row in the order of the rows of `data`."""
    if values is None:
        return None
    if _lies_on_grid(tuple(getattr(values, "shape", ())), source):
        if is_instance(values, "xarray", "DataArray") and set(values.dims) == set(source.schema.label_names):
            values = values.transpose(*source.schema.label_names)
        return np.ravel(to_host(values))  # such as the attention mask of padded tokens
    have = _row_labels(values) if getattr(values, "ndim", None) == 1 else None
    if have is None:
        return values
    row_axis = source.schema.row_axis
    want = None if source.schema.grid else row_axis().labels if row_axis else _row_labels(data)
    if want is None and source.schema.label_names and not is_numbering(have):
        # A file's first label column may hold classes. It is taken for row names only if it has the index's values.
        have, names = (
            tuple(map(as_written, have)),
            tuple(map(as_written, source.row_labels()[source.schema.label_names[0]])),
        )
        want = names if set(names) == set(have) else None
    if want is None or have == want or len(have) != len(want):
        return values
    places = {label: position for position, label in enumerate(have)}
    same_labels, numbered = places.keys() == set(want), is_numbering(have) or is_numbering(want)
    if numbered and not same_labels:
        return values
    # If one side is 0, 1, 2, … and the other a shuffle of it, the first may be labels or mere positions.
    if numbered or not same_labels or len(places) < len(have):
        raise InputError(
            f"The index of {argument} is not that of the rows of {source.name}. To match them by position, pass "
            f"{argument}.to_numpy(). To match them by label, pass {argument}.loc[the rows' index]."
        )
    return np.asarray(values)[[places[label] for label in want]]


def _row_labels(data: Any) -> tuple[Label, ...] | None:
    if is_instance(data, "pandas", "Series") or is_instance(data, "pandas", "DataFrame"):
        return index_axis(data.index).labels
    if is_instance(data, "dask.dataframe", "Series") or is_instance(data, "dask.dataframe", "DataFrame"):
        return index_axis(data.index.compute()).labels
    return dimension_axis(data, data.dims[0]).labels if is_instance(data, "xarray", "DataArray") else None
