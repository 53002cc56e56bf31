"""Time every contender on one workload, judge its variances, and show the results."""

import platform
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from gpu_pca.arrays import Array
from gpu_pca.backends.cpu.kernels import chosen_kernels
from gpu_pca.backends.cuda.driver import card_count
from gpu_pca.backends.selection import absence, open_gpu
from gpu_pca.bench.contenders import CONTENDERS, OURS, Call, Trial
from gpu_pca.bench.isolated import Caps, Failed, isolated
from gpu_pca.bench.workload import Workload, float64_variances
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.resources import available_threads
from gpu_pca.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PROMISED_ERROR = 1e-5
WARM_UP_VALUES = 1_000_000
# Idle BLAS threads spin for a moment after the warm-up.
SETTLE_SECONDS = 0.2
# No round begins once the earlier ones have taken this long: their noise is small beside their length.
ENOUGH_SECONDS = 10
# The reference works in float64 with no shortcut, so it may take so many times the time limit.
REFERENCE_PATIENCE = 10
PACKAGES = r"gpu-pca|numpy|scipy|dask|dask-ml|scikit-learn|torch|(faiss|cupy|cuml)(-.*)?"

# A `name`, with `seconds`, `peak_memory`, `error`, `call` and `rounds`, or with the reason why it was `skipped`.
Result = dict[str, Any]


def reference(workload: Workload, k: int, limits: Caps) -> Array:
    """Return the variances that errors are measured against. Raises `Failed` if the limits do not allow that."""
    patient = limits._replace(seconds=REFERENCE_PATIENCE * limits.seconds)
    return isolated(partial(_reference_steps, workload, k), patient)[0][0]


def _reference_steps(workload: Workload, k: int) -> Iterator[Array]:
    yield float64_variances(workload.read() if workload.is_sparse else workload, k)


def compare(
    workload: Workload,
    k: int,
    variances: Array | None,
    peers: Sequence[str],
    devices: Sequence[str],
    limits: Caps,
    rounds: int,
    progress: Progress,
) -> list[Result]:
    """Return a result for gpu-pca and each peer, on each of the devices that it can use."""
    streams = not workload.is_sparse and workload.path.stat().st_size > limits.memory / 2
    trial = Trial(*workload.shape, k, workload.dtype.name, workload.is_sparse, streams, limits.memory)
    results: list[Result] = []
    for library in (OURS, *peers):
        kinds = CONTENDERS[library].devices
        if not find_spec(CONTENDERS[library].module):
            results.append({"name": library, "skipped": "not installed"})
        elif not (own := [device for device in devices if device.partition(":")[0] in kinds]):
            results.append({"name": library, "skipped": f"runs only on {kinds[0]}, which is not among the devices"})
        else:
            for device in own:
                name = f"{library} ({device})" if len(kinds) > 1 or len(own) > 1 else library
                try:
                    calls = _suited_calls(library, trial._replace(device=device))
                    progress.say(f"Timing {name}")
                    results += _best(name, calls, partial(_rounds, workload, trial), variances, limits, rounds)
                except Failed as failure:
                    results.append({"name": name, "skipped": str(failure)})
    return results


def _suited_calls(library: str, trial: Trial) -> dict[str, Call]:
    contender = CONTENDERS[library]
    if trial.device != "cpu" and not card_count():
        raise Failed(absence())
    if trial.is_sparse and not contender.takes_sparse:
        raise Failed("takes no sparse rows")
    if trial.streams and not contender.streams:
        raise Failed("needs the rows in memory, and they take over half of the memory limit")
    if not (calls := contender.calls(trial)):
        raise Failed("has no call that suits this shape")
    return calls


def _best(
    name: str, calls: dict[str, Call], steps: Any, variances: Array | None, limits: Caps, rounds: int
) -> list[Result]:
    """Return the fastest call's result and, if only slower calls keep to the promised error, the fastest of those."""
    results: list[Result] = []
    failures = []
    for text, call in calls.items():
        enough = min([ENOUGH_SECONDS, *(rounds * one["seconds"] for one in results)])
        try:
            (_, *runs), peak_memory = isolated(partial(steps, call, rounds, enough), limits)
        except Failed as failure:
            failures.append(failure)
            continue
        times = [seconds for seconds, _ in runs]
        error = None if variances is None else _worst_error(runs[0][1], variances)
        measured = {"seconds": min(times), "peak_memory": peak_memory, "error": error}
        results.append({"name": name, **measured, "call": text, "rounds": times})
    if not results:
        raise failures[0]
    fastest, *others = sorted(results, key=lambda one: one["seconds"])
    if is_accurate(fastest):
        return [fastest]
    return [fastest, *[one | {"name": f"{name}, within 1e-5"} for one in others if is_accurate(one)][:1]]


