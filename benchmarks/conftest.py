import os
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

from gpu_pca.backends.cpu.kernels import chosen_kernels

PACKAGES = ("gpu-pca", "numpy", "scipy", "dask", "scikit-learn", "dask-ml", "faiss-cpu", "torch", "pillow")
ABSENT = pytest.StashKey[list]()


def pytest_addoption(parser):
    group = parser.getgroup("gpu-pca")
    group.addoption("--full", dest="size", action="store_const", const="full", default="quick", help="the full sizes")
    group.addoption("--tiny", dest="size", action="store_const", const="tiny", help="only check that the suite runs")
    group.addoption("--data", action="append", metavar="PATH", help="compare on your own data; may be repeated")
    group.addoption("--components", type=int, default=50, metavar="K")
    group.addoption("--rounds", type=int, default=3)
    group.addoption("--data-folder", default=".benchmarks/data", help="where generated data is kept between runs")


def pytest_configure():
    if "EMULATED_GPU" in os.environ:
        raise pytest.UsageError("Times on an emulated GPU are no benchmark. Run this without scripts/emulate-gpu.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("data"):
        items[:] = [item for item in items if item.path.name == "test_peers.py"]


def gemm_rate(dtype, order):
    a = np.random.default_rng(0).random((order, order)).astype(dtype)
    b, out, seconds = a.copy(), np.empty_like(a), []
    for _ in range(5):
        began = time.perf_counter()
        np.matmul(a, b, out=out)
        seconds.append(time.perf_counter() - began)
    return 2 * order**3 / min(seconds)


def pytest_benchmark_update_machine_info(config, machine_info):
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    # NumPy and SciPy each bring one, and they are listed in no fixed order.
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    blas = min(pools, key=lambda pool: "numpy" not in pool["filepath"])
    order = 256 if config.getoption("size") == "tiny" else 3072
    machine_info.pop("node", None)
    machine_info |= {
        "size": config.getoption("size"),
        "rounds": config.getoption("rounds"),
        "memory": psutil.virtual_memory().total,
        "blas": f"{blas['internal_api']} {blas['version']}, {blas.get('architecture', 'default')} kernel",
        "kernels": chosen_kernels().description,
        "threads": blas["num_threads"],
        "gemm": {"single": gemm_rate(np.float32, order), "double": gemm_rate(np.float64, order)},
        "versions": {name: installed[name] for name in installed if name in PACKAGES or name[:4] in ("cupy", "cuml")},
    }


def pytest_benchmark_update_json(config, output_json):
    output_json["absent"] = config.stash.get(ABSENT, [])


@pytest.fixture(scope="session")
def absent(pytestconfig):
    """Contenders that are missing or have failed, and so have no time for pytest-benchmark to record."""
    return pytestconfig.stash.setdefault(ABSENT, [])


@pytest.fixture(scope="session")
def size(pytestconfig):
    return pytestconfig.getoption("size")


@pytest.fixture(scope="session")
def data_folder(pytestconfig):
    folder = Path(pytestconfig.getoption("data_folder")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture
def figure(benchmark):
    """Put a row into the page's table of other figures. A missed target is reported there, and fails no test."""

    def add(what, measured, target="", met=None):
        row = {"what": what, "measured": measured, "target": target, "met": None if met is None else bool(met)}
        benchmark.extra_info.setdefault("figures", []).append(row)

    return add


@pytest.fixture
def in_turns(benchmark, pytestconfig, size):
    """Each run's result in every round."""

    def measure(*runs):
        rounds = []
        count = 1 if size == "tiny" else pytestconfig.getoption("rounds")
        benchmark.pedantic(lambda: rounds.append([run() for run in runs]), rounds=count)
        return list(zip(*rounds, strict=True))

    return measure
