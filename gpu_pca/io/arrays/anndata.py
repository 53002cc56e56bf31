"""AnnData, in a file or in memory. A file is not read by anndata, which loads every layer even in backed mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.hdf5 import filters_of, h5py, load_filters, open_file, open_hdf5
from gpu_pca.io.arrays.sparse import Compressed, CsrSource, checked_sides, entries_by_column, sorted_source
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import Window, with_labels

# The groups whose members have a row for each observation.
_ALIGNED = ("layers", "obsm", "obsp")
NAME = "the AnnData"


@dataclass(frozen=True)
class _Group:
    path: Path
    key: str

    @contextmanager
    def open(self) -> Iterator[Compressed]:
        with open_file(self.path) as file:
            vectors = Compressed(*(file[self.key][field] for field in Compressed._fields))
            load_filters(frozenset().union(*map(filters_of, vectors)), str(self.path))
            yield vectors


def open_h5ad(path: Location, name: str, dataset: str | None) -> Source:
    """X, or the matrix that `dataset` names, under the names of its observations and variables."""
    path = Path(path)
    with reading(name), open_file(path) as file:
        matrices = _matrices(file)
        if not matrices or (dataset and dataset.strip("/") not in matrices and _is_dataset(file.get(dataset))):
            return open_hdf5(path, name, dataset)
        key = choose(matrices, dataset or ("X" if "X" in matrices else None), name)
        kind = _sparse_kind(file[key])
        source = _sparse(_Group(path, key), kind, matrices[key][0], f"{name}:{key}") if kind else None
        source = source or open_hdf5(path, name, key)
        variables = _index(file.get("raw/var" if key == "raw/X" else "var"))
        if variables is not None and not key.startswith("obs"):
            source.amend(feature_names=(names := tuple(_texts(variables, slice(None)))))
            _check_length(len(names), source.n_features, "variables", source.name)
        if (index := _index(file.get("obs"))) is None:
            return source
        _check_length(len(_values(index)), source.n_rows, "observations", source.name)
        title = index.name.rpartition("/")[2]
        columns = {"row" if title == "_index" else title: index.name}
        columns |= {title: one.name for title, one in file["obs"].items() if _is_categorical(one) and one != index}
        return with_labels(source, tuple(columns), partial(_labels, path, columns))


def _sparse(group: _Group, kind: str, shape: Any, name: str) -> Source:
    shape = checked_sides(shape, name)
    source: Source
    if kind == "csr":
        source = CsrSource(group, shape, name)
    else:
        with group.open() as vectors:
            source = sorted_source(entries_by_column(vectors, shape[1]), shape, vectors.data.dtype, group.path, name)
    source.amend(files=(group.path,), window=group.key)
    return source


def _matrices(file: Any) -> dict[str, Any]:
    """The shape and dtype of each."""
    keys = [
        "X",
        "raw/X",
        *(f"{group}/{key}" for group in _ALIGNED if _is_group(file.get(group)) for key in file[group]),
    ]
    found = {}
    for key in keys if "obs" in file else ():
        if _is_dataset(item := file.get(key)) and item.shape:
            found[key] = (item.shape, item.dtype)
        elif _is_group(item) and _sparse_kind(item):
            shape = item.attrs.get("shape", item.attrs.get("h5sparse_shape"))
            found[key] = (tuple(map(int, shape)), item["data"].dtype)
    return found


def _sparse_kind(item: Any) -> str | None:
    kind = item.attrs.get("encoding-type", item.attrs.get("h5sparse_format", ""))
    kind = (kind.decode() if isinstance(kind, bytes) else str(kind)).removesuffix("_matrix")
    return kind if kind in ("csr", "csc") else None


def _is_dataset(item: Any) -> bool:
    return isinstance(item, h5py().Dataset)


def _is_group(item: Any) -> bool:
    return isinstance(item, h5py().Group)


def _is_categorical(column: Any) -> bool:
    return _is_group(column) and "codes" in column and "categories" in column


def _index(frame: Any) -> Any:
    return frame[frame.attrs["_index"]] if _is_group(frame) and "_index" in frame.attrs else None


def _values(column: Any) -> Any:
    """The dataset with an item for each row: a categorical or nullable column is a group."""
    return column["codes" if _is_categorical(column) else "values"] if _is_group(column) else column


def _texts(column: Any, rows: slice) -> list[str]:
    values = _values(column)[rows]
    if _is_categorical(column):  # the code of a missing value is -1
        return list(np.array([*_texts(column["categories"], slice(None)), ""], object)[values])
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values.tolist()]


def _labels(path: Path, columns: dict[str, str], window: Window) -> dict[str, Sequence[str]]:
    with reading(str(path)), open_file(path) as file:
        return {title: _texts(file[key], window.rows) for title, key in columns.items()}


def _check_length(named: int, present: int | None, what: str, name: str) -> None:
    if named != present:
        raise InputError(f"{name} has {present:,} {what}, but the file names {named:,}. Write it again with anndata.")


def open_anndata(data: Any, dataset: str | None, open_matrix: Callable[[Any], Source]) -> Source:
    """X, or the matrix that `dataset` names, under the names of its observations and variables."""
    groups = {group: getattr(data, group) for group in ("layers", "obsm", "obsp")}
    shapes = {f"{group}/{key}": one.shape for group, held in groups.items() for key, one in held.items() if key}
    shapes |= {"X": data.shape} if data.isbacked or data.X is not None else {}
    shapes |= {"raw/X": data.raw.shape} if data.raw is not None else {}
    key = choose(
        {key: (shape, DOUBLE) for key, shape in shapes.items()}, dataset or ("X" if "X" in shapes else None), NAME
    )
    group, _, member = key.partition("/")
    owner = data.raw if group == "raw" else data
    if group in groups:
        source = open_matrix(groups[group][member])
    elif not data.isbacked:
        source = open_matrix(owner.X)
    elif data.is_view:
        raise InputError(
            f"{NAME} is a view of a backed one, which can only be read whole. Pass its to_memory(), or write it to a "
            "file of its own with copy(filename=...) and pass that."
        )
    else:
        source = open_h5ad(Path(data.filename).absolute(), NAME, key)
    source.amend(name=f"{NAME}'s {key}")
    if not key.startswith("obs"):
        source.amend(feature_names=tuple(map(str, owner.var_names)))
    columns = {data.obs_names.name or "row": data.obs_names.to_numpy()}
    columns |= {str(title): one.array for title, one in data.obs.items() if one.dtype.name == "category"}
    return with_labels(source, tuple(columns), _row_texts, per_row=columns)


def _row_texts(window: Window) -> dict[str, Sequence[str]]:
    # A missing category is NaN, which differs from itself.
    return {title: [str(one) if one == one else "" for one in values] for title, values in window.per_row.items()}