def is_accurate(result: Result) -> bool:
    return result["error"] is not None and result["error"] <= PROMISED_ERROR


def _rounds(workload: Workload, trial: Trial, call: Call, rounds: int, enough: float) -> Iterator[Any]:
    """Load the rows and warm up on a corner of them. Then yield each round's seconds and variances."""
    warnings.simplefilter("ignore")  # the error says what they would
    X = workload if trial.streams else workload.read()
    rows = min(trial.n, max(3 * trial.k, WARM_UP_VALUES // trial.d))
    with suppress(Exception):  # a corner may be all zeros; any other fault shows again below
        call(X[:rows, : max(3 * trial.k, WARM_UP_VALUES // rows)].copy())
    time.sleep(SETTLE_SECONDS)
    yield None
    start = time.perf_counter()
    for _ in range(rounds):
        began = time.perf_counter()
        found = np.asarray(call(X), float)
        ended = time.perf_counter()
        if not np.isfinite(found).all():
            raise Failed("gave variances that are not finite")
        yield ended - began, found
        if ended - start > enough:
            break


def _worst_error(found: Array, variances: Array) -> float:
    is_real = variances > 0
    return float(abs(found[is_real] / variances[is_real] - 1).max(initial=0))


def hardware(devices: Sequence[str], limits: Caps) -> dict[str, Any]:
    """Name the processor, the cards among the devices, and the versions of the libraries."""
    gpus = []
    for device in devices if card_count() else ():
        with suppress(Failed):  # the results say why
            gpus += isolated(partial(_card_steps, device), limits)[0] if device != "cpu" else []
    packages = {str(one.name).lower().replace("_", "-"): one.version for one in metadata.distributions()}
    return {
        "cpu": _processor(),
        "threads": available_threads(),
        "memory": psutil.virtual_memory().total,
        "kernels": chosen_kernels().description,
        "gpus": gpus,
        "versions": {"python": platform.python_version()}
        | {name: packages[name] for name in sorted(packages) if re.fullmatch(PACKAGES, name)},
    }


def _card_steps(device: str) -> Iterator[str]:
    number = int(device.partition(":")[2] or 0)
    with open_gpu(number).activate():
        from gpu_pca.backends.cuda.backend import describe_card

        yield describe_card(number)


def _processor() -> str:
    """Return the processor's name, with the numbers that tell its generation, which a virtual machine's name hides."""
    with suppress(OSError, KeyError):
        facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def hardware_text(found: dict[str, Any]) -> str:
    host = f"{found['cpu']}, {found['threads']} threads, {format_size(found['memory'])} of memory"
    return f"{host}; CPU kernels: {found['kernels']}; GPU: {' and '.join(found['gpus']) or 'none used'}"


def table_rows(results: Sequence[Result]) -> Sequence[tuple[str, ...]]:
    """Return the cells of a table of the results that were not skipped, with its header."""
    rows = [("Contender", "Seconds", "Peak memory", "Error", "Call")]
    for one in results:
        if "skipped" not in one:
            error = "unknown" if one["error"] is None else f"{one['error']:.0e}"
            rows.append((one["name"], f"{one['seconds']:.3g}", format_size(one["peak_memory"]), error, one["call"]))
    return rows


def draw(results: Sequence[Result], ax: "Axes") -> None:
    """Draw a bar for each contender's time, with its error beside it."""
    from gpu_pca.plots.style import BLUE, FAINT, hide_top_and_right

    timed = [one for one in results if "skipped" not in one]
    colours = [BLUE if one["name"].startswith(OURS) else FAINT for one in timed]
    bars = ax.barh([one["name"] for one in timed], [one["seconds"] for one in timed], 0.7, color=colours)
    ax.bar_label(bars, [f"{row[1]} s, error {row[3]}" for row in table_rows(timed)[1:]], padding=4)
    ax.set(xlabel="seconds, best round", xlim=(0, 1.6 * ax.get_xlim()[1]))
    ax.invert_yaxis()
    hide_top_and_right(ax)
