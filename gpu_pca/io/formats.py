"""The table of file formats: how each is recognised, and what reads it. A new format is one entry."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpu_pca.errors import InputError
from gpu_pca.io.arrays import netcdf3
from gpu_pca.io.arrays.files import container_reader, plain_reader
from gpu_pca.io.arrays.hdf5 import open_hdf5
from gpu_pca.io.arrays.idx import idx_layout, open_idx
from gpu_pca.io.arrays.matlab import open_matlab
from gpu_pca.io.arrays.matrix_market import open_matrix_market
from gpu_pca.io.arrays.nifti import open_nifti
from gpu_pca.io.arrays.npy import npy_layout, open_npz
from gpu_pca.io.arrays.raw import open_layout
from gpu_pca.io.arrays.tensors import open_safetensors, open_torch
from gpu_pca.io.arrays.zarr import open_zarr
from gpu_pca.io.fetch.listing import Listing
from gpu_pca.io.fetch.paths import suffix_of
from gpu_pca.io.fetch.streams import COMPRESSIONS, open_bytes, open_decompressed
from gpu_pca.io.fetch.urls import Url, as_location, joined
from gpu_pca.io.images import formats as images
from gpu_pca.io.outputs import recognition
from gpu_pca.io.source import ReadOptions, Source
from gpu_pca.io.stacked import joint_name
from gpu_pca.io.tables import formats as tables
from gpu_pca.io.tables import open_tables

# Neighbouring inputs that have the same reader are handed to it together, so that one rule can cover them all.
Reader = Callable[[Sequence[Listing], ReadOptions], list[Source]]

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


def _read_images(listings: Sequence[Listing], options: ReadOptions, column: str | None = None) -> list[Source]:
    from gpu_pca.io.images.source import ImageSource

    return [ImageSource(listings, options, column)]


def image_column(listing: Listing, options: ReadOptions) -> str | None:
    """Of Parquet files."""
    from gpu_pca.io.images import parquet

    return parquet.image_column(replace(listing, files=listing.files[:1]).located()[0][0], options)


def _read_tables(listings: Sequence[Listing], options: ReadOptions) -> list[Source]:
    paths = [path for listing in listings for path, _ in listing.located()]
    if all(tables.format_of(path) == "parquet" for path in paths) and (column := image_column(listings[0], options)):
        return _read_images(listings, options, column)
    source = open_tables(paths, options)
    if len(paths) > 1:
        source.amend(name=joint_name([listing.name for listing in listings]))
    source.amend(
        notes=tuple(note for listing in listings for note in listing.notes) + source.schema.notes, options=options
    )
    return [source]


def _has_underscore(file: str) -> bool:
    """Arrow and Spark leave out whatever begins with an underscore, but `_year=2024` is a partition."""
    return any(part.startswith("_") and "=" not in part for part in file.split("/"))


def _is_readme(file: str) -> bool:
    return os.path.basename(file).lower().startswith(("readme", "license", "licence"))


def _also_compressed(*suffixes: str) -> list[str]:
    return [suffix + compression for suffix in suffixes for compression in ("", *COMPRESSIONS)]


IMAGE_OPTIONS = ("resize", "resize_mode", "gray", "skip_bad")
_TABLE_OPTIONS = ("columns", "exclude", "decimal")
_TEXT_OPTIONS = (*_TABLE_OPTIONS, "header", "skip_rows", "delimiter", "encoding")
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
        plain_reader(idx_layout, open_idx),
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
    Format(
        "workbooks", _read_tables, tables.WORKBOOK_SUFFIXES, options=(*_TABLE_OPTIONS, "header", "skip_rows", "dataset")
    ),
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
    """By name where that settles it, since a folder may hold millions of files; otherwise by content."""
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
