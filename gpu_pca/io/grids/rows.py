"""From the options `sample_dim`, `feature_axis` and `patches` to the source that makes those rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpu_pca.errors import InputError
from gpu_pca.io.aligned import column_labels
from gpu_pca.io.arrays.raw import RawSource
from gpu_pca.io.feature_labels import LabelledAxis, listed
from gpu_pca.io.grids.axes import BoxSource, ScratchCopy, has_boxes, transposed
from gpu_pca.io.grids.cut import CutSource, Cutter, FeatureAxis, Patches
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import Axis
from gpu_pca.io.source import Source

_TIME = re.compile(r"t|(.*_)?(time|date|year|month|day)s?(_.*|\d+)?", re.IGNORECASE)
_GLOBE = re.compile(r"(.*_|r|nav)?(lat(itude)?|lon(gitude)?)s?(_.*)?", re.IGNORECASE)


def dimension_order(dims: Sequence[str], options: ReadOptions, name: str) -> list[int]:
    """Return the order of the axes that puts the rows first, or a model's features where it has them."""
    axes = range(len(dims))
    of_rows = [axis for axis in axes if dims[axis] not in options.model_dims]
    if options.feature_axis is not None and options.model_dims and len(of_rows) == len(dims) - 1:
        place = options.feature_axis % len(dims)
        return [*of_rows[:place], *(set(axes) - set(of_rows)), *of_rows[place:]]
    if options.sample_dim in dims:
        first = dims.index(options.sample_dim)
    elif options.for_model:
        first = of_rows[0] if len(of_rows) == 1 and len(dims) == len(options.model_dims) + 1 else 0
    elif options.sample_dim:
        raise InputError(f"{name} has no dimension {options.sample_dim!r}. Give --sample-dim one of {listed(dims)}.")
    else:
        first = 0
        if not options.says_rows:
            _refuse_slices_of_maps(dims, name)
    return [first, *(axis for axis in axes if axis != first)]


def _map_dimensions(dims: Sequence[str]) -> list[str]:
    has_plane = {"x", "y"} <= {dim.lower() for dim in dims}
    return [dim for dim in dims if _GLOBE.fullmatch(dim) or (has_plane and dim.lower() in ("x", "y"))]


def _refuse_slices_of_maps(dims: Sequence[str], name: str) -> None:
    """Ask where maps are stored with something other than their times first."""
    of_maps = _map_dimensions(dims)
    times = [dim for dim in dims if _TIME.fullmatch(dim)]
    if not of_maps or dims[0] in times or not (times or (dims[0] in of_maps and len(dims) > 2)):
        return
    likely = next((dim for dim in (*times, *dims) if dim not in of_maps), dims[0])
    raise InputError(
        f"{name} has the dimensions ({', '.join(dims)}), so each {dims[0]} would be a row. Say which holds the rows, "
        f"as in --sample-dim {likely} or --sample-dim {dims[0]}. For a row at each place, give --feature-axis "
        f"{dims.index(likely)}."
    )


def rows_first(source: Source, options: ReadOptions) -> Source:
    """Return a stored array with its axes in the `dimension_order`."""
    schema = source.schema
    if not schema.row_axis or not schema.feature_axes:
        if options.sample_dim and not options.for_model:
            raise InputError(f"The dimensions of {source.name} have no names. Leave out --sample-dim.")
        return source
    dims = [", ".join(axis.names) for axis in schema.feature_axes]
    # The first axis may be long, and is not read where the others are plainly the features.
    half_a_map = sum(bool(_GLOBE.fullmatch(dim)) or dim.lower() in ("x", "y") for dim in dims) == 1
    is_plain = set(dims) == set(options.model_dims) if options.model_dims else not half_a_map
    if is_plain and not (options.sample_dim or options.cuts or any(map(_TIME.fullmatch, dims))):
        return source
    axes = [schema.row_axis(), *schema.feature_axes]
    order = dimension_order([", ".join(axes[0].names), *dims], options, source.name)
    if order == sorted(order):
        return source
    if isinstance(source, RawSource) and not source.access.is_remote:
        moved = RawSource(source.layout.transposed(order), source.name)
        moved.amend(identifiable=source.access.identifiable)
    else:
        moved = ScratchCopy(source, {}, order)
    moved.schema = replace(
        schema,
        n_rows=moved.n_rows,
        sample_shape=moved.sample_shape,
        row_axis=partial(replace, axes[order[0]]),
        feature_axes=tuple(axes[axis] for axis in order[1:]),
    )
    return moved.amend(costly=True)


