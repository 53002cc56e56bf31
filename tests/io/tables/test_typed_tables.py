import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from table_helpers import NAMES, PEOPLE, VALUES, read

from gpu_pca import InputError, open_data
from gpu_pca.io.tables import parquet


@pytest.fixture
def frame():
    return pd.DataFrame(VALUES, columns=NAMES)


@pytest.fixture(params=["pandas", "dask", "arrow", "parquet", "streamed parquet", "parquet by column"])
def kept_as(request, tmp_path, monkeypatch):
    """Turns a pandas frame into each kind of typed table."""

    def convert(frame):
        if request.param == "pandas":
            return frame
        if request.param == "dask":
            with dask.config.set({"dataframe.convert-string": False}):
                return dd.from_pandas(frame, npartitions=2, sort=False)
        if request.param == "arrow":
            return pa.Table.from_pandas(frame)
        if request.param != "parquet":
            monkeypatch.setattr(parquet, "_MOST_OPEN_COLUMNS", 0 if request.param == "parquet by column" else 100)
            monkeypatch.setattr(parquet, "MAX_WHOLE_GROUP_BYTES", 0)
            monkeypatch.setattr(parquet, "_STREAMED_BYTES", 100)
        frame.to_parquet(tmp_path / "t.parquet", row_group_size=7)
        return tmp_path / "t.parquet"

    return convert


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
def test_plain_columns_keep_their_values_and_dtype(kept_as, frame, dtype):
    frame = (frame.abs() % 200).astype(dtype)
    source, batch = read(kept_as(frame))
    assert_array_equal(batch.values, frame.to_numpy(), strict=True)
    assert (source.feature_names, batch.labels) == (NAMES, {})


def test_row_names_come_first_and_text_follows(kept_as, frame):
    frame.insert(1, "group", pd.Categorical(["a", None, "b"] * 4))
    frame["day"] = pd.date_range("2024-01-01", periods=12)
    source, batch = read(kept_as(frame.set_axis(PEOPLE)), columns=["income", "height"])
    assert_array_equal(batch.values, VALUES[:, [2, 0]])
    assert source.label_names == ("row", "group", "day")
    assert (batch.labels["row"], batch.labels["group"]) == (PEOPLE, ["a", "", "b"] * 4)
    assert batch.labels["day"][1].startswith("2024-01-02")
    assert "'group', 'day'" in " ".join(source.notes)


def test_periods_and_durations_are_not_features(kept_as, frame):
    frame = frame.assign(month=pd.period_range("2024-01", periods=12, freq="M"), wait=pd.Timedelta(days=1))
    source, batch = read(kept_as(frame))
    assert (source.feature_names, source.label_names) == (NAMES, ("month", "wait"))
    assert batch.labels["wait"][0].startswith("1 day")


def test_a_filtered_frame_keeps_its_row_numbers(kept_as, frame):
    assert read(kept_as(frame.iloc[3:8]))[1].labels == {"row": ["3", "4", "5", "6", "7"]}


def test_mixed_types(kept_as):
    frame = pd.DataFrame(
        {"n": pd.array([1, 2], "Int64"), "ok": [True, False], "price": [Decimal("0.10"), Decimal("2.50")]}
    )
    assert_array_equal(read(kept_as(frame))[1].values, np.array([[1, 1, 0.1], [2, 0, 2.5]]), strict=True)


@pytest.mark.parametrize(
    ("dtype", "value", "fault"),
    [("float64", np.nan, "NaN"), ("float32", np.inf, "infinity"), ("Int64", None, "NaN"), ("boolean", None, "NaN")],
)
def test_a_missing_value_is_named(kept_as, frame, dtype, value, fault):
    frame["weight"] = pd.array([1] * 9 + [value, 0, 0], dtype)
    with pytest.raises(InputError, match=rf"'weight' has .*{fault}.* row 10 "):
        read(kept_as(frame))


def test_a_list_column_holds_the_features(kept_as):
    vectors = VALUES.astype(np.float32)
    frame = pd.DataFrame({"id": range(12), "embedding": list(vectors), "image": [b"\xff"] * 12})
    source, batch = read(kept_as(frame))
    assert_array_equal(batch.values, vectors, strict=True)
    assert (source.feature_names, batch.labels) == (None, {"id": [str(i) for i in range(12)]})
    frame["other"] = list(-vectors)
    with pytest.raises(InputError, match=r"'embedding', 'other'.* --columns"):
        open_data(kept_as(frame))
    assert_array_equal(read(kept_as(frame), columns=["other"])[1].values, -vectors)


@pytest.mark.parametrize("bad", [None, [1.0, 2.0], [1.0, np.nan, 3.0]], ids=str)
def test_a_bad_list_is_named(kept_as, bad):
    vectors = VALUES.tolist()
    vectors[9] = bad
    with pytest.raises(InputError, match=r"'embedding' has .* row 10 "):
        read(kept_as(pd.DataFrame({"embedding": vectors})))


def test_a_folder_of_parts(tmp_path, frame):
    frame["name"] = PEOPLE
    frame[:0].to_parquet(tmp_path / "part-0.parquet")
    frame[:7].to_parquet(tmp_path / "part-2.parquet")
    frame.iloc[7:, ::-1].to_parquet(tmp_path / "part-10.parquet")
    (tmp_path / "_SUCCESS").touch()
    source, batch = read(tmp_path)
    assert_array_equal(batch.values, VALUES)
    assert (source.n_rows, batch.labels) == (12, {"row": [str(i) for i in range(12)], "name": PEOPLE})


