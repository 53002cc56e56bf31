"""The command line in real processes, stopped as a batch system stops it."""

import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from cluster_helpers import (
    assert_private,
    assert_right,
    assert_same,
    fit,
    newest_number,
    photos,
    saved,
    slow_disk,
    start_cli,
    wait_for,
)
from oracle import ROOT, planted_bytes, svd_pca

from gpu_pca.cli import main
from gpu_pca.core.model_file import load_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

X = np.tile(planted_bytes(4000, 100), (25, 1))
STAMPED = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


@pytest.fixture
def job(tmp_path):
    """Starts `gpu-pca fit` on a disk so slow that the fit would take many seconds."""
    path, slow, started = saved(tmp_path, X), slow_disk(tmp_path, 0.1), []
    (tmp_path / "scratch").mkdir()

    def start(*flags, limit="3MB", **environment):
        line = ["fit", path, "-k", 5, "-o", tmp_path / "model.npz", "--solver", "covariance_eigh", *flags]
        environment = {"PYTHONPATH": slow, "TMPDIR": tmp_path / "scratch", **environment}
        started.append(start_cli(*line, "--memory-limit", limit, **environment))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def rerun(tmp_path, *flags):
    line = f"fit {tmp_path}/x.npy -k 5 -o {tmp_path}/model.npz --solver covariance_eigh --checkpoint {tmp_path}/ck"
    return CliRunner().invoke(main, [*line.split(), *map(str, flags)], catch_exceptions=False)


def assert_resumes(tmp_path):
    result = rerun(tmp_path)
    assert result.exit_code == 0
    assert 0 < int(re.search(r"resuming pass 1 at row ([\d,]+) of 100,000", result.stderr)[1].replace(",", "")) < len(X)
    assert all(re.match(STAMPED, line) for line in result.stderr.splitlines())
    assert b"\r" not in result.stderr_bytes
    assert_right(model := load_model(tmp_path / "model.npz"), X)
    assert_same(model, fit(X, svd_solver="covariance_eigh"))


def wait_for_progress(process):
    assert any("ETA" in line for line in process.stderr)


def assert_gone(processes, tmp_path):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(running, processes)), 30)
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
@pytest.mark.slow
def test_a_signal_saves_and_exits_75_even_if_it_comes_twice(tmp_path, job, name):
    process = job("--checkpoint", tmp_path / "ck")
    wait_for_progress(process)
    for _ in range(2):
        process.send_signal(getattr(signal, name))
        time.sleep(0.02)
    assert process.wait(10) == 75
    assert not (tmp_path / "model.npz").exists()
    assert_resumes(tmp_path)


@pytest.mark.slow
def test_a_live_job_keeps_its_folder_and_a_killed_one_does_not(tmp_path, job, monkeypatch):
    monkeypatch.setattr("gpu_pca.runtime.checkpoints.LOCK_WAIT_SECONDS", 0.05)
    rng = np.random.default_rng(0)
    for _ in range(2):
        goal = newest_number(tmp_path / "ck") + rng.integers(2, 6)
        process = job("--checkpoint", tmp_path / "ck", "--checkpoint-every", 0.05)
        wait_for(lambda goal=goal: newest_number(tmp_path / "ck") >= goal)
        refused = rerun(tmp_path)
        assert refused.exit_code == 2
        assert "in use by another job" in refused.stderr
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert_resumes(tmp_path)


@pytest.mark.slow
def test_a_signal_to_the_workers_too_saves_and_leaves_nothing(tmp_path, job):
    pytest.importorskip("distributed")
    process = job("--checkpoint", tmp_path / "ck", "--workers", 2, limit="4MB")
    wait_for_progress(process)
    family = psutil.Process(process.pid).children(recursive=True)
    sockets = [one for member in [psutil.Process(process.pid), *family] for one in member.net_connections()]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    os.killpg(process.pid, signal.SIGTERM)
    os.killpg(process.pid, signal.SIGUSR1)
    assert process.wait(10) == 75
    assert_gone(family, tmp_path)
    assert all(re.match(STAMPED + "|Interrupted", line) for line in process.stderr)
    assert_resumes(tmp_path)


@pytest.mark.slow
def test_local_workers_outlive_the_loss_of_one_and_end_with_the_job(tmp_path, job):
    pytest.importorskip("distributed")
    process = job("--workers", 2, "--scores", tmp_path / "z.npy", limit="16MB")
    wait_for_progress(process)
    family = psutil.Process(process.pid).children(recursive=True)
    next(member for member in family if member.net_connections()).kill()
    log = process.stderr.read()
    assert process.wait() == 0
    assert all(re.match(STAMPED, line) for line in log.splitlines()), log
    assert_gone(family, tmp_path)
    assert_same(load_model(tmp_path / "model.npz"), fit(X, svd_solver="covariance_eigh"))
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), svd_pca(X, 5).scores, atol=1e-6)


def test_ctrl_c_without_a_checkpoint_leaves_no_worker_and_no_file(tmp_path, job):
    pytest.importorskip("distributed")
    process = job("--workers", 1, limit="4MB")
    wait_for_progress(process)
    family = psutil.Process(process.pid).children(recursive=True)
    assert family and list((tmp_path / "scratch").iterdir())
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(10) == 130
    assert_gone(family, tmp_path)
    assert all(re.match(STAMPED + "|Interrupted", line) for line in process.stderr)


