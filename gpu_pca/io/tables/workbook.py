"""One sheet of an Excel workbook."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import IO, Any
from xml.etree import ElementTree

from gpu_pca.errors import InputError, require
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.tables.cells import UNCALCULATED, is_number, listed, quoted
from gpu_pca.io.tables.converter import BYTES_PER_CELL, CELLS_AT_ONCE
from gpu_pca.io.tables.untyped import CellRows, UntypedSource
from gpu_pca.sizes import MIB

# calamine holds a whole sheet, as a rectangle that reaches to its furthest value.
MAX_CELLS = 50_000_000
MAX_UNPACKED_BYTES = 2048 * MIB
_LOADED_BYTES_PER_CELL = 112
_CELL_WITH_VALUE = re.compile(rb'c r="([A-Z]{1,3})(\d{1,9})"[^>/]{0,200}>(?!</)')
_UNCALCULATED_CELL = re.compile(
    rb'c r="([A-Z]{1,3})(\d{1,9})"(?![^>]*t="str")[^>]*><f(?:[^<]*</f>|[^<]*/>)(?:<v ?/>|<v></v>)?</c>'
)


class SheetSource(UntypedSource):
    line_word = "row"

    def __init__(self, path: Location, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.calamine = require("python_calamine", "excel", f"Reading {path}")
        # calamine gives formulas whose results are not stored as empty cells. By sheet and row, their columns.
        self.uncalculated: dict[str, dict[int, list[int]]] = {}
        with reading(self.name):
            text_bytes = self._check_size()
            with self._workbook() as workbook:
                sheet = self._choose_sheet(workbook)
                if len(workbook.sheet_names) > 1:
                    self.amend(name=f"sheet {quoted(sheet.name)} of {path}")
        self.sheet_name = sheet.name
        records = self._records(sheet, (options.skip_rows or 0) + 1)
        head: list[tuple[int, list[str]]] = []
        wanted = min(1000, max(60, CELLS_AT_ONCE // max(1, sheet.width)))
        while wanted and (row := next(records, None)):
            # One blank row is enough to be named, and a sheet may have a million.
            if any(row[1]) or (head and any(head[-1][1])):
                head.append(row)
                wanted -= any(row[1])
        count = self.study(CellRows.of(head), None)
        self.amend(n_rows=None if wanted == 0 else count, guessed_rows=sheet.height)
        loaded = _LOADED_BYTES_PER_CELL * sheet.height * sheet.width + 2 * text_bytes + 4 * MIB
        self.amend(read_overhead=loaded + BYTES_PER_CELL * (CELLS_AT_ONCE + sheet.width))

    def pieces(self) -> Iterator[CellRows]:
        with reading(self.name), self._workbook() as workbook:
            sheet = _sheet(workbook, self.sheet_name)
        records = self._records(sheet, self.first_line)
        while piece := list(islice(records, max(1, CELLS_AT_ONCE // sheet.width))):
            yield CellRows.of(piece)

    def _workbook(self) -> Any:
        # calamine takes only paths that are valid Unicode, with a suffix in lower case.
        with self.path.open("rb") as file:
            return self.calamine.CalamineWorkbook.from_filelike(file)

    def _check_size(self) -> int:
        """Refuse what calamine would run out of memory on. Returns the size of the workbook's texts."""
        with self.path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise InputError(f"{self.name} unpacks to more than the limit of 2 GiB. Save the sheet as CSV.")
            for member in members:
                if "worksheets/" in member.filename:
                    with archive.open(member) as xml:
                        if formulas := self._scan(xml):
                            self.uncalculated[_sheet_name(archive, member.filename)] = formulas
        return sum(member.file_size for member in members if "sharedStrings" in member.filename)

    def _scan(self, xml: Any) -> dict[int, list[int]]:
        """Check a sheet's size by its cells, as what it declares is often wrong. Returns the uncalculated ones."""
        formulas: dict[int, list[int]] = {}
        letters, height = {b"A"}, 0
        for text in _whole_cells(xml):
            for column, row in _UNCALCULATED_CELL.findall(text) if b"<f" in text else ():
                formulas.setdefault(int(row), []).append(_column_number(column))
            if addresses := _CELL_WITH_VALUE.findall(text):
                columns, rows = zip(*addresses, strict=True)
                letters.update(columns)
                height = max(height, *map(int, set(rows)))
            last = max(letters, key=lambda name: (len(name), name))
            if _column_number(last) * height > MAX_CELLS:
                raise InputError(
                    f"A sheet of {self.name} reaches to column {last.decode()} and row {height}, "
                    f"past the limit of {MAX_CELLS:,} cells. "
                    "Delete stray cells far from the table, or save it as CSV."
                )
        return formulas

    def _choose_sheet(self, workbook: Any) -> Any:
        wanted, names = self.options.dataset, workbook.sheet_names
        if wanted is not None:
            if wanted not in names:
                raise InputError(f"{self.name} has no sheet {quoted(wanted)}. Its sheets are: {listed(names)}.")
            return _sheet(workbook, wanted)
        visible = [s.name for s in workbook.sheets_metadata if s.visible == self.calamine.SheetVisibleEnum.Visible]
        if not visible:
            raise InputError(f"{self.name} has only hidden sheets: {listed(names)}. Choose one with --dataset.")
        tables = [name for name in visible if len(visible) == 1 or self._has_numbers(workbook, name)]
        if len(tables) != 1:
            raise InputError(f"{self.name} has several sheets: {listed(tables or visible)}. Choose one with --dataset.")
        if others := [name for name in names if name not in tables]:
            self.add_notes(f"Sheets passed over, as hidden or without numbers: {listed(others)}.")
        return _sheet(workbook, tables[0])

    def _has_numbers(self, workbook: Any, name: str) -> bool:
        """Say whether a sheet has numbers in two rows at least: a page of notes may hold a year or a version."""
        records = islice(self._records(_sheet(workbook, name), 1), 1000)
        with_numbers = (line for line, cells in records if any(map(is_number, cells)))
        return len(list(islice(with_numbers, 2))) == 2

    def _records(self, sheet: Any, first_line: int) -> Iterator[tuple[int, list[str]]]:
        rows: Iterable[list[object]] = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
        formulas = self.uncalculated.get(sheet.name, {})
        bottom, right = (sheet.end[0] + 1, sheet.end[1] + 1) if sheet.height else (0, 0)
        width = max([right, *map(max, formulas.values())])
        for line, row in islice(
            enumerate(chain(rows, [[]] * (max(formulas, default=0) - bottom)), 1), first_line - 1, None
        ):
            cells = [self._text(value) for value in row]
            if formulas:  # they may lie outside the range that calamine gives
                cells = [""] * (right - len(cells)) + cells + [""] * (width - right)
                for column in formulas.get(line, ()):
                    cells[column - 1] = UNCALCULATED
            yield line, cells

    def _text(self, value: object) -> str:
        """Write a number out exactly, with the decimal mark of any that were typed as text."""
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", self.options.decimal or ".")
        return str(value.value if isinstance(value, self.calamine.CellError) else value).strip()


def _sheet(workbook: Any, name: str) -> Any:
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _sheet_name(archive: zipfile.ZipFile, member: str) -> str:
    links = ElementTree.parse(archive.open("xl/_rels/workbook.xml.rels")).getroot()
    keys = {link.get("Id") for link in links if PurePosixPath(link.get("Target", "")).name == member.split("/")[-1]}
    sheets = ElementTree.parse(archive.open("xl/workbook.xml")).iterfind(".//{*}sheet")
    named = (sheet for sheet in sheets if any(key[-3:] == "}id" and value in keys for key, value in sheet.items()))
    return next((sheet.attrib["name"] for sheet in named), "")


def _whole_cells(xml: IO[bytes]) -> Iterator[bytes]:
    """Yield a sheet's XML in pieces, each cut where a cell begins."""
    rest = b""
    while piece := xml.read(MIB):
        cut = max(piece.rfind(b"<c "), piece.rfind(b"<x:c "))
        cut = len(piece) if cut < 0 else cut
        yield rest + piece[:cut]
        rest = piece[cut:]
    yield rest
