"""pandas and Dask data frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpu_pca.arrays import DOUBLE, Array, DType, is_instance, spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrow_buffers import arrow_texts, to_arrow
from gpu_pca.io.feature_labels import LabelledAxis, as_written, index_axis
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import NUMBERS, kept_type
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, fingerprint_of_values
from gpu_pca.io.tables.cells import Kind, kind_of_column, quoted
from gpu_pca.io.tables.columns import ROWS_WEIGHED, TableSource, is_placeholder, notation_of
from gpu_pca.io.tables.converter import Converter
from gpu_pca.sizes import MIB

_SAMPLED_CELLS = 200
_COPIED_BYTES = 2 * MIB
_DASK_ROUND_BYTES = 64 * MIB


@dataclass(eq=False)
class _FrameRows(Block):
    """Rows of a frame. Positions past the frame's columns are levels of its index."""

    name: str
    frame: Any
    first_row: int
    converter: Converter
    features: Sequence[int]
    labels: dict[str, int]
    is_plain: bool  # every feature has one of NumPy's dtypes
    size: int

    def read(self) -> Batch:
        return Batch(self._values(), {name: _texts(_column_at(self.frame, i)) for name, i in self.labels.items()})

    def _values(self) -> Array:
        if not self.is_plain:
            return self.converter.values(map(self._column, range(len(self.features))), len(self.frame), self._place)
        # This is often a view. By way of Arrow, 100,000 × 100 takes 9 times as long, and 1,000 × 5,000 100 times.
        is_whole = np.array_equal(self.features, np.arange(self.frame.shape[1]))
        part = self.frame if is_whole else self.frame.iloc[:, np.asarray(self.features)]
        return self.converter.checked(part.to_numpy(self.converter.dtype), self._place)

    def _column(self, position: int) -> Any:
        column = _column_at(self.frame, self.features[position])
        if position in self.converter.shapes:
            return _cells(column)
        if _numeric_dtype(column.dtype) is None:  # its objects may be of several types, which Arrow refuses
            return arrow_texts(_texts(column))
        is_numpy = isinstance(column.dtype, np.dtype | pd.SparseDtype)
        return to_arrow(np.asarray(column, self.converter.dtype)) if is_numpy else pa.array(column)

    def _place(self, row: int) -> str:
        return f"row {self.first_row + row + 1} (index {quoted(str(self.frame.index[row]))}) of {self.name}"


class _BaseFrameSource(TableSource):
    def describe_frame(self, frame: Any) -> None:
        options = self.options
        dtypes, headers = frame.dtypes.tolist(), frame.columns.tolist()
        numeric = {dtype: _numeric_dtype(dtype) for dtype in set(dtypes)}
        stored = [numeric[dtype] for dtype in dtypes]
        named = all(isinstance(header, str) for header in headers)
        kinds = [Kind.NUMBER if dtype is not None else _kind(frame.iloc[:, i]) for i, dtype in enumerate(stored)]
        for i, header in enumerate(headers):
            if not (named and is_placeholder(header)):
                break
            kinds[i] = Kind.ROW_NAMES
        levels = [] if _is_default_index(frame.index) else ["" if n is None else str(n) for n in frame.index.names]
        axis = None if named else index_axis(frame.columns)
        texts = headers if axis is None else _header_texts(headers, axis, options.columns or ())
        has_those_asked_for = options.columns is not None and set(options.columns) <= set(texts)
        kinds += [Kind.ROW_NAMES] * len(levels)

        def first_values(i: int) -> list[object]:
            return _cells(frame.iloc[:ROWS_WEIGHED, i].dropna())

        shapes = self.find_vectors([*texts, *levels], kinds, first_values)
        self.choose_columns(
            [*texts, *levels], kinds, named or (has_those_asked_for and not _is_default_index(frame.columns))
        )
        self.refuse_lost_data(kinds, first_values)
        self.amend(label_types={name: _label_type(_column_at(frame, i)) for name, i in self.columns.labels.items()})
        if not named:
            self.amend(feature_names=None)  # as in scikit-learn, there are names only if every label is text

        features = self.columns.features
        # Columns of text or lists, and levels of the index, have no dtype of numbers.
        self.parsed = {i for i in features if i >= len(stored) or stored[i] is None}
        parts = {stored[i] for i in features if i not in self.parsed}
        for i in self.parsed:
            is_floats = False
            if kinds[i] is Kind.VECTOR:
                vector = np.asarray(_cells(frame.iloc[:, i].dropna().iloc[:1])[0], object if i in shapes else None)
                shapes.setdefault(i, vector.shape)
                is_floats = vector.dtype.kind == "f"  # later lists may hold fractions where the first has none
            parts.add(vector.dtype if is_floats else DOUBLE)
        # pandas cannot take several columns at once unless they have the machine's byte order.
        self.is_native = all(getattr(dtype, "isnative", True) for dtype in numeric)
        self.is_plain = self.is_native and not self.parsed and all(isinstance(dtypes[i], np.dtype) for i in features)
        self.converter = Converter.of(self, kinds, shapes, np.result_type(*parts), notation_of(options))
        self.follow_converter()
        if axis and axis.labels and self.n_features == len(features) and max(features) < len(headers):
            self.amend(feature_axes=(replace(axis, labels=tuple(axis.labels[i] for i in features)),))

    def rows_of(self, frame: Any, first_row: int, is_plain: bool) -> _FrameRows:
        features, labels = self.columns.features, self.columns.labels
        return _FrameRows(self.name, frame, first_row, self.converter, features, labels, is_plain, len(frame))


