"""The job scripts on a real one-node Slurm, which this file starts on loopback and stops again.

It runs only when asked for, as root, with Debian's packages:

    apt-get install slurmctld slurmd slurm-client munge
    GPU_PCA_TEST_SLURM=1 scripts/test tests/runtime/cluster/test_slurm.py

The node has two make-believe GPUs, and jobs that use them run under scripts/emulate-gpu.
"""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from cluster_helpers import (
    LOOPBACK,
    assert_private,
    assert_right,
    assert_same,
    fit,
    newest_number,
    saved,
    slow_disk,
    wait_for,
)
from oracle import ROOT, planted_bytes, svd_pca

from gpu_pca import PCA
from gpu_pca.core.model_file import load_model

pytestmark = pytest.mark.skipif(os.environ.get("GPU_PCA_TEST_SLURM") != "1", reason="set GPU_PCA_TEST_SLURM=1")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE
"""
X = np.tile(planted_bytes(4000, 100), (50, 1))


def run(*command, **settings):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, **settings
    ).stdout.strip()


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@pytest.fixture(scope="module")
def slurm():
    """Yields the node's folder."""
    missing = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]
    assert not missing and os.geteuid() == 0, "as root: apt-get install slurmctld slurmd slurm-client munge"
    host = socket.gethostname().partition(".")[0]
    assert socket.gethostbyname(host) == "127.0.0.1", "Slurm listens where the host's name points: map it to 127.0.0.1"
    with ExitStack() as stack:
        # Short, since a socket's path has a limit.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        for name in ("state", "spool", "bin"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=free_ports(), folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        for name, module in {"gpu-pca": "-m gpu_pca", "dask": "-m dask", "python": ""}.items():
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {module} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)

        def start(*command):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: subprocess.run(["sinfo", "-ho", "%t"], capture_output=True).stdout.strip() == b"idle", 15)
        yield folder
        run("scancel", "--partition=all")
        wait_for(lambda: not run("squeue", "-h"))


def sockets(slurm, without="$^"):
    """Those of the daemons, the job and all their helpers, but for programs whose names match `without`."""
    own = str(slurm / "slurm.conf")
    for found in (process.info for process in psutil.process_iter(["name", "environ", "net_connections"])):
        if (found["environ"] or {}).get("SLURM_CONF") == own and not re.match(without, found["name"]):
            yield from found["net_connections"] or []


def listening(slurm):
    return {one.laddr.ip for one in sockets(slurm) if one.status == "LISTEN"}


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", job))[1]


