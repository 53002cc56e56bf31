"""Keeping to what cgroups, Slurm and CUDA_VISIBLE_DEVICES allow."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from cluster_helpers import fit
from oracle import ROOT

from gpu_pca import InputError, open_data
from gpu_pca.backends.cpu.backend import cpu_hardware
from gpu_pca.core.options import Options
from gpu_pca.planner.plan import Driver, Machine
from gpu_pca.planner.planner import Planner
from gpu_pca.runtime import resources
from gpu_pca.runtime.cluster.inventory import WorkerInfo, combined

GB = 10**9
JOB = "slurm/job_7"
TASK = f"{JOB}/step_0/task_0"


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node of 64 cores and 500 GB. Call it with /proc/self/cgroup, the mounts, and the groups' files."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(resources, "PROC", tmp_path)
    monkeypatch.setattr(resources, "resident_memory", lambda: 0)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def build(cgroup, mounts, files):
        (tmp_path / "cgroup").write_text(cgroup)
        lines = (f"30 25 0:26 {root} {tmp_path / point} rw shared:4 - {kind}\n" for root, point, kind in mounts)
        (tmp_path / "mountinfo").write_text("".join(lines))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return build


def test_version_2_limits_are_found_above_the_task(node):
    files = {
        f"v2/{TASK}/memory.max": "max",
        f"v2/{TASK}/cpu.max": "max 100000",
        f"v2/{JOB}/memory.max": 8 * GB,
        f"v2/{JOB}/memory.current": 7 * GB,
        f"v2/{JOB}/memory.stat": f"anon {GB}\nactive_file {2 * GB}\ninactive_file {4 * GB}",
        f"v2/{JOB}/cpu.max": "250000 100000",
        "v2/slurm/memory.max": 400 * GB,
    }
    node(f"0::/{TASK}\n", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert (resources.available_memory(), resources.available_cores()) == (7 * GB, 3)


def test_version_1_limits_are_found_above_the_task(node):
    files = {
        f"memory/{TASK}/memory.limit_in_bytes": 9223372036854771712,
        f"memory/{JOB}/memory.limit_in_bytes": 8 * GB,
        f"memory/{JOB}/memory.usage_in_bytes": 5 * GB,
        f"memory/{JOB}/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GB}",
        f"cpu/{TASK}/cpu.cfs_quota_us": -1,
        f"cpu/{TASK}/cpu.cfs_period_us": 100000,
        f"cpu/{JOB}/cpu.cfs_quota_us": 400000,
        f"cpu/{JOB}/cpu.cfs_period_us": 100000,
    }
    mounts = [("/", "memory", "cgroup cgroup rw,memory"), ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct")]
    node(f"4:memory:/{TASK}\n3:cpu,cpuacct:/{TASK}\n0::/\n", mounts, files)
    assert (resources.available_memory(), resources.available_cores()) == (6 * GB, 4)


def test_a_container_sees_its_group_as_the_root(node):
    mounts = [("/docker/abc", "memory", "cgroup cgroup rw,memory")]
    node("4:memory:/docker/abc\n", mounts, {"memory/memory.limit_in_bytes": 2 * GB})
    assert resources.available_memory() == 2 * GB


@pytest.mark.parametrize(
    ("variables", "mebibytes", "cores"),
    [
        ({"MEM_PER_NODE": "4096", "CPUS_PER_TASK": "6", "CPUS_ON_NODE": "24"}, 4096, 6),
        ({"MEM_PER_CPU": "500", "CPUS_ON_NODE": "8"}, 4000, 8),
        ({"MEM_PER_GPU": "1000", "GPUS_ON_NODE": "2"}, 2000, 64),
        ({"MEM_PER_NODE": "0", "CPUS_PER_TASK": ""}, 500 * GB / 2**20, 64),
    ],
)
def test_slurm_variables_hold_without_a_cgroup(node, monkeypatch, variables, mebibytes, cores):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (resources.available_memory(), resources.available_cores()) == (mebibytes * 2**20, cores)


def test_a_fit_is_planned_within_the_allocation(node, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    with pytest.raises(InputError, match=r"cannot fit.*only 94\.4MB is free"):
        fit(np.zeros((10, 5000)), svd_solver="covariance_eigh")


def test_a_fit_on_threads_imports_nothing_of_clusters_or_checkpoints():
    code = """
import sys, numpy
from gpu_pca import open_data
from gpu_pca.core.fit import Fit, Options, Progress
with Fit(open_data(numpy.eye(9)), Options(), Progress()) as fit:
    fit.run()
assert not {"distributed", "filelock"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("listed", "device", "given"),
    [
        ("1,4,7", "auto", ["1", "4", "7"]),
        ("GPU-8a7c, MIG-1f2e", "cuda", ["GPU-8a7c", "MIG-1f2e", "GPU-8a7c"]),
        ("2,-1,3", "auto", ["2", "2", "2"]),
        ("", "auto", [None] * 3),
        ("0,1", "cuda:1", [None] * 3),
        ("0,1", "cpu", [None] * 3),
    ],
)
def test_local_workers_take_the_visible_gpus_in_turn(monkeypatch, listed, device, given):
    pytest.importorskip("distributed")
    from gpu_pca.runtime.cluster.local import worker_environments

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [one.get("CUDA_VISIBLE_DEVICES") for one in worker_environments(3, device)] == given


CARD = replace(cpu_hardware(1), device="cuda:0", single_rate=5e13, double_rate=6e13, exact_rate=1e15, memory=80 * GB)


def offer(host, card="0", hardware=CARD, room=None):
    return WorkerInfo(host, (host, card, hardware.device), hardware, 1, 32, 120 * GB, room, True, 100 * GB, [])


def test_workers_share_their_hosts_and_cards():
    inventory = combined([offer("a", "0"), offer("a", "1"), offer("b"), offer("b")])
    assert (inventory.free_memory, inventory.hardware.memory, inventory.threads) == (60 * GB, 40 * GB, 16)
    assert combined([offer(socket.gethostname())]).free_memory == 60 * GB
    assert combined([offer("a", room=GB)]).free_memory == GB
    mixed = combined([offer("a"), offer("b", hardware=cpu_hardware(1))])
    assert (mixed.hardware.device, mixed.free_memory) == ("cpu", 80 * GB)


def test_the_driver_must_have_room_to_solve():
    source = open_data(np.broadcast_to(np.uint8(1), (10**7, 30_000)))

    def plan(driver_memory, solver):
        machine = Machine(CARD, 8, 60 * GB, 60 * GB, 0, True, Driver(cpu_hardware(8), driver_memory, 64))
        return Planner(source, Options(n_components=50, svd_solver=solver), machine).choose()

    assert plan(100 * GB, "covariance_eigh").driver_bytes > 8 * 30_000**2
    assert plan(4 * GB, "auto").solver.name == "randomized"
    with pytest.raises(InputError, match="on the driver, which has 4GB"):
        plan(4 * GB, "covariance_eigh")