class FrameSource(_BaseFrameSource):
    def __init__(self, frame: Any, options: ReadOptions) -> None:
        super().__init__("the data frame", options, Access(), len(frame))
        self.frame = frame
        self.describe_frame(frame)
        self.amend(costly=bool(self.parsed), has_panels=self.is_native and not self.parsed)
        if (
            self.is_plain
            and np.array_equal(self.columns.features, range(frame.shape[1]))
            and not self.schema.label_names
        ):
            self.amend(in_memory=_is_one_array(frame, self.dtype))
        if options.feature_axis in (0, -2) and not self.schema.label_names:
            # Transposed, a default index is matched as default columns are.
            self.amend(row_axis=partial(LabelledAxis, (), tuple(range(len(frame)))))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(len(self.frame), max_rows):
            yield self.rows_of(self.frame.iloc[rows], rows.start, self.is_plain)

    def panel(self, columns: slice) -> Block:
        part = self.frame.iloc[:, list(self.columns.features[columns])]
        width = part.shape[1]
        return _FrameRows(self.name, part, 0, self.converter.only(columns), range(width), {}, self.is_plain, width)

    def fingerprint(self) -> dict[str, str]:
        return fingerprint_of_values(self)


def plain_values(frame: Any) -> Array | None:
    """Return the values of a frame whose columns all have one of NumPy's types of numbers, unless that copies many."""
    dtypes = frame.dtypes.tolist()
    if not (size := len(frame) * len(dtypes)) or dtypes.count(first := dtypes[0]) < len(dtypes):
        return None
    if not (isinstance(first, np.dtype) and first.kind in "iuf" and first.itemsize <= 8 and first.isnative):
        return None
    return frame.to_numpy() if size * first.itemsize <= _COPIED_BYTES or _is_one_array(frame, first) else None


def _is_one_array(frame: Any, dtype: DType) -> bool:
    """Tell whether pandas holds all the columns as one array, and so gives views of it."""
    row = frame.iloc[:1]
    return np.may_share_memory(row.to_numpy(dtype), row.to_numpy(dtype))


def plain_labels(frame: Any) -> dict[str, Any] | None:
    """Return the schema's labels of the features, if every column is one under its own name, and no row has a name."""
    if not _is_default_index(frame.index):
        return None
    headers = tuple(frame.columns.tolist())
    if type(frame.columns) is pd.RangeIndex:
        return {"feature_axes": (LabelledAxis((), headers),)}
    is_named = set(map(type, headers)) == {str} and "" not in headers and not is_placeholder(headers[0])
    return {"feature_names": headers} if is_named and len(set(headers)) == len(headers) else None


