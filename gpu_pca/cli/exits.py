"""How a command ends: on an error with one message and an exit status, and on a signal without delay."""

import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from gpu_pca.cleanup import wind_up
from gpu_pca.cli.messages import say, say_warning, with_flags
from gpu_pca.errors import InputError

# EX_TEMPFAIL: the same command can go on from its checkpoint.
RESUMABLE = 75
# Slurm can be asked to send SIGUSR1 ahead of a time limit.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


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
        checkpoint = None if flags.get("dry_run") else flags.get("checkpoint")
        handlers = {
            number: signal.signal(number, lambda number, _: _exit_on_signal(number, checkpoint)) for number in SIGNALS
        }
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *details, **more: say_warning(message)
                worker.start()
                while worker.is_alive():
                    worker.join(0.2)  # an endless wait would miss a signal that is delivered to another thread
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if failures:
            _exit_on_error(failures[0])

    return run


def _exit_on_signal(number: int, checkpoint: object) -> None:
    for other in SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    status, text = 128 + number, "Interrupted."
    try:
        wind_up()
        if checkpoint:
            status = RESUMABLE
            text = f"Interrupted by {signal.Signals(number).name}. Run the same command to resume from {checkpoint}."
    except Exception as error:
        status, text = 1, f"Interrupted. Error: {getattr(error, 'strerror', None) or error}"
    try:
        os.write(2, os.fsencode(f"{os.linesep * os.isatty(2)}{text}\n"))
    finally:  # the write fails if the signal has also ended the program that reads standard error
        os._exit(status)


def _exit_on_error(error: BaseException) -> None:
    if isinstance(error, BrokenPipeError) or not isinstance(error, InputError | OSError | MemoryError):
        raise error
    if isinstance(error, OSError) and error.strerror:
        say(f"Error: {error.strerror}" + (f": {error.filename}" if error.filename else ""))
    else:
        text = with_flags(error.args[0] if isinstance(error, InputError) else str(error))
        say(f"Error: {text or 'Out of memory. Set a lower --memory-limit.'}")
    bad_input = InputError | FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
    sys.exit(2 if isinstance(error, bad_input) else 1)
