"""Times whole fits on the current GPU. Run by check.py, as `measure.py NAME...`."""

import os
import sys
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from statistics import median
from unittest.mock import patch

import cupy
import numpy as np
import psutil
from parts import PARTS
from references import PROMISED_ERROR, baselines, card_rates, errors, timed
from setting import record
from workloads import WORKLOADS

from gpu_pca import PCA
from gpu_pca.backends.cuda.backend import describe_card
from gpu_pca.backends.cuda.driver import cuda_version
from gpu_pca.backends.cuda.libraries import largest_order
from gpu_pca.core.finalize import versions
from gpu_pca.solvers import mixed

ARITHMETIC = {"exact": "int8", "single": "float32", "double": "float64", "mixed": "float16"}
# A fit that takes longer than this is not repeated, except to have one warm time of the default.
SLOW_SECONDS = 8
# Each variant's arguments, and the functions or constants that it replaces. They set each fast path beside the way
# the same work is done without it.
VARIANTS = {
    "default": ({}, {}),
    # float16 sums and thin passes, whether or not the planner would choose them; then the two accurate matrices.
    "mixed": ({}, {"gpu_pca.planner.planner.Planner.choose": lambda planner: planner.plan_for(mixed.SOLVER)}),
    "single": ({"svd_solver": "covariance_eigh", "precision": "single"}, {}),
    "double": ({"svd_solver": "covariance_eigh", "precision": "double"}, {}),
    "randomized": ({"svd_solver": "randomized"}, {}),
    # Every row counts twice, which should take no longer. ddof counts twice too, so the variances stay the same.
    "weighted": ({"ddof": 2}, {}),
    # One product with the matrix in each step of the eigen-solve.
    "plain Krylov": ({}, {"gpu_pca.linalg.krylov.MAX_DEGREE": 1}),
    # The Gram method's second pass in floats.
    "float pass": ({}, {"gpu_pca.backends.cuda.backend.CudaBackend.byte_multiplier": lambda *_: None}),
}


def main(rehearsal, names):
    rates = card_rates(64 if rehearsal else 8192)
    runtime = cupy.cuda.runtime.runtimeGetVersion()
    setting = {
        "card": describe_card(cupy.cuda.Device().id),
        "rehearsal": rehearsal,
        "versions": {**versions(), "cuda runtime": runtime, "cuda driver": cuda_version()},
        "cores": os.cpu_count(),
        "rates": rates,
        "largest_eigh": largest_order(),
    }
    record("setting", setting)
    steps = {name: partial(part_findings, part, rehearsal) for name, part in PARTS.items()}
    for workload in (workload.tiny() if rehearsal else workload for workload in WORKLOADS):
        repeats = 0 if rehearsal else 1 if workload.nbytes > 4e10 else 3
        steps[workload.name] = partial(findings, workload, rates, repeats)
    right = True
    for name in (name for name in steps if name in names):
        release()
        result = {"finished": False}
        try:
            for found in steps[name]():
                result.update(found)
                record(name, result)
        except Exception:  # the other steps are still worth their time
            result.update(failure=traceback.format_exc(), right=False)
        record(name, {**result, "finished": True})
        right &= result.get("right", True)
        print(f"{name} on {setting['card']}", *summary(result, rehearsal), sep="\n  ", flush=True)
    return right


def part_findings(part, rehearsal):
    return ({"seconds": seconds, **found} for seconds, found in part(rehearsal))


def findings(workload, rates, repeats):
    """Yields parts of the result as they become known."""
    yield {"workload": asdict(workload)}
    free = cupy.cuda.Device().mem_info[0] if workload.on_card else psutil.virtual_memory().available
    if 1.2 * workload.nbytes > free:
        yield {"left_out": f"the data takes {workload.nbytes / 1e9:.0f} GB, and {free / 1e9:.0f} GB is free"}
        return
    data, fits, others = workload.generate(), {}, {}
    for variant in workload.variants:
        fits[variant] = measure_fit(workload, data, variant, rates, repeats)
        yield {"fits": fits, "right": all(fit["right"] for fit in fits.values())}
    for label, baseline in baselines().items() if workload.on_card else ():
        others[label] = measure_baseline(baseline, data, workload.components, repeats)
        yield {"baselines": others}
    yield {"targets": verdicts(workload, fits["default"], others)}


