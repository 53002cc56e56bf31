"""Results as data frames, under their row and column names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from gpu_pca.arrays import EPS_DOUBLE, Array, is_instance, to_host
from gpu_pca.core.features import open_like
from gpu_pca.core.model import Model
from gpu_pca.errors import InputError, require
from gpu_pca.io.aligned import ReorderedSource, column_labels
from gpu_pca.io.feature_labels import LABEL_TYPES, LabelledAxis
from gpu_pca.io.row_labels import Positions
from gpu_pca.io.source import Source
from gpu_pca.io.tables.columns import TableSource

# R's limits for varimax: the most steps, and the relative gain below which a step is the last.
_VARIMAX_STEPS = 1000
_VARIMAX_GAIN = 1e-5


def summary_frame(model: Model) -> Any:
    columns = {
        "standard_deviation": np.sqrt(model.variances),
        "proportion_of_variance": model.ratios,
        "cumulative_proportion": np.cumsum(model.ratios),
    }
    return _pandas().DataFrame(columns, index=model.score_names)


def loadings_frame(model: Model) -> Any:
    return _pandas().DataFrame(model.components.T, index=_feature_index(model), columns=model.score_names, copy=True)


def _feature_index(model: Model) -> Any:
    """Label the features by name, or by their coordinates, with a level for each dimension."""
    pandas, axes = _pandas(), model.feature_axes
    if model.feature_names or not axes or not all(axis.names for axis in axes):
        labels = column_labels(model)
        return labels and pandas.Index(list(labels))
    return _product_index([_axis_index(axis, length) for axis, length in zip(axes, model.sample_shape, strict=True)])


def _product_index(indexes: list[Any]) -> Any:
    """Label each cell of a grid. pandas' own product sorts its levels, so its maps would not lie as the data does."""
    if len(indexes) == 1:
        return indexes[0]
    levels, codes = [], []
    for index, positions in zip(indexes, np.indices([len(one) for one in indexes], np.int32), strict=True):
        for level in range(index.nlevels):
            code, values = index.get_level_values(level).factorize()
            levels.append(values)
            codes.append(code[positions.ravel()])
    return _pandas().MultiIndex(levels, codes, names=[name for index in indexes for name in index.names])


def _axis_index(axis: LabelledAxis, length: int) -> Any:
    if axis.labels is None:
        return _pandas().RangeIndex(length, name=axis.names[0])
    index = _pandas().Index(np.array(axis.labels, axis.dtype) if axis.dtype in LABEL_TYPES else list(axis.labels))
    return index.set_names(axis.names) if index.nlevels == len(axis.names) else index


def varimax_frames(model: Model, count: int) -> tuple[Any, Any]:
    loadings = model.components[:count].T * np.sqrt(model.variances[:count])
    lengths = np.linalg.norm(loadings, axis=1)
    # Each feature counts alike (Kaiser's normalisation). One that is constant or was dropped has no direction.
    counts = lengths > 32 * EPS_DOUBLE * lengths.max()
    counts &= model.column_variances is None or model.column_variances > 0
    rotation = _varimax_rotation(loadings[counts] / lengths[counts, None])
    names = [f"RC{number}" for number in range(1, count + 1)]
    return (
        _pandas().DataFrame(loadings @ rotation, _feature_index(model), names),
        _pandas().DataFrame(rotation, model.score_names[:count], names),
    )


def _varimax_rotation(rows: Array) -> Array:
    """Find the rotation after which the squares in each column vary most, by taking the gradient's polar factor."""
    rotation, criterion = np.eye(rows.shape[1]), 0.0
    for _ in range(_VARIMAX_STEPS if min(rows.shape) > 1 else 0):
        rotated = rows @ rotation
        squares = rotated * rotated
        left, singular, right = np.linalg.svd(rows.T @ (rotated * (squares - squares.mean(axis=0))))
        rotation = left @ right
        if singular.sum() <= criterion * (1 + _VARIMAX_GAIN):
            break
        criterion = singular.sum()
    return rotation


def variables_frame(model: Model) -> Any:
    loadings = loadings_frame(model).astype(np.float64)
    spreads = np.sqrt(_column_variances(model))
    # A constant column has no correlation with anything.
    correlation = (loadings * np.sqrt(model.variances)).div(np.where(spreads > 0, spreads, np.nan), axis=0).clip(-1, 1)
    parts = {"correlation": correlation, "cos2": correlation**2, "contribution": 100 * loadings**2}
    return _pandas().concat(parts, axis=1)