def test_a_partitioned_table_keeps_its_columns_and_loses_its_litter(tmp_path, frame):
    frame.assign(year=2024, city=["New York"] * 5 + ["Oslo"] * 7).to_parquet(tmp_path, partition_cols=["year", "city"])
    (tmp_path / "_temporary").mkdir()
    frame.to_parquet(tmp_path / "_temporary/part-0.parquet")
    source, batch = read(tmp_path)
    assert source.name == str(tmp_path)
    assert_array_equal(batch.values, VALUES)
    assert (batch.labels["year"], batch.labels["city"]) == (["2024"] * 12, ["New York"] * 5 + ["Oslo"] * 7)


def test_a_large_row_group_takes_no_more_memory_for_more_columns(tmp_path):
    values = np.random.default_rng(0).standard_normal((12_000, 768), np.float32)
    pq.write_table(pa.table(list(values.T), list(map(str, range(768)))), tmp_path / "t.parquet", use_dictionary=False)
    source, batch = read(tmp_path / "t.parquet", max_rows=5000)
    assert_array_equal(batch.values, values)
    assert source.read_overhead < 80 << 20


def test_a_large_footer_is_counted_and_read_once(tmp_path):
    values = np.random.default_rng(0).standard_normal((40, 400), np.float32)
    pq.write_table(pa.table(list(values.T), list(map(str, range(400)))), tmp_path / "t.parquet", row_group_size=1)
    source, batch = read(tmp_path / "t.parquet")
    assert_array_equal(batch.values, values)
    assert source.sequential
    assert source.read_overhead > 1000 * values.size


def test_row_groups_are_decoded_once_and_travel_small(tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(4000, 8)).astype(np.float32)
    column = pa.FixedSizeListArray.from_arrays(values.ravel(), 8)
    pq.write_table(pa.table({"x": column}), tmp_path / "t.parquet", row_group_size=2000)
    decoded, original = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_group", lambda file, i, *a, **k: decoded.append(i) or original(file, i, *a, **k)
    )
    monkeypatch.chdir(tmp_path)
    blocks = list(open_data("t.parquet").blocks(100))
    monkeypatch.chdir("/")
    assert_array_equal(np.vstack([block.read().values for block in blocks]), values)
    assert decoded == [0, 1]
    blocks[0].read()
    assert len(pickle.dumps(blocks[0])) < 2000
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda block: block.read().values, pickle.loads(pickle.dumps(blocks)))
    assert_array_equal(np.vstack(list(batches)), values)


def test_a_cut_parquet_file_is_named(tmp_path, frame):
    path = tmp_path / "t.parquet"
    path.write_bytes(frame.to_parquet()[:-50])
    with pytest.raises(InputError, match=r"t\.parquet .* cut short"):
        open_data(path)


def test_a_stray_word_in_a_frame_is_named(frame):
    frame["weight"] = frame["weight"].astype(str)
    assert_array_equal(read(frame)[1].values, VALUES)
    frame.loc[6, "weight"] = "heavy"
    with pytest.raises(InputError, match=r"'weight' has 'heavy'.* row 7 \(index '6'\)"):
        read(frame)


def test_columns_that_arrow_would_refuse():
    columns = {"n": pd.array([1, 2], "Int64"), "swapped": np.array([3, 4], ">f8"), "long": np.array([5, 6], "g")}
    assert_array_equal(read(pd.DataFrame(columns))[1].values, [[1, 3, 5], [2, 4, 6]])


def test_a_frame_without_string_names():
    source, batch = read(pd.DataFrame(VALUES), columns=[2, 0])
    assert_array_equal(batch.values, VALUES[:, [2, 0]])
    assert source.feature_names is None


def test_saved_row_numbers_are_not_a_feature(frame):
    source, batch = read(frame.reset_index(names="Unnamed: 0"))
    assert (source.feature_names, batch.labels) == (NAMES, {"row": [str(i) for i in range(12)]})


def test_a_frame_is_read_in_place_by_rows_and_by_columns(frame):
    source = open_data(frame)
    assert np.shares_memory(next(source.blocks(5)).read().values, frame.to_numpy())
    assert_array_equal(open_data(frame, exclude=["height"]).panel(slice(1, 2)).read().values, VALUES[:, 2:])
    assert source.fingerprint() == open_data(frame.copy()).fingerprint() != open_data(-frame).fingerprint()


def test_dask_partitions_that_change_type_are_never_truncated():
    def partitions(first):
        parts = [pd.DataFrame({"a": first}), pd.DataFrame({"a": [0.5, 300]})]
        return dd.from_map(lambda i: parts[i], [0, 1], meta=parts[0][:0], enforce_metadata=False)

    assert_array_equal(read(partitions([1, 2]))[1].values.ravel(), [1, 2, 0.5, 300])
    with pytest.raises(InputError, match=r"From row 3.* dtypes"):
        read(partitions(np.array([1, 2], np.uint8)))


def test_polars():
    polars = pytest.importorskip("polars")
    source, batch = read(polars.DataFrame({"name": PEOPLE, **dict(zip(NAMES, VALUES.T, strict=True))}))
    assert_array_equal(batch.values, VALUES)
    assert (source.feature_names, batch.labels) == (NAMES, {"name": PEOPLE})
