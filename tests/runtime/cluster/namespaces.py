"""Hosts on one machine: network namespaces on a bridge, each with its own name and its own scratch. It needs root.

The bridge has a namespace of its own too, so nothing here has a route to or from the machine's real network.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

from cluster_helpers import wait_for
from oracle import ROOT

PORT = 8786
# Runs a command as the host $1, with the folder $2 mounted over the scratch folder $3.
ENTER = 'hostname "$1" && mount --bind "$2" "$3" && shift 3 && exec "$@"'
DASK = ["--interface", "eth0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def ip(namespace, line):
    return subprocess.run(["ip", "-n", namespace, *line.split()], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, network, number):
        self.network, self.name, self.address = network, f"host{number}", f"10.77.0.{number + 1}"
        self.namespace = network.add_namespace(self.name)
        self.scratch = network.folder / f"scratch-of-{self.name}"
        self.scratch.mkdir()
        ip(network.switch, f"link add {self.name} type veth peer name eth0 netns {self.namespace}")
        ip(network.switch, f"link set {self.name} master bridge0 up")
        ip(self.namespace, f"address add {self.address}/24 dev eth0")
        ip(self.namespace, "link set eth0 up")
        ip(self.namespace, "link set lo up")

    def start(self, *arguments, **environment):
        """Python, with its output in the file `log` of the process that is returned."""
        scratch = self.network.folder / "scratch"
        log = self.network.folder / f"{self.name}-{secrets.token_hex(4)}.log"
        command = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount", "sh", "-c", ENTER, "sh"]
        command += [self.name, self.scratch, scratch, sys.executable, *arguments]
        settings = {**os.environ, "TMPDIR": str(scratch), "OPENBLAS_NUM_THREADS": "1", **environment}
        with log.open("w") as errors, log.with_suffix(".out").open("w") as output:
            process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=settings, stdout=output, stderr=errors)
        process.log = log
        self.network.stack.callback(process.wait)
        self.network.stack.callback(process.kill)
        return process

    def plug(self, is_in):
        """Off the bridge, its packets vanish and no connection is reset, as when a switch fails."""
        ip(self.network.switch, f"link set {self.name} {'master bridge0' if is_in else 'nomaster'}")

    def traffic(self):
        """The bytes that it has received and sent."""
        (link,) = json.loads(ip(self.namespace, "-json -statistics link show eth0"))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]


class Network:
    def __init__(self, folder, count, stack):
        self.folder, self.stack, self._prefix = folder, stack, f"gpu-pca-{secrets.token_hex(4)}"
        (folder / "scratch").mkdir()
        self.switch = self.add_namespace("switch")
        ip(self.switch, "link add bridge0 up type bridge")
        self.hosts = [Host(self, number) for number in range(count)]

    def add_namespace(self, name):
        subprocess.run(["ip", "netns", "add", name := f"{self._prefix}-{name}"], check=True)
        self.stack.callback(_remove, name)
        return name


def _remove(namespace):
    for pid in subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True).stdout.split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", namespace], check=True)


@contextmanager
def network_of(count, folder):
    with ExitStack() as stack:
        yield Network(folder, count, stack)


class DaskOnHosts:
    """A scheduler on `head`, and a one-thread worker on each of `hosts`. A host may be listed several times."""

    def __init__(self, head, hosts, **environment):
        self.head, self.environment = head, environment
        self.address = f"tcp://{head.address}:{PORT}"
        self.scheduler = head.start("-m", "dask", "scheduler", *DASK, "--port", PORT, **environment)
        self.workers = []
        self.add_workers(hosts)

    def add_workers(self, hosts):
        flags = [*DASK, "--nthreads", 1, "--memory-limit", 0, "--no-nanny"]
        started = [host.start("-m", "dask", "worker", self.address, *flags, **self.environment) for host in hosts]
        self.workers += started
        wait_for(lambda: all("Registered to" in worker.log.read_text() for worker in started))

    def start_fit(self, *arguments):
        return self.head.start("-m", "gpu_pca", "fit", *arguments, "--json", "--scheduler", self.address)

    def stop(self):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()


def record_of(fit, seconds=300):
    assert fit.wait(seconds) == 0, fit.log.read_text()
    return json.loads(fit.log.with_suffix(".out").read_text())
