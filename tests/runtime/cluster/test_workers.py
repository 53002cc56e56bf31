"""Fits and transforms on two real worker processes, which the tests of this file share."""

import csv
import json
import os
import signal
import socket
import sys
import tarfile
import tempfile
import threading
from dataclasses import replace
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from click.testing import CliRunner
from cluster_helpers import (
    LOOPBACK,
    Said,
    Watched,
    assert_right,
    assert_same,
    die_once,
    fit,
    kept_on_worker,
    note_read,
    note_reader,
    photos,
    readers,
    reads,
    rows_for,
    saved,
    wait_for,
)
from oracle import SOLVERS, assert_matches, planted, planted_bytes, svd_pca

from gpu_pca import PCA, InputError, open_data
from gpu_pca.cli import main
from gpu_pca.core import job
from gpu_pca.runtime.cluster import clients

distributed = pytest.importorskip("distributed")

# Enough for blocks of a few thousand rows or columns.
SMALL = "12MB"


@pytest.fixture(scope="module")
def cluster():
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"}),  # a busy machine is slow to restart one
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, silence_logs=50, **LOOPBACK
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2)
        yield client
        # Nothing stays behind, on disk or in the workers.
        assert not list(scratch.glob("gpu-pca-*"))
        wait_for(lambda: not any(client.run(kept_on_worker).values()), 30)
        wait_for(lambda: not any("deliver" in str(key) or "gpu-pca" in str(key) for key in cluster.scheduler.tasks), 30)


def on_workers(path, client):
    """A source, and a check that only workers read it."""

    def check():
        assert readers(path.parent) and readers(path.parent) <= set(client.run(os.getpid).values())

    return Watched(path, partial(note_reader, path.parent)), check


@pytest.mark.parametrize("kind", ["bytes", "floats"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_gives_the_answer_of_threads(tmp_path, client, solver, kind):
    X = rows_for(solver, kind)
    source, check = on_workers(saved(tmp_path, X), client)
    model = fit(source, svd_solver=solver, client=client, memory_limit=SMALL)
    assert_right(model, X)
    assert_same(model, fit(X, svd_solver=solver))
    check()
    assert len(readers(tmp_path)) == 2


def test_the_active_client_fits_and_transforms_in_order(tmp_path, client):
    X = rows_for("full", "floats")
    source, check = on_workers(saved(tmp_path, X), client)
    with client.as_current():
        pca = PCA(5, memory_limit=SMALL).fit(source)
        scores = pca.transform(source)
    np.testing.assert_allclose(scores, svd_pca(X, 5).scores, atol=1e-4)
    check()
    assert "2 workers" in pca.report_.plan


def test_a_fit_inside_a_task_keeps_to_its_own_thread(client):
    X = planted(50, 4, [4, 3, 2, 1])
    assert all(
        "worker" not in future.result().report.plan for future in client.map(partial(fit, X), [None], n_components=2)
    )


def test_the_command_line_takes_an_address_or_a_scheduler_file(tmp_path, client):
    X = rows_for("full", "bytes")
    path, model = saved(tmp_path, X), tmp_path / "model.npz"
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    line = f"fit {path} -k 3 -o {model} --json --scheduler {client.scheduler.address}"
    record = json.loads(CliRunner().invoke(main, line.split(), catch_exceptions=False).stdout)
    np.testing.assert_allclose(record["explained_variance"], svd_pca(X, 3).variances, rtol=1e-10)
    assert record["workers"] == 2
    assert record["worker_peak_memory"] > 0 and record["peak_memory"] > 0
    assert {"inputs", "options", "plan", "passes", "residuals", "seconds", "versions"} <= set(record)
    line = f"transform {model} {path} -o {tmp_path / 'z.npy'} --scheduler {tmp_path / 'scheduler.json'}"
    assert CliRunner().invoke(main, line.split(), catch_exceptions=False).exit_code == 0
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), svd_pca(X, 3).scores, atol=1e-6)


def noted(chunk, folder):
    if chunk.size > 1:
        note_reader(folder, 0)
    return chunk


