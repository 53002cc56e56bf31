"""Eigenpairs of a matrix C, from those of a rough copy S and a few products with C itself.

Each product gives Ritz pairs of C and their true residuals. S only proposes vectors, so it cannot make a pair wrong.
It could hide one, which is why the wanted values must stand clear of all that lies outside the vectors.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import Array, from_host, module_of, to_host
from gpu_pca.linalg.krylov import Corrector, degree_for
from gpu_pca.linalg.orthonormal import orthonormalise, row_norms

# The vectors beside those wanted. Tensor cores take 16 at a time, and `probes` needs some 32 to be of use.
EXTRA_VECTORS, BLOCK_MULTIPLE, LEAST_BLOCK = 14, 16, 32
# S is taken to err, in any direction, by this many times as much as on its diagonal.
SAFETY = 4
# Rounding to float16 can erase a variance of up to this share of a column's, and leave no mark on the diagonal.
LEAST_ERROR = 2.0**-20
# A correction is solved to this factor, in at most this many products with S.
REDUCTION, MAX_DEGREE = 1e3, 100


def refinement_block(count: int, order: int) -> int:
    return min(order, max(LEAST_BLOCK, -(-(count + EXTRA_VECTORS) // BLOCK_MULTIPLE) * BLOCK_MULTIPLE))


def refinement_bytes(order: int, block: int) -> int:
    return 8 * 8 * order * block


def ceiling_outside(rough: Array, values: Array, vectors: Array, diagonal: Array, error: float) -> float:
    """An estimate, from above, of C's largest eigenvalue outside some Ritz vectors of S.

    The last of them need not have converged. `error` is the largest relative error on S's `diagonal`.
    """
    xp, unit = module_of(vectors), max(float(values[0]), np.finfo(float).tiny)
    residuals = vectors @ rough / unit - from_host(xp, values / unit)[:, None] * vectors
    ceiling = max(0.0, float((values + np.maximum.accumulate(to_host(row_norms(residuals))) * unit).min()))
    # Entries err in proportion to the diagonal, but a column that the vectors span whole can hide nothing.
    exposed = float((diagonal * (1 - to_host((vectors * vectors).sum(axis=0)))).max())
    return ceiling + SAFETY * max(error, LEAST_ERROR) * (ceiling + max(exposed, LEAST_ERROR * unit))


class RitzPairs(NamedTuple):
    values: Array  # descending, on the host
    vectors: Array
    residuals: Array  # the rows v·C − θ·v
    errors: Array  # their lengths, on the host


@dataclass(frozen=True)
class Refinement:
    """A block of orthonormal rows near C's leading eigenvectors, of which the first `count` are wanted."""

    rough: Array
    ceiling: float
    count: int
    values: Array
    vectors: Array

    def probes(self) -> Array:
        """The rows to which C is to be applied: random mixtures of the vectors, weighted for equal scores.

        In single precision a long sum of equal terms errs by up to 1e-4, all one way. That would lengthen a vector's
        own image and leave no residual. Mixtures each err differently, which shows as a lack of symmetry.
        """
        rotation, lengths = self._mixing()
        return from_host(module_of(self.vectors), rotation / lengths) @ self.vectors

    def ritz_pairs(self, probes: Array, images: Array) -> RitzPairs:
        """Find the Ritz pairs from the probes as they were applied, which may be rounded, and `probes`·C."""
        put, (rotation, lengths) = partial(from_host, module_of(images)), self._mixing()
        unit = float(self.values[0])  # keeps squares in range
        unmixing = rotation.T * lengths[:, None]
        basis = put(unmixing) @ probes
        images = put(np.linalg.solve(orthonormalise(basis), unmixing) / unit) @ images
        projected = to_host(images @ basis.T)
        # An image errs in proportion to its length, so of two entries that should be equal the shorter's counts more.
        trust = lengths[:, None] ** -2
        values, columns = np.linalg.eigh((trust * projected + (trust * projected).T) / (trust + trust.T))
        values, mix = values[::-1], columns.T[::-1].copy()
        vectors = put(mix) @ basis
        residuals = put(mix) @ images - put(values.copy())[:, None] * vectors
        asymmetry = np.linalg.norm(mix @ (projected - projected.T) / lengths, axis=1) * lengths
        errors = np.maximum(to_host(row_norms(residuals)), asymmetry)
        return RitzPairs(values * unit, vectors, residuals * unit, errors * unit)

    def corrected(self, pairs: RitzPairs) -> "Refinement":
        """The last wanted value must lie above the ceiling."""
        degree = min(MAX_DEGREE, degree_for(REDUCTION, pairs.values[self.count - 1], self.ceiling))
        vectors = module_of(pairs.vectors).empty(pairs.vectors.shape)
        corrector = Corrector(self.rough, len(vectors), degree)
        corrector.solve(pairs.vectors, pairs.values, pairs.residuals, self.ceiling, out=vectors)
        vectors += pairs.vectors
        orthonormalise(vectors)
        return Refinement(self.rough, self.ceiling, self.count, pairs.values, vectors)

    def _mixing(self) -> tuple[Array, Array]:
        size = len(self.values)
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]
        return rotation, np.sqrt(np.maximum(self.values / self.values[self.count - 1], 1))