def test_local_workers_let_no_one_else_in_and_a_resumed_job_removes_their_scratch(tmp_path, job):
    distributed = pytest.importorskip("distributed")
    for _ in range(2):  # the second run is killed before it has written a checkpoint of its own
        process = job("--workers", 1, "--checkpoint", tmp_path / "ck", limit="4MB")
        wait_for_progress(process)
        assert len(list((tmp_path / "scratch").iterdir())) == 1
        driver = psutil.Process(process.pid)
        assert_private(one for member in [driver, *driver.children(recursive=True)] for one in member.net_connections())
        for port in {one.laddr.port for one in driver.net_connections() if one.status == "LISTEN"}:
            with pytest.raises(OSError):
                distributed.Client(f"tcp://127.0.0.1:{port}", timeout=0.3)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    process = job("--checkpoint", tmp_path / "ck", limit="200MB")
    assert process.wait() == 0
    assert not list((tmp_path / "scratch").iterdir())


def test_a_kill_while_scores_are_written_does_not_repeat_the_fit(tmp_path, job):
    assert rerun(tmp_path).exit_code == 0
    (tmp_path / "z.npy").write_text("an earlier output")
    process = job("--checkpoint", tmp_path / "ck", "--scores", tmp_path / "z.npy")
    wait_for_progress(process)
    process.terminate()
    assert process.wait(10) == 75
    assert (tmp_path / "z.npy").read_text() == "an earlier output"
    assert not list(tmp_path.glob(".*.part"))
    result = rerun(tmp_path, "--scores", tmp_path / "z.npy")
    assert "resuming after the fit" in result.stderr and "pass 1" not in result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), svd_pca(X, 5).scores, atol=1e-6)


@pytest.mark.slow
def test_a_signal_that_cannot_be_saved_is_an_error(tmp_path, job):
    if not hasattr(psutil, "RLIMIT_FSIZE"):
        pytest.skip("needs Linux, to limit the size of another process's files")
    (tmp_path / "model.npz").write_text("an earlier output")
    process = job("--checkpoint", tmp_path / "ck", "--checkpoint-every", 0.05)
    wait_for(lambda: newest_number(tmp_path / "ck") >= 3)
    process.kill()
    process.wait()
    process = job("--checkpoint", tmp_path / "ck")
    wait_for_progress(process)
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (4096, 4096))
    process.terminate()
    assert process.wait(10) == 1
    assert re.search("Cannot write a checkpoint.*last good one is kept", process.stderr.read())
    assert (tmp_path / "model.npz").read_text() == "an earlier output"
    assert_resumes(tmp_path)


def test_a_rerun_removes_the_scratch_of_a_killed_run(tmp_path):
    rows = photos(tmp_path / "photos")
    (scratch := tmp_path / "scratch").mkdir()
    killed_in_solve = f"""
import os
from gpu_pca.core import job
from gpu_pca.cli import main
from gpu_pca.solvers import gram
keep_rows = job.Job.keep_rows
job.Job.keep_rows = lambda self, memory, rows: keep_rows(self, 0, rows)
gram.leading_pairs = lambda *_: os.kill(os.getpid(), 9)
main("fit {tmp_path}/photos -k 5 --solver gram_eigh --checkpoint {tmp_path}/ck".split())
"""
    subprocess.run([sys.executable, "-c", killed_in_solve], cwd=ROOT, env={**os.environ, "TMPDIR": str(scratch)})
    assert list(scratch.iterdir())
    assert_right(fit(tmp_path / "photos", svd_solver="gram_eigh", checkpoint=tmp_path / "ck"), rows)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workers 0", "--workers"),
        ("--workers 1000000", "Ask for fewer"),
        ("--workers 2 --scheduler s.json", "cannot be combined"),
        ("--checkpoint-every 5", "Add --checkpoint"),
        ("--checkpoint {0}/ck --checkpoint-every -1", "--checkpoint-every"),
        ("--checkpoint {0}/ck --checkpoint-every nan", "--checkpoint-every"),
        ("--checkpoint {0}/ck", "inside the input"),
    ],
)
def test_bad_flags_are_refused(tmp_path, flags, cause):
    saved(tmp_path, X[:10])
    given = tmp_path if cause == "inside the input" else tmp_path / "x.npy"
    result = CliRunner().invoke(main, f"fit {given} {flags.format(tmp_path)}".split(), catch_exceptions=False)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert not (tmp_path / "ck").exists()


def test_gpu_workers_resume_on_the_cpu(tmp_path, job, emulator):
    """The first card merges the sums, from where they are saved."""
    pytest.importorskip("distributed")
    flags = ["--checkpoint", tmp_path / "ck", "--workers", 2, "--device", "cuda", "--device-memory-limit", "3MB"]
    process = job(*flags, limit="64MB", EMULATED_GPU_COUNT=4, CUDA_VISIBLE_DEVICES="3,GPU-00000001")
    lines = []
    assert any(lines.append(line) or "ETA" in line for line in process.stderr), lines
    assert re.search("(?s)covariance_eigh on cuda.*2 workers", "".join(lines))
    process.terminate()
    assert process.wait(10) == 75
    assert_resumes(tmp_path)
