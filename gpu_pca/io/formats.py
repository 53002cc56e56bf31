"""The table of file formats: how each is recognised, and what reads it. A new format is one entry."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_pca.errors import InputError
from gpu_pca.io import recognition
from gpu_pca.io.arrays import netcdf3
from gpu_pca.io.arrays.hdf5 import open_hdf5
from gpu_pca.io.arrays.idx import idx_layout
from gpu_pca.io.arrays.matlab import open_matlab
from gpu_pca.io.arrays.matrix_market import open_matrix_market
from gpu_pca.io.arrays.nifti import open_nifti
from gpu_pca.io.arrays.npy import npy_layout, open_npz
from gpu_pca.io.arrays.raw import RawSource, open_layout, open_maybe_gzipped
from gpu_pca.io.arrays.tensors import open_safetensors, open_torch
from gpu_pca.io.arrays.zarr import open_zarr
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.listing import Listing, suffix_of, tally
from gpu_pca.io.fetch.streams import COMPRESSIONS, open_bytes, open_decompressed
from gpu_pca.io.fetch.urls import Location, Url, as_location, joined
from gpu_pca.io.images import formats as images
from gpu_pca.io.layout import Layout
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import joint_name, stack
from gpu_pca.io.tables import files as tables


class Parts(NamedTuple):
    """What a reader made of an input, such as the shards in a folder. Opening takes them through the later stages."""

    sources: list[Source]
    name: str | None = None
    notes: tuple[str, ...] = ()
    # The stages that the reader has seen to itself.
    is_decoded: bool = False
    is_cut: bool = False
    is_chosen: bool = False  # by `columns` and `exclude`
    was_open: bool = False  # it has been through every stage already, under options of its own


# Neighbouring inputs that have the same reader are handed to it together, so that one rule can cover them all.
Reader = Callable[[Sequence[Listing], ReadOptions], list[Parts]]

_SNIFFED_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Format:
    name: str  # in the plural, for messages
    read: Reader
    suffixes: Collection[str] = ()
    name_pattern: str | None = None  # for names that no suffix describes
    signature: re.Pattern[bytes] | None = None  # the first bytes, for a file whose name says nothing
    options: tuple[str, ...] = ()  # the fields of ReadOptions that apply
    # In a folder, a format is read only if there is none of a lower rank.
    rank: int = 0
    # Given a path, says what gpu-pca wrote there ("a model"), or None if the file is not ours.
    own_output: Callable[[str | Url], str | None] | None = None
    # Given a name within a folder, whether the format's own tools would leave that file out.
    is_ignored: Callable[[str], bool] | None = None
    # Named among image files, as by a shell's `photos/*`, it is passed over.
    is_companion: bool = False


def container_reader(open_file: Callable[[Location, str, str | None], Source]) -> Reader:
    """Make the reader of a format whose every file is a source. `open_file` takes a path, its name and `dataset`."""

    def read(listing: Listing, options: ReadOptions) -> Parts:
        opened = side_by_side(lambda file: open_file(*file, options.dataset), listing.located(), listing.is_remote)
        return _shards(list(opened), listing)

    return _for_each(read)


def plain_reader(layout_of: Callable[[Location, str], Layout], open_layout: Callable[[Layout, str], Source]) -> Reader:
    """Make the reader of a format whose files are a header and one array."""

    def read(listing: Listing, options: ReadOptions) -> Parts:
        layouts = list(side_by_side(lambda file: (layout_of(*file), file[1]), listing.located(), listing.is_remote))
        # Labels are often kept beside the samples, in the same format.
        vectors = [layout.path.name for layout, _ in layouts if len(layout.shape) < 2]
        if len(vectors) == len(layouts) > 1:
            raise InputError(
                f"{listing.name} holds only one-dimensional arrays, which may be rows or columns. "
                "Save them as one array, with a row for each sample (numpy.stack)."
            )
        notes = []
        if 0 < len(vectors) < len(layouts):
            layouts = [(layout, name) for layout, name in layouts if len(layout.shape) > 1]
            notes.append(f"{listing.name}: passed over one-dimensional arrays: {tally(vectors)}.")
        shards = [open_layout(layout, name) for layout, name in layouts]
        # Saving twice to one open file leaves a second array after the first.
        notes += [
            f"{one.name}: the {surplus:,} bytes after the {one.n_rows:,} rows that its header calls for are not read."
            for one in shards
            if isinstance(one, RawSource) and (surplus := one.surplus_bytes)
        ]
        return _shards(shards, listing, *notes)

    return _for_each(read)


def _for_each(read: Callable[[Listing, ReadOptions], Parts]) -> Reader:
    def read_all(listings: Sequence[Listing], options: ReadOptions) -> list[Parts]:
        are_remote_files = all(one.is_remote and one.is_file for one in listings)
        return list(side_by_side(lambda one: read(one, options), listings, are_remote_files))

    return read_all


def _shards(sources: list[Source], listing: Listing, *notes: str) -> Parts:
    # Sub-folders may hold different things of one shape, such as embeddings of images and of their captions.
    if len(folders := list(dict.fromkeys(os.path.dirname(file.rstrip("/")) or "." for file in listing.files))) > 1:
        first, *_, last = folders
        notes += (f"{listing.name}: stacked the arrays of {len(folders):,} folders, {first!r} to {last!r}.",)
    return Parts(sources, listing.name, listing.notes + notes)


def _read_images(listings: Sequence[Listing], options: ReadOptions, column: str | None = None) -> list[Parts]:
    from gpu_pca.io.images.source import open_images

    return [Parts([open_images(listings, options, column)], is_decoded=True, is_chosen=True)]


def image_column(listing: Listing, options: ReadOptions) -> str | None:
    """Return the column of a Parquet table that holds its images, if those are its data."""
    from gpu_pca.io.images import parquet

    return parquet.image_column(replace(listing, files=listing.files[:1]).located()[0][0], options)


def _read_tables(listings: Sequence[Listing], options: ReadOptions) -> list[Parts]:
    is_transposed = options.feature_axis in (0, -2)
    if is_transposed and len(listings) > 1:  # each table holds other samples, and so has a header of its own
        return [parts for listing in listings for parts in _read_tables([listing], options)]
    if all(tables.format_of(path) == "parquet" for listing in listings for path, _ in listing.located()):
        from gpu_pca.io.tables.logs import current_files

        listings = current_files(listings)
        if column := image_column(listings[0], options):
            return _read_images(listings, options, column)
    paths = [path for listing in listings for path, _ in listing.located()]
    parts = tables.open_files(paths, options)
    name = joint_name([listing.name for listing in listings]) if len(paths) > 1 else parts[0].name
    notes = tuple(note for listing in listings for note in listing.notes)
    sources = [stack(parts, name)] if is_transposed else parts
    return [Parts(sources, name, notes, is_decoded=True, is_chosen=True)]


def _has_underscore(file: str) -> bool:
    """Arrow and Spark leave out whatever begins with an underscore, but `_year=2024` is a partition."""
    return any(part.startswith("_") and "=" not in part for part in file.split("/"))


def _is_readme(file: str) -> bool:
    return os.path.basename(file).lower().startswith(("readme", "license", "licence"))


def _also_compressed(*suffixes: str) -> list[str]:
    return [suffix + compression for suffix in suffixes for compression in ("", *COMPRESSIONS)]


IMAGE_OPTIONS = ("resize", "resize_mode", "gray", "skip_bad")
_TABLE_OPTIONS = ("columns", "exclude", "decimal")
_SHEET_OPTIONS = (*_TABLE_OPTIONS, "header", "skip_rows", "keep_totals")
_TEXT_OPTIONS = (*_SHEET_OPTIONS, "delimiter", "encoding")
_ANY_TEXT = re.compile(
    rb"""
    \xff\xfe | \xfe\xff                                           # UTF-16
    | (?! (?:\xef\xbb\xbf)? \s* (?:[<{[] | %PDF | %!) )  # not XML, JSON, PDF or PostScript,
      (?= .*[\s,;|] ) [^\x00-\x08\x0e-\x1f]+ \Z                   # with a separator, and no control characters
    """,
    re.VERBOSE | re.DOTALL,
)

# In the order of preference within a folder.
FORMATS = (
    IMAGES := Format(
        "images",
        _read_images,
        images.SUFFIXES,
        signature=images.SIGNATURE,
        options=IMAGE_OPTIONS,
        own_output=recognition.in_image,
    ),
    Format("archives", _read_images, images.ARCHIVE_SUFFIXES, options=(*IMAGE_OPTIONS, "dataset")),
    Format(
        ".npy files",
        plain_reader(npy_layout, open_layout),
        [".npy"],
        signature=re.compile(rb"\x93NUMPY"),
        own_output=recognition.in_npy,
    ),
    Format(".npz files", container_reader(open_npz), [".npz"], options=("dataset",), own_output=recognition.in_npz),
    HDF5 := Format(
        "HDF5 and netCDF files",
        container_reader(open_hdf5),
        [".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4"],
        signature=re.compile(rb"\x89HDF\r\n|" + netcdf3.SIGNATURE),
        options=("dataset",),
    ),
    Format("AnnData files", container_reader(open_hdf5), [".h5ad"], options=("dataset",)),
    Format(
        "Matrix Market files",
        container_reader(open_matrix_market),
        [".mtx", ".mtx.gz", ".mtx.bz2", ".mtx.xz"],
        signature=re.compile(rb"%%MatrixMarket"),
    ),
    Format("zarr stores", container_reader(open_zarr), [".zarr.zip"], name_pattern=r"/$", options=("dataset",)),
    Format(
        "IDX files",
        plain_reader(idx_layout, open_maybe_gzipped),
        name_pattern=r"[-.]idx(\d[-.]\w+)?(\.gz)?$",
        signature=re.compile(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]\0"),
    ),
    Format("NIfTI files", container_reader(open_nifti), [".nii", ".nii.gz"]),
    PARQUET := Format(
        "Parquet files",
        _read_tables,
        tables.PARQUET_SUFFIXES,
        options=_TABLE_OPTIONS,
        own_output=recognition.in_parquet,
        is_ignored=_has_underscore,
    ),
    Format(
        "CSV and TSV files",
        _read_tables,
        _also_compressed(".csv", ".tsv"),
        options=_TEXT_OPTIONS,
        own_output=recognition.in_csv,
    ),
    Format("workbooks", _read_tables, tables.WORKBOOK_SUFFIXES, options=(*_SHEET_OPTIONS, "dataset")),
    Format("videos", _read_images, images.VIDEO_SUFFIXES, options=IMAGE_OPTIONS, is_companion=True),
    # After the tables, since these may be the weights of a model that lies beside its data.
    Format(
        "safetensors files",
        container_reader(open_safetensors),
        [".safetensors"],
        options=("dataset",),
        is_companion=True,
    ),
    Format("PyTorch files", container_reader(open_torch), [".pt", ".pth"], options=("dataset",), is_companion=True),
    # By content, since FSL's .mat files are text.
    Format(
        "MATLAB files",
        container_reader(open_matlab),
        signature=re.compile(rb"MATLAB \d\.\d MAT-file"),
        is_companion=True,
        options=("dataset",),
    ),
    # Beside other files, these are mostly captions or notes. A zip of them is an archive.
    Format(
        "text files",
        _read_tables,
        [suffix for suffix in _also_compressed(".tab", ".txt", ".dat", ".data") if not suffix.endswith(".zip")],
        options=_TEXT_OPTIONS,
        rank=1,
        is_ignored=_is_readme,
    ),
    OTHER_TEXT := Format(
        "other text files", _read_tables, signature=_ANY_TEXT, options=_TEXT_OPTIONS, rank=2, is_ignored=_is_readme
    ),
)

KNOWN_FORMATS = (
    f"gpu-pca reads images in {images.NAMES} (also in zip, tar and Parquet), videos, "
    + ", ".join(format.name for format in FORMATS if format.read is not _read_images and format.rank == 0)
    + ". Convert other formats to one of these."
)

_BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}


def format_of(root: str | Url, file: str) -> Format | None:
    """Find a file's format by name where that settles it, since a folder may hold millions, and else by content."""
    suffix = suffix_of(file)
    if suffix in COMPRESSIONS and (double := suffix_of(file[: -len(suffix)]) + suffix) in _BY_SUFFIX:
        return _BY_SUFFIX[double]
    if suffix in _BY_SUFFIX or suffix in images.NEVER_IMAGES:
        return _BY_SUFFIX.get(suffix)
    for format in FORMATS:
        if format.name_pattern and re.search(format.name_pattern, file.lower()):
            return format
    path = joined(root, file)
    return _by_content(path) if as_location(path).is_file() else None


def _by_content(path: str | Url) -> Format | None:
    with open_bytes(path) as stream:
        start = stream.read(_SNIFFED_BYTES)
    for format in FORMATS:
        if format.signature and format.signature.match(start):
            return format
    if suffix_of(str(path)) in COMPRESSIONS:
        with suppress(InputError), open_decompressed(path) as stream:
            return OTHER_TEXT if _ANY_TEXT.match(stream.read(_SNIFFED_BYTES)) else None
    return None
