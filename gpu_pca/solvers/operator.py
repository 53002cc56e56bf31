"""The scatter matrix as an operator. A product with it is one pass, and no caller sees shifts, weights or sparsity."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, to_host
from gpu_pca.reductions.base import Stored, map_arrays
from gpu_pca.reductions.moments import Moments, MomentsPass
from gpu_pca.reductions.product import ProductPass, correct_product
from gpu_pca.solvers.base import Attempt, overflow_error
from gpu_pca.solvers.columns import ColumnSummary

# Sparse values are multiplied before they are shifted, so in single precision no mean may pass this many spreads.
# That keeps the noise of a product near 2e-6 of a column's variance; the last step, in double, has none of it.
SPARSE_OFFSET = 32


class CovarianceOperator:
    """C = ZᵀZ, for Z = √weights · (X − mean) / scale. `C @ V` takes and gives d×b float64 arrays."""

    columns: ColumnSummary  # known after the first product, if not before

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.passes = attempt, attempt.passes
        self.order, self.double = self.passes.source.n_features, attempt.double
        self.flops = 0.0
        self._sparse = self.passes.source.schema.density is not None
        self._moments: Moments | None = None
        self._scale: Array | None = None  # on the device
        self._earlier: Array | None = None  # on the device: the rows that stand for a model which is being updated
        self._caller_state: Stored = {}

    def prepare(self, saved: Stored) -> None:
        """Take up a saved state, or measure the columns if the first product cannot do that on its way."""
        self.double = bool(saved.get("double", self.double))
        if "origin" in saved:
            self._learn(map_arrays(Moments.from_stored(saved), self.passes.backend.to_device))
        elif self.attempt.settings.rescales or self._sparse:
            self._learn(self.passes.reduce(MomentsPass()))

    @contextmanager
    def resumable(self, state: Stored) -> Iterator[None]:
        """Let a product be resumed after an interruption. `state` is all that the caller needs to ask for it again."""
        self._caller_state = state
        yield
        self._caller_state = {}

    @property
    def is_biased(self) -> bool:
        """Sparse products in single precision sum long runs, with a bias that no residual of theirs shows."""
        return self._sparse and not self.double

    def __matmul__(self, vectors: Array) -> Array:
        images = self._product(vectors.T)
        finite = _is_finite(images)
        in_range = self.double or (finite and not self.columns.underflow)
        if not in_range and self.use_double("the values are out of range for single precision"):
            del images
            return self @ vectors
        if not finite:
            raise overflow_error(self.double)
        return images.T

    def rounded(self, vectors: Array) -> Array:
        """The vectors as a product would round them. Their images then hold no error from that."""
        if self.double:
            return vectors
        scale = 1.0 if self._scale is None else self._scale[:, None]
        return (vectors / scale).astype(SINGLE).astype(DOUBLE) * scale

    def sampled(self, vectors: Array, every: int) -> Array | None:
        """Multiply as `@` does, roughly and up to a factor, from one row in `every`. None if no sample can be had."""
        total = self.passes.sample(self._pass(vectors.T), every)
        return self._scaled(total.product).T if total and _is_finite(total.product) else None

    def use_double(self, reason: str) -> bool:
        """Make all further products in double precision. If the settings rule that out, warn and return False."""
        if self.attempt.settings.precision == "auto" or self._sparse:
            self.passes.say(f"Going on in double precision: {reason}.")
            self.double = True
        elif not self.attempt.warnings:
            self.attempt.need_double(reason)
        return self.double

    def _product(self, rows: Array) -> Array:
        work, source = self._pass(rows), self.passes.source
        state = {**self._caller_state, "double": self.double, **(self._moments.stored() if self._moments else {})}
        total = self.passes.reduce(work, state)
        self.flops += 4.0 * total.rows * rows.size * (source.schema.density or 1)
        if total.moments:
            self._learn(total.moments)
        moments, images = self._moments, total.product
        assert moments is not None
        if work.shift is not None:  # from the shift to the mean
            correct_product(images, work.vectors, moments.shift(source.dtype, work.dtype)[1][None], negate=True)
        if not self.attempt.settings.center:  # and from the mean to zero
            correct_product(images, work.vectors, math.sqrt(moments.weight) * moments.mean[None])
        if self._earlier is not None:
            correct_product(images, work.vectors, self._earlier)
        return self._scaled(images)

    def _pass(self, rows: Array) -> ProductPass:
        dtype = DOUBLE if self.double else SINGLE
        shift = self._moments.shift(self.passes.source.dtype, dtype)[0] if self._moments else None
        if self._scale is None:
            return ProductPass(rows, dtype, shift)
        return ProductPass(rows / self._scale, dtype, shift, scaled=True)

    def _scaled(self, images: Array) -> Array:
        if self._scale is not None:
            images /= self._scale
        return images

    def _learn(self, moments: Moments) -> None:
        self._moments, self.columns = moments, self.attempt.summarise(moments)
        self._earlier = self.attempt.earlier_factor(moments)
        if self.columns.scale is not None:
            self._scale = self.passes.backend.to_device(self.columns.scale)
        if self.is_biased:
            spreads = np.sqrt(to_host(moments.squares) / moments.weight)
            if (abs(to_host(moments.mean)) > SPARSE_OFFSET * spreads).any():
                self.use_double("a column of the sparse matrix lies far from zero")


def _is_finite(array: Array) -> bool:
    return math.isfinite(float(array.sum()))
