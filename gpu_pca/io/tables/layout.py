"""Which rows of a text file or a sheet are samples, and which are titles, headers or totals. In doubt, it asks."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.errors import InputError
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Batch
from gpu_pca.io.tables.cells import Kind, Notation, is_number, kind_of_cell, kind_of_column, listed, shape_of
from gpu_pca.io.tables.columns import is_placeholder

# These bound the work, however large the table is.
CELLS_KEPT = 1000
_COLUMNS_COMPARED = 50
_COLUMNS_SUMMED = 16
_MOST_HEADER_LINES = 4
_MOST_NAMED_ROWS = 1000
# Fewer rows than this show nothing of what is usual in a table.
_FEW_ROWS = 5
# What has these odds against it is no accident.
_ODDS = 100_000
_YEARS = (1800, 2100)

_OPENING_MARKER = re.compile(r"!\w*_begin")
_CLOSING_MARKER = re.compile(r"[!#][# a-z].*|[\W_]*(?:end|eof)(?:[ _]of[ _]\w+)?[\W_]*|//|```|\x1a", re.I)
_TOTALS = "(sub|grand)?total(s|e|es|i)?|totaal|sum|(zwischen)?summe|somme|suma|soma|(ins)?gesamt[a-z]*|overall|^all"
_MEANS = "means?|averages?|avg|mittelwert|durchschnitt|moyenne|promedio|gemiddelde"
# The labels of summaries, for Python's engine and for Arrow's. "North total" is one, and "Baucus, Max" is not.
_STATISTICS = {
    "total": rf"\b({_TOTALS})\b",
    "mean": rf"\b({_MEANS})\b",
    "spread": r"^\W*(sd|s\.d|std|stdd?ev|(standard|std\.?) dev(iation)?|se|sem|var|variance)\W*$",
    "rank": r"^\W*(min|max|minimum|maximum|median)\W*$",
}
SUMMARY_LABEL = f"(?i){'|'.join(_STATISTICS.values())}"
# These name no sample, unlike SD, Max or Average.
_SURELY_SUMMARY = re.compile(rf"\W*((grand|sub)\W?)?({_TOTALS}|mean|median|std|stdd?ev|minimum|maximum)\W*", re.I)


class Record(NamedTuple):
    """One row of cells, of which a long row keeps only the first CELLS_KEPT."""

    line: int  # counted from 1, as an editor or a spreadsheet shows it
    cells: list[str]
    length: int
    width: int  # the length without the empty cells at the end


def usual_length(lengths: Iterable[int]) -> int:
    """Return the length of row that holds most of the cells."""
    counts = Counter(lengths)
    return max(counts, key=lambda length: (counts[length] * length, counts[length]), default=0)


def is_closing_marker(cells: list[str]) -> bool:
    """Say whether a row is a line such as !table_end, END or a comment, with words only."""
    text = " ".join(filter(None, cells))
    return bool(_CLOSING_MARKER.fullmatch(text)) and all(kind_of_cell(cell) is Kind.TEXT for cell in cells if cell)


class TableTop:
    """Finds the header and the first sample, by setting the first rows against the body. None of them is blank."""

    header: Record | None = None

    def __init__(self, records: list[Record], options: ReadOptions, place: Callable[[int], str]) -> None:
        self.records = records
        self.options = options
        self.place = place
        self.notes: list[str] = []
        lower_half = records[len(records) // 2 :]
        self.length = usual_length(record.length for record in lower_half)
        body = [record for record in lower_half if record.length == self.length]
        self.width = max(record.width for record in body)  # less than the length where rows end in a separator
        columns = list(zip(*(record.cells for record in body), strict=True))
        self.used = [i for i, cells in enumerate(columns) if any(cells)][: 4 * _COLUMNS_COMPARED]
        self.numeric = [i for i in self.used if kind_of_column(columns[i]) is Kind.NUMBER]
        self.vectors = [] if self.numeric else [i for i in self.used if shape_of(columns[i][0])]
        self.numeric += self.vectors

        self.has_keys = not options.header and options.skip_rows is None and self._starts_with_counts()
        start = 1 if self.has_keys else self._after_titles() if options.skip_rows is None else 0
        self.data = records[start:]
        if start:
            texts = [" ".join(filter(None, record.cells)) for record in records[:start]]
            self.notes.append(f"Skipped what stands above {place(records[start].line)}: {listed(texts, 3)}.")
        if not self.has_keys and options.header is not False and self._starts_with_header():
            self.header, *self.data = self.data

    def names(self, header: Record, cells: list[str]) -> list[str]:
        """Return a header's cells, one for each column. numpy.savetxt puts "# " before them."""
        if self._is_one_short(header):
            return ["", *cells]
        if cells[0] == "#" and header.length == self.length + 1:
            return cells[1:]
        return [cells[0].removeprefix("# "), *cells[1:]]

    def _starts_with_counts(self) -> bool:
        """Say whether the first line counts the keys and values of word vectors. R's header "1 2" does not."""
        first, *below = self.records
        cells = first.cells
        counts = first.length == 2 < self.width and cells[0].isdecimal() and cells[1] == str(self.width - 1)
        return counts and len(below) <= float(cells[0]) and cells[0] != "1" and _are_row_names(below)

    def _after_titles(self) -> int:
        """Find the row that names most columns above the first row of numbers, or else the first that is no title."""
        rows = self.records
        top = max((i + 1 for i, row in enumerate(rows[:-1]) if _OPENING_MARKER.fullmatch(row.cells[0])), default=0)
        first = next((i for i in range(top, len(rows)) if self._is_data(rows[i])), top)
        above = [i for i in range(top, first) if not _is_comment(rows[i])]
        # Details of an export are followed by a blank line. Otherwise the first wins, as units may follow it.
        headers = [i for i in above if self._stands_apart(i - 1)][::-1] + above + [max(top, first - 1)]
        best = max(headers, key=lambda i: self._count_names(rows[i]))
        if self.options.header is not False and self._count_names(rows[best]):
            return best
        return next((i for i in above if not self._is_title(i)), first)

    def _is_title(self, position: int) -> bool:
        """Say whether a line is no part of the table. One of another length that touches the table may be."""
        row, below = self.records[position : position + 2]
        if row.length == self.length:
            return self._is_sparse(row) and not self._count(row.cells, Kind.NUMBER)
        if self._is_one_short(row):
            return below.length < self.length or (self._stands_apart(position) and not self.options.header)
        is_lone_word = row.width == 1 and kind_of_cell(row.cells[0]) is Kind.TEXT
        return is_lone_word or below.length != self.length or self._stands_apart(position)

    def _stands_apart(self, position: int) -> bool:
        """Say whether more blank lines follow a row than follow the next one."""
        lines = [record.line for record in self.records[position : position + 3]]
        return len(lines) == 3 and lines[1] - lines[0] > lines[2] - lines[1]

    def _count(self, cells: list[str], *kinds: Kind) -> int:
        """Count the cells of these kinds in the columns that hold numbers."""
        present = ((i, cells[i]) for i in self.numeric if i < len(cells))
        return sum((Kind.NUMBER if i in self.vectors and shape_of(c) else kind_of_cell(c)) in kinds for i, c in present)

    def _count_names(self, row: Record) -> int:
        """Count the columns of numbers that a row names, or return 0 if it is no header of words."""
        cells = self.names(row, row.cells)
        extra = len(row.cells) - len(cells)
        names = self._count(cells, Kind.TEXT, Kind.FLAG, Kind.NUMBER) + int(0 in self.numeric and not cells[0])
        fits = extra >= 0 and row.length >= self.width and row.width - extra <= self.length
        has_words = self._count(cells, Kind.TEXT, Kind.FLAG) and not self._is_data(row._replace(cells=cells))
        return names if fits and has_words and 2 * names >= len(self.numeric) else 0

    def _is_sparse(self, row: Record) -> bool:
        return 2 * sum(bool(row.cells[i]) for i in self.used if i < row.length) <= len(self.used)

    def _is_data(self, row: Record) -> bool:
        fits = row.length >= self.width and not self._is_one_short(row)
        filled = not self._is_sparse(row) or (len(self.used) == 2 and not row.cells[0])
        return fits and filled and 2 * self._count(row.cells, Kind.NUMBER) >= max(1, len(self.numeric))

    def _is_one_short(self, row: Record) -> bool:
        """Say whether a row lacks the header of the row names, as R's write.table does."""
        return row.length == self.length - 1 and row.width < self.width

    def _starts_with_header(self) -> bool:
        """Judge the first row. One of the wrong length is left among the data, whose check names it."""
        first, *below = self.data
        self._check_further_headers(first, below)
        if self._is_one_short(first):
            has_names = _are_row_names(below, ",") and (self.length > 2 or 0 not in self.numeric)
            if is_header := bool(self.options.header or has_names):
                self.notes.append("The header is one name short, so the first column is taken as row names.")
            return is_header
        fits = first.length >= self.width
        if (self.options.header and fits) or not self.numeric or self._count_names(first):
            return True
        if is_header := bool(below and fits and self._is_header_of_numbers(first, below)):
            self.notes.append(f"Took {self.place(first.line)} as the header (--no-header overrides).")
        else:
            self.notes.append(
                f"No header found at line {first.line}: the columns are numbered from 1 (--header overrides)."
            )
        return is_header

    def _is_header_of_numbers(self, first: Record, below: list[Record]) -> bool:
        """Say yes if a row is made as headers are and is unlike the samples too. Any one sign is asked about."""
        if is_placeholder(first.cells[0]) and _are_row_names(below):
            return True
        values = self._rough_values([first, *below])
        signs = _signs(values[0], values[1:])
        named = [first.cells[i] for i in self.numeric if i not in self.vectors]
        has_words = any(kind_of_cell(cell) is not Kind.EMPTY and not is_number(cell) for cell in named)
        if (signs.years or signs.even or has_words) and signs.votes + has_words > 1 and not signs.continues:
            return True
        # A table that names its rows nearly always names its columns.
        names_rows = self.used[0] not in self.numeric
        if signs.is_doubtful or has_words or (names_rows and signs.rises):
            raise InputError(
                f"Cannot tell whether {self.place(first.line)} is a header or data: {listed(first.cells, 8)}. "
                f"Say which with --header or --no-header, or pass over it with --skip-rows {first.line}."
            )
        return False

    def _check_further_headers(self, first: Record, below: list[Record]) -> None:
        """Ask about more lines of a header. They are set against the rest together, since each could hide the other.

        They are rare, so they take two signs. One is enough under the names of groups, which are repeated or left out.
        """
        names = [first.cells[i] for i in self.numeric if i < first.length]
        has_groups = self._count(first.cells, Kind.TEXT) and (len(set(names)) < len(names) or "" in names[1:])
        values = self._rough_values(below)
        for count in range(min(_MOST_HEADER_LINES, len(values) - 1), 0, -1):
            signs = [_signs(row, values[count:]) for row in values[:count]]
            is_axis = signs[-1].is_axis or (has_groups and count == 1 and signs[-1].is_doubtful)
            if is_axis and all(one.is_doubtful for one in signs):
                message = (
                    f"The header seems to go on at {self.place(below[0].line)}: {listed(below[0].cells, 5)}. Give "
                    f"--skip-rows {below[count - 1].line - 1} --header to take the names from its last line"
                )
                if self.options.header is None:
                    raise InputError(
                        f"{message}. If it is data, say with --header or --no-header what the line above is."
                    )
                self.notes.append(f"{message}.")
                return

    def _rough_values(self, records: Sequence[Record]) -> Array:
        """Return the rows' numbers, well enough to compare them before the decimal mark is known."""
        columns = self.numeric[:_COLUMNS_COMPARED]
        cells = [row.cells[i].replace(",", ".") if i < row.length else "" for row in records for i in columns]
        return Notation().parse_all(cells).reshape(len(records), len(columns))


