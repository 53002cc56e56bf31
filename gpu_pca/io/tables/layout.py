"""Where the data of a text file or a sheet begin, and which row names the columns. In doubt, it asks."""

import re
from collections.abc import Callable
from itertools import islice

from gpu_pca.errors import InputError
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.tables.cells import Kind, kind_of_cell, kind_of_column, listed
from gpu_pca.io.tables.columns import is_placeholder
from gpu_pca.io.tables.odd_rows import axis_rows, contrast, rough_values
from gpu_pca.io.tables.rows import Record, filled_width, usual_length
from gpu_pca.io.tables.vectors import shape_of

# Enough to tell a header from data, however wide the table is.
_COLUMNS_COMPARED = 200
_OPENING_MARKER = re.compile(r"!\w*_begin")


class Layout:
    """Compares the first rows, of which none is blank, with the body of the table."""

    header: list[str] | None = None  # with a cell for the row names, even where the file has none

    def __init__(self, records: list[Record], options: ReadOptions, place: Callable[[int], str]) -> None:
        self.records, self.options, self.place = records, options, place
        self.notes: list[str] = []
        self.length = usual_length(len(cells) for _, cells in records[len(records) // 2 :])
        body = [cells for _, cells in records[len(records) // 2 :] if len(cells) == self.length]
        self.width = max(map(filled_width, body))  # less than the length where rows end in a separator
        self.used = list(islice((i for i in range(self.width) if any(cells[i] for cells in body)), _COLUMNS_COMPARED))
        self.numeric = [i for i in self.used if kind_of_column(cells[i] for cells in body) is Kind.NUMBER]
        self.vectors = [] if self.numeric else [i for i in self.used if shape_of(body[0][i])]
        self.numeric += self.vectors

        self.has_keys = not options.header and options.skip_rows is None and self._starts_with_counts()
        start = 1 if self.has_keys else self._after_titles() if options.skip_rows is None else 0
        self.data = records[start:]
        if start:
            texts = [" ".join(filter(None, cells)) for _, cells in records[:start]]
            self.notes.append(f"Skipped what stands above {place(records[start].line)}: {listed(texts, 3)}.")
        if not self.has_keys and options.header is not False:
            self._take_header()

    def _starts_with_counts(self) -> bool:
        """Word vectors begin with the numbers of keys and of values. R's header "1 2" is no such line."""
        (_, cells), *below = self.records
        counts = len(cells) == 2 < self.width and cells[0].isdecimal() and cells[1] == str(self.width - 1)
        return counts and len(below) <= float(cells[0]) and cells[0] != "1" and _are_row_names(below)

    def _after_titles(self) -> int:
        """Above the first row of numbers, the row that names most columns, or else the first that is no title."""
        rows = [cells for _, cells in self.records]
        top = max((i + 1 for i, cells in enumerate(rows[:-1]) if _OPENING_MARKER.fullmatch(cells[0])), default=0)
        first = next((i for i in range(top, len(rows)) if self._is_data(rows[i])), top)
        above = [i for i in range(top, first) if not _is_comment(rows[i])]
        # Details of an export are followed by a blank line. Otherwise the first wins, as units may follow it.
        headers = [i for i in above if self._stands_apart(i - 1)][::-1] + above + [max(top, first - 1)]
        best = max(headers, key=lambda i: self._count_names(rows[i]))
        if self.options.header is not False and self._count_names(rows[best]):
            return best
        return next((i for i in above if not self._is_title(i)), first)

    def _is_title(self, position: int) -> bool:
        """A line of another length that touches the table may be part of it."""
        (_, cells), (_, below) = self.records[position : position + 2]
        if len(cells) == self.length:
            return self._is_sparse(cells) and not self._count(cells, Kind.NUMBER)
        if self._is_one_short(cells):
            return len(below) < self.length or (self._stands_apart(position) and not self.options.header)
        is_lone_word = filled_width(cells) == 1 and kind_of_cell(cells[0]) is Kind.TEXT
        return is_lone_word or len(below) != self.length or self._stands_apart(position)

    def _stands_apart(self, position: int) -> bool:
        """Whether more blank lines follow a row than follow the next one."""
        lines = [line for line, _ in self.records[position : position + 3]]
        return len(lines) == 3 and lines[1] - lines[0] > lines[2] - lines[1]

    def _count(self, cells: list[str], *kinds: Kind) -> int:
        """Cells of these kinds in the columns that hold numbers."""
        present = ((i, cells[i]) for i in self.numeric if i < len(cells))
        return sum((Kind.NUMBER if i in self.vectors and shape_of(c) else kind_of_cell(c)) in kinds for i, c in present)

    def _count_names(self, cells: list[str]) -> int:
        """How many columns of numbers a row names, or 0 if it is no header of words."""
        cells = self._uncommented(cells)
        names = self._count(cells, Kind.TEXT, Kind.FLAG, Kind.NUMBER) + int(0 in self.numeric and not cells[0])
        fits = len(cells) >= self.width and filled_width(cells) <= self.length and 2 * names >= len(self.numeric)
        return names if fits and self._count(cells, Kind.TEXT, Kind.FLAG) and not self._is_data(cells) else 0

    def _is_sparse(self, cells: list[str]) -> bool:
        return 2 * sum(bool(cells[i]) for i in self.used if i < len(cells)) <= len(self.used)

    def _is_data(self, cells: list[str]) -> bool:
        fits = len(cells) >= self.width and not self._is_one_short(cells)
        filled = not self._is_sparse(cells) or (len(self.used) == 2 and not cells[0])
        return fits and filled and 2 * self._count(cells, Kind.NUMBER) >= max(1, len(self.numeric))

    def _is_one_short(self, cells: list[str]) -> bool:
        """R's write.table writes no header for the row names."""
        return len(cells) == self.length - 1 and filled_width(cells) < self.width

    def _uncommented(self, cells: list[str]) -> list[str]:
        """numpy.savetxt puts "# " before its header."""
        if cells[0] == "#" and len(cells) == self.length + 1:
            return cells[1:]
        return [cells[0].removeprefix("# "), *cells[1:]]

    def _take_header(self) -> None:
        """A first row of the wrong length is left among the data, whose check names it."""
        (line, cells), *below = self.data
        self._check_for_axes(below)
        if self._is_one_short(cells):
            if self.options.header or (_are_row_names(below, ",") and (self.length > 2 or 0 not in self.numeric)):
                self.notes.append("The header is one name short, so the first column is taken as row names.")
                self.header, self.data = ["", *cells], below
        elif (self.options.header and len(cells) >= self.width) or not self.numeric or self._count_names(cells):
            self.header, self.data = self._uncommented(cells), below
        elif below and len(cells) >= self.width and self._is_header_of_numbers(self.data[0], below):
            self.notes.append(f"Took {self.place(line)} as the header (--no-header overrides).")
            self.header, self.data = cells, below
        else:
            self.notes.append(f"No header found at line {line}: the columns are numbered from 1 (--header overrides).")

    def _is_header_of_numbers(self, first: Record, below: list[Record]) -> bool:
        """Two signs of a header settle it, and one asks."""
        if is_placeholder(first.cells[0]) and _are_row_names(below):
            return True
        values = rough_values([first, *below], self.numeric)
        counts, unlike, _ = contrast(values[0], values[1:])
        has_words = self._count(first.cells, Kind.TEXT, Kind.FLAG) > 0
        signs = [counts, counts and len(self.numeric) >= 5, unlike, has_words]
        if sum(signs) == 1:
            raise InputError(
                f"Cannot tell whether {self.place(first.line)} is a header or data: {listed(first.cells, 8)}. "
                f"Say which with --header or --no-header, or pass over it with --skip-rows {first.line}."
            )
        return any(signs)

    def _check_for_axes(self, below: list[Record]) -> None:
        """A second header line, such as years under group names or wavenumbers under wavelengths, is no sample."""
        if further := below[: axis_rows(rough_values(below, self.numeric))]:
            message = (
                f"The header seems to go on at {self.place(further[0].line)}: {listed(further[0].cells, 5)}. Give "
                f"--skip-rows {further[-1].line - 1} --header to take the names from its last line"
            )
            if self.options.header is None:
                raise InputError(f"{message}. If it is data, say with --header or --no-header what the line above is.")
            self.notes.append(f"{message}.")


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and kind_of_cell(cells[0]) is Kind.TEXT  # unlike #N/A


def _are_row_names(records: list[Record], marks: str = "") -> bool:
    """Whether the first column holds words, or digits that all differ and have at most these marks among them."""
    cells = [record.cells[0] for record in records]
    keys = {cell for cell in cells if cell.replace(marks, "").isdigit()}
    return len(keys) == len(cells) or kind_of_column(cells) is Kind.TEXT
