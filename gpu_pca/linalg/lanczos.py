"""Lanczos iteration with one vector at a time, for a few eigenpairs of a positive semidefinite matrix on the host.

k pairs take about 2k + 25 products with a vector, far less arithmetic than a block method or tridiagonalising. But one
vector finds a repeated eigenvalue only once, so a second, short iteration has to show that none was missed.
"""

import math
from functools import lru_cache

import numpy as np

from gpu_pca.arrays import EPS_DOUBLE, Array
from gpu_pca.backends.base import Hardware
from gpu_pca.backends.cpu.backend import CpuBackend

# The starts must have nothing to do with the data, which is often made from a seed such as 0 itself.
SEED = 0x5A1C_93E7_0B64_D2F8_77C1
# The chance, over the second iteration's start, that it overlooks an eigenvalue.
RISK = 1e-9
# With a remainder below this share of the trace, the basis spans an invariant space.
INVARIANT = 1e-14
SQUARES_ROUNDING = 1e-12  # of Σλ², in units of the trace
MOST_TEST_STEPS = 60  # of the second iteration
# The steps after which the number of eigenvalues that reach a sum is first estimated, from a third of that many.
# They may be in vain, so four times as many must be allowed.
FIRST_LOOK = 21
# A share s of the trace takes at least s² · breadth eigenvalues, and usually this many times that or more.
SHARE_BREADTHS = 3


def expected_steps(count: int, order: int = 0, evenness: float = 0.0) -> int:
    """Return about how many steps find `count` pairs. `evenness` is (Σλ)² / (order · Σλ²): near 1 for noise."""
    return int(2.1 * count + 7 * count**0.25 + 4 + 8 * min(evenness, 1) ** 2 * math.cbrt(order * count))


def lanczos_seconds(order: int, steps: int, hardware: Hardware) -> float:
    """Estimate the time of the steps, of their tests and of the search for missed values. Memory bounds the first."""
    rate = 8e9 if order < 1500 else min(6e9, hardware.double_rate / 15)
    return (steps + 10) * (9e-6 + order * (order + steps) / rate) + 6e-8 * steps**2


def likely_count(values: Array, trace: float, rank: int, reach: float) -> int:
    """Return how many eigenvalues sum to `reach`, if those after `values` follow the power law that gives the trace."""
    places = len(values) * (rank / len(values)) ** (np.arange(33) / 32)
    later = (np.sqrt(places[1:] * places[:-1]) / len(values)) ** (np.arange(121)[:, None] / -20)
    sums = values.sum() + values[-1] * (later * np.diff(places)).cumsum(axis=1)
    nearest = sums[abs(sums[:, -1] - trace).argmin()]
    return round(np.interp(reach, nearest, places[1:]))


@lru_cache(maxsize=1)  # seeding a generator takes as long as several steps
def _starts(order: int) -> Array:
    return np.random.default_rng(SEED).standard_normal((2, order))


