"""A factor for each feature: as a user gives it, and matched to the features of some data."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, is_instance, to_host
from gpu_pca.errors import InputError, require
from gpu_pca.io.aligned import Features, axes_of
from gpu_pca.io.feature_labels import (
    FeatureAxes,
    Label,
    LabelledAxis,
    as_label,
    as_written,
    dimension_axis,
    index_axis,
    is_numbering,
    labelled_axis,
)
from gpu_pca.io.fetch.listing import suffix_of
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import locate
from gpu_pca.io.source import concatenate
from gpu_pca.pickling import StablePickle

_NETCDF_SUFFIXES = (".nc", ".nc4", ".zarr")


@dataclass(frozen=True, eq=False, repr=False)
class FeatureWeights(StablePickle):
    """Positive factors, with the labels of their axes if they have any."""

    values: Array
    axes: FeatureAxes | None = None

    @classmethod
    def checked(cls, given: Any) -> "FeatureWeights | None":
        """Take an array, a pandas series, an xarray, a dictionary by name, or the path of a file."""
        if given is None or isinstance(given, cls):
            return given
        values, axes = _from_file(given) if isinstance(given, str | os.PathLike) else _labelled(given)
        try:
            values = np.ma.filled(np.ma.array(to_host(values), DOUBLE, copy=True), np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"feature_weights must hold numbers, one for each feature: {error}") from error
        if (bad := ~(np.isfinite(values) & (values > 0))).any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            raise InputError(
                f"feature_weights{list(map(int, place))} is {values[place]}, and each must be finite and above 0. "
                "Leave out a feature that is not to count, or give it a tiny weight, such as 1e-9."
            )
        return cls(values, axes)

    def matched(self, features: Features) -> "FeatureWeights":
        """Return one weight for each of these features, in the shape of a sample and under its labels."""
        shape, axes = features.sample_shape, axes_of(features)
        if self.axes and axes and self.axes != axes:
            places = tuple(
                _places(axis, length, axes, shape) for axis, length in zip(self.axes, self.values.shape, strict=True)
            )
            return FeatureWeights(np.broadcast_to(self.values[places], shape).copy(), axes)
        if self.values.size == math.prod(shape) and 1 in (self.values.ndim, len(shape)):
            return FeatureWeights(self.values.reshape(shape), axes)
        if self.axes and self.values.shape != shape:
            raise InputError(
                f"feature_weights has labels and the shape {self.values.shape}, but the samples have the shape {shape} "
                "and no labels to match. Pass the weights as a plain array that broadcasts to a sample."
            )
        try:
            return FeatureWeights(np.broadcast_to(self.values, shape).copy(), axes)
        except ValueError:
            raise InputError(
                f"feature_weights has the shape {self.values.shape}, which does not broadcast to a sample of {shape}. "
                "Give one weight for each feature. One for each line of a map is weights[:, None]."
            ) from None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        """Compare the numbers alone, which is enough once both are matched to the same features."""
        is_alike = isinstance(other, FeatureWeights) and self.values.shape == other.values.shape
        return is_alike and np.allclose(self.values, np.asarray(other), rtol=1e-12, atol=0)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.values.tobytes()).hexdigest()[:12]
        return f"<{self.values.size:,} weights from {self.values.min():.6g} to {self.values.max():.6g}, {digest}>"


def _labelled(given: Any) -> tuple[Any, FeatureAxes | None]:
    if is_instance(given, "xarray", "DataArray"):
        return given.values, tuple(dimension_axis(given, dimension) for dimension in given.dims) or None
    if is_instance(given, "pandas", "Series"):
        axis = index_axis(given.index)
        names = axis.names or ((str(given.index.name),) if given.index.name else ())
        has_labels = names or not is_numbering(axis.labels or ())
        return given.to_numpy(), (LabelledAxis(names, axis.labels),) if has_labels else None
    if is_instance(given, "pandas", "DataFrame"):
        raise InputError("feature_weights is a data frame. Pass the series that holds the weights.")
    if isinstance(given, Mapping):
        return list(given.values()), (LabelledAxis((), tuple(map(as_label, given))),)
    return given, None


def _from_file(given: str | os.PathLike[str]) -> tuple[Any, FeatureAxes | None]:
    """Read an .npy file, a netCDF variable, or a table with a row of weights or a column of them beside their names."""
    from gpu_pca.io.opened import open_data

    path = locate(given)
    suffix = suffix_of(str(path).rstrip("/"))
    if suffix == ".npy":
        with reading(str(path)), path.open("rb") as file:
            return np.load(file, allow_pickle=False), None
    if suffix in _NETCDF_SUFFIXES:
        xarray = require("xarray", "xarray", f"Reading the weights in {path}")
        with reading(str(path)):
            return _labelled(xarray.load_dataarray(os.fspath(path)))
    table = open_data(given).source
    rows, schema = concatenate([block.read() for block in table.blocks(1 << 16)]), table.schema
    if len(rows.values) == 1:
        return rows.values.reshape(table.sample_shape), axes_of(schema)
    if table.n_features == 1 and schema.label_names:
        name = schema.label_names[0]
        return rows.values[:, 0], (LabelledAxis((name,), tuple(rows.labels[name])),)
    if table.n_features == 2 and schema.feature_names:  # the labels are numbers, such as latitudes or wavelengths
        return rows.values[:, 1], (labelled_axis(schema.feature_names[:1], rows.values[:, 0]),)
    return (rows.values[:, 0] if table.n_features == 1 else rows.values), None


def _places(own: LabelledAxis, length: int, axes: FeatureAxes, shape: tuple[int, ...]) -> Array:
    """Find each feature's position along one axis of the weights, as an array that broadcasts to a sample."""
    levels = {name: (number, level) for number, axis in enumerate(axes) for level, name in enumerate(axis.names)}
    if own.names and levels.keys() >= set(own.names):
        found = [levels[name] for name in own.names]
    elif len(axes) == 1 and (not own.names or not axes[0].names):
        found = []  # the only axis, whose labels are taken whole
    else:
        raise InputError(
            f"feature_weights runs along {', '.join(own.names) or 'an axis with no name'}, but the features run along "
            f"{', '.join(levels) or 'axes with no names'}. Give it those names, or pass a plain array."
        )
    used = sorted({number for number, _ in found}) or [0]
    sides = [side if number in used else 1 for number, side in enumerate(shape)]
    if own.labels is None or any(axes[number].labels is None for number in used):
        if len(used) > 1 or length != math.prod(sides):
            raise InputError(
                f"feature_weights has {length} values along {', '.join(own.names)}, and no labels to match."
            )
        return np.arange(length).reshape(sides)
    keys: list[Label] = []
    for labels in product(*(axes[number].labels or () for number in used)):
        at: dict[int, Any] = dict(zip(used, labels, strict=True))
        key = tuple(at[number][level] if len(axes[number].names) > 1 else at[number] for number, level in found)
        keys.append(key if len(key) > 1 else key[0] if key else labels[0])
    return np.reshape(_positions(own.labels, keys), sides)


def _positions(labels: tuple[Label, ...], wanted: list[Label]) -> list[int]:
    if list(labels) == wanted:
        return list(range(len(labels)))
    keys = wanted
    if not set(labels) >= set(wanted):
        labels = tuple(map(_loosely, labels))
        keys = list(map(_loosely, wanted))
    places = {label: position for position, label in enumerate(labels)}
    if len(places) < len(labels):
        raise InputError("feature_weights has a label twice. Give each feature one weight.")
    if lacking := [label for label, key in zip(wanted, keys, strict=True) if key not in places]:
        raise InputError(
            f"feature_weights has no weight for {len(lacking):,} of the labels, such as {lacking[0]!r}. Give each "
            "feature one, or pass a plain array in the features' order."
        )
    return [places[key] for key in keys]


def _loosely(label: Label) -> Label:
    """Make a label equal to its text in a file, and a coordinate equal to its copy in single precision."""
    if isinstance(label, tuple):
        return tuple(map(_loosely, label))
    label = as_written(label)
    return float(np.float32(label)) if isinstance(label, float) else label
