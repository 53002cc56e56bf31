"""gpu-pca reconstruct"""

import io
import re
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from click.testing import CliRunner
from oracle import planted, svd_pca
from PIL import Image

from gpu_pca import PCA, InputError, load
from gpu_pca.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Text columns set aside")


def pixels(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 1 << 8 * min(2, np.dtype(dtype).itemsize), shape).astype(dtype)


def expected(data, k, **settings):
    exact = svd_pca(data, k, **settings)
    return (exact.scores @ exact.components * exact.scale + exact.mean).reshape(np.shape(data))


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def reconstruct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data, output, *flags, pca=None, status=0):
        if pca is not None:
            pca.fit(data).save("model.npz")
        result = CliRunner().invoke(main, ["reconstruct", "model.npz", data, "-o", output, "-q", *flags])
        assert (result.exit_code, result.stdout) == (status, ""), (result.output, result.exception)
        return result.stderr

    return run


@pytest.fixture
def photos(tmp_path):
    images, names = pixels(5, 6, 8, 3), ["a/1.png", "a/2.bmp", "b/1.png", "c.v2.PNG", "é d.tif"]
    for image, name in zip(images, names, strict=True):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / name)
    return images


def test_images_keep_their_names_and_are_rounded_and_clipped(reconstruct, photos, tmp_path):
    assert reconstruct("photos", "out", pca=PCA(2, whiten=True)) == ""
    names = files_in(tmp_path / "out")
    assert names == ["a/1.png", "a/2.png", "b/1.png", "c.v2.PNG", "é d.tif"]
    exact = expected(photos, 2)
    assert exact.min() < -1 and exact.max() > 256
    written = [np.asarray(Image.open(tmp_path / "out" / name)) for name in names]
    np.testing.assert_allclose(written, exact.clip(0, 255), atol=0.501)
    reconstruct("photos", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), exact, atol=1e-3)


@pytest.mark.parametrize(("dtype", "shape"), [("u1", ()), ("u2", ()), ("u2", (3,)), ("f4", ())])
def test_pages_and_deep_pixels(reconstruct, dtype, shape):
    images = pixels(5, 6, 8, *shape, dtype=dtype)
    tifffile.imwrite("stack.tif", images, photometric="rgb" if shape else "minisblack")
    reconstruct("stack.tif", "out", pca=PCA())
    written = np.array([tifffile.imread(f"out/stack-{page}.tif") for page in range(1, 6)])
    assert written.dtype == dtype
    np.testing.assert_allclose(written, images, atol=0.1)


def test_an_archive_cannot_lead_out_of_the_folder_or_over_another_image(reconstruct, tmp_path):
    names = ["../up.png", f"{tmp_path}/absolute.png", "a/../../b.png", "c.jpg", "c.png", "c.png/d.png"]
    names += ["e" * 300 + ".png", "f/" * 3000 + "g.png", "h\\..\\i.png", "j.png/k.png", "j.png"]
    images = pixels(len(names), 4, 4)
    with tarfile.open("in.tar", "w") as archive:
        for image, name in zip(images, names, strict=True):
            Image.fromarray(image).save(content := io.BytesIO(), "PNG")
            member = tarfile.TarInfo(name)
            member.size = content.tell()
            archive.addfile(member, io.BytesIO(content.getvalue()))
    pca = PCA()
    assert "Wrote c.png as c~2.png" in reconstruct("in.tar", "out", pca=pca)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tar", "model.npz", "out"]
    written = {Image.open(tmp_path / "out" / name).tobytes() for name in files_in(tmp_path / "out")}
    assert len(written) == pca.n_samples_ >= 8 and written <= {image.tobytes() for image in images}


def test_no_file_is_replaced_and_a_failure_leaves_nothing(reconstruct, photos, tmp_path):
    (tmp_path / "empty").mkdir()
    reconstruct("photos", "empty", pca=PCA(2))
    assert len(files_in(tmp_path / "empty")) == 5
    Image.open(tmp_path / "photos/a/1.png").save(damaged := tmp_path / "photos/z.jpg")
    damaged.write_bytes(damaged.read_bytes()[:-20])  # which is found only when it is decoded
    before = sorted(tmp_path.rglob("*"))
    for output, message in (
        ("empty", "exists already"),
        ("photos", "exists already"),
        ("model.npz", "exists already"),
        ("photos/new", "inside the input"),
        ("absent/new", "does not exist"),
        ("new.png", "to a folder"),
        ("new", "z.jpg"),
    ):
        assert message in reconstruct("photos", output, status=2)
    assert sorted(tmp_path.rglob("*")) == before
    assert "Skipped z.jpg" in reconstruct("photos", "new", "--skip-bad")


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_table_gives_a_table_in_its_own_units(reconstruct, output):
    values = planted(30, 3, [4, 2, 1], offset=9.0) * [1, 100, 1e-3]
    frame = pd.DataFrame(values, pd.Index([f"s{i}" for i in range(30)], name="state"), ["a", "b, c", "d"])
    frame.to_csv("in.csv")
    reconstruct("in.csv", output, pca=PCA(2, scale=True))
    written = (pd.read_csv if output == "out.csv" else pd.read_parquet)(output).set_index("state")
    frame[:] = expected(values, 2, scale=True)
    pd.testing.assert_frame_equal(written, frame, rtol=1e-9, atol=0)
    assert "is an input" in reconstruct("in.csv", "in.csv", status=2)
    assert ".npy, .csv or .parquet" in reconstruct("in.csv", "out", status=2)


