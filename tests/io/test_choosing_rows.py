"""Leaving out rows by name, listing files, and subsets of opened data."""

import contextlib
import gzip
import os
import pickle
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from oracle import assert_matches, planted, planted_bytes
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline

from gpu_pca import PCA, InputError, load, open_data
from gpu_pca.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PIXELS = planted_bytes(24, 6 * 8)
NAMES = [f"{'cats' if row < 12 else 'dogs'}/café {row}.png" for row in range(24)]
VALUES = planted(24, 5, [9, 4, 1])
DROPPED = [3, 14]
KEPT = np.delete(np.arange(24), DROPPED)


@pytest.fixture(autouse=True)
def files(tmp_path):
    with contextlib.chdir(tmp_path):
        for name, row in zip(NAMES, PIXELS, strict=True):
            os.makedirs(os.path.dirname(f"photos/{name}"), exist_ok=True)
            Image.fromarray(row.reshape(6, 8)).save(f"photos/{name}")
        with tarfile.open("photos.tar", "w") as archive:
            for name in NAMES:
                archive.add(f"photos/{name}", name)
        np.save("x.npy", VALUES)
        yield


def run(command):
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 0, result.output


def rows_of(data, most=5):
    blocks = [block.read().values for block in data.blocks(most)]
    assert max(block.shape[0] for block in blocks) <= most
    return np.concatenate([block.toarray() if scipy.sparse.issparse(block) else block for block in blocks])


