"""The labels that a data frame or an xarray gives its features, and how two sets of them are matched."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from itertools import islice, product
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from gpu_pca.arrays import Array, is_instance
from gpu_pca.errors import InputError
from gpu_pca.pickling import StablePickle

# What JSON can hold. Labels that pandas takes as equal, such as 400 and 400.0, are equal here too.
Label: TypeAlias = "str | int | float | tuple[Label, ...]"
LABEL_TYPES = ("float32", "datetime64[us]")
_LABELS_LISTED = 5


@dataclass(frozen=True)
class LabelledAxis(StablePickle):
    """One axis of a sample: a frame's columns, or a dimension of an xarray."""

    names: tuple[str, ...]  # the dimension's name, or those of a MultiIndex's levels
    labels: tuple[Label, ...] | None  # one for each position, if the axis has any
    # The NumPy type that gives the labels back as they were, where it is one of `LABEL_TYPES`.
    dtype: str | None = field(default=None, compare=False)
    # For voxels: the point in space at which the axis begins, and then the vector from there to its end.
    place: tuple[float, ...] | None = None

    def lies_like(self, other: "LabelledAxis") -> bool:
        """Tell whether both run between the same points, to a hundredth of a voxel, or either has no place."""
        if self.place is None or other.place is None:
            return True
        voxel = math.hypot(*self.place[3:]) / len(self.labels or (1,))
        return np.allclose(self.place, other.place, rtol=0, atol=voxel / 100)


FeatureAxes = tuple[LabelledAxis, ...]


def as_label(value: Any) -> Label:
    if isinstance(value, tuple):
        return tuple(map(as_label, value))
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float | np.floating) and math.isfinite(value):
        return float(str(value))  # by its digits, so that 400.1 is one label in float32 and in float64
    if isinstance(value, datetime) and value.tzinfo:
        return str(value.astimezone(UTC))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, date) else str(value)


def as_written(label: Label) -> Label:
    """Return the form in which a label and its text in a file's header are equal, as "400.0" and 400 are."""
    if isinstance(label, Real):
        return label
    text = str(label)
    for parse in (int, float, datetime.fromisoformat):
        with suppress(ValueError):
            return as_label(parse(text))
    return text


def index_axis(index: Any) -> LabelledAxis:
    """Label an axis by a pandas index."""
    values = index.to_numpy() if index.dtype.kind in "iuf" else index  # iterating is slow, and would widen float32
    levels = index.names if index.nlevels > 1 and None not in index.names else ()
    return labelled_axis(tuple(map(str, levels)), values)


def labelled_axis(names: tuple[str, ...], values: Any) -> LabelledAxis:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf" and np.isfinite(values).all():
        labels = values.tolist() if values.dtype.kind != "f" else map(float, map(str, values))
    else:
        labels = map(as_label, values)
    axis = LabelledAxis(names, tuple(labels))
    first = next(iter(values), None)
    if isinstance(first, datetime) and not first.tzinfo and getattr(values, "dtype", None) != np.dtype(object):
        return replace(axis, dtype="datetime64[us]")
    return replace(axis, dtype="float32") if getattr(values, "dtype", None) == np.float32 else axis


def dimension_axis(array: Any, dimension: Any) -> LabelledAxis:
    """Label an xarray's dimension by its index or, without one, by its only coordinate."""
    along = [coordinate for coordinate in array.coords.values() if coordinate.dims == (dimension,)]
    if dimension not in array.indexes and len(along) != 1:
        return LabelledAxis((str(dimension),), None)
    axis = index_axis(array.indexes[dimension] if dimension in array.indexes else along[0].to_index())
    return replace(axis, names=axis.names or (str(dimension),))


def feature_axes_of(data: Any) -> FeatureAxes | None:
    """Return the axes of an xarray's samples, or of those in a list that are each labelled."""
    if is_instance(data, "xarray", "DataArray"):
        return tuple(dimension_axis(data, dimension) for dimension in data.dims[1:])
    if not isinstance(data, list | tuple) or not data or _sample_axes(data[0]) is None:
        return None
    first = _sample_axes(data[0])
    for number, sample in enumerate(data):
        if _sample_axes(sample) != first:
            raise InputError(
                f"Item {number} of the list is not labelled as item 0 is. Join the items with pandas.DataFrame, "
                "pandas.concat or xarray.concat, which match their labels."
            )
    return first


def _sample_axes(sample: Any) -> FeatureAxes | None:
    if is_instance(sample, "pandas", "Series"):
        return (index_axis(sample.index),)
    if is_instance(sample, "pandas", "DataFrame"):
        return LabelledAxis((), None), index_axis(sample.columns)
    if is_instance(sample, "xarray", "DataArray"):
        return tuple(dimension_axis(sample, dimension) for dimension in sample.dims)
    return None