@pytest.mark.parametrize(
    "kind", ["lazy", "persisted", "persisted and changed", "centred", "filtered", "tall chunks", "stacked"]
)
def test_dask_arrays_are_computed_on_the_workers(tmp_path, client, kind, monkeypatch):
    monkeypatch.setattr("gpu_pca.io.arrays.dask.LazyRows.__getitem__", None)
    X = planted(3000, 12, 1 / np.arange(1, 13), offset=3.0)
    array = da.from_array(X, chunks=(3000, 4) if kind == "tall chunks" else (700, 5))
    array = array.map_blocks(noted, tmp_path, meta=array._meta)
    array = client.persist(array) if "persisted" in kind else array
    data, X = {
        "persisted and changed": (2 * array[5:], 2 * X[5:]),
        "centred": (array - array.mean(axis=0), X - X.mean(axis=0)),
        "filtered": (array[array[:, 0] > 3], X[X[:, 0] > 3]),
        "stacked": (open_data(saved(tmp_path, X[:50]), array), np.concatenate([X[:50], X])),
    }.get(kind, (array, X))
    solver = "randomized" if kind in ("lazy", "persisted") else "auto"
    assert_right(fit(data, client=None if kind == "persisted" else client, svd_solver=solver), X)
    assert readers(tmp_path) and os.getpid() not in readers(tmp_path)
    if kind == "persisted":
        assert_right(fit(data, client=False), X)


def test_rows_that_only_the_driver_has_are_sent(tmp_path, client):
    X = planted(400, 30, 1 / np.arange(1, 31))
    weights = np.random.default_rng(0).integers(0, 3, 400)
    np.savetxt(tmp_path / "x.csv", X, delimiter=",")
    assert_right(fit(X, sample_weight=weights, client=client), np.repeat(X, weights, axis=0))
    assert_right(fit(scipy.sparse.csr_array(X * (X > 0)), client=client), X * (X > 0))
    for solver in ("covariance_eigh", "gram_eigh"):
        model = fit(tmp_path / "x.csv", client=client, svd_solver=solver)
        assert_right(model, X)
        assert any("the driver read it" in note for note in model.report.notes)


def test_workers_open_containers_themselves(tmp_path, client, monkeypatch):
    h5py, zarr, pandas = (pytest.importorskip(name) for name in ("h5py", "zarr", "pandas"))
    monkeypatch.setattr("gpu_pca.io.tables.parquet.MAX_WHOLE_GROUP_BYTES", 100)
    X = planted(900, 8, 1 / np.arange(1, 9))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(100, 8), compression="gzip")
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(100, 8))
    pandas.DataFrame(X, columns=list("abcdefgh")).to_parquet(tmp_path / "x.parquet", row_group_size=250)
    for name in ("x.h5", "x.zarr", "x.parquet"):
        model = fit(tmp_path / name, client=client)
        assert_right(model, X)
        assert not model.report.notes


def test_photos_are_decoded_into_scratch_that_workers_share(tmp_path, client):
    X = photos(tmp_path / "photos", damaged=[7])
    model = fit(open_data(tmp_path / "photos", skip_bad=True), client=client, svd_solver="gram_eigh")
    assert_right(model, X)
    assert list(model.report.skipped) == ["007.png"]


@pytest.mark.parametrize("solver", ["randomized", "gram_eigh"])
def test_every_worker_decodes_photos_that_one_block_could_hold(tmp_path, client, solver):
    X = photos(tmp_path / "photos", count=64)
    source = Watched(tmp_path / "photos", partial(note_reader, tmp_path))
    assert_right(fit(source, client=client, svd_solver=solver), X)
    assert readers(tmp_path) == set(client.run(os.getpid).values())


def hide(path):
    """On a worker: as if the path were on another node's own disk."""
    access = getattr(os.access, "real", os.access)

    def partial_view(other, *arguments, **settings):
        return not (path and str(other).startswith(path)) and access(other, *arguments, **settings)

    partial_view.real = access
    os.access = partial_view


@pytest.fixture
def hidden_from_one_worker(client):
    yield lambda path: client.run(hide, str(path), workers=list(client.nthreads())[:1])
    client.run(hide, None)


@pytest.mark.parametrize("solver", ["randomized", "gram_eigh"])
def test_workers_decode_photos_once_into_scratch_of_their_own(tmp_path, client, hidden_from_one_worker, solver):
    X = photos(tmp_path / "photos", count=200, damaged=[7])
    source = Watched(open_data(tmp_path / "photos", skip_bad=True), partial(note_read, tmp_path / "reads"))
    hidden_from_one_worker(tmp_path / "scratch")
    model = fit(source, client=client, svd_solver=solver, memory_limit=SMALL)
    assert_right(model, X)
    assert list(model.report.skipped) == ["007.png"] and model.report.passes > 1
    starts, pids = zip(*reads(tmp_path / "reads"), strict=True)
    assert len(starts) == len(set(starts)) and set(pids) == set(client.run(os.getpid).values())


