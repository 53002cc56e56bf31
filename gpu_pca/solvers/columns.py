"""What the columns' moments say of the problem: its scaling, its trace, its rank, and how many components to seek."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.errors import InputError, Message, Setting, advice
from gpu_pca.linalg.krylov import rounding_level
from gpu_pca.linalg.lanczos import likely_count
from gpu_pca.reductions.base import Stored
from gpu_pca.reductions.moments import Moments
from gpu_pca.settings import Settings

# Squares below these lose digits to underflow.
SINGLE_SMALLEST_VARIANCE = 1e-30
DOUBLE_SMALLEST_VARIANCE = 1e-280
# The eigenvalues that are sought first, for a share of the variance.
FIRST_GUESS = 32
# The fields' names in a checkpoint, in order.
_STORED = (
    *("n_samples", "divisor", "mean", "scale", "trace", "rank"),
    *("least_stored", "least_decomposed", "spread_range", "varies", "diagonal"),
)


@dataclass(frozen=True)
class ColumnSummary:
    """Of the data as it is decomposed, (X − mean) / scale, on the host. Its scatter matrix is variance × divisor."""

    n_samples: int
    divisor: float
    mean: Array  # of the data, whether or not it is subtracted
    scale: Array | None  # the standard deviations if those are asked for, over any feature weights
    trace: float  # of the scatter matrix
    rank: int  # variances past this many are zero by construction
    # Among the columns that vary: the least variance as stored (small weights lower it), and the least diagonal entry
    # of the scatter matrix.
    least_variance: float = math.inf
    least_diagonal: float = math.inf
    # The columns with the least and the greatest spread: two indices, then two standard deviations.
    spread_range: Array | None = None
    varies: Array | None = None  # for each column, where the standard deviations are asked for
    diagonal: Array | None = None  # of the scatter matrix

    @classmethod
    def of(cls, moments: Moments, settings: Settings, name: str) -> "ColumnSummary":
        n_samples, divisor = sample_count(moments.rows, moments.weight, settings.ddof, name)
        mean, squares, varies = moments.mean, moments.squares, moments.varies
        narrowest, widest = int(np.where(varies, squares, np.inf).argmin()), int(squares.argmax())
        low, high = float(squares[narrowest]), float(squares[widest])
        if not math.isfinite(total := float(squares.sum())):
            raise InputError("The values are so large that their squares overflow. Divide the data by a constant.")
        least = low / max(moments.weight, moments.rows) if varies[narrowest] else math.inf
        if least < DOUBLE_SMALLEST_VARIANCE:
            raise InputError(
                f"Column {narrowest} varies so little that its squares underflow. Scale it, or the weights, up."
            )
        scale = np.where(varies, np.sqrt(squares / divisor), 1.0) if settings.scale else None
        if settings.factors is not None:
            scale = (1.0 if scale is None else scale) / settings.factors
        diagonal, trace, least_diagonal = squares, total, low or math.inf
        if scale is not None or not settings.center:
            with np.errstate(over="ignore"):  # the solvers answer a trace that is not finite
                diagonal = squares if settings.center else squares + moments.weight * mean * mean
                diagonal = diagonal if scale is None else diagonal / (scale * scale)
                trace, least_diagonal = float(diagonal.sum()), float(diagonal.min(initial=np.inf, where=diagonal > 0))
        # Centring takes one dimension from the rows. Without it, the constant columns together give one.
        varying = int(np.count_nonzero(varies))
        rows, columns = (moments.rows - 1, varying) if settings.center else (moments.rows, varying + 1)
        rank = min(rows, columns, int(np.count_nonzero(diagonal)))
        spreads = np.array([narrowest, widest, math.sqrt(low / divisor), math.sqrt(high / divisor)])
        return cls(
            n_samples,
            divisor,
            mean,
            scale,
            trace,
            rank,
            least,
            least_diagonal,
            spreads,
            varies if settings.scale else None,
            diagonal,
        )

    @property
    def underflow(self) -> str | None:
        """Why products in single precision would be out of range, if they would."""
        if self.least_variance >= SINGLE_SMALLEST_VARIANCE:
            return None
        return f"a column's variance is {self.least_variance:.0e}, whose products underflow"

    def count(self, settings: Settings, values: Array) -> int:
        """How many components the model has, once `to_seek` is content with these leading eigenvalues."""
        if settings.share:
            return self.count_reaching(settings.share, values) or self.count_nonzero(values)
        check_count(settings.n_components, self.n_samples, len(self.mean))
        most = min(self.n_samples, len(self.mean))
        return most if settings.n_components is None else min(int(settings.n_components), most)

    def to_seek(self, settings: Settings, values: Array) -> int:
        """How many leading eigenvalues to find, judging by those known so far. It may be no more than are known."""
        if not settings.share:
            return min(self.rank, self.count(settings, values))
        if not len(values):
            return min(self.rank, FIRST_GUESS)
        if self.count_reaching(settings.share, values) or self.count_nonzero(values) < len(values):
            return len(values)
        likely = likely_count(values, self.trace, self.rank, settings.share * self.trace)
        return min(self.rank, max(3 * len(values) // 2 + 1, int(1.15 * likely)))

    def count_reaching(self, share: float, values: Array) -> int | None:
        """How many of these leading eigenvalues pass a share of the trace; None if they fall short."""
        values = values[: self.rank]
        count = int(values.cumsum().searchsorted(share * self.trace, side="right")) + 1
        if count <= len(values):
            return count
        return max(1, self.rank) if len(values) == self.rank else None

    def count_nonzero(self, values: Array) -> int:
        """Count the eigenvalues of a float64 sum of squares that lie above its rounding."""
        return int(np.count_nonzero(values[: self.rank] > rounding_level(self.trace)))

    def stored(self) -> Stored:
        return dict(zip(_STORED, vars(self).values(), strict=True))

    @classmethod
    def from_stored(cls, stored: Stored) -> "ColumnSummary":
        fields: list[Any] = [stored.get(name) for name in _STORED]
        return cls(*fields)


def sample_count(rows: int, weight: float, ddof: int, name: str) -> tuple[int, float]:
    """The number of samples, in which integer weights count as repeated rows, and a variance's divisor."""
    n_samples = max(rows, int(weight))
    check_rows(n_samples, name)
    if weight <= ddof * (1 + 1e-5):  # weights that were divided by their sum add up to about 1
        what = f"The data has {rows} rows" if weight == rows else f"The sample weights sum to {weight:g}"
        raise InputError(
            advice("{}, which {} leaves nothing of. ", what, Setting("ddof", ddof))
            + advice("Weights count rows: raise them, or use {ddof=0}.")
        )
    return n_samples, weight - ddof


def check_rows(n_samples: int, name: str) -> None:
    if n_samples < 2:
        raise InputError(f"{name} has {n_samples} sample(s) (n_samples={n_samples}). PCA needs at least two rows.")


def check_count(wanted: int | float | None, n_samples: int | None, n_features: int) -> None:
    most = n_features if n_samples is None else min(n_samples, n_features)
    if type(wanted) is int and wanted > most:
        rows = "" if n_samples is None else f"n_samples={n_samples} and "
        raise InputError(
            Message(Setting("n_components", wanted)) + f" is too large for data with {rows}n_features={n_features}. "
            f"Ask for at most {most}."
        )
