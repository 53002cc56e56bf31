"""Rows with their labels, as CSV or as Parquet. In Parquet, labels have the types that they had in the input."""

import json
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import compute

from gpu_pca.arrays import SINGLE, Array, DType, spans
from gpu_pca.io.arrow_buffers import POOL, arrow_texts, to_arrow, to_numpy
from gpu_pca.io.recognition import FORMULA, PARQUET_LABELS, PARQUET_MARK, PARQUET_MODEL, marked_csv_line
from gpu_pca.io.row_labels import NUMBERS, POSITIONS, LabelTypes, restored
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

_VALUES_FORMATTED_AT_ONCE = 1 << 15
_MOST_THREADS = 8
_ROW_GROUP_BYTES = 8 * MIB
_TEXT_BYTES = 100  # what a label takes on its way into Arrow
# A text such as 007 is a code, and would lose its zeros as a number. So would a long one its last digits as a float.
_SPELLINGS = {
    pa.int64(): r"0|-?[1-9]\d*",
    pa.uint64(): r"0|[1-9]\d*",
    pa.float64(): r"-?(0|[1-9]\d{0,14})?(\.\d*)?([eE][-+]?\d\d?)?|nan|NaN|-?inf",
}


@dataclass(frozen=True)
class OutputColumns:
    """The columns of a table, in order: labels, numbers, and more labels."""

    labels: Sequence[str]
    numbers: Sequence[str]
    last_labels: Sequence[str]
    dtype: DType
    flags: Sequence[str]  # the numbers that are written as booleans
    list_column: str | None  # takes the place of all the numbers

    @property
    def headers(self) -> list[str]:
        """The names as written. A label gives way where a later column has its name."""
        later = [*([self.list_column] if self.list_column else self.numbers), *self.last_labels]
        taken, headers = set(later), []
        for name in self.labels:
            while name in taken:
                name += "_label"
            taken.add(name)
            headers.append(name)
        return list(arrow_texts([*headers, *later]).to_pylist())


class _Backlog:
    """Does work on other threads while the job goes on, and hands the results to `use` in order."""

    def __init__(self, threads: int, use: Callable[[Any], object]) -> None:
        self.threads = threads
        self.use = use
        self.pool = ThreadPoolExecutor(threads, thread_name_prefix="gpu-pca-write")
        self.pending: deque[Future[Any]] = deque()

    def add(self, work: Callable[..., Any], *arguments: Any) -> None:
        self.pending.append(self.pool.submit(work, *arguments))
        self.wait(self.threads)

    def wait(self, most: int = 0) -> None:
        while len(self.pending) > most:
            self.use(self.pending.popleft().result())


