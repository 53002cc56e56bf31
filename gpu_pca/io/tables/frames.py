"""pandas and Dask data frames."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType, spans
from gpu_pca.errors import InputError
from gpu_pca.io.feature_labels import LabelledAxis, as_written, index_axis
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import NUMBERS, kept_type
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, checked_dtype
from gpu_pca.io.tables.cells import (
    Kind,
    Notation,
    bad_cell,
    first_bad,
    kind_of_column,
    parse_flags,
    quoted,
    texts_at,
)
from gpu_pca.io.tables.columns import ROWS_WEIGHED, TableSource, digest_of, is_placeholder, notation_of
from gpu_pca.io.tables.vectors import row_shape, stack_cells
from gpu_pca.sizes import MIB

_SAMPLED_CELLS = 200
_DASK_ROUND_BYTES = 64 * MIB


@dataclass(frozen=True)
class _Converter:
    """Turns rows of a frame into a batch. Positions past the frame's columns are levels of its index."""

    name: str
    features: Sequence[int]
    labels: dict[str, int]
    dtype: DType
    # By position, the kind and shape of each feature column that holds text or lists, which pandas cannot convert.
    non_numeric: dict[int, tuple[Kind, tuple[int, ...]]]
    notation: Notation
    gaps: bool = False

    def place(self, frame: Any, first_row: int, row: int) -> str:
        return f"row {first_row + row + 1} (index {quoted(str(frame.index[row]))}) of {self.name}"

    def convert(self, frame: Any, first_row: int) -> Batch:
        if self.non_numeric:
            values = np.hstack([self._column(frame, i, first_row) for i in self.features], dtype=self.dtype)
        else:
            whole = list(self.features) == list(range(frame.shape[1]))
            values = _to_numpy(frame if whole else frame.iloc[:, list(self.features)], self.dtype)
            if bad := first_bad(values, self.gaps):
                raise self._bad_cell(frame, self.features[bad[1]], first_row, bad[0])
        return Batch(values, {name: _texts(_column_at(frame, i)) for name, i in self.labels.items()})

    def _column(self, frame: Any, position: int, first_row: int) -> Array:
        column = _column_at(frame, position)
        kind, shape = self.non_numeric.get(position, (None, ()))
        width = math.prod(shape)
        if kind is None:
            values = _to_numpy(column, self.dtype)
        elif kind is Kind.VECTOR:
            values = stack_cells(column, shape, str(column.name), partial(self.place, frame, first_row), self.dtype)
        else:
            texts = _texts(column)
            values = np.array(parse_flags(texts)) if kind is Kind.FLAG else self.notation.parse_all(texts)
        values = values.reshape(len(column), width)
        is_parsed = kind not in (None, Kind.VECTOR)
        if bad := first_bad(values, self.gaps, partial(texts_at, texts) if is_parsed else None):
            raise self._bad_cell(frame, position, first_row, bad[0], values[bad] if width > 1 else None)
        return values

    def _bad_cell(self, frame: Any, position: int, first_row: int, row: int, item: object = None) -> InputError:
        column = _column_at(frame, position)
        cell = str(column.array[row] if item is None else item)
        return bad_cell(str(column.name), self.place(frame, first_row, row), cell)


class _BaseFrameSource(TableSource):
    def describe_frame(self, frame: Any, options: ReadOptions) -> None:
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
            return list(frame.iloc[:ROWS_WEIGHED, i].dropna())

        shapes = self.find_vectors([*texts, *levels], kinds, first_values)
        self.choose_columns(
            [*texts, *levels], kinds, named or (has_those_asked_for and not _is_default_index(frame.columns))
        )
        self.refuse_lost_data(kinds, first_values)
        self.amend(label_types={name: _label_type(_column_at(frame, i)) for name, i in self.columns.labels.items()})
        if not named:
            self.amend(feature_names=None)  # as in scikit-learn, there are names only if every label is text

        features, parts = self.columns.features, set()
        non_numeric: dict[int, tuple[Kind, tuple[int, ...]]] = {}
        for i in features:
            dtype = stored[i] if i < len(stored) else None
            if dtype is None:
                kind, shape, dtype = kinds[i] if i < len(headers) else Kind.TEXT, shapes.get(i, ()), DOUBLE
                if kind is Kind.VECTOR:
                    vector = np.asarray(frame.iloc[:, i].dropna().iloc[0], object if i in shapes else None)
                    # Later lists may hold fractions where the first has none.
                    shape, dtype = shape or vector.shape, vector.dtype if vector.dtype.kind == "f" else DOUBLE
                non_numeric[i] = kind, shape
            parts.add(dtype)
        self.amend(sample_shape=row_shape([non_numeric.get(i, (None, ()))[1] for i in features]))
        if axis and axis.labels and self.n_features == len(features) and max(features) < len(headers):
            self.amend(feature_axes=(replace(axis, labels=tuple(axis.labels[i] for i in features)),))
        self.amend(dtype=checked_dtype(np.result_type(*parts), self.name))
        self.amend(dtype=DOUBLE if options.gaps and self.dtype.kind != "f" else self.dtype)
        self.converter = _Converter(
            self.name, features, self.columns.labels, self.dtype, non_numeric, notation_of(options), options.gaps
        )


