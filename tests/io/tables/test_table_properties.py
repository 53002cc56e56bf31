"""Seeded random tables: every container gives the same numbers, and every row written is read or named."""

import gzip
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from table_helpers import read, saved

from gpu_pca import PCA, InputError, open_data
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import concatenate
from gpu_pca.io.tables.text import TextSource

WORDS = ["a", "Doe, J", 'say "hi"', "two\nlines", "x;y", "5 kg", "é", "#3", "a|b", "end", '"']


def random_frame(rng):
    n, d = rng.integers(5, 30), rng.integers(2, 7)
    frame = pd.DataFrame((rng.normal(3, 1, (n, d)) * 10.0 ** rng.integers(0, 3, d)).round(4)).add_prefix("v")
    frame.insert(rng.integers(d + 1), "name", rng.choice(WORDS, n))
    return frame


def containers(frame, folder):
    yield frame
    yield pa.table(frame)
    for name, style in {
        "t.csv": {},
        "t.tsv": {"sep": "\t", "encoding": "utf-16"},
        "t.txt": {"sep": ";", "decimal": ",", "lineterminator": "\r\n"},
        "t.out": {"sep": " ", "quoting": 2},
    }.items():
        frame.to_csv(folder / name, index=False, **style)
        yield folder / name
    yield saved(folder, gzip.compress(frame.to_csv(index=False, quoting=1).encode()), "t.csv.gz")
    frame.to_excel(folder / "t.xlsx", index=False)
    yield folder / "t.xlsx"
    frame.to_parquet(folder / "t.parquet", row_group_size=4)
    yield folder / "t.parquet"
    frame[:3].to_csv(folder / "top.csv", index=False)
    frame.iloc[3:, ::-1].to_parquet(folder / "rest.parquet", index=False)
    yield [folder / "top.csv", folder / "rest.parquet"]


@pytest.mark.filterwarnings("ignore:Text columns set aside")
@pytest.mark.parametrize("seed", range(4))
def test_every_container_and_order_of_columns_gives_one_answer(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = random_frame(rng)
    numbers = frame.drop(columns="name")
    left, singular, _ = np.linalg.svd(numbers - numbers.mean(), full_matrices=False)
    pca = PCA(2).fit(numbers)
    shuffled = frame[rng.permutation(frame.columns)]
    for data in containers(shuffled, tmp_path):
        source, batch = read(data)
        assert_array_equal(batch.values, shuffled.drop(columns="name"))
        assert batch.labels == {"name": frame["name"].tolist()}
        assert_allclose(abs(pca.transform(open_data(data))), abs(left * singular)[:, :2], rtol=1e-6, atol=1e-9)
        assert sorted(source.feature_names) == sorted(numbers)


ODD_NAMES = ['"', '"b', 'd"', '""', '"a"b', "#", "#x", "!x", "end", "NA", "'", "\\", "a\0b", "\u2028", "\x0c"]
ODD_CELLS = ['""', "#N/A", "NA", "x", '"']


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_pieces_on_threads_read_as_one_piece_does(tmp_path, separator):
    rng = np.random.default_rng(ord(separator))
    odd = [*ODD_NAMES[:-3], *ODD_CELLS, *WORDS, "", "1e999", " 5 ", "+5", "0x1", '"a\nb"', '"\n\n"', "END"]

    def outcome(source, **settings):
        vars(source).update(settings)
        try:
            batch = concatenate([block.read() for block in source.blocks(999)])
        except InputError as error:
            return re.search(r"line \d+", str(error))[0]
        return str(batch.values.tolist()), list(batch.labels["name"])

    for _ in range(25):
        rows = [[f"n{i}", f"{i % 7}.25", f"{i % 11}.5"] for i in range(1100)]
        for row in rng.integers(1080, 1100, 2):
            rows[row][rng.integers(3)] = odd[rng.integers(len(odd))]
        path = saved(tmp_path, "".join(separator.join(row) + "\n" for row in [["name", "x", "y"], *rows]))
        for gaps in (False, True):
            source = TextSource(path, ReadOptions(gaps=gaps))
            in_pieces = outcome(source, step=int(rng.integers(100, 900)), threads=2)
            assert in_pieces == outcome(source, step=1 << 20, threads=0, is_typed=False), rows[1080:]


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_every_row_written_is_read_or_named(tmp_path, separator):
    rng, whole = np.random.default_rng(ord(separator)), 0
    for _ in range(40):
        values = rng.normal(size=(rng.integers(8, 20), 3)).round(3)
        rows = [[f"n{i}", *map(repr, row)] for i, row in enumerate(values.tolist())]
        changed = rng.choice(len(rows), 3, replace=False)
        for row in changed[:2]:
            rows[row][0] = ODD_NAMES[rng.integers(len(ODD_NAMES))]
        if is_damaged := rng.random() < 0.3:
            rows[changed[2]][rng.integers(2) :] = [rng.choice(ODD_CELLS)] * 3
        text = "".join(separator.join(row) + "\n" for row in [["name", "x", "y", "z"], *rows])
        try:
            source = open_data(saved(tmp_path, text))
            source.step = rng.integers(1, 200)
            found = read(source)[1].values
        except InputError as error:
            assert int(re.search(r"line (\d+)", str(error))[1]) - 2 in changed, text
            continue
        if is_damaged:
            assert f"line {changed[2] + 2} " in " ".join(source.notes), text
            values = np.delete(values, changed[2], axis=0)
        assert_array_equal(found, values, text)
        whole += 1
    assert whole > 15