class CsvWriter:
    """Writes each number with the fewest digits that bring it back unchanged."""

    def __init__(self, file: BinaryIO, columns: OutputColumns, marked: bool) -> None:
        self.columns = columns
        self.needs_mark = marked
        self.backlog = _Backlog(min(pa.cpu_count(), _MOST_THREADS), file.write)
        file.write((",".join(_csv_texts(columns.headers).to_pylist()) + "\n").encode())

    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        for rows in spans(len(values), max(1, _VALUES_FORMATTED_AT_ONCE // max(1, values.shape[1]))):
            part = np.array(values[rows], self.columns.dtype, order="C")
            self.backlog.add(self._lines, part, {name: texts[rows] for name, texts in labels.items()}, self.needs_mark)
            self.needs_mark = False

    def finish(self) -> None:
        self.backlog.wait()

    def close(self) -> None:
        self.backlog.pool.shutdown(cancel_futures=True)

    def _lines(self, values: Array, labels: dict[str, Sequence[str]], marked: bool) -> Any:
        columns = self.columns
        comma, newline, nothing = arrow_texts([",", "\n", ""])
        values = values.astype(SINGLE) if values.dtype == np.float16 else values
        if columns.flags:
            numbers = [
                arrow_texts(map(str, one.astype(bool).tolist())) if name in columns.flags else _digits(one)
                for name, one in zip(columns.numbers, values.T, strict=True)
            ]
        else:  # as one list for each row, so that width costs nothing
            bounds = to_arrow(np.arange(0, values.size + 1, values.shape[1], dtype=np.int32))
            numbers = [compute.binary_join(pa.ListArray.from_arrays(bounds, _digits(values)), comma, memory_pool=POOL)]
        before, after = ([_csv_texts(labels[name]) for name in part] for part in (columns.labels, columns.last_labels))
        *cells, last = (*before, *numbers, *after)
        last = compute.binary_join_element_wise(last, newline, nothing, memory_pool=POOL)
        lines = compute.binary_join_element_wise(*cells, last, comma, memory_pool=POOL)
        if marked:
            lines = pa.concat_arrays([arrow_texts([marked_csv_line(lines[0].as_py())]), lines[1:]], POOL)
        return lines.buffers()[2][: int(to_numpy(compute.binary_length(lines)).sum())]


def _digits(values: Array) -> Any:
    return compute.cast(to_arrow(values), pa.string(), memory_pool=POOL)


def _csv_texts(texts: Sequence[str]) -> Any:
    """Quote texts where they need it, and keep a spreadsheet from running them."""
    cells = arrow_texts(texts)
    if not compute.any(compute.match_substring_regex(cells, f'{FORMULA}|[,;"\t\r\n]')).as_py():
        return cells
    # A negative number is the one text with such a start that a spreadsheet does not evaluate.
    is_number = compute.match_substring_regex(cells, r"^\s*-[0-9.]+$")
    cells = compute.if_else(is_number, cells, compute.replace_substring_regex(cells, f"({FORMULA})", r"'\1"))
    cells = compute.replace_substring(cells, '"', '""')
    return compute.replace_substring_regex(cells, '(?s)^(.*[,;"\t\r\n].*)$', r'"\1"')


class ParquetWriter:
    """Writes row groups. Where the type of a label is known only from all its values, they wait in a scratch file."""

    def __init__(
        self, file: BinaryIO, columns: OutputColumns, label_types: LabelTypes, signature: Sequence[float] | None
    ) -> None:
        self.file = file
        self.marks = PARQUET_MARK | ({PARQUET_MODEL: json.dumps(signature).encode()} if signature else {})
        self.columns = columns
        self.headers = columns.headers
        number = pa.from_numpy_dtype(columns.dtype)
        self.later_types = [pa.bool_() if name in columns.flags else number for name in columns.numbers]
        if columns.list_column:
            self.later_types = [pa.list_(number, len(columns.numbers))]
        self.later_types += [pa.string()] * len(columns.last_labels)
        kinds = [label_types.get(name) for name in columns.labels]
        # By position, the types that can hold all the values so far.
        self.undecided = {i: list(_SPELLINGS) for i, kind in enumerate(kinds) if kind == NUMBERS}
        self.label_types = [
            pa.string() if kind in (None, NUMBERS) else pa.int64() if kind == POSITIONS else kind for kind in kinds
        ]
        self.scratch = ScratchArray(np.dtype(np.uint8)) if self.undecided else None
        self.waiting: list[slice] = []
        self.writer: Any = None
        self.backlog = _Backlog(1, bool)
        self.held: list[Any] = []
        self.held_values: list[Array] = []
        self.held_bytes = 0

    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        columns = self.columns
        for rows in spans(len(values), _ROW_GROUP_BYTES // 2 // max(1, values[:1].nbytes + _TEXT_BYTES * len(labels))):
            part = values[rows] if columns.list_column else values[rows].T
            self.held_values.append(np.array(part, columns.dtype, order="C"))
            self.held.append([arrow_texts(labels[name][rows]) for name in (*columns.labels, *columns.last_labels)])
            self.held_bytes += self.held_values[-1].nbytes + sum(texts.nbytes for texts in self.held[-1])
            if self.held_bytes >= _ROW_GROUP_BYTES // 2:
                self._end_group()

    def finish(self) -> None:
        if self.held_values:
            self._end_group()
        self.backlog.wait()
        self._open()
        if self.scratch:
            for place in self.waiting:
                self._put(pickle.loads(self.scratch[place]))

    def close(self) -> None:
        self.backlog.pool.shutdown(cancel_futures=True)
        for one in filter(None, (self.writer, self.scratch)):
            one.close()

    def _end_group(self) -> None:
        if self.columns.list_column:
            values = np.concatenate(self.held_values)
            numbers = [pa.FixedSizeListArray.from_arrays(to_arrow(values), values.shape[1])]
        else:
            numbers = list(map(to_arrow, np.concatenate(self.held_values, axis=1)))
        labels, count = [pa.concat_arrays(parts, POOL) for parts in zip(*self.held, strict=True)], len(self.label_types)
        group = pa.Table.from_arrays([*labels[:count], *numbers, *labels[count:]], self.headers)
        self.held, self.held_values, self.held_bytes = [], [], 0
        self.backlog.add(self._keep if self.scratch else self._put, group)

    def _keep(self, group: Any) -> None:
        for i, kinds in self.undecided.items():
            kinds[:] = [kind for kind in kinds if _all_fit(group[i], kind)]
            self.label_types[i] = kinds[0] if kinds else pa.string()
        assert self.scratch
        self.waiting.append(self.scratch.append(pickle.dumps(group)))

    def _open(self) -> None:
        from pyarrow import parquet

        if self.writer is None:
            labels = [*self.headers[: len(self.label_types)], *self.columns.last_labels]
            fields = zip(self.headers, self.label_types + self.later_types, strict=True)
            self.schema = pa.schema(fields, {**self.marks, PARQUET_LABELS: json.dumps(labels).encode()})
            self.writer = parquet.ParquetWriter(self.file, self.schema, use_dictionary=labels, memory_pool=POOL)

    def _put(self, group: Any) -> None:
        self._open()
        labels = [restored(group[i], kind) for i, kind in enumerate(self.label_types)]
        group = pa.Table.from_arrays([*labels, *group.columns[len(labels) :]], self.headers)
        self.writer.write_table(group.cast(self.schema))


def _all_fit(texts: Any, kind: Any) -> bool:
    try:
        restored(texts, kind)
    except pa.ArrowInvalid:
        return False
    return bool(compute.all(compute.match_substring_regex(texts, f"^({_SPELLINGS[kind]})?$")).as_py())
