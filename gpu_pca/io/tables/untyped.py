"""What text files and sheets share: rows of cells whose types have to be worked out."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpu_pca.arrays import DOUBLE, Array, spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrow_buffers import POOL, arrow_texts, to_arrow, to_numpy
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.recognition import unguarded
from gpu_pca.io.row_labels import Origin
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Source
from gpu_pca.io.tables.cells import (
    THOUSANDS,
    Kind,
    Notation,
    bad_cell,
    decimals_that_fit,
    is_number,
    kind_of_cell,
    kind_of_column,
    listed,
    quoted,
    spellings,
)
from gpu_pca.io.tables.columns import EmptyTableError, TableSource, is_placeholder, notation_of, rows_of
from gpu_pca.io.tables.converter import CELLS_AT_ONCE, Converter
from gpu_pca.io.tables.layout import CELLS_KEPT, SUMMARY_LABEL, Record, Summaries, TableTop, is_closing_marker

# Dates and row numbers stand at the left of a table, and so do the names of totals.
_COLUMNS_DOUBTED = 20
_LEAST_COUNTED_ROWS = 10
_DATE = re.compile(r"(?<![a-z])(?:date|datum|fecha|timestamp)(?![a-z])", re.I)
_MAYBE_DATE = re.compile(rf"{_DATE.pattern}|(?<![a-z])(?:time|day|month|week|jour|tag\b)", re.I)
_NOT_A_SAMPLE = " A row of units must be deleted; if the header is here or further down, give --skip-rows."


@dataclass(frozen=True)
class CellRows:
    """Row i is cells[starts[i] : stops[i]], and begins on lines[i]. No cell has spaces around it."""

    cells: Any  # one Arrow array of strings, so that the cost is by the cell however wide the table is
    starts: Array
    stops: Array
    lines: Array

    @classmethod
    def of(cls, rows: Sequence[tuple[int, list[str]]]) -> "CellRows":
        """Gather rows that are each given as a line and its cells."""
        cells = arrow_texts(cell for _, cells in rows for cell in cells)
        bounds = np.cumsum([0, *(len(cells) for _, cells in rows)])
        return cls(cells, bounds[:-1], bounds[1:], np.array([line for line, _ in rows]))

    @classmethod
    def joined(cls, parts: Sequence["CellRows"]) -> "CellRows":
        if len(parts) == 1:
            return parts[0]
        return cls.of([(part.lines[row], part.texts(row)) for part in parts for row in range(len(part))])

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, rows: Array | slice) -> "CellRows":
        return CellRows(self.cells, self.starts[rows], self.stops[rows], self.lines[rows])

    def texts(self, row: int, most: int | None = None) -> list[str]:
        return list(self.cells[self.starts[row] : self.stops[row]][:most].to_pylist())

    def records(self, rows: Iterable[int]) -> list[Record]:
        lengths, widths = (self.stops - self.starts).tolist(), self.filled_widths().tolist()
        return [Record(int(self.lines[i]), self.texts(i, CELLS_KEPT), lengths[i], widths[i]) for i in rows]

    def take(self, columns: Sequence[int] | Array) -> Any:
        """Return the cells of these columns, row by row. Every row must be long enough."""
        return pc.take(self.cells, to_arrow(np.add.outer(self.starts, columns, dtype=np.int64)), memory_pool=POOL)

    def columns(self, columns: Array) -> Iterator[tuple[int, list[str]]]:
        """Yield each of these columns with its cells, of which few are held at a time."""
        for part in spans(len(columns), max(1, CELLS_AT_ONCE // len(self))):
            cells = self.take(columns[part]).to_pylist()
            for position, column in enumerate(columns[part].tolist()):
                yield column, cells[position :: part.stop - part.start]

    def columns_that_match(self, pattern: str, width: int) -> Array:
        """Return the columns in which some cell matches a regular expression."""
        matches = to_numpy(pc.match_substring_regex(self.cells, pattern, memory_pool=POOL))
        return np.flatnonzero(np.any([matches[start : start + width] for start in self.starts], axis=0))

    def filled_widths(self) -> Array:
        """Return the length of each row without the empty cells at its end."""
        is_filled = to_numpy(pc.binary_length(self.cells, memory_pool=POOL)) > 0
        widths = self.stops - self.starts
        for row in np.flatnonzero(widths)[~is_filled[self.stops[widths > 0] - 1]].tolist():
            widths[row] = len(is_filled[self.starts[row] : self.stops[row]].tobytes().rstrip(b"\0"))
        return widths


class Samples(NamedTuple):
    """Rows that have been converted."""

    batch: Batch
    lines: Array
    named_rows: Array  # those that may be summaries, by their labels


class UntypedSource(TableSource):
    line_word = "line"

    first_line: int  # of the data

    def __init__(self, path: Location, options: ReadOptions) -> None:
        self.path = path.absolute()
        super().__init__(str(path), options, Access((self.path,), costly=True, sequential=True))

    @abstractmethod
    def pieces(self) -> Iterator[CellRows | Samples]:
        """Yield every row from `first_line` on. A reader may itself convert rows that are all plainly samples."""

    def place(self, line: int) -> str:
        return f"{self.line_word} {line} of {self.name}"

    def with_gaps(self, allowed: bool) -> Source | None:
        has_other_features = self.has_empty_columns and allowed != self.options.gaps
        return None if has_other_features else super().with_gaps(allowed)

    def study(self, head: CellRows, delimiter: str | None) -> int:
        """Find the header, the notation and the columns from the first rows. Returns how many were data."""
        options = self.options
        top = self._find_top(head)
        self.first_line = top.data[0].line
        self.length = top.length
        self.width = max(record.width for record in top.data if record.length == top.length)
        headers = None
        if top.header:
            headers = top.names(top.header, head.texts(int(np.searchsorted(head.lines, top.header.line))))
            self.width = max(self.width, next((i + 1 for i in reversed(range(len(headers))) if headers[i]), 0))
            for i, header in enumerate(headers):
                if header.startswith("'"):  # as our own CSV files guard a name such as -log10p from a spreadsheet
                    headers[i] = unguarded(header)
            headers[self.width :] = [""] * (self.width - len(headers))
        (samples,) = self._checked([head.select(head.lines >= self.first_line)])
        assert isinstance(samples, CellRows)

        cells_of = cache(lambda i: samples.take([i]).to_pylist())
        kinds = [Kind.NUMBER] * self.width
        for i, cells in samples.columns(samples.columns_that_match(r"^$|[^-.0-9]|.-|^\W+$|\..*\.", self.width)):
            kinds[i] = kind_of_column(cells)
        self.has_empty_columns = bool(headers) and Kind.EMPTY in kinds
        if headers:
            self._mark_by_headers(headers, kinds, samples)
        else:
            headers = [str(i + 1) if kind is not Kind.EMPTY or any(cells_of(i)) else "" for i, kind in enumerate(kinds)]
        if top.has_keys:
            kinds[0] = Kind.TEXT
        shapes = self.find_vectors(headers, kinds, cells_of)
        self.choose_columns(headers, kinds, top.header is not None, self._codes(headers, kinds, samples))
        self.refuse_lost_data(kinds, cells_of)
        self._doubt_features(samples, top.header is not None)

        features = self.columns.features
        # A number further down such a column shows that it was a feature with missing values.
        blank = (i for i, kind in enumerate(kinds) if kind is Kind.EMPTY and i not in self.excluded)
        self.blank_columns = [] if options.columns else list(blank)
        has_doubt = delimiter and options.decimal is None  # a sheet's own numbers leave none
        notation = self._notation(samples, kinds, delimiter or "") if has_doubt else notation_of(options)
        self.converter = Converter.of(self, kinds, shapes, DOUBLE, notation)
        self.follow_converter()
        # Faults near the top are reported before any work is done. Gaps are for the job to judge.
        self.convert(samples.select(slice(1 + CELLS_AT_ONCE // len(features))), replace(self.converter, gaps=True))
        return len(samples)

    def _find_top(self, head: CellRows) -> TableTop:
        records = head.records(np.flatnonzero(head.filled_widths()).tolist())
        while records[1:] and is_closing_marker(records[-1].cells):
            records.pop()
        if not records:
            after = " after --skip-rows" if self.options.skip_rows else ""
            raise InputError(f"{self.name} is empty{after}. Check that it was saved or copied in full.")
        top = TableTop(records, self.options, self.place)
        if not top.data:
            raise EmptyTableError(f"{self.name} has a header but no rows of data: {listed(records[-1].cells)}.")
        self.add_notes(*top.notes)
        return top

    def _mark_by_headers(self, headers: list[str], kinds: list[Kind], samples: CellRows) -> None:
        """Mark the row names. With gaps, mark empty columns as numbers, since they may have values further down."""
        leading = list(takewhile(lambda i: is_placeholder(headers[i]), range(self.width)))
        for i in (i for i, cells in samples.columns(np.array(leading, int)) if any(cells)):
            if kinds[i] is Kind.NUMBER and not headers[i]:
                self.add_notes(f"The numbers in column {i + 1} have no header, and are taken as row names.")
            kinds[i] = Kind.ROW_NAMES
        for i, kind in enumerate(kinds if self.options.gaps else ()):
            if kind is Kind.EMPTY and headers[i]:
                kinds[i] = Kind.NUMBER

    def _codes(self, headers: Sequence[str], kinds: Sequence[Kind], samples: CellRows) -> set[int]:
        """Return the columns of whole numbers that are named as identifiers, are padded with zeros, or are dates."""
        padded = set(samples.columns_that_match(r"^0\d+$", self.width).tolist())
        if 2 * len(padded) > kinds.count(Kind.NUMBER):  # then it is how this table writes its numbers
            padded.clear()
        named_as_dates = np.array([i for i, name in enumerate(headers[:_COLUMNS_DOUBTED]) if _DATE.search(name)], int)
        dates = (i for i, cells in samples.columns(named_as_dates) if _are_long(cells))
        suspects = np.array(sorted(padded.union(dates, self.named_as_identifiers(headers))), int)
        is_whole = re.compile(r"(?:[-+]?\d+(?:\.0)?)?").fullmatch
        return {
            i
            for i, cells in samples.columns(suspects)
            if kinds[i] is Kind.NUMBER
            and all(is_whole(cell) or kind_of_cell(cell) is not Kind.NUMBER for cell in cells)
        }

    def _doubt_features(self, samples: CellRows, has_header: bool) -> None:
        """Point out features that count rows or days. A count with no name to say what it is gets a question."""
        options = self.options
        doubted = np.array(() if options.columns else self.columns.features[:_COLUMNS_DOUBTED], int)
        for i, cells in samples.columns(doubted):
            name = self.columns.names[i]
            counts = any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))
            counts &= len(cells) >= _LEAST_COUNTED_ROWS
            if counts and not has_header and i == 0 and len(doubted) > 1 and not options.for_model:
                raise InputError(
                    f"Cannot tell whether the first column of {self.name} numbers the rows or is data. Leave it out "
                    "with --exclude 1, or list the features by their numbers with --columns."
                )
            if counts or (_MAYBE_DATE.search(name) and _are_long(cells)):
                what = "number the rows" if counts else "hold dates"
                self.add_notes(f"Column {quoted(name)} seems to {what}. If so, leave it out with --exclude.")

    def _notation(self, samples: CellRows, kinds: Sequence[Kind], delimiter: str) -> Notation:
        """Settle the decimal mark by the numbers that fit only one."""
        marked = [i for i in samples.columns_that_match("[.,．]", self.width)[:CELLS_KEPT] if kinds[i] is Kind.NUMBER]
        columns = dict(samples.columns(np.array(marked, int)))
        votes: Counter[str] = Counter()
        for cell, count in spellings(cell for cells in columns.values() for cell in cells).items():
            votes["".join(decimals_that_fit(cell))] += count
        decimal = "," if votes[","] > votes["."] else "."
        is_settled = votes[","] or votes["."]
        notation = Notation(decimal, grouped=not votes[THOUSANDS[decimal]])
        for i in (i for i in self.columns.features if i in columns):
            # With no such number, "1.234" has decimals unless semicolons or whole numbers around it raise a doubt.
            doubts_points = delimiter == ";" or (delimiter != "," and any(map(str.isdigit, columns[i])))
            for line, cell in zip(samples.lines.tolist(), columns[i], strict=True):
                if not is_settled and ("," in cell or ("." in cell and doubts_points)) and is_number(cell):
                    raise InputError(
                        f"Cannot tell whether {quoted(cell)} in column {quoted(self.columns.names[i])} at "
                        f"{self.place(line)} has decimals or thousands. Name the decimal mark with --decimal '.' or "
                        "--decimal ','."
                    )
                if notation.grouped and notation.groups(cell) and is_number(cell):
                    self.add_notes(f"{quoted(cell)} is read as {notation.parse(cell):.15g} (--decimal overrides).")
                    return notation
        return Notation(decimal)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        summaries = Summaries(self.n_features)
        for piece in self._checked(self.pieces()):
            if not len(piece.lines):
                continue
            samples = piece if isinstance(piece, Samples) else self.convert(piece, self.converter)
            summaries.add(*samples)
            for rows in spans(len(samples.lines), max_rows):
                block = LoadedBlock(rows_of(samples.batch, rows))
                block.origin = Origin(self.name, samples.lines[rows])
                yield block
        if not self.options.keep_totals and (found := summaries.found(self.options.exclude_rows or ())):
            raise self._summaries_found(found)

    def _summaries_found(self, found: list[tuple[int, str]]) -> InputError:
        names = [name for _, name in found if name]
        more = f", and {len(found) - 1:,} more," if found[1:] else ""
        by_name = f", or name them with --exclude-rows: {listed(names)}" if names else ""
        return InputError(
            f"The row at {self.place(found[0][0])}{more} seems to hold totals, means or the like of other rows, and "
            f"would be taken for a sample. Delete such rows{by_name}. If they are samples, give --keep-totals."
        )

    def _checked(self, pieces: Iterable[CellRows | Samples]) -> Iterator[CellRows | Samples]:
        """Drop blank rows and the lines that close the table. Every other row must have the table's width."""
        closing: Record | None = None
        blank = 0
        for rows in pieces:
            ended = closing
            if isinstance(rows, CellRows):
                widths, lengths = rows.filled_widths(), rows.stops - rows.starts
                blank = blank or next(iter(rows.lines[(widths == 0) & (lengths >= min(2, self.width))]), 0)
                kept = np.flatnonzero(widths)
                while len(kept) and is_closing_marker(rows.texts(kept[-1], CELLS_KEPT)):
                    (closing,), kept = rows.records(kept[-1:]), kept[:-1]
                if not ended and len(wrong := kept[(lengths[kept] < self.width) | (widths[kept] > self.width)]):
                    raise self._wrong_width(*rows.records(wrong[:1]))
                rows = rows.select(kept)
            if ended and len(rows.lines):
                raise self._wrong_width(ended)
            yield rows
        notes = [f"Passed over rows with no values, the first at {self.place(blank)}."] if blank else []
        if closing:
            notes.append(f"The table ends before {self.place(closing.line)}: {quoted(' '.join(closing.cells))}.")
        self.add_notes(*(note for note in notes if note not in self.schema.notes))

    def convert(self, rows: CellRows, converter: Converter) -> Samples:
        """Convert rows that have the table's width."""
        features = self.columns.features

        def place(row: int) -> str:
            return self.place(rows.lines[row])

        def hint(row: int, cell: str) -> str:
            has_words = kind_of_cell(cell) is Kind.TEXT or kind_of_column(rows.texts(row)) is not Kind.NUMBER
            return _NOT_A_SAMPLE if rows.lines[row] == self.first_line and has_words else ""

        if converter.shapes:
            values = converter.values((rows.take([i]) for i in features), len(rows), place)
        else:
            values = converter.text_values(rows.take(features), place, hint)
        for i, cells in rows.columns(np.array(self.blank_columns, int)):
            if found := [row for row, cell in enumerate(cells) if cell and is_number(cell)]:
                more = f" It has a number at {place(found[0])}."
                raise bad_cell(self.columns.names[i], self.place(self.first_line), "", more)
        return self.labelled(values, [rows.take([i]) for i in self.columns.labels.values()], rows.lines)

    def labelled(self, values: Array, labels: list[Any], lines: Array) -> Samples:
        """Join numbers with their labels, which are Arrow arrays of stripped texts."""
        is_named = np.zeros(len(lines), bool)
        is_nameless = np.full(len(lines), bool(labels))
        for texts in labels[:_COLUMNS_DOUBTED]:
            is_named |= to_numpy(pc.match_substring_regex(texts, SUMMARY_LABEL)) > 0
            is_nameless &= to_numpy(pc.binary_length(texts)) == 0
        batch = Batch(values, {name: one.to_pylist() for name, one in zip(self.columns.labels, labels, strict=True)})
        return Samples(batch, lines, np.flatnonzero(is_named | is_nameless))

    def _wrong_width(self, record: Record) -> InputError:
        if record.line == self.first_line:
            remedy = f"If it is a title, give --skip-rows {record.line}; if it names all but the row names, --header; "
            remedy += "if the rows were split wrongly, --delimiter. Numbers with a decimal comma need quotes."
        elif record.width <= self.width:
            remedy = "The file may be cut short, or hold a note to delete."
        else:
            remedy = "Quote a value that holds the separator, or delete what stands beside the table."
        return InputError(
            f"Expected {self.width} fields at {self.place(record.line)}, but found {record.length}: "
            f"{listed(record.cells[:8])}{' …' * (record.length > 8)}. {remedy}"
        )


def _are_long(cells: list[str]) -> bool:
    """Say whether the cells have five digits or more, as 20240131 and a spreadsheet's count of days do."""
    return all(len(cell) >= 5 and cell[:5].isdigit() for cell in cells)
