"""Test the CUDA path on this machine's GPU, then benchmark it. Needs no network, and ends within 10 minutes.

The exit status is 1 if a test fails or is skipped, a result is wrong, or time runs out; and 2 if a package is
lacking. A missed speed target is reported, and is not a failure.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"{sys.executable} is older than Python 3.11, which gpu-pca needs. Name another with PYTHON=.")

from setting import ROOT, advice, install_lacking, record, unmet

HERE = Path(__file__).resolve().parent
TOTAL_SECONDS = 590
TEST_SECONDS = 220


def main():
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("folder", type=Path, help="where gpu-check.json is written, as the results come")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for missing packages (default: wheels/)")
    parser.add_argument(
        "--only", action="append", metavar="STEP", help='"tests", a part or a workload; may be repeated'
    )
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: tiny sizes, on the emulated one")
    options = parser.parse_args()
    is_emulated = "EMULATED_GPU" in os.environ
    options.rehearse |= is_emulated
    if options.rehearse and options.folder.resolve().is_relative_to(HERE.parent):
        parser.error("an emulated run is no benchmark result. Give it a folder outside benchmarks/")
    if options.rehearse and not is_emulated:
        emulate = ROOT / "scripts/emulate-gpu"
        os.execve(emulate, [emulate, sys.executable, *sys.argv], {**os.environ, "PYTHON": sys.executable})

    with tempfile.TemporaryDirectory() as site:
        wheels = options.wheels or ROOT / "wheels"
        has_wheels = any(wheels.glob("*.whl"))
        if options.wheels and not has_wheels:
            parser.error(f"there is no wheel in {wheels}")
        with_tests = "tests" in (options.only or ["tests"])
        if has_wheels and (lacking := unmet(with_tests)):
            with suppress(subprocess.CalledProcessError):  # pip has said why, and the advice follows
                install_lacking(lacking, wheels, site)
        paths = [str(ROOT), site]
        sys.path[:0] = paths
        importlib.invalidate_caches()
        if lacking := unmet(with_tests):
            parser.exit(2, f"{advice(lacking)}\n")

        from parts import PARTS
        from workloads import WORKLOADS

        known = ["tests", *PARTS, *(workload.name for workload in WORKLOADS)]
        if unknown := set(options.only or ()) - set(known):
            parser.error(f"there is no step {min(unknown)!r}. Choose from {', '.join(known)}")
        results = options.folder.resolve() / f"{'emulated-' * options.rehearse}gpu-check.json"
        results.parent.mkdir(parents=True, exist_ok=True)
        if not options.only:  # chosen steps are added to those of an earlier run
            results.unlink(missing_ok=True)
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [*paths, str(HERE), os.environ.get("PYTHONPATH")])),
            PYTHONUNBUFFERED="1",
            CUPY_TF32="0",
            GPU_PCA_REQUIRE_GPU="1",
            GPU_CHECK_RESULTS=str(results),
            GPU_CHECK_REHEARSAL="1" * options.rehearse,
        )
        return check(options.only or known, results, options.rehearse, deadline)


def check(steps, results, rehearsal, deadline):
    if rehearsal:
        print("A rehearsal on the CPU. Its times say nothing about a GPU.", flush=True)
    with tempfile.TemporaryFile("w+") as printed:
        passed = run("doctor", ["-m", "gpu_pca", "doctor"], 60, printed)
        printed.seek(0)
        findings = [line for line in printed.read().splitlines() if not line.startswith("Optional")]
    print(*findings, sep="\n", flush=True)
    record("doctor", findings)
    if not run("finding a GPU", ["-c", "import cupy, sys; sys.exit(not cupy.cuda.is_available())"], 30):
        print("There is no usable GPU here. To try this script without one, add --rehearse.", file=sys.stderr)
        return 2
    if "tests" in steps:
        # Most of the time goes into CuPy's first compilation of each operation, which processes can share.
        workers = min(8, (os.cpu_count() or 1) // 2)
        parallel = ["-n", str(workers), "--dist", "loadgroup"] if workers > 1 else []
        options = ["-q", "--tb=short", "-p", "on_card", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        seconds = deadline - time.monotonic() if steps == ["tests"] else TEST_SECONDS
        threads = {"OPENBLAS_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"} if parallel else {}
        passed &= run("tests", ["-m", "pytest", "tests", *options, *parallel], seconds, **threads)
    if names := [step for step in steps if step != "tests"]:
        arguments = [HERE / "measure.py", *names]
        passed &= run("benchmarks", arguments, deadline - time.monotonic())
    record("passed", passed)
    print(f"{'Passed' if passed else 'FAILED'}. The results are in {results}.")
    return int(not passed)


def run(title, arguments, seconds, output=None, **environment):
    """In a process group of its own, so that a step that is out of time can be stopped with its children."""
    print(f"== {title}", flush=True)
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=output, process_group=0) as step:
        try:
            return step.wait(max(1, seconds)) == 0
        except subprocess.TimeoutExpired:
            print(f"\n{title}: stopped after {seconds:.0f} s. Run the rest with --only.", flush=True)
            return False
        finally:
            if step.poll() is None:
                step.send_signal(signal.SIGINT)  # pytest then prints the failures that it has
                with suppress(subprocess.TimeoutExpired):
                    step.wait(4)
                with suppress(ProcessLookupError):
                    os.killpg(step.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
