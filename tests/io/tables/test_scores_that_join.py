"""Parquet scores keep the types of their labels, so that they can be joined to their input."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main
from gpu_pca.io.outputs import tables as writing

VALUES = np.random.default_rng(0).normal(size=(4, 3))
MOMENT = dt.datetime(2024, 3, 31, 1, 30, 0, 125)
LABELS = {
    "id": pa.array([2**62 + 1, -3, None, 0]),
    "hash": pa.array([2**64 - 1, 1, 2, 3], pa.uint64()),
    "weight": pa.array([0.1, 1e-30, None, float("inf")], pa.float32()),
    "flag": pa.array([True, False, None, True]),
    "price": pa.array([Decimal("1.50"), Decimal("1e-8"), None, Decimal(0)], pa.decimal128(12, 8)),
    "day": pa.array([MOMENT.date(), None, dt.date(1, 1, 1), dt.date(9999, 12, 31)]),
    "seen": pa.array([MOMENT, None, MOMENT, MOMENT], pa.timestamp("ns", "Europe/Paris")),
    "hour": pa.array([MOMENT.time(), None, dt.time(0), dt.time(23)]),
    "kind": pa.array(["a", "b", "a", "007"]).dictionary_encode(),
    "code": pa.array(["1", "2", "3", "4"]),
}


def scores_of(data, tmp_path, **settings):
    PCA(2).fit(data).transform(data, out=tmp_path / "scores.parquet", **settings)
    return parquet.read_table(tmp_path / "scores.parquet")


def test_labels_keep_their_types_and_stay_labels(tmp_path):
    table = pa.table({**LABELS, "embedding": VALUES.tolist()})
    parquet.write_table(table, tmp_path / "a.parquet")
    for data in (table, tmp_path / "a.parquet", [tmp_path / "a.parquet"] * 2):
        assert scores_of(data, tmp_path).select(list(LABELS))[:4].equals(pa.table(LABELS))
    assert open_data(tmp_path / "scores.parquet").feature_names == ("PC1", "PC2")


def test_a_frame_joins_back(tmp_path):
    frame = pd.DataFrame(VALUES, columns=list("abc"), index=pd.Index([7, 5, 3, 1], name="id")).assign(
        day=pd.date_range("2024-01-01", periods=4),
        seen=pd.date_range("2024-03-30", periods=4, tz="Europe/Paris"),
        batch=pd.array([1, None, 2, 2], "Int16"),
        dose=pd.Categorical([5, 5, 10, 10]),
    )
    scores = scores_of(open_data(frame, exclude=["batch"]), tmp_path).to_pandas()
    assert len(frame.reset_index().merge(scores, on=["id", "day", "seen", "batch", "dose"])) == 4


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["5", "-2", "", "9007199254740993"], pa.array([5, -2, None, 9007199254740993])),
        (["1", "2", "3", "18446744073709551615"], pa.array([1, 2, 3, 2**64 - 1], pa.uint64())),
        (["1", "2", "3", "0.5"], pa.array([1, 2, 3, 0.5])),
        (["9007199254740993", "2", "3", "0.5"], None),
        (["1", "2", "3", "007"], None),
        (["1", "2", "3", "4b"], None),
    ],
)
def test_the_numbers_of_a_text_file_are_typed_by_all_their_values(tmp_path, monkeypatch, texts, expected):
    monkeypatch.setattr(writing, "_ROW_GROUP_BYTES", 16)
    pd.DataFrame(VALUES, columns=list("abc")).assign(id=texts).to_csv(tmp_path / "a.csv", index=False)
    scores = scores_of(open_data(tmp_path / "a.csv", exclude=["id"]), tmp_path)
    assert scores["id"].combine_chunks().equals(expected or pa.array(texts))
    assert_allclose(scores["PC1"], PCA(2).fit_transform(VALUES)[:, 0])


def test_positions_on_a_grid_are_integers(tmp_path):
    scores = scores_of(open_data(VALUES.reshape(2, 2, 3), feature_axis=-1), tmp_path)
    assert scores.select([0, 1]).to_pydict() == {"axis0": [0, 0, 1, 1], "axis1": [0, 1, 0, 1]}


def test_one_column_of_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet.write_table(pa.table({"id": range(4), "x": list(VALUES.astype("f4"))}), "a.parquet")
    for command in (
        "fit a.parquet -k 3 -o model.npz --scores 1.parquet",
        "transform model.npz a.parquet -o 2.parquet --diagnostics d.csv",
    ):
        assert CliRunner().invoke(main, [*command.split(), "--list-column", "z"]).exit_code == 0
    pca = load("model.npz")
    pca.transform("a.parquet", out="3.parquet", list_column="z")
    for path in ("1.parquet", "2.parquet", "3.parquet"):
        scores = parquet.read_table(path)
        assert scores.schema.types == [pa.int64(), pa.list_(pa.float32(), 3)]
        assert_array_equal(scores["id"], range(4))
        assert_allclose(pca.inverse_transform(path), VALUES, atol=1e-5)
    for out in (None, "scores.csv"):
        with pytest.raises(InputError, match=r"Write them to a \.parquet file"):
            pca.transform("a.parquet", out=out, list_column="z")
