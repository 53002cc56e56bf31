"""Tables that hold a whole row in one cell."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import svd_pca
from pyarrow import parquet
from scipy import sparse

from gpu_pca import PCA, InputError, open_data
from gpu_pca.io.source import concatenate
from gpu_pca.scratch import ScratchArray

VALUES = np.random.default_rng(0).normal(size=(12, 6)).round(4)
SPARK = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def read(data, **options):
    return concatenate([block.read() for block in open_data(data, **options).blocks(5)])


def saved(path, **columns):
    parquet.write_table(pa.table(columns), path, row_group_size=5)
    return path


WRITTEN_AS = {
    "python": lambda row: str(row.tolist()),
    "numpy": lambda row: np.array2string(row, max_line_width=30),
    "repr": lambda row: np.array_repr(row.astype("f4"), max_line_width=40),
    "numpy scalars": lambda row: str(list(row)),
    "tuple": lambda row: str(tuple(row.tolist())),
    "postgres": lambda row: "{" + ",".join(map(str, row)) + "}",
    "a batch of one": lambda row: f"tensor([{row.tolist()}], device='cuda:0')",
}


@pytest.mark.parametrize("written", WRITTEN_AS.values(), ids=WRITTEN_AS)
def test_vectors_written_as_text(tmp_path, written):
    frame = pd.DataFrame({"id": range(100, 112), "text": "a, b", "embedding": list(map(written, VALUES))})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (tmp_path / "a.csv", tmp_path / "a.parquet", frame):
        batch = read(data)
        assert_array_equal(batch.values, VALUES)
        assert batch.labels["id"][3] == "103"


@pytest.mark.parametrize("sep", [",", "\t", ";"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("columns", [["embedding"], ["word", "embedding"]])
def test_vectors_without_a_column_of_numbers(tmp_path, sep, header, columns):
    frame = pd.DataFrame({"word": list("abcdefghijkl"), "embedding": VALUES.tolist()})
    frame[columns].to_csv(tmp_path / "a.csv", index=False, sep=sep, header=header)
    assert_array_equal(read(tmp_path / "a.csv").values, VALUES)


def test_long_vectors_that_numpy_wrapped_over_many_lines(tmp_path):
    values = np.random.default_rng(0).normal(size=(20, 768)).round(4)
    pd.DataFrame({"text": "one two", "embedding": list(values)}).to_csv(tmp_path / "a.csv")
    assert_array_equal(read(tmp_path / "a.csv").values, values)


def test_a_list_is_never_split_at_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"word,{row}\n" for row in VALUES.tolist()))
    with pytest.raises(InputError, match="Put each list in double quotes"):
        open_data(tmp_path / "a.csv")


def test_a_box_beside_more_numbers_is_a_label_unless_it_is_named(tmp_path):
    frame = pd.DataFrame(VALUES[:, :4], columns=list("abcd")).assign(box=VALUES[:, 4:].tolist())
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    assert_array_equal(read(path).values, VALUES[:, :4])
    assert_array_equal(read(path, columns=["d", "box", "a"]).values, VALUES[:, [3, 4, 5, 0]])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1, 2, 3]", "3 numbers at line 9 .* but 6 in the first row"),
        ("[1, 2, 3, 4, 5, 6", "it ends in .* at line 9"),
        ("", "it is empty.* at line 9"),
        ("[1, 2, 3, nan, 5, 6]", "missing value .* at line 9"),
        ("[1 2 3 ... 8 9]", "shortened"),
        ("[0,5, 1,5, 2,5]", "'0,5' is not a plain number"),
        ("(6,[0,3],[1.0,2.0,3.0])", "no list of numbers"),
    ],
)
def test_a_faulty_vector_is_named(tmp_path, cell, message):
    cells = [cell if row == 7 else str(values) for row, values in enumerate(VALUES.tolist())]
    pd.DataFrame({"id": range(12), "embedding": cells}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv")


def test_lists_of_lists_keep_their_shape(tmp_path):
    tokens = VALUES.astype("f4").reshape(12, 2, 3).tolist()
    path = saved(tmp_path / "a.parquet", id=range(12), x=pa.array(tokens, pa.list_(pa.list_(pa.float32()))))
    for data in (path, parquet.read_table(path), pd.read_parquet(path)):
        assert open_data(data).sample_shape == (2, 3)
        assert_array_equal(read(data).values, VALUES.astype("f4"))
    assert open_data(path).dtype == "f4"
    tokens[7] = [[1, 2], [3, 4, 5, 6]]
    with pytest.raises(InputError, match=r"2×2 numbers at row 8 .* but 2×3"):
        read(saved(path, x=tokens))
    assert_array_equal(read(saved(path, boxes=tokens, flat=VALUES[:, :2].tolist())).values, VALUES[:, :2])


@pytest.mark.parametrize("lengths", [[2] * 6, [2, 1, 3, 1, 1, 4]])
def test_each_text_may_have_its_own_number_of_tokens(tmp_path, lengths):
    tokens = [part.tolist() for part in np.split(VALUES, np.cumsum(lengths)[:-1])]
    for part in (0, 1):
        saved(tmp_path / f"{part}.parquet", id=range(3 * part, 3 * part + 3), tokens=tokens[3 * part :][:3])
    for data in (tmp_path, parquet.read_table(tmp_path)):
        batch = read(data, feature_axis=-1)
        assert_array_equal(batch.values, VALUES)
        assert list(map(int, batch.labels["id"])) == np.repeat(range(6), lengths).tolist()
    pca = PCA(2).fit(open_data(tmp_path, feature_axis=-1))
    assert_allclose(pca.transform(tmp_path).reshape(12, 2), PCA(2).fit_transform(VALUES), atol=1e-9)


def spark_vectors(matrix):
    """Every third is dense, as VectorAssembler chooses for each row."""
    return [
        {"type": 0, "size": len(row), "indices": np.flatnonzero(row), "values": row[row != 0]}
        if number % 3
        else {"type": 1, "size": None, "indices": None, "values": row}
        for number, row in enumerate(matrix)
    ]


@pytest.mark.parametrize("width", [7, 5000])
def test_spark_vectors(tmp_path, width):
    matrix = sparse.random(12, width, 0.3, random_state=0).toarray()
    matrix[4] = 0
    for part in (0, 1):
        vectors = pa.array(spark_vectors(matrix[6 * part :][:6]), SPARK)
        path = saved(tmp_path / f"part-{part}.parquet", label=[1.0] * 6, features=vectors)
    values = read(tmp_path).values
    assert sparse.issparse(values) == (width > 4096)
    assert_array_equal(sparse.csr_matrix(values).toarray(), matrix)
    assert_array_equal(read(pd.read_parquet(path)[1:]).values, matrix[7:])
    assert_allclose(PCA(2).fit(tmp_path).explained_variance_, svd_pca(matrix).variances[:2], rtol=1e-5)


@pytest.mark.parametrize(
    ("row", "change", "message"),
    [
        (7, {"size": 9}, "9 numbers at row 8"),
        (7, {"indices": [0, 1, 2, 3, 4, 6]}, "row 8 .* do not fit"),
        (7, {"indices": [0]}, "row 8 .* do not fit"),
        (7, {"values": [np.nan] * 6}, "missing value .* row 8"),
        (0, {"type": 0, "size": 2**31 - 1, "indices": range(6)}, "the limit is 67,108,864"),
    ],
)
def test_a_faulty_spark_vector_is_named(tmp_path, row, change, message):
    vectors = spark_vectors(VALUES)
    vectors[row] |= change
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path / "a.parquet", features=pa.array(vectors, SPARK)))


def test_cells_that_hold_another_librarys_arrays():
    xarray = pytest.importorskip("xarray")
    cells = np.empty(12, object)
    for row, values in enumerate(VALUES):
        cells[row] = xarray.DataArray(values)
    assert_array_equal(read(pd.DataFrame({"id": range(12), "x": cells})).values, VALUES)


@pytest.mark.parametrize(("limit", "is_whole"), [(None, True), ("300MB", False)])
def test_large_row_groups_are_decoded_side_by_side_if_there_is_room(tmp_path, monkeypatch, limit, is_whole):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 2)
    monkeypatch.setattr("gpu_pca.io.tables.parquet.MAX_WHOLE_GROUP_BYTES", 1000)
    rows, whole, read = np.random.default_rng(0).normal(size=(90_000, 20)), [], parquet.ParquetFile.read_row_group
    monkeypatch.setattr(parquet.ParquetFile, "read_row_group", lambda *a, **k: whole.append(1) or read(*a, **k))
    for number, part in enumerate(np.split(rows, 3)):
        lists = pa.FixedSizeListArray.from_arrays(part.ravel(), 20)
        parquet.write_table(pa.table({"embedding": lists}), tmp_path / f"{number}.parquet")
    scores = PCA(2, device="cpu", memory_limit=limit).fit_transform(tmp_path)
    assert bool(whole) == is_whole
    np.testing.assert_allclose(scores, svd_pca(rows, 2).scores, atol=1e-8)


@pytest.mark.parametrize(("limit", "spills"), [(None, False), ("300MB", True)])
def test_a_large_group_of_plain_columns_stays_off_the_disk_if_there_is_room(tmp_path, monkeypatch, limit, spills):
    monkeypatch.setattr("gpu_pca.core.job.available_threads", lambda: 2)
    rows, written, write = np.random.default_rng(0).normal(size=(150_000, 9)) * range(1, 10), [], ScratchArray.write
    monkeypatch.setattr(ScratchArray, "write", lambda *arguments: written.append(1) or write(*arguments))
    columns = [*rows.T[:7], rows[:, 7].astype(np.float32), rows[:, 8].astype(np.int16)]
    parquet.write_table(pa.table(columns, [f"v{i}" for i in range(9)]), tmp_path / "x.parquet")
    scores = PCA(2, device="cpu", memory_limit=limit).fit_transform(tmp_path / "x.parquet")
    assert bool(written) == spills
    np.testing.assert_allclose(scores, svd_pca(np.stack(columns, axis=1), 2).scores, atol=1e-8)