def test_wide_rows_stream_within_the_memory_limit(reconstruct):
    images = pixels(3, 480, 640, 3)
    PCA(2).fit(images).save("model.npz")
    np.save("in.npy", np.tile(images, (6, 1, 1, 1)))
    assert "Write an .npy" in reconstruct("in.npy", "out.parquet", "--memory-limit", "1GB", status=2)
    refusal = reconstruct("in.npy", "out.npy", "--memory-limit", "1MB", "--device", "cpu", status=2)
    needed = float(re.search(r"needs ([0-9.]+)MB", refusal)[1])
    tracemalloc.start()
    try:
        reconstruct("in.npy", "out.npy", "--memory-limit", f"{needed}MB", "--device", "cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    written = np.load("out.npy", mmap_mode="r")
    assert peak < 1e6 * needed + Path("model.npz").stat().st_size < written.nbytes
    np.testing.assert_allclose(written[-1], images[-1], atol=0.01)


def command(line, status=0):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == status, (result.output, result.exception)
    return result.stderr


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


@pytest.fixture
def X(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X := planted(40, 6, [9, 7, 5, 3, 2, 1], offset=10))
    return X


@pytest.mark.parametrize("scores", ["z.npy", "z.csv", "z.parquet", "z.parquet --list-column v"])
@pytest.mark.parametrize(
    "fitting, scoring, k, tolerance",
    [
        ("", "", 4, 1e-9),
        ("--whiten --scale", "-k 1", 1, 1e-9),
        ("--zca", "", 4, 1e-9),
        ("--whiten", "-k 2 --dtype float16", 2, 0.02),
    ],
)
def test_stored_scores_alone_restore_the_rows(X, scores, fitting, scoring, k, tolerance):
    command(f"fit x.npy -k 4 -o m.npz {fitting}")
    command(f"transform m.npz x.npy -o {scores} {scoring}")
    Path("x.npy").unlink()
    command(f"reconstruct m.npz --from-scores {scores.split()[0]} -o r.npy")
    np.testing.assert_allclose(np.load("r.npy"), expected(X, k, scale="--scale" in fitting), atol=tolerance)


@pytest.mark.parametrize("scores", ["z.csv", "z.parquet", "folder/"])
def test_stored_scores_give_a_table_its_names_and_labels_back(X, scores):
    labels = pd.DataFrame({"name": [f"=n{row}" for row in range(40)], "year": np.arange(1980, 2020)})
    labels.join(pd.DataFrame(X, columns=list("abcdef"))).to_parquet("t.parquet")
    command("fit t.parquet --exclude year -k 3 -o m.npz")
    command(f"transform m.npz t.parquet -o {scores}")
    if scores == "z.csv":  # as a user may save it again
        pd.read_csv(scores).iloc[:, ::-1].to_csv(scores, index=False)
    command(f"reconstruct m.npz --from-scores {scores} -o r.parquet")
    restored = pd.read_parquet("r.parquet")
    assert restored[["name", "year"]].values.tolist() == labels.values.tolist()
    np.testing.assert_allclose(restored[list("abcdef")], expected(X, 3), atol=1e-9)


@pytest.mark.parametrize("scores", ["z.csv", "z.parquet", "z.npy"])
@pytest.mark.parametrize("rows", ["-k 5", "-k 3 --feature-axis -1", "-k 12 --patches 2x2 --patch-stride 2x1"])
def test_stored_scores_alone_restore_the_pictures(X, photos, scores, rows):
    command(f"fit photos {rows} -o m.npz --scores {scores}")
    command(f"reconstruct m.npz --from-scores {scores} -o out")
    command(f"reconstruct m.npz --from-scores {scores} -o r.npy")
    names = ["a/1.png", "a/2.png", "b/1.png", "c.v2.PNG", "é d.tif"]
    names = [f"{row}.png" for row in range(5)] if scores == "z.npy" else names
    assert files_in(Path("out")) == names
    np.testing.assert_array_equal([read_pixels(Path("out", name)) for name in names], photos)
    np.testing.assert_allclose(np.load("r.npy"), photos, atol=1e-3)


@pytest.mark.parametrize("shape, axis", [((4, 10, 6), -1), ((4, 6, 10), 1), ((6, 4, 10), 0), ((6, 40), 0)])
def test_stored_scores_restore_the_shape_that_rows_were_cut_from(X, shape, axis):
    def shaped(rows):
        return np.moveaxis(rows.reshape(*np.delete(shape, axis), 6), -1, axis)

    np.save("x.npy", shaped(X))
    command(f"fit x.npy --feature-axis {axis} -k 2 -o m.npz --scores z.npy")
    command("reconstruct m.npz --from-scores z.npy -o r.npy")
    np.testing.assert_allclose(np.load("r.npy"), shaped(expected(X, 2)), atol=1e-9)


def test_stored_scores_restore_a_transposed_table(X):
    table = pd.DataFrame(X.T, list("abcdef"), [f"s{row}" for row in range(40)])
    table.to_csv("t.csv")
    command("fit t.csv --transpose -k 2 -o m.npz --scores z.csv")
    command("reconstruct m.npz --from-scores z.csv -o r.csv")
    restored = pd.read_csv("r.csv", index_col=0)
    assert list(restored) == list(table) and list(restored.index) == list(table.index)
    np.testing.assert_allclose(restored, expected(X, 2).T, atol=1e-9)


def test_names_in_stored_scores_cannot_lead_out_of_the_folder(X, photos, tmp_path):
    command("fit photos -k 4 -o m.npz --scores z.csv")
    names = ["../up.png", str(tmp_path / "absolute.png"), "same.png", "same.png", ".."]
    pd.read_csv("z.csv").assign(file=names).to_csv("z.csv", index=False)
    before = files_in(tmp_path)
    assert "Wrote ../up.png as up.png" in command("reconstruct m.npz --from-scores z.csv -o out")
    new = set(files_in(tmp_path)) - set(before)
    assert len(new) == 5 and all(name.startswith("out/") for name in new)


def test_scores_that_cannot_be_restored_are_refused(X, photos):
    def refusal(scores, model="m.npz"):
        message = command(f"reconstruct {model} --from-scores {scores} -o r.npy", status=2)
        assert not Path("r.npy").exists()
        return message

    command("fit x.npy -k 3 -o m.npz --scores z.csv")
    command("transform m.npz x.npy --normalize --dtype float16 -o unit.npy")
    assert "seem to be normalised" in refusal("unit.npy")
    assert "at most 3 columns" in refusal("x.npy")
    assert "takes no INPUT" in refusal("z.csv x.npy")
    scores = pd.read_csv("z.csv")
    scores[["PC1", "PC3"]].to_csv("gap.csv", index=False)
    assert "no column 'PC2'" in refusal("gap.csv")
    scores.iloc[7] = np.nan
    np.save("nan.npy", scores)
    assert "row 7" in refusal("nan.npy")
    command("reconstruct m.npz --from-scores nan.npy --missing drop-rows -o kept.npy")
    assert np.flatnonzero(np.isnan(np.load("kept.npy")).any(axis=1)).tolist() == [7]

    command("fit x.npy -k 3 --normalize -o unit.npz")
    assert "--no-normalize" in refusal("z.csv", "unit.npz")
    command("reconstruct unit.npz --from-scores z.csv --no-normalize -o plain.npy")
    np.testing.assert_allclose(np.load("plain.npy"), expected(X, 3), atol=1e-9)

    command("fit photos --patches 2x2 -k 3 -o patches.npz --scores p.csv")
    pd.read_csv("p.csv").drop(index=5).to_csv("p.csv", index=False)
    assert "do not make whole pictures" in refusal("p.csv", "patches.npz")


@pytest.mark.parametrize("other", ["--scale", "--whiten", "--no-center"])
def test_the_scores_of_another_model_are_refused(X, other):
    command("fit x.npy -k 3 -o m.npz")
    command("fit x.npy -k 2 --scores same.parquet")
    command("reconstruct m.npz --from-scores same.parquet -o rows.npy")
    command(f"fit x.npy -k 3 {other} --scores other.parquet")
    command("reconstruct m.npz --from-scores other.parquet -o wrong.npy", status=2)
    assert not Path("wrong.npy").exists()
    with pytest.raises(InputError, match="another model"):
        load("m.npz").inverse_transform("other.parquet")
