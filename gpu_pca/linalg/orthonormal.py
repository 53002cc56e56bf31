"""Making rows orthonormal, in float64. Small factorisations are done on the host, whose LAPACK reports failure."""

from collections.abc import Iterator
from functools import cache, reduce
from operator import add
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, from_host, module_of, spans, to_host

NEGLIGIBLE = 1e-13


def gaussian(xp: Any, rng: np.random.Generator, rows: int, width: int) -> Array:
    """Drawn on the host, so that every device starts from the same numbers."""
    return from_host(xp, rng.standard_normal((rows, width), dtype=np.float32)).astype(DOUBLE)


def row_norms(rows: Array) -> Array:
    xp = module_of(rows)
    return xp.sqrt(np.vecdot(rows, rows) if xp is np else (rows * rows).sum(axis=1))


def extend_basis(block: Array, basis: Array, rng: np.random.Generator, frame: Array = None) -> Array:
    """Orthonormal rows, orthogonal to `basis`, that span `block`'s part outside it. `block` is overwritten.

    Directions that vanish are replaced by random ones, so low rank neither fails nor shrinks the block.
    `basis` is orthonormal or, if there is a `frame`, frame · basis is.
    """
    xp, width = module_of(block), block.shape[1]
    block = block[: width - len(basis)]
    for turn in range(6):
        largest = np.maximum(to_host(block.max(axis=1)), -to_host(block.min(axis=1)))
        block /= from_host(xp, np.where(largest > 0, largest, 1.0))[:, None]  # keeps the squares below in range
        before = to_host(row_norms(block))
        if len(basis):
            along = block @ basis.T
            if frame is not None:
                along = along @ from_host(xp, frame).T @ from_host(xp, frame)
            block -= along @ basis
        products = to_host(block @ block.T)
        after = np.sqrt(products.diagonal())
        kept = after > NEGLIGIBLE * before
        unit = np.where(kept, 1 / np.where(kept, after, 1), 0)
        values, vectors = np.linalg.eigh(products * unit * unit[:, None])
        sound = values > NEGLIGIBLE
        mix = (vectors[:, sound] / np.sqrt(values[sound])).T * unit
        if sound.all():
            # The nearest orthonormal rows: each stays close to the Ritz vector or residual it came from.
            block = from_host(xp, vectors @ mix) @ block
        else:
            block = xp.concatenate([from_host(xp, mix) @ block, gaussian(xp, rng, int((~sound).sum()), width)])
        if turn and (after > 0.7 * before).all() and values[0] > 0.5:
            return block
    raise np.linalg.LinAlgError("the Krylov basis could not be made orthonormal")


def strips(rows: Array) -> Iterator[tuple[slice, Array]]:
    """Column strips in float64, so that image-sized rows are never copied whole."""
    small = 1 << 19 if module_of(rows) is np else min(1 << 24, rows.size // 16)  # CuPy copies a strip thrice
    for columns in spans(rows.shape[1], max(256, small // max(1, len(rows)))):
        yield columns, rows[:, columns].astype(DOUBLE, copy=False)


def mix_rows(mix: Array, rows: Array) -> None:
    """rows[:len(mix)] = mix · rows, in place."""
    mix = from_host(module_of(rows), mix)
    for columns, strip in strips(rows):
        rows[: len(mix), columns] = mix @ strip


def orthonormalise(rows: Array) -> Array:
    """Make rows orthonormal in place, each against those before it. Returns L with old rows = L · new rows.

    Cholesky QR, shifted so that it cannot break down, and repeated until it has seen well-conditioned rows.
    """
    factor = np.eye(len(rows))
    for turn in range(6):
        products = to_host(reduce(add, (strip @ strip.T for _, strip in strips(rows))))
        norms = np.sqrt(products.diagonal())
        if len(rows) == 1:
            rows /= float(norms[0])
            return norms[:, None]
        cosines = products / norms / norms[:, None]
        if abs(skew := cosines - np.eye(len(rows))).max() < NEGLIGIBLE**0.5 / len(rows):  # first order is enough
            skew = np.tril(skew, -1)
            mix_rows((np.eye(len(rows)) - skew) / norms, rows)
            lower = norms[:, None] * (np.eye(len(rows)) + skew)
            return factor @ lower if turn else lower
        settled = np.abs(cosines).sum(axis=1).max() < 1.5  # by Gershgorin, no eigenvalue is below 0.5
        lower = np.linalg.cholesky(cosines + (0 if settled else NEGLIGIBLE * len(rows)) * np.eye(len(rows)))
        mix_rows(np.linalg.inv(lower) / norms, rows)
        factor = factor @ (norms[:, None] * lower)
        if settled:
            return factor
    raise np.linalg.LinAlgError("the components could not be made orthonormal")


def complete(components: Array, known: int) -> None:
    """Fill the rows past `known`, which belong to variances of zero and so are arbitrary.

    They are drawn from a fixed seed, and so come out the same from every solver.
    """
    rest = components[known:]
    if not len(rest):
        return
    if rest.size <= len(_first_normals()):
        rest[...] = _first_normals()[: rest.size].reshape(rest.shape)
    else:
        rng = np.random.default_rng(0)
        for row in rest:
            row[:] = rng.standard_normal(len(row))
    for _ in range(2):
        if known:
            along = sum(strip[known:] @ strip[:known].T for _, strip in strips(components))
            for columns, strip in strips(components):
                rest[:, columns] = strip[known:] - along @ strip[:known]
        orthonormalise(rest)


@cache
def _first_normals() -> Array:
    """Seeding a generator takes longer than the rest of a small completion."""
    return np.random.default_rng(0).standard_normal(1 << 14)


class Tsqr:
    def __init__(self, *blocks: Array) -> None:
        self._stack = list(blocks)

    def add(self, *blocks: Array) -> None:
        self._stack += blocks
        # Factorising R again costs as much as d new rows do, so wait until there are more than that.
        if sum(map(len, self._stack)) >= 3 * blocks[0].shape[1]:
            self.factor()

    def factor(self) -> Array:
        """Return at most d rows R, with RᵀR = AᵀA for all the rows A so far. Fewer than d rows are left as they are."""
        xp = module_of(self._stack[0])
        rows = self._stack[0] if len(self._stack) == 1 else xp.concatenate(self._stack)
        self._stack.clear()  # frees the blocks before the factorisation copies them again
        self._stack.append(rows if len(rows) <= rows.shape[1] else xp.linalg.qr(rows, mode="r"))
        return self._stack[0]


def add_outer(matrix: Array, left: Array, right: Array) -> None:
    """matrix += leftᵀ·right for a few float64 rows, without a temporary of the matrix's size."""
    step = max(1 << 14 if module_of(matrix) is np else 1 << 18, matrix.size // 32) // matrix.shape[1]
    for rows in spans(len(matrix), step):
        matrix[rows] += left[:, rows].T * right if len(left) == 1 else left[:, rows].T @ right
