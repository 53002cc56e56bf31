"""Files whose rows or columns are easily lost, or whose other lines are easily taken for data."""

import csv
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from table_helpers import NAMES, VALUES, read, saved, table

from gpu_pca import InputError, open_data

RNG = np.random.default_rng(0)
NANOMETRES = 400.5 + np.arange(40) * 10 + np.arange(40) ** 2 / 100
SPECTRA = {
    "absorbance": RNG.uniform(0, 1, (6, 40)).round(4),
    "rising": (np.linspace(0.1, 0.9, 40) * RNG.uniform(0.5, 1, (6, 1))).round(4),
    "counts": RNG.integers(0, 60_000, (6, 40)).astype(float),
}


def line(name, values):
    return ",".join([name, *(f"{value:.10g}" for value in values)]) + "\n"


@pytest.mark.parametrize("above", ["nm cm-1", "cm-1 nm", "band nm", "band nm cm-1"])
@pytest.mark.parametrize(("kind", "width"), [("absorbance", 3), ("absorbance", 40), ("rising", 6), ("counts", 40)])
def test_further_header_lines_of_numbers_are_asked_about(tmp_path, above, kind, width):
    spectra, axis = SPECTRA[kind][:, :width], NANOMETRES[:width]
    headers = {
        "band": ",".join(["band", *(f"b{i}" for i in range(width))]) + "\n",
        "nm": line("nm", axis),
        "cm-1": line("cm-1", 1e7 / axis),
    }
    text = "".join(headers[name] for name in above.split()) + "".join(map(line, "abcdef", spectra))
    path, count = saved(tmp_path, text), len(above.split())
    with pytest.raises(InputError, match=f"line 2 .* --skip-rows {count - 1} --header"):
        open_data(path)
    assert_array_equal(read(path, skip_rows=count - 1, header=True)[1].values, spectra)
    source, batch = read(path, header=True)
    assert len(batch.values) == 5 + count
    assert "header seems to go on at line 2" in " ".join(source.notes)


def test_the_largest_of_rows_sorted_by_size_is_a_sample(tmp_path):
    values = np.outer([2100, 500, 380, 280, 270, 200, 180], [1, 1.03, 1.07, 1.08, 1.12, 1.2]).round()
    text = line("country", range(2000, 2006)) + "".join(map(line, "abcdefg", values))
    assert_array_equal(read(saved(tmp_path, text))[1].values, values)


FIVE = [[1.5, 2], [3, 5], [4, 1], [0, 7], [2.5, 1.5]]


@pytest.mark.parametrize("counts", ["", "5 2\n"])
@pytest.mark.parametrize(
    "words",
    [
        ["a", '"b', "c", 'd"', "e"],
        ["a", '"', "c", "d", "e"],
        ['"', "b", '"', "d", "e"],
        ["a", "b", "c", "d", '"'],
        ["a", '"b', 'c"', "d", "e"],
        ["#", ",", '"""', "1990", "end"],
    ],
    ids="".join,
)
@pytest.mark.parametrize("end", ["\n", " \n"])
def test_a_quote_in_word_vectors_is_part_of_its_word(tmp_path, counts, words, end):
    text = counts + "".join(f"{word} {x} {y}{end}" for word, (x, y) in zip(words, FIVE, strict=True))
    path = saved(tmp_path, text, "words.vec")
    batch = read(path)[1]
    assert_array_equal(batch.values, FIVE)
    assert batch.labels == {"column 1": words}


def test_keys_under_a_line_of_counts_may_be_numbers(tmp_path):
    text = "12 3\n" + table(" ", header=None, names=[str(7 * i % 12) for i in range(12)])
    source, batch = read(saved(tmp_path, text, "nodes.emb"))
    assert_array_equal(batch.values, VALUES)
    assert "'12 3'" in " ".join(source.notes)


def test_quotes_that_would_join_rows_of_a_csv_are_named(tmp_path):
    with pytest.raises(InputError, match="quotes that open at line 2"):
        open_data(saved(tmp_path, 'a,1.5,2\n"b,3,5\nc,4,1\nd",0,7\ne,2.5,1.5\n'))
    assert_array_equal(read(saved(tmp_path, 'a,1.5,2\n"""b",3,5\nc,4,1\nd",0,7\ne,2.5,1.5\n'))[1].values, FIVE)


@pytest.mark.parametrize("name", ["Doe, J{}", "{},2-diol", "{},5", "a,b,{}00"])
@pytest.mark.parametrize("separator", ["\t", " ", ",", ";"])
def test_a_table_from_write_table(tmp_path, name, separator):
    names = [name.format(i) for i in range(12)]
    text = table(separator, header=[f'"{name}"' for name in NAMES], names=[f'"{name}"' for name in names])
    source, batch = read(saved(tmp_path, text, "t.out"))
    assert_array_equal(batch.values, VALUES)
    assert (source.feature_names, batch.labels) == (NAMES, {"row": names})


def test_one_column_from_write_table(tmp_path):
    path = saved(tmp_path, '"x"\n"a,1"\t5\n"b,2"\t3\n"c,3"\t8\n')
    assert_array_equal(read(path)[1].values.ravel(), [5, 3, 8])


