"""One sheet of an Excel workbook."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from gpu_pca.errors import InputError, require
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.tables.cells import UNCALCULATED, is_number, listed, quoted
from gpu_pca.io.tables.grid import GridSource
from gpu_pca.io.tables.rows import BYTES_PER_CELL, CELLS_AT_ONCE, Record, Rows
from gpu_pca.sizes import MIB

# calamine holds a whole sheet, as a rectangle that reaches to its furthest value.
MAX_CELLS = 50_000_000
MAX_UNPACKED_BYTES = 2048 * MIB
_LOADED_BYTES_PER_CELL = 112
_CELL_WITH_VALUE = re.compile(rb'c r="([A-Z]{1,3})(\d{1,9})"[^>/]{0,200}>(?!</)')
# calamine gives errors such as #N/A, and formulas that were never calculated, as empty cells. They are made text.
_ERROR_TYPE = re.compile(rb""" t=["']e["'](?=[^<>]{0,200}>)""")
_NO_RESULT = re.compile(rb'<c (r="\w+")(?![^>]*t="str")[^>]*><f(?:[^<]*</f>|[^<]*/>)(?:<v ?/>|<v></v>)?</c>')


class SheetSource(GridSource):
    line_word = "row"

    def __init__(self, path: Location, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.calamine = require("python_calamine", "excel", f"Reading {path}")
        with reading(self.name):
            self.hides_values = False
            text_bytes = self._check_size()
            with self._workbook() as workbook:
                sheet = self._choose_sheet(workbook)
                if len(workbook.sheet_names) > 1:
                    self.amend(name=f"sheet {quoted(sheet.name)} of {path}")
        self.sheet_name = sheet.name
        records = self._records(sheet, (options.skip_rows or 0) + 1)
        head: list[Record] = []
        wanted = min(1000, max(60, CELLS_AT_ONCE // max(1, sheet.width)))
        while wanted and (record := next(records, None)):
            # One blank row is enough to be named, and a sheet may have a million.
            if any(record.cells) or (head and any(head[-1].cells)):
                head.append(record)
                wanted -= any(record.cells)
        count = self.study(Rows.of(head), None)
        self.amend(n_rows=None if wanted == 0 else count, guessed_rows=sheet.height)
        loaded = _LOADED_BYTES_PER_CELL * sheet.height * sheet.width + 2 * text_bytes + 4 * MIB
        self.amend(read_overhead=loaded + BYTES_PER_CELL * (CELLS_AT_ONCE + sheet.width))

    def pieces(self) -> Iterator[Rows]:
        with reading(self.name), self._workbook() as workbook:
            sheet = workbook.get_sheet_by_name(self.sheet_name)
        records = self._records(sheet, self.first_line)
        while piece := list(islice(records, max(1, CELLS_AT_ONCE // sheet.width))):
            yield Rows.of(piece)

    def _workbook(self) -> Any:
        # calamine takes only paths that are valid Unicode, with a suffix in lower case.
        with self.path.open("rb") as file:
            return self.calamine.CalamineWorkbook.from_filelike(
                _with_errors_as_text(file) if self.hides_values else file
            )

    def _check_size(self) -> int:
        """Refuse what calamine would run out of memory on. Returns the size of the workbook's texts."""
        with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise InputError(f"{self.name} unpacks to more than the limit of 2 GiB. Save the sheet as CSV.")
            for member in members:
                if "worksheets/" in member.filename:
                    with archive.open(member) as xml:
                        self._check_extent(xml)
        return sum(member.file_size for member in members if "sharedStrings" in member.filename)

    def _check_extent(self, xml: Any) -> None:
        """The size that a sheet declares is often wrong, so its cells' addresses are scanned."""
        letters, height = {b"A"}, 0
        for text in _whole_cells(xml):
            self.hides_values = self.hides_values or _errors_as_text(text) != text
            if addresses := _CELL_WITH_VALUE.findall(text):
                columns, rows = zip(*addresses, strict=True)
                letters.update(columns)
                height = max(height, *map(int, set(rows)))
            last = max(letters, key=lambda name: (len(name), name))
            width = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(last)))
            if width * height > MAX_CELLS:
                raise InputError(
                    f"A sheet of {self.name} reaches to column {last.decode()} and row {height}, "
                    f"past the limit of {MAX_CELLS:,} cells. "
                    "Delete stray cells far from the table, or save it as CSV."
                )

    def _choose_sheet(self, workbook: Any) -> Any:
        wanted, names = self.schema.options.dataset, workbook.sheet_names
        if wanted is not None:
            if wanted not in names:
                raise InputError(f"{self.name} has no sheet {quoted(wanted)}. Its sheets are: {listed(names)}.")
            return workbook.get_sheet_by_name(wanted)
        visible = [s.name for s in workbook.sheets_metadata if s.visible == self.calamine.SheetVisibleEnum.Visible]
        if not visible:
            raise InputError(f"{self.name} has only hidden sheets: {listed(names)}. Choose one with --dataset.")
        tables = [name for name in visible if len(visible) == 1 or self._has_numbers(workbook, name)]
        if len(tables) != 1:
            raise InputError(f"{self.name} has several sheets: {listed(tables or visible)}. Choose one with --dataset.")
        if others := [name for name in names if name not in tables]:
            self.add_notes(f"Sheets passed over, as hidden or without numbers: {listed(others)}.")
        return workbook.get_sheet_by_name(tables[0])

    def _has_numbers(self, workbook: Any, name: str) -> bool:
        """In two rows at least: a page of notes may hold a year or a version."""
        records = islice(self._records(workbook.get_sheet_by_name(name), 1), 1000)
        with_numbers = (record for record in records if any(map(is_number, record.cells)))
        return len(list(islice(with_numbers, 2))) == 2

    def _records(self, sheet: Any, first_line: int) -> Iterator[Record]:
        rows = enumerate(sheet.iter_rows() if sheet.height else (), 1)
        for line, row in islice(rows, first_line - 1, None):
            yield Record(line, [self._text(value) for value in row])

    def _text(self, value: object) -> str:
        """Numbers are written out exactly, with the decimal mark of any that were typed as text."""
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", self.schema.options.decimal or ".")
        return str(value).strip()


def _whole_cells(xml: IO[bytes]) -> Iterator[bytes]:
    """A sheet's XML in pieces, each cut where a cell begins."""
    rest = b""
    while piece := xml.read(MIB):
        cut = max(piece.rfind(b"<c "), piece.rfind(b"<x:c "))
        cut = len(piece) if cut < 0 else cut
        yield rest + piece[:cut]
        rest = piece[cut:]
    yield rest


def _errors_as_text(xml: bytes) -> bytes:
    if b"<f" in xml:
        xml = _NO_RESULT.sub(rb'<c \1 t="str"><v>%s</v></c>' % UNCALCULATED.encode(), xml)
    return _ERROR_TYPE.sub(b' t="str"', xml)


def _with_errors_as_text(file: IO[bytes]) -> IO[bytes]:
    copy = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        for name in (name for name in source.namelist() if name.endswith((".xml", ".rels"))):
            with source.open(name) as xml, target.open(name, "w", force_zip64=True) as changed:
                changed.writelines(
                    map(_errors_as_text, _whole_cells(xml)) if "worksheets/" in name else _whole_cells(xml)
                )
    copy.seek(0)
    return copy
