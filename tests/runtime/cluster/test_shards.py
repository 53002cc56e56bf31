"""`transform` into a folder: a file of scores for each input file."""

import json
import os
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from cluster_helpers import LOOPBACK, photos, start_cli, wait_for
from oracle import planted, svd_pca

from gpu_pca import PCA
from gpu_pca.cli import main
from gpu_pca.core import shards as sharding

X = planted(600, 12, 1 / np.arange(1, 13))
SCORES = svd_pca(X, 3).scores
NAMES = ["a", "deep/a", "z z.v1"]
PCS = ["PC1", "PC2", "PC3"]


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    for name, part in zip(NAMES, np.split(X, 3), strict=True):
        np.save(f"in/{name}.npy", part)
    PCA(3).fit(X).save("m.npz")


def invoke(line):
    return CliRunner().invoke(main, ["transform", *line.split()], catch_exceptions=False)


def run(line, status=0):
    result = invoke(line)
    assert result.exit_code == status, result.stderr
    return result.stderr


def outputs(folder="out"):
    """The visible files, with what tells one writing of each from another."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".gpu-pca" not in path.parts)
    return {path.relative_to(folder).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def rewritten(line):
    before = outputs()
    run(line)
    return sorted(name for name, version in outputs().items() if before.get(name) != version)


def assert_right():
    np.testing.assert_allclose(np.vstack([np.load(f"out/{name}.npy") for name in NAMES]), SCORES, atol=1e-9)


def test_a_rerun_does_only_what_is_missing_or_stale():
    line, every = "m.npz in -o out/", [f"{name}.npy" for name in NAMES]
    assert rewritten(line) == every
    assert_right()
    shutil.copy("m.npz", "same.npz")
    assert rewritten("same.npz in/ -o out --device cpu --memory-limit 1GB -q") == []

    np.save("in/new.npy", X[:7])
    np.save("in/a.npy", X[:200][::-1])
    Path("out/z z.v1.npy").unlink()
    assert rewritten(line) == ["a.npy", "new.npy", "z z.v1.npy"]
    np.testing.assert_allclose(np.load("out/a.npy"), SCORES[:200][::-1], atol=1e-9)
    Path("out/new.npy").write_bytes(b"edited")
    assert rewritten(line) == ["new.npy"]

    assert len(rewritten(f"{line} --missing mean")) == 4
    PCA(2).fit(X).save("m.npz")
    assert len(rewritten(f"{line} --missing mean")) == 4 and np.load("out/new.npy").shape == (7, 2)
    assert len(list(Path("out/.gpu-pca").rglob("*-*"))) == 4


@pytest.mark.parametrize(("given", "flags", "written"), [("parquet", "", "parquet"), ("csv.gz", "--format csv", "csv")])
def test_tables_keep_their_ids_and_labels(given, flags, written):
    table = pd.DataFrame(X).add_prefix("c").assign(key=[f"r{row}" for row in range(600)], kind=["u", "v"] * 300)
    PCA(3).fit(table.iloc[:, :12]).save("m.npz")
    Path("tables").mkdir()
    for number, rows in enumerate([slice(0, 400), slice(400, 600), slice(0, 0)]):
        getattr(table[rows], f"to_{written}")(f"tables/{number}.{given}", index=False)
    assert "1 of 3 files, which have no rows" in run(f"m.npz tables -o out/ {flags}")
    assert sorted(outputs()) == [f"0.{written}", f"1.{written}"]
    scores = pd.concat(getattr(pd, f"read_{written}")(f"out/{number}.{written}") for number in range(2))
    assert scores[["key", "kind"]].to_numpy().tolist() == table[["key", "kind"]].to_numpy().tolist()
    np.testing.assert_allclose(scores[PCS], SCORES, atol=1e-9)
    shutil.copy(f"tables/2.{given}", f"tables/1.{given}")
    run(f"m.npz tables -o out/ {flags}")
    assert list(outputs()) == [f"0.{written}"]


def test_archives_of_photos_get_a_table_each():
    pixels = photos(Path("photos"), count=8)
    PCA(3).fit("photos").save("m.npz")
    for name in ("tars/one", "tars/two"):
        shutil.make_archive(name, "gztar", "photos")
    run("m.npz tars -o out/ --list-column embedding")
    assert sorted(outputs()) == ["one.parquet", "two.parquet"]
    scores = pd.read_parquet("out/two.parquet").sort_values("file")
    np.testing.assert_allclose(np.stack(scores["embedding"]), svd_pca(pixels, 3).scores, atol=1e-3)


def test_a_zarr_store_is_stale_when_a_chunk_changes():
    store = pytest.importorskip("zarr").create_array("x.zarr", data=X, chunks=(100, 12))
    assert (rewritten("m.npz x.zarr -o out/"), rewritten("m.npz x.zarr -o out/")) == (["x.parquet"], [])
    store[:100] = X[100:200]
    assert rewritten("m.npz x.zarr -o out/") == ["x.parquet"]


def test_the_size_and_shape_of_the_scores_are_options_like_any_other():
    line = "m.npz in -o out/"
    for flags in ("", "-k 2", "--normalize", "--dtype float16"):
        line = f"{line} {flags}"
        assert (len(rewritten(line)), rewritten(line)) == (3, [])
    scores, expected = np.load("out/a.npy"), SCORES[:200, :2]
    assert scores.dtype == np.float16
    np.testing.assert_allclose(scores, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-3)


def test_shares_together_cover_every_file_once():
    assert [rewritten(f"m.npz in -o out/ --share {number}/4") for number in (3, 1, 4, 2)] == [
        ["z z.v1.npy"],
        ["a.npy"],
        [],
        ["deep/a.npy"],
    ]
    assert rewritten("m.npz in -o out/") == []


def test_outputs_within_the_input_folder_are_not_scored_again():
    run("m.npz in -o in/scores/")
    before = outputs("in")
    run("m.npz in -o in/scores/")
    assert outputs("in") == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in/a.npy in/deep -o out/", "would both be written to out/a.npy"),
        ("in in/a.npy -o out/", "would both be written"),
        ("in -o in/", "is an input"),
        ("in -o mine/", "gpu-pca did not write it"),
        ("in -o m.npz/", "Cannot write in"),
        ("in -o out/ --list-column z", "Parquet"),
        ("in -o out/ --diagnostics d.csv", "one file"),
        ("in -o out/ --share 0/4", "1/16"),
        ("in -o z.npy --format csv", "FOLDER/"),
    ],
)
def test_a_clash_is_refused_before_anything_is_written(line, message):
    Path("mine").mkdir()
    np.save("mine/z z.v1.npy", X)
    before = outputs(".")
    assert message in run(f"m.npz {line}", status=2)
    assert outputs(".") == before


def test_the_scores_of_another_input_are_not_replaced():
    run("m.npz in/deep -o out/")
    before = outputs()
    assert "holds the scores of another file" in run("m.npz in -o out/", status=2) and outputs() == before
    Path("out/a.npy").unlink()
    run("m.npz in -o out/")
    assert_right()


def test_a_bad_file_holds_up_no_other():
    np.save("in/b.npy", X[:, :5])
    Path("in/c.npy").write_bytes(Path("in/a.npy").read_bytes()[:500])
    assert re.search(r"(?s)2 of 5 files could not be scored.*b\.npy.*c\.npy", run("m.npz in -o out/", status=2))
    assert_right()
    for name in "bc":
        np.save(f"in/{name}.npy", X)
    assert rewritten("m.npz in -o out/") == ["b.npy", "c.npy"]


def test_threads_score_files_side_by_side(monkeypatch):
    meeting, write = threading.Barrier(2, timeout=60), sharding.write_scores
    monkeypatch.setattr(sharding, "available_threads", lambda: 2)
    monkeypatch.setattr(sharding, "write_scores", lambda *given, **more: (meeting.wait(), write(*given, **more)))
    np.save("in/b.npy", X)
    run("m.npz in -o out/ --device cpu")
    assert_right()
    np.testing.assert_allclose(np.load("out/b.npy"), SCORES, atol=1e-9)


def test_files_that_need_all_the_memory_are_scored_alone(monkeypatch):
    monkeypatch.setattr(sharding, "available_threads", lambda: 2)
    monkeypatch.setattr(sharding, "LEAST_TASK_BYTES", 1)
    np.save("in/b.npy", X)
    enough = next(
        size
        for size in 2 ** np.arange(10, 30)
        if not invoke(f"m.npz in/b.npy -o z.npy --memory-limit {size}").exit_code
    )
    run(f"m.npz in -o out/ --device cpu --memory-limit {enough}")
    assert_right()


def test_a_dry_run_takes_and_refuses_what_the_command_does():
    pd.DataFrame(X[:0]).add_prefix("v").to_parquet("empty.parquet")
    for flag in ("--dry-run", ""):
        run(f"m.npz empty.parquet -o out/ {flag}")
        assert "Cannot write in" in run(f"m.npz in -o m.npz/out/ {flag}", status=2)


def test_a_dry_run_counts_what_is_due_and_writes_nothing():
    def foretold():
        return json.loads(invoke("m.npz in -o out/ --dry-run --json").stdout)

    first = foretold()
    assert first["due"] == 3 and not Path("out").exists()
    run("m.npz in -o out/")
    written = sum(path.stat().st_size for path in Path("out").rglob("*.npy"))
    assert first["estimate"]["output_bytes"] == pytest.approx(written, rel=0.05)
    assert (foretold()["due"], foretold()["estimate"]["output_bytes"]) == (0, 0)


def test_workers_write_the_files_themselves():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **LOOPBACK) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(os.chdir, "/")  # relative names are the driver's
        run(f"m.npz in -o out/ --scheduler {cluster.scheduler_address}")
        assert_right()
        assert rewritten("m.npz in -o out/") == []


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--workers", 2]], ids=["alone", "workers"])
def test_kills_lose_and_repeat_nothing(tmp_path, flags):
    kills, rng = int(os.environ.get("GPU_PCA_TEST_KILLS", "3")), np.random.default_rng(0)
    line = ["transform", tmp_path / "m.npz", tmp_path / "many", "-o", f"{tmp_path}/out/", *flags]
    rows, seen = {}, {}
    Path("many").mkdir()
    while kills:
        for number in range(len(rows), len(seen) + 60):  # new shards keep arriving
            rows[f"{number}.npy"] = rng.integers(len(X), size=500)
            np.save(f"many/{number}.npy", X[rows[f"{number}.npy"]])
        with start_cli(*line, TMPDIR=tmp_path) as process:
            wait_for(lambda seen=seen: Path("out").exists() and len(os.listdir("out")) > len(seen) + 1)
            time.sleep(rng.uniform(0, 0.015))
            os.killpg(process.pid, signal.SIGKILL)
        kills -= len(outputs()) < len(rows)
        assert seen.items() <= outputs().items()
        seen = outputs()
    with start_cli(*line) as process:
        assert process.wait() == 0
    assert seen.items() <= outputs().items() and outputs().keys() == rows.keys()
    assert not list(Path("out/.gpu-pca/writing").iterdir())
    for name, chosen in rows.items():
        np.testing.assert_allclose(np.load(f"out/{name}"), SCORES[chosen], atol=1e-9)