@pytest.mark.parametrize("marker", ["!table_end", "END", "# end of data", "[End]\t\t\t", "//", "\x1a"])
@pytest.mark.parametrize("repeats", [1, 100])
def test_a_closing_line_ends_the_table_and_is_named(tmp_path, marker, repeats):
    text = table("\t") + table("\t", header=None) * (repeats - 1) + f"{marker}\n\n"
    source, batch = read(saved(tmp_path, text), max_rows=999)
    assert_array_equal(batch.values, np.tile(VALUES, (repeats, 1)))
    assert f"ends before line {12 * repeats + 2} " in " ".join(source.notes)
    with pytest.raises(InputError, match=f"line {12 * repeats + 2} "):
        read(saved(tmp_path, text + table("\t", header=None)), max_rows=999)


@pytest.mark.parametrize("row", ["#N/A,#N/A,#N/A,#N/A", "End Road,,,", "end,NA,NA,NA"])
def test_a_last_row_of_missing_values_is_no_closing_line(tmp_path, row):
    with pytest.raises(InputError, match=r"missing value .* line 14 "):
        read(saved(tmp_path, table() + row))


def test_a_series_matrix_is_read_between_its_markers(tmp_path):
    details = '!Series_title\t"A study"\n\n!Sample_title\t"x"\t"y"\t"z"\n!Sample_channel_count\t"1"\t"1"\t"1"\n'
    text = f"{details}!series_matrix_table_begin\n" + table("\t") + "!series_matrix_table_end\n"
    source, batch = read(saved(tmp_path, text, "t.txt"))
    assert_array_equal(batch.values, VALUES)
    assert source.feature_names == NAMES


def test_a_row_of_separators_is_named(tmp_path):
    assert "no values, the first at line 4 " in " ".join(
        open_data(saved(tmp_path, table().replace("José c", ",,,\nJosé c"))).notes
    )


UNUSABLE = {
    "struct": [{"bytes": bytes(500), "path": "a.png"}] * 12,
    "struct of paths": [{"bytes": None, "path": "a.png"}] * 12,
    "bytes": [bytes(500)] * 12,
    "lists of structs": [[{"x": 1.0, "y": 2.0}] * 2] * 12,
    "pixels as text": ["70 80 82 72 58 58 60 63 54"] * 12,
    "prose": ["A film that I would not see again, though the music was fine. " * 4] * 12,
}


@pytest.mark.parametrize("container", ["parquet", "arrow", "pandas", "csv"])
@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_column_that_holds_most_of_the_data_is_named(tmp_path, kind, container):
    data = frame = pd.DataFrame({"image": UNUSABLE[kind], "label": [3, 1, 2] * 4})
    if container == "arrow":
        data = pa.table(frame)
    elif container != "pandas":
        getattr(frame, f"to_{container}")(data := tmp_path / f"t.{container}")
    with pytest.raises(InputError, match=r"Most of the data .* 'image'.* only 'label'.* --exclude"):
        open_data(data)
    assert_array_equal(read(data, exclude=["image"])[1].values, frame[["label"]])


def test_small_unusable_columns_and_pictures_beside_embeddings_are_left_out():
    frame = pd.DataFrame(VALUES, columns=NAMES).assign(key=[bytes(16)] * 12, tags=[["a", "b", "c", "d"]] * 12)
    assert_array_equal(read(pa.table(frame.assign(review=UNUSABLE["prose"])))[1].values, VALUES)
    frame = pd.DataFrame({"image": UNUSABLE["struct"], "embedding": list(VALUES)})
    assert_array_equal(read(pa.table(frame))[1].values, VALUES)


def test_reading_text_leaves_the_csv_module_alone(tmp_path):
    before = csv.field_size_limit(1000)
    try:
        assert read(saved(tmp_path, table(names=["x" * 5000] * 12)))[1].labels["name"][0] == "x" * 5000
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(before)


def test_a_wide_csv_needs_little_memory(tmp_path):
    values = RNG.integers(0, 10_000, (200, 5000)) / 1000
    rows = (",".join(map(str, row)) for row in [[f"v{i}" for i in range(5000)], *values.tolist()])
    source, batch = read(saved(tmp_path, "\n".join(rows)), max_rows=200)
    assert_array_equal(batch.values, values)
    assert source.read_overhead < 24 << 20


REMEDIES = {
    "400.5,401,402.7\n" + table(header=None, names=None): ("--header", "--skip-rows 1"),
    "7,8\n" + table(header=None, names=None): ("--skip-rows 1",),
    "x,a,a,b\n" + table(header=("name", "2019", "2020", "2021")): ("--skip-rows 1 --header",),
    table(header=NAMES, names=[f"{i}.5" for i in range(12)]): ("--header",),
}


@pytest.mark.parametrize("text", REMEDIES, ids=range(len(REMEDIES)))
def test_the_flags_that_a_message_names_read_the_file(tmp_path, text):
    path = saved(tmp_path, text)
    with pytest.raises(InputError) as caught:
        open_data(path)
    for flags in REMEDIES[text]:
        assert flags in str(caught.value)
        skip = re.search(r"\d+", flags)
        options = {"skip_rows": skip and int(skip[0]), "header": "--header" in flags or None}
        assert_array_equal(read(path, **options)[1].values, VALUES)