def release():
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def measure_fit(workload, data, variant, rates, repeats):
    release()
    options, replacements = VARIANTS[variant]
    pca = PCA(workload.components, device="cuda", device_memory_limit=workload.device_memory_limit, **options)
    weights = np.full(len(data), 2.0) if variant == "weighted" else None
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        times = [timed(lambda: pca.fit(data, sample_weight=weights))[0]]
        while len(times) <= repeats and (times[-1] < SLOW_SECONDS or (variant == "default" and len(times) == 1)):
            times.append(timed(lambda: pca.fit(data, sample_weight=weights))[0])
    seconds, report = median(times[1:] or times), pca.report_
    accuracy = errors(data, pca.explained_variance_, pca.components_, pca.mean_)

    # The least time for the solver's main products, and for bringing the data over once.
    n, d = data.shape
    operations = {"covariance_eigh": n * d * d, "gram_eigh": n * n * d}.get(
        report.solver, 4 * n * d * workload.components * report.passes
    )
    gemm_share = operations / rates[ARITHMETIC[report.precision]] / seconds
    copy_share = 0.0 if workload.on_card else data.nbytes / rates["copy"] / seconds
    return {
        "seconds": seconds,
        "first_seconds": times[0],
        "warm_seconds": times[1:],
        "seconds_by_stage": report.seconds,
        **accuracy,
        "right": accuracy["error"] <= PROMISED_ERROR,
        "share_of_gemm_rate": gemm_share,
        "share_of_copy_rate": copy_share,
        **{name: getattr(report, name) for name in ("solver", "precision", "passes", "plan", "notes")},
        "variances": pca.explained_variance_.tolist(),
    }


def measure_baseline(baseline, data, count, repeats):
    release()
    try:
        runs = [timed(lambda: baseline(data, count)) for _ in range(1 + min(repeats, 1))]
    except (AssertionError, MemoryError, RuntimeError) as error:  # the first is that of a PyTorch without CUDA
        return {"failure": str(error)}
    release()
    return {"seconds": min(seconds for seconds, _ in runs), **errors(data, *runs[-1][1])}


def verdicts(workload, fit, others):
    found = {}
    if workload.target_seconds:
        found["seconds"] = (fit["seconds"], workload.target_seconds, fit["seconds"] <= workload.target_seconds)
    times = [other["seconds"] for label, other in others.items() if "seconds" in other and label.startswith("cuML")]
    if workload.target_speedup and times:
        speedup = min(times) / fit["seconds"]
        found["speedup"] = (speedup, workload.target_speedup, speedup >= workload.target_speedup)
    if workload.target_share:
        share = max(fit["share_of_gemm_rate"], fit["share_of_copy_rate"])
        found["share"] = (share, workload.target_share, share >= workload.target_share)
    return {name: dict(zip(("measured", "target", "met"), row, strict=True)) for name, row in found.items()}


def summary(result, rehearsal):
    yield from (f"{label}: {seconds:.4f} s" for label, seconds in result.get("seconds", {}).items())
    for name, run in {**result.get("fits", {}), **result.get("baselines", {})}.items():
        method = f", {run['solver']}, {run['precision']}, {run['passes']} passes" if "solver" in run else ""
        outcome = run.get("failure") or f"{run['seconds']:.3f} s, error {run['error']:.1e}{method}"
        yield f"{name}: {outcome}"
    for name, row in ({} if rehearsal else result.get("targets", {})).items():
        yield f"target for {name}: {row['measured']:.3g} against {row['target']}, {'met' if row['met'] else 'MISSED'}"
    yield from (f"{name}: {result[name]}" for name in ("left_out", "failure") if name in result)
    if not result.get("right", True):
        yield "WRONG"


if __name__ == "__main__":
    sys.exit(not main("EMULATED_GPU" in os.environ, sys.argv[1:]))
