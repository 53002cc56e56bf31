"""Checkpoints within one process. A copy of the folder after a write is what SIGKILL would leave behind."""

import errno
import gzip
import json
import os
import re
import shutil
import signal
import time
import zipfile
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from cluster_helpers import Said, Watched, assert_right, assert_same, fit, photos, rows_for, saved
from oracle import ROOT, SOLVERS, planted

from gpu_pca import PCA, AccuracyWarning, InputError, open_data
from gpu_pca.backends.cpu import backend as cpu
from gpu_pca.core import job
from gpu_pca.planner.plan import Plan
from gpu_pca.runtime import checkpoints
from gpu_pca.runtime.checkpoints import Folder
from gpu_pca.solvers import covariance

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def block_lines(monkeypatch):
    """Call it to set the rows, or columns, of a block: what another device or memory limit changes."""

    def use(lines, tasks=1):
        def runner(self, schedule, *more):
            allowance = replace(schedule.allowance, tasks=tasks, threads=tasks)
            return original(self, replace(schedule, block=lines, allowance=allowance), *more)

        monkeypatch.setattr(job.Job, "runner", runner)
        monkeypatch.setattr(job.Job, "keep_rows", lambda self, memory, rows: keep_rows(self, memory, lines))

    original, keep_rows = job.Job.runner, job.Job.keep_rows
    return use


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """Fits with a checkpoint after every block. Returns the model, and the folder as each write left it."""

    def run(data, **options):
        copies = []

        def write(self, *arguments):
            original(self, *arguments)
            copies.append(shutil.copytree(self.path, tmp_path / f"killed-{len(copies)}", copy_function=os.link))

        original = Folder.write
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "write", write)
            return fit(data, checkpoint=tmp_path / "whole", checkpoint_every=0, **options), copies

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return run


def record(folder):
    return Folder(folder).read(Folder(folder).files()[0]).record


def some(copies, count, seed=0):
    return [copies[at] for at in np.random.default_rng(seed).permutation(len(copies))[:count]]


def in_mid_pass(copies):
    positions = ((copy, record(copy).get("position")) for copy in copies)
    return [copy for copy, position in positions if position and position["done"] and not position["complete"]]


