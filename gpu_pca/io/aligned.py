"""Alignment by label: of a source's features with a model's, and of weights or colours with the rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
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
    dimension_axis,
    feature_order,
    index_axis,
    is_numbering,
)
from gpu_pca.io.source import Batch, Source
from gpu_pca.io.transforms import MappedSource, Window
from gpu_pca.sizes import MIB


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
    """A label for each feature, where the features lie along one axis and are more than numbered."""
    if features.feature_names:
        return features.feature_names
    axes = features.feature_axes
    labels = axes[0].labels if axes and len(axes) == 1 else None
    return None if labels is None or is_numbering(labels) else labels


def aligned(source: Source, wanted: Features, whose: str) -> Source:
    """`source` with its features in the order of `wanted`. If either has no labels, the order stays.

    The caller checks the number of features.
    """
    have, want = axes_of(source.schema), axes_of(wanted)
    if not have or not want or source.n_features != math.prod(wanted.sample_shape):
        return source
    # A table with repeated names has them twice: numbered (a, a.1) in its names, and as written in its axes.
    # Like is compared with like.
    if (
        source.schema.feature_names
        and wanted.feature_names
        and not (source.schema.feature_axes and wanted.feature_axes)
    ):
        have, want = (LabelledAxis((), source.schema.feature_names),), (LabelledAxis((), wanted.feature_names),)
    try:
        order = feature_order(have, source.sample_shape, want, wanted.sample_shape)
    except MismatchError as mismatch:
        raise InputError(
            f"The features of {source.name} do not match those of {whose}: {mismatch}. Give it the same labels. "
            "If its features are in the right order as they are, pass its values alone, as an array or an .npy file."
        ) from None
    return source if np.array_equal(order, np.arange(len(order))) else ReorderedSource(source, order, wanted)


class ReorderedSource(MappedSource):
    def __init__(self, source: Source, order: Array, wanted: Features) -> None:
        super().__init__(source, partial(_reorder, order), block_rows=_halved, in_memory=False, has_panels=False)
        self.order = order
        self.amend(
            sample_shape=wanted.sample_shape, feature_names=wanted.feature_names, feature_axes=wanted.feature_axes
        )


def _halved(max_rows: int) -> int:
    """Leave room for the reordered copy of a block."""
    return max_rows // 2


def _reorder(order: Array, batch: Batch, _window: Window) -> Batch:
    with beside(batch.values) as xp:
        return replace(batch, values=batch.values[:, from_host(xp, order)])


def _lies_on_grid(shape: tuple[int, ...], source: Source) -> bool:
    known = slice(1 if source.n_rows is None else 0, None)  # a stream's samples are counted later
    return len(shape) > 1 and source.schema.grid is not None and shape[known] == source.schema.grid[known]


def aligned_to_rows(values: Any, argument: str, data: Any, source: Source) -> Any:
    """A pandas series or an xarray with a value for each row, in the order of the rows of `data`."""
    if _lies_on_grid(tuple(getattr(values, "shape", ())), source):
        if is_instance(values, "xarray", "DataArray") and set(values.dims) == set(source.schema.label_names):
            values = values.transpose(*source.schema.label_names)
        return np.ravel(to_host(values))  # such as the attention mask of padded tokens
    have = _row_labels(values, ()) if getattr(values, "ndim", None) == 1 else None
    if have is None:
        return values
    want = None if source.schema.grid else _row_labels(data, source.schema.feature_axes or ())
    if want is None and source.schema.label_names and not is_numbering(have):
        # A file's first label column may hold classes. It is taken for row names only if it has the index's values.
        have, names = tuple(map(as_written, have)), tuple(map(as_written, _row_names(source)))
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


def _row_labels(data: Any, feature_axes: FeatureAxes) -> tuple[Label, ...] | None:
    if is_instance(data, "pandas", "Series") or is_instance(data, "pandas", "DataFrame"):
        return index_axis(data.index).labels
    if is_instance(data, "dask.dataframe", "Series") or is_instance(data, "dask.dataframe", "DataFrame"):
        return index_axis(data.index.compute()).labels
    if not is_instance(data, "xarray", "DataArray"):
        return None
    features = {axis.names for axis in feature_axes}
    rows = next((dimension for dimension in data.dims if (str(dimension),) not in features), data.dims[0])
    return dimension_axis(data, rows).labels


def _row_names(source: Source) -> Iterator[str]:
    for block in source.blocks(max(1, 4 * MIB // source.row_bytes)):
        yield from block.read().labels[source.schema.label_names[0]]
