"""A Parquet column of image files, as bytes or as Hugging Face's struct of bytes and a path."""

from collections.abc import Iterator
from typing import Any

from pyarrow import types

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location, Url, as_location
from gpu_pca.io.images import formats
from gpu_pca.io.images.files import FileSet, ImageFile, Peek
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import kept_type
from gpu_pca.io.tables.arrow import kind_of_type
from gpu_pca.io.tables.cells import Kind, listed, quoted
from gpu_pca.io.tables.columns import ROWS_WEIGHED, positions_of
from gpu_pca.io.tables.converter import texts_of
from gpu_pca.io.tables.parquet import open_parquet
from gpu_pca.sizes import MIB, format_size

_BATCH_BYTES, _PEEK_BYTES = 4 * MIB, 16 * MIB
# Arrow ends a page only after so many values, however large they are.
_VALUES_IN_A_PAGE = 1024


def image_column(path: Location, options: ReadOptions) -> str | None:
    """Return the column of images, if it is named, or is the bulk of the file with no list of numbers beside it."""
    with open_parquet(path) as file:
        schema = file.schema_arrow
        given = {
            schema.names[i]
            for i in positions_of(options.columns or options.exclude or (), schema.names)
            if i is not None
        }
        offered = [field for field in schema if (field.name in given) == bool(options.columns)]
        kinds = [kind_of_type(field.type) for field in offered]
        is_meant = options.resize or options.gray or options.patches or options.channels or options.columns
        if Kind.VECTOR in kinds and not is_meant:
            return None
        sizes = {field.name: _image_bytes(file, field.name) for field in offered if _holds_files(field.type)}
    found = [name for name, size in sizes.items() if size and (is_meant or size // 8 > kinds.count(Kind.NUMBER))]
    if len(found) > 1 or (found and len(options.columns or ()) > 1):
        raise InputError(f"{path} has images in {listed(found)}. Choose one such column, alone, with --columns.")
    return found[0] if found else None


def _holds_files(stored: Any) -> bool:
    if types.is_struct(stored):
        return any(field.name == "bytes" and _holds_files(field.type) for field in stored)
    return "binary" in str(stored) and not types.is_nested(stored)


def _image_bytes(file: Any, column: str) -> int:
    """Return the size of the first image, or 0 if there is none near the top."""
    _checked_row_bytes(file, column)
    for batch, _ in zip(file.iter_batches(1, columns=[column], use_threads=False), range(ROWS_WEIGHED), strict=False):
        if formats.format_of(data := _file_in(batch[0][0].as_py())[0]):
            return len(data)
    return 0


def _file_in(cell: Any) -> tuple[bytes, str | None]:
    return (cell["bytes"] or b"", cell.get("path")) if isinstance(cell, dict) else (cell or b"", None)


def _checked_row_bytes(file: Any, column: str) -> int:
    """Return the mean size of an image in the row group where it is greatest."""
    most = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        size = sum(one.total_uncompressed_size for one in chunks if one.path_in_schema in (column, f"{column}.bytes"))
        most = max(most, size // max(1, group.num_rows))
    if most > formats.MAX_MEMBER_BYTES:
        limit = formats.MAX_MEMBER_BYTES >> 20
        raise ValueError(f"a cell of {quoted(column)} holds {format_size(most)}, and the limit is {limit} MiB")
    return most


class ImageColumn(FileSet):
    """The images in one column of a Parquet file. The other plain columns are labels."""

    sequential = True

    def __init__(self, path: str | Url, label: str, prefix: str, column: str) -> None:
        self.path = path
        self.label = label
        self.prefix = prefix
        self.column = column

    def paths(self) -> Iterator[str | Url]:
        yield self.path

    def __iter__(self) -> Iterator[ImageFile]:
        with open_parquet(as_location(self.path)) as file:
            fields, row = self._label_fields(file.schema_arrow), 0
            step = max(1, _BATCH_BYTES // _checked_row_bytes(file, self.column))
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(
                    min(step, 1024), [group], [self.column, *fields.values()], use_threads=False
                ):
                    texts = [texts_of(batch[field]) for field in fields.values()]
                    for cell, *labels in zip(batch[self.column].to_pylist(), *texts, strict=True):
                        (data, name), row = _file_in(cell), row + 1
                        label = self.prefix + name.lstrip("/") if name else f"{self.label}#{row}"
                        yield ImageFile(label, self.path, data, row, dict(zip(fields, labels, strict=True)))

    def peek(self, wanted: int) -> Peek:
        with open_parquet(as_location(self.path)) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
            fields, row_bytes = self._label_fields(schema), _checked_row_bytes(file, self.column)
            tallest = max((file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)), default=0)
        sample, held = [], 0
        for image in self:
            sample.append(image)
            if len(sample) >= wanted or (held := held + image.member_bytes) > _PEEK_BYTES:
                break
        others = [name for name in schema.names if name not in (self.column, *fields.values())]
        note = f"Read the images in column {quoted(self.column)}" + (
            f", and left out {listed(others)}." if others else "."
        )
        return Peek(
            sample,
            count,
            exact=True,
            may_have_pages=False,
            has_folders=False,
            notes=(note,),
            label_types={name: kept_type(schema.field(field).type) for name, field in fields.items()},
            # A page as stored, unpacked, and as a dictionary; a batch in Arrow and in Python.
            read_overhead=row_bytes * 3 * min(tallest, _VALUES_IN_A_PAGE) + 3 * min(_BATCH_BYTES, row_bytes * tallest),
        )

    def _label_fields(self, schema: Any) -> dict[str, str]:
        """Return the plain columns by their labels' names, which give way to those that every image has."""
        if self.column not in schema.names:
            raise InputError(
                f"{self.path} has no column {quoted(self.column)}. Stack only tables with the same columns."
            )
        plain = (field.name for field in schema if kind_of_type(field.type) in (Kind.NUMBER, Kind.TEXT))
        return {f"{name}_label" if name in ("file", "folder") else name: name for name in plain}
