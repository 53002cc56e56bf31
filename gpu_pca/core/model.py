"""The result of a fit. It does not know how it was found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpu_pca.arrays import (
    DOUBLE,
    EPS_DOUBLE,
    EPS_SINGLE,
    SINGLE,
    Array,
    DType,
    beside,
    even_spans,
    from_host,
    result_dtype,
    spans,
)
from gpu_pca.backends.base import exact_in
from gpu_pca.errors import InputError, Setting, advice
from gpu_pca.io.feature_labels import FeatureAxes
from gpu_pca.io.feature_weights import FeatureWeights
from gpu_pca.io.options import ReadOptions
from gpu_pca.pickling import StablePickle
from gpu_pca.reductions.scatter import ScatterStatistics
from gpu_pca.reductions.scores import Finishing
from gpu_pca.solvers.base import SINGLE_SCORES_SHARE, needs_double_scores

NARROW_DTYPES = ("float16", "float32")
# Single precision rounds a score by up to 1e-7 of its row's length. Data that is not float32 itself accepts that only
# where every component holds this share of the variance, which keeps the rounding well within 1e-5 of each spread.
NARROWING_SHARE = 1e-5
# The error that scoring rows before they are shifted may add, as a share of the least spread.
UNSHIFTED_SINGLE, UNSHIFTED_DOUBLE = 3e-6, 1e-12
_STRIP_VALUES = 1 << 18

# The options that change what a model does to rows, and need no new fit.
APPLIED = ("whiten", "whiten_epsilon", "missing", "dtype", "normalize")
# Shorter axes of an array are more likely channels or coordinates than the sides of an image.
MIN_SIDE = 8


def is_drawable(shape: Sequence[int]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and (shape[2] in (1, 3, 4) or shape[0] in (1, 3)))


def picture_axes(shape: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Returns the axis of the lines, the pixels and the channels of a drawable shape, their lengths and strides."""
    shape = (*shape, 1) if len(shape) == 2 else shape
    order, strides = [0, 1, 2] if shape[2] in (1, 3, 4) else [1, 2, 0], (shape[1] * shape[2], shape[2], 1)
    return order, [shape[axis] for axis in order], [strides[axis] for axis in order]


@dataclass(frozen=True, eq=False, repr=False)
class FitReport(StablePickle):
    """`PCA.report_`. The first five fields are stable; the others are for people to read."""

    solver: str
    device: str
    passes: int
    residuals: Array  # ‖Cv − λv‖ / λ for each component; 0 for a variance of 0
    converged: bool

    precision: str = ""
    plan: str = ""
    input: str = ""
    skipped: dict[str, str] = field(default_factory=dict)  # each file that was left out, with the reason
    # With `missing`: how many "values" were missing, and were "filled"; the "dropped_rows" and "dropped_columns".
    missing: dict[str, int] | None = None
    notes: list[str] = field(default_factory=list)
    omissions: tuple[str, ...] = ()  # those of the notes that tell of dropped rows or columns
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, and the "total"
    flops: float = 0.0  # in the products of the last attempt's passes
    peak_memory: int = 0  # of the whole process, in bytes
    versions: dict[str, str] = field(default_factory=dict)
    emulated: bool = False  # CUDA ran on the CPU, under scripts/emulate-gpu, so `seconds` says nothing of a GPU

    @property
    def device_text(self) -> str:
        return f"{self.device} (emulated, not a GPU)" if self.emulated else self.device

    def joined(self, other: "FitReport", as_earlier: bool = False) -> "FitReport":
        """Return this report with what another has to tell, after its own or `as_earlier`."""
        first, last = (other, self) if as_earlier else (self, other)
        return replace(
            self,
            skipped=first.skipped | last.skipped,
            notes=[*dict.fromkeys(first.notes + last.notes)],
            warnings=[*dict.fromkeys(first.warnings + last.warnings)],
        )

    def __repr__(self) -> str:
        facts = f"solver={self.solver!r}, device={self.device_text!r}, passes={self.passes}, converged={self.converged}"
        counts = {name: len(getattr(self, name)) for name in ("skipped", "notes", "warnings")}
        more = "".join(f", {count:,} in .{name}" for name, count in counts.items() if count)
        return f"FitReport({facts}, residuals ≤ {self.residuals.max(initial=0):.1g}{more})"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "residuals": self.residuals.tolist()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "FitReport":
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        return cls(**{**known, "residuals": np.array(fields["residuals"], dtype=float)})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FitReport) and self.to_json() == other.to_json()


