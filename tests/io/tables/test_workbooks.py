import datetime
import sys

import openpyxl
import pytest
from numpy.testing import assert_array_equal
from table_helpers import NAMES, PEOPLE, VALUES, read

from gpu_pca import InputError, open_data


def fill(sheet, top=1, left=1, values=VALUES):
    rows = [["name", *NAMES], *([name, *row] for name, row in zip(PEOPLE, values.tolist(), strict=True))]
    for r, row in enumerate(rows, top):
        for c, value in enumerate(row, left):
            sheet.cell(r, c, value)


def saved_book(folder, change=lambda sheet: None, **place):
    book = openpyxl.Workbook()
    fill(book.active, **place)
    change(book.active)
    book.save(folder / "t.XLSX")
    return folder / "t.XLSX"


@pytest.mark.parametrize(("top", "left", "title"), [(1, 1, None), (4, 3, None), (4, 1, "A1"), (4, 2, "A2")])
def test_a_sheet_reads_as_the_array_wherever_it_starts(tmp_path, top, left, title):
    path = saved_book(tmp_path, lambda sheet: title and sheet.__setitem__(title, "Survey"), top=top, left=left)
    source, batch = read(path)
    assert_array_equal(batch.values, VALUES)
    assert (source.feature_names, batch.labels) == (NAMES, {"name": PEOPLE})


def test_dates_are_labels_and_numbers_typed_as_text_are_numbers(tmp_path):
    def change(sheet):
        sheet["E1"], sheet["B2"] = "day", str(VALUES[0, 0]).replace(".", ",")
        for row in range(2, 14):
            sheet.cell(row, 5, datetime.date(2024, 1, row))

    path = saved_book(tmp_path, change)
    with pytest.raises(InputError, match=r"'height'.* row 2 .* --decimal ','"):
        open_data(path)
    batch = read(path, decimal=",")[1]
    assert_array_equal(batch.values, VALUES)
    assert batch.labels["day"][0] == "2024-01-02"


@pytest.mark.parametrize("value", [None, "#DIV/0!", "heavy", True])
def test_a_bad_cell_is_named_by_its_row_in_the_sheet(tmp_path, value):
    with pytest.raises(InputError, match=r"'weight'.* row 9 of .*t\.XLSX"):
        read(saved_book(tmp_path, lambda sheet: sheet.__setitem__("D9", value), top=3, left=2))


def test_several_sheets_need_a_choice(tmp_path):
    source, batch = read(
        saved_book(tmp_path, lambda sheet: sheet.parent.create_sheet("Notes", 0).append(["Made", 2024]))
    )
    assert_array_equal(batch.values, VALUES)
    assert "'Notes'" in " ".join(source.notes)
    path = saved_book(tmp_path, lambda sheet: fill(sheet.parent.create_sheet("Other"), values=-VALUES))
    with pytest.raises(InputError, match=r"'Sheet', 'Other'.* --dataset"):
        open_data(path)
    with pytest.raises(InputError, match="no sheet 'Third'"):
        open_data(path, dataset="Third")
    assert_array_equal(read(path, dataset="Other")[1].values, -VALUES)


def test_a_stray_cell_that_would_exhaust_memory_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"column XFD and row 1048576, past the limit"):
        open_data(saved_book(tmp_path, lambda sheet: sheet.__setitem__("XFD1048576", 1)))


def test_a_cut_workbook_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    path = saved_book(tmp_path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"t\.XLSX .* cut short"):
        open_data(path)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"gpu-pca\[excel\]"):
        open_data(path)


@pytest.mark.parametrize("row", [2, 7, 13])
@pytest.mark.parametrize(("value", "words"), [("#N/A", "'#N/A'"), ("#REF!", "'#REF!'"), ("=1+2", "Open and save")])
def test_a_row_of_errors_or_uncalculated_formulas_is_named(tmp_path, row, value, words):
    def change(sheet):
        for column in range(1, 5):
            sheet.cell(row, column, value)

    with pytest.raises(InputError, match=rf"'height' has a missing value .* row {row} of") as caught:
        read(saved_book(tmp_path, change))
    assert words in str(caught.value)


def test_an_error_in_a_label_or_another_sheet_does_no_harm(tmp_path):
    def change(sheet):
        sheet["A3"] = sheet.parent.create_sheet("Notes")["A1"] = "#N/A"

    batch = read(saved_book(tmp_path, change))[1]
    assert_array_equal(batch.values, VALUES)
    assert batch.labels["name"][1] == "#N/A"