def make_rows(source: Source, options: ReadOptions) -> Source:
    """Cut samples into rows, if the options say so."""
    if not options.cuts or source.schema.grid is not None:
        return source
    first_axis = source.schema.row_axis() if source.schema.row_axis else None
    stored = [first_axis, *(source.schema.feature_axes or [None] * len(source.sample_shape))]
    rows = _patches(source, options) if options.patches else _along_axis(source, options, stored)
    if rows is not source:
        cutting = {name: getattr(options, name) for name in ("feature_axis", "patches", "patch_stride", "whole_images")}
        rows.amend(options=replace(source.schema.options, **cutting), row_axis=None)
    return rows


def patches_of(options: ReadOptions) -> Patches:
    assert options.patches is not None
    (width, height), (across, down) = options.patches, options.patch_stride or options.patches
    if options.whole_images:
        across, down = min(across, width), min(down, height)
    return Patches((height, width), (down, across), options.whole_images)


def _along_axis(source: Source, options: ReadOptions, stored: list[LabelledAxis | None]) -> Source:
    given = options.feature_axis
    assert given is not None
    is_grey = options.for_model and options.channels == 1 and len(stored) == 3 and source.sample_shape[1] > 1
    if (source.schema.is_image or is_grey) and given in (-1, 3):
        return _cut(source, FeatureAxis(3), ["image", "y", "x"])
    if not -len(stored) <= given < len(stored):
        shape = ", ".join(map(str, ("n" if source.n_rows is None else source.n_rows, *source.sample_shape)))
        raise InputError(
            f"{source.name} has the shape ({shape}), and so no axis {given}. Give --feature-axis (feature_axis=) "
            f"from 0 to {len(stored) - 1}, or -1 for the last."
        )
    axis = given % len(stored)
    if (axis, len(stored)) == (1, 2):
        return source
    named = [one if one and one.names else None for one in stored]
    axes = {}
    for number, place in enumerate(place for place in range(len(stored)) if place != axis):
        one = named[place]
        texts = tuple(map(str, one.labels)) if one and one.labels else None
        axes[", ".join(one.names) if one else f"axis{place}"] = Axis(number, texts, dtype=_coordinate_type(one))
    if axis == 0:
        if source.schema.is_image and options.skip_bad:
            raise InputError("With --feature-axis 0 each image is a feature, so none can be skipped. Omit --skip-bad.")
        if len(stored) == 2 and not named[1] and (header := column_labels(source.schema)):
            axes = {"row": Axis(0, tuple(map(str, header)))}
        rows = transposed(source, axes)
    elif has_boxes(source, axis):
        rows = BoxSource(source, axis, axes)
    else:
        rows = CutSource(source, FeatureAxis(axis), _beside_labels(source, axes))
    if features := stored[axis]:
        rows.amend(feature_axes=(features,))
    return rows


def _coordinate_type(axis: LabelledAxis | None) -> str | None:
    if axis is None or not axis.labels:
        return None
    kinds = set(map(type, axis.labels))
    return axis.dtype or ("int64" if kinds == {int} else "float64" if kinds <= {int, float} else None)


def _patches(source: Source, options: ReadOptions) -> Source:
    cutter, shape = patches_of(options), source.sample_shape
    if len(shape) == 1 and options.for_model and shape[0] % math.prod(cutter.size) == 0:
        return source  # patches that are flat already
    if len(shape) not in (2, 3):
        raise InputError(
            f"--patches (patches=) is for images, or an array of n × height × width with or without channels last, "
            f"and the samples of {source.name} have the shape {shape}. Reshape it; a single picture is X[None]."
        )
    shapes, (height, width) = source.shape_counts(), cutter.size
    if small := next((one for one in shapes if one[0] < height or one[1] < width), None):
        raise InputError(
            f"The samples of {source.name} have the shape {small}, which holds no patch of {width}×{height}. Give a "
            "smaller patch. An array must be n × height × width, with any channels last; a single picture is X[None]."
        )
    rows = _cut(source, cutter, ["image", "y", "x"])
    if not cutter.cover and any(cutter.extent(cutter.grid(one)) != one[:2] for one in shapes):
        rows.add_notes(f"{source.name}: pixels past the last whole patch, at the right or the bottom, are left out.")
    return rows


def _cut(source: Source, cutter: Cutter, names: Sequence[str]) -> Source:
    return CutSource(source, cutter, _beside_labels(source, {name: cutter.axis(at) for at, name in enumerate(names)}))


def _beside_labels(source: Source, axes: dict[str, Axis]) -> dict[str, Axis]:
    """Leave out the number of a sample that has a name."""
    return {name: axis for name, axis in axes.items() if axis.number or not source.schema.label_names}