@pytest.mark.parametrize("kind", ["bytes", "floats"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_resumes_with_other_blocks_and_threads(tmp_path, killed, block_lines, solver, kind):
    X = rows_for(solver, kind)
    path = saved(tmp_path, X)
    block_lines(5000, tasks=1 if kind == "bytes" else 2)
    whole, copies = killed(path, svd_solver=solver)
    assert_right(whole, X)
    for number, copy in enumerate(some(in_mid_pass(copies), 3)):
        before, done = record(copy)["pass"]["passes_before"], record(copy)["position"]["done"]
        said, starts = Said(), []
        block_lines(3500, tasks=1 + number % 2)
        model = fit(Watched(path, starts.append), said, svd_solver=solver, checkpoint=copy)
        assert_right(model, X)
        assert_same(model, whole)
        assert re.search(rf"resuming pass {before + 1} at (row|column) {done:,} of 24,000", str(said))
        assert model.report.passes == whole.report.passes
        # Of what was done, at most the block that straddles the position is read again.
        left = (whole.report.passes - before) * 7 - done // 3500
        assert len(starts) <= left


@pytest.mark.parametrize(
    "options",
    [
        {"svd_solver": "randomized", "scale": True},
        {"svd_solver": "randomized", "n_components": 0.9},
        {"svd_solver": "gram_eigh", "scale": True, "center": False},
    ],
    ids=["moments first", "a share", "two passes"],
)
def test_a_kill_at_any_write_can_be_resumed(tmp_path, killed, block_lines, options):
    X = planted(300, 200, 1 / np.arange(1, 121), offset=2.0)
    block_lines(150)
    _, copies = killed(saved(tmp_path, X), **options)
    settings = {name: value for name, value in options.items() if name in ("scale", "center")}
    for copy in [*copies[:6], *some(copies[6:-2], 4), *copies[-2:]]:
        said = Said()
        assert_right(fit(tmp_path / "x.npy", said, checkpoint=copy, **options), X, **settings)
        assert "resuming" in str(said)


def test_a_fit_that_starts_again_in_double_resumes_in_double(tmp_path, killed, block_lines, monkeypatch):
    monkeypatch.setattr("gpu_pca.planner.planner.CHEAP_SECONDS", 0)
    # With all the components, a sample would ask for double precision before the first pass.
    X = planted(2000, 21, np.logspace(0, -5, 21), dtype=np.float32)
    block_lines(700)
    options = {"n_components": 20, "svd_solver": "covariance_eigh"}
    _, copies = killed(saved(tmp_path, X), **options)
    assert {record(copy)["double"] for copy in in_mid_pass(copies)} == {False, True}
    for copy in in_mid_pass(copies):
        model = fit(tmp_path / "x.npy", checkpoint=copy, **options)
        assert_right(model, X)
        assert (model.report.precision, model.report.passes) == ("double", 2)
        assert sum("Started again" in note for note in model.report.notes) == 1


def test_a_warning_from_before_the_kill_is_still_given(tmp_path, killed, block_lines):
    X = planted(20, 2000, np.logspace(0, -6, 10), dtype=np.float32)
    options = {"n_components": 10, "svd_solver": "gram_eigh", "precision": "single"}
    block_lines(700)
    with pytest.warns(AccuracyWarning):
        _, copies = killed(saved(tmp_path, X), **options)
    for copy in copies[-3:]:
        with pytest.warns(AccuracyWarning, match="Single precision is not enough"):
            fit(tmp_path / "x.npy", checkpoint=copy, **options)


@pytest.mark.parametrize("solver", ["randomized", "gram_eigh", "full"])
def test_skipped_images_are_neither_forgotten_nor_miscounted(tmp_path, killed, block_lines, solver):
    X = photos(tmp_path / "photos", damaged=(3, 8, 9, 12, 30))
    source = open_data(tmp_path / "photos", skip_bad=True)
    block_lines(1000 if solver == "gram_eigh" else 10)
    _, copies = killed(source, svd_solver=solver)
    block_lines(700 if solver == "gram_eigh" else 7)
    for copy in in_mid_pass(copies)[:3]:
        model = fit(source, svd_solver=solver, checkpoint=copy)
        assert_right(model, X)
        assert sorted(model.report.skipped) == ["003.png", "008.png", "009.png", "012.png", "030.png"]


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
def test_a_compressed_table_resumes(tmp_path, killed, block_lines, solver):
    X = planted(500, 30, 1 / np.arange(1, 31))
    with gzip.open(tmp_path / "x.csv.gz", "wt") as file:
        np.savetxt(file, X, delimiter=",")
    block_lines(200)
    _, copies = killed(tmp_path / "x.csv.gz", svd_solver=solver)
    block_lines(130)
    for copy in in_mid_pass(copies)[:2]:
        assert_right(fit(tmp_path / "x.csv.gz", svd_solver=solver, checkpoint=copy), X)


def test_weights_resume_and_are_part_of_the_job(killed, block_lines):
    X, weights = planted(500, 10, 1 / np.arange(1, 11)), np.random.default_rng(0).integers(0, 3, 500)
    block_lines(200)
    copy = in_mid_pass(killed(X, sample_weight=weights)[1])[0]
    block_lines(130)
    with pytest.raises(InputError, match="sample_weight: was"):
        fit(X, sample_weight=weights[::-1], checkpoint=copy)
    assert_right(fit(X, sample_weight=weights, checkpoint=copy), np.repeat(X, weights, axis=0))


@pytest.fixture
def halfway(tmp_path, killed, block_lines):
    """Rows, their file, and a folder with checkpoints at rows 200 and 400."""
    X = planted(1000, 10, 1 / np.arange(1, 11))
    block_lines(200)
    return X, saved(tmp_path, X), in_mid_pass(killed(tmp_path / "x.npy")[1])[1]


def test_changes_are_refused_by_name_and_nothing_is_lost(tmp_path, halfway):
    X, path, folder = halfway
    other = saved(tmp_path, X, "other.npy")
    for data, options, named in [
        (path, {"n_components": 4}, "n_components: was 5, is now 4"),
        (path, {"scale": True}, "scale: was False, is now True"),
        (other, {}, "other.npy: a new input"),
        (X, {}, "x.npy: no longer an input"),
    ]:
        with pytest.raises(InputError, match=named):
            fit(data, checkpoint=folder, **options)
    before = path.stat()
    np.save(path, 2 * X)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1000))
    with pytest.raises(InputError, match=r"x\.npy: was .* modified"):
        fit(path, checkpoint=folder)
    assert record(folder)["position"]["done"] == 400


