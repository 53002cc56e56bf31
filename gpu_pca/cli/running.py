"""How a command ends: one message and an exit status, and quickly on Ctrl-C."""

import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from gpu_pca.errors import InputError
from gpu_pca.leftovers import remove_all


def supervised(command: Callable[..., None]) -> Callable[..., None]:
    """Run a command on a thread of its own, so that a signal is seen even inside a long BLAS call."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        failures: list[BaseException] = []

        def work() -> None:
            try:
                command(**flags)
            except BaseException as error:
                failures.append(error)

        worker = threading.Thread(target=work, daemon=True)
        handlers = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *details, **more: say(f"Warning: {message}")
                worker.start()
                while worker.is_alive():
                    worker.join(0.2)  # a signal that reaches another thread does not end a wait
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if failures:
            _fail(failures[0])

    return run


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _stop(number: int, frame: object) -> None:
    remove_all()
    os.write(2, b"\nInterrupted.\n")
    os._exit(128 + number)


def _fail(error: BaseException) -> None:
    if isinstance(error, BrokenPipeError) or not isinstance(error, InputError | OSError | MemoryError):
        raise error
    if isinstance(error, OSError) and error.strerror:
        say(f"Error: {error.strerror}" + (f": {error.filename}" if error.filename else ""))
    else:
        say(f"Error: {str(error) or 'Out of memory. Set a lower --memory-limit.'}")
    bad_input = InputError | FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
    sys.exit(2 if isinstance(error, bad_input) else 1)
