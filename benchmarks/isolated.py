"""One contender in a process of its own, so that its peak memory and its thread pools are its own."""

import multiprocessing
import re
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
from contenders import BY_NAME
from workloads import read

WARM_UP_VALUES = 4_000_000
# Idle BLAS threads spin for a moment after the warm-up.
SETTLE_SECONDS = 0.2


class Failed(Exception):
    pass


class Isolated:
    """Starting it loads the data and warms up. `run` is then all that is timed."""

    def __init__(self, name, workload, time_limit):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.time_limit = time_limit
        self.process = context.Process(target=_serve, args=(name, workload.path, workload.k, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def wait(self):
        if not self.pipe.poll(self.time_limit):
            raise Failed(f"over {self.time_limit} s")
        try:
            answer = self.pipe.recv()
        except EOFError:
            raise Failed("its process was killed, as for lack of memory") from None
        if "error" in answer:
            raise Failed(answer["error"])
        return answer

    def run(self):
        self.pipe.send(None)
        return self.wait()

    def close(self):
        self.process.kill()
        self.process.join()


def peak_memory():
    status = Path("/proc/self/status")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) if status.exists() else None


def _serve(name, path, k, pipe):
    contender = BY_NAME[name]
    try:
        X = np.load(path, mmap_mode="r") if contender.from_file else read(path)
        rows = min(X.shape[0], max(3 * k, WARM_UP_VALUES // X.shape[1]))
        few = X[:rows, : max(3 * k, WARM_UP_VALUES // rows)].copy()
        with tempfile.TemporaryDirectory() as folder:
            if contender.from_file:
                np.save(Path(folder) / "few.npy", few)
                few, X = Path(folder) / "few.npy", path
            contender.fit(contender.arrange(few, k), k)
        given = contender.arrange(X, k)
        del few
        time.sleep(SETTLE_SECONDS)
        pipe.send({})
        pipe.recv()
        variances, report = contender.fit(given, k)
        pipe.send({"variances": variances, "report": report, "peak_memory": peak_memory()})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {str(error).splitlines()[0][:100]}"})
