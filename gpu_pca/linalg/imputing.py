"""The algebra of imputing: the coefficients of rows with gaps, and Anderson's acceleration of the rounds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpu_pca.arrays import Array, DType, module_of

Product = Callable[[Array, Array], Array]
# The history is dropped if a residual is this many times the one before: the steps no longer tell of the present.
SETBACK = 2.0


def bit_mask(gaps: Array, dtype: DType) -> Array:
    """All the bits of a `dtype` value where `gaps` is true. On a CPU, `where` mispredicts a branch at every gap."""
    return (-gaps.view("i1")).astype(f"i{dtype.itemsize}")


def blend(mask: Array, inside: Array, outside: Array, out: Array) -> Array:
    """`where(mask, inside, outside)` for a `bit_mask` and floats of its size. `out` may be `inside`."""
    xp, bits, others = module_of(mask), out.view(mask.dtype), outside.view(mask.dtype)
    xp.bitwise_xor(inside.view(mask.dtype), others, out=bits)
    bits &= mask
    bits ^= others
    return out


def gap_coefficients(
    rows: Array, mask: Array, basis: Array, matmul: Product, tolerance: float, steps: int
) -> tuple[Array, Array]:
    """Solve u = basis · x for each row x, whose gaps hold u · basis. Returns each u, and which rows converged.

    `rows` is zero at its gaps. With M for a row's mask and B for the basis, (I − B·M·Bᵀ)·u = B·x. The rows of B are
    orthogonal and shorter than 1, so this is positive definite. Conjugate gradients solve it for all rows together,
    in two thin products a step, without a k × k matrix for each row.
    """
    xp, residual = module_of(rows), matmul(rows, basis.T)
    # Each row is solved at unit size, which keeps its squares in range.
    sizes = abs(residual).max(axis=1, keepdims=True)
    residual /= xp.where(sizes > 0, sizes, 1)
    solution, direction, squares = xp.zeros_like(residual), residual.copy(), _dots(residual, residual)
    enough = tolerance**2 * squares
    for _ in range(steps):
        if not (active := squares > enough).any():
            break
        filled = matmul(direction, basis)
        bits = filled.view(mask.dtype)
        bits &= mask
        image = direction - matmul(filled, basis.T)
        curvature = _dots(direction, image)
        active &= curvature > 0
        step = active * squares / xp.where(active, curvature, 1)
        solution += step * direction
        residual -= step * image
        before, squares = squares, _dots(residual, residual)
        direction = residual + direction * (active * squares / xp.where(active, before, 1))
    # A last step of the plain iteration u ← B·x costs nothing.
    return (solution + residual) * sizes, (squares <= enough)[:, 0]


def _dots(left: Array, right: Array) -> Array:
    if module_of(left) is np:
        return np.einsum("ij,ij->i", left, right)[:, None]
    return (left * right).sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class History:
    """The latest points x, and their residuals g(x) − x, as rows, the oldest first."""

    points: Array
    residuals: Array

    def after(self, point: Array, residual: Array, depth: int, weigh: Callable[[Array], Array]) -> "History":
        """Add a step, and keep at most `depth` before it. `weigh` brings a residual's entries to one unit."""
        if len(self.points) and np.linalg.norm(weigh(residual)) > SETBACK * np.linalg.norm(weigh(self.residuals[-1])):
            depth = 0
        kept = slice(max(0, len(self.points) - depth), None)
        return History(np.vstack([self.points[kept], point]), np.vstack([self.residuals[kept], residual]))

    def extrapolated(self, weigh: Callable[[Array], Array]) -> Array:
        """g of the combination of the points whose residual would be least, if g were linear."""
        last = self.residuals[-1]
        following = self.points[-1] + last
        if len(self.points) > 1:
            changes = np.array([weigh(last - earlier) for earlier in self.residuals[:-1]])
            shares = np.linalg.lstsq(changes @ changes.T, changes @ weigh(last), rcond=1e-12)[0]
            for share, point, residual in zip(shares, self.points, self.residuals, strict=False):
                following -= share * ((self.points[-1] - point) + (last - residual))
        return following