@pytest.mark.slow
def test_photos_that_a_killed_worker_kept_are_decoded_again(tmp_path, client, hidden_from_one_worker):
    class KillAfterFirstPass(Said):
        def stage(self, title, *more):
            if title.startswith("pass 2"):
                os.kill(reads(tmp_path / "reads")[0][1], signal.SIGKILL)
            return super().stage(title, *more)

    X = photos(tmp_path / "photos", count=200)
    source = Watched(tmp_path / "photos", partial(note_read, tmp_path / "reads"))
    hidden_from_one_worker(tmp_path / "scratch")
    assert_right(fit(source, KillAfterFirstPass(), client=client, svd_solver="gram_eigh", memory_limit=SMALL), X)
    starts = [start for start, _ in reads(tmp_path / "reads")]
    assert len(starts) > len(set(starts))
    client.wait_for_workers(2)


def shards(folder, X, suffix, count=4):
    folder.mkdir()
    for number, part in enumerate(np.array_split(X, count)):
        path = folder / f"{number}{suffix}"
        if suffix == ".npz":
            np.savez_compressed(path, part)
        else:
            np.savetxt(path, part, delimiter=",", header=",".join(f"x{i}" for i in range(X.shape[1])), comments="")
    return folder


@pytest.mark.parametrize(
    ("suffix", "solver"), [(".csv", "auto"), (".csv.gz", "randomized"), (".csv", "gram_eigh"), (".npz", "full")]
)
def test_workers_read_streamed_files_a_file_each(tmp_path, client, monkeypatch, suffix, solver):
    X = planted(400, 30, 1 / np.arange(1, 31), offset=2.0)
    source = open_data(shards(tmp_path / "shards", X, suffix))
    # In this process alone.
    monkeypatch.setattr("gpu_pca.io.tables.untyped.UntypedSource.blocks", None)
    monkeypatch.setattr("gpu_pca.io.arrays.raw.StreamSource.blocks", None)
    assert_right(model := fit(source, client=client, svd_solver=solver), X)
    assert not model.report.notes


def test_workers_read_compressed_archives_of_photos(tmp_path, client, monkeypatch):
    X = photos(tmp_path / "photos", damaged=[7])
    for number, files in enumerate(np.array_split(sorted((tmp_path / "photos").iterdir()), 3)):
        with tarfile.open(tmp_path / f"{number}.tar.gz", "w:gz") as archive:
            for file in files:
                archive.add(file, file.name)
    source = open_data(str(tmp_path / "*.tar.gz"), skip_bad=True)
    monkeypatch.setattr("gpu_pca.io.images.archives.Tar.__iter__", None)
    assert_right(model := fit(source, client=client), X)
    assert list(model.report.skipped) == ["0.tar.gz/007.png"]


def test_streamed_files_keep_their_lines_notes_and_faults_on_workers(tmp_path, client):
    X = planted(8000, 4, [4, 3, 2, 1])
    folder, model = shards(tmp_path / "shards", X, ".csv", count=2), tmp_path / "model.npz"
    lines = (folder / "1.csv").read_text().splitlines()
    (folder / "1.csv").write_text("\n".join([*lines[:3500], ",,,", *lines[3500:]]))
    PCA(2).fit(folder).save(model)
    line = f"transform {model} {folder} --diagnostics {tmp_path / 'rows.csv'} --scheduler {client.scheduler.address}"
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert "line 3501 of" in result.output
    with (tmp_path / "rows.csv").open() as table:
        found = [int(row["line"]) for row in csv.DictReader(table)]
    assert found == [*range(2, 4002), *range(2, 3501), *range(3502, 4003)]
    (folder / "1.csv").write_text("\n".join([*lines, "1,2,x,4"]))
    with pytest.raises(InputError, match=r"line 4002 of .*1\.csv"):
        fit(folder, client=client, n_components=2)


def test_streamed_files_that_a_worker_cannot_see_are_read_by_the_driver(tmp_path, client, hidden_from_one_worker):
    X = planted(400, 30, 1 / np.arange(1, 31))
    hidden_from_one_worker(tmp_path / "shards")
    assert_right(model := fit(shards(tmp_path / "shards", X, ".csv"), client=client), X)
    assert any("the driver read it" in note for note in model.report.notes)


def test_reconstruct_runs_on_workers(tmp_path, client):
    X = planted(3000, 12, [3, 2, 1], offset=3.0)
    path, model = saved(tmp_path, X), tmp_path / "model.npz"
    PCA(3).fit(X).save(model)
    line = f"reconstruct {model} {path} -o {tmp_path / 'out.npy'} --scheduler {client.scheduler.address}"
    with distributed.get_task_stream(client) as tasks:
        assert CliRunner().invoke(main, line.split(), catch_exceptions=False).exit_code == 0
    assert any("fold" in task["key"] for task in tasks.data)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), X, atol=1e-9)