@dataclass(frozen=True, eq=False)
class Model(StablePickle):
    """scores = (X − mean) / scale · componentsᵀ, divided by each component's spread if `whiten`.

    `transform` returns the scores or, for ZCA, scores · components.
    """

    components: Array
    variances: Array
    total_variance: float
    mean: Array  # zeros if the data was not centred
    scale: Array | None
    n_samples: int
    divisor: float  # n − ddof
    whiten: bool | str  # or "zca"
    sample_shape: tuple[int, ...]
    feature_names: tuple[str, ...] | None
    is_image: bool
    stored_dtype: str
    read_options: ReadOptions
    parameters: dict[str, Any]  # the arguments of `PCA` that a file can hold
    report: FitReport
    # The columns with the least and the greatest standard deviation, as (index, value); constant ones apart.
    spread_range: tuple[tuple[int, float], tuple[int, float]] | None = None
    # The moments and scatter matrix, with `keep_sums` or for narrow data. Only in the first case does a file hold them.
    sums: ScatterStatistics | None = None
    feature_axes: FeatureAxes | None = None  # labels that `feature_names` cannot hold
    # Σ share² and Σ share³ over the variances that were not kept, each as a share of the total.
    tail: tuple[float, float] | None = None
    # After a merge or an update without sums, a variance may be too low by this much.
    shortfall: float = 0.0
    # A mark for each model that this one was merged or updated from, so that none is counted twice.
    parts: tuple[str, ...] = ()
    # An entry for each input whose rows the model holds, as `io/marks.py` makes them.
    input_marks: tuple[str, ...] = ()
    # With a scale and no centring: the columns' means, then 1 for each that varies. An update needs them.
    uncentred: Array | None = None
    column_variances: Array | None = None  # after scaling; about zero if the data was not centred
    # After a fit with `missing`: true for each column that was dropped, if any was; the weight of the filled values;
    # and the columns' means, if `mean` does not hold them.
    dropped_columns: Array | None = None
    filled_weight: float = 0.0
    column_means: Array | None = None
    # After gaps were filled: the variance that complete rows have beyond the filled ones along each component, and last
    # outside them all. `tail` is then that of complete rows.
    deficits: Array | None = None

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def n_features(self) -> int:
        return len(self.mean)

    @property
    def n_used(self) -> int:
        """The features that were not dropped."""
        return self.n_features - (0 if self.dropped_columns is None else int(self.dropped_columns.sum()))

    @property
    def has_pictures(self) -> bool:
        """Whether the rows are shown and judged as pictures."""
        shape = self.sample_shape
        return (self.is_image and shape[2:] in ((), (3,))) or (is_drawable(shape) and sorted(shape)[-2] >= MIN_SIDE)

    @property
    def missing(self) -> str:
        return str(self.parameters.get("missing", "error"))

    def applying(self, options: dict[str, Any]) -> "Model":
        """Return the model with other values for some of the `APPLIED` options."""
        return replace(self, whiten=options.get("whiten", self.whiten), parameters=self.parameters | options)

    def with_missing(self, mode: str) -> "Model":
        """Return the same model, treating the gaps of new rows in another way."""
        return self.applying({"missing": mode})

    @property
    def feature_weights(self) -> FeatureWeights | None:
        """The factors of the features, by which `scale` has been divided."""
        return self.parameters.get("feature_weights")

    @property
    def keeps_sums(self) -> bool:
        return bool(self.parameters.get("keep_sums"))

    @property
    def treatment(self) -> tuple[bool, bool]:
        """Whether the rows were centred, and whether they were scaled."""
        return self.parameters["center"], self.parameters["scale"]

    @property
    def ratios(self) -> Array:
        return self.variances / self.total_variance if self.total_variance else np.zeros(self.n_components)

    @property
    def score_names(self) -> list[str]:
        return [f"PC{number}" for number in range(1, self.n_components + 1)]

    @property
    def signature(self) -> list[float]:
        """A few numbers that tell this model's scores from another's, however many of its components are kept."""
        reach = math.sqrt(self.total_variance) + abs(self.mean).max()
        return list(map(float, [self.n_samples, self.total_variance, reach, *self.variances[:1], *self.spreads[:1]]))

    @property
    def is_zca(self) -> bool:
        return self.whiten == "zca"

    @property
    def n_outputs(self) -> int:
        return self.n_features if self.is_zca else self.n_components

    @property
    def output_names(self) -> list[str]:
        if not self.is_zca:
            return self.score_names
        return list(self.feature_names or (f"x{column}" for column in range(self.n_features)))

    @property
    def spreads(self) -> Array:
        """Return what each score is divided by. With no variance and no epsilon that is 0, and the score becomes 0."""
        if not self.whiten:
            return np.ones(self.n_components)
        return np.sqrt(self.variances + self.least_spread**2)

    @property
    def least_spread(self) -> float:
        """Return what whitening divides a direction of no variance by."""
        return math.sqrt(self.parameters.get("whiten_epsilon", 0.0))

    @property
    def whitens_the_rest(self) -> bool:
        """Tell whether ZCA needs more of a row than its scores, since all other directions have a variance of 0."""
        return self.is_zca and self.least_spread > 0 and self.n_components < self.n_used and self.holds_all_variance

    @property
    def holds_all_variance(self) -> bool:
        """Whether the directions that were not kept have no variance, by construction."""
        rank = min(self.n_samples - self.parameters["center"], self.n_used)
        is_complete = self.n_components >= rank or not self.total_variance or not self.variances.all()
        return is_complete and not self.shortfall

    @property
    def discarded(self) -> float:
        """The sum of the variances that were not kept. It is a difference of sums, so below their rounding it is 0."""
        left = self.total_variance - float(self.variances.sum())
        rounding = EPS_SINGLE if self.report.precision in ("single", "mixed") else 32 * EPS_DOUBLE
        return 0.0 if self.holds_all_variance or left <= rounding * self.total_variance else left

    @property
    def noise_variance(self) -> float:
        """The mean of the discarded variances."""
        return self.discarded / max(1, min(self.n_samples, self.n_used) - self.n_components)

    def count_for(self, share: float) -> int:
        """How many components pass a share of the variance, by the rule of a fit. All of it takes those not null."""
        reached = np.cumsum(self.ratios)
        count = int(np.searchsorted(reached, share, side="right")) + 1
        if share < 1 and count <= self.n_components:
            return count
        if not self.noise_variance:
            return max(1, int(np.count_nonzero(self.variances)))
        raise InputError(
            f"The model's {self.n_components} components explain {self.ratios.sum():.6g} of the variance, which does "
            f"not pass {share:g}. "
            + (advice("Fit again with {}.", Setting("n_components", share)) if share < 1 else "Fit all the components.")
        )

    def checked_count(self, count: Any) -> int:
        """Return how many leading components a caller means by a number, by a share of the variance, or by None."""
        if count is None:
            return self.n_components
        if isinstance(count, Real) and 0 < float(count) < 1:
            return self.count_for(float(count))
        if isinstance(count, bool) or not isinstance(count, Integral) or not 0 <= int(count) <= self.n_components:
            raise InputError(
                advice("{} is not valid. ", Setting("n_components", count))
                + f"The model has {self.n_components} components: give a whole number up to that, or a share of the "
                "variance between 0 and 1."
            )
        return int(count)

    def truncated(self, count: int) -> "Model":
        report = replace(self.report, residuals=self.report.residuals[:count].copy())
        cut, tail = self.ratios[count:], (0.0, 0.0) if self.holds_all_variance else self.tail
        return replace(
            self,
            tail=tail and (tail[0] + float((cut**2).sum()), tail[1] + float((cut**3).sum())),
            deficits=None if self.deficits is None else np.append(self.deficits[:count], self.deficits[count:].sum()),
            components=self.components[:count].copy(),
            variances=self.variances[:count].copy(),
            parameters={**self.parameters, "n_components": count},
            report=report,
        )

    @property
    def whitening(self) -> Array | None:
        """The factor of each score, if the model whitens."""
        if not self.whiten:
            return None
        spreads = self.spreads
        return np.divide(1, spreads, np.zeros_like(spreads), where=spreads > 0)

    def whitened(self, scores: Array) -> Array:
        """Whiten scores on the host in place, if the model whitens."""
        return Finishing(self.whitening, False, scores.dtype).apply(scores)

    @property
    def normalizes(self) -> bool:
        return bool(self.parameters.get("normalize"))

    def output_dtype(self, stored: DType) -> DType:
        """Return the type of what `transform` gives for rows of dtype `stored`."""
        return np.dtype(self.parameters.get("dtype") or result_dtype(stored))

    def finishing(self, stored: DType, final: bool) -> Finishing:
        """Return the steps after the projection: whitening alone or, if `final`, `normalize` and `dtype` too."""
        if not final:
            return Finishing(self.whitening, False, result_dtype(stored))
        if self.parameters.get("dtype") in NARROW_DTYPES and not (self.whiten or self.normalizes):
            least_normal = float(np.finfo(self.output_dtype(stored)).smallest_normal)
            if 0 < self.variances.max(initial=0) < least_normal**2:
                raise self.range_error("too small to keep their digits in")
        return Finishing(self.whitening, self.normalizes, self.output_dtype(stored))

    def range_error(self, fault: str = "too large for") -> InputError:
        dtype = self.parameters["dtype"]
        wider = Setting("dtype", "float32" if dtype == "float16" else "float64")
        remedy = advice("Use {}, or bring them into range with {normalize=True}. Neither needs a new fit.", wider)
        return InputError(f"The scores are {fault} {dtype}. " + remedy)

    def least_precision(self, stored: DType, result: DType, precision: str) -> DType:
        """Return the narrowest type whose products score rows of dtype `stored` as accurately as promised."""
        least, greatest = (spread for _, spread in self.spread_range or ((0, 0.0), (0, 0.0)))
        in_range = greatest < 1e30 and not 0 < least < 1e-30
        if precision == "double" or not in_range or exact_in(stored, SINGLE) == result == DOUBLE:
            return DOUBLE
        share = SINGLE_SCORES_SHARE if stored == SINGLE else NARROWING_SHARE
        return DOUBLE if needs_double_scores(self.variances, self.total_variance, share) else SINGLE

    def may_shift_last(self, working: DType) -> bool:
        """Tell whether rows may be multiplied as they are, and the mean's scores be subtracted afterwards.

        Each of a score's d additions may then be rounded at the size of the mean: by ε·√d·‖mean‖ / 2 in all.
        """
        if self.scale is not None:
            return False
        with np.errstate(over="ignore"):
            rounding = math.sqrt(self.n_features * (self.mean @ self.mean)) / 2
        unit, allowed = (EPS_SINGLE, UNSHIFTED_SINGLE) if working == SINGLE else (EPS_DOUBLE, UNSHIFTED_DOUBLE)
        return unit * rounding < allowed * math.sqrt(self.variances[-1])

    def narrowed(self) -> "Model":
        """Return the model with float32 components if its `dtype` asks for that, and that spoils no score."""
        is_asked = self.parameters.get("dtype") in NARROW_DTYPES
        if not is_asked or needs_double_scores(self.variances, self.total_variance, NARROWING_SHARE):
            return self
        return replace(self, components=self.components.astype(SINGLE, copy=False))

    def rotated(self, scores: Array, rows: Array | None = None) -> Array:
        """Turn whitened scores back to the features' axes, as ZCA does. It needs `rows` if it `whitens_the_rest`.

        With z for the centred and scaled rows, w for the scores and V for the components, that is
        wV + (z − zVᵀV) / √ε = z / √ε + (w · (1 − spreads / √ε)) V.
        """
        plain = replace(self, whiten=False, mean=np.zeros(self.n_features), scale=None, dropped_columns=None)
        if not self.whitens_the_rest:
            return plain.restore(scores)
        with beside(scores) as xp:
            outputs = (rows - xp.asarray(self.mean)) / xp.asarray(self._units * self.least_spread)
            if self.dropped_columns is not None:
                outputs[:, xp.asarray(np.flatnonzero(self.dropped_columns))] = 0
            outputs += plain.restore(scores * xp.asarray(1 - self.spreads / self.least_spread))
            return outputs.astype(result_dtype(scores.dtype), copy=False)

    @property
    def _units(self) -> Array:
        return np.ones(self.n_features) if self.scale is None else self.scale

    def outputs(self, scores: Array, rows: Array | None = None) -> Array:
        """Return what `transform` does, from scores that are whitened and no more."""
        finishing = replace(self.finishing(scores.dtype, final=True), factors=None)
        with beside(scores) as xp, np.errstate(over="ignore", invalid="ignore"):
            outputs = finishing.apply(self.rotated(scores, rows) if self.is_zca else scores.copy())
            if outputs.itemsize < scores.itemsize and xp.isinf(outputs).any():
                raise self.range_error()
        return outputs

    def scores_of(self, outputs: Array) -> Array:
        """Undo `outputs`, for `restore`. Rows that hold more than their scores stay as they are."""
        if self.normalizes:
            raise InputError(
                "Scores that were normalised have lost their lengths, so no rows can be restored from them. "
                + advice("Score and restore them with {normalize=False}, which needs no new fit.")
            )
        if not self.is_zca:
            return outputs
        if outputs.shape[-1] != self.n_features or not (outputs.ndim == 2 or self.read_options.cuts):
            raise InputError(
                f"The whitened rows have shape {outputs.shape}, but this model has {self.n_features} features. "
                f"Pass a 2-D array with {self.n_features} columns, as `transform` returns."
            )
        if self.whitens_the_rest:
            return outputs
        with beside(outputs) as xp:
            return (outputs @ xp.asarray(self.components).T).astype(result_dtype(outputs.dtype), copy=False)

    def restore(self, scores: Array) -> Array:
        """Return rows in the original units, on the device that holds their scores. What was dropped is NaN."""
        if not self.is_zca and isinstance(scores, np.ndarray):
            return self._restore(np, scores)
        with beside(scores) as xp:
            if not self.whitens_the_rest or scores.shape[1:] != (self.n_features,):
                return self._restore(xp, scores)
            within = (scores @ xp.asarray(self.components).T) * xp.asarray(1 - self.least_spread / self.spreads)
            rows = self._restore(xp, within) + scores * xp.asarray(self._units * self.least_spread)
            return rows.astype(result_dtype(scores.dtype), copy=False)

    def _restore(self, xp: Any, scores: Array) -> Array:
        if scores.ndim != 2 or scores.shape[1] != self.n_components:
            raise InputError(
                f"The scores have shape {scores.shape}, but this model has {self.n_components} components. "
                f"Pass a 2-D array with {self.n_components} columns, as `transform` returns."
            )
        rows = xp.empty((len(scores), self.n_features), result_dtype(scores.dtype))
        if not xp.isfinite(scores).all():
            is_sound = xp.isfinite(scores).all(axis=1)
            if self.missing != "error":
                is_sound |= xp.isnan(scores).all(axis=1)
            if not is_sound.all():
                row = int(is_sound.argmin())
                raise InputError(f"Row {row} of the scores contains NaN or infinity. Drop it or fill it in.")
        # rows = (scores, 1) · matrix, whose last row is the mean. CUPY_TF32 would spoil float32 products on a GPU.
        working, count = rows.dtype if xp is np else DOUBLE, self.n_components
        for columns in even_spans(self.n_features, max(4096, _STRIP_VALUES // (count + 1))):
            matrix = np.empty((count + 1, columns.stop - columns.start), working)
            matrix[:count], matrix[count] = self.components[:, columns], self.mean[columns]
            if self.whiten:
                matrix[:count] *= self.spreads[:, None]
            if self.scale is not None:
                matrix[:count] *= self.scale[columns]
            matrix = from_host(xp, matrix)
            for part in spans(len(rows), _STRIP_VALUES // (count + 1) if xp is np else (1 << 25) // max(matrix.shape)):
                extended = xp.empty((part.stop - part.start, count + 1), working)
                extended[:, :count], extended[:, count] = scores[part], 1
                if xp is np:
                    np.matmul(extended, matrix, out=rows[part, columns])
                else:
                    rows[part, columns] = extended @ matrix
        if self.dropped_columns is not None:
            rows[:, xp.asarray(np.flatnonzero(self.dropped_columns))] = np.nan
        return rows