@pytest.mark.parametrize(
    ("script", "allocation", "plan"),
    [
        ("one-node", "--cpus-per-task=1", "on cpu"),
        ("one-node", "--gpus-per-node=2 --cpus-per-task=2", "on cuda.* 2 workers"),
        ("many-nodes", "--ntasks=2 --gpus-per-task=1", "on cuda.* 2 workers"),
    ],
)
def test_a_job_survives_pre_emption_and_its_time_limit(tmp_path, slurm, script, allocation, plan):
    on_gpus = "gpus" in allocation
    path = [slow_disk(tmp_path, 0.15 if on_gpus else 0.03), ROOT]
    (tmp_path / "scratch").mkdir()
    settings = {"PYTHONPATH": os.pathsep.join(map(str, path)), "TMPDIR": str(tmp_path / "scratch"), "INTERFACE": "lo"}
    limits = "--device cuda --device-memory-limit 3MB" if on_gpus else "--memory-limit 3MB"
    arguments = f"{saved(tmp_path, X)} -k 5 --solver covariance_eigh -o model.npz {limits}"
    # Pre-emption ends the workers along with the driver, so only the totals that it has taken are sure to count.
    arguments += " --checkpoint-every 2" * (script == "many-nodes")
    submit = f"sbatch --parsable --mem=2000 {allocation} {ROOT}/scripts/slurm/{script}.sbatch {arguments}"
    emulate = [f"{ROOT}/scripts/emulate-gpu", "--cards", "2"] * on_gpus  # a job inherits the environment
    job = run(*emulate, *submit.split(), cwd=tmp_path, env={**os.environ, **settings, "PYTHON": sys.executable})

    def log():
        return (tmp_path / f"slurm-{job}.out").read_text() if (tmp_path / f"slurm-{job}.out").exists() else ""

    keys = set()
    for number, stop in enumerate([["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]], 1):
        wait_for(lambda number=number: log().count("Plan:") == number and "ETA" in log().rpartition("Plan:")[2])
        assert listening(slurm) == {"127.0.0.1"}
        if script == "many-nodes":
            private = tmp_path / f"gpu-pca-{job}.cluster"
            assert [path.stat().st_mode & 0o777 for path in (private, private / "key.pem")] == [0o700, 0o600]
            wait_for(lambda: newest_number(tmp_path / f"gpu-pca-{job}.checkpoint") > 1)
            keys.add((private / "key.pem").read_text())
            assert len(keys) == number
            assert_private(sockets(slurm, without="slurm|srun|munge"))
        run(*stop, job)
        wait_for(lambda: field(job, "JobState") == "PENDING")
        time.sleep(2)  # a node refuses a job in the second in which it killed its earlier run
        run("scontrol", "update", f"jobid={job}", "StartTime=now")
    wait_for(lambda: field(job, "JobState") in ("COMPLETED", "FAILED"), 300)

    assert (field(job, "JobState"), field(job, "Restarts")) == ("COMPLETED", "2"), log()
    assert re.findall(r"Interrupted by (\w+)", log()) == ["SIGTERM", "SIGUSR1"]
    first, second = (int(row.replace(",", "")) for row in re.findall(r": resuming pass 1 at row ([\d,]+)", log()))
    assert 0 < first < second < len(X)
    assert re.search(plan, log(), re.DOTALL)
    assert_right(model := load_model(tmp_path / "model.npz"), X)
    if on_gpus and script == "one-node":  # it is solved on a card, so its bits are those of one card
        alone = f"gpu-pca fit {arguments.replace('model.npz', 'alone.npz').replace('3MB', '1GB')}".split()
        run(*emulate, *alone, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHON": sys.executable})
        assert_same(model, load_model(tmp_path / "alone.npz"))
    else:
        assert_same(model, fit(X, svd_solver="covariance_eigh"))
    assert not [*(tmp_path / "scratch").glob("gpu-pca-????????????????"), *tmp_path.glob("*.cluster")]


def submit_array(folder, tasks, *arguments, path=ROOT, script="job-array"):
    command = ["sbatch", "--parsable", "--mem=1000", f"--array={tasks}", ROOT / f"scripts/slurm/{script}.sbatch"]
    return run(*command, *arguments, cwd=folder, env={**os.environ, "PYTHONPATH": str(path)})


def test_a_job_array_is_merged_after_pre_emption_a_time_limit_and_a_failed_task(tmp_path, slurm):
    names = ["first x.npy", "b.npy", "c.npy"]
    for name, part in zip(names, np.split(X, [180_000, 190_000]), strict=True):
        np.save(tmp_path / name, part)
    (tmp_path / "c.npy").rename(tmp_path / "late.npy")
    (tmp_path / "list").write_text("\r\n".join([*names, "", ""]), encoding="utf-8-sig")
    flags = ["-k", "5", "--memory-limit", "3MB"]
    job = submit_array(tmp_path, "1-2", "list", "model.npz", *flags, path=f"{slow_disk(tmp_path, 0.03)}:{ROOT}")

    def log(task=1):
        return "".join(path.read_text() for path in tmp_path.glob(f"slurm-{job}_{task}.out"))

    def restart(task):
        wait_for(lambda: field(f"{job}_{task}", "JobState") == "PENDING")
        time.sleep(2)  # a node refuses a job in the second in which it killed its earlier run
        run("scontrol", "update", f"jobid={job}_{task}", "StartTime=now")

    for number, stop in enumerate([["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]], 1):
        wait_for(lambda number=number: log().count("Plan:") == number and "ETA" in log().rpartition("Plan:")[2])
        run(*stop, f"{job}_1")
        restart(1)
    wait_for(lambda: not run("squeue", "-h"), 300)
    assert (field(f"{job}_1", "JobState"), log().count(": resuming pass 1")) == ("COMPLETED", 2), log()
    assert field(f"{job}_2", "JobState") == "FAILED" and "c.npy" in log(2) and not (tmp_path / "model.npz").exists()

    (tmp_path / "late.npy").rename(tmp_path / "c.npy")
    run("scontrol", "requeue", f"{job}_2")
    restart(2)
    wait_for(lambda: not run("squeue", "-h"), 300)
    assert field(f"{job}_2", "JobState") == "COMPLETED", log(2)
    assert_right(model := load_model(tmp_path / "model.npz"), X)
    assert_same(model, fit(X, svd_solver="covariance_eigh"))


@pytest.mark.parametrize(("tasks", "message"), [("0,2", "no gaps"), ("0-2", "too few for 3 tasks")])
def test_a_job_array_that_would_leave_out_inputs_is_refused(tmp_path, slurm, tasks, message):
    (tmp_path / "list").write_text("a.npy\nb.npy\n")
    job = submit_array(tmp_path, tasks, "list", "model.npz")
    wait_for(lambda: not run("squeue", "-h"))
    assert field(f"{job}_0", "JobState") == "FAILED" and message in (tmp_path / f"slurm-{job}_0.out").read_text()


def test_a_scoring_array_survives_pre_emption_and_its_time_limit(tmp_path, slurm):
    (tmp_path / "in").mkdir()
    for number, part in enumerate(np.split(X[:4000], 80)):
        np.save(tmp_path / "in" / f"{number:02}-x.npy", part)
    PCA(5).fit(X[:4000]).save(tmp_path / "model.npz")
    script, settings = "scoring-array", {"path": f"{slow_disk(tmp_path, 0.05)}:{ROOT}"}
    job = submit_array(tmp_path, "3-4", "model.npz", "in", "-o", "out/", script=script, **settings)

    def log():
        return "".join(path.read_text() for path in tmp_path.glob(f"slurm-{job}_3.out"))

    for number, stop in enumerate([["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]], 1):
        wait_for(lambda number=number: log().count("to be scored") == number and "ETA" in log().rpartition("to be")[2])
        run(*stop, f"{job}_3")
        wait_for(lambda: field(f"{job}_3", "JobState") == "PENDING")
        time.sleep(2)  # a node refuses a job in the second in which it killed its earlier run
        run("scontrol", "update", f"jobid={job}_3", "StartTime=now")
    wait_for(lambda: not run("squeue", "-h"), 300)
    assert [field(f"{job}_{task}", "JobState") for task in (3, 4)] == ["COMPLETED"] * 2, log()
    first, second, third = map(int, re.findall(r"(\d+) of 40 files are to be", log()))
    assert 40 == first > second > third
    scores = np.vstack([np.load(path) for path in sorted((tmp_path / "out").glob("*.npy"))])
    np.testing.assert_allclose(scores, expected := svd_pca(X[:4000], 5).scores, atol=1e-5 * abs(expected).max())


def test_a_cluster_from_dask_jobqueue_works_unchanged(tmp_path, slurm):
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    with (
        SLURMCluster(
            cores=2,
            processes=1,
            memory="1GB",
            log_directory=str(tmp_path),
            local_directory=str(tmp_path),
            job_script_prologue=[f"export PYTHONPATH={ROOT}"],
            worker_extra_args=["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
            scheduler_options={**LOOPBACK, "dashboard": False},
        ) as cluster,
        Client(cluster),
    ):
        cluster.adapt(minimum=0, maximum=2, wait_count=30)
        for solver in ("covariance_eigh", "randomized"):
            assert_right(model := fit(saved(tmp_path, X), svd_solver=solver), X)
            assert "worker" in model.report.plan
        assert listening(slurm) == {"127.0.0.1"}
