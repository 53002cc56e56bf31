"""AnnData's layout within an HDF5 file or a zarr store. Its own reader loads every layer, even in backed mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.errors import InputError
from gpu_pca.io.arrays.chunked import Stored
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.encoding import as_text
from gpu_pca.io.arrays.sparse import Compressed, CsrSource, checked_sides, entries_by_column, sorted_source
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import Window, with_labels

# The groups whose members have a row for each observation.
ALIGNED = ("layers", "obsm", "obsp")


def matrix_key(root: Any, wanted: str | None, name: str) -> str | None:
    """Choose X, or the matrix that is wanted. Returns None if that is no matrix of an AnnData."""
    if "obs" not in root or "var" not in root:
        return None
    groups = [group for group in ALIGNED if _is_group(root.get(group))]
    matrices = {}
    for key in ["X", "raw/X", *(f"{group}/{key}" for group in groups for key in sorted(root[group].keys()))]:
        if getattr(item := root.get(key), "shape", None):
            matrices[key] = (item.shape, item.dtype)
        elif _is_group(item) and _sparse_kind(item):
            matrices[key] = (_sparse_shape(item), item["data"].dtype)
    if not matrices or (wanted and wanted.strip("/") not in matrices and hasattr(root.get(wanted), "shape")):
        return None
    return choose(matrices, wanted or ("X" if "X" in matrices else None), name)


def open_matrix(
    stored: Stored, key: str, name: str, open_dense: Callable[[], Source], files: tuple[Any, ...]
) -> Source:
    """Open a matrix of the `stored` group, under the names of its observations and variables."""
    with stored.open() as root:
        source = _open_sparse(_Vectors(stored, key), root[key], name, files) if _is_group(root[key]) else open_dense()
        variables = root.get("raw/var" if key == "raw/X" else "var")
        if (index := _index(variables)) and not key.startswith("obs"):
            names = tuple(_texts(variables[index], slice(None)))
            _check_length(len(names), source.n_features, "variables", name)
            source.amend(feature_names=names)
        if not (index := _index(observations := root["obs"])):
            return source
        _check_length(_values(observations[index]).shape[0], source.n_rows, "observations", name)
        columns = {"row" if index == "_index" else index: index}
        titles = sorted(observations.keys())
        columns |= {title: title for title in titles if _is_categorical(observations[title]) and title != index}
    return with_labels(source, tuple(columns), partial(_labels, stored, columns, name))


@dataclass(frozen=True)
class _Vectors:
    group: Stored
    key: str

    @contextmanager
    def open(self) -> Iterator[Compressed]:
        with self.group.open() as root:
            yield Compressed(*(root[f"{self.key}/{field}"] for field in Compressed._fields))


def _open_sparse(stored: _Vectors, item: Any, name: str, files: tuple[Any, ...]) -> Source:
    shape = checked_sides(_sparse_shape(item), name)
    if _sparse_kind(item) == "csr":
        return CsrSource(stored, shape, name).amend(files=files, window=stored.key)
    with stored.open() as vectors:
        source = sorted_source(entries_by_column(vectors, shape[1]), shape, vectors.data.dtype, Path(), name)
    return source.amend(files=files, window=stored.key)


def _sparse_kind(item: Any) -> str | None:
    kind = str(as_text(item.attrs.get("encoding-type", item.attrs.get("h5sparse_format")))).removesuffix("_matrix")
    return kind if kind in ("csr", "csc") else None


def _sparse_shape(item: Any) -> tuple[int, ...]:
    return tuple(map(int, item.attrs.get("shape", item.attrs.get("h5sparse_shape"))))


def _is_group(item: Any) -> bool:
    return hasattr(item, "keys")


def _is_categorical(column: Any) -> bool:
    return _is_group(column) and "codes" in column and "categories" in column


def _index(frame: Any) -> str | None:
    """Name the column that labels a stored frame's rows."""
    return as_text(frame.attrs.get("_index")) if _is_group(frame) else None


def _values(column: Any) -> Any:
    """Find the array with an item for each row: a categorical or nullable column is a group."""
    return column["codes" if _is_categorical(column) else "values"] if _is_group(column) else column


def _texts(column: Any, rows: slice) -> list[str]:
    values = _values(column)[rows]
    if _is_categorical(column):  # the code of a missing value is -1
        return list(np.array([*_texts(column["categories"], slice(None)), ""], object)[values])
    return [str(as_text(value)) for value in values.tolist()]


def _labels(stored: Stored, columns: dict[str, str], name: str, window: Window) -> dict[str, Sequence[str]]:
    with reading(name), stored.open() as root:
        return {title: _texts(root[f"obs/{key}"], window.rows) for title, key in columns.items()}


def _check_length(named: int, present: int | None, what: str, name: str) -> None:
    if named != present:
        raise InputError(f"{name} has {present:,} {what}, but the file names {named:,}. Write it again with anndata.")
