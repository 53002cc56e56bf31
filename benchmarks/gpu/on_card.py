"""A pytest plugin for check.py: it keeps the tests that use a GPU, and fails the run if one is skipped.

A test that needs an optional package which is not installed is left out, and listed under that package.
"""

import os
import re
from importlib.util import find_spec

import pytest
from setting import is_optional, record

HAS_CARD_TESTS = re.compile(r"def \w+\([^)]*\b(device|cupy|cuda|working)\b|mark\.gpu")
LEFT_OUT = "it needs the optional package "

outcomes = {"finished": False, "passed": 0, "failed": [], "skipped": [], "too_large_for_this_card": [], "left_out": {}}


def pytest_ignore_collect(collection_path):
    """The other files may need packages that a GPU machine does not have."""
    if collection_path.match("test_*.py") and not HAS_CARD_TESTS.search(collection_path.read_text("utf-8")):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def uses_gpu(item):
        return ("cupy" in item.fixturenames or item.get_closest_marker("gpu")) and "emulator" not in item.fixturenames

    rehearsal = os.environ.get("GPU_CHECK_REHEARSAL")
    items[:] = [item for item in items if uses_gpu(item) and not (rehearsal and _is_large(item))]
    for item in filter(_is_large, items if config.pluginmanager.hasplugin("xdist") else []):
        item.add_marker(pytest.mark.xdist_group("one at a time"))


def _is_large(item):
    return item.path.name == "test_cuda_large.py"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _left_out_if_lacking((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _left_out_if_lacking((yield))


def _left_out_if_lacking(report):
    """The text is searched, since the import may have failed in a command that the test ran."""
    for module in () if report.passed else re.findall(r"No module named \W+(\w+)", report.longreprtext):
        if is_optional(module) and not find_spec(module):
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, LEFT_OUT + module)
    return report


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)


def pytest_runtest_logreport(report):
    if report.skipped:
        reason = str(report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longrepr)
        if reason.startswith(LEFT_OUT):
            outcomes["left_out"].setdefault(reason.removeprefix(LEFT_OUT), []).append(report.nodeid)
        else:
            kind = "too_large_for_this_card" if reason.endswith("of GPU memory") else "skipped"
            outcomes[kind].append(f"{report.nodeid}: {reason}")
    elif report.failed:
        outcomes["failed"].append(report.nodeid)
    elif report.when == "call":
        outcomes["passed"] += 1
    _write()


def pytest_sessionfinish(session):
    outcomes["finished"] = True
    _write()
    if outcomes["skipped"] and not session.exitstatus:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _write():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        record("tests", outcomes)
