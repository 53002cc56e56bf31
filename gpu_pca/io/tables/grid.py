"""What text files and sheets share: rows of cells whose meaning has to be worked out."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile

import numpy as np

from gpu_pca.arrays import Array, spans
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import Origin
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock
from gpu_pca.io.tables.cells import (
    THOUSANDS,
    Kind,
    Notation,
    bad_cell,
    decimals_that_fit,
    first_bad,
    is_number,
    kind_of_cell,
    kind_of_column,
    listed,
    parse_flags,
    quoted,
    texts_at,
)
from gpu_pca.io.tables.columns import EmptyTableError, TableSource, is_placeholder, notation_of, rows_of
from gpu_pca.io.tables.layout import Layout
from gpu_pca.io.tables.odd_rows import is_closing_marker, is_summary
from gpu_pca.io.tables.rows import Record, Rows, filled_width
from gpu_pca.io.tables.vectors import row_shape, stack_cells

# Identifiers and dates stand at the left of a table.
_COLUMNS_DOUBTED = 20
_DATE = re.compile(r"(?<![a-z])(?:date|datum|fecha|time|day|month|week|jour|tag\b)", re.I)
_NOT_A_SAMPLE = " A row of units must be deleted; if the header is here or further down, give --skip-rows."


class GridSource(TableSource):
    line_word = "line"

    first_line: int  # of the data

    def __init__(self, path: Location, options: ReadOptions) -> None:
        self.path = path.absolute()
        super().__init__(str(path), options, Access((self.path,), costly=True, sequential=True))

    @abstractmethod
    def pieces(self) -> Iterator[Rows]:
        """Every row from `first_line` on."""

    def place(self, line: int) -> str:
        return f"{self.line_word} {line} of {self.name}"

    def study(self, head: Rows, delimiter: str | None) -> int:
        """Find the header, the notation and the columns from the first rows. Returns how many were data."""
        records = [head.record(i) for i in np.flatnonzero(head.filled_widths()).tolist()]
        while records[1:] and is_closing_marker(records[-1].cells):
            records.pop()
        if not records:
            after = " after --skip-rows" if self.schema.options.skip_rows else ""
            raise InputError(f"{self.name} is empty{after}. Check that it was saved or copied in full.")
        layout = Layout(records, self.schema.options, self.place)
        header, data = layout.header, layout.data
        if not data:
            raise EmptyTableError(f"{self.name} has a header but no rows of data: {listed(records[-1].cells)}.")
        self.add_notes(*layout.notes)
        self.first_line = data[0].line
        whole = [cells for _, cells in data if len(cells) == layout.length]
        self.width = max(map(filled_width, [*whole, header or []]))
        (samples,) = self._samples([head.select(head.lines >= self.first_line)])

        columns = list(zip(*(record.cells[: self.width] for record in data), strict=True))
        kinds = [kind_of_column(cells) for cells in columns]
        if header:
            headers = (header + [""] * self.width)[: self.width]
            leading = takewhile(lambda i: is_placeholder(headers[i]), range(self.width))
            for i in [i for i in leading if any(columns[i])]:
                if kinds[i] is Kind.NUMBER and not headers[i]:
                    self.add_notes(f"The numbers in column {i + 1} have no header, and are taken as row names.")
                kinds[i] = Kind.ROW_NAMES
        else:
            headers = [str(i + 1) if any(cells) else "" for i, cells in enumerate(columns)]
        if self.schema.options.gaps and header:  # such a column may have values further down
            kinds = [
                Kind.NUMBER if kind is Kind.EMPTY and name else kind for kind, name in zip(kinds, headers, strict=True)
            ]
        if layout.has_keys:
            kinds[0] = Kind.TEXT
        self.vectors = self.find_vectors(headers, kinds, columns.__getitem__)
        self.choose_columns(headers, kinds, named=header is not None)
        self.amend(sample_shape=row_shape([self.vectors.get(i, ()) for i in self.columns.features]))
        self.refuse_lost_data(kinds, columns.__getitem__)

        features = self.columns.features
        self.flags = [j for j, i in enumerate(features) if kinds[i] is Kind.FLAG]
        # A number further down such a column shows that it was a feature with missing values.
        blank = (i for i, kind in enumerate(kinds) if kind is Kind.EMPTY and i not in self.excluded)
        self.blank_columns = [] if self.schema.options.columns else list(blank)
        self.notation = notation_of(self.schema.options)
        if delimiter and self.schema.options.decimal is None:  # a sheet's own numbers leave no doubt
            numeric = {i: columns[i] for i, kind in enumerate(kinds) if kind is Kind.NUMBER}
            self.notation = self._notation(numeric, [record.line for record in data], delimiter)
        self._note_doubtful_features(columns)
        # Faults near the top are reported before any work is done.
        self._convert(samples)
        return len(samples)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        sums, count = np.zeros(self.n_features), 0
        for samples in filter(len, self._samples(self.pieces())):
            batch, count = self._convert(samples), count + len(samples)
            with np.errstate(all="ignore"):
                sums += np.nansum(batch.values, axis=0)
            for rows in spans(len(samples), max_rows):
                block = LoadedBlock(rows_of(batch, rows))
                block.origin = Origin(self.name, samples.lines[rows])
                yield block
        # A row of totals would pass for a sample, and dominate the first component.
        if count > 2 and is_summary(batch.values[-1], (texts[-1] for texts in batch.labels.values()), sums, count - 1):
            raise InputError(
                f"The last row, {self.place(samples.lines[-1])}, holds the totals or means of the rows above, "
                "and would be taken for a sample. Delete it."
            )

    def _samples(self, pieces: Iterable[Rows]) -> Iterator[Rows]:
        """Without blank rows and the lines that close the table. Every other row must have the table's width."""
        closing: Record | None = None
        blank = 0
        for rows in pieces:
            widths, lengths = rows.filled_widths(), rows.stops - rows.starts
            blank = blank or next(iter(rows.lines[(widths == 0) & (lengths >= min(2, self.width))]), 0)
            kept, ended = np.flatnonzero(widths), closing
            while len(kept) and is_closing_marker((last := rows.record(kept[-1])).cells):
                kept, closing = kept[:-1], last
            if ended and len(kept):
                raise self._wrong_width(ended)
            if len(wrong := kept[(lengths[kept] < self.width) | (widths[kept] > self.width)]):
                raise self._wrong_width(rows.record(wrong[0]))
            yield rows.select(kept)
        notes = [f"Passed over rows with no values, the first at {self.place(blank)}."] if blank else []
        if closing:
            notes.append(f"The table ends before {self.place(closing.line)}: {quoted(' '.join(closing.cells))}.")
        self.add_notes(*tuple(note for note in notes if note not in self.schema.notes))

    def _convert(self, rows: Rows) -> Batch:
        features = self.columns.features
        if self.vectors:
            values = np.hstack([self._numbers_of(rows, j) for j in range(len(features))])
        else:
            values = rows.numbers(features, self.notation)
            for j in self.flags:
                values[:, j] = parse_flags(rows.take([features[j]]).to_pylist())
            if bad := first_bad(values, self.schema.options.gaps, lambda at: rows.take(features).take(at).to_pylist()):
                raise self._bad_cell(features[bad[1]], *rows.record(bad[0]))
        for i in self.blank_columns:
            if found := [row for row, cell in enumerate(rows.take([i]).to_pylist()) if cell and is_number(cell)]:
                hint = f" It has a number at {self.place(rows.lines[found[0]])}."
                raise bad_cell(self.columns.names[i], self.place(self.first_line), "", hint)
        return Batch(values, {name: rows.take([i]).to_pylist() for name, i in self.columns.labels.items()})

    def _numbers_of(self, rows: Rows, feature: int) -> Array:
        """One column of a table that has vectors."""
        i = self.columns.features[feature]
        name, cells = self.columns.names[i], rows.take([i]).to_pylist()
        if i in self.vectors:
            values = stack_cells(cells, self.vectors[i], name, lambda row: self.place(rows.lines[row]))
        else:
            values = np.c_[parse_flags(cells)] if feature in self.flags else rows.numbers([i], self.notation)
        if bad := first_bad(values, self.schema.options.gaps, None if i in self.vectors else partial(texts_at, cells)):
            raise bad_cell(
                name, self.place(rows.lines[bad[0]]), str(values[bad]) if i in self.vectors else cells[bad[0]]
            )
        return values

    def _bad_cell(self, column: int, line: int, cells: list[str]) -> InputError:
        has_words = kind_of_cell(cells[column]) is Kind.TEXT or kind_of_column(cells) is not Kind.NUMBER
        hint = _NOT_A_SAMPLE if line == self.first_line and has_words else ""
        return bad_cell(self.columns.names[column], self.place(line), cells[column], hint)

    def _wrong_width(self, record: Record) -> InputError:
        line, cells = record
        if line == self.first_line:
            remedy = f"If it is a title, give --skip-rows {line}; if it names all but the row names, --header; "
            remedy += "if the rows were split wrongly, --delimiter. Numbers with a decimal comma need quotes."
        elif filled_width(cells) <= self.width:
            remedy = "The file may be cut short, or hold a note to delete."
        else:
            remedy = "Quote a value that holds the separator, or delete what stands beside the table."
        return InputError(
            f"Expected {self.width} fields at {self.place(line)}, but found {len(cells)}: {listed(cells, 8)}. {remedy}"
        )

    def _notation(self, columns: dict[int, tuple[str, ...]], lines: list[int], delimiter: str) -> Notation:
        """Settle the decimal mark by the numbers that fit only one."""
        votes = Counter("".join(decimals_that_fit(cell)) for cells in columns.values() for cell in cells)
        decimal = "," if votes[","] > votes["."] else "."
        notation, is_settled = Notation(decimal, grouped=not votes[THOUSANDS[decimal]]), votes[","] or votes["."]
        for i in (i for i in self.columns.features if i in columns):
            # With no such number, "1.234" has decimals unless semicolons or whole numbers around it raise a doubt.
            doubts_points = delimiter == ";" or (delimiter != "," and any(map(str.isdigit, columns[i])))
            for line, cell in zip(lines, columns[i], strict=True):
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

    def _note_doubtful_features(self, columns: list[tuple[str, ...]]) -> None:
        for i in () if self.schema.options.columns else self.columns.features[:_COLUMNS_DOUBTED]:
            name, cells = self.columns.names[i], list(columns[i])
            counts = any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))
            dates = _DATE.search(name) and all(len(cell) >= 5 and cell[:5].isdigit() for cell in cells)
            if dates or (counts and len(cells) >= 10):
                what = "hold dates" if dates else "number the rows"
                self.add_notes(f"Column {quoted(name)} seems to {what}. If so, leave it out with --exclude.")
