"""Whole fits on the emulated GPU with the arithmetic skipped, so that full sizes can be counted without their memory.

A fit reads a few results back to decide what to do next. Those are replaced by what data with variances of 1/i would
give. Everything else, from the plan to the last kernel launch, is the product's own code.
"""

import math
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import cupy
import numpy as np
from click.testing import CliRunner
from emulated_gpu import machine, memory
from PIL import Image
from references import cuml_recipe

from gpu_pca import PCA, load
from gpu_pca.arrays import is_on_gpu
from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.backends.cuda.backend import CudaBackend
from gpu_pca.backends.cuda.kernels import FusedKernels
from gpu_pca.cli import main
from gpu_pca.io.cache import RowCache
from gpu_pca.io.images.blocks import ImageBlock, labels_of
from gpu_pca.io.source import Batch
from gpu_pca.linalg import eigenpairs, krylov, orthonormal
from gpu_pca.linalg.krylov import Workspace
from gpu_pca.linalg.refinement import Refinement
from gpu_pca.planner.planner import Planner
from gpu_pca.runtime.cluster.clients import LocalWorkers
from gpu_pca.runtime.runner import Runner
from gpu_pca.solvers import gram
from gpu_pca.solvers.columns import ColumnSummary

TRACE = 20.0  # more than the sum of 1/i for any order
TWIN_ORDER = 1000
# The bytes of the card's memory that each of our kernels reads and writes, from its first arguments.
TRAFFIC = {
    "column_sums": lambda values, *_: values.nbytes,
    "shift": lambda values, _, out: values.nbytes + out.nbytes,
    "pack_bytes": lambda lines, out, *_: lines.nbytes + out.nbytes,
    "pack_halves": lambda lines, out, *_: lines.nbytes + out.nbytes,
    "widen": lambda tile, *_: tile.nbytes + 2 * 8 * tile.shape[-2] * tile.shape[-1],
    "mirror": lambda matrix: matrix.nbytes,
}


class Uncountable(Exception):
    """The plan is an iteration, whose passes depend on values that a dry run does not have."""


@dataclass
class DryFit:
    report: object = None
    decoded: int = 0  # photos
    readers: int = 0  # the threads that decode them
    # The emulator's counts by stage. Stages between passes are named after the pass before them.
    stages: dict = field(default_factory=dict)

    def total(self, count):
        """The sum over the stages of a function of their counts."""
        found = [count(counts) for counts in self.stages.values()]
        return sum(found, Counter() if isinstance(found[0], Counter) else type(found[0])())


@contextmanager
def _dry(card, cards=1, thin_passes=1):
    """Yield the record of what is done within, on warm cards that skip the arithmetic."""
    machine.install(card, cards)
    PCA(1, device="cuda").fit(np.eye(3))
    for number in range(cards):
        with cupy.cuda.Device(number):
            CudaBackend(number).paths.check_all()  # a dry run would fail them
    with machine.dry(), ExitStack() as stack:
        for replacement in (*_planted_results(thin_passes), *_counting_traffic(), _without_staging(), _direct_only()):
            stack.enter_context(replacement)
        yield DryFit()


def _data(workload):
    """Data that is to be resident but exceeds the card's memory gets memory of its own."""
    shape = (workload.rows, workload.columns)
    if not workload.on_card:
        return np.frombuffer(memory.untouched(workload.nbytes), workload.dtype).reshape(shape)
    machine.cards[0].capacity += workload.nbytes * (workload.nbytes > machine.cards[0].capacity)
    return cupy.ndarray(shape, workload.dtype, cupy.cuda.MemoryPointer(cupy.cuda.Memory(workload.nbytes), 0))


def dry_fit(workload, card, thin_passes=1, cards=1, **options):
    """Count a warm fit."""
    options["client"] = LocalWorkers(cards) if cards > 1 else None
    pca = PCA(workload.components, device="cuda", device_memory_limit=workload.device_memory_limit, **options)
    with _dry(card, cards, thin_passes) as fit:
        data = _data(workload)
        with _counted_by_stage(fit.stages):
            pca.fit(data)
    fit.report = pca.report_
    return fit


def dry_recipe(workload, card):
    """Count cuML's recipe, once CuPy's pool has its memory. It reads or writes the data some eight times."""
    with _dry(card) as fit:
        data = _data(workload)
        cuml_recipe(data, workload.components)
        with _counted_by_stage(fit.stages):
            cuml_recipe(data, workload.components)
            machine.counts.bytes_moved["kernels"] += 8 * data.nbytes
    return fit


