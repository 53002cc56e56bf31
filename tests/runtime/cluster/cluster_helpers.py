"""Data, sources that misbehave on purpose, and ways to watch a real process."""

import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import ROOT, assert_matches, planted, planted_bytes
from PIL import Image

from gpu_pca import open_data
from gpu_pca.core.fit import Fit
from gpu_pca.core.options import Options
from gpu_pca.io.source import Block
from gpu_pca.io.transforms import MappedSource
from gpu_pca.runtime.progress import Progress

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def rows_for(solver, kind):
    """In the shape that suits the solver."""
    n, d = (60, 24_000) if solver == "gram_eigh" else (24_000, 60)
    if kind == "bytes":
        return planted_bytes(n, d)
    return planted(n, d, 1 / np.arange(1, 51), offset=5.0, dtype=np.float32)


def saved(folder, X, name="x.npy"):
    np.save(folder / name, X)
    return folder / name


def photos(folder, count=40, damaged=()):
    """Returns the rows of those that can be read."""
    folder.mkdir()
    X = planted_bytes(count, 32 * 32 * 3)
    for number, row in enumerate(X):
        path = folder / f"{number:03}.png"
        Image.fromarray(row.reshape(32, 32, 3)).save(path)
        if number in damaged:
            path.write_bytes(path.read_bytes()[:100])
    return np.delete(X, list(damaged), axis=0)


class Said(Progress):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)

    def __str__(self):
        return "\n".join(self.lines)


def fit(data, progress=None, sample_weight=None, **options):
    with Fit(
        open_data(data).source, Options.checked(**{"n_components": 5, **options}), progress or Progress(), sample_weight
    ) as work:
        return work.run()


def assert_right(model, X, **settings):
    attributes = {
        "n_components_": model.n_components,
        "explained_variance_": model.variances,
        "explained_variance_ratio_": model.ratios,
        "components_": model.components,
        "mean_": model.mean,
        "scale_": np.ones(model.n_features) if model.scale is None else model.scale,
    }
    assert_matches(SimpleNamespace(**attributes), X, **settings)
    assert model.n_samples == len(X)


def assert_same(model, other):
    """To the bit where the sums are exact; `assert_right` judges the rest."""
    assert model.report.solver == other.report.solver
    if other.report.precision == "exact":
        np.testing.assert_array_equal(model.variances, other.variances)
        np.testing.assert_array_equal(model.mean, other.mean)
    if other.report.precision == "exact" and other.report.solver == "covariance_eigh":
        np.testing.assert_array_equal(model.components, other.components)


class Watched(MappedSource):
    """Calls `before_read(first row or column)` in whichever process reads a block."""

    def __init__(self, data, before_read):
        super().__init__(open_data(data).source, transparent=True)
        self.before_read = before_read

    def blocks(self, max_rows):
        start = 0
        for block in self.source.blocks(max_rows):
            yield _WatchedBlock(block, start, self.before_read)
            start += block.size

    def panel(self, columns):
        return _WatchedBlock(self.source.panel(columns), columns.start, self.before_read)


class _WatchedBlock(Block):
    def __init__(self, block, start, before_read):
        self.block, self.start, self.before_read, self.size = block, start, before_read, block.size

    def read(self):
        self.before_read(self.start)
        return self.block.read()


def note_reader(folder, start):
    (folder / f"pid-{os.getpid()}").touch()


def readers(folder):
    return {int(path.name[4:]) for path in folder.glob("pid-*")}


def note_read(log, start):
    with log.open("a") as file:
        print(start, os.getpid(), file=file)


def reads(log):
    """The first row of each block that was read, with the process that read it."""
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def kept_on_worker(dask_worker):
    return list(Path(dask_worker.local_directory).glob("gpu-pca-*"))


def die_once(marker, at, start):
    if start >= at:
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)


def start_cli(*arguments, **environment):
    """In a process group of its own, as a shell or a batch system would start it."""
    return subprocess.Popen(
        [sys.executable, "-m", "gpu_pca", *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def assert_private(sockets):
    """Each port of a job that the test has started refuses a client without the job's key, and none speaks HTTP."""
    from distributed import Security

    # These clients trust any server, so it is the server that refuses.
    clients = [Security.temporary().get_connection_args("client")["ssl_context"], ssl.create_default_context()]
    for client in clients:
        client.check_hostname = False
        client.verify_mode = ssl.CERT_NONE
    ports = {one.laddr.port for one in sockets if one.status == "LISTEN"}
    assert len(ports) >= 3  # a scheduler, a nanny and a worker
    for port in ports:
        with pytest.raises((OSError, HTTPException)), closing(HTTPConnection("127.0.0.1", port, timeout=20)) as web:
            web.request("GET", "/sitemap.json")
            web.getresponse()
        for client in clients:
            with (
                socket.create_connection(("127.0.0.1", port), timeout=20) as plain,
                pytest.raises((ssl.SSLError, ConnectionError)),
                client.wrap_socket(plain) as secured,
            ):
                if not secured.recv(1):  # a server that admits a client greets it
                    raise ConnectionResetError


def newest_number(folder):
    return max((int(path.stem[11:]) for path in Path(folder).glob("checkpoint-0*.npz")), default=0)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


def slow_disk(folder, seconds):
    """A folder for PYTHONPATH, under which every process takes `seconds` to open x.npy."""
    (folder := folder / "slow").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import sys, time\n"
        f"sys.addaudithook(lambda e, a: e == 'open' and str(a[0]).endswith('x.npy') and time.sleep({seconds}))\n"
    )
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
