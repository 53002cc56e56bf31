import bz2
import gzip
import io
import lzma
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from table_helpers import NAMES, PEOPLE, VALUES, read, saved, table

from gpu_pca import PCA, InputError, open_data
from gpu_pca.io.tables import text as text_tables


def comma(value):
    return repr(value).replace(".", ",")


def with_line(number, text):
    rows = table().splitlines()
    rows[number - 1 : number] = [text]
    return "\n".join(rows) + "\n"


SAME_AS_CLEAN = {
    "clean": table(),
    "tabs": table("\t"),
    "semicolons": table(";"),
    "bars": table("|"),
    "padded": table(" , "),
    "decimal commas": table(";", comma),
    "decimal commas and tabs": table("\t", comma),
    "quoted decimal commas": table(",", lambda value: f'"{comma(value)}"'),
    "thousands commas": table(",", lambda value: f'"{value:,}"'),
    "thousands points": table(";", lambda value: f"{value:,}".translate(str.maketrans(".,", ",."))),
    "thousands spaces": table(";", lambda value: f"{value:,}".replace(",", "\u202f").replace(".", ",")),
    "typographic minus": table(number=lambda value: repr(value).replace("-", "−")),
    "full-width": table(number=lambda value: "".join(chr(ord(sign) + 0xFEE0) for sign in repr(value))),
    "code fence": f"```csv\n{table()}```\n",
    "exponents": table(number=lambda value: f"{value:.8E}"),
    "quoted": table(" , ", lambda value: f'"{value}"', names=[f'"{name}"' for name in PEOPLE]),
    "aligned": table("   ", names=[f' "{name}"' for name in PEOPLE]),
    "crlf": table(end="\r\n"),
    "cr": table(end="\r"),
    "doubled cr": table(end="\r\r\n"),
    "no last newline": table().rstrip(),
    "trailing separator": table(end=",\n"),
    "trailing separator in rows only": table(end=",\n").replace(",\n", "\n", 1),
    "blank rows": "\n" + table().replace("José c", "\n   \n,,,\nJosé c") + ",,,\n\n",
    "title": "Survey, spring\n\n" + table(),
    "padded title and details": "Survey;;;\nYear;2024;;\n;;;\n" + table(";", comma),
    "comments": "# made on 1 May\n# rows: 12\n" + table(),
    "group names": ",body,,money\n" + table(),
    "separator line": "sep=;\n" + table(";"),
    "bom": table().encode("utf-8-sig"),
    "utf-16": table("\t", end="\r\n").encode("utf-16"),
    "windows": table(";", comma, end="\r\n").encode("cp1252"),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_saved_form_reads_as_the_clean_file(tmp_path, form):
    source, batch = read(saved(tmp_path, SAME_AS_CLEAN[form]))
    assert_array_equal(batch.values, VALUES)
    assert source.feature_names == NAMES
    assert batch.labels == {"name": PEOPLE}


@pytest.mark.parametrize(
    ("form", "words"),
    [("clean", "labels: 'name'"), ("title", "Survey"), ("windows", "--encoding"), ("thousands points", "read as")],
)
def test_what_was_set_aside_or_assumed_is_said(tmp_path, form, words):
    assert words in " ".join(open_data(saved(tmp_path, SAME_AS_CLEAN[form])).notes)


@pytest.mark.parametrize("names", [PEOPLE, [str(i) for i in range(12)]], ids=["words", "numbers"])
@pytest.mark.parametrize("first", [[""], ['""'], ["Unnamed: 0"], []], ids=str)
@pytest.mark.parametrize("header", [NAMES, ("1", "2", "3")], ids=["named", "numbered"])
def test_row_names(tmp_path, names, first, header):
    source, batch = read(saved(tmp_path, table(header=[*first, *header], names=names)))
    assert_array_equal(batch.values, VALUES)
    assert (source.feature_names, batch.labels) == (header, {"row": names})


@pytest.mark.parametrize(
    "text",
    [
        table(header=None, names=None),
        table(" ", header=None, names=None),
        table(";", comma, header=None, names=None),
        table(" ", comma, header=None, names=None),
        table(header=None),
        "Survey\n" + table(header=None),
        "# a, b\n" + table(header=None),
        "Year,2024\nRuns,3\n\n" + table(header=None, names=None),
    ],
    ids=range(8),
)
def test_no_header(tmp_path, text):
    source, batch = read(saved(tmp_path, text))
    assert_array_equal(batch.values, VALUES)
    assert source.feature_names is None


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_a_header_from_savetxt(tmp_path, delimiter):
    np.savetxt(tmp_path / "t.txt", VALUES, delimiter=delimiter, header=delimiter.join(NAMES))
    source, batch = read(tmp_path / "t.txt")
    assert_array_equal(batch.values, VALUES)
    assert source.feature_names == NAMES


@pytest.mark.parametrize(
    ("header", "names"),
    [(("0", "1", "2"), None), (("name", "2019", "2020", "2021"), PEOPLE), (("400.5", "401", "402.7"), None)],
)
def test_a_header_of_numbers_is_never_taken_for_data(tmp_path, header, names):
    path = saved(tmp_path, table(header=header, names=names))
    if "." in header[0]:
        with pytest.raises(InputError, match=r"line 1 .* --header or --no-header"):
            open_data(path)
    source, batch = read(path, header=True if "." in header[0] else None)
    assert_array_equal(batch.values, VALUES)
    assert source.feature_names == header[-3:]
    assert len(read(path, header=False)[1].values) == 13


def test_numbers_in_names_do_not_make_the_space_a_separator(tmp_path):
    source, batch = read(saved(tmp_path, ",row\nSample 1,5\nSample 2,3\nSample 3,8\n"))
    assert_array_equal(batch.values.ravel(), [5, 3, 8])
    assert (source.feature_names, batch.labels["row.1"][0]) == (("row",), "Sample 1")


@pytest.mark.parametrize("name", ["week", "day", "start_time"])
def test_columns_that_count_rows_or_days_are_pointed_out(tmp_path, name):
    rows = "".join(f"{i},{45000 + 3 * i},{i * i % 7}.5\n" for i in range(12))
    notes = " ".join(open_data(saved(tmp_path, f"run,{name},x\n" + rows)).notes)
    assert "'run' seems to number the rows" in notes and f"'{name}' seems to hold dates" in notes


def test_a_header_of_positions_over_small_counts_is_asked_about(tmp_path):
    with pytest.raises(InputError, match="--header or --no-header"):
        open_data(saved(tmp_path, "0,1,2\n3,0,1\n1,2,3\n2,2,0\n0,3,1\n"))


def test_an_ascii_start_is_taken_for_utf8(tmp_path):
    source, batch = read(saved(tmp_path, "# c\nn,a\n" + ("x" * 500 + ",1.5\n") * 2200 + "é,2\n"), max_rows=999)
    assert batch.labels["n"][-1] == "é"
    assert "--encoding" not in " ".join(source.notes)


def test_rows_that_all_count_up_are_data(tmp_path):
    assert_array_equal(read(saved(tmp_path, "1,2,3\n4,5,6\n7,8,9\n"))[1].values, np.arange(1, 10).reshape(3, 3))


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_decimals_or_thousands_is_asked(tmp_path, mark, other):
    path = saved(tmp_path, f"a;b\n1{mark}234;5\n987;7\n")
    with pytest.raises(InputError, match=r"'1.234' in column 'a' at line 2 .* --decimal"):
        open_data(path)
    assert read(path, decimal=mark)[1].values[0, 0] == 1.234
    assert read(path, decimal=other)[1].values[0, 0] == 1234


FAULTS = {
    "word": (with_line(5, "x,1.5,heavy,3"), "'weight' has 'heavy'.* line 5 of .*t.csv"),
    "word in the first row": (with_line(2, "x,1.5,heavy,3"), "'weight' has 'heavy'.* line 2"),
    "NA": (with_line(5, "x,1.5,NA,3"), "'weight' has a missing value .* line 5"),
    "empty": (with_line(2, "x,,,3"), "'height' has a missing value .* line 2"),
    "infinity": (with_line(5, "x,1.5,1e999,3"), "'weight' has infinity .* line 5"),
    "code": (with_line(5, "x,1.5,20_21,3"), "'weight' has '20_21'"),
    "other decimal mark": (with_line(5, 'x,1.5,"2,5",3'), "'2,5'.* line 5.* --decimal"),
    "percentages": (table(number="{}%".format), "'height' has '.*%'.* line 2"),
    "short row": (with_line(13, "x,1.5"), "4 fields at line 13 .* cut short"),
    "long row": (with_line(5, "x,1,5,2,3"), "4 fields at line 5 .* found 5"),
    "open quote": ('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n', "quotes that open at line 3"),
    "units": (with_line(2, ",-,kg,EUR"), "'weight' has 'kg'.* line 2.* units"),
    "totals": (table() + "Total,{},{},{}\n".format(*VALUES.sum(axis=0)), "line 14 .* totals"),
    "unlabelled totals": (table() + ",{},{},{}\n".format(*VALUES.sum(axis=0)), "line 14 .* totals"),
    "bare decimal commas": (table(",", comma), "7 fields at line 1 .* found 4.* decimal comma"),
    "years under group names": ("x,a,a,b\n" + with_line(1, "name,2019,2020,2021"), "go on at line 2"),
    "word in a first row with no header": ("0.5,oops,2.5\n" + "1.5,2.5,3\n2,1,7\n" * 2, "'oops'.* --no-header"),
    "dashes for units": (with_line(2, ",-,-,-"), "'height' has .* line 2.* units"),
    "empty file": ("", "is empty"),
    "header only": ("a,b,c\n", "no rows of data"),
    "only text": ("a,b\nx,y\nz,w\n", "no column of numbers"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(tmp_path, fault):
    text, message = FAULTS[fault]
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, text))


def test_a_row_that_is_only_called_total_is_a_sample(tmp_path):
    assert len(read(saved(tmp_path, table() + "Total SA,1.7,20,41000\n"))[1].values) == 13


def test_columns_choose_and_order(tmp_path):
    path = saved(tmp_path, with_line(5, "x,1.5,NA,3"))
    source, batch = read(path, columns=["INCOME", "height"])
    assert_array_equal(batch.values[:3], VALUES[:3, [2, 0]])
    assert "'weight'" in " ".join(source.notes)
    source, batch = read(path, exclude=["weight"])
    assert (source.feature_names, batch.labels["weight"][3]) == (("height", "income"), "NA")
    for option in ("columns", "exclude"):
        with pytest.raises(InputError, match=r"no column 'age'.* 'height'"):
            open_data(path, **{option: ["age"]})
    with pytest.raises(InputError, match=r"'name' has 'José a'"):
        open_data(path, columns=["name"])


def test_columns_without_a_header_are_chosen_by_number(tmp_path):
    source, batch = read(saved(tmp_path, table(header=None)), columns=["4", "2"])
    assert_array_equal(batch.values, VALUES[:, [2, 0]])
    assert (source.feature_names, batch.labels) == (None, {"column 1": PEOPLE})


def test_true_and_false_are_labels_unless_chosen(tmp_path):
    path = saved(tmp_path, "a,ok,a\n1.5,TRUE,2\n2.5,FALSE,7\n")
    assert read(path)[0].feature_names == ("a", "a.1")
    assert_array_equal(read(path, columns=["ok", "a.1"])[1].values, [[1, 2], [0, 7]])


def test_flags_override_what_would_be_found(tmp_path):
    text = "1:2:3:4\n" + table(":", names=["Иван"] * 12)
    path = saved(tmp_path, text.encode("cp1251"))
    batch = read(path, delimiter=":", skip_rows=1, encoding="cp1251")[1]
    assert_array_equal(batch.values, VALUES)
    assert batch.labels == {"name": ["Иван"] * 12}
    for option, value in [("encoding", "utf-8"), ("encoding", "klingon"), ("delimiter", "::"), ("decimal", ";")]:
        with pytest.raises(InputError, match=f"--{option}"):
            open_data(path, **{"delimiter": ":", "skip_rows": 1, option: value})


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", data)
    return buffer.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed(tmp_path, suffix):
    packed = PACKERS[suffix](table().encode())
    assert_array_equal(read(saved(tmp_path, packed, f"t.csv.{suffix}"))[1].values, VALUES)
    with pytest.raises(InputError, match=rf"cut\.csv\.{suffix} .* cut short"):
        read(saved(tmp_path, packed[:-30], f"cut.csv.{suffix}"))


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_tables, "MAX_LINE", 100)
    with pytest.raises(InputError, match=r"Line 5 .* limit of 100 characters"):
        open_data(saved(tmp_path, with_line(5, "x" * 101 + ",1,2,3")))