class _Signs(NamedTuple):
    """How a row of numbers is like a header. The first six hold only if no row below is so too."""

    years: bool = False
    even: bool = False  # it goes in equal steps
    ordered: bool = False  # it is sorted, and not even
    whole: bool = False
    apart: bool = False  # most of its values are further from their column than the column is long
    striking: bool = False  # so long an order is no accident
    # Weaker signs, which hold unless most rows below are so too.
    may_count: bool = False  # it may be years, or count the columns
    rises: bool = False  # it holds rising whole numbers
    # Signs for or against.
    remote: bool = False  # it is sorted and apart, by a factor of ten
    continues: bool = False  # it begins the equal steps of a column, as a time of 0 does
    width: int = 0

    @property
    def votes(self) -> int:
        return sum(self[:6])

    @property
    def is_doubtful(self) -> bool:
        return self.votes > 0 or self.may_count

    @property
    def is_axis(self) -> bool:
        is_in_order = self.even or self.ordered
        return self.width > 1 and (self.years or self.remote or (is_in_order and self.votes > 1))


@np.errstate(all="ignore")
def _signs(row: Array, below: Array) -> _Signs:
    rows = np.vstack([row, below])[:, np.isfinite(row)]
    row, below, width = rows[0], rows[1:], rows.shape[1]
    if not width:
        return _Signs()
    # Each test is written so that a gap passes it.
    steps = np.diff(rows)
    whole = ~(rows % 1 > 0).any(axis=1)
    years: Array = whole & ~((rows < _YEARS[0]) | (rows > _YEARS[1])).any(axis=1)
    is_sorted: Array = ~(steps < 0).any(axis=1) | ~(steps > 0).any(axis=1)
    rises = whole & ~(steps <= 0).any(axis=1)
    even: Array = (
        np.isclose(steps, steps[:, :1], rtol=1e-9, atol=0).all(axis=1) if width > 2 else (steps == 1).all(axis=1)
    )
    counts = even[0] and row[0] in (0, 1) and (steps[0] == 1).all()

    def alone(holds: Array) -> bool:
        return bool(holds[0] and not holds[1:].any())

    def rare(holds: Array) -> bool:
        return bool(holds[0] and holds[1:].mean() < 0.5)

    if len(set(row)) < width:  # only years are repeated in a header, under the names of groups
        return _Signs(years=alone(years), width=width)
    low, high = np.fmin.reduce(below), np.fmax.reduce(below)
    is_many = len(below) >= _FEW_ROWS
    apart = is_many and ((row < 2 * low - high) | (row > 2 * high - low)).mean() > 0.5
    sizes = np.fmax(-low, high)
    is_even = alone(even) and (width > 2 or counts or years[0])
    ordered = alone(is_sorted) and not is_even and (is_many or math.factorial(width) > _ODDS)
    odds = float(len(np.unique(rows))) ** (width - 2) if is_even else math.factorial(width)
    gaps = np.diff(rows[:_FEW_ROWS], axis=0)
    return _Signs(
        years=alone(years),
        even=is_even,
        ordered=ordered,
        whole=alone(whole) and (width > 2 or is_many or counts or years[0]),
        apart=bool(apart),
        striking=odds > _ODDS and (is_even or ordered or alone(years & is_sorted)),
        may_count=rare(years) or (counts and rare(even)),
        rises=width > 1 and rare(rises),
        remote=bool(is_sorted[0] and ((abs(row) > 10 * sizes) & (sizes > 0)).mean() > 0.5),
        continues=is_many and bool((np.isclose(gaps, gaps[0]) & (gaps != 0)).all(axis=0).any()),
        width=width,
    )


