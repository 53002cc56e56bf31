"""Which named dimension of an array holds the rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpu_pca.errors import InputError
from gpu_pca.io.arrays.raw import RawSource
from gpu_pca.io.feature_labels import listed
from gpu_pca.io.grids.transposed import ScratchCopy
from gpu_pca.io.options import ReadOptions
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
