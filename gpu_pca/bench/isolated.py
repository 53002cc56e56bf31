"""Work in a process of its own, so that its peak memory and its thread pools are its own, and it can be stopped."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from gpu_pca.cleanup import before_exit
from gpu_pca.runtime.resources import peak_memory
from gpu_pca.sizes import format_size

# What the first step may take beyond the limit, for importing libraries and starting a GPU.
START_SECONDS = 120
POLL_SECONDS = 0.05


class Caps(NamedTuple):
    seconds: float  # for each step
    memory: int  # resident bytes of the whole process


class Failed(Exception):
    """Says why the work gave no result."""


def isolated(work: Callable[[], Iterator[Any]], limits: Caps) -> tuple[list[Any], int]:
    """Return all that `work` yields in a new process, and that process's peak memory. A step ends at each yield."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, theirs), daemon=True)
    process.start()
    theirs.close()
    results: list[Any] = []
    with pipe, before_exit(process.kill):
        try:
            watched, deadline = psutil.Process(process.pid), time.monotonic() + limits.seconds + START_SECONDS
            while True:
                has_answered = pipe.poll(min(POLL_SECONDS, limits.seconds))
                result, memory = pipe.recv() if has_answered else (None, watched.memory_info().rss)
                if memory > limits.memory:
                    raise Failed(f"needs more than the memory limit of {format_size(limits.memory)}")
                if isinstance(result, StopIteration):
                    return results, memory
                if isinstance(result, Failed):
                    raise result
                if time.monotonic() > deadline:
                    raise Failed(f"needs more than the time limit of {limits.seconds:g} s")
                if has_answered:
                    results.append(result)
                    deadline = time.monotonic() + limits.seconds
        except (EOFError, psutil.NoSuchProcess):
            process.join()
            raise Failed(f"its process ended with status {process.exitcode}") from None
        finally:
            process.kill()
            process.join()


def _serve(work: Callable[[], Iterator[Any]], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it, and ends this process
    os.dup2(2, 1)  # what a library prints must not spoil the parent's JSON
    end: Exception = StopIteration()
    try:
        for result in work():
            pipe.send((result, peak_memory()))
    except Failed as failure:
        end = failure
    except Exception as error:
        end = Failed(f"failed with {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    pipe.send((end, peak_memory()))