def test_the_driver_takes_one_sum_from_a_pass_of_many_tasks(tmp_path, client):
    X = rows_for("full", "bytes")
    line = f"fit {saved(tmp_path, X)} -k 3 --solver covariance_eigh --json --scheduler {client.scheduler.address}"
    with distributed.get_task_stream(client) as tasks:
        record = json.loads(CliRunner().invoke(main, [*line.split(), "--memory-limit", SMALL]).stdout)
    assert sum("fold" in task["key"] for task in tasks.data) > 1
    assert 1 <= record["received_bytes"] / (8 * 60**2) < 1.2


def test_a_tiny_call_does_not_ask_an_idle_client(tmp_path, client, monkeypatch):
    X = planted(50, 4, [4, 3, 2, 1])
    monkeypatch.setattr(job.Job, "_join", None)
    with client.as_current():
        for data in (X, pytest.importorskip("pandas").DataFrame(X), scipy.sparse.csr_array(X), saved(tmp_path, X)):
            np.testing.assert_allclose(PCA(2).fit(data).transform(data), svd_pca(X, 2).scores, atol=1e-8)


def test_rows_that_the_driver_decodes_need_no_shared_scratch(tmp_path, client, hidden_from_one_worker):
    X = planted_bytes(40, 3072)
    hidden_from_one_worker(tmp_path / "scratch")
    np.savez_compressed(tmp_path / "x.npz", X)
    assert_right(fit(tmp_path / "x.npz", client=client, svd_solver="gram_eigh"), X)


def test_a_file_that_a_worker_cannot_see_is_refused_before_any_pass(tmp_path, client, hidden_from_one_worker):
    source, _ = on_workers(saved(tmp_path, rows_for("full", "bytes")), client)
    hidden_from_one_worker(tmp_path / "x.npy")
    with pytest.raises(InputError, match=r"worker tcp://127.0.0.1:\d+ cannot see .*x\.npy"):
        fit(source, client=client)
    assert not readers(tmp_path)


def test_another_version_on_a_worker_is_refused(client):
    def set_version(version):
        import gpu_pca

        gpu_pca.__version__ = version

    client.run(set_version, "0.0.1", workers=list(client.nthreads())[:1])
    try:
        with pytest.raises(InputError, match=r"has gpu-pca version 0\.0\.1.*same version"):
            fit(np.eye(9), client=client)
    finally:
        client.run(set_version, sys.modules["gpu_pca"].__version__)


def test_the_device_is_resolved_on_the_workers(client, monkeypatch):
    if any(client.run(lambda: __import__("conftest").gpu_is_present()).values()):
        assert fit(np.eye(9), client=client, device="cuda").report.device == "cuda"
    else:
        with pytest.raises(InputError, match=r"On the worker .*there is no GPU"):
            fit(np.eye(9), client=client, device="cuda")


@pytest.mark.parametrize("lazy", [False, True], ids=["file", "dask"])
def test_a_nan_on_a_worker_is_named(tmp_path, client, lazy):
    X = rows_for("full", "floats")
    X[17_003, 4] = np.nan
    with pytest.raises(InputError, match=r"NaN: row 17003 .* column 4"):
        fit(da.from_array(X, chunks=(5000, 60)) if lazy else saved(tmp_path, X), client=client)


def test_a_checkpoint_moves_between_threads_and_workers(tmp_path, client):
    X = rows_for("randomized", "floats")
    path, options = saved(tmp_path, X), {"checkpoint": tmp_path / "ck", "checkpoint_every": 0, "memory_limit": SMALL}

    def fail_from(row, start):
        if start >= row:
            raise OSError("the file server has gone")

    for row, where in [(8000, False), (16_000, client)]:
        with pytest.raises(OSError, match="file server"):
            fit(Watched(path, partial(fail_from, row)), client=where, svd_solver="full", **options)
    model = fit(path, said := Said(), svd_solver="full", **options)
    assert_right(model, X)
    assert int(str(said).partition("at row ")[2].split()[0].replace(",", "")) >= 16_000


@pytest.mark.parametrize(
    ("solver", "kind"), [("covariance_eigh", "bytes"), ("gram_eigh", "bytes"), ("randomized", "floats")]
)
def test_a_killed_worker_and_its_late_replacement_change_nothing(tmp_path, client, solver, kind):
    X = rows_for(solver, kind)
    at = int(np.random.default_rng(SOLVERS.index(solver)).integers(4000, 18_000))
    before = set(client.run(os.getpid).values())
    source = Watched(saved(tmp_path, X), partial(die_once, tmp_path / "died", at))
    model = fit(source, svd_solver=solver, client=client, memory_limit=SMALL)
    assert_right(model, X)
    assert_same(model, fit(X, svd_solver=solver))
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1


