"""Which GPU a thread works on.

Selecting a card makes a context on it, which takes some hundreds of megabytes, and fails if another process holds
the card. A thread that has selected none counts as being on card 0, so leaving CuPy's own `with Device(1)` would
start card 0. Use `on_gpu` instead, and call CuPy only inside it: many of its methods select devices in that way.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@cache
def driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def current_gpu() -> int:
    """Return the card that this thread has selected, or 0. CuPy must have been imported."""
    number = int(sys.modules["cupy"].cuda.runtime.getDevice())
    driver, context = driver_library(), ctypes.c_void_p()
    if number and driver and not driver.cuCtxGetCurrent(ctypes.byref(context)) and not context:
        return 0  # `on_gpu` has left the thread without a context, and CUDA's runtime still names the last card
    return number


@contextmanager
def on_gpu(number: int | None) -> Iterator[None]:
    """Work on a card, or on none, and then put the thread back without starting any other card."""
    if number is None:
        yield
        return
    runtime, driver, previous = sys.modules["cupy"].cuda.runtime, driver_library(), current_gpu()
    runtime.setDevice(number)
    try:
        yield
    finally:
        if driver is None or previous == number or _has_context(driver, previous):
            runtime.setDevice(previous)
        else:
            driver.cuCtxSetCurrent(None)


def _has_context(driver: ctypes.CDLL, number: int) -> bool:
    """Tell whether any thread of this process has started the card."""
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active)
