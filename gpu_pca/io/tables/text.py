"""CSV and other delimited text, split by Arrow's parser on several threads."""

import copy
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gpu_pca.errors import InputError
from gpu_pca.io.arrow_buffers import POOL, to_numpy
from gpu_pca.io.fetch.streams import COMPRESSIONS, open_decompressed
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.tables.cells import NUMPY_SCALAR, is_number, quoted, spellings
from gpu_pca.io.tables.converter import BYTES_PER_CELL, CELLS_AT_ONCE, USUAL_GAPS
from gpu_pca.io.tables.layout import CELLS_KEPT, is_closing_marker, usual_length
from gpu_pca.io.tables.untyped import CellRows, Samples, UntypedSource
from gpu_pca.prefetch import prefetch
from gpu_pca.sizes import MIB

MAX_COLUMNS = 2_000_000
MAX_LINE = 32 * MIB  # characters
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# A tie goes to the earlier one, as commas and spaces also occur inside values.
_DELIMITERS = "\t;|, "
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[^\S\n]*$', re.IGNORECASE | re.MULTILINE)
_LIST_OF_NUMBERS = re.compile(r"[\[{(]\s*[-+]?\.?\d[-+.\deE]*+[,\s]++[-+.\d][-+.,\d\seEnaif]*+(?:[]})]|\Z)")
# A class, and then pairs such as 3:0.5, as LIBSVM and Vowpal Wabbit write them. 12:30 is a time of day.
_PAIRS = re.compile(r"[-+.,\d]*(?:\s+\|\w*)?(?:\s+\w+:[-+.\deE]+)+\s*(?:#.*)?")
_TIMES = re.compile(r"\S*(?:\s+\d\d?:[0-5]\d)+\s*")
_TWO_LINES = re.compile(r"(.*)\n\s*(.*)")
_END_OF_ROW = b"\r\0\r"
_UNUSED_DELIMITER = "\x1f"
_USUAL_COMPRESSION = 2.5
# Arrow's typed columns are twice as fast as one array of cells, but each costs as much as 100 of its cells.
_LEAST_TYPED_ROWS = 150
# While a piece of the file is parsed: the copies of its text, and the offsets, positions and numbers of its cells.
_BYTES_PER_CHARACTER = 8
_BYTES_PER_ARROW_CELL = 40
_BYTES_PER_LABEL = 100
_BYTES_PER_NAME = 150
# Pieces are parsed side by side while they take no more than this, unless a job has more room.
_PARSING_BYTES = 32 * MIB
_MOST_PARSING_THREADS = 8  # more would wait for the one that reads


class _Piece(NamedTuple):
    """Whole lines, each of which ends in \\n."""

    text: str
    first_line: int
    n_lines: int


