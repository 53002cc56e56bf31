"""The options and fixtures of the benchmarks. Each result is saved as it comes, and the page is made of all of them."""

import json
import math
import os
import time
from datetime import date
from pathlib import Path

import page
import pytest

from gpu_pca.bench.comparison import hardware
from gpu_pca.bench.isolated import Caps

BEGAN = time.monotonic()
# For each benchmark, in the order of the page, its record or None.
RECORDS = {}


def pytest_addoption(parser):
    group = parser.getgroup("gpu-pca")
    group.addoption("--full", dest="size", action="store_const", const="full", default="quick", help="publish")
    group.addoption("--tiny", dest="size", action="store_const", const="tiny", help="only check that the suite runs")
    group.addoption("--rounds", type=int, default=3)
    group.addoption("--extra", action="store_true", help="also run the long benchmarks that are marked extra")
    group.addoption("--resume", action="store_true", help="leave out the benchmarks that have a saved result")
    group.addoption("--minutes", type=float, default=math.inf, help="begin no benchmark after this long")
    group.addoption("--data-folder", default=".benchmarks/data", help="where generated data is kept between runs")
    group.addoption("--page", type=Path, help="default: benchmarks/results.md with --full, else in .benchmarks/")


def pytest_configure(config):
    if "EMULATED_GPU" in os.environ:
        raise pytest.UsageError("Times on an emulated GPU are no benchmark. Run this without scripts/emulate-gpu.")
    config.addinivalue_line("markers", "extra: takes long at the full size, where it runs only with --extra")


def saved_path(config):
    return config.rootpath / ".benchmarks" / f"{config.getoption('size')}.json"


def saved_records(config):
    return json.loads(path.read_text()) if (path := saved_path(config)).exists() else {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Note every benchmark before -k chooses among them, so that the page can name those without a result."""
    saved, leaves_extras = saved_records(config), config.getoption("size") == "full" and not config.getoption("extra")
    for item in list(items):
        is_left_out = leaves_extras and item.get_closest_marker("extra")
        if item.nodeid in saved or not is_left_out:
            RECORDS[item.nodeid] = saved.get(item.nodeid)
        if is_left_out or (config.getoption("resume") and item.nodeid in saved):
            items.remove(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.monotonic() - BEGAN >= 60 * item.config.getoption("minutes"):
        pytest.skip("out of time")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Save what a benchmark has recorded. A failed one loses its result: a time counts only for the right answer."""
    report = yield
    if report.failed or report.when == "call" or (report.skipped and "out of time" not in report.longrepr[2]):
        run = {"date": str(date.today()), "rounds": item.config.getoption("rounds"), "took": round(report.duration)}
        RECORDS[item.nodeid] = None if report.failed else {**run, "parts": item.user_properties}
        records = {name: record for name, record in (saved_records(item.config) | RECORDS).items() if record}
        saved_path(item.config).parent.mkdir(exist_ok=True)
        saved_path(item.config).write_text(json.dumps(records))
    return report


def pytest_terminal_summary(terminalreporter, config):
    if any(RECORDS.values()) and not config.getoption("collectonly"):
        size = config.getoption("size")
        path = config.rootpath / ("benchmarks/results.md" if size == "full" else f".benchmarks/{size}.md")
        page.write(RECORDS, size, hardware(["cuda"], Caps(60, math.inf)), path := config.getoption("page") or path)
        terminalreporter.write_line(f"{path.read_text(encoding='utf-8')}\nWritten to {path}")


@pytest.fixture(scope="session")
def size(pytestconfig):
    return pytestconfig.getoption("size")


@pytest.fixture(scope="session")
def rounds(pytestconfig, size):
    return 1 if size == "tiny" else pytestconfig.getoption("rounds")


@pytest.fixture(scope="session")
def data_folder(pytestconfig):
    folder = Path(pytestconfig.getoption("data_folder")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture
def figure(record_property):
    """Put a row into one of the page's tables. A missed target is reported there, and fails no test."""

    def add(what, measured, target="", met=None):
        record_property("figure", [what, measured, target, None if met is None else bool(met)])

    return add


@pytest.fixture
def in_turns(rounds):
    """Each run's result in every round."""
    return lambda *runs: list(zip(*[[run() for run in runs] for _ in range(rounds)], strict=True))
