"""Low-rank completion: the model whose own filling of the gaps, fitted again, gives it back.

It is the regularised iterative PCA of Josse and Husson (2012). A gap takes the reconstruction of its row, in which
each component is shrunk by 1 − noise / variance, so one that is no stronger than the noise fills in nothing.

A round can change little while the model is far from that: where the gaps of a column lie in the rows that dominate a
component, the fit mostly follows their own fills. A regression of each column on the scores, in which the fills move
with it, takes all such rounds in one step. So it is the test of convergence, and joins the rounds if they fail it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, spans
from gpu_pca.linalg.imputing import History
from gpu_pca.reductions.base import Stored
from gpu_pca.reductions.gaps import Filling, RegressionPass

TOLERANCE = 1e-5
USUAL_ROUNDS, MAX_ROUNDS = 6, 300
MAX_DEPTH = 6
# After this many rounds, each is followed by a regression.
PLAIN_ROUNDS = 10
# Rounds that need regressions converge slowly, so each step counts as this many.
SLOW_STEPS = 10
# Of a regression, for a column with fewer values than regressors. It shortens steps, and moves no fixed point.
RIDGE = 1e-10
# A regression is on this many leading scores, or on more while its multiplications and its sums stay this few.
LEAST_REGRESSORS, REGRESSION_SIZE, REGRESSION_SUMS = 8, 1e9, 1 << 18
# The loadings, the means and the scales may change by this many tolerances, since a variance feels only their squares.
LOADINGS_SLACK = 10
# And the noise's standard deviation by this many. It keeps falling while gaps in data of exact low rank improve.
NOISE_SLACK = 1000
# Of a variance. It keeps the equations of a row that has fewer values than components solvable.
LEAST_NOISE = 1e-14
# Single precision finds a row's coefficients to about 1e-6 of the largest, so it serves this range of variances.
SINGLE_RANGE = 1e-4
# From this many rows on, a fit solves each row only this far, which saves a step in four.
LARGE_ROWS, ROUGH_TOLERANCE = 50_000, 6e-4
# With fewer degrees of freedom than this share of complete data's, the values say little of the noise.
LEAST_FREEDOM = 0.25


@dataclass(frozen=True)
class Counts:
    """Of the rows and columns that a fit uses. Weights count as rows."""

    rows: float
    columns: int
    filled: float
    centred: bool

    @property
    def rank(self) -> int:
        return min(int(self.rows) - self.centred, self.columns)

    def freedom(self, k: int) -> float:
        """The values that are there, less the parameters of a model, as a share of the same for complete data."""
        complete = (self.rows - self.centred - k) * (self.columns - k)
        return 1 - self.filled / complete if k < self.rank else -np.inf

    def noise(self, k: int, left: float) -> float:
        """The variance that noise alone would give a component, if k of them leave `left` of the filled data's."""
        if k >= self.rank:
            return 0.0
        rows = self.rows - self.centred
        for_complete_data = left * rows * self.columns / (self.rank * (rows - k) * (self.columns - k))
        return for_complete_data / max(self.freedom(k), LEAST_FREEDOM)  # a filled value leaves no residual


def without_mean_filling(components: Array, variances: Array, diagonal: Array, share: float) -> tuple[Array, float]:
    """A guess at the variances of the completed data, and at what they leave, from the fit with the means filled in.

    With a share p of the values filled at random and q = 1 − p, that fit saw q²·C + p·q·diag(C). Undoing this saves a
    round. The limits are for gaps that are far from random.
    """
    kept, left = 1 - share, float(diagonal.sum() - variances.sum())
    own = np.einsum("ij,ij,j->i", components, components, diagonal)
    guess = np.maximum((variances - share * own) / kept**2, variances)
    return guess, min(left, max(float(diagonal.sum() - kept * guess.sum()), left / 4))


def shrinkage_of(variances: Array, noise: float, least_noise: float = LEAST_NOISE) -> Array:
    """The share of each component's score that goes into a gap."""
    is_real = variances > max(noise, 1e-26 * variances.max(initial=0))
    return np.minimum(1 - noise / np.where(is_real, variances, np.inf), 1 - least_noise) * is_real