def test_another_part_of_the_same_file_is_another_job(tmp_path):
    h5py = pytest.importorskip("h5py")
    X = planted(200, 10, 1 / np.arange(1, 11))
    mapped, halves = np.load(saved(tmp_path, X), mmap_mode="r"), [slice(0, 100), slice(100, 200)]
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for rows in halves:
            file.create_dataset(str(rows.start), data=X[rows], compression="gzip")
    with h5py.File(tmp_path / "x.h5") as file:
        for part in (lambda rows: mapped[rows], lambda rows: file[str(rows.start)]):
            for rows in halves:
                assert_right(fit(part(rows), checkpoint=tmp_path / "ck"), X[rows])


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_device_may_change(tmp_path, killed, block_lines, device, solver):
    X = planted(300, 200, 1 / np.arange(1, 121), offset=2.0)
    block_lines(120)
    for first, second in {("cpu", device), (device, "cpu")}:
        for folder in tmp_path.iterdir():
            shutil.rmtree(folder)
        copy = in_mid_pass(killed(X, svd_solver=solver, device=first)[1])[-1]
        assert_right(model := fit(X, svd_solver=solver, device=second, checkpoint=copy), X)
        assert model.report.device.startswith(second)
        assert "resuming pass" in model.report.notes[0]


@pytest.mark.parametrize("tear", ["cut short", "emptied", "a flipped bit"])
def test_a_torn_checkpoint_gives_way_to_the_one_before(halfway, tear):
    X, path, folder = halfway
    newest = Folder(folder).files()[0]
    data = bytearray(newest.read_bytes())
    data[data.index(b"total.scatter") + 400] ^= 1
    newest.unlink()
    newest.write_bytes({"cut short": data[:-30], "emptied": b"", "a flipped bit": data}[tear])
    with pytest.warns(RuntimeWarning, match=f"{newest.name} is damaged"):
        assert_right(fit(path, said := Said(), checkpoint=folder), X)
    assert "resuming pass 1 at row 200 of 1,000" in str(said)


@pytest.mark.parametrize("member", ["total.scatter", "record"])
def test_a_checkpoint_that_was_changed_and_saved_again_is_passed_over(halfway, member):
    X, path, folder = halfway
    arrays = dict(np.load(newest := Folder(folder).files()[0]))
    fewer_rows = arrays["record"].tobytes().replace(b'"done": 400', b'"done": 300')
    arrays[member] = np.frombuffer(fewer_rows, np.uint8) if member == "record" else 2 * arrays[member]
    newest.unlink()
    np.savez(newest, **arrays)
    with pytest.warns(RuntimeWarning, match=f"{newest.name} is damaged"):
        assert_right(fit(path, checkpoint=folder), X)


def test_checkpoints_hold_no_pickle_and_a_later_format_is_refused(halfway, monkeypatch):
    _, path, folder = halfway
    for file in folder.glob("*.npz"):
        with np.load(file, allow_pickle=False) as arrays:
            assert all(arrays[name].dtype.kind in "fiu" for name in arrays)
            assert json.loads(arrays["record"].tobytes())["format_version"] == 2
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade gpu-pca"):
        fit(path, checkpoint=folder)