class DaskFrameSource(_BaseFrameSource):
    """Partitions are computed a few at a time, in order."""

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        super().__init__("the Dask data frame", options, Access(costly=True, sequential=True, identifiable=False))
        self.token = str(frame.__dask_tokenize__())
        self.partitions = frame.to_delayed()
        for partition in self.partitions:
            first = partition.compute()
            if len(first):
                break
        self.describe_frame(first)
        if self.converter.stored.kind != "f" and self.converter.stored.itemsize > 1:
            # Dask infers types from the first rows, and whole numbers often turn into fractions later.
            self.converter = replace(self.converter, stored=DOUBLE)
            self.follow_converter()
        self.amend(label_types={name: kind and NUMBERS for name, kind in self.schema.label_types.items()})
        self.headers = first.columns
        self.amend(guessed_rows=max(1, len(first)) * len(self.partitions))
        size = 1 + int(first.memory_usage(deep=True).sum()) + len(first) * self.row_bytes
        self.round_length = min(16, max(1, _DASK_ROUND_BYTES // size))
        self.amend(read_overhead=2 * size * min(self.round_length, len(self.partitions)))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        import dask

        features = list(self.columns.features)
        first_row = 0
        for partitions in spans(len(self.partitions), self.round_length):
            for frame in dask.compute(*self.partitions[partitions]):
                self._check_alike(frame, first_row)
                is_plain = self.is_plain and all(isinstance(dtype, np.dtype) for dtype in frame.dtypes.iloc[features])
                for rows in spans(len(frame), max_rows):
                    yield LoadedBlock(self.rows_of(frame.iloc[rows], first_row + rows.start, is_plain).read())
                first_row += len(frame)

    def _check_alike(self, frame: Any, first_row: int) -> None:
        if not len(frame):
            return
        plain = [i for i in self.columns.features if i not in self.parsed]
        dtypes = map(_numeric_dtype, set(frame.dtypes.iloc[plain])) if frame.columns.equals(self.headers) else [None]
        if not all(dtype is not None and np.can_cast(dtype, self.dtype) for dtype in dtypes):
            raise InputError(
                f"From row {first_row + 1}, {self.name} has other columns or dtypes than at its start. "
                "Give every partition the same ones, for example with astype."
            )

    def fingerprint(self) -> dict[str, str]:
        return {f"the graph of {self.name}": self.token}


def _header_texts(headers: list[Any], axis: LabelledAxis, asked_for: Sequence[str]) -> list[str]:
    """Spell labels that are not text as `asked_for` does, where they match: "400" there selects the label 400.0."""
    if not asked_for:
        return list(map(str, headers))
    spellings = {as_written(name): name for name in asked_for}
    labels = zip(headers, axis.labels or (), strict=True)
    return [spellings.get(as_written(label), str(header)) for header, label in labels]


def _numeric_dtype(dtype: Any) -> DType | None:
    """Return NumPy's counterpart of a plain, nullable, Arrow or sparse dtype of numbers."""
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    is_interval = str(dtype).startswith("interval")
    return plain if isinstance(plain, np.dtype) and plain.kind in "biufc" and not is_interval else None


def _kind(column: Any) -> Kind:
    """Judge a column without a numeric dtype by its cells, since one stray word makes pandas read numbers as text."""
    if column.dtype.name == "category" or column.dtype.kind in "mM":
        return Kind.TEXT
    sample = _cells(column.iloc[:_SAMPLED_CELLS].dropna()) or _cells(column.dropna().iloc[:_SAMPLED_CELLS])
    if sample and isinstance(sample[0], list | tuple | np.ndarray):
        is_vector = len(sample[0]) and all(isinstance(item, int | float | np.number) for item in sample[0])
        return Kind.VECTOR if is_vector else Kind.OTHER
    if sample and isinstance(sample[0], bytes | dict):
        return Kind.OTHER
    return kind_of_column(str(value).strip() for value in sample)


def _cells(column: Any) -> list[Any]:
    """Return a column's objects, with tensors and the like as NumPy's arrays."""
    cells = (cell.detach().cpu() if is_instance(cell, "torch", "Tensor") else cell for cell in column.tolist())
    return [np.asarray(cell)[()] if hasattr(cell, "ndim") else cell for cell in cells]


def _label_type(column: Any) -> Any:
    """Return the type that the column would have in Parquet. Objects are taken for text."""
    values = getattr(column.dtype, "categories", column)
    if values.dtype.kind not in "biufM" or str(values.dtype).startswith("Sparse"):
        return None
    return kept_type(pa.array(column.array[:0]).type)


def _is_default_index(index: Any) -> bool:
    if type(index) is pd.RangeIndex and index.name is None and (index.start, index.step) == (0, 1):
        return True
    if index.name is not None or index.dtype.kind not in "iu":
        return not len(index)
    return bool(index.equals(pd.RangeIndex(len(index))))


def _column_at(frame: Any, position: int) -> Any:
    width = frame.shape[1]
    return frame.iloc[:, position] if position < width else frame.index.get_level_values(position - width)


def _texts(column: Any) -> list[str]:
    texts = column.astype(str) if column.dtype.kind == "M" else column
    return [
        "" if missing else str(value) for value, missing in zip(texts.tolist(), column.isna().tolist(), strict=True)
    ]
