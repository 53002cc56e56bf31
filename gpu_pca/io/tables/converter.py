"""From a table's columns to rows of numbers. Every kind of table hands its columns over as Arrow arrays."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from gpu_pca.arrays import DOUBLE, Array, DType, spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrow_buffers import POOL, arrow_texts, to_arrow, to_numpy
from gpu_pca.io.source import checked_dtype
from gpu_pca.io.tables.cells import (
    FLAGS,
    SPARK_FIELDS,
    Kind,
    Notation,
    bad_cell,
    is_gap,
    quoted,
    stack_cells,
    unlike_the_first,
)
from gpu_pca.io.tables.columns import TableSource

# The most cells that are held as Python objects, and the cost of each: its text, its place in a list, its number.
CELLS_AT_ONCE = 1 << 15
BYTES_PER_CELL = 160
USUAL_GAPS = ("", "NA", "N/A", "null", "NULL")
_SWAPPED_MARKS = bytes.maketrans(b",.", b".,")

# Names a row, counted from the first that is being converted, for a message.
Place = Callable[[int], str]


@dataclass(frozen=True)
class Converter:
    """Turns feature columns into numbers, and names the first cell that cannot be one."""

    names: Sequence[str]
    stored: DType  # holds the values of every column
    notation: Notation
    gaps: bool
    # These go by a column's position among the features.
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # of the cells that hold vectors
    flags: frozenset[int] = frozenset()  # the columns of TRUE and FALSE as words

    @classmethod
    def of(
        cls,
        table: TableSource,
        kinds: Sequence[Kind],
        shapes: Mapping[int, tuple[int, ...]],
        dtype: DType,
        notation: Notation,
    ) -> "Converter":
        """Make the converter of a table's chosen features. `kinds` and `shapes` go by position in the table."""
        features = table.columns.features
        return cls(
            tuple(table.columns.names[i] for i in features),
            checked_dtype(dtype, table.name),
            notation,
            table.schema.options.gaps,
            {position: shapes[i] for position, i in enumerate(features) if i in shapes},
            frozenset(position for position, i in enumerate(features) if kinds[i] is Kind.FLAG),
        )

    @property
    def dtype(self) -> DType:
        return DOUBLE if self.gaps and self.stored.kind != "f" else self.stored

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of a row. A lone vector keeps its own."""
        if len(self.names) == len(self.shapes) == 1:
            return self.shapes[0]
        return (len(self.names) - len(self.shapes) + sum(map(math.prod, self.shapes.values())),)

    def only(self, columns: slice) -> "Converter":
        """Return the converter of some of a table's plain columns of numbers."""
        return replace(self, names=self.names[columns])

    def values(self, columns: Iterable[Any], n_rows: int, place: Place) -> Array:
        """Convert columns side by side. A column of vectors may also be a list of Python objects."""
        widths = [math.prod(self.shapes.get(position, ())) for position in range(len(self.names))]
        # Plain columns go into a matrix that is stored by columns, and vectors stay as they lie.
        values = np.empty((n_rows, sum(widths)), self.dtype, order="C" if self.shapes else "F")
        start = 0
        for position, (column, width) in enumerate(zip(columns, widths, strict=True)):
            row = 0
            for chunk in getattr(column, "chunks", [column]):
                numbers = self.column_values(position, chunk, counted_from(row, place))
                values[row : row + len(chunk), start : start + width] = numbers
                row += len(chunk)
            start += width
        return values

    def table_values(self, table: Any, place: Place) -> Array:
        """Convert the columns of an Arrow table: in one call if they are all floats of one size."""
        if len(table) and self.dtype.char in "fd" and set(table.schema.types) == {pa.from_numpy_dtype(self.dtype)}:
            (rows,) = table.combine_chunks(POOL).to_batches()
            tensor = rows.to_tensor(null_to_nan=True, row_major=False, memory_pool=POOL)
            return self.checked(np.asarray(tensor), place)
        return self.values(table.columns, len(table), place)

    def text_values(self, cells: Any, place: Place, hint: Callable[[int, str], str]) -> Array:
        """Convert the texts of plain columns, given row by row in one array, so that width costs nothing."""
        width = len(self.names)
        values = parse_numbers(cells, self.notation).reshape(-1, width)
        for position in self.flags:
            values[:, position] = _parse_flags(cells.take(to_arrow(np.arange(position, len(cells), width))))
        if (bad := self._first_bad(values, cells)) is not None:
            row, position = divmod(bad, width)
            raise bad_cell(self.names[position], place(row), cell := cells[bad].as_py(), hint(row, cell))
        return values

    def checked(self, values: Array, place: Place) -> Array:
        """Return plain columns that were numbers already, if all are finite or gaps that are allowed."""
        if (bad := self._first_bad(values)) is not None:
            row, position = divmod(bad, len(self.names))
            raise bad_cell(self.names[position], place(row), str(values[row, position]))
        return values

    def sparse_values(self, column: Any, position: int, place: Place) -> Any:
        """Convert Spark's vectors to a CSR matrix. Each is dense (type 1), or has a size and indices (type 0)."""
        from scipy import sparse

        name, (width,) = self.names[position], self.shapes[position]
        kinds, sizes, indices, entries = column.flatten()
        is_dense = _whole_numbers(kinds) == 1
        counts = list_lengths(entries)
        lengths: Array = np.where(is_dense, counts, _whole_numbers(sizes))
        if len(wrong := np.flatnonzero(lengths != width)):
            raise unlike_the_first(name, (lengths[wrong[0]],), place(wrong[0]), (width,))
        if len(wrong := np.flatnonzero(list_lengths(indices) != np.where(is_dense, 0, counts))):
            raise _bad_indices(name, place(wrong[0]))
        rows = np.repeat(np.arange(len(column)), counts)
        columns = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        columns[~is_dense[rows]] = _whole_numbers(indices.flatten())
        if len(wrong := np.flatnonzero((columns < 0) | (columns >= width))):
            raise _bad_indices(name, place(rows[wrong[0]]))
        numbers = to_numpy(entries.flatten()).astype(DOUBLE)
        if (bad := self._first_bad(numbers)) is not None:
            raise bad_cell(name, place(rows[bad]), str(numbers[bad]))
        return sparse.csr_matrix((numbers, (rows, columns)), (len(column), width))

    def column_values(self, position: int, column: Any, place: Place) -> Array:
        """Convert one column to a row of numbers for each cell. They may be a view, in the column's own type."""
        name, shape = self.names[position], self.shapes.get(position, ())
        if not isinstance(column, list) and is_spark_vector(column.type):
            return self.sparse_values(column, position, place).toarray()
        texts = None
        if isinstance(column, list) or (shape and not is_list(storage_of(column.type))):
            cells = column if isinstance(column, list) else texts_of(column)
            numbers = stack_cells(cells, shape, name, place, self.dtype)
        elif is_plain_number((items := _flattened(column, shape, name, place)).type):
            numbers = to_numpy(items)
        else:
            texts = pc.utf8_trim_whitespace(arrow_texts(texts_of(items)), memory_pool=POOL)
            notation = Notation() if types.is_decimal(items.type) else self.notation
            numbers = _parse_flags(texts) if position in self.flags else parse_numbers(texts, notation)
        width = math.prod(shape)
        if (bad := self._first_bad(numbers, texts)) is not None:
            cell = str(numbers.flat[bad]) if texts is None else texts[bad].as_py()
            raise bad_cell(name, place(bad // width), cell)
        return numbers.reshape(-1, width)

    def _first_bad(self, values: Array, texts: Any = None) -> int | None:
        """Return the flat position of the first value that is infinite, or NaN and not a gap that is allowed."""
        if values.dtype.kind != "f" or (is_good := np.isfinite(values)).all():
            return None
        if self.gaps:
            is_good = np.ascontiguousarray(~np.isinf(values))
            if texts is not None:  # a word is no gap
                cells = texts.take(to_arrow(at := np.flatnonzero(np.isnan(values))))
                if words := {cell for cell in cells.unique().to_pylist() if not is_gap(cell)}:
                    is_good.flat[at] = [cell not in words for cell in cells.to_pylist()]
        return None if is_good.all() else int(is_good.argmin())


def counted_from(first_row: int, place: Place) -> Place:
    return lambda row: place(first_row + row)


def parse_numbers(cells: Any, notation: Notation) -> Array:
    """Return the numbers in an array of stripped texts, with NaN for what is none."""
    plain = cells
    if notation.decimal == ",":
        valid, offsets, text = cells.buffers()
        text = pa.py_buffer(text.to_pybytes().translate(_SWAPPED_MARKS))
        plain = pa.Array.from_buffers(cells.type, len(cells), [valid, offsets, text], offset=cells.offset)
    # Arrow knows only plain numbers. Grouped thousands, and faults, are left to the notation.
    with suppress(pa.ArrowInvalid):
        return to_numpy(pc.cast(plain, pa.float64(), memory_pool=POOL)).copy()
    with suppress(pa.ArrowInvalid):  # the usual gaps need not slow a table down
        plain = pc.replace_substring_regex(plain, f"^({'|'.join(USUAL_GAPS)})$", "nan", memory_pool=POOL)
        return to_numpy(pc.cast(plain, pa.float64(), memory_pool=POOL)).copy()
    return np.concatenate([notation.parse_all(texts_of(cells[part])) for part in spans(len(cells), CELLS_AT_ONCE)])


def _parse_flags(cells: Any) -> Array:
    return np.array([FLAGS.get(cell.lower(), math.nan) for cell in texts_of(cells)])


def _flattened(column: Any, shape: tuple[int, ...], name: str, place: Place) -> Any:
    """Return the items of cells that must all have this shape, row by row. Tensors come in their logical order."""
    stored, rows = column.type, len(column)
    inner = shape
    while is_list(storage_of(column.type)):
        is_tensor = isinstance(column.type, pa.FixedShapeTensorType)
        stored, column = column.type, getattr(column, "storage", column)
        lengths = list_lengths(column)
        if len(wrong := np.flatnonzero(lengths != (math.prod(inner) if is_tensor else inner[0]))):
            found = (*shape[: -len(inner)], lengths[wrong[0]], *(() if is_tensor else inner[1:]))
            raise unlike_the_first(name, found, place(wrong[0] * rows // len(column)), shape)
        column, inner = column.flatten(), inner[1:]
    if permutation := getattr(stored, "permutation", None):
        order = np.arange(len(column)).reshape(-1, *stored.shape).transpose(0, *np.add(permutation, 1))
        return column.take(to_arrow(order))
    return column


def storage_of(stored: Any) -> Any:
    """Return the lists that an extension type wraps. Others stay shut: the integers of a period are no feature."""
    inner = getattr(stored, "storage_type", stored)
    return inner if is_list(inner) else stored


def is_list(stored: Any) -> bool:
    kinds = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(stored, kinds) and not types.is_map(stored)


def is_plain_number(stored: Any) -> bool:
    return bool(types.is_floating(stored) or types.is_integer(stored) or types.is_boolean(stored))


def is_spark_vector(stored: Any) -> bool:
    return bool(types.is_struct(stored)) and tuple(field.name for field in stored) == SPARK_FIELDS


def list_lengths(lists: Any) -> Array:
    """Return the length of each list, and 0 for a missing one."""
    return _whole_numbers(pc.list_value_length(lists))


def texts_of(column: Any) -> list[str]:
    """Return a column's values as labels. A missing one is empty."""
    if types.is_integer(column.type) or (types.is_temporal(column.type) and not types.is_duration(column.type)):
        column = column.cast(pa.string())
    if column.type in (pa.string(), pa.large_string()) and not column.null_count:
        return list(column.to_pylist())
    return ["" if value is None else str(value) for value in column.to_pylist()]


def _whole_numbers(column: Any) -> Array:
    return np.nan_to_num(to_numpy(column)).astype(np.int64)


def _bad_indices(name: str, place: str) -> InputError:
    return InputError(
        f"Column {quoted(name)} has a vector at {place} whose indices do not fit its size or its values. "
        "Write the file again."
    )