def test_text_needs_no_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    path = saved(tmp_path, "a,b\n" + ("0.25" + "0" * 200 + ",1.5\n") * 12_000)
    assert_array_equal(read(path, max_rows=4096)[1].values, [[0.25, 1.5]] * 12_000)


def read_long(path):
    """Reads a file in many steps."""
    source = open_data(path)
    assert source.n_rows is None
    source.step = 6000
    return source, read(source, max_rows=50)[1]


@pytest.fixture(scope="module")
def long_frame():
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(1500, 2)), columns=["a", "b"])
    return frame.assign(name=[f"n{i}" for i in range(1500)], spare="")


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}, {"lineterminator": "\r\r\n"}], ids=str)
def test_a_long_file_reads_exactly(tmp_path, long_frame, style):
    frame = long_frame.copy()
    frame.loc[1100:1300, "name"] = 'two\nlines, "quoted"; 1'
    frame.to_csv(tmp_path / "t.csv", **style)
    source, batch = read_long(tmp_path / "t.csv")
    assert_array_equal(batch.values, frame[["a", "b"]])
    assert batch.labels["name"] == frame["name"].tolist()
    assert batch.labels["row"] == [str(i) for i in range(1500)]
    assert 1200 < source.estimated_rows < 1800


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,x,n,", "'b' has 'x'.* line 1401"),
        ("1,nan,n,", "'b' has a missing value .* line 1401"),
        ("1,,n,", "'b' has a missing value .* line 1401"),
        ('1,"1,234",n,', "'1,234'.* line 1401.* --decimal"),
        ("1,2,n,3", "'spare' has a missing value .* number at line 1401"),
        ('1,2,n,"open', "open at line 1401"),
        ("1,2", "fields at line 1401"),
    ],
)
def test_a_fault_far_down_is_named(tmp_path, long_frame, line, message):
    rows = long_frame.to_csv(index=False).splitlines()
    rows[1200], rows[1400] = "", line
    with pytest.raises(InputError, match=message):
        read_long(saved(tmp_path, "\n".join(rows)))


