"""A fit across four hosts, which are network namespaces. Run it as root, with scripts/test-hosts.

The first host has the scheduler and the driver, and each of the others a worker. They share only the input.
"""

import os
import re
import time

import numpy as np
import pytest
from cluster_helpers import assert_right, assert_same, fit, newest_number, photos, saved, slow_disk, wait_for
from namespaces import DaskOnHosts, network_of, record_of
from oracle import planted_bytes

from gpu_pca.core.model_file import load_model

pytestmark = pytest.mark.skipif(os.environ.get("GPU_PCA_TEST_HOSTS") != "1", reason="run scripts/test-hosts")

X = np.tile(planted_bytes(4000, 100), (50, 1))


@pytest.fixture
def hosts(tmp_path):
    with network_of(4, tmp_path) as network:
        yield network.hosts


class Job:
    """A fit of X that is slow enough to disturb."""

    def __init__(self, folder, hosts):
        self.folder, self.hosts, self.path = folder, hosts, saved(folder, X)
        self.environment = {"PYTHONPATH": slow_disk(folder, 0.05)}

    def cluster(self, **environment):
        return DaskOnHosts(self.hosts[0], self.hosts[1:], **self.environment, **environment)

    def start(self, dask):
        flags = (
            f"-k 5 --solver covariance_eigh --memory-limit 3MB --checkpoint-every 2 --checkpoint {self.folder}/saved"
        )
        return dask.start_fit(self.path, "-o", self.folder / "model.npz", *flags.split())

    def wait_until_under_way(self, process):
        wait_for(lambda: newest_number(self.folder / "saved") >= 2 or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()

    def check(self, process):
        """The answer is that of a float64 SVD, and has the bits of a fit in one process."""
        record = record_of(process)
        assert_right(model := load_model(self.folder / "model.npz"), X)
        assert_same(model, fit(X, svd_solver="covariance_eigh"))
        assert model.report.precision == "exact" and record["workers"] == 3


@pytest.fixture
def job(tmp_path, hosts):
    return Job(tmp_path, hosts)


def test_a_plain_fit(job):
    job.check(job.start(job.cluster()))


def test_a_host_is_cut_off_and_restored(job, hosts):
    process = job.start(dask := job.cluster())
    job.wait_until_under_way(process)
    hosts[2].plug(False)
    time.sleep(10)
    assert process.poll() is None
    hosts[2].plug(True)
    job.check(process)
    assert dask.workers[1].poll() is None


def test_a_host_is_cut_off_for_good(job, hosts):
    process = job.start(dask := job.cluster(DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL="10s"))
    job.wait_until_under_way(process)
    hosts[2].plug(False)
    job.check(process)
    assert f"Remove worker addr: tcp://{hosts[2].address}" in dask.scheduler.log.read_text()


def test_the_scheduler_is_killed_and_the_job_resumed(job):
    process = job.start(dask := job.cluster())
    job.wait_until_under_way(process)
    dask.scheduler.kill()
    assert process.wait(120) == 1 and "scheduler has gone" in process.log.read_text()
    dask.stop()
    job.check(process := job.start(job.cluster()))
    row = re.search(r"resuming pass 1 at row ([\d,]+)", process.log.read_text())[1]
    assert 0 < int(row.replace(",", "")) < len(X)


@pytest.mark.parametrize("solver", ["randomized", "gram_eigh"])
def test_photos_are_kept_in_the_scratch_of_each_host(tmp_path, hosts, solver):
    rows = photos(tmp_path / "photos", count=1200)
    dask = DaskOnHosts(hosts[0], hosts[1:])
    process = dask.start_fit(tmp_path / "photos", "-k", 5, "--solver", solver, "-o", tmp_path / "model.npz")
    keepers = set()
    while process.poll() is None:
        keepers |= {host for host in hosts for _, _, names in os.walk(host.scratch) if ".bin" in "".join(names)}
        time.sleep(0.1)
    record_of(process)
    assert_right(load_model(tmp_path / "model.npz"), rows)
    assert keepers == set(hosts[1:])
    wait_for(lambda: not any("gpu-pca-" in folder for host in hosts for folder, _, _ in os.walk(host.scratch)))


def traffic_of_a_fit(head, hosts, dask, *arguments):
    """The bytes that the head took in and sent, the most that any worker did, all that were sent, and the record."""
    before = np.array([host.traffic() for host in (head, *hosts)])
    record = record_of(dask.start_fit(*arguments))
    moved = np.array([host.traffic() for host in (head, *hosts)]) - before
    return moved[0], moved[1:].max(axis=0), moved[:, 1].sum(), record


def test_the_driver_takes_in_no_more_from_eight_workers_than_from_two(tmp_path, capsys):
    tall, wide = np.tile(planted_bytes(2000, 768), (100, 1)), np.tile(planted_bytes(200, 50_000), (40, 1))
    jobs = {"covariance_eigh": saved(tmp_path, tall, "tall.npy"), "randomized": saved(tmp_path, wide, "wide.npy")}
    lines, taken = [], {}
    with network_of(9, tmp_path) as network:
        head, *hosts = network.hosts
        dask = DaskOnHosts(head, [])
        for count in (2, 8):
            dask.add_workers(hosts[len(dask.workers) : count])
            for solver, path in jobs.items():
                flags = path, "-k", 10, "--solver", solver
                driver, busiest, total, record = traffic_of_a_fit(head, hosts[:count], dask, *flags)
                assert record["workers"] == count
                taken[solver, count] = driver[0]
                cells = (f"{size / 1e6:.1f}" for size in (record["received_bytes"], *driver, *busiest, total))
                lines.append(f"| `{solver}` | {count} | {' | '.join(cells)} |")
    with capsys.disabled():
        print("\n| Solver | Workers | Totals, MB | Head in | Head out | Busiest in | Busiest out | All links |")
        print(*lines, sep="\n")
    assert all(taken[solver, 8] <= 1.5 * taken[solver, 2] for solver in jobs)