SAVED = {
    "plain": lambda names: "\n".join(names).encode(),
    "notepad": lambda names: ("\r\n\r\n".join(names) + " \r\n").encode("utf-8-sig"),
    "powershell": lambda names: "\r\n".join(name.replace("/", "\\") for name in names).encode("utf-16"),
    "excel": lambda names: "\r\n".join(f'"{name}",' for name in names).encode("cp1252"),
    "macos": lambda names: unicodedata.normalize("NFD", "\r".join(names)).encode(),
    "find": lambda names: "".join(f"./photos/{name}\n" for name in names).encode(),
    "absolute": lambda names: "\n".join(os.path.abspath(f"photos/{name}") for name in names * 2).encode(),
    "heading": lambda names: "\n".join(["file", *names]).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_list_as_people_save_it(saved):
    Path("drop.txt").write_bytes(SAVED[saved]([NAMES[row] for row in DROPPED]))
    Path("keep.txt").write_bytes(SAVED[saved]([NAMES[row] for row in KEPT]))
    for flag in ("--exclude-rows drop.txt", "--files-from keep.txt"):
        run(f"fit photos -k 2 {flag} -o m.npz --scores s.csv")
        assert_matches(load("m.npz"), PIXELS[KEPT])
        assert list(pd.read_csv("s.csv").file) == [NAMES[row] for row in KEPT]
        assert len(load("m.npz").transform("photos")) == 24  # the model does not keep the list


def test_an_image_that_is_left_out_may_be_damaged_or_of_another_size():
    Path(f"photos/{NAMES[3]}").write_bytes(b"\x89PNG")
    Image.new("RGB", (3, 3)).save(f"photos/{NAMES[14]}")
    data = open_data("photos", exclude_rows=[NAMES[row] for row in DROPPED])
    assert_matches(PCA(2).fit(pickle.loads(pickle.dumps(data))), PIXELS[KEPT])
    assert "Left out 2 of 24" in data.notes[0]


@pytest.mark.parametrize("kind", ["tar", "csv", "parquet", "frame", "transposed", "npy", "two inputs"])
def test_rows_are_left_out_by_the_names_that_their_scores_have(kind):
    frame = pd.DataFrame(VALUES, pd.Index([f"=s,{row}" for row in range(24)], name="sample"), list("abcde"))
    frame.to_csv("x.csv")
    frame.to_parquet("x.parquet")
    frame.T.to_csv("t.csv")
    inputs = {"tar": ["photos.tar"], "frame": [frame], "transposed": ["t.csv"], "two inputs": [frame[:9], frame[9:]]}
    given, options = inputs.get(kind, [f"x.{kind}"]), {"transpose": kind == "transposed"}
    scores = PCA(2).fit(data := open_data(*given, **options)).scores(data)
    data = open_data(*given, exclude_rows=scores.index[DROPPED], **options)
    pca = PCA(2).fit(data)
    assert_matches(pca, (PIXELS if kind == "tar" else VALUES)[KEPT])
    assert kind == "npy" or list(pca.scores(data).index) == list(scores.index[KEPT])


@pytest.mark.parametrize("kind", ["numbers", "places", "pairs"])
def test_rows_are_left_out_by_the_names_that_the_report_gives(kind):
    np.save("a.npy", VALUES[:10])
    np.save("b.npy", VALUES[10:])
    index = pd.MultiIndex.from_product([list("ABCD"), [f"y{year}" for year in range(6)]], names=["state", "year"])
    inputs, names = {
        "numbers": (["x.npy"], ["Row 4", "Row 15"]),
        "places": (["a.npy", "b.npy"], ["a.npy, row 4", "b.npy, row 5"]),
        "pairs": ([pd.DataFrame(VALUES, index)], ["A, y3", "C, y2"]),
    }[kind]
    assert_matches(PCA(2).fit(open_data(*inputs, exclude_rows=names)), VALUES[KEPT])


@pytest.mark.parametrize("inputs", ["x.npy", "x.csv", "x.npy more/x.npy", "x.npy x.npy"])
def test_the_lines_of_the_diagnostics_name_their_rows(inputs):
    np.savetxt("x.csv", VALUES, delimiter=",", header="a,b,c,d,e", comments="")
    os.mkdir("more")
    np.save("more/x.npy", VALUES)
    run(f"fit {inputs} -k 2 --diagnostics d.csv")
    found, paths = pd.read_csv("d.csv").iloc[DROPPED], inputs.split()
    found.line.to_csv("lines.txt", index=False)
    if len(paths) == 1:
        for names in (found.line, Path("lines.txt")):
            assert_matches(PCA(2).fit(open_data(*paths, exclude_rows=names)), VALUES[KEPT])
    else:
        with pytest.raises(InputError, match="Several inputs"):
            open_data(*paths, exclude_rows=Path("lines.txt"))
    data = open_data(*paths, exclude_rows=found.input + ", line " + found.line.astype(str))
    np.testing.assert_array_equal(rows_of(data), np.vstack([VALUES[KEPT], *[VALUES] * (len(paths) - 1)]))


def test_names_that_could_mean_other_rows_need_a_heading():
    pd.DataFrame(VALUES, columns=list("abcde")).assign(id=np.arange(1, 25)).to_csv("x.csv")
    for path, heading, names in [("x.npy", "index", "3\n14"), ("x.npy", "line", "4\n15"), ("x.csv", "id", "4\n15")]:
        Path("drop.txt").write_text(names)
        with pytest.raises(InputError, match="heading"):
            open_data(path, exclude_rows=Path("drop.txt"))
        Path("drop.txt").write_text(f"{heading}\n{names}")
        assert_matches(PCA(2).fit(open_data(path, exclude_rows=Path("drop.txt"))), VALUES[KEPT])


def test_rows_on_a_grid_are_left_out_by_their_positions():
    np.save("grid.npy", VALUES.reshape(2, 3, 4, 5))
    scores = PCA(2).fit(data := open_data("grid.npy", feature_axis=-1)).scores(data)
    for names in (scores.index[DROPPED], ["axis0 0, axis1 0, axis2 3", "axis0 1, axis1 0, axis2 2"]):
        assert_matches(PCA(2).fit(open_data("grid.npy", feature_axis=-1, exclude_rows=names)), VALUES[KEPT])


def test_a_gap_counts_only_in_a_row_that_is_kept():
    frame = pd.DataFrame(VALUES.copy(), [f"s{row}" for row in range(24)], list("abcde"))
    frame.iloc[DROPPED, 2] = np.nan
    frame.to_csv("x.csv")
    for data in (open_data("x.csv", exclude_rows=["s3", "s14"]), open_data("x.csv")[KEPT]):
        assert_matches(PCA(2).fit(data), VALUES[KEPT])
    with pytest.raises(InputError, match=r"NaN: line 16 of .*x\.csv, column 'c'"):
        PCA(2).fit(open_data("x.csv", exclude_rows=["s3"]))


@pytest.mark.parametrize("name", ["photos", "photos.tar", "x.npy"])
def test_a_name_that_matches_nothing_is_refused(name):
    with pytest.raises(InputError, match=r"No row of .* is named 'cats/0\.png'"):
        open_data(name, exclude_rows=[3 if name == "x.npy" else NAMES[3], "cats/0.png"])


def test_lists_that_cannot_be_used():
    Path("empty.txt").touch()
    Path("keep.txt").write_text(f"{NAMES[0]}\ncats/absent.png")
    assert len(open_data("photos", exclude_rows=Path("empty.txt"))) == 24
    for options, message in [
        ({"files_from": "empty.txt"}, "is empty"),
        ({"files_from": "absent.txt"}, "cannot be read"),
        ({"files_from": "x.npy"}, "not text"),
        ({"files_from": "keep.txt"}, r"'cats/absent\.png', which is no file of photos"),
        ({"exclude_rows": NAMES}, "every image"),
    ]:
        with pytest.raises(InputError, match=message):
            open_data("photos", **options)


@pytest.mark.parametrize("flag", ["--exclude-rows", "--files-from"])
def test_no_output_replaces_a_list(flag):
    Path("list.csv").write_text(text := "\n".join(NAMES[:5]))
    result = CliRunner().invoke(main, f"fit photos -k 2 {flag} list.csv --scores list.csv".split())
    assert "is an input of this job" in result.output and Path("list.csv").read_text() == text


def test_a_list_of_inputs_stands_in_for_them():
    os.mkdir("lists")
    np.save("lists/beside.npy", VALUES[:4] * 2)
    Path("lists/all.txt").write_text("beside.npy\nx.npy\n")
    run("fit --files-from lists/all.txt -k 2 -o m.npz")
    run("transform m.npz x.npy --files-from lists/all.txt -o s.npy")
    assert_matches(pca := load("m.npz"), rows := np.vstack([VALUES[:4] * 2, VALUES]))
    np.testing.assert_allclose(np.load("s.npy"), pca.transform(np.vstack([VALUES, rows])))


@pytest.mark.parametrize(
    "kind", ["photos", "photos.tar", "x.npy", "x.npz", "x.idx.gz", "sparse.npz", "x.csv", "shards"]
)
def test_subsets_hold_the_rows_that_an_array_s_would(kind):
    np.savez_compressed("x.npz", VALUES)
    Path("x.idx.gz").write_bytes(gzip.compress(b"\0\0\x0e\x02\0\0\0\x18\0\0\0\x05" + VALUES.astype(">f8").tobytes()))
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_matrix(VALUES))
    np.savetxt("x.csv", VALUES, delimiter=",")
    os.mkdir("shards")
    for number, part in enumerate(np.array_split(VALUES, 3)):
        np.save(f"shards/{number}.npy", part)
    data, rows = open_data(kind), PIXELS if "photos" in kind else VALUES
    assert len(data) == 24 and data.shape == ((24, 6, 8) if "photos" in kind else (24, 5))
    shuffled = np.random.default_rng(0).integers(-24, 24, 30)
    for key in (slice(2, 19), slice(None, None, -3), KEPT, shuffled, np.arange(24) % 5 == 0, [7]):
        np.testing.assert_array_equal(rows_of(data[key]), rows[key])
        assert len(data[key].labels) == len(data[key]) == len(rows[key])
    nested = pickle.loads(pickle.dumps(data[shuffled][5:]))
    assert_matches(PCA(2).fit(nested), rows[shuffled][5:])
    assert len(data[[]]) == 0


