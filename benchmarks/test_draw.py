"""The calls of draw.py, against scikit-learn: a draw on a seed that is not used for tuning, and the named ones."""

import draw
import pytest

SEED = 2030
COUNTS = {"tiny": 2, "quick": 16, "full": 144}
# Only calls of at most so many values are made.
MOST_VALUES = {"tiny": 2e5, "quick": 3e7, "full": float("inf")}


def pytest_generate_tests(metafunc):
    size = metafunc.config.getoption("size")
    if metafunc.function is test_drawn:
        calls = [call for call in draw.drawn(SEED, COUNTS["full"]) if call.n * call.d <= MOST_VALUES[size]]
        calls = calls[: COUNTS[size]]
    else:  # test_peers.py has the photos as bytes
        calls = [call for call in draw.NAMED if call.n * call.d <= MOST_VALUES[size] and call.dtype != "uint8"]
    metafunc.parametrize("call", calls, ids=str)


@pytest.fixture
def measured(call, data_folder):
    def measure():
        (folder := data_folder / "draw").mkdir(exist_ok=True)
        return {"call": str(call), **draw.measure(call, folder, None)}

    return measure


def test_drawn(record_property, measured):
    record_property("drawn", measured())


def test_named(record_property, measured):
    record_property("named", measured())