def dry_photos(card, count=50_000, size=(640, 480), cores=16, host_bytes=64 * 10**9):
    """Count `gpu-pca fit photos/ -k 50 -o model.npz --scores scores.csv`, for real files that are never decoded."""

    def read_into(block, rows):
        decoded.append(block.size)
        return Batch(rows, labels_of(block.entries, block.label_names))

    def make_room(cache, rows):
        shape = min(rows, cache.memory_bytes // cache.width), cache.width
        cache.rows = np.ndarray(shape, np.uint8, memory.untouched(max(1, math.prod(shape))))

    def reduce_aside(runner, work, reduce=Runner.reduce_aside):
        fit.readers = runner.executor.schedule.readers
        return reduce(runner, work)

    decoded = []
    with tempfile.TemporaryDirectory() as root, chdir(root):
        os.mkdir("photos")
        Image.new("RGB", size, "teal").save("photo.jpg")
        for number in range(count):
            os.link("photo.jpg", f"photos/{number:06}.jpg")
        with (
            _dry(card) as fit,
            patch.object(ImageBlock, "read_into", read_into),
            patch.object(RowCache, "make_room", make_room),
            patch.object(RowCache, "_spill", side_effect=Uncountable("The photos would go to scratch files.")),
            patch.object(Runner, "reduce_aside", reduce_aside),
            patch("gpu_pca.core.job.available_threads", return_value=cores),
            patch("gpu_pca.core.job.available_memory", return_value=host_bytes),
            _counted_by_stage(fit.stages),
        ):
            line = "fit photos -k 50 --device cuda -o model.npz --scores scores.csv"
            done = CliRunner().invoke(main, line, catch_exceptions=False)
        if done.exit_code:
            raise Uncountable(done.output)
        fit.report, fit.decoded = load("model.npz").report_, sum(decoded)
    return fit


@contextmanager
def _counted_by_stage(stages):
    current = "before the first pass"

    def begin(name):
        nonlocal current
        stages[current], current = machine.counts, name
        machine.reset_counts()

    def reduce(runner, work, *state, reduce=Runner.reduce):
        number = runner.count + 1
        begin(f"pass {number}: {work.title}")
        total = reduce(runner, work, *state)
        begin(f"after pass {number}")
        return total

    machine.reset_counts()
    with patch.object(Runner, "reduce", reduce):
        yield
    begin("")


def _counting_traffic():
    for name, traffic in TRAFFIC.items():

        def counted(kernels, *arguments, launch=getattr(FusedKernels, name), traffic=traffic):  # noqa: B008
            machine.counts.bytes_moved["kernels"] += traffic(*arguments)
            return launch(kernels, *arguments)

        yield patch.object(FusedKernels, name, counted)


def _direct_only():
    def choose(planner, choose=Planner.choose):
        if (plan := choose(planner)).solver.iterative:
            raise Uncountable(plan.describe().splitlines()[0])
        return plan

    return patch.object(Planner, "choose", choose)


def _without_staging():
    """The host's copies into pinned memory would read the whole of the data."""
    copyto = np.copyto
    return patch("numpy.copyto", lambda out, source, **options: out.size < 4096 and copyto(out, source, **options))


def _planted_results(thin_passes):
    residuals = iter([3e-5] * (thin_passes - 1))

    def summary(moments, *rest, of=ColumnSummary.of):
        zeros = np.zeros(len(moments.origin))
        return of(replace(moments, origin=zeros, offset=zeros, squares=zeros + TRACE / len(zeros)), *rest)

    def leading_eigh(backend, matrix, count, reach=0.0, solve=CudaBackend.leading_eigh):
        return 1 / np.arange(1.0, len(matrix) + 1), solve(backend, matrix, count)[1]

    def ritz_pairs(refinement, *products, solve=Refinement.ritz_pairs):
        values = refinement.values
        return solve(refinement, *products)._replace(values=values, errors=values * next(residuals, 1e-6))

    def as_if_orthonormal(array):
        """The rows' lengths, or their inner products."""
        if not is_on_gpu(array):
            return array
        return np.ones(len(array.get())) if array.ndim == 1 else np.eye(len(array.get()))

    yield patch.object(ColumnSummary, "of", summary)
    yield patch.object(gram, "_trace", lambda matrix, trace=gram._trace: TRACE + 0 * trace(matrix))
    yield patch.object(CudaBackend, "leading_eigh", leading_eigh)
    yield patch.object(Refinement, "ritz_pairs", ritz_pairs)
    yield patch.object(orthonormal, "to_host", as_if_orthonormal)
    yield patch.object(eigenpairs, "MatrixKrylov", ReplayedKrylov)


class ReplayedKrylov(krylov.MatrixKrylov):
    """A twin on the CPU solves a small matrix for real. Its inner products are replayed, and so are its decisions."""

    def converge(self, tolerance, max_steps, reach=0.0):
        host, order = CpuBackend(1), max(TWIN_ORDER, len(self._images) + 1)
        with patch.object(krylov, "correction_degree", lambda *_: self._corrector.degree):
            matrix, rng = np.diag(1 / np.arange(1.0, order + 1)), np.random.default_rng(0)
            twin = krylov.MatrixKrylov(host, matrix, self.count, 0, rng, self.block)
        twin._allocate(len(self._images))
        recorded = []

        def inner_products(workspace, *arguments, compute=Workspace.inner_products):
            found = compute(workspace, *arguments)
            if workspace.xp is not np:
                return recorded.pop(0)
            recorded.append(found.copy())
            return found

        with patch.object(Workspace, "inner_products", inner_products):
            twin.converge(tolerance, max_steps)
            return super().converge(tolerance, max_steps)