def test_a_worker_that_joins_in_mid_pass_takes_a_share(tmp_path, cluster, client):
    def hold_until_two(start):
        note_reader(tmp_path, start)
        if start and len(readers(tmp_path)) < 2:
            threading.Event().wait(0.5)

    X = rows_for("full", "bytes")
    cluster.scale(1)
    wait_for(lambda: len(client.nthreads()) == 1)
    joiner = threading.Thread(target=lambda: wait_for(lambda: readers(tmp_path)) and cluster.scale(2))
    joiner.start()
    with pytest.MonkeyPatch.context() as patch:
        runner = job.Job.runner
        patch.setattr(
            job.Job, "runner", lambda self, schedule, *more: runner(self, replace(schedule, block=200), *more)
        )
        model = fit(Watched(saved(tmp_path, X), hold_until_two), client=client, svd_solver="covariance_eigh")
    joiner.join()
    assert len(readers(tmp_path)) == 2
    assert_same(model, fit(X, svd_solver="covariance_eigh"))
    assert_right(model, X)


def test_a_cluster_that_cannot_be_reached_is_refused(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_SECONDS", 0.2)
    closed = distributed.Client(cluster, set_as_default=False)
    closed.close()
    with socket.socket() as reserved:  # bound but not listening, so that nothing else can be there
        reserved.bind(("127.0.0.1", 0))
        for client, cause in [
            (f"tcp://127.0.0.1:{reserved.getsockname()[1]}", "Cannot reach a Dask scheduler"),
            (f"tls://127.0.0.1:{reserved.getsockname()[1]}", "For tls://, set Dask's keys"),
            (tmp_path / "absent.json", "no scheduler file"),
            (closed, "The client is closed"),
            (4, "must be a distributed.Client"),
        ]:
            with pytest.raises(InputError, match=cause):
                fit(np.eye(9), client=client)


def test_the_estimator_takes_an_address(client):
    X = planted(200, 6, 1 / np.arange(1, 7))
    pca = PCA(3, client=client.scheduler.address).fit(X)
    assert_matches(pca, X)
    assert "2 workers" in pca.report_.plan


@pytest.mark.parametrize("kind", ["npy", "dask", "pixels", "patches", "transposed", "stream"])
def test_rows_that_are_cut_from_samples(client, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("gpu_pca.io.arrays.batches.HELD_BYTES", 0)
    X = photos(tmp_path / "photos", 6).reshape(6, 32, 32, 3)
    rows, planes = X, np.moveaxis(X, 3, 1)
    if kind == "patches":
        data, rows = open_data(tmp_path / "photos", patches=(2, 1)), X.reshape(6, 32, 16, 6)
    elif kind == "transposed":
        np.savez_compressed(tmp_path / "x.npz", np.moveaxis(X, 3, 0))
        data = open_data(tmp_path / "x.npz", transpose=True)
    else:
        given = {"npy": saved(tmp_path, planes), "dask": da.from_array(planes, 16), "stream": iter(np.split(planes, 3))}
        data = (
            open_data(given[kind], feature_axis=1) if kind in given else open_data(tmp_path / "photos", feature_axis=3)
        )
    scores = (pca := PCA(2, client=client, device="cpu")).fit_transform(data)
    flat = rows.reshape(-1, rows.shape[-1])
    assert_matches(pca, flat, rtol=1e-11)
    np.testing.assert_allclose(scores, svd_pca(flat, 2).scores.reshape(*rows.shape[:-1], 2), atol=1e-8)


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize(("missing", "solver"), [("impute", "covariance_eigh"), ("drop-rows", "gram_eigh")])
def test_workers_fill_and_drop_the_gaps(missing, solver, client, tmp_path):
    whole = planted(*((6000, 40) if missing == "impute" else (40, 6000)), [9, 4, 1], offset=5.0)
    X, rows = whole.copy(), np.arange(0, len(whole), 3)
    X[rows, rows % 40] = np.nan
    source, only_workers_read = on_workers(saved(tmp_path, X), client)
    pca = PCA(3, missing=missing, svd_solver=solver, client=client).fit(source)
    assert_matches(pca, whole if missing == "impute" else np.delete(whole, rows, axis=0))
    np.testing.assert_allclose(pca.impute(source), whole, atol=1e-5)
    only_workers_read()