class FrameSource(_BaseFrameSource):
    def __init__(self, frame: Any, options: ReadOptions) -> None:
        super().__init__("the data frame", options, Access(), len(frame))
        self.frame = frame
        self.describe_frame(frame, options)
        self.amend(costly=bool(self.converter.non_numeric), has_panels=not self.converter.non_numeric)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(len(self.frame), max_rows):
            yield _Rows(self.frame.iloc[rows], rows.start, self.converter, rows.stop - rows.start)

    def panel(self, columns: slice) -> Block:
        part = self.frame.iloc[:, list(self.columns.features[columns])]
        converter = replace(self.converter, features=range(part.shape[1]), labels={})
        return _Rows(part, 0, converter, part.shape[1])

    def fingerprint(self) -> dict[str, str]:
        return digest_of(self)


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
        self.describe_frame(first, options)
        if self.dtype.kind != "f" and self.dtype.itemsize > 1:
            # Dask infers types from the first rows, and whole numbers often turn into fractions later.
            self.amend(dtype=DOUBLE)
            self.converter = replace(self.converter, dtype=DOUBLE)
        self.amend(label_types={name: kind and NUMBERS for name, kind in self.schema.label_types.items()})
        self.headers = first.columns
        self.amend(guessed_rows=max(1, len(first)) * len(self.partitions))
        size = 1 + int(first.memory_usage(deep=True).sum()) + len(first) * self.row_bytes
        self.round_length = min(16, max(1, _DASK_ROUND_BYTES // size))
        self.amend(read_overhead=2 * size * min(self.round_length, len(self.partitions)))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        import dask

        first_row = 0
        for partitions in spans(len(self.partitions), self.round_length):
            for frame in dask.compute(*self.partitions[partitions]):
                self._check_alike(frame, first_row)
                for rows in spans(len(frame), max_rows):
                    yield LoadedBlock(self.converter.convert(frame.iloc[rows], first_row + rows.start))
                first_row += len(frame)

    def _check_alike(self, frame: Any, first_row: int) -> None:
        if not len(frame):
            return
        plain = [i for i in self.columns.features if i not in self.converter.non_numeric]
        dtypes = map(_numeric_dtype, set(frame.dtypes.iloc[plain])) if frame.columns.equals(self.headers) else [None]
        if not all(dtype is not None and np.can_cast(dtype, self.dtype) for dtype in dtypes):
            raise InputError(
                f"From row {first_row + 1}, {self.name} has other columns or dtypes than at its start. "
                "Give every partition the same ones, for example with astype."
            )

    def fingerprint(self) -> dict[str, str]:
        return {f"the graph of {self.name}": self.token}


class _Rows(Block):
    def __init__(self, frame: Any, first_row: int, converter: _Converter, size: int) -> None:
        self.frame, self.first_row, self.converter, self.size = frame, first_row, converter, size

    def read(self) -> Batch:
        return self.converter.convert(self.frame, self.first_row)

    def locate(self, row: int) -> str:
        return self.converter.place(self.frame, self.first_row, row)


def _header_texts(headers: list[Any], axis: LabelledAxis, asked_for: Sequence[str]) -> list[str]:
    """Labels that are not text, spelt as in `asked_for` where they match: "400" there selects the label 400.0."""
    if not asked_for:
        return list(map(str, headers))
    spellings = {as_written(name): name for name in asked_for}
    labels = zip(headers, axis.labels or (), strict=True)
    return [spellings.get(as_written(label), str(header)) for header, label in labels]


def _numeric_dtype(dtype: Any) -> DType | None:
    """NumPy's counterpart of a plain, nullable, Arrow or sparse dtype of numbers."""
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    is_interval = str(dtype).startswith("interval")
    return plain if isinstance(plain, np.dtype) and plain.kind in "biufc" and not is_interval else None


def _kind(column: Any) -> Kind:
    """Of a column without a numeric dtype. One stray word makes pandas read numbers as text, so its cells decide."""
    if column.dtype.name == "category" or column.dtype.kind in "mM":
        return Kind.TEXT
    sample = column.iloc[:_SAMPLED_CELLS].dropna().tolist() or column.dropna().iloc[:_SAMPLED_CELLS].tolist()
    if sample and isinstance(sample[0], list | tuple | np.ndarray):
        is_vector = len(sample[0]) and all(isinstance(item, int | float | np.number) for item in sample[0])
        return Kind.VECTOR if is_vector else Kind.OTHER
    if sample and isinstance(sample[0], bytes | dict):
        return Kind.OTHER
    return kind_of_column(str(value).strip() for value in sample)


def _label_type(column: Any) -> Any:
    """The type that the column would have in Parquet. Objects are taken for text."""
    import pyarrow as pa

    values = getattr(column.dtype, "categories", column)
    if values.dtype.kind not in "biufM" or str(values.dtype).startswith("Sparse"):
        return None
    return kept_type(pa.array(column.array[:0]).type)


def _is_default_index(index: Any) -> bool:
    if index.name is not None or index.dtype.kind not in "iu":
        return not len(index)
    return bool(index.equals(sys.modules["pandas"].RangeIndex(len(index))))


def _column_at(frame: Any, position: int) -> Any:
    width = frame.shape[1]
    return frame.iloc[:, position] if position < width else frame.index.get_level_values(position - width)


def _to_numpy(data: Any, dtype: DType) -> Array:
    """Missing values become NaN, even where that takes a wider dtype."""
    dtypes = set(data.dtypes) if data.ndim == 2 else {data.dtype}
    if all(isinstance(stored, np.dtype) for stored in dtypes):
        return data.to_numpy(dtype)
    has_missing = data.isna().to_numpy().any()
    return data.astype(DOUBLE if has_missing else dtype).to_numpy()


def _texts(column: Any) -> list[str]:
    texts = column.astype(str) if column.dtype.kind == "M" else column
    return [
        "" if missing else str(value) for value, missing in zip(texts.tolist(), column.isna().tolist(), strict=True)
    ]
