"""The table of reading options. The keywords of `open_data`, the flags, the checks and the stored form follow from it.

Nothing heavy is imported here, since `--help` reads the table.
"""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import date
from operator import attrgetter
from pathlib import Path
from typing import Any

from gpu_pca.errors import READ_KEYWORDS, InputError
from gpu_pca.option import SWITCH, ValueType, accepting, is_integer, one_of, option, options_of, text, whole_number
from gpu_pca.pickling import StablePickle

RESIZE_MODES = ("stretch", "crop", "pad")
TEXT_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_MAX_LIST_BYTES = 1 << 30


class ListFile(list[str]):
    """The lines of a file. It remembers its path, so that no output replaces it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        super().__init__(_lines_of(self.path))


def _lines_of(path: Path) -> list[str]:
    """Return the lines of a text file that are not blank, however an editor or a shell saved it."""
    import chardet

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_LIST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"The list {path} cannot be read: {error.strerror}. Give a file with a name on each line."
        ) from error
    if len(data) > _MAX_LIST_BYTES:
        raise InputError(f"The list {path} is past the limit of 1 GiB. Give a file with a name on each line.")
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=TEXT_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f"The list {path} is not text. Save it as plain text, with a name on each line.")
    return [line for line in re.split(r"[\r\n]+", data.decode(encoding, "surrogateescape")) if line.strip()]


def _size(value: Any) -> tuple[int, int]:
    if isinstance(value, str):
        value = [int(side) for side in re.split("[xX×]", value)]
    if not isinstance(value, tuple | list) or not all(is_integer(side) and side > 0 for side in value):
        raise ValueError(value)
    width, height = value
    return int(width), int(height)


def _sides(value: Any) -> tuple[int, int]:
    side = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    return _size((side, side) if is_integer(side) else value)


def _names(value: Any) -> tuple[str, ...]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str | float | date | os.PathLike) or is_integer(name) for name in names):
        raise ValueError(value)
    return tuple(map(str, names))


def _names_in_flag(given: str) -> list[str]:
    return [name.strip() for row in csv.reader([given], skipinitialspace=True) for name in row]


def _row_names(value: Any) -> tuple[str | int, ...]:
    """Keep integers, which are as the index of the scores has them. A tuple of labels is one name."""
    value = ListFile(value) if isinstance(value, os.PathLike) else value
    heading = ["line"] if getattr(value, "name", None) == "line" else []  # the column of a file of diagnostics
    names = [*heading, *value] if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(int(name) if is_integer(name) else ", ".join(_names(name)) for name in names)


_SIZE = ValueType("a size: a width and a height in pixels, such as (640, 480) or 640x480", _size, "WxH")
_SIDES = ValueType("a size: a width and a height in pixels, or one number for both", _sides, "WxH")
_MODE = one_of(*RESIZE_MODES)
_AXIS = ValueType(
    "the number of an axis, such as 1, or -1 for the last", accepting(is_integer, int), "N", from_text=int
)
_NAMES = ValueType('a list of names, such as ["a", "b"]', _names, "A,B", from_text=_names_in_flag, repeats=True)
_ROW_NAMES = ValueType("a list of names, or the `Path` of a file of them", _row_names, "FILE", from_text=ListFile)
_FILE = ValueType("the path of a file", os.fspath, "FILE")


def _of_a_call(default: Any = None) -> Any:
    """Declare a field that one call sets for its readers, and that no model keeps."""
    return field(default=default, metadata={"of a call": True})


@dataclass(frozen=True)
class ReadOptions(StablePickle):
    """How files become rows. A model stores these, so that `transform` reads as the fit did.

    Pairs are a width and a height. An option applies to every input, unless formats in `formats.py` name it.
    """

    resize: tuple[int, int] | None = option(_SIZE, None, "Bring every image to this size.")
    resize_mode: str | None = option(
        replace(_MODE, convert=lambda mode: None if _MODE.convert(mode) == "stretch" else mode),
        None,
        "Stretch (the default), cover the size and keep the centre, or fit within it on black.",
        needs="resize",
    )
    gray: bool = option(SWITCH, False, "Read images as grey.")
    skip_bad: bool = option(SWITCH, False, "Leave out, and list, images that cannot be read.")
    dataset: str | None = option(
        text("NAME"), None, "The array in a file of several, a sheet, a WebDataset member, or the key of a batch."
    )

    columns: tuple[str, ...] | None = option(
        replace(_NAMES, convert=accepting(_names, _names)), None, "Use only the features of these names, in this order."
    )
    exclude: tuple[str, ...] | None = option(_NAMES, None, "Leave out the features of these names.")
    exclude_rows: tuple[str | int, ...] | None = option(
        _ROW_NAMES, None, "Leave out the rows of these names. A file has one on each line.", stored=False
    )
    files_from: str | None = option(
        _FILE, None, "A file with an input on each line. Beside one folder, it may name files of that.", stored=False
    )

    delimiter: str | None = option(text("CHAR"), None, "A text table's separator.")
    decimal: str | None = option(text("CHAR"), None, "A text table's decimal mark: . or ,")
    header: bool | None = option(SWITCH, None, "Whether a table's first row names the columns.")
    skip_rows: int | None = option(whole_number(0), None, "Lines above a table to pass over.")
    encoding: str | None = option(text("NAME"), None, "A text table's encoding, such as cp1252.")
    keep_totals: bool = option(SWITCH, False, "A table's rows that look like totals or means are samples.")

    sample_dim: str | None = option(text("NAME"), None, "The named dimension that holds the rows, such as time.")
    feature_axis: int | None = option(
        _AXIS, None, "This axis holds the features, and each position on the others is a row: -1 for tokens or pixels."
    )
    # Once it is checked, True has become `feature_axis=0`.
    transpose: bool | None = option(SWITCH, None, "Whether a table's columns are the samples.", stored=False)
    patches: tuple[int, int] | None = option(_SIDES, None, "Each patch of each image is a row.")
    patch_stride: tuple[int, int] | None = option(
        _SIDES, None, "From one patch to the next. Default: their size.", needs="patches"
    )

    # Filled in by an image source, so that new images are read as a model's own were.
    channels: int | None = None
    pixel_type: str | None = None
    # Filled in where packed values were unpacked.
    unpacked: bool = False

    gaps: bool = _of_a_call(False)  # a missing value is read as NaN, and is not refused
    whole_images: bool = _of_a_call(False)  # patches must cover every pixel, since the images are to be rebuilt
    # While a model is applied: the size to advise, the dtype that it was fitted on, and its features.
    model_size: tuple[int, int] | None = _of_a_call()
    model_type: str | None = _of_a_call()
    model_dims: tuple[str, ...] = _of_a_call(())
    model_features: int | None = _of_a_call()

    @property
    def for_model(self) -> bool:
        return self.model_type is not None

    @property
    def cuts(self) -> bool:
        return self.feature_axis is not None or self.patches is not None

    @property
    def says_rows(self) -> bool:
        """Whether the options say what a row is, so that a model's do not."""
        return self.cuts or self.transpose is False or self.sample_dim is not None

    @property
    def any_size(self) -> bool:
        """Whether images may differ in size."""
        return not self.resize and (self.patches is not None or self.feature_axis in (-1, 3))

    @property
    def has_keywords(self) -> bool:
        """Whether anything is set that a user can give."""
        return self is not AS_STORED and bool(_keywords(self) != _keywords(AS_STORED))

    def changed(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {one.name: value for one in fields(self) if (value := getattr(self, one.name)) != one.default}

    def stored(self) -> dict[str, Any]:
        """Return what a model keeps: the fields that are set, and that say how to read new data."""
        return {name: value for name, value in self.changed().items() if name not in _NOT_STORED}

    def as_stored(self) -> "ReadOptions":
        return ReadOptions(**self.stored())

    def overridden(self, given: Mapping[str, Any]) -> "ReadOptions":
        """Return these options, with those of a user's keywords in their place. None is as good as absent."""
        if not given:
            return self
        if unknown := given.keys() - READ_OPTIONS.keys():
            raise TypeError(f"open_data() got an unexpected keyword argument {min(unknown)!r}")
        own = {name: READ_OPTIONS[name].checked(value) for name, value in given.items() if value is not None}
        options = self
        if _settle_rows(own):
            is_kept = own.keys().isdisjoint(_OF_ROWS) and self.feature_axis not in (0, -2)  # by transpose=False
            options = options if is_kept else replace(options, patches=None, feature_axis=None, sample_dim=None)
        if _settle_columns(own):
            options = replace(options, columns=None, exclude=None)
        options = replace(options, **own)
        for one in map(READ_OPTIONS.__getitem__, own):
            if one.needs and getattr(options, one.needs) is None:
                needed = READ_OPTIONS[one.needs]
                raise InputError(
                    f"{one.flag} has no effect without {needed.flag}. Add {needed.flag} {needed.type.metavar}."
                )
        return options


READ_OPTIONS = options_of(ReadOptions)
READ_KEYWORDS.extend(READ_OPTIONS)
_NOT_STORED = {one.name for one in fields(ReadOptions) if "of a call" in one.metadata}
_NOT_STORED |= {name for name, one in READ_OPTIONS.items() if not one.stored}
AS_STORED = ReadOptions()
_keywords = attrgetter(*READ_OPTIONS)
_OF_ROWS = ("patches", "feature_axis", "sample_dim")


def _settle_rows(given: dict[str, Any]) -> bool:
    """Leave one option that says what a row is. Returns whether there is any."""
    if "transpose" in given and "feature_axis" in given and given["transpose"] != (given["feature_axis"] == 0):
        raise InputError("--transpose is --feature-axis 0, and cannot be combined with another axis. Give one of them.")
    if given.get("transpose"):
        given["feature_axis"] = 0
        del given["transpose"]
    flags = [READ_OPTIONS[name].flag for name in _OF_ROWS if name in given]
    if len(flags) > 1:
        raise InputError(f"{flags[0]} and {flags[1]} cannot be combined, since each says what a row is. Give one.")
    return bool(flags) or "transpose" in given


def _settle_columns(given: dict[str, Any]) -> bool:
    """Leave one of `columns` and `exclude`. Returns whether there is either."""
    if "columns" in given and "exclude" in given:
        excluded = set(given.pop("exclude"))
        if not excluded < set(given["columns"]):
            raise InputError(
                "With --columns, --exclude can only leave out some of those. Name the columns to use, or those to "
                "leave."
            )
        given["columns"] = tuple(name for name in given["columns"] if name not in excluded)
    return bool(given.get("columns") or given.get("exclude"))
