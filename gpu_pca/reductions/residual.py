"""How much the rows hold beyond some components. It tells true zeros from variances that were lost in rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_pca.arrays import EPS_DOUBLE
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Batch
from gpu_pca.reductions.base import Reduction, Total
from gpu_pca.reductions.scores import Projection

# A row of low-rank data lies within this many roundings of the components' span.
ROUNDINGS = 8


@dataclass(frozen=True)
class ResidualPass(Reduction[Total]):
    """Two weighted sums: of the rows' squared errors, and of the part of each that its own rounding cannot explain.

    Rounding is allowed for row by row, since one huge row would raise that of a sum above all that the others hold.
    """

    title = "checking the zeros"
    statistics = Total

    projection: Projection

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Total]:
        xp, projection, total = backend.xp, self.projection, backend.xp.zeros(2)
        mean = projection.mean if projection.scale is None else projection.mean / projection.scale
        of_mean = (ROUNDINGS * EPS_DOUBLE) ** 2 * (mean @ mean)
        for batch, scores in projection.each(backend, batches):
            lengths = xp.zeros(len(scores))
            for rows, _, tile in projection.deviations(backend, batch.values, xp.zeros(len(mean))):
                tile *= tile
                lengths[rows] += tile.sum(axis=1)
            stored = batch.values.dtype
            rounding = ROUNDINGS * (float(np.finfo(stored).eps) if stored.kind == "f" else EPS_DOUBLE)
            errors = projection.errors(backend, batch.values, scores, "scaled")
            both = xp.stack([errors, xp.maximum(errors - rounding**2 * lengths - of_mean, 0)])
            total += both @ (xp.ones(len(errors)) if batch.weights is None else batch.weights)
        yield Total(total)