def test_files_are_stacked_with_columns_matched_by_name(tmp_path):
    frame = pd.DataFrame(np.tile(VALUES, (4, 1)), columns=NAMES)
    for part in range(24):
        frame.iloc[2 * part : 2 * part + 2, :: (-1) ** part].to_csv(tmp_path / f"part_{part}.csv")
    source, batch = read(tmp_path)
    assert_array_equal(batch.values, frame)
    assert (source.feature_names, batch.labels) == (NAMES, {"row": [str(i) for i in range(48)]})
    frame.assign(age=1.5).to_csv(tmp_path / "part_23.csv")
    with pytest.raises(InputError, match=r"part_23\.csv has columns .* 'age'"):
        read(tmp_path)
    frame.drop(columns="weight").to_csv(tmp_path / "part_1.csv")
    with pytest.raises(InputError, match=r"part_1\.csv has no column 'weight'"):
        open_data(tmp_path)


@pytest.mark.parametrize("count", [2, 25], ids=["opened at once", "opened later"])
def test_parts_without_rows_and_lock_files_are_passed_over(tmp_path, count):
    for number in range(count + 2):
        saved(tmp_path, table() if 0 < number <= count else "name,height,weight,income\n", f"part-{number}.csv")
    saved(tmp_path, b"\x07someone", "~$part-1.csv")
    source, batch = read(tmp_path)
    assert_array_equal(batch.values, np.tile(VALUES, (count, 1)))
    assert "which have no rows" in source.notes[-1]


def test_the_skipped_rows_of_a_fit_do_not_swallow_a_later_header(tmp_path):
    pca = PCA(2).fit(open_data(saved(tmp_path, "Survey\n\n" + table(names=None, header=NAMES)), skip_rows=2))
    with pytest.raises(InputError, match="no column names after --skip-rows 2"):
        pca.transform(saved(tmp_path, table(names=None, header=NAMES), "later.csv"))
