"""CSV and other delimited text."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import chardet
from pyarrow import ArrowInvalid

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.streams import COMPRESSIONS, open_decompressed
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.tables.cells import is_number
from gpu_pca.io.tables.grid import GridSource
from gpu_pca.io.tables.lines import Lines
from gpu_pca.io.tables.rows import BYTES_PER_CELL, CELLS_AT_ONCE, Rows, usual_length
from gpu_pca.io.tables.vectors import masked_lists, refuse_split_lists
from gpu_pca.sizes import MIB

MAX_COLUMNS = 2_000_000
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# A tie goes to the earlier one, as commas and spaces also occur inside values.
_DELIMITERS = "\t;|, "
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\S\n]*$', re.IGNORECASE | re.MULTILINE)
_USUAL_COMPRESSION = 2.5
# While a piece of the file is parsed: the copies of its text, and the offsets, positions and numbers of its cells.
_BYTES_PER_CHARACTER, _BYTES_PER_ARROW_CELL, _BYTES_PER_LABEL = 20, 72, 100


class TextSource(GridSource):
    step = MIB // 2  # the characters parsed at a time

    def __init__(self, path: Location, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.encoding = options.encoding or self._find_encoding()
        with self._lines(skip=options.skip_rows or 0) as lines:
            head, filled = "", 0
            while filled < 1000 and len(head) < MIB // 8 and (line := lines.read()):
                head, filled = head + line, filled + (not line.isspace())
            # A wide table needs a dozen rows more, unless they are vast.
            longest = max(map(len, head.split("\n")))
            head += lines.read(min(12 * longest, max(2 * MIB, 2 * longest)))
            if declared := _SEPARATOR_LINE.match(head):
                head = head[declared.end() :]
            given = options.delimiter or (declared and declared[1]) or _find_delimiter(head, options.decimal)
            self.delimiter = _DELIMITER_NAMES.get(given.lower(), given)
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n\0':
                raise InputError(f"--delimiter {given!r} cannot separate fields. Give one character, tab or space.")
            if any(line.count(self.delimiter) >= MAX_COLUMNS for line in head.split("\n")):
                raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns. Save it as .npy.")
            first_rows, has_more = lines.rows(head, self.delimiter), lines.read()
        count = self.study(first_rows, self.delimiter)
        self.amend(n_rows=None if has_more else count)

        size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)
        size /= 2 if "16" in self.encoding else 1
        self.amend(guessed_rows=max(count, round(count * size / len(head))))
        step_rows = count * min(self.step, 2 * size) / len(head) + 1
        row_bytes = _BYTES_PER_CHARACTER * len(head) / count + _BYTES_PER_ARROW_CELL * (self.width + 1)
        row_bytes += _BYTES_PER_LABEL * (1 + len(self.schema.label_names))
        self.amend(
            read_overhead=int(step_rows * row_bytes + BYTES_PER_CELL * min(CELLS_AT_ONCE, step_rows * self.width))
        )

    def pieces(self) -> Iterator[Rows]:
        with self._lines(skip=self.first_line - 1) as lines:
            while text := lines.read(self.step):
                yield lines.rows(text, self.delimiter)

    def _find_encoding(self) -> str:
        with open_decompressed(self.path) as file:
            encoding = chardet.detect(file.read(MIB), max_bytes=MIB, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError(f"{self.name} does not seem to be text. If it is, name its encoding with --encoding.")
        if "1252" in encoding:
            self.add_notes(f"Read the text as {encoding}. If names look wrong, give --encoding.")
        return encoding

    @contextmanager
    def _lines(self, skip: int) -> Iterator[Lines]:
        """Bytes that the encoding does not know are passed on as they are, and Arrow checks that they are UTF-8."""
        with open_decompressed(self.path) as file:
            try:
                lines = Lines(io.TextIOWrapper(file, self.encoding, "surrogateescape"), self.name)
                while lines.count < skip and lines.read():
                    pass
                yield lines
            except (UnicodeError, LookupError, ArrowInvalid) as error:
                raise InputError(
                    f"{self.name} cannot be read as {self.encoding} text throughout. Name its encoding with "
                    "--encoding: utf-8, utf-16, cp1252 for Western Windows, cp932 for Japanese, gbk for Chinese."
                ) from error


def _find_delimiter(head: str, decimal: str | None) -> str:
    """The separator that gives rows of equal length and leaves most numbers whole. A quoted value counts as one."""
    masked = masked_lists(head)
    lines = [line for line in re.sub('"[^"\n]*"', "0", masked).split("\n") if line.strip()]
    text = "\n".join(sample := lines[-50:])
    scores = {d: _score(sample, d) for d in _DELIMITERS if d in text}
    # Spaces also part words, so they only separate what nothing else does, such as "1,5 2,5".
    rivals = [d for d, (in_numbers, even) in scores.items() if d != " " and in_numbers > 0.1 and even >= 0.5]
    # A header without spaces shows the separator even where one cell holds a list of numbers.
    heads = [d for d in scores if " " not in lines[0] and lines[0].count(d) == sample[-1].count(d) > 0]
    if heads or (rivals and not (rivals == [","] and re.search(r",\d+ +[-+]?\d", text))):
        scores.pop(" ", None)
    if decimal == "," and '"' not in head.partition("\n")[2]:
        # Commas with no quotes around them can only be the decimal marks.
        scores.pop(",", None)
    delimiter = max(scores, key=scores.__getitem__, default="\t" if masked != head else ";" if decimal == "," else ",")
    if masked != head:
        refuse_split_lists(head, delimiter)
    return delimiter


def _score(lines: list[str], delimiter: str) -> tuple[float, float]:
    """The share of digits that lie in numbers, then the share of rows that are equally long."""
    rows = [line.split(None if delimiter == " " else delimiter) for line in lines]
    length = usual_length(map(len, rows[len(rows) // 2 :]))
    even = [row for row in rows if len(row) == length > 1]
    # The start of a long row is enough to judge it by.
    cells = [cell.strip()[:100] for row in even for cell in row[:100]]
    digits = [sum(map(str.isdigit, cell)) for cell in cells]
    in_numbers = sum(count for count, cell in zip(digits, cells, strict=True) if is_number(cell))
    share = len(even) / len(rows)
    return share * in_numbers / max(1, sum(digits)), share