def with_summaries(tmp_path, *rows):
    """Saves the table with more rows, each given as the number of samples above it, its name and its values."""
    lines = table().splitlines(keepends=True)
    for above, name, values in reversed(rows):
        lines.insert(1 + above, line(name, np.round(values, 2)))
    return saved(tmp_path, "".join(lines))


SUMMARIES = {
    "first": [(0, "Total", VALUES.sum(0))],
    "of more rows than are shown": [(12, "Grand total", 3 * VALUES.sum(0))],
    "under another name": [(0, "World", VALUES.sum(0))],
    "mean and deviation": [(12, "Mean", VALUES.mean(0)), (12, "SD", VALUES.std(0, ddof=1))],
    "below groups": [(5, "North total", VALUES[:5].sum(0)), (12, "South total", VALUES[5:].sum(0))],
    "above groups": [(0, "Subtotal 1", VALUES[:5].sum(0)), (5, "Subtotal 2", VALUES[5:].sum(0))],
}


@pytest.mark.parametrize("kind", SUMMARIES)
def test_summaries_are_asked_about_and_both_remedies_work(tmp_path, kind):
    path, names = with_summaries(tmp_path, *SUMMARIES[kind]), [name for _, name, _ in SUMMARIES[kind]]
    with pytest.raises(InputError, match=f"--exclude-rows: {', '.join(map(repr, names))}.* --keep-totals"):
        read(path)
    assert_array_equal(read(path, exclude_rows=names)[1].values, VALUES)
    assert len(read(path, keep_totals=True)[1].values) == 12 + len(names)


@pytest.mark.parametrize("name", ["SD", "Max", "Average", "All Saints", "Baucus Max"])
def test_a_sample_may_be_named_like_a_statistic(tmp_path, name):
    assert len(read(with_summaries(tmp_path, (12, name, [1.7, 20, 41_000])))[1].values) == 13


def test_two_years_over_populations_are_never_a_sample(tmp_path):
    path = saved(tmp_path, "county,2010,2020\nAdams,5200,5900\nBaker,800,760\nClark,41000,45000\n")
    with pytest.raises(InputError, match="--header or --no-header"):
        open_data(path)
    assert read(path, header=True)[0].feature_names == ("2010", "2020")


@pytest.mark.parametrize(("name", "spelling"), [("id", "{}"), ("PassengerId", "{}"), ("plot", "{:04}")])
def test_identifiers_are_labels_unless_they_are_chosen(tmp_path, name, spelling):
    keys = [spelling.format(994 + i) for i in range(12)]
    header, *lines = table(header=(name, *NAMES), names=keys).splitlines(keepends=True)
    saved(tmp_path, "".join([header, *lines[:6]]), "a.csv")
    saved(tmp_path, "".join([header, *lines[6:]]), "b.csv")
    batch = read(tmp_path)[1]
    assert_array_equal(batch.values, VALUES)
    assert batch.labels == {name: keys}
    assert_array_equal(read(tmp_path, columns=[name])[1].values.ravel(), range(994, 1006))


def test_serial_dates_are_labels_and_padded_measurements_are_not(tmp_path):
    days = [str(45_304 + i) for i in range(12)]
    assert read(saved(tmp_path, table(header=("Date", *NAMES), names=days)))[1].labels == {"Date": days}
    assert read(saved(tmp_path, "r,g,b\n007,012,255\n120,003,200\n"))[1].values.tolist() == [
        [7, 12, 255],
        [120, 3, 200],
    ]


def test_an_identifier_is_whole_and_in_a_file(tmp_path):
    frame = pd.DataFrame({"id": range(12), "pipe ID": VALUES[:, 0], "valid": range(12)})
    frame.to_parquet(tmp_path / "t.parquet")
    assert open_data(tmp_path / "t.parquet").feature_names == ("pipe ID", "valid")
    assert open_data(frame).feature_names == ("id", "pipe ID", "valid")


def test_row_numbers_without_a_header_are_asked_about(tmp_path):
    path = saved(tmp_path, table(header=None, names=list(map(str, range(1, 13)))))
    with pytest.raises(InputError, match=r"--exclude 1, .* --columns"):
        open_data(path)
    assert_array_equal(read(path, exclude=["1"])[1].values, VALUES)
    assert read(path, columns=list("1234"))[0].n_features == 4


@pytest.mark.parametrize("text", ["0 1:0.5 2:0.2\n1 1:0.1 2:0.9\n", "+1 3:1 11:1\n-1 5:1\n", "2 qid:1 1:3e-2 # a\n"])
def test_libsvm_lines_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="load_svmlight_file"):
        open_data(saved(tmp_path, text * 5, "t.txt"))


def test_times_of_day_are_no_libsvm_pairs(tmp_path):
    assert_array_equal(read(saved(tmp_path, "5.5 12:30\n7.5 9:15\n", "t.txt"))[1].values.ravel(), [5.5, 7.5])