class TextSource(UntypedSource):
    def __init__(self, path: Location, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.encoding = options.encoding or self._find_encoding()
        with self._lines(skip=options.skip_rows or 0) as lines:
            head = lines.head()
            if declared := _SEPARATOR_LINE.match(head.text):
                head = head._replace(text=head.text[declared.end() :])
            self.delimiter = self._choose_delimiter(head.text, declared and declared[1])
            first_rows = CellRows.joined(list(self._rows(head, lines.pieces(0))))
            characters = len(head.text)
            has_more = bool(lines.read().text)
        del head
        count = self.study(first_rows, self.delimiter)

        size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)
        size /= 2 if "16" in self.encoding else 1
        row_length = characters / count
        is_plain = not (self.converter.shapes or self.converter.flags or self.converter.notation.grouped)
        self.is_typed = is_plain and _LEAST_TYPED_ROWS * row_length < MIB
        self.step = MIB if self.is_typed else MIB // 2  # the characters parsed at a time
        step_rows = min(self.step, 2 * size) / row_length + 1
        row_bytes = _BYTES_PER_CHARACTER * row_length + _BYTES_PER_ARROW_CELL * (self.width + 1)
        self.piece_bytes = step_rows * (row_bytes + _BYTES_PER_LABEL * (1 + len(self.schema.label_names)))
        self.python_bytes = BYTES_PER_CELL * min(CELLS_AT_ONCE, step_rows * self.width) + _BYTES_PER_NAME * self.width
        self.n_pieces = size / self.step
        self.amend(n_rows=None if has_more else count, guessed_rows=max(count, round(size / row_length)))
        self._parse_within(_PARSING_BYTES)

    def _parse_within(self, memory: float) -> None:
        threads = int(min(pa.cpu_count(), memory / self.piece_bytes, self.n_pieces))
        self.threads = threads if threads > 1 else 0
        self.amend(read_overhead=int(max(1, threads) * self.piece_bytes + self.python_bytes))

    def for_tasks(self, client: Any, decoder_bytes: int) -> "TextSource":
        """Parse more pieces side by side, if there is room."""
        roomy = copy.copy(self)
        roomy._parse_within(min(decoder_bytes / 2, _MOST_PARSING_THREADS * self.piece_bytes))
        return roomy if client is None and roomy.threads > self.threads else self

    def _find_encoding(self) -> str:
        with open_decompressed(self.path) as file:
            encoding = chardet.detect(file.read(MIB), max_bytes=MIB, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError(f"{self.name} does not seem to be text. If it is, name its encoding with --encoding.")
        if "1252" in encoding:
            self.add_notes(f"Read the text as {encoding}. If names look wrong, give --encoding.")
        return "utf-8" if encoding == "ascii" else encoding

    @contextmanager
    def _lines(self, skip: int) -> Iterator["_Lines"]:
        with open_decompressed(self.path) as file:
            try:
                lines = _Lines(io.TextIOWrapper(file, self.encoding), self.name)
                while lines.count < skip and lines.read().text:
                    pass
                yield lines
            except (UnicodeError, LookupError) as error:
                raise InputError(
                    f"{self.name} cannot be read as {self.encoding} text throughout. Name its encoding with "
                    "--encoding: utf-8, utf-16, cp1252 for Western Windows, cp932 for Japanese, gbk for Chinese."
                ) from error

    def _choose_delimiter(self, head: str, declared: str | None) -> str:
        options = self.options
        lines = [line for line in head.split("\n") if line.strip()]
        starts = [line[:200].rpartition(" ")[0] if len(line) > 200 else line for line in lines]
        if 2 * sum(bool(_PAIRS.fullmatch(line) and not _TIMES.fullmatch(line)) for line in starts) > len(lines) // 2:
            raise InputError(
                f"{self.name} holds pairs of an index and a value, as LIBSVM files do, and is no table. Convert it: "
                "scipy.sparse.save_npz('rows.npz', sklearn.datasets.load_svmlight_file(path)[0])."
            )
        given = options.delimiter or declared or _find_delimiter(head, options.decimal)
        delimiter = _DELIMITER_NAMES.get(given.lower(), given)
        if len(delimiter) != 1 or delimiter in '"\r\n\0':
            raise InputError(f"--delimiter {given!r} cannot separate fields. Give one character, tab or space.")
        if any(line.count(delimiter) >= MAX_COLUMNS for line in lines):
            raise InputError(f"{self.name} has more than the limit of {MAX_COLUMNS:,} columns. Save it as .npy.")
        return delimiter

    def pieces(self) -> Iterator[CellRows | Samples]:
        with self._lines(skip=self.first_line - 1) as lines:
            parsed = prefetch(lambda piece: (piece, self._samples(piece)), lines.pieces(self.step), self.threads)
            for piece, samples in parsed:
                if samples:
                    yield samples
                else:
                    yield from self._rows(piece, (following for following, _ in parsed))

    def _samples(self, piece: _Piece) -> Samples | None:
        """Convert a piece in which each line is a sample with no fault. Others depend on the pieces around them."""
        try:
            if self.is_typed and self.delimiter.isascii() and (samples := self._typed(piece)):
                return samples
            rows = _split(piece, self.delimiter)
            if len(rows) != piece.n_lines or is_closing_marker(rows.texts(-1, CELLS_KEPT)):
                return None
            widths = rows.filled_widths()
            is_whole = (rows.stops - rows.starts >= self.width) & (widths > 0) & (widths <= self.width)
            return self.convert(rows, self.converter) if is_whole.all() else None
        except InputError:
            return None

    def _typed(self, piece: _Piece) -> Samples | None:
        """Have Arrow parse the numbers too, or return None if it meets anything but plain numbers and usual gaps."""
        text, features = _unpadded(piece.text, self.delimiter), self.columns.features
        if "\0" in text or (
            self.delimiter == " " and (text[0] == " " or any(pad in text for pad in ("  ", "\n ", " \n")))
        ):
            return None
        # Columns past the width, and blank ones, may hold nothing.
        types = [pa.string()] * self.width + [pa.null()] * (self.length - self.width)
        for columns, kind in ((self.blank_columns, pa.null()), (features, pa.float64())):
            for i in columns:
                types[i] = kind
        names = list(map(str, range(len(types))))
        try:
            table = csv.read_csv(
                pa.BufferReader(data := text.encode()),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                csv.ParseOptions(delimiter=self.delimiter),
                csv.ConvertOptions(
                    column_types=dict(zip(names, types, strict=True)),
                    null_values=USUAL_GAPS if self.length == self.width else [""],
                    decimal_point=self.converter.notation.decimal,
                ),
                memory_pool=POOL,
            )
        except pa.ArrowInvalid:
            return None
        # A quote that is still open at the end would hold a line end.
        if len(table) != piece.n_lines or text.count('"', text.rfind("\n", 0, -1) + 1) % 2:
            return None
        (rows,) = table.combine_chunks(POOL).to_batches()
        values = np.asarray(rows.select(features).to_tensor(null_to_nan=True, row_major=False, memory_pool=POOL))
        is_number = np.isfinite(values)
        if not is_number.all() and not (self.converter.gaps and is_number.any(1).all() and not np.isinf(values).any()):
            return None
        labels = [rows[i].cast(pa.string()) for i in self.columns.labels.values()]
        if any(texts.null_count for texts in labels):
            labels = [texts.fill_null("") for texts in labels]
        stripped = [pc.utf8_trim_whitespace(texts, memory_pool=POOL) for texts in labels]
        return self.labelled(values, stripped, piece.first_line + np.arange(piece.n_lines))

    def _rows(self, piece: _Piece, following: Iterator[_Piece]) -> Iterator[CellRows]:
        """Split a piece, and those of the following ones that an open quote runs into."""
        delimiter = self.delimiter
        if len(rows := _split(piece, delimiter)) == piece.n_lines:
            yield rows
            return
        separator = rf"\n{re.escape(delimiter)}"
        field_in_quotes = re.compile(
            rf'"(?<![^{separator}]")[^"]*(?:""[^"]*)*(?P<closed>"(?P<at_end> *(?=[{separator}]))?)?'
        )
        text, first_line = _unpadded(piece.text, delimiter), piece.first_line
        position = row_start = 0
        quoting = True
        while field := field_in_quotes.search(text, position):
            row_start = text.rfind("\n", position, field.start()) + 1 or row_start
            may_close = not field["closed"] and len(field[0]) < MAX_LINE and not _joins_rows(field, delimiter)
            if may_close and (more := next(following, None)):
                # The rows before it go ahead, or the text would grow for as long as pieces end within quotes.
                yield _split(_Piece(text[:row_start], first_line, 0), delimiter)
                first_line += text.count("\n", 0, row_start)
                text = text[row_start:] + _unpadded(more.text, delimiter)
                position = row_start = 0
                continue
            if "\n" in field[0] and (field["at_end"] is None or _joins_rows(field, delimiter)):
                if delimiter.isspace():  # word vectors and much TSV have no quoting, so a quote is text there
                    quoting = False
                    break
                line = first_line + text.count("\n", 0, field.start())
                raise InputError(
                    f"The quotes that open at line {line} of {self.name} do not close within that row. The file may "
                    'be cut short; otherwise remove the quote, or put the value in quotes and write its own as "".'
                )
            position = field.end()
        yield _split(_Piece(text, first_line, 0), delimiter, quoting)


class _Lines:
    """The lines of a text, counted, and none longer than the limit."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file = file
        self.name = name
        self.count = 0

    def read(self, characters: int = 0) -> _Piece:
        """Read whole lines of a little more than this length."""
        text, rest = self.file.read(characters), self.file.readline(MAX_LINE + 1)
        if len(rest) > MAX_LINE:
            line = self.count + text.count("\n") + 1
            raise InputError(
                f"Line {line} of {self.name} is longer than the limit of {MAX_LINE:,} characters. "
                "If it is a table at all, save it as .npy or Parquet."
            )
        text += rest
        if text and not text.endswith("\n"):
            text += "\n"
        piece = _Piece(text, self.count + 1, text.count("\n"))
        self.count += piece.n_lines
        return piece

    def head(self) -> _Piece:
        """Read the lines from which the layout is worked out: a thousand, or a dozen wide ones, or a few vast ones."""
        first_line, lines, filled, length = self.count + 1, [], 0, 0
        while filled < 1000 and length < MIB // 8 and (line := self.read().text):
            lines.append(line)
            filled += not line.isspace()
            length += len(line)
        longest = max(map(len, lines), default=0)
        lines.append(self.read(min(12 * longest, max(2 * MIB, longest))).text)
        return _Piece("".join(lines), first_line, self.count + 1 - first_line)

    def pieces(self, characters: int) -> Iterator[_Piece]:
        """Yield pieces of this length. With 0 they start at a line and double, for the search of a closing quote."""
        length = 0
        while (piece := self.read(characters or min(length, MIB))).text:
            length += len(piece.text)
            yield piece


def _split(piece: _Piece, delimiter: str, quoting: bool = True) -> CellRows:
    """Split lines into cells. A row whose quote never closes is not returned.

    Arrow wants rows of one length, and its cost for each column far outweighs the parsing of a wide table.
    So it is given one cell to a line, with a NUL cell before and after each row.
    """
    flat = _unpadded(piece.text, delimiter).replace("\0", "\N{REPLACEMENT CHARACTER}").replace(delimiter, "\r")
    data = b"\0\r" + flat.replace(_UNUSED_DELIMITER, " ").encode().replace(b"\n", _END_OF_ROW)
    del flat
    cells = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=["cell"], use_threads=False, block_size=min(len(data), MAX_LINE) + MIB),
        csv.ParseOptions(
            delimiter=_UNUSED_DELIMITER,
            quote_char=quoting and '"',
            newlines_in_values=True,
            ignore_empty_lines=delimiter == " ",
        ),
        csv.ConvertOptions(column_types={"cell": pa.string()}),
        memory_pool=POOL,
    )["cell"]
    del data
    cells = cells.chunk(0) if cells.num_chunks == 1 else pa.concat_arrays(cells.chunks, POOL)
    bounds = to_numpy(pc.indices_nonzero(pc.starts_with(cells, "\0"), memory_pool=POOL)).astype(np.int64)
    lines = piece.first_line + np.arange(len(bounds) - 1)
    if '"' in piece.text and pc.any(pc.match_substring(cells, "\r")).as_py():
        # Quoted cells get their separators and line ends back.
        cells = pc.replace_substring(cells, _END_OF_ROW.decode(), "\n", memory_pool=POOL)
        cells = pc.replace_substring(cells, "\r", delimiter, memory_pool=POOL)
        lines += np.cumsum(to_numpy(pc.count_substring(cells, "\n", memory_pool=POOL)))[bounds[:-1]]
    return CellRows(pc.utf8_trim_whitespace(cells, memory_pool=POOL), bounds[:-1] + 1, bounds[1:], lines)


def _unpadded(text: str, delimiter: str) -> str:
    """Remove the spaces before opening quotes, which would make them text."""
    if delimiter == " " or '"' not in text or ' "' not in text:
        return text
    return re.sub(rf'([\n{re.escape(delimiter)}]) +"(?!"[^\n{re.escape(delimiter)}])', r'\1"', text.lstrip(" "))


def _joins_rows(field: re.Match[str], delimiter: str) -> bool:
    """Say whether the line on which a quote opens, and the next, are each a row: as long, with numbers alike."""
    lines = _TWO_LINES.match(field.string, field.string.rfind("\n", 0, field.start()) + 1)
    assert lines
    above, below = (line.split(None if delimiter == " " else delimiter) for line in lines.groups())
    if len(above) != len(below):
        return False
    pairs = list(zip(above, below, strict=True))
    # A value of two lines that holds separators can give them the same length, but then it ends in another column.
    ends_elsewhere = any('"' not in a and b.count('"') % 2 and b.endswith('"') for a, b in pairs)
    return not ends_elsewhere and any(is_number(a.strip()) and is_number(b.strip()) for a, b in pairs)


def _find_delimiter(head: str, decimal: str | None) -> str:
    """Find the separator that gives rows of equal length and leaves most numbers whole.

    A quoted value counts as one number, and so does a list of numbers.
    """
    has_brackets = any(bracket in head for bracket in "[{(")
    masked = _LIST_OF_NUMBERS.sub("0.00000000", NUMPY_SCALAR.sub(r"\1", head)) if has_brackets else head
    lines = [line for line in re.sub('"[^"\n]*"', "0", masked).split("\n") if line.strip()]
    sample = lines[-50:]
    scores = {d: _score(sample, d) for d in _DELIMITERS if any(d in line for line in sample)}
    # Spaces also part words, so they only separate what nothing else does, such as "1,5 2,5".
    rivals = [d for d, (in_numbers, even) in scores.items() if d != " " and in_numbers > 0.1 and even >= 0.5]
    has_decimal_commas = rivals == [","] and " " in scores and any(re.search(r",\d+ +[-+]?\d", one) for one in sample)
    # A header without spaces shows the separator even where one cell holds a list of numbers.
    heads = [d for d in scores if " " not in lines[0] and lines[0].count(d) == sample[-1].count(d) > 0]
    if heads or (rivals and not has_decimal_commas):
        scores.pop(" ", None)
    if decimal == "," and '"' not in head.partition("\n")[2]:
        # Commas with no quotes around them can only be the decimal marks.
        scores.pop(",", None)
    delimiter = max(scores, key=scores.__getitem__, default="\t" if masked != head else ";" if decimal == "," else ",")
    # Split, a list would lose its first and last numbers as text.
    bare = masked != head and re.search(r"\[[-+.\d ][-+.,\deE ]*\]", re.sub('"[^"]*(?:"|$)', "", head))
    if bare and delimiter in bare[0]:
        raise InputError(
            f"The list {quoted(bare[0])} holds the table's separator, {delimiter!r}, and has no quotes around it. "
            "Put each list in double quotes, or separate the columns with tabs."
        )
    return delimiter


def _score(lines: list[str], delimiter: str) -> tuple[float, float]:
    """Return the share of digits that lie in numbers, then the share of rows that are equally long."""
    separator = None if delimiter == " " else delimiter
    lengths = [line.count(separator) + 1 if separator else len(line.split()) for line in lines]
    usual = usual_length(lengths[len(lines) // 2 :])
    even = [line for line, length in zip(lines, lengths, strict=True) if length == usual > 1]
    # The start of a long row is enough to judge it by.
    cells = spellings(cell.strip()[:100] for line in even for cell in line.split(separator, 100)[:100])
    digits = {cell: count * sum(map(str.isdigit, cell)) for cell, count in cells.items()}
    share = len(even) / len(lines)
    return share * sum(count for cell, count in digits.items() if is_number(cell)) / max(1, sum(digits.values())), share