def _column_variances(model: Model) -> Array:
    """A model of the first release does not keep them, but may imply them."""
    if model.column_variances is not None:
        return model.column_variances
    held = model.variances @ np.square(model.components, dtype=np.float64)
    varies = held > np.finfo(model.components.dtype).eps ** 2 * 1e3 * model.total_variance
    if model.treatment == (True, True):
        return np.where(varies | (model.scale != 1), 1.0, 0.0)
    if model.holds_all_variance:
        return held * varies
    raise InputError(
        "variables() needs each column's variance, which this model lacks: an earlier gpu-pca made it, or it was "
        "merged or updated without sums. Fit it again."
    )


def check_library(library: str) -> None:
    """Before the work is done."""
    if library == "pandas":
        _pandas()
    elif library == "polars":
        import_module("polars")
    else:
        raise InputError(f"set_output(transform={library!r}) is not valid. It must be default, pandas or polars.")


def names_of_rows(source: Source, labels: dict[str, Sequence[str]]) -> Iterable[Any]:
    """Their first label or, on a grid, a tuple of all."""
    if source.schema.grid is None:
        return labels[source.schema.label_names[0]] if source.schema.label_names else ()
    columns = [labels[name] for name in source.schema.label_names]
    values = [one.values() if isinstance(one, Positions) else one for one in columns]
    return values[0] if len(values) == 1 else zip(*values, strict=True)


def scores_frame(
    library: str, scores: Array, columns: Sequence[str], data: Any, source: Source, row_names: list[str]
) -> Any:
    """A pandas or xarray input keeps its index. Otherwise the first label is the index, if it tells the rows apart."""
    if library == "polars":
        return import_module("polars").DataFrame(to_host(scores), schema=list(columns), orient="row")
    pandas, index = _pandas(), None
    if source.schema.grid is None and (
        is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series")
    ):
        index = data.index
    elif is_instance(data, "xarray", "DataArray") and source.schema.grid is None:
        features = {name for axis in source.schema.feature_axes or () for name in axis.names}
        rows = next((dimension for dimension in data.dims if str(dimension) not in features), data.dims[0])
        index = data.get_index(rows)
    elif is_instance(data, "xarray", "DataArray") and set(source.schema.label_names) <= set(data.dims):
        index = _product_index([data.get_index(dimension) for dimension in source.schema.label_names])
    elif source.schema.row_axis and not source.schema.label_names:
        index = _axis_index(source.schema.row_axis(), len(scores))
    elif source.schema.grid and len(source.schema.label_names) > 1:
        index = pandas.MultiIndex.from_tuples(row_names, names=source.schema.label_names)
    elif len(set(row_names)) == len(scores):
        index = pandas.Index(
            row_names, name=None if source.schema.label_names[0] == "row" else source.schema.label_names[0]
        )
    return pandas.DataFrame(to_host(scores), index=index, columns=columns, copy=False)


def with_values(frame: Any, values: Array, model: Model) -> Any:
    """A copy of a pandas frame, in which each feature that has a gap is replaced by its column of `values`."""
    is_transposed = model.read_options.feature_axis in (0, -2)
    if not is_transposed:  # along its last axis, a frame is a plain table
        model = replace(model, read_options=replace(model.read_options, feature_axis=None))
    source = open_like(model, frame)
    order = source.order if isinstance(source, ReorderedSource) else range(source.n_features)
    if is_transposed:
        # The values have their features in the model's order, and the frame in its own.
        same = values.shape == frame.shape
        return _pandas().DataFrame(values[np.argsort(order)], frame.index, frame.columns) if same else values
    table, result = source.source if isinstance(source, ReorderedSource) else source, frame.copy()
    assert isinstance(table, TableSource)
    positions = table.columns.features
    if len(positions) != table.n_features or max(positions) >= frame.shape[1]:  # lists, or levels of the index
        return values
    for column, feature in zip(values.T, order, strict=True):
        given = frame.iloc[:, positions[feature]]
        if given.dtype.kind not in "biuf" or given.hasnans:
            result.isetitem(positions[feature], column)
    return result


def _pandas() -> Any:
    return require("pandas", "tables", "A result under row and column names")
