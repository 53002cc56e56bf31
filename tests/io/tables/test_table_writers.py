"""Files from each format's own writers, over their options, read as those libraries read them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet
from table_helpers import read

from gpu_pca import PCA, InputError, open_data
from gpu_pca.cli import main

DTYPES = ["f8", "f4", "i8", "i2", "u1", "u4"]


def picker(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda *choices: choices[rng.integers(len(choices))]


def random_frame(rng, pick, rows=40):
    numbers = {f"v{i}": (rng.random(rows) * 200).astype(pick(*DTYPES)) for i in range(pick(1, 3, 7))}
    return pd.DataFrame(numbers).assign(name=rng.choice(["a", "b, c", 'd "e"', "é"], rows))


def assert_reads_as(data, expected):
    batch = read(data, max_rows=10_000)[1]
    assert_array_equal(batch.values, expected.drop(columns="name").astype(float))
    assert list(batch.labels["name"]) == expected["name"].tolist()


@pytest.mark.parametrize("seed", range(16))
def test_parquet(tmp_path, seed):
    rng, pick = picker(seed)
    frame, path, codec = random_frame(rng, pick), tmp_path / "t.parquet", pick("snappy", "zstd", "gzip")
    if seed % 4 == 0:
        options = {"use_dictionary": pick(True, False), "data_page_version": pick("1.0", "2.0")}
        options |= {"version": pick("1.0", "2.6"), "store_schema": pick(True, False), "write_page_checksum": True}
        parquet.write_table(pa.table(frame), path, pick(7, 99), compression=codec, **options)
    elif seed % 4 == 1:
        pytest.importorskip("polars").from_pandas(frame).write_parquet(path, compression=codec, row_group_size=9)
    elif seed % 4 == 2:
        pytest.importorskip("fastparquet").write(str(path), frame, pick(7, 99), codec, has_nulls=pick(True, False))
    else:
        options = f"compression {codec}, parquet_version {pick('v1', 'v2')}"
        pytest.importorskip("duckdb").sql(f"copy frame to '{path}' (format parquet, {options})")
    assert_reads_as(path, pd.read_parquet(path, engine="pyarrow"))


@pytest.mark.parametrize("seed", range(12))
def test_text(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("gpu_pca.io.tables.text.MIB", 1 << 15)  # so that it is parsed in pieces, on threads
    rng, pick = picker(seed)
    frame, path = random_frame(rng, pick, 3000), tmp_path / "t.csv"
    style = pick({"sep": ","}, {"sep": "\t"}, {"sep": ";", "decimal": ","}, {"sep": "|"})
    if seed % 3 == 0:
        options = {"separator": style["sep"], "decimal_comma": "decimal" in style, "include_bom": pick(True, False)}
        options |= {"quote_style": pick("necessary", "always", "non_numeric"), "float_scientific": pick(None, True)}
        pytest.importorskip("polars").from_pandas(frame).write_csv(path, **options)
    else:
        style["encoding"] = pick("utf-8", "utf-16", "cp1252")
        options = {"quoting": pick(0, 1, 2), "lineterminator": pick("\n", "\r\n"), "float_format": pick(None, "%.4e")}
        frame.to_csv(path, index=False, **style, **options)
    assert_reads_as(path, pd.read_csv(path, float_precision="round_trip", **style))


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
@pytest.mark.parametrize("seed", range(3))
def test_workbooks(tmp_path, seed, engine):
    pytest.importorskip(engine)
    rng, pick = picker(seed)
    top, left, path = pick(0, 3), pick(0, 2), tmp_path / "t.xlsx"
    random_frame(rng, pick).to_excel(path, index=False, engine=engine, startrow=top, startcol=left)
    assert_reads_as(path, pd.read_excel(path, header=top, engine="openpyxl").iloc[:, left:])


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 2, 1)])
def test_tensors_come_in_their_logical_order(tmp_path, axes):
    samples = np.random.default_rng(0).random((6, 2, 3, 4), "f4").transpose(axes)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(samples)
    parquet.write_table(table := pa.table({"x": tensors}), tmp_path / "t.parquet")
    for data in (table, tmp_path / "t.parquet"):
        source, batch = read(data)
        assert_array_equal(batch.values.reshape(6, *source.sample_shape), tensors.to_numpy_ndarray(), strict=True)


def test_a_permutation_that_pyarrow_does_not_read_back_is_refused():
    samples = np.arange(48.0).reshape(2, 2, 3, 4).transpose(0, 3, 1, 2)
    with pytest.raises(InputError, match="ascontiguousarray"):
        open_data(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(samples)}))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(samples))
    assert_array_equal(read(pa.table({"x": tensors}))[1].values, samples.reshape(2, -1))


def test_tensors_two_lists_deep(tmp_path):
    samples = np.random.default_rng(0).random((6, 2, 3, 4))
    nested = pa.FixedShapeTensorArray.from_numpy_ndarray(samples.reshape(12, 3, 4))
    lists = pa.array(samples.tolist(), pa.list_(pa.list_(pa.list_(pa.float64(), 4), 3), 2))
    for column in (pa.FixedSizeListArray.from_arrays(nested, 2), lists):
        parquet.write_table(pa.table({"x": column}), tmp_path / "t.parquet")
        source, batch = read(tmp_path / "t.parquet")
        assert_array_equal(batch.values.reshape(6, *source.sample_shape), samples, strict=True)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("partition_by", [None, ["name"]])
def test_a_delta_table_is_read_as_its_log_says(tmp_path, partition_by, checkpoint):
    delta = pytest.importorskip("deltalake")
    rng = np.random.default_rng(0)
    for mode in ("append", "overwrite", "append"):
        rows = pa.table({"x": rng.random(20), "y": rng.random(20), "name": ["a b", "c%"] * 10})
        delta.write_deltalake(tmp_path, rows, mode=mode, partition_by=partition_by)
        if checkpoint and mode == "overwrite":
            delta.DeltaTable(tmp_path).create_checkpoint()
            (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    delta.DeltaTable(tmp_path).delete("x < 0.3")
    expected = delta.DeltaTable(tmp_path).to_pandas()["x"]
    files = [path for path in tmp_path.rglob("*.parquet") if path.parent.name != "_delta_log"]
    for data in (tmp_path, files):
        assert_array_equal(np.sort(read(data)[1].values[:, 0]), np.sort(expected))


@pytest.mark.parametrize(
    ("file", "log", "kind"),
    [
        ("data/{}.parquet", "metadata/00001-a.metadata.json", "Iceberg"),
        ("day=1/bucket-0/{}.parquet", "snapshot/snapshot-1", "Paimon"),
        ("{}.parquet", "_spark_metadata/0", "Spark stream"),
        ("0c1d2e3f-0000-4000-8000-00000000000a-0_0-1-2_2024010100000000{}.parquet", ".hoodie/a", "Hudi"),
        ("{}.parquet", f"_delta_log/{0:020}.json", "deletion vectors"),
    ],
)
def test_a_log_that_is_not_followed_is_refused(tmp_path, file, log, kind):
    for name in (file.format(0), file.format(1), log):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.table({"x": [1.0, 2.0]}), tmp_path / name)
    (tmp_path / log).write_text(json.dumps({"add": {"path": "0.parquet", "deletionVector": {"cardinality": 1}}}))
    with pytest.raises(InputError, match=f"{kind}.* Export its current rows"):
        open_data(tmp_path)


def test_a_name_that_our_csv_guards_is_found_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).random((20, 3)), columns=["-log10p", "+/-", "beta"])
    frame.to_csv("a.csv", index=False)
    for command in ("fit a.csv -k 2 --missing mean -o m.npz", "impute m.npz a.csv -o b.csv"):
        assert CliRunner().invoke(main, command.split()).exit_code == 0
    assert (tmp_path / "b.csv").read_text().startswith("'-log10p,")
    assert open_data("b.csv").feature_names == tuple(frame)
    assert_allclose(PCA(2).fit(frame).transform("b.csv"), PCA(2).fit_transform(frame))
