"""What gpu-pca wrote is not mistaken for data, and what a killed run left is removed."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from format_checks import assert_holds, encoded, noise, read_all, write
from oracle import ROOT

from gpu_pca import PCA, InputError, open_data
from gpu_pca.cli import main
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.io.outputs.rows import open_rows

pd = pytest.importorskip("pandas")
X = noise(12, 3, dtype=np.float64)
WRITERS = {
    ".npy": np.save,
    ".npz": np.savez,
    ".csv": lambda path, rows: pd.DataFrame(rows, columns=list("abc")).to_csv(path, index=False),
    ".parquet": lambda path, rows: pd.DataFrame(rows, columns=list("abc")).to_parquet(path, index=False),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def shards(suffix):
    os.mkdir("data")
    WRITERS[suffix](f"data/0{suffix}", X[:5])
    WRITERS[suffix](f"data/1{suffix}", X[5:])


@pytest.mark.parametrize("suffix", WRITERS)
def test_outputs_among_the_shards_are_passed_over(suffix):
    shards(suffix)
    run("fit data -k 3 -o data/model.npz")
    for kind in (".npy", ".csv", ".parquet"):
        run(f"transform data/model.npz data -o data/scores{kind}")
        run(f"reconstruct data/model.npz data -o data/restored{kind}")
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1/full", "data/checkpoints")
    for given in ("data", f"data/**/*{suffix}"):
        source = open_data(given)
        assert_holds(source, X)
        assert "passed over what gpu-pca itself wrote" in " ".join(source.notes)
    np.testing.assert_allclose(read_all(open_data("data/restored.csv")).values, X, atol=1e-12)


@pytest.mark.parametrize(("suffix", "dtype"), [(".png", np.uint8), (".tif", np.uint8), (".tif", np.float32)])
def test_reconstructed_images_beside_their_originals_are_passed_over(tmp_path, suffix, dtype):
    pixels = noise(4, 3, 2, dtype=dtype)
    kind = "PNG" if suffix == ".png" else "TIFF"
    write(tmp_path, {f"photos/{i}{suffix}": encoded(image, kind) for i, image in enumerate(pixels)})
    run("fit photos -k 2 -o model.npz")
    run("reconstruct model.npz photos -o restored")
    assert_holds(open_data("."), pixels)
    assert len(read_all(open_data("restored")).values) == 4


def test_models_checkpoints_and_reports_are_refused_by_name_and_the_remedies_work():
    pytest.importorskip("matplotlib")
    shards(".npy")
    run("fit data -k 2 -o old.npz --report page.html --checkpoint saved")
    shutil.copy(next((ROOT / "tests/fixtures/checkpoint-v1/full").iterdir()), "c.npz")
    for name, what in (("old.npz", "model"), ("saved", "checkpoint"), ("c.npz", "checkpoint"), ("page.html", "report")):
        with pytest.raises(InputError, match=f"{name}.* is a gpu-pca {what}, not data"):
            PCA(2).fit([name, "data"])
    run("transform old.npz data -o scores.csv")
    assert_holds(open_data("old.npz", dataset="components"), np.load("old.npz")["components"])


def test_scores_are_data_when_they_are_all_there_is_and_are_named_when_mixed_with_data():
    shards(".npy")
    os.mkdir("out")
    run("fit data -k 3 -o out/model.npz --scores out/scores.npy")
    assert_holds(open_data("out"), np.load("out/scores.npy"))
    assert "though gpu-pca wrote it: out/scores.npy" in open_data("data/0.npy", "out/scores.npy").notes[0]


@pytest.mark.parametrize("last", [0.0, -3.0, 2.5e-7, 1e300, 5e-324])
def test_the_mark_in_a_csv_changes_no_number(tmp_path, last):
    rows = np.array([[1.5, last], [2.0, 3.0], [4.0, 1.0]])
    with open_rows(tmp_path / "a.csv", ["a", "b"], np.float64, [], (2,)) as writer:
        writer.write(rows, {})
    assert_holds(open_data("a.csv"), rows)
    np.testing.assert_array_equal(np.loadtxt("a.csv", delimiter=",", skiprows=1), rows)
    np.testing.assert_allclose(pd.read_csv("a.csv"), rows, rtol=1e-15, atol=1e-320)


@pytest.mark.parametrize("ignored", ["_old/0.parquet", "_0.parquet", "_delta_log/0.checkpoint.parquet", "a/_b/0.pq"])
def test_parquet_that_arrow_skips_is_passed_over(ignored):
    shards(".parquet")
    os.makedirs(os.path.dirname(f"data/{ignored}"), exist_ok=True)
    WRITERS[".parquet"](f"data/{ignored}", -X)
    assert_holds(open_data("data"), pd.read_parquet("data"))
    assert_holds(open_data("data"), X)
    assert ignored in open_data("data").notes[0]
    assert_holds(open_data(f"data/{ignored}"), -X)


def test_what_a_killed_run_left_is_removed_and_a_live_writer_is_left_alone(tmp_path):
    code = "import os, pathlib; from gpu_pca.io.outputs.atomic import atomic_path\n"
    code += "with atomic_path(pathlib.Path('a.npy')) as part: part.write_text('half'); os._exit(9)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert len(os.listdir()) == 1
    old = [".a.npy.00000000-7-0123abcd.part", ".b.npy.00000000-7-0123abcd.part", ".a.npy.mine.part"]
    recent = ".a.npy.00000000-8-0123abcd.part"
    write(tmp_path, dict.fromkeys([*old, recent], b""))
    for name in old:
        os.utime(name, (0, 0))
    with atomic_path(tmp_path / "a.npy") as slow:
        slow.write_text("slow")
        with atomic_path(tmp_path / "a.npy") as quick:
            quick.write_text("quick")
    assert (tmp_path / "a.npy").read_text() == "slow"
    assert set(os.listdir()) == {"a.npy", recent, *old[1:]}
