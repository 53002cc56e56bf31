"""From the options `feature_axis` and `patches` to the source that makes those rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpu_pca.errors import InputError
from gpu_pca.io.aligned import column_labels
from gpu_pca.io.feature_labels import LabelledAxis
from gpu_pca.io.grids.boxes import BoxSource, has_boxes
from gpu_pca.io.grids.cut import CutSource, Cutter, FeatureAxis, Patches
from gpu_pca.io.grids.transposed import transposed
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import Axis
from gpu_pca.io.source import Source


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
        axes[", ".join(one.names) if one else f"axis{place}"] = Axis(number, texts)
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