def filling_dtype(variances: Array, shrinkage: Array, double: bool) -> DType:
    used = variances[shrinkage > 0]
    in_range = len(used) and used.min() > max(1e-30, SINGLE_RANGE * used.max()) and used.max() < 1e30
    return SINGLE if in_range and not double else DOUBLE


@dataclass(frozen=True, eq=False)
class LowRank:
    """All that decides a filling. It is the same for any rotation of `factors`."""

    mean: Array
    scale: Array
    factors: Array  # k×d: the components times their standard deviations
    noise: float

    @classmethod
    def of(
        cls, components: Array, variances: Array, mean: Array, scale: Array | None, varies: Array | None, noise: float
    ) -> "LowRank":
        factors = components * np.sqrt(variances)[:, None]
        if varies is not None:  # rounding must not make a constant column vary
            factors *= varies
        return cls(mean, np.ones(len(mean)) if scale is None else scale, factors, noise)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array, Array]:
        """The variances; the rotation that makes the factors orthogonal; and each one's shrinkage."""
        triangle = np.asarray(np.linalg.qr(self.factors.T, mode="r"))
        rotation, spreads, _ = np.linalg.svd(triangle.T)
        return spreads**2, rotation.T, shrinkage_of(spreads**2, self.noise)

    def filling(self, plain: Filling, double: bool, is_large: bool) -> Filling:
        """`plain` says which rows and columns are dropped.

        A row's error is orthogonal to its coefficients and of random sign, so in large data it averages out of the fit.
        """
        variances, rotation, shrinkage = self._spectrum
        used = shrinkage > 0
        basis = (rotation[used] * np.sqrt(shrinkage[used] / variances[used])[:, None]) @ self.factors
        scale, dtype = None if (self.scale == 1).all() else self.scale, filling_dtype(variances, shrinkage, double)
        if is_large and used.any():
            least_spread = np.sqrt(variances[used].min() / variances[0])
            plain = replace(plain, tolerance=float(np.clip(3e-3 * least_spread, plain.tolerance, ROUGH_TOLERANCE)))
        return replace(plain, means=self.mean, basis=basis if len(basis) else None, scale=scale, dtype=dtype)

    def regression(self, plain: Filling, double: bool, counts: Counts) -> RegressionPass | None:
        """Return the pass for `regressed`, or None if no component fills anything in."""
        variances, _, shrinkage = self._spectrum
        if not (used := np.count_nonzero(shrinkage)):
            return None
        affordable = np.sqrt(min(REGRESSION_SIZE / counts.rows, REGRESSION_SUMS) / counts.columns)
        leading = slice(min(used, max(LEAST_REGRESSORS, int(affordable))))
        units = 1 / np.sqrt(shrinkage[leading] * variances[leading])
        return RegressionPass(self.filling(plain, double, False), shrinkage[:used], units, counts.centred)

    def regressed(self, work: RegressionPass, sums: Array) -> "LowRank":
        """Return the model with each column's mean and leading factors regressed on the scores that this one gives."""
        first, used = int(work.centred), len(work.units)
        count, fills = first + used, np.append(np.ones(first), work.shrinkage[:used])
        place = np.zeros((count, count), int)
        place[np.tril_indices(count)] = np.arange(count, sums.shape[1])
        place = np.maximum(place, place.T)
        whole, steps = sums[-1, place], np.empty((len(self.mean), count))
        whole += RIDGE * whole.diagonal().max() * np.eye(count)
        for columns in spans(len(steps), REGRESSION_SUMS // count**2):
            own = sums[columns]
            steps[columns] = np.linalg.solve(whole - own[:, place] * fills, own[:, :count, None])[:, :, 0]
        mean = self.mean + steps[:, 0] * self.scale if work.centred else self.mean
        return replace(self, mean=mean, factors=self.factors + self._spectrum[1][:used].T @ steps[:, first:].T)

    def turned_to(self, other: "LowRank") -> "LowRank":
        """Return this model with its factors rotated to lie closest to the other's (the Procrustes problem)."""
        left, _, right = np.linalg.svd(other.factors @ self.factors.T)
        return replace(self, factors=left @ right @ self.factors)

    def vector(self) -> Array:
        return np.concatenate([self.mean, self.scale, self.factors.ravel(), [np.sqrt(self.noise)]])

    @classmethod
    def from_vector(cls, vector: Array, d: int) -> "LowRank":
        return cls(vector[:d], vector[d : 2 * d], vector[2 * d : -1].reshape(-1, d), float(vector[-1]) ** 2)

    def weighed(self, step: Array) -> Array:
        """A change of `vector`, as rows of relative changes. A component counts as much as it is used in filling."""
        (variances, rotation, shrinkage), d = self._spectrum, len(self.mean)
        change, spread = self.from_vector(step, d), np.sqrt(variances.sum()) or 1.0
        weights = shrinkage / np.sqrt(np.where(shrinkage > 0, variances, 1))
        factors = (rotation * weights[:, None]) @ change.factors
        return np.vstack([change.mean / self.scale / spread, change.scale / self.scale / np.sqrt(d), factors])

    def distance(self, other: "LowRank", rounding: float) -> float:
        """Measure how far two models differ, as a relative change of a variance. Changes within `rounding` are none."""
        ours, theirs = self._spectrum[0], other._spectrum[0]
        variances = np.maximum(abs(ours - theirs) - rounding, 0) / np.maximum(np.maximum(ours, theirs), 1e-300)
        loadings = np.linalg.norm(self.weighed(other.vector() - self.vector()), axis=1)
        noise = max(abs(self.noise - other.noise) - rounding, 0) / max(self.noise, other.noise, 1e-300) / 2
        return float(max(variances.max(initial=0), loadings.max() / LOADINGS_SLACK, noise / NOISE_SLACK))


@dataclass(frozen=True, eq=False)
class Completion:
    """The state between two rounds, each of which fills the gaps from `model` and fits the result."""

    rounds: int
    model: LowRank
    history: History
    regresses: bool = False  # each round's fit is followed by a regression

    @classmethod
    def start(cls, model: LowRank) -> "Completion":
        nothing = np.empty((0, len(model.vector())))
        return cls(0, model, History(nothing, nothing))

    def regressing(self) -> "Completion":
        """Return the state in which rounds go on with regressions, of which the history knows nothing."""
        return replace(self.start(self.model), rounds=self.rounds, regresses=True)

    def after(self, fitted: LowRank, depth: int) -> "Completion":
        """`fitted` is the result of this round, turned to `model`."""
        point = self.model.vector()

        def weigh(step: Array) -> Array:
            return fitted.weighed(step).ravel()

        # The first step, from the means, is too long to tell of the later ones.
        history = self.history.after(point, fitted.vector() - point, depth if self.rounds > 1 else 0, weigh)
        model = LowRank.from_vector(history.extrapolated(weigh), len(fitted.mean))
        model = model if (model.scale > fitted.scale / 2).all() else fitted
        return Completion(self.rounds + 1, model, history, self.regresses)

    def stored(self) -> Stored:
        history = {"x": self.history.points, "r": self.history.residuals}
        return {"rounds": self.rounds, "model": self.model.vector(), "regresses": int(self.regresses), **history}

    @classmethod
    def from_stored(cls, stored: Stored, d: int) -> "Completion":
        model, history = LowRank.from_vector(stored["model"], d), History(stored["x"], stored["r"])
        return cls(int(stored["rounds"]), model, history, bool(stored.get("regresses")))


def completion_bytes(k: int, d: int, depth: int) -> int:
    """Return the size of two histories, the weighed changes, the models of a round, and a regression's sums."""
    sums = max((min(k, LEAST_REGRESSORS) + 2) ** 2 * d, min((k + 2) ** 2 * d, REGRESSION_SUMS))
    return 8 * ((k + 2) * d * (5 * depth + 12) + 3 * sums)
