"""Block Krylov iteration with thick restarts, for the leading eigenpairs of a symmetric matrix C.

The caller applies C, be it by a pass over the data or by one product. Vectors are rows. For the basis V, the
iteration keeps W = V·C and H = V·C·Vᵀ. The residuals of the Ritz pairs span the next Krylov block, so extending V by
those that have not converged is block Lanczos that spends nothing on the others.

A step allocates nothing on the device and waits for it twice: for the new rows of H, and for the residuals' inner
products. That allows one round of orthogonalisation only, so V is just nearly orthonormal. What is left is measured
together with H, and kept as a small triangular T for which T·V is orthonormal to rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_pca.arrays import EPS_DOUBLE, EPS_SINGLE, Array, from_host, is_on_gpu, module_of, spans, to_host
from gpu_pca.backends.base import Backend, Hardware
from gpu_pca.linalg.orthonormal import extend_basis, gaussian, row_norms

# The basis holds between these many blocks, as memory allows.
MIN_BLOCKS = 3
MAX_BLOCKS = 10
# Where the steps take longer than the products, a smaller basis saves more than its restarts cost.
LEAN_BLOCKS = 5
# Arrays of one block's size beside V and W: two of the iteration's own, and three for a block that has lost rank.
SPARE_BLOCKS = 5
# Fewer steps can miss an eigenvalue that the start hardly touches.
MIN_STEPS = 3
# One round of orthogonalisation leaves an error of about ε over the least eigenvalue of the rows' cosines.
# Below this eigenvalue the block has all but lost rank, and takes the slower `extend_basis`.
LEAST_INDEPENDENCE = 1e-12
# With larger blocks, H is so large that a GPU factorises it sooner than the host, waits and allocations included.
LARGEST_HOST_BLOCK = 128
OVERSAMPLES = 10
MAX_DEGREE = 8
POWER_STEPS = 2
# What the rough operator misses, such as a few rare rows, must still show in the start.
NOISE = 0.01


class Workspace:
    """One buffer on the rows' device, through which small float64 matrices come and go."""

    def __init__(self, xp: Any, size: int, dot: Callable[..., object] | None = None) -> None:
        self.xp, self._buffer, self._dot = xp, xp.empty(size), dot or xp.dot

    def inner_products(self, blocks: list[Array], rows: Array, on_host: bool) -> Array:
        """block · rowsᵀ for each of some blocks of one height. Nothing else shares the result's memory."""
        out = _carve(self._buffer, len(blocks), len(blocks[0]), len(rows))
        for block, products in zip(blocks, out, strict=True):
            self._dot(block, rows.T, out=products)
        return to_host(out) if on_host and is_on_gpu(out) else out.copy()

    def combine(self, mix: Array, rows: Array, out: Array) -> None:
        """out = mix · rows, where `out` does not overlap `rows`."""
        self._dot(self.placed(mix), rows, out=out)

    def combine_in_place(self, mix: Array, rows: Array, scratch: Array) -> None:
        """rows[:len(mix)] = mix · rows, by strips of columns. CuPy would copy a strip that is not contiguous."""
        mix, scratch = self.placed(mix), scratch.reshape(-1)
        for columns in spans(rows.shape[1], scratch.size // (len(rows) + len(mix))):
            width = columns.stop - columns.start
            before = _carve(scratch, len(rows), width)
            after = _carve(scratch[before.size :], len(mix), width)
            before[...] = rows[:, columns]
            self._dot(mix, before, out=after)
            rows[: len(mix), columns] = after

    def placed(self, mix: Array) -> Array:
        """A small matrix on the device, until the workspace is next used."""
        if self.xp is np or is_on_gpu(mix):
            return mix
        placed = _carve(self._buffer, *mix.shape)
        placed.set(np.ascontiguousarray(mix))
        return placed


def _carve(buffer: Array, *shape: int) -> Array:
    return buffer[: math.prod(shape)].reshape(shape)


def degree_for(reduction: float, value: float, ceiling: float) -> int:
    """The degree that divides the error of a Ritz vector by `reduction`, if its value is above the ceiling."""
    return math.ceil(math.acosh(reduction) / math.acosh(2 * value / ceiling - 1))


class Corrector:
    """Solves the Jacobi–Davidson correction t·(θ − S) = r of `rows` Ritz vectors, outside their own space.

    S is positive semidefinite. Chebyshev iteration takes no inner products of t, and so never waits for a GPU. Nothing
    is allocated after the start.
    """

    def __init__(self, matrix: Array, rows: int, degree: int) -> None:
        xp = self.xp = module_of(matrix)
        self.matrix, self.degree = matrix, degree
        self._other, self._sum = (xp.empty((rows, len(matrix))) for _ in range(2))
        self._workspace = Workspace(xp, degree * rows)
        self._along = xp.empty((rows, rows))

    def solve(self, vectors: Array, values: Array, residuals: Array, ceiling: float, out: Array) -> None:
        """Write each t into `out`, with `degree` − 1 products. `vectors` are orthonormal, and `values` on the host.

        S is taken to have no eigenvalue above `ceiling` outside the vectors. With Tⱼ the Chebyshev polynomials on
        [0, ceiling], the j-th iterate is tⱼ = r·(1 − Tⱼ(S)/Tⱼ(θ))/(θ − S). Their recurrence, with
        ρⱼ = Tⱼ(θ)/Tⱼ₊₁(θ), gives tⱼ₊₁ = ρⱼ·((4/ceiling)·(tⱼ·S + r) − 2·tⱼ − ρⱼ₋₁·tⱼ₋₁).
        """
        xp, total = self.xp, self._sum
        positions = np.maximum(2 * values / ceiling - 1, 1)
        table = [1 / positions]
        while len(table) < self.degree:
            table.append(1 / (2 * positions - table[-1]))
        ratios = self._workspace.placed(np.array(table))[:, :, None]

        # The two buffers swap at each turn, and the last iterate must be in `out`.
        current, previous = (out, self._other) if self.degree % 2 else (self._other, out)
        previous.fill(0)
        xp.multiply(residuals, ratios[0], out=current)
        current *= 2 / ceiling
        for turn in range(1, self.degree):
            xp.dot(current, self.matrix, out=total)
            total += residuals
            total *= 2 / ceiling
            total -= current
            total *= 2.0
            previous *= ratios[turn - 1]
            xp.subtract(total, previous, out=previous)
            previous *= ratios[turn]
            current, previous = previous, current
            xp.dot(current, vectors.T, out=self._along)
            xp.dot(self._along, vectors, out=total)
            current -= total


def rounding_level(trace: float) -> float:
    """Return the level below which eigenvalues of a float64 sum of squares cannot be told from zero."""
    return 32 * EPS_DOUBLE * trace


def block_size(count: int, oversamples: int, dimension: int) -> int:
    """Never fewer than `count`, or a repeated eigenvalue is found too few times."""
    return min(dimension, count + max(oversamples, count // 10))


def expected_steps(gap: float, block: int, count: int, reduction: float) -> float:
    """Steps, counted as full blocks, that divide the residuals by `reduction`.

    `gap` is the ratio of the last wanted eigenvalue to the block's last. If the eigenvalues go as i^−α, convergence
    goes with √α; the constants were fitted on such spectra and on noise.
    """
    decay = math.log(max(gap, 1.0)) / math.log(block / count) if block > count else 1.0
    per_factor_e = (0.72 - 0.2 * (1 - count / block) * min(decay, 1)) / math.sqrt(max(decay, 0.01))
    return math.log(max(reduction, 1.0)) * per_factor_e


def krylov_bytes(dimension: int, block: int, blocks: int = MIN_BLOCKS) -> int:
    capacity = min(dimension, blocks * block)
    return 8 * (dimension * (2 * capacity + SPARE_BLOCKS * block) + 6 * capacity**2)


def step_flops(dimension: int, block: int) -> float:
    """The float64 work of one step beside the product, with the basis half full."""
    size = min(dimension, 5 * block)
    return 12.0 * block * size * dimension + 10.0 * size**3


class Krylov:
    # Blocks that follow V's last row, so that one product covers them and V. The first holds the directions in which
    # V is to grow, and the last the residuals. Here those are the same.
    _TRAILING = 1

    def __init__(
        self, backend: Backend, start: Array, count: int, memory: int, rng: np.random.Generator, is_lean: bool = False
    ) -> None:
        """Seek `count` pairs, in blocks of as many rows as `start`, which is overwritten."""
        self.backend, self.count, self.rng = backend, count, rng
        self.block, self.dimension = start.shape
        self._on_host = self.block <= LARGEST_HOST_BLOCK
        self._small: Any = np if self._on_host else backend.xp  # the module of H, T and the other small matrices
        self.size = self.steps = 0
        start = extend_basis(start, start[:0], rng)
        most, blocks = backend.hardware.largest_eigh, LEAN_BLOCKS if is_lean else MAX_BLOCKS
        sizes = range(blocks if self.dimension <= most else min(blocks, most // self.block), MIN_BLOCKS, -1)
        blocks = next((b for b in sizes if krylov_bytes(self.dimension, self.block, b) <= memory), MIN_BLOCKS)
        self._allocate(min(self.dimension, blocks * self.block))
        # The rows to which C is to be applied next. They are valid until `take`.
        self.pending = self._spare = start

    def _allocate(self, capacity: int) -> None:
        xp = self.backend.xp
        trailing = max(2, self._TRAILING * self.block)  # a restart needs two rows of scratch
        self._basis = xp.empty((capacity + trailing, self.dimension))
        self._images = xp.empty((capacity, self.dimension))
        self._workspace = Workspace(xp, max(capacity, 2 * self.block) * (capacity + trailing), self.backend.dot)
        # H, T and T·H·Tᵀ.
        self._projected, self._frame, self._reduced = self._small.zeros((3, capacity, capacity))

    def take(self, images: Array) -> None:
        """Accept `pending`·C, and update `values` and `residuals` (absolute; both on the host)."""
        self._images[self.size : self.size + len(images)] = images
        self._step()

    def _step(self) -> None:
        new = slice(self.size, self.size + len(self.pending))
        self._basis[new] = self.pending
        blocks = [self._basis[new], self._images[new]]
        overlaps, crossed = self._workspace.inner_products(blocks, self._basis[: new.stop], self._on_host)
        self._append(overlaps, crossed)
        self.steps += 1
        self.values, self._ritz = self._solve(self.block)

        # In units of the largest value, or the residuals' squares could overflow.
        unit = max(float(abs(self.values).max()), np.finfo(float).tiny)
        rows = self._basis[: self.size + self._TRAILING * self.block]
        residuals = rows[-self.block :]
        self._workspace.combine(self._ritz / unit, self._images[: self.size], residuals)
        self._workspace.combine(
            self._small.asarray(self.values / unit)[:, None] * self._ritz, rows[: self.size], self._spare
        )
        residuals -= self._spare
        self._choose_directions(residuals, unit)
        (products,) = self._workspace.inner_products([rows[self.size :]], rows, self._on_host)
        lengths = np.sqrt(to_host(products[:, self.size :]).diagonal())
        self._direction_products, self._lengths = products[: self.block], lengths[: self.block]
        self.residuals = lengths[-self.block :] * unit

    def _choose_directions(self, residuals: Array, unit: float) -> None:
        """Fill the first trailing block, given the residuals over `unit`."""

    def _append(self, overlaps: Array, crossed: Array) -> None:
        """Extend H and T by new rows P of the basis, from P·Vᵀ and P·C·Vᵀ. V includes P."""
        old, new = slice(0, self.size), slice(self.size, self.size + len(overlaps))
        self.size, used = new.stop, slice(0, new.stop)
        self._projected[new, old], self._projected[old, new] = crossed[:, old], crossed[:, old].T
        self._projected[new, new] = (crossed[:, new] + crossed[:, new].T) / 2

        along = overlaps[:, old] @ self._frame[old, old].T
        lower = np.linalg.cholesky(to_host(overlaps[:, new] - along @ along.T))
        self._frame[new, new] = from_host(self._small, np.linalg.inv(lower))
        self._frame[new, old] = -self._frame[new, new] @ along @ self._frame[old, old]
        reduced = self._frame[new, used] @ self._projected[used, used] @ self._frame[used, used].T
        self._reduced[new, used], self._reduced[used, new] = reduced, reduced.T

    @property
    def exhausted(self) -> bool:
        return bool(self.size == self.dimension)

    @property
    def may_stop(self) -> bool:
        return self.exhausted or self.steps >= MIN_STEPS

    def falls_short(self, reach: float) -> bool:
        """Tell whether more pairs must be sought, since these, none of them null, will hardly sum to `reach`."""
        values, residuals = self.values[: self.count], self.residuals[: self.count]
        return self.steps >= 2 and values[-1] > 1e-12 * reach and values.sum() + residuals.sum() < reach

    def advance(self, settled: Array) -> None:
        """Choose the next rows. `settled` marks those of the wanted pairs that need no more work."""
        wanted = np.ones(self.block, bool)
        if self.steps >= MIN_STEPS - 1 and not settled.all():
            wanted[: len(settled)] = ~settled
        active = np.flatnonzero(wanted)
        if (mix := self._orthonormalising_mix(active)) is not None:
            self.pending = self._spare[: len(active)]
            self._workspace.combine(mix, self._basis[: self.size + self.block], self.pending)
            self._make_room(len(active))
        else:
            rows = self._spare[: len(active)]
            rows[...] = self._basis[self.backend.xp.asarray(self.size + active)]
            self._make_room(len(active))
            self.pending = extend_basis(rows, self._basis[: self.size], self.rng, self._frame[: self.size, : self.size])

    def _orthonormalising_mix(self, active: Array) -> Array | None:
        """The combinations of V and the directions that are orthonormal, outside V, and span the active directions.

        None if those directions are too nearly dependent.
        """
        if self.size + len(active) > self.dimension or self._lengths[active].min() < 1e-140:
            return None
        small, frame = self._small, self._frame[: self.size, : self.size]
        chosen, inverse_lengths = small.asarray(active), small.asarray(1 / self._lengths[active])
        products = self._direction_products[chosen] * inverse_lengths[:, None]
        along = products[:, : self.size] @ frame.T
        values, vectors = np.linalg.eigh(to_host(products[:, self.size + chosen] * inverse_lengths - along @ along.T))
        if not values[0] > LEAST_INDEPENDENCE:
            return None
        inverse_root = from_host(small, vectors / np.sqrt(values) @ vectors.T)
        mix = small.zeros((len(active), self.size + self.block))
        mix[:, : self.size] = -inverse_root @ along @ frame
        mix[:, self.size + chosen] = inverse_root * inverse_lengths
        return mix

    def vectors(self, count: int) -> Array:
        out = self.backend.xp.empty((len(self._ritz[:count]), self.dimension))
        self._workspace.combine(self._ritz[:count], self._basis[: self.size], out)
        return out

    def all_values(self) -> Array:
        """Every Ritz value of the basis, descending, on the host."""
        return to_host(self._small.linalg.eigvalsh(self._reduced[: self.size, : self.size]))[::-1]

    def state(self) -> dict[str, Any]:
        used = slice(0, self.size)
        return {
            "basis": self._basis[used],
            "images": self._images[used],
            "projected": self._projected[used, used],
            "pending": self.pending,
            "steps": self.steps,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved iteration, although this one may have been given less memory."""
        put, size = self.backend.to_device, len(state["basis"])
        self.size, self.steps, self.pending = 0, int(state["steps"]), self._spare[: len(state["pending"])]
        self.pending[...] = put(state["pending"])
        if size + len(self.pending) > len(self._images):
            self._allocate(size + len(self.pending))
        if size:
            basis = self._basis[:size]
            basis[...], self._images[:size] = put(state["basis"]), put(state["images"])
            (overlaps,) = self._workspace.inner_products([basis], basis, self._on_host)
            self._append(overlaps, to_host(state["projected"]) if self._on_host else put(state["projected"]))

    def _solve(self, count: int) -> tuple[Array, Array]:
        """The leading Ritz values, and their vectors as combinations of V."""
        reduced = self._reduced[: self.size, : self.size]
        if module_of(reduced) is self.backend.xp:
            values, vectors = self.backend.leading_eigh(reduced, count)
        else:
            values, columns = np.linalg.eigh(reduced)
            values, vectors = values[::-1], columns.T[::-1][:count].copy()
        return values[:count], vectors @ self._frame[: self.size, : self.size]

    def _make_room(self, rows: int) -> None:
        """If `rows` more do not fit, restart from the leading Ritz vectors. It overwrites the trailing blocks."""
        capacity = len(self._images)
        if self.size + rows <= capacity or capacity == self.dimension:
            return
        keep = max(self.block, min(capacity // 2, capacity - self.block), 2 * capacity // 3 - self.block)
        values, ritz = self._solve(keep)
        for stack in (self._basis, self._images):
            self._workspace.combine_in_place(ritz, stack[: self.size], scratch=self._basis[self.size :])
        self.size, kept = keep, slice(0, keep)
        self._projected[kept, kept] = self._reduced[kept, kept] = self._small.diag(self._small.asarray(values))
        self._frame.fill(0)
        self._frame[kept, kept] = self._small.eye(keep)


class MatrixKrylov(Krylov):
    """For a positive semidefinite C that is at hand.

    Where a product with C takes less time than the rest of a step, as on a GPU, V grows by Jacobi–Davidson corrections
    in place of residuals. That takes more products, but far fewer steps and a far smaller H.
    """

    _TRAILING = 2

    def __init__(
        self, backend: Backend, matrix: Array, count: int, memory: int, rng: np.random.Generator, block: int = 0
    ) -> None:
        order = len(matrix)
        block = block or block_size(count, OVERSAMPLES, order)
        memory -= matrix_krylov_bytes(order, block) - krylov_bytes(order, block)
        super().__init__(
            backend, gaussian(backend.xp, rng, block, order), count, memory, rng, not backend.hardware.is_gpu
        )
        self.matrix = matrix
        self._corrector = Corrector(matrix, block, correction_degree(order, block, backend.hardware))

    def converge(self, tolerance: float, max_steps: int, reach: float = 0.0) -> bool:
        """Step until each residual is within `tolerance` of its value, or at rounding level. False if none is left.

        With a `reach`, `count` falls to the pairs that sum to it, and the steps end early if it `falls_short`.
        """
        while True:
            new = slice(self.size, self.size + len(self.pending))
            self.backend.xp.dot(self.pending, self.matrix, out=self._images[new])
            self._step()
            if reach and self.falls_short(reach):
                return True
            if reach:  # Ritz values only grow
                self.count = min(self.count, int(np.searchsorted(self.values.cumsum(), reach, side="right")) + 1)
            values, residuals = self.values[: self.count], self.residuals[: self.count]
            settled = residuals <= np.maximum(tolerance * values, 32 * EPS_DOUBLE * values[0])
            if self.exhausted or (settled.all() and self.may_stop):
                return True
            if self.steps >= max_steps:
                return False
            self.advance(settled)

    def _choose_directions(self, residuals: Array, unit: float) -> None:
        directions, ceiling = self._basis[self.size : self.size + self.block], float(self.values[-1])
        # The first step's values say little, and a ceiling at rounding level nothing, of the rest of the spectrum.
        if self._corrector.degree == 1 or self.steps < 2 or ceiling < 1e-10 * unit:
            directions[...] = residuals
            return
        self._workspace.combine(self._ritz, self._basis[: self.size], self._spare)
        self._corrector.solve(self._spare, self.values, residuals, ceiling, out=directions)
        directions *= unit


def matrix_krylov_bytes(order: int, block: int) -> int:
    return krylov_bytes(order, block) + 3 * 8 * order * block


def correction_degree(order: int, block: int, hardware: Hardware) -> int:
    """Products with the matrix in each step: about as many as take the time of the rest of the step."""
    product, rest = step_seconds(order, block, hardware)
    if hardware.is_gpu:
        return int(min(MAX_DEGREE, 1 + rest // product))
    return 4 if rest > 4 * product else 2 if rest > product else 1


def step_seconds(order: int, block: int, hardware: Hardware) -> tuple[float, float]:
    """Estimate the times of one product and of the rest of a step, which on a GPU is mostly the host's work on H."""
    latency = 6e-4 + 4e-8 * min(order, 5 * block) ** 2 if hardware.device == "cpu" else 6e-3
    return 2 * order**2 * block / hardware.double_rate, step_flops(order, block) / hardware.double_rate + latency


def power_start(
    backend: Backend, apply: Callable[[Array], Array | None], start: Array, rng: np.random.Generator
) -> tuple[Array, Array | None]:
    """The rows `start` after power steps with `apply`, and its Ritz values; no values if it gives up with None."""
    for _ in range(POWER_STEPS):
        vectors = extend_basis(start, start[:0], rng)
        if (images := apply(vectors.T)) is None:
            return vectors, None
        values, ritz = backend.leading_eigh(images.T @ vectors.T, len(vectors))
        start = ritz @ images.T
    start = extend_basis(start, start[:0], rng)
    noise = gaussian(backend.xp, rng, *start.shape)
    noise *= (NOISE / row_norms(noise))[:, None]
    start += noise
    return start, values


@dataclass
class Convergence:
    tolerance: float
    history: list[float] = field(default_factory=list)  # the worst relative residual after each step

    def settled(self, values: Array, residuals: Array, double: bool) -> Array:
        """Note a step, and mark the pairs that need no more work. In double precision, rounding level is enough."""
        floor = rounding_level(float(values.max(initial=0)))
        self.history.append(float((residuals / np.maximum(values, floor + 1e-300)).max(initial=0)))
        return residuals <= np.maximum(self.tolerance * values, floor if double else -np.inf)

    def has_stalled(self, largest: float, unsettled_residuals: Array) -> bool:
        """Residuals that rest on single precision's floor have not converged, however long they stay there."""
        history, on_floor = self.history, (unsettled_residuals <= 8 * EPS_SINGLE * largest).all()
        resting = on_floor and len(history) > 2 and history[-1] > 0.7 * history[-3]
        on_higher_floor = len(history) > 5 and 0.5 * history[-6] < history[-1] < 1e-3
        return bool(resting or on_higher_floor)
