"""What fits ask of a card: the benchmark's full sizes with the arithmetic skipped, and small fits in full."""

import re
import subprocess
import sys

import numpy as np
import pytest
from oracle import ROOT, assert_matches, planted, planted_bytes

from gpu_pca import PCA, InputError
from gpu_pca.backends.cuda.driver import FIRST_FIT_KERNELS

BENCHMARKS = ROOT / "benchmarks/gpu"
CARDS = ["h100", "rtx4090"]


@pytest.fixture
def dry(emulator, monkeypatch):
    """Returns a workload of the benchmark, and its fit on a card."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    from dry import dry_fit
    from workloads import WORKLOADS

    def run(name, card, **options):
        (workload,) = (workload for workload in WORKLOADS if workload.name == name)
        return workload, dry_fit(workload, card, **options)

    return run


def multiplications(fit, dtype):
    totals = fit.total(lambda counts: counts.multiplications)
    return totals[f"gemm {dtype}"] + totals[f"syrk {dtype}"]


def mean_depth(fit, dtype):
    products = [product for product in fit.total(lambda counts: counts.operations) if product.dtype == dtype]
    return np.average([product.k for product in products], weights=[product.multiplications for product in products])


def stalls(fit):
    return fit.total(lambda counts: counts.stalls)


def launches(fit):
    return fit.total(lambda counts: counts.launches)


def moved(fit, direction):
    return fit.total(lambda counts: counts.bytes_moved[direction])


@pytest.mark.parametrize("card", CARDS)
def test_resident_bytes_take_deep_int8_products_of_one_triangle(dry, card):
    workload, fit = dry("bytes", card)
    triangle = workload.rows * workload.columns**2 / 2
    assert (fit.report.solver, fit.report.precision, fit.report.passes) == ("covariance_eigh", "exact", 1)
    assert triangle <= multiplications(fit, "int8") < 1.2 * triangle and mean_depth(fit, "int8") > 16_000
    assert multiplications(fit, "float32") + multiplications(fit, "float64") < 0.02 * triangle
    assert launches(fit) < 1100 and stalls(fit) < 80 and fit.total(lambda counts: counts.mallocs) < 40
    assert fit.stages["pass 1: covariance"].stalls < 5
    assert moved(fit, "upload") + moved(fit, "download") < 0.01 * workload.nbytes


@pytest.mark.parametrize(("card", "thin_dtype"), [("h100", "float64"), ("rtx4090", "float32")])
def test_resident_floats_take_deep_float16_products_and_a_thin_pass(dry, card, thin_dtype):
    workload, fit = dry("floats", card)
    triangle = workload.rows * workload.columns**2 / 2
    assert (fit.report.solver, fit.report.precision, fit.report.passes) == ("covariance_eigh", "mixed", 2)
    assert triangle <= multiplications(fit, "float16") < 1.55 * triangle and mean_depth(fit, "float16") > 4000
    assert 0.02 * triangle < multiplications(fit, thin_dtype) < 0.08 * triangle
    if card == "rtx4090":  # its float64 is 64 times slower
        assert multiplications(fit, "float64") < 0.003 * triangle
    assert launches(fit) < 6000 and stalls(fit) < 80
    assert all(counts.stalls < 5 for stage, counts in fit.stages.items() if stage.startswith("pass"))
    assert moved(fit, "upload") + moved(fit, "download") < 0.01 * workload.nbytes


def test_streamed_floats_cross_the_bus_once_and_keep_out_of_a_slow_float64(dry):
    workload, fit = dry("streamed-floats", "rtx4090")
    assert workload.nbytes <= moved(fit, "upload") < 1.01 * workload.nbytes
    assert multiplications(fit, "float64") < 0.005 * workload.rows * workload.columns**2 / 2
    assert fit.stages["pass 1: covariance"].stalls < 5


def test_wide_bytes_stay_on_the_card_and_in_int8_for_the_second_pass(dry):
    workload, fit = dry("wide", "h100")
    second = fit.stages["pass 2: components"]
    assert (fit.report.solver, fit.report.precision, fit.report.passes) == ("gram_eigh", "exact", 2)
    assert multiplications(fit, "int8") < 1.1 * workload.rows**2 * workload.columns / 2
    assert set(second.multiplications) == {"gemm int8"} and second.bytes_moved["upload"] < 0.1 * workload.nbytes
    assert second.bytes_moved["download"] < 1e6
    assert fit.stages["after pass 2"].bytes_moved["download"] < 1.01 * 8 * workload.components * workload.columns
    assert launches(fit) < 4000 and stalls(fit) < 100 and fit.total(lambda counts: counts.frees) < 200


@pytest.mark.parametrize(("card", "crossings", "target"), [("h100", 1, 10), ("rtx4090", 2, 25)])
def test_the_photo_job_from_files_to_scores(dry, card, crossings, target):
    """The seconds are worked out from counts, and nothing is timed."""
    from counts import photo_seconds
    from dry import dry_photos

    fit, pixels = dry_photos(card), 50_000 * 640 * 480 * 3
    assert fit.decoded == 50_000 and fit.readers == 16
    assert pixels <= moved(fit, "upload") < (crossings + 0.01) * pixels
    assert stalls(fit) < 150 and photo_seconds(fit, card) < target


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", ["mid-784", "mid-128", "mid-384", "mid-768"])
def test_mid_size_floats_ask_little_more_of_a_card_than_cumls_recipe(dry, name, card):
    from counts import seconds
    from dry import dry_recipe

    workload, fit = dry(name, card)
    ours, theirs = (seconds(one, card) for one in (fit, dry_recipe(workload, card)))
    assert ours < theirs + 0.005
    assert launches(fit) < 600 and stalls(fit) < 8 and fit.total(lambda counts: counts.mallocs) < 10


def test_bytes_are_scored_in_int8(emulator):
    X = planted_bytes(200, 64)
    pca = PCA(5, device="cuda").fit(X)
    pca.transform(X)  # the self-check
    emulator.reset_counts()
    pca.transform(X)
    assert emulator.counts.multiplications["gemm int8"] >= 5 * X.size
    assert sum(emulator.counts.multiplications.values()) - emulator.counts.multiplications["gemm int8"] < X.size


@pytest.mark.parametrize("card", CARDS)
def test_a_krylov_step_allocates_nothing_and_waits_twice(cupy, emulator, working, card):
    from gpu_pca.linalg.krylov import MatrixKrylov

    emulator.install(card)
    values, allocations = 1 / np.arange(1.0, 401) ** 0.1, []
    with working() as backend:
        krylov = MatrixKrylov(backend, cupy.asarray(np.diag(values)), 5, 1 << 20, np.random.default_rng(0))
        emulator.reset_counts()
        with cupy.cuda.using_allocator(lambda size: allocations.append(size) or backend.memory.allocate(size)):
            assert krylov.converge(1e-9, 100)
        assert krylov.steps > 5 and not allocations and emulator.counts.waits.total() <= 2 * krylov.steps
    np.testing.assert_allclose(krylov.values[:5], values[:5], rtol=1e-12)


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("least_weight", [0, 1])
def test_a_weighted_fit_does_not_stall_at_each_block(cupy, emulator, where, least_weight):
    X = planted(40_000, 20, 1 / np.arange(1, 21))
    weights = least_weight + np.arange(len(X)) % 3
    PCA(1, device="cuda").fit(np.eye(3))  # the self-checks
    found = []
    for rows in (10_000, 40_000):
        data = cupy.asarray(X[:rows]) if where == "device" else X[:rows]
        emulator.reset_counts()
        pca = PCA(3, svd_solver="covariance_eigh", device="cuda", device_memory_limit="1MB")
        pca.fit(data, sample_weight=weights[:rows])
        found.append((emulator.counts.kernels["column_sums"], emulator.counts.stalls))
    assert_matches(pca, X.repeat(weights, axis=0))
    (few_blocks, few_stalls), (many_blocks, many_stalls) = found
    assert many_blocks > few_blocks + 10 and many_stalls == few_stalls


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized"])
def test_fit_transform_is_refused_before_the_fit_or_not_at_all(emulator, solver):
    X = planted(*((20, 3000) if solver == "gram_eigh" else (300, 60)), 1 / np.arange(1, 16), dtype=np.float32)
    PCA(1, device="cuda").fit(np.eye(3))
    emulator.reset_counts()
    pca = PCA(10, svd_solver=solver, device="cuda", device_memory_limit=1000)
    with pytest.raises(InputError, match="device_memory_limit") as refusal:
        pca.fit_transform(X)
    assert not emulator.counts.launches
    pca.device_memory_limit = re.search(r"needs (\S+) on the GPU", str(refusal.value))[1]
    scores = pca.fit_transform(X)
    np.testing.assert_allclose(scores, (X - pca.mean_) @ pca.components_.T, atol=1e-5 * abs(scores).max())


@pytest.fixture
def largest_order(emulator, cuda):
    """The function that asks cuSOLVER, with no answer remembered."""
    ask = cuda("libraries").largest_order
    ask.cache_clear()
    yield ask
    ask.cache_clear()


def test_the_eigensolvers_limit_is_found_without_a_matrix(emulator, largest_order):
    emulator.cuda_version = 12090
    assert largest_order() == 26_700 and not emulator.counts.mallocs


@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "gram_eigh"])
def test_a_fit_keeps_within_the_eigensolvers_limit_or_is_refused_before_its_pass(emulator, cuda, monkeypatch, solver):
    """As order 30,000 on CUDA 12, at a size that can be solved here."""
    monkeypatch.setattr(cuda("libraries"), "largest_order", lambda: 340)
    X = planted(420, 400, 1 / np.arange(1, 401))
    PCA(1, device="cuda").fit(np.eye(3))
    if solver != "auto":
        emulator.reset_counts()
        with pytest.raises(InputError, match="at most 102 components"):
            PCA(150, svd_solver=solver, device="cuda").fit(X)
        assert not emulator.counts.launches
    assert_matches(PCA(102, svd_solver=solver, device="cuda").fit(X), X)
    assert not [call for call in emulator.counts.operations if call.name == "syevd" and call.m > 340]


# On a card, CuPy compiles any other reduction from CUB's templates, which takes seconds, or stores every term first.
PRECOMPILED_REDUCTIONS = {"cupy_sum", "cupy_max", "cupy_min"}
FIRST_FIT = """
import re, sys
import cupy
import numpy as np
from emulated_gpu import kernels, machine
from oracle import planted, planted_bytes
from gpu_pca import PCA
from gpu_pca.linalg import eigenpairs
from gpu_pca.planner.planner import Planner
from gpu_pca.solvers import mixed

# Small data takes the paths of large data.
eigenpairs.USUAL_STEPS = 0
if sys.argv[1] == "floats":
    Planner.choose = lambda planner: planner.plan_for(mixed.SOLVER)
    X = planted(600, 140, 1 / np.arange(1, 141), dtype=np.float32)
else:
    X = planted_bytes(140, 600)
PCA(5, device="cuda", svd_solver="auto" if sys.argv[1] == "floats" else "gram_eigh").fit_transform(X)
reductions = (source.text for source in kernels.sources.values() if "_REDUCE" in source.text)
print(machine.counts.modules, *(re.search(r"__global__ void (\\w+)", text)[1] for text in reductions))
"""


@pytest.mark.parametrize(("kind", "most"), [("photos", FIRST_FIT_KERNELS), ("floats", 1.4 * FIRST_FIT_KERNELS)])
def test_a_first_fit_compiles_about_as_many_modules_as_the_planner_expects(emulator, kind, most):
    done = subprocess.run([sys.executable, "-c", FIRST_FIT, kind], cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    modules, *reductions = done.stdout.split()
    assert 0.75 * FIRST_FIT_KERNELS < int(modules) <= most
    assert "cupy_sum" in reductions and set(reductions) <= PRECOMPILED_REDUCTIONS
