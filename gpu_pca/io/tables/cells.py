"""What one cell means: a number, a word, a gap, or a whole row as a list, a Spark vector or a text like "[1, 2]"."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType
from gpu_pca.errors import InputError, MissingValueError


class Kind(Enum):
    """What a cell or a column holds."""

    NUMBER = auto()
    TEXT = auto()
    FLAG = auto()  # TRUE and FALSE, as words
    EMPTY = auto()
    ROW_NAMES = auto()
    VECTOR = auto()  # a list of numbers in each row
    OTHER = auto()  # bytes and nested values, which would make no label


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:(?!\t)[{thousands}\s'’]\d{{3}})+"
    return re.compile(rf"[-+−－]?(?:(?:{whole})(?:[{decimal}．]\d*)?|[{decimal}]\d+)(?:[eE][-+−]?\d+)?")


THOUSANDS = {".": ",", ",": "."}
_NUMBER = {decimal: _number_pattern(decimal, thousands) for decimal, thousands in THOUSANDS.items()}
_TO_PYTHON = {
    decimal: str.maketrans(decimal + "．−－", "..--", thousands + "'’") for decimal, thousands in THOUSANDS.items()
}
# Money, percentages, bounds and accountants' negatives: meant as numbers, so never set aside as text.
_DRESSED_NUMBER = re.compile(r"[-−(<>$€£¥₹ ]{0,4}\d+(?:[.,\s]\d{3})*(?:[.,]\d+)?[-)%$€£\s]{0,3}")
_MISSING = re.compile(r"|n/?a|n\.a\.|<na>|-?nan|null|none|[-–—?.]+|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_INFINITE = re.compile(r"[-+]?(?:inf|infinity|∞)", re.IGNORECASE)
UNCALCULATED = "#UNCALCULATED!"  # stands for a formula whose result is not stored
_ONE_DIGIT = str.maketrans("23456789", "11111111")
FLAGS = {"true": 1.0, "false": 0.0}

SPARK_FIELDS = ("type", "size", "indices", "values")
MAX_LENGTH = 1 << 26
# As Python, JSON, PostgreSQL, NumPy and PyTorch write one vector.
_BRACKETED = re.compile(r"(?:array\(|tensor\()?[\[{(]+([^][{}()]*)[]})]+(?:,\s*(?:dtype|device)=[^()]*\))?")
NUMPY_SCALAR = re.compile(r"np\.(?:float|u?int)\d+\(([^()]*)\)")


@dataclass(frozen=True)
class Notation:
    """How a table writes its numbers."""

    decimal: str = "."
    # Whether the other mark is known to group thousands. Until then, "1,234" is refused.
    grouped: bool = False

    def parse(self, cell: str) -> float:
        """Return the number in a cell, or NaN if it holds none."""
        cell = cell.strip()
        if not _NUMBER[self.decimal].fullmatch(cell) or (not self.grouped and self.groups(cell)):
            return math.nan
        return float("".join(cell.translate(_TO_PYTHON[self.decimal]).split()))

    def parse_all(self, cells: Sequence[str]) -> Array:
        text = "\0".join(cells)
        # Python's float takes "1_000", which in a table is a code.
        if "_" not in text and not self.groups(text):
            plain = cells if self.decimal == "." else text.replace(",", ".").split("\0")
            with suppress(ValueError):
                return np.array(plain, np.float64).reshape(len(cells))
        return np.array([self.parse(cell) for cell in cells], np.float64)

    def groups(self, cell: str) -> bool:
        return THOUSANDS[self.decimal] in cell


def decimals_that_fit(cell: str) -> list[str]:
    """Return the decimal marks under which a stripped cell is a number."""
    return [decimal for decimal, pattern in _NUMBER.items() if pattern.fullmatch(cell)]


def is_number(cell: str) -> bool:
    """Say whether a stripped cell is a number under either decimal mark."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def spellings(cells: Iterable[str]) -> Counter[str]:
    """Count the cells by how they are written. Digits from 1 to 9 are not told apart, so few kinds are left."""
    return Counter("\0".join(cells).translate(_ONE_DIGIT).split("\0"))


def kind_of_cell(cell: str) -> Kind:
    if is_number(cell) or _DRESSED_NUMBER.fullmatch(cell):
        return Kind.NUMBER
    if _MISSING.fullmatch(cell) or _INFINITE.fullmatch(cell):
        return Kind.EMPTY
    return Kind.FLAG if cell.lower() in FLAGS else Kind.TEXT


def kind_of_column(cells: Iterable[str]) -> Kind:
    """Return the kind of most cells. Numbers win a tie, so that a stray word is reported and hides no column."""
    counts: Counter[Kind] = Counter()
    for cell, count in spellings(cells).items():
        counts[kind_of_cell(cell)] += count
    numbers, words = counts[Kind.NUMBER], counts[Kind.TEXT] + counts[Kind.FLAG]
    if numbers >= words:
        return Kind.NUMBER if numbers else Kind.EMPTY
    return Kind.FLAG if words == counts[Kind.FLAG] and not numbers else Kind.TEXT


def is_gap(cell: str) -> bool:
    """Say whether a stripped cell stands for a missing value."""
    return bool(_MISSING.fullmatch(cell)) and cell != UNCALCULATED


