import csv

import numpy as np
import pyarrow.parquet as pq
import pytest

from gpu_pca.errors import InputError
from gpu_pca.io.outputs import tables
from gpu_pca.io.outputs.rows import check_rows_path, open_rows

SUFFIXES = [".npy", ".csv", ".parquet"]


def read_table(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    with path.open(newline="", encoding="utf-8") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_come_back_unchanged_and_in_order(tmp_path, monkeypatch, suffix, dtype):
    monkeypatch.setattr(tables, "_ROW_GROUP_BYTES", 2000)
    monkeypatch.setattr(tables, "_VALUES_FORMATTED_AT_ONCE", 100)
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(1001, 2)) * 10.0 ** rng.integers(-30, 30, (1001, 2))).astype(dtype)
    names = [f"s{i}" for i in range(1001)]
    path = tmp_path / f"z{suffix}"
    with open_rows(path, ["PC1", "PC2"], dtype, ["row"]) as writer:
        for part in (slice(0, 0), slice(0, 3), slice(3, 1000), slice(1000, None)):
            writer.write(np.asfortranarray(values[part]), {"row": names[part]})
    if suffix == ".npy":
        np.testing.assert_array_equal(np.load(path), values, strict=True)
        return
    table = read_table(path)
    assert list(table) == ["row", "PC1", "PC2"]
    assert table["row"] == names
    np.testing.assert_array_equal(np.array([table["PC1"], table["PC2"]], dtype).T, values)


def test_npy_rows_take_the_sample_shape(tmp_path):
    with open_rows(tmp_path / "x.npy", [], np.uint8, [], (2, 3)) as writer:
        writer.write(np.arange(12).reshape(2, 6), {})
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), np.arange(12).reshape(2, 2, 3))


def test_formulas_stay_text_in_a_csv(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    harmless = ["-5", "a=b", 'say "hi", twice', "two\nlines", "a;=1", "100%s"]
    with open_rows(tmp_path / "z.csv", ["=x"], float, ["@id"]) as writer:
        writer.write(np.full((12, 1), -1.5), {"@id": formulas + harmless})
    assert read_table(tmp_path / "z.csv") == {
        "'@id": ["'" + text for text in formulas] + harmless,
        "'=x": ["-1.5"] * 12,
    }


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_odd_and_clashing_names(tmp_path, suffix):
    path = tmp_path / f"z\udce9{suffix}"
    with open_rows(path, ["PC1"], float, ["PC1"]) as writer:
        writer.write(np.ones((1, 1)), {"PC1": ["caf\udce9 写真.jpg"]})
    table = read_table(path.rename(tmp_path / f"z{suffix}"))
    assert list(table) == ["PC1_label", "PC1"]
    assert table["PC1_label"] == ["caf\\udce9 写真.jpg"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_keeps_the_old_file(tmp_path, suffix):
    path = tmp_path / f"z{suffix}"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_rows(path, ["PC1"], float, []) as writer:
        writer.write(np.ones((5, 1)), {})
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_unwritable_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.npy, \.csv or \.parquet"):
        check_rows_path(tmp_path / "z.xlsx")