def test_a_full_disk_keeps_the_last_checkpoint(halfway, monkeypatch):
    X, path, folder = halfway
    before = sorted(folder.iterdir())

    def full(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*last good one is kept"):
        patch.setattr(zipfile._ZipWriteFile, "write", full)
        fit(path, checkpoint=folder, checkpoint_every=0)
    assert sorted(folder.iterdir()) == before
    assert_right(fit(path, said := Said(), checkpoint=folder), X)
    assert "at row 400" in str(said)


def test_a_finished_fit_is_not_repeated_and_blocks_no_other(tmp_path):
    X, starts = planted(100, 10, 1 / np.arange(1, 11)), []
    source = Watched(saved(tmp_path, X), starts.append)
    first = fit(source, checkpoint=tmp_path / "ck")
    starts.clear()
    np.testing.assert_array_equal(fit(source, checkpoint=tmp_path / "ck").components, first.components)
    assert not starts
    assert_right(fit(X[:50], said := Said(), n_components=2, checkpoint=tmp_path / "ck"), X[:50])
    assert "gives way" in str(said)


def test_a_job_refused_before_any_work_does_not_block_its_correction(tmp_path):
    X = planted(100, 10, 1 / np.arange(1, 11))
    with pytest.raises(InputError, match="NaN"):
        fit(np.where(np.eye(100, 10), np.nan, X), checkpoint=tmp_path / "ck")
    assert_right(fit(X, checkpoint=tmp_path / "ck"), X)


def test_unusable_folders_are_refused(tmp_path):
    photos(tmp_path / "photos", count=8)
    (tmp_path / "file").write_text("mine")
    for folder, cause in [("photos/ck", "inside the input"), ("file", "Cannot use"), ("file/ck", "Cannot use")]:
        with pytest.raises(InputError, match=cause):
            fit(tmp_path / "photos", checkpoint=tmp_path / folder)
    with pytest.raises(InputError, match="path of a folder"):
        fit(tmp_path / "photos", checkpoint=True)


@pytest.mark.parametrize("tasks", [1, 2])
def test_ctrl_c_in_python_saves(tmp_path, block_lines, tasks):
    X = planted(3000, 10, 1 / np.arange(1, 11))

    def interrupt(start):
        if start == 1000:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1 * (start >= 1000))

    block_lines(100, tasks)
    pca = PCA(3, checkpoint=tmp_path / "ck")
    with pytest.raises(KeyboardInterrupt):
        pca.fit(
            Watched(saved(tmp_path, X), interrupt) if tasks == 1 else costly(Watched(saved(tmp_path, X), interrupt))
        )
    assert (1000 if tasks == 1 else 100) <= record(tmp_path / "ck")["position"]["done"] < 3000
    assert_right(pca.fit(tmp_path / "x.npy")._model, X)
    assert "resuming" in pca.report_.notes[-1]


def costly(source):
    source.amend(costly=True)
    return source


@pytest.mark.parametrize("room", [True, False], ids=["copied", "written"])
def test_ctrl_c_in_the_eigen_solve_keeps_the_pass(tmp_path, monkeypatch, room):
    X, starts = rows_for("covariance_eigh", "bytes"), []
    source, options = Watched(saved(tmp_path, X), starts.append), {"svd_solver": "covariance_eigh"}

    def interrupted(task, columns, matrix):
        matrix[:] = np.nan
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(covariance, "leading_pairs", interrupted)
        if not room:
            patch.setattr(Plan, "copy_bytes", 0)
        fit(source, checkpoint=tmp_path / "ck", **options)
    starts.clear()
    assert_right(fit(source, said := Said(), checkpoint=tmp_path / "ck", **options), X)
    assert "resuming after pass 1" in str(said)
    assert not starts


def test_a_gpu_that_runs_out_of_memory_goes_on_from_the_work_done(tmp_path, block_lines, monkeypatch):
    hardware = cpu.cpu_hardware
    monkeypatch.setattr(
        cpu, "cpu_hardware", lambda threads: replace(hardware(threads), device="cuda:0", memory=1 << 30)
    )
    X, starts = planted(1000, 10, 1 / np.arange(1, 11)), []

    def read(start):
        starts.append(start)
        if start == 800 and starts.count(800) == 1:
            raise MemoryError

    block_lines(200)
    assert_right(fit(Watched(saved(tmp_path, X), read), checkpoint=tmp_path / "ck", checkpoint_every=0), X)
    assert (starts.count(0), starts.count(800)) == (1, 2)