@pytest.mark.parametrize("count", [20, 60_000])
def test_a_shuffled_subset_of_a_long_file(count):
    rng = np.random.default_rng(0)
    np.save("long.npy", rows := rng.random((40_000, 64)))
    chosen = rng.integers(0, len(rows), count)
    np.testing.assert_array_equal(rows_of(open_data("long.npy")[chosen], 5000), rows[chosen])


def test_no_other_image_is_decoded():
    data, damaged = open_data("photos"), Path(f"photos/{NAMES[3]}")
    before = damaged.stat()
    damaged.write_bytes(bytes(before.st_size))
    os.utime(damaged, ns=(before.st_atime_ns, before.st_mtime_ns))  # so that only decoding can tell
    assert list(data.labels.file) == NAMES and list(data[[20, 4]].labels.folder) == ["dogs", "cats"]
    assert_matches(PCA(2).fit(data[KEPT]), PIXELS[KEPT])
    good = open_data("photos", skip_bad=True)
    assert list(good.labels.file) == NAMES[:3] + NAMES[4:] and list(good[2:4].labels.file) == NAMES[2:5:2]
    np.testing.assert_array_equal(rows_of(good[2:4]), PIXELS[2:5:2])


def test_wrong_keys():
    data = open_data("x.npy")
    for key, error in [(24, IndexError), ([True], IndexError), ("a", TypeError), ((slice(3), 1), TypeError)]:
        with pytest.raises(error):
            data[key]


@pytest.mark.parametrize("cv", [3, ShuffleSplit(2, test_size=0.3, random_state=0)], ids=["folds", "shuffled"])
def test_scikit_learn_cross_validates_an_image_set(cv):
    data = open_data("photos")
    pipeline, classes = make_pipeline(PCA(3), LogisticRegression()), data.labels.folder
    settings = {"cv": cv, "scoring": "neg_log_loss", "error_score": "raise"}
    on_files, in_memory = (cross_val_score(pipeline, X, classes, **settings) for X in (data, PIXELS))
    np.testing.assert_allclose(on_files, in_memory, rtol=1e-3)
    search = GridSearchCV(pipeline, {"pca__n_components": [2, 3]}, **settings).fit(data, classes)
    np.testing.assert_allclose(search.cv_results_["mean_test_score"][1], in_memory.mean(), rtol=1e-3)


def test_the_repr_is_one_short_line():
    expected = "<open_data photos: 24 rows × 12 features (3×4), uint8, resize=(4, 3)>"
    assert repr(open_data("photos", resize=(4, 3))) == expected
    assert len(repr(open_data("x.npy", exclude_rows=range(20)))) < 120
