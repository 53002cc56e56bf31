"""Messages and progress, on standard error."""

import html
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from gpu_pca.errors import printable

Advance = Callable[[int], None]
# Seconds before the second, third and later lines of a stage in a log.
LOG_PAUSES = (1.0, 10.0, 30.0)
# Seconds before a notebook shows a stage's bar, and between its updates.
BAR_DELAY, BAR_PAUSE = 1.0, 0.2


class Progress:
    """Says nothing."""

    verbose = False

    def say(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        """Give a warning, which is heard even where nothing else is."""
        warnings.warn(printable(text), RuntimeWarning, stacklevel=2)

    @contextmanager
    def stage(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Yield a function that any thread may call with its progress. `total` can be an estimate."""
        yield lambda amount: None


def make_progress(verbose: bool) -> Progress:
    if "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return NotebookProgress(verbose)
    if not verbose:
        return Progress()
    return TerminalProgress() if sys.stderr.isatty() else LogProgress()


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"


class LogProgress(Progress):
    """Flushed, timestamped lines, for a batch job's log."""

    verbose = True

    def say(self, text: str) -> None:
        stamp = f"{datetime.now():%Y-%m-%d %H:%M:%S}"
        sys.stderr.write("".join(f"{stamp} {line}\n" for line in printable(text).splitlines()))
        sys.stderr.flush()

    @contextmanager
    def stage(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        began = due = time.monotonic()
        lock, lines, before = threading.Lock(), 0, done

        def advance(amount: int) -> None:
            nonlocal done, due, lines
            with lock:
                done += amount
                # The very first blocks are counted as they are read, too early to give a rate.
                if (now := time.monotonic()) >= max(due, began + 0.2) and before < done < total:
                    left = (now - began) * (total - done) / (done - before)
                    self.say(f"{title}: {done / total:.0%}, ETA {format_duration(left)}")
                    due = now + LOG_PAUSES[min(lines, len(LOG_PAUSES) - 1)]
                    lines += 1

        yield advance
        self.say(f"{title}: 100%, done in {format_duration(time.monotonic() - began)}")


class TerminalProgress(Progress):
    def say(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    @contextmanager
    def stage(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("ETA"),
            progress.TimeRemainingColumn(),
        )
        console = Console(stderr=True)
        with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            console.show_cursor()  # so that a process which exits at once leaves the terminal in order
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)


class NotebookProgress(Progress):
    """A bar in the cell's output for a long stage, which goes when the stage ends."""

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose

    def say(self, text: str) -> None:
        if self.verbose:
            print(printable(text), file=sys.stderr, flush=True)

    @contextmanager
    def stage(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        bar, lock = sys.modules["IPython"].display.DisplayHandle(), threading.Lock()
        due, is_shown = time.monotonic() + BAR_DELAY, False

        def advance(amount: int) -> None:
            nonlocal done, due, is_shown
            with lock:
                done += amount
                if (now := time.monotonic()) >= due:
                    markup = f'{html.escape(title)} <progress value="{done}" max="{total}"></progress>'
                    (bar.update if is_shown else bar.display)({"text/html": markup}, raw=True)
                    due, is_shown = now + BAR_PAUSE, True

        try:
            yield advance
        finally:
            if is_shown:
                bar.update({"text/html": ""}, raw=True)