def fixture_rows():
    """By integer arithmetic alone, so that no library's version changes them."""
    row, column = np.ogrid[:120, :40]
    return ((row * row * (column + 1) + 7 * column * column + row) % 251 // (1 + column // 3)).astype(np.uint8)


@pytest.mark.parametrize("scale", [False, True], ids=["plain", "scaled"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_every_format_resume(tmp_path, version, solver, scale):
    X = fixture_rows() if not scale else fixture_rows().astype(np.float64)
    folder = shutil.copytree(FIXTURES / f"checkpoint-v{version}" / f"{solver}{'-scaled' * scale}", tmp_path / "ck")
    assert_right(
        fit(X, said := Said(), n_components=2, svd_solver=solver, scale=scale, checkpoint=folder), X, scale=scale
    )
    assert re.search(r"resuming pass \d at (row|column) [1-9]", str(said))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("moments", {"svd_solver": "randomized", "scale": True}),
        ("first-product", {"svd_solver": "randomized"}),
        ("gram", {"svd_solver": "gram_eigh"}),
    ],
)
def test_the_first_pass_of_a_released_checkpoint_resumes(tmp_path, name, options):
    X, folder = fixture_rows().astype(np.float64), shutil.copytree(FIXTURES / "checkpoint-v1" / name, tmp_path / "ck")
    assert_right(fit(X, said := Said(), n_components=2, checkpoint=folder, **options), X, scale="scale" in options)
    assert re.search(r"resuming pass 1 at (row|column) [1-9]", str(said))


def lazily(X, monkeypatch):
    """The same graph under the same name, whatever X comes to hold: as `da.from_zarr` of a store that is rewritten."""
    monkeypatch.setitem(globals(), "STORE", X)
    return da.arange(len(X), chunks=100).map_blocks(read_store, new_axis=1, chunks=(100, X.shape[1]), meta=X[:0])


def read_store(rows):
    return globals()["STORE"][rows]


def test_a_finished_fit_of_a_rewritten_store_is_not_reused(tmp_path):
    zarr = pytest.importorskip("zarr")
    X, path = planted(200, 10, 1 / np.arange(1, 11)), str(tmp_path / "x.zarr")
    store = zarr.create_array(path, shape=X.shape, dtype=X.dtype, chunks=(50, 10))
    for rows in (X, 5 * X):
        store[:] = rows
        assert_right(PCA(2, checkpoint=tmp_path / "ck").fit(da.from_zarr(path))._model, rows)


def test_a_resume_is_checked_against_the_values_of_a_dask_array(killed, block_lines, monkeypatch):
    X = planted(1000, 10, 1 / np.arange(1, 11))
    block_lines(200)
    copy = in_mid_pass(killed(lazily(X, monkeypatch))[1])[1]
    block_lines(130)
    one_cell, swapped = X.copy(), X.copy()
    one_cell[77, 3] += 1
    swapped[[5, 900]] = X[[900, 5]]
    for changed in (one_cell, swapped):
        with pytest.raises(InputError, match="Changed: the values of the input"):
            fit(lazily(changed, monkeypatch), checkpoint=copy)
    assert_right(fit(lazily(X, monkeypatch), said := Said(), checkpoint=copy), X)
    assert "at row 400" in str(said)


def test_what_a_released_checkpoint_cannot_vouch_for_is_said(tmp_path):
    source = open_data(X := fixture_rows())
    source.amend(identifiable=False)
    folder = shutil.copytree(FIXTURES / "checkpoint-v1" / "covariance_eigh", tmp_path / "ck")
    with pytest.warns(RuntimeWarning, match="cannot be checked against this input"):
        assert_right(fit(source, n_components=2, svd_solver="covariance_eigh", checkpoint=folder), X)


@pytest.mark.parametrize("kind", ["photos", "array"])
def test_pixels_resume_in_the_middle_of_an_image(tmp_path, killed, block_lines, kind):
    X = photos(tmp_path / "photos", 5)
    path = tmp_path / "photos" if kind == "photos" else saved(tmp_path, X.reshape(5, 32, 32, 3))
    block_lines(700)
    whole, copies = killed(open_data(path, feature_axis=-1), n_components=2)
    inside = [copy for copy in in_mid_pass(copies) if record(copy)["position"]["done"] % 1024]
    block_lines(450)
    resumed = fit(open_data(path, feature_axis=-1), said := Said(), n_components=2, checkpoint=inside[0])
    assert "resuming" in str(said)
    assert_right(resumed, X.reshape(-1, 3))
    assert_same(resumed, whole)
    with pytest.raises(InputError, match="feature_axis"):
        fit(open_data(path, feature_axis=1), n_components=2, checkpoint=inside[1])


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize(
    ("missing", "solver"),
    [("drop-rows", "gram_eigh"), ("impute", "covariance_eigh"), ("impute", "gram_eigh"), ("mean", "randomized")],
)
def test_a_fit_with_gaps_resumes_in_any_pass(missing, solver, killed, block_lines, tmp_path):
    X = planted(40, 30, 1 / np.arange(1, 21) ** 3, offset=5.0)
    X[np.arange(0, 40, 3), np.arange(14)] = np.nan
    options = {"n_components": 2, "missing": missing, "svd_solver": solver}
    block_lines(20)
    whole, copies = killed(path := saved(tmp_path, X), **options)
    block_lines(15)
    for copy in (copies[2], *some(copies, 3), copies[-3]):
        model = fit(path, checkpoint=copy, **options)
        np.testing.assert_allclose(model.variances, whole.variances, rtol=1e-10)
        assert (model.report.passes, model.report.missing) == (whole.report.passes, whole.report.missing)
