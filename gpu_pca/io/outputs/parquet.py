"""Rows as a Parquet file, whose labels have the types that they had in the input."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from gpu_pca.arrays import Array, DType, spans
from gpu_pca.io.outputs.recognition import PARQUET_LABELS, PARQUET_MARK
from gpu_pca.io.outputs.rows import RowWriter, headers_of, utf8
from gpu_pca.io.row_labels import NUMBERS, POSITIONS, restored
from gpu_pca.sizes import MIB

_ROW_GROUP_BYTES = 8 * MIB
# A text such as 007 is a code, and would lose its zeros as a number. So would a long one its last digits as a float.
_SPELLINGS = {
    pa.int64(): r"0|-?[1-9]\d*",
    pa.uint64(): r"0|[1-9]\d*",
    pa.float64(): r"-?(0|[1-9]\d{0,14})?(\.\d*)?([eE][-+]?\d\d?)?|nan|NaN|-?inf",
}


class ParquetWriter(RowWriter):
    """Where the type of a label is known only from all its values, the row groups wait in a scratch file."""

    def __init__(
        self,
        file: BinaryIO,
        dtype: DType,
        column_names: Sequence[str],
        labels: dict[str, Any],
        flags: int,
        list_column: str | None,
    ) -> None:
        self.file, self.dtype, self.label_names, self.as_list = file, dtype, list(labels), bool(list_column)
        number = pa.from_numpy_dtype(dtype)
        self.value_types = [number] * (len(column_names) - flags) + [pa.bool_()] * flags
        if list_column:
            self.value_types, column_names = [pa.list_(number, len(column_names))], [list_column]
        self.headers = [utf8(name).decode() for name in headers_of(self.label_names, column_names)]
        # By position, the types that can hold all the values so far.
        self.undecided = {i: list(_SPELLINGS) for i, kind in enumerate(labels.values()) if kind == NUMBERS}
        self.label_types = [
            pa.string() if kind in (None, NUMBERS) else pa.int64() if kind == POSITIONS else kind
            for kind in labels.values()
        ]
        self.scratch = tempfile.TemporaryFile() if self.undecided else None  # noqa: SIM115
        self.waiting = 0
        self.writer: Any = None
        self.held_values: list[Array] = []
        self.held_labels: list[list[Any]] = [[] for _ in labels]
        self.held_bytes = 0

    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        for rows in spans(len(values), _ROW_GROUP_BYTES // max(1, values[:1].nbytes)):
            self.held_values.append(np.array(values[rows] if self.as_list else values[rows].T, self.dtype, order="C"))
            self.held_bytes += self.held_values[-1].nbytes
            for name, held in zip(self.label_names, self.held_labels, strict=True):
                held.append(pa.array(map(utf8, labels[name][rows]), pa.string()))
                self.held_bytes += held[-1].nbytes
            if self.held_bytes >= _ROW_GROUP_BYTES // 2:
                self._end_group()

    def finish(self) -> None:
        if self.held_values:
            self._end_group()
        self._open()
        if self.scratch:
            self.scratch.seek(0)
            for _ in range(self.waiting):
                self._put(pa.ipc.open_stream(self.scratch).read_all())

    def close(self) -> None:
        for one in filter(None, (self.writer, self.scratch)):
            one.close()

    def _end_group(self) -> None:
        values = np.concatenate(self.held_values, axis=0 if self.as_list else 1)
        columns = [pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])] if self.as_list else values
        group = pa.table([*map(pa.concat_arrays, self.held_labels), *columns], self.headers)
        self.held_values, self.held_labels, self.held_bytes = [], [[] for _ in self.label_names], 0
        if not self.scratch:
            return self._put(group)
        for i, kinds in self.undecided.items():
            kinds[:] = [kind for kind in kinds if _all_fit(group[i], kind)]
            self.label_types[i] = kinds[0] if kinds else pa.string()
        with pa.ipc.new_stream(self.scratch, group.schema) as stream:
            stream.write_table(group)
        self.waiting += 1

    def _open(self) -> None:
        if self.writer is None:
            labels = self.headers[: len(self.label_names)]
            fields = zip(self.headers, self.label_types + self.value_types, strict=True)
            self.schema = pa.schema(fields, {**PARQUET_MARK, PARQUET_LABELS: json.dumps(labels).encode()})
            self.writer = parquet.ParquetWriter(self.file, self.schema, use_dictionary=labels)

    def _put(self, group: Any) -> None:
        self._open()
        labels = [restored(group[i], kind) for i, kind in enumerate(self.label_types)]
        self.writer.write_table(pa.table([*labels, *group.columns[len(labels) :]], self.headers).cast(self.schema))


def _all_fit(texts: Any, kind: Any) -> bool:
    try:
        restored(texts, kind)
    except pa.ArrowInvalid:
        return False
    return bool(compute.all(compute.match_substring_regex(texts, f"^({_SPELLINGS[kind]})?$")).as_py())