def is_numbering(labels: Sequence[Label]) -> bool:
    """Tell whether these are 0, 1, 2, …, which pandas gives to what has no labels."""
    return all(label == position for position, label in enumerate(labels))


class MismatchError(Exception):
    """Says how the given labels differ from the wanted ones, as the end of a sentence."""


def feature_order(given: FeatureAxes, shape: Sequence[int], wanted: FeatureAxes, wanted_shape: Sequence[int]) -> Array:
    """Return the position of each wanted feature in a flattened sample that has the given axes."""
    positions = np.arange(math.prod(shape))
    if len(given) != len(wanted):
        given, wanted = (_flattened(given),), (_flattened(wanted),)
        shape, wanted_shape = positions.shape, (math.prod(wanted_shape),)
    axes = _axis_order(given, wanted)
    positions = positions.reshape(shape).transpose(axes)
    wrong_shape = MismatchError(f"its samples have shape {positions.shape}, not {tuple(wanted_shape)}")
    if np.less(positions.shape, wanted_shape).any():
        raise wrong_shape
    for number, (axis, wanted_axis) in enumerate(zip(axes, wanted, strict=True)):
        if (order := _label_order(given[axis], wanted_axis)) is not None:
            positions = positions.take(order, number)
    if positions.shape != tuple(wanted_shape):
        raise wrong_shape
    return positions.ravel()


def can_pick(given: FeatureAxes, wanted: FeatureAxes) -> bool:
    """Tell whether labels can say which of too many features are wanted. Mere numbering, as of voxels, cannot."""
    wanted_labels = [axis.labels for axis in wanted]
    longer = [axis for axis in given if axis.labels not in wanted_labels]
    return bool(longer) and not any(axis.place or not axis.labels or is_numbering(axis.labels) for axis in longer)


def _flattened(axes: FeatureAxes) -> LabelledAxis:
    """Label flattened axes as xarray's `stack` would."""
    if len(axes) == 1:
        return axes[0]
    labels = [axis.labels for axis in axes if axis.labels is not None]
    names = tuple(name for axis in axes for name in axis.names)
    return LabelledAxis(names, tuple(product(*labels)) if len(labels) == len(axes) else None)


def _axis_order(given: FeatureAxes, wanted: FeatureAxes) -> list[int]:
    have, want = ([axis.names for axis in axes] for axes in (given, wanted))
    if len(set(have)) == len(have) and set(have) == set(want):
        return [have.index(names) for names in want]
    if len(have) > 1 and _were_chosen(have) and _were_chosen(want):
        found, needed = (listed([", ".join(names) for names in side]) for side in (have, want))
        raise MismatchError(f"its dimensions are {found}, not {needed}")
    return list(range(len(have)))


def _were_chosen(dimensions: list[tuple[str, ...]]) -> bool:
    """Tell whether any name is more than xarray's own for a dimension that was given none."""
    return any(not re.fullmatch(r"dim_\d+", name) for names in dimensions for name in names)


def _label_order(given: LabelledAxis, wanted: LabelledAxis) -> list[int] | None:
    """Return the position of each wanted label, or None if the positions are to be kept."""
    if given.names != wanted.names and sorted(given.names) == sorted(wanted.names):
        raise MismatchError(f"its levels are in the order {listed(given.names)}, not {listed(wanted.names)}")
    if not given.lies_like(wanted):
        raise MismatchError("its voxels lie on another grid. Resample it, as with nibabel.processing.resample_from_to")
    if given.labels is None or wanted.labels is None or given.labels == wanted.labels:
        return None
    have, want = given.labels, wanted.labels
    if set(have) != set(want):
        have, want = tuple(map(as_written, have)), tuple(map(as_written, want))
    places = {label: position for position, label in enumerate(have)}
    missing = [label for label, key in zip(wanted.labels, want, strict=True) if key not in places]
    if have == want or (len(missing) == len(want) and (is_numbering(have) or is_numbering(want))):
        return None
    along = f" along {listed(wanted.names)}" if wanted.names else ""
    if missing:
        raise MismatchError(f"it lacks {listed(missing)}{along}")
    needed = set(want)
    if len(needed) < len(want) or sum(label in needed for label in have) > len(want):
        raise MismatchError(f"its labels{along} are in another order, and some of them are repeated")
    return [places[label] for label in want]


def listed(labels: Sequence[Label]) -> str:
    shown = ", ".join(map(repr, islice(labels, _LABELS_LISTED)))
    return shown if len(labels) <= _LABELS_LISTED else f"{shown} and {len(labels) - _LABELS_LISTED:,} more"


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """Number repeats as pandas does: a, a.1, a.2."""
    if len(set(names)) == len(names):
        return tuple(names)
    repeats: dict[str, int] = {}
    for name in names:
        distinct = name
        while distinct in repeats:
            repeats[name] += 1
            distinct = f"{name}.{repeats[name]}"
        repeats[distinct] = 0
    return tuple(repeats)