class _Recurrence:
    """Orthonormal rows Q, and the tridiagonal T = Q·A·Qᵀ for A = matrix / trace."""

    def __init__(self, matrix: Array, trace: float, most_steps: int) -> None:
        self.matrix, self.trace, self.size = matrix, trace, 0
        self.basis = np.empty((most_steps + 1, len(matrix)))
        self.diagonal, self.beside = np.empty((2, most_steps))
        self._lift: Array | None = None  # a row e, where A + eᵀe takes the place of A

    def start(self, vector: Array) -> None:
        """Go on from this vector's part outside the basis, in place of the last remainder."""
        known = self.basis[: self.size]
        for _ in range(2 if self.size else 0):
            vector = vector - known.dot(vector).dot(known)
        np.divide(vector, math.sqrt(vector.dot(vector)), out=self.basis[self.size])

    def step(self) -> tuple[float, float]:
        """Add a row, and return its entries of T: that on the diagonal, and the length of its remainder."""
        last, self.size = self.size, self.size + 1
        known, recent = self.basis[: last + 1], self.basis[max(0, last - 1) : last + 1]
        image = self.matrix.dot(known[last])
        image /= self.trace
        if self._lift is not None:
            image += self._lift.dot(known[last]) * self._lift
        along = recent.dot(image)
        image -= along.dot(recent)
        image -= known.dot(image).dot(known)  # only rounding is left along them, so once is enough
        length = math.sqrt(image.dot(image))
        np.divide(image, length or 1.0, out=self.basis[last + 1])
        own = self.diagonal[last] = float(along[-1])
        self.beside[last] = length
        return own, length

    def ritz_pairs(self, backend: CpuBackend) -> tuple[Array, Array, Array]:
        """Return T's eigenvalues in descending order, its eigenvectors as rows, and their residuals' lengths in A."""
        size = self.size
        values, vectors = backend.tridiagonal_eigh(self.diagonal[:size], self.beside[: size - 1])
        return values, vectors, self.beside[size - 1] * abs(vectors[:, -1])

    def has_missed_none(self, values: Array, residuals: Array, count: int, unseen: float, start: Array) -> bool:
        """Tell whether the first `count` Ritz values, which have converged, are A's largest, but for a `RISK`.

        Let θ lie below the last of them by more than rounding, so that a copy of it is above θ. Let q be the remainder,
        and γ = Σ rᵢ² / (θ − θᵢ) over the later Ritz pairs. By the inertia of a Schur complement, they are the largest
        if A + γ·qᵀq has no eigenvalue above θ outside the basis.

        `unseen` is Σλ² less the Ritz values' squares, and may be too small for such a one. Otherwise the recurrence
        goes on with that matrix. Each row is p(A)·start for a polynomial p, and has length 1. While no Ritz value
        passes θ, p is positive there and grows beyond it. An eigenvector up there then holds at most 1 / p(θ) of the
        start, of which chance would give it about 1 / √order.
        """
        level = float(values[count - 1]) - 2 * INVARIANT
        if count < len(values) and values[count] >= level:
            return False
        lift = float((residuals[count:] ** 2 / (level - values[count:])).sum())
        if math.sqrt(unseen + SQUARES_ROUNDING) + lift < level:
            return True
        self._lift = self.basis[self.size] * math.sqrt(lift)
        self.start(start)
        growth, earlier, last_length = 1.0, 0.0, 0.0
        for _ in range(len(self.diagonal) - self.size):
            own, length = self.step()
            grown = (level - own) * growth - last_length * earlier
            if grown <= 0:
                return False
            if grown * RISK >= length * math.sqrt(len(start)):
                return True
            growth, earlier, last_length = grown / length, growth, length
        return False


def lanczos_pairs(
    backend: CpuBackend, matrix: Array, count: int, reach: float, tolerance: float, most_steps: int
) -> tuple[Array, Array] | None:
    """Return the `count` leading values and vectors or, with a `reach`, as many as sum to it.

    Gives up with None if they take over `most_steps`, if the matrix has too low a rank, or if one may have been missed.
    """
    order, trace = len(matrix), float(matrix.trace())
    if not 0 < trace < math.inf or most_steps < (4 * FIRST_LOOK if reach else expected_steps(count)):
        return None
    squares = backend.sum_of_squares(matrix) / trace / trace if 1e-140 < trace < 1e140 else math.inf
    breadth = 1 / squares  # the number of equal eigenvalues that would have the same sum and sum of squares
    if reach and expected_steps(int(SHARE_BREADTHS * breadth * (reach / trace) ** 2)) > most_steps:
        return None
    recurrence = _Recurrence(matrix, trace, min(order - 1, most_steps + MOST_TEST_STEPS))
    first_start, second_start = _starts(order)
    recurrence.start(first_start)
    evenness, length = breadth / order, 1.0
    target = FIRST_LOOK if reach else expected_steps(count, order, evenness)
    while target <= most_steps:
        while recurrence.size < target and length >= INVARIANT:
            _, length = recurrence.step()
        shares, mixes, residuals = recurrence.ritz_pairs(backend)
        values, size = shares * trace, recurrence.size
        if reach:
            count = int(values.cumsum().searchsorted(reach, side="right")) + 1
        allowed = np.maximum(tolerance * shares[:count], 32 * EPS_DOUBLE * shares[0])
        if count <= size and (residuals[:count] <= allowed).all():
            pairs = values[:count], mixes[:count] @ recurrence.basis[:size]
            unseen = max(0.0, squares - float(shares @ shares))
            return pairs if recurrence.has_missed_none(shares, residuals, count, unseen, second_start) else None
        if length < INVARIANT:
            return None
        if reach and 3 * count > size:
            count = likely_count(values[: size // 3], trace, order, reach)
        target = max(size + 3 + size // 6, expected_steps(count, order, evenness))
    return None
