import gc
import os
import signal
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings
from oracle import gpu_is_present

IS_EMULATED = "EMULATED_GPU" in os.environ
pytest_plugins = ["emulated_gpu.verdicts"] if IS_EMULATED else []

# A shell's background job ignores Ctrl-C, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark tests by their fixtures, before `-m` chooses among them."""
    for item in items:
        if "cupy" in item.fixturenames:
            item.add_marker("gpu")
        if "emulator" in item.fixturenames:
            item.add_marker("emulator")


@pytest.fixture(autouse=True)
def results_come_from_a_job(request, monkeypatch):
    """Test data is small enough for the shortcuts for a few rows, which only the tests of the API are to take."""
    if request.path.parent.name != "api" and "either_way" not in request.fixturenames:
        without_shortcuts(monkeypatch)


@pytest.fixture(params=["planned", "short"])
def either_way(request, monkeypatch):
    """Run a test by a job, and again with the shortcuts."""
    if request.param == "planned":
        without_shortcuts(monkeypatch)


def without_shortcuts(monkeypatch):
    monkeypatch.setattr("gpu_pca.api.few_rows.MOST_COMPONENT_VALUES", 0)
    monkeypatch.setattr("gpu_pca.core.short_fit.MOST_VALUES", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture
def cupy():
    """CuPy on a card, or under scripts/emulate-gpu."""
    if not gpu_is_present():
        (pytest.fail if os.environ.get("GPU_PCA_REQUIRE_GPU") == "1" else pytest.skip)("no CUDA GPU here")
    return import_module("cupy")


@pytest.fixture
def emulator(cupy):
    """The emulated machine, with one fresh H100. See tests/emulator/emulated_gpu/hardware.py."""
    if not IS_EMULATED:
        pytest.skip("needs scripts/emulate-gpu")
    from emulated_gpu import machine

    gc.collect()  # arrays that earlier tests left in cycles would count as allocated
    with machine.borrowed():
        yield machine