def _is_comment(row: Record) -> bool:
    return row.cells[0].startswith("#") and kind_of_cell(row.cells[0]) is Kind.TEXT  # unlike #N/A


def _are_row_names(records: list[Record], marks: str = "") -> bool:
    """Say whether the first column holds words, or digits that all differ and have at most these marks among them."""
    cells = [record.cells[0] for record in records]
    keys = {cell for cell in cells if cell.replace(marks, "").isdigit()}
    return len(keys) == len(cells) or kind_of_column(cells) is Kind.TEXT


@dataclass(frozen=True)
class _Suspect:
    """A row that may sum up others."""

    line: int
    labels: list[str]
    values: Array
    run: int  # of the plain rows above it

    @property
    def statistic(self) -> str | None:
        """The key of _STATISTICS that its labels name."""
        named = (key for key, words in _STATISTICS.items() if re.search(words, "\n".join(self.labels), re.I | re.M))
        return next(named, None)


class Summaries:
    """Finds totals, subtotals, means and the like as the rows go by. As samples they would dominate a fit.

    Rows that are named so, or have no name, part the others into runs. They are summaries if most of those with
    their kind of name hold that statistic of the whole table or of a run beside them, or if they stand at an end of
    the table under a name such as Total. The first and the last row may be summaries under any name.
    """

    def __init__(self, n_features: int) -> None:
        width = min(n_features, _COLUMNS_SUMMED)
        self.runs = [np.zeros((3, width))]  # for each column: the count, the sum and the sum of squares
        self.low = np.full(width, np.inf)
        self.high = np.full(width, -np.inf)
        self.named: list[_Suspect] = []
        self.ends: list[_Suspect] = []

    @np.errstate(all="ignore")
    def add(self, batch: Batch, lines: Array, named_rows: Array) -> None:
        """Take the next rows, of which those in `named_rows` match SUMMARY_LABEL or have only empty labels."""
        values = np.asfortranarray(batch.values[:, : len(self.low)])

        def suspect(row: int) -> _Suspect:
            labels = [texts[row] for texts in batch.labels.values()]
            return _Suspect(int(lines[row]), labels, values[row].copy(), len(self.runs) - 1)

        first = self.ends[0] if self.ends else suspect(0)
        start = 0
        for row in named_rows[: _MOST_NAMED_ROWS - len(self.named)].tolist():
            self._add_plain(values[start:row])
            self.named.append(suspect(row))
            self.runs.append(np.zeros_like(self.runs[0]))
            start = row + 1
        self._add_plain(values[start:])
        self.ends = [first, suspect(len(values) - 1)]

    def _add_plain(self, values: Array) -> None:
        if len(values):
            self.low = np.fmin(self.low, np.fmin.reduce(values))
            self.high = np.fmax(self.high, np.fmax.reduce(values))
            counts = np.full(len(self.low), len(values))
            if np.isnan(values.sum()):
                counts, values = counts - np.isnan(values).sum(axis=0), np.nan_to_num(values)
            self.runs[-1] += [counts, values.sum(axis=0), np.einsum("ij,ij->j", values, values)]

    @np.errstate(all="ignore")
    def found(self, left_out: Collection[str | int]) -> list[tuple[int, str]]:
        """Return the line and the name of each summary, but for those whose name is left out anyway."""
        table = np.sum(self.runs, axis=0)
        if not self.ends or table[0].max() < 2:
            return []
        rows = [row for row in self.ends if self._is_summary_at_end(row, table)]
        for statistic in (*_STATISTICS, None):
            alike = [row for row in self.named if row.statistic == statistic]
            holding = [row for row in alike if self._holds(row, statistic, table)]
            rows += holding if 2 * len(holding) >= len(alike) else []
        filled = np.flatnonzero([run[0].any() for run in self.runs])
        at_ends = [row for row in (*self.named, *self.ends) if not filled[0] <= row.run < filled[-1]]
        at_ends = [row for row in at_ends if row.statistic]
        uses = Counter(label for row in self.named for label in row.labels)  # a category is used for several rows
        if any(_SURELY_SUMMARY.fullmatch(label) and uses[label] <= 1 for row in at_ends for label in row.labels):
            rows += at_ends
        kept = (row for row in rows if not any(label in left_out for label in row.labels))
        return sorted({(row.line, " ".join(filter(None, row.labels))) for row in kept})

    def _holds(self, row: _Suspect, statistic: str | None, table: Array) -> bool:
        """Say whether a row's values are that statistic of the table, or of a run beside it."""
        for rows in (table, *self.runs[row.run : row.run + 2]):
            count, sums, spread = rows[0], rows[1], _spread(rows)
            # The margins allow for rounding.
            if statistic == "spread":
                is_near = np.isclose(row.values, [spread, spread / np.sqrt(count), spread**2], rtol=0.1, atol=0)
            elif statistic == "rank":
                is_near = row.values == [self.low, self.high]
            else:
                is_near = abs(row.values - [sums, sums / count]) <= [abs(sums) / 100, _spread(table) / 20]
            telling = is_near[:, (abs(row.values) > 0) & (count > 1)]
            # A row of totals may hold the means of some columns, and other things still.
            if statistic in ("total", "mean") and telling.size and telling.any(axis=0).mean() >= 0.5:
                return True
            if telling.shape[1] > 1 and telling.all(axis=1).any():
                return True
        return False

    def _is_summary_at_end(self, row: _Suspect, table: Array) -> bool:
        """Say whether a plain row, which the sums include, is very nearly the total or the mean of the others."""
        count, sums = table[:2]
        if np.count_nonzero(row.values) < 2 or count.max() < _FEW_ROWS:
            return False
        is_mean = abs(row.values - sums / count) < _spread(table) / 100
        is_total = np.isclose(row.values, sums - row.values, rtol=1e-3, atol=0)
        return bool(is_total.all() or (is_mean.all() and (row.values % 1).any() and not any(row.labels)))


def _spread(moments: Array) -> Array:
    count, sums, squares = moments
    return np.sqrt((squares - sums**2 / count) / (count - 1))
