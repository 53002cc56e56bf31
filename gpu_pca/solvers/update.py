"""The Gram matrix of a model's components stacked on new rows. One pass; the choice for a short batch."""

from dataclasses import replace

import numpy as np

from gpu_pca.arrays import DOUBLE, Array
from gpu_pca.backends.base import Backend, Hardware, Standardised
from gpu_pca.linalg.eigenpairs import eigen_cost, least_dense_order
from gpu_pca.linalg.orthonormal import orthonormalise
from gpu_pca.reductions.rows import HeldRows, HoldingPass
from gpu_pca.reductions.scatter import LowRankScatter
from gpu_pca.solvers.base import Attempt, Solution, Solver, leading_pairs, overflow_error, padded
from gpu_pca.solvers.cost import Cost, Problem, symmetric_seconds, tile_bytes
from gpu_pca.solvers.gram import centre_whole


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    n, d, k, known = problem.n, problem.d, problem.k, problem.earlier_rank or 0
    order, exact = n + known, problem.has_exact_sums and not problem.scale
    eigen_seconds, eigen_bytes = eigen_cost(order, min(k, order), hardware)
    thin_flops = 2.0 * d * (order * (known + k) + 3 * k * k)
    seconds = symmetric_seconds(problem, hardware, n, exact, True) + thin_flops / hardware.double_rate + eigen_seconds
    rows_bytes = n * d * problem.dtype.itemsize
    # The products take the rows in strips, through a work buffer.
    work_bytes = min(8 * n * d, 8 * 2048 * max(n, d)) + tile_bytes(n, True)
    return Cost(
        passes=1,
        flops=float(n) * n * d + thin_flops,
        seconds=seconds,
        solve_seconds=seconds,
        dense_order=least_dense_order(order, min(k, order)),
        sum_bytes=rows_bytes + 8 * d * 4,
        task_bytes=rows_bytes,
        solve_bytes=rows_bytes + work_bytes + 16 * order**2 + eigen_bytes + 8 * d * (2 * k + 8),
        line_bytes=d * problem.dtype.itemsize,
        work_line_bytes=8 * d,
        efficient_lines=256,
    )


def solve(attempt: Attempt) -> Solution:
    return decompose(attempt, attempt.passes.reduce(HoldingPass()))


def decompose(attempt: Attempt, new: HeldRows | None) -> Solution:
    """Find the components of the attempt's earlier rows and, if there are any, the new ones."""
    backend, put, moments = attempt.backend, attempt.backend.to_device, new.moments if new else None
    columns, known = attempt.summarise(moments), attempt.earlier_factor(moments)
    assert known is not None
    scale = None if columns.scale is None else put(columns.scale)
    known = known if scale is None else known / scale
    if new is None:
        block, gram = None, known @ known.T
    else:
        shift = new.moments.mean if attempt.settings.center else backend.xp.zeros(len(columns.mean))
        block = Standardised(new.values, shift, DOUBLE, scale, new.weights)
        gram = _bordered_gram(backend, known, block, attempt.settings.center)
    if not np.isfinite(columns.trace + float(gram.trace())):
        raise overflow_error(double=True)
    columns = replace(columns, rank=min(columns.rank, len(gram)))
    count, values, vectors, residuals, tail = leading_pairs(attempt, columns, gram)

    left = vectors / put(np.sqrt(values))[:, None]
    components = left[:, : len(known)] @ known
    if len(values):
        if block is not None:
            for strip, part in backend.combine(left[:, len(known) :].copy(), block):
                components[:, strip] += part
        orthonormalise(components)
    return Solution(columns, values, padded(backend, components, count), residuals, "double", tail=tail)


def _bordered_gram(backend: Backend, known: Array, block: Standardised, center: bool) -> Array:
    """ZZᵀ, where Z is `known` stacked on the block."""
    order, rows = len(known), len(block.values)
    products = backend.symmetric_sum(rows)
    if block.values.dtype.itemsize == 1 and center and block.scale is None and block.weights is None:
        products.add_bytes(block.values, gram=True)
        centre_whole(own := products.result())
    else:
        backend.add_products(products, block, gram=True)
        own = products.result()
    gram = backend.xp.empty((order + rows,) * 2)
    gram[:order, :order], gram[order:, order:] = known @ known.T, own
    if order:
        gram[order:, :order] = backend.project(block, known)
        gram[:order, order:] = gram[order:, :order].T
    return gram


SOLVER = Solver(
    "gram_eigh",
    cost,
    solve,
    continues=(LowRankScatter,),
    form="beside a model",
    applies=lambda problem, hardware, settings: problem.earlier_rank is not None,
)
