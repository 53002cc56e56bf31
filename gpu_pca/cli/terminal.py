"""How a command speaks and ends: messages worded with flags, one exit status, and with --json one object."""

import functools
import json
import os
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import click

from gpu_pca.cleanup import wind_up
from gpu_pca.core.options import OPTIONS
from gpu_pca.errors import InputError, Message, Setting, printable

# EX_TEMPFAIL: the same command can go on from its checkpoint.
RESUMABLE = 75
# Slurm can be asked to send SIGUSR1 ahead of a time limit.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_BAD_INPUT = InputError | FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError


class Reply(NamedTuple):
    """What a command has to say on standard output."""

    record: dict[str, Any]  # with --json
    text: str = ""  # without it
    hint: str = ""  # follows on standard error
    error: str = ""  # where it has failed in part
    status: int = 0


def as_flag(setting: Setting) -> str:
    flag, value = OPTIONS[setting.name].flag, setting.value
    if isinstance(value, bool):
        return flag if value else f"--no-{flag[2:]}"
    return flag if value is None else f"{flag} {value}"


def with_flags(message: object) -> str:
    """Word a text, an error or a warning for the command line."""
    if isinstance(message, Exception) and len(message.args) == 1 and isinstance(message.args[0], Message):
        message = message.args[0]
    return message.worded(as_flag) if isinstance(message, Message) else str(message)


def say(text: object) -> None:
    """Print to standard error."""
    print(printable(with_flags(text)), file=sys.stderr, flush=True)


def say_warning(message: object) -> None:
    say(f"Warning: {with_flags(message)}")


def supervised(command: Callable[..., Reply]) -> Callable[..., None]:
    """Give a command --json, and a thread of its own, so that a signal is seen even inside a long BLAS call."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object, also on failure.")
    @functools.wraps(command)
    def run(as_json: bool, **flags: Any) -> None:
        results: list[Reply | BaseException] = []
        warned: list[str] = []

        def work() -> None:
            try:
                results.append(command(**flags))
            except BaseException as error:
                results.append(error)

        def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
            warned.append(with_flags(message))
            say_warning(message)

        worker = threading.Thread(target=work, daemon=True)
        checkpoint = None if flags.get("dry_run") else flags.get("checkpoint")
        stop = functools.partial(_exit_on_signal, checkpoint, as_json)
        handlers = {number: signal.signal(number, stop) for number in SIGNALS}
        try:
            with warnings.catch_warnings():
                warnings.showwarning = show_warning
                worker.start()
                while worker.is_alive():
                    worker.join(0.2)  # an endless wait would miss a signal that is delivered to another thread
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if isinstance(outcome := results[0], BaseException):
            raise outcome
        _finish(outcome._replace(record={"warnings": warned, **outcome.record}), as_json)

    return run


def _finish(outcome: Reply, as_json: bool) -> None:
    if as_json:
        failure = {"error": outcome.error} if outcome.error else {}
        click.echo(json.dumps({**outcome.record, **failure, "status": outcome.status}, indent=2))
    elif outcome.text:
        click.echo(printable(outcome.text))
    for line in filter(None, [outcome.error and f"Error: {outcome.error}", outcome.hint]):
        say(line)
    if outcome.status:
        sys.exit(outcome.status)


def exit_on_error(error: Exception, arguments: list[str]) -> NoReturn:
    """End the command that has these arguments. A fault in the program keeps its traceback."""
    from gpu_pca.io.fetch.stores import redacted

    end = arguments.index("--") if "--" in arguments else len(arguments)
    as_json = "--json" in arguments[:end]
    if isinstance(error, click.UsageError):  # it quotes the arguments, and a batch job's log would keep them
        text = printable(redacted(error.format_message()))
        _print_failure(as_json, text, error.exit_code)
        raise click.UsageError(text, error.ctx) from None
    if isinstance(error, BrokenPipeError | click.exceptions.Exit):
        raise error
    if not isinstance(error, InputError | OSError | MemoryError):
        _print_failure(as_json, redacted(f"{type(error).__name__}: {error}"), 1)
        raise error
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror + (f": {error.filename}" if error.filename else "")
    else:
        text = with_flags(error) or "Out of memory. Set a lower --memory-limit."
    status = 2 if isinstance(error, _BAD_INPUT) else 1
    _print_failure(as_json, text, status)
    say(f"Error: {text}")
    if isinstance(error, InputError) and error.added_flags:
        corrected = ["gpu-pca", *arguments[:end], *error.added_flags, *arguments[end:]]
        say(f"The corrected command:\n  {shlex.join(map(redacted, corrected))}")
    sys.exit(status)


def _print_failure(as_json: bool, text: str, status: int) -> None:
    if as_json:
        click.echo(_failure(text, status))


def _failure(text: str, status: int) -> str:
    return json.dumps({"error": text, "status": status}, indent=2)


def _exit_on_signal(checkpoint: object, as_json: bool, number: int, frame: object) -> None:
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
    # A write fails if the signal has also ended the program that reads it.
    try:
        try:
            os.write(2, os.fsencode(f"{os.linesep * os.isatty(2)}{printable(text)}\n"))
        finally:
            os.write(1, f"{_failure(text, status)}\n".encode() if as_json else b"")
    finally:
        os._exit(status)