def bad_cell(column: str, place: str, cell: str, hint: str = "") -> InputError:
    """Return the error for a cell that should have been a finite number."""
    cell = cell.strip()
    decimals = decimals_that_fit(cell)
    if _MISSING.fullmatch(cell):
        fault, remedy = f"a missing value ({quoted(cell) if cell else 'empty'}, read as NaN)", "Fill it in"
        if cell == UNCALCULATED:
            remedy = "Open and save the workbook in a spreadsheet program, which calculates its formulas"
    elif _INFINITE.fullmatch(cell) or any(math.isinf(Notation(mark).parse(cell)) for mark in decimals):
        fault, remedy = f"infinity ({quoted(cell)})", "Correct it"
    elif decimals:
        fault = f"{quoted(cell)}, whose point or comma does not fit the rest of the table,"
        choices = " or ".join(f"--decimal '{mark}'" for mark in decimals)
        remedy = f"Name the decimal mark with {choices}, or correct the value"
    else:
        fault, remedy = f"{quoted(cell)}, which is not a plain number,", "Correct it"
    hint += f" {MissingValueError.REMEDY}" if is_gap(cell) else ""
    return (MissingValueError if is_gap(cell) else InputError)(
        f"Column {quoted(column)} has {fault} at {place}. "
        f"{remedy}, remove the row, or leave the column out of the fit with --exclude.{hint}"
    )


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")


def listed(texts: Sequence[str], most: int = 12) -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most])) + more


def shape_of(value: object) -> tuple[int, ...] | None:
    """Return the shape of a cell that is meant as a vector, or else None. Reading reports a faulty one."""
    if isinstance(value, dict):
        if tuple(value) != SPARK_FIELDS or value["values"] is None:
            return None
        return (int(value["size"] or len(value["values"])),)  # pandas makes floats of sizes, since some are missing
    if isinstance(value, str):
        items = [] if kind_of_cell(value) is Kind.NUMBER else _items(value)  # "(1,234)" is an accountant's negative
        return (len(items),) if items and is_number(items[0].strip()) else None
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        return None
    if isinstance(value[0], int | float | np.number):
        return (len(value),)
    inner = None if isinstance(value[0], str | dict) else shape_of(value[0])
    return inner and (len(value), *inner)


def checked_length(shape: tuple[int, ...], column: str) -> tuple[int, ...]:
    """Return the shape, unless it is past the limit: a sparse vector can claim any length."""
    if not 0 < shape[0] <= MAX_LENGTH:
        raise InputError(
            f"Column {quoted(column)} has vectors of {shape[0]:,} numbers, and the limit is {MAX_LENGTH:,}. "
            "Make them with fewer features."
        )
    return shape


def stack_cells(
    cells: Sequence[Any], shape: tuple[int, ...], column: str, place: Callable[[int], str], dtype: DType = DOUBLE
) -> Array:
    """Return one flat row for each cell. What is missing within a vector is NaN."""
    rows = np.empty((len(cells), math.prod(shape)), dtype)
    for row, cell in enumerate(cells):
        try:
            values = _numbers(cell)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError, KeyError) as error:
            reason = f" ({error})" if isinstance(cell, str) else ""
            raise unlike_the_first(column, f"no list of numbers{reason}", place(row), shape) from error
        if values.shape != shape:
            raise unlike_the_first(column, values.shape, place(row), shape)
        rows[row] = values.ravel()
    return rows


def unlike_the_first(column: str, found: str | tuple[int, ...], place: str, shape: tuple[int, ...]) -> InputError:
    found = found if isinstance(found, str) else f"{_counted(found)} numbers"
    return InputError(
        f"Column {quoted(column)} has {found} at {place}, but {_counted(shape)} in the first row. "
        "Every list must be present and of the same length."
    )


def _counted(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _numbers(cell: Any) -> Array:
    if isinstance(cell, str):
        return _parsed(cell)
    if isinstance(cell, dict):
        if cell["type"]:
            return np.asarray(cell["values"])
        dense = np.zeros(int(cell["size"]))
        np.add.at(dense, np.asarray(cell["indices"], np.uint32), cell["values"])
        return dense
    values = np.asarray(cell)
    if values.dtype == object and values.ndim:  # pandas holds Arrow's lists of lists as arrays of arrays
        values = np.array([_numbers(item) if np.ndim(item) else float(item) for item in values])
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise ValueError("not numbers")
    return values


def _parsed(cell: str) -> Array:
    items = _items(cell)
    if not items:
        raise ValueError(f"it ends in {quoted(cell[-20:])}" if cell else "it is empty")
    values = Notation().parse_all(items)
    for item in (items[position].strip() for position in np.flatnonzero(np.isnan(values))):
        if item == "...":
            raise InputError(
                f"The list {quoted(cell)} was shortened with '...' as it was written, so its numbers are lost. "
                "Write the table again, with array.tolist() in each cell, or as Parquet."
            )
        if kind_of_cell(item) is not Kind.EMPTY:
            raise ValueError(f"{quoted(item)} is not a plain number")
    return values


def _items(cell: str) -> list[str]:
    found = _BRACKETED.fullmatch((NUMPY_SCALAR.sub(r"\1", cell) if "np." in cell else cell).strip())
    if not found:
        return []
    # One separator throughout, so that the decimal commas of "[0,5, 1,5]" do not make four numbers.
    text = found[1].strip().removesuffix(",").replace(",\n", ", ").replace(",\r", ", ")
    return text.split(", " if ", " in text else "," if "," in text else None)
