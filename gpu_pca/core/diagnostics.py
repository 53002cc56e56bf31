"""Each row's T² within the components and its squared residual Q outside them, their limits, and its anomaly."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Real
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gpu_pca.arrays import DOUBLE, EPS_DOUBLE, EPS_SINGLE, SINGLE, Array, to_host
from gpu_pca.core.anomalies import Ranked, Ranking, Traits, reference_count
from gpu_pca.core.filling import as_if_complete, unexplained
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.transform import scores_file, stream_scores
from gpu_pca.errors import InputError, Setting, advice
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.outputs.rows import open_rows
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import INPUT, LINE
from gpu_pca.reductions.scores import Scored
from gpu_pca.sizes import MIB

DEFAULT_ALPHA = 0.01
# The ranking uses the components that reach RANKED_SHARE, if the model leaves less than NEGLIGIBLE_SHARE to Q.
RANKED_SHARE, NEGLIGIBLE_SHARE = 0.9, 1e-9
# With fewer rows than this for each component, the components fit strays as well as they fit the rest.
ROWS_PER_COMPONENT = 5
# Rows are compared with each other by this many scores at most.
COMPARED_SCORES = 50
# The values of `missing` under which the gaps of a new row are filled from the components.
_IMPUTING = ("impute", "drop-columns")


class Diagnostics(NamedTuple):
    """A value for each row, on the host."""

    t2: Array  # Σ score² / variance
    q: Array  # the squared distance from the components' span, after scaling
    cos2: Array  # the share of the row's squared distance from the mean that the components hold
    outlier: Array  # T² or Q is beyond its limit


COLUMNS = (*Diagnostics._fields, "anomaly", "reason")


@dataclass(frozen=True, eq=False)
class Limits:
    """A Gaussian row passes one of the two limits with a chance of about `alpha`. They depend on the model alone.

    A limit is infinite where its distance cannot tell rows apart.
    """

    alpha: float
    variances: Array  # of the components that the distances are measured with
    t2: float
    q: float
    warning: str | None = None
    # Some numbers of gaps, and the limit of Q for a row in which so many were filled from the components.
    gappy_q: tuple[Array, Array] | None = None

    @classmethod
    def of(cls, model: Model, n_components: Any = None, alpha: Any = DEFAULT_ALPHA) -> "Limits":
        """Returns the limits for the leading `n_components`, or all. Those of no variance never count."""
        check_alpha(alpha)
        rank = int(np.count_nonzero(model.variances[: model.checked_count(n_components)]))
        n, d = model.n_samples, model.n_used
        # The degrees of freedom that the components leave.
        spare = n - model.parameters["center"] - rank
        if spare < 1 and rank < d:
            return cls(float(alpha), model.variances[:rank], math.inf, math.inf, _too_many(rank, n, "no row"))
        filled, model = model, as_if_complete(model)
        left = float(model.variances[rank:].sum())
        if not model.holds_all_variance:
            left += max(0.0, model.total_variance - float(model.variances.sum()))
        floor = _rounding(model)
        has_t2, has_q = rank > 0 and spare > 0, left > floor and rank < d
        # The two distances of a Gaussian row are independent, so they share alpha by Šidák's rule.
        each = -math.expm1(math.log1p(-alpha) / 2) if has_t2 and has_q else alpha
        t2 = _t2_limit(filled, model.variances[:rank], spare, each) if has_t2 else math.inf
        gaps, shares = _exposure(filled, rank) if has_q and model.missing in _IMPUTING else (None, np.ones(1))
        q = np.maximum(floor, _q_limits(model, rank, spare, left, each, shares)) if has_q else [2 * floor]
        warning = _too_many(rank, n, "few rows") if rank > spare else None
        if has_q and model.tail is None and not model.holds_all_variance:
            warning = warning or (
                "The model does not say how the variance that it leaves out is spread, so the limit of Q is a "
                "cautious one. Fit it again to get a closer limit."
            )
        gappy_q = None if gaps is None else (gaps, q)
        return cls(float(alpha), filled.variances[:rank], t2, math.inf if rank == d else float(q[0]), warning, gappy_q)

    @property
    def rank(self) -> int:
        return len(self.variances)

    def measure(self, scores: Array, errors: Array, gaps: Array | None = None) -> Diagnostics:
        """Measures rows by scores that are not whitened, and the squared, scaled errors that those leave."""
        squares = np.square(to_host(scores), dtype=DOUBLE)
        kept, errors = squares[:, : self.rank], to_host(errors) + squares[:, self.rank :].sum(axis=1)
        t2, held = (kept / self.variances).sum(axis=1), kept.sum(axis=1)
        # A row at the mean leaves nothing unexplained.
        cos2 = np.divide(held, held + errors, np.ones(len(held)), where=held + errors != 0)
        return Diagnostics(t2, errors, cos2, (t2 > self.t2) | (errors > self.q_for(gaps)))

    def q_for(self, gaps: Array | None) -> Any:
        """Return the limit of Q for rows with so many gaps, which leave no residual once they are imputed."""
        return self.q if gaps is None or self.gappy_q is None else np.interp(to_host(gaps), *self.gappy_q)


def check_alpha(alpha: Any) -> None:
    if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 < float(alpha) < 1:
        raise InputError(f"alpha={alpha!r} is not valid. It must be between 0 and 1, such as 0.01.")


def _too_many(rank: int, n: int, how_many: str) -> str:
    fewer = max(1, min(rank - 1, n // 5))
    return (
        f"{rank} components can fit almost any of {n} rows, so {how_many} can stand out. Use fewer, such as "
        + advice("{}.", Setting("n_components", fewer))
    )


def _rounding(model: Model) -> float:
    """Returns the rounding of the variance that is left out, which is a difference of sums."""
    is_single = model.report.precision in ("single", "mixed") or model.components.dtype != DOUBLE
    return (4 * EPS_SINGLE if is_single else 1e4 * EPS_DOUBLE) * model.total_variance


def _t2_limit(model: Model, complete: Array, spare: int, alpha: float) -> float:
    """Return the limit of T² for rows whose variances along the leading components are `complete`.

    The T² of a row of the fit is a multiple of a beta variable (Tracy, Young and Mason, 1992).
    """
    rank, weight = len(complete), model.divisor + model.parameters["ddof"]
    ratios = complete / model.variances[:rank]
    gain = (ratios @ ratios) / ratios.sum()  # 1, unless gaps were filled
    quantile = special.betainccinv(ratios.sum() / gain / 2, spare / 2, alpha)
    return float(gain * model.divisor / weight * (rank + spare) * quantile)


def _exposure(model: Model, rank: int) -> tuple[Array, Array]:
    """Return some numbers of gaps, and the most that a row with so many shows of a complete row's residual."""
    d = model.n_used
    lost = np.append(0, np.sort(unexplained(model, model.variances[:rank]))[-d:].cumsum())
    gaps = np.unique(np.linspace(0, d, 33).astype(int))
    return gaps, np.maximum(1 - lost[gaps] / (lost[-1] or 1) * d / (d - rank), 1 / (d - rank))


def _q_limits(model: Model, rank: int, spare: int, left: float, alpha: float, exposed: Array) -> Array:
    """Return the limits of Q for rows that show the `exposed` shares of a complete row's residual.

    Q is Σ λ·χ²₁ over the variances that are left out. A shifted χ² with the same three moments stands for it.
    """
    shares = model.variances[rank:] / left
    squares, cubes = float((shares**2).sum()), float((shares**3).sum())
    if not model.holds_all_variance:
        if model.tail:
            unit = model.total_variance / left
            more = model.tail[0] * unit**2, model.tail[1] * unit**3
        else:  # at worst, each is as large as the last that was kept
            rest = 1 - float(shares.sum())
            largest = min(rest, float(model.variances.min(initial=left)) / left)
            more = rest * largest, rest * largest**2
        squares, cubes = squares + more[0], cubes + more[1]
    # A sample spreads even equal variances apart, by this much on average.
    squares, cubes = squares - 1 / spare, cubes - 3 * squares / spare + 2 / spare**2
    squares = min(1.0, max(squares, 1 / (model.n_used - rank)))
    cubes = min(squares**1.5, max(cubes, squares**2))
    # The components were chosen to suit the rows of the fit. A new row lies further off, the more so the larger its T².
    growth = (rank + spare) / spare * (1 + (rank + 1) / (rank + spare))
    squares += (rank + 1) / spare**2 + squares / spare
    freedom = exposed * squares**3 / max(cubes, squares**2) ** 2
    deviation = (special.chdtri(freedom, alpha) - freedom) / np.sqrt(freedom)
    return left * growth * (exposed + np.sqrt(exposed * squares) * deviation)


def ranked_components(model: Model) -> int:
    """Returns how many components the ranking uses: all, or fewer if all of them would let no row stand out."""
    rank, totals = model.n_components, np.cumsum(model.ratios)
    if model.ratios.sum() >= 1 - NEGLIGIBLE_SHARE or rank >= model.n_used:
        rank = int(min(np.searchsorted(totals, RANKED_SHARE) + 1, np.searchsorted(totals, 1 - NEGLIGIBLE_SHARE)))
    return min(rank, model.n_components, model.n_samples // ROWS_PER_COMPONENT)


class Ranker:
    """Holds the results of a scoring pass, on disk if they are many, since a row is ranked against the whole set."""

    def __init__(self, model: Model, alpha: float) -> None:
        self.model, self.limits = model, Limits.of(model, ranked_components(model), alpha)
        self._file = SpooledTemporaryFile(8 * MIB)  # noqa: SIM115 (`replay` closes it)
        self._sizes: list[int] = []  # of each part, without its dropped rows
        # The level and the spread of a pixel's value, over all pictures.
        variance = model.total_variance / model.n_used * (1 if model.scale is None else np.mean(model.scale**2))
        self._level, self._spread = float(model.mean.mean()), math.sqrt(variance + model.mean.var()) or 1.0

    def add(self, scored: Scored, extra: Any = None) -> None:
        """Takes what `stream_scores` gives with "scaled" errors. Those must be of as many components as the scores."""
        arrays = {name: getattr(scored, name) for name in ("scores", "errors", "gaps")}
        on_host = {name: to_host(array) for name, array in arrays.items() if array is not None}
        kept = Scored(labels=scored.labels, probe=scored.probe, **on_host)
        pickle.dump((kept, extra), self._file)
        self._sizes.append(int(np.count_nonzero(~np.isnan(on_host["errors"]))))

    def replay(self) -> Iterator[tuple[Scored, Ranked, Any]]:
        """Yields each part again, on the host, with its ranking and its `extra`."""
        with self._file:
            if not self._sizes:
                return
            limits = self.limits
            ranking = Ranking(self._references(), sum(self._sizes), limits.alpha, (limits.t2, limits.q))
            for scored, extra in self._parts():
                yield scored, ranking.rank(self._traits(scored)), extra

    def _parts(self) -> Iterator[tuple[Scored, Any]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in self._sizes)

    def _references(self) -> Traits:
        """Returns rows at random, which are the same however the set was cut into parts."""
        total, start, found = sum(self._sizes), 0, []
        chosen = np.random.default_rng(0).choice(total, min(total, reference_count(total)), replace=False)
        ordered = np.sort(chosen)
        for size, (scored, _) in zip(self._sizes, self._parts(), strict=True):
            assert scored.errors is not None
            own = ordered[(start <= ordered) & (ordered < start + size)] - start
            found.append(self._traits(scored, np.flatnonzero(~np.isnan(scored.errors))[own]))
            start += size
        return Traits.joined(found)[np.searchsorted(ordered, chosen)]

    def _traits(self, scored: Scored, rows: Array | slice = slice(None)) -> Traits:
        assert scored.errors is not None
        scores, unit = unwhitened(self.model, scored.scores[rows]), self.model.total_variance or 1.0
        found, compared = self.limits.measure(scores, scored.errors[rows]), min(self.limits.rank, COMPARED_SCORES)
        rest = found.q + np.square(scores[:, compared : self.limits.rank]).sum(axis=1)
        traits = Traits(found.t2, found.q, scores[:, :compared] / math.sqrt(unit), rest / unit)
        if scored.probe is None:
            return traits
        pixels = np.nan_to_num((scored.probe[rows] - self._level) / self._spread).clip(-1e6, 1e6)
        return replace(traits, pixels=pixels.astype(SINGLE))


def unwhitened(model: Model, scores: Array) -> Array:
    """Returns leading scores in the data's own units, on the host."""
    return to_host(scores) * model.spreads[: scores.shape[1]]


def stream_diagnostics(
    job: Job, model: Model, limits: Limits, consume_scores: Callable[[Scored], None] | None = None
) -> Iterator[tuple[dict[str, Array], dict[str, Sequence[str]]]]:
    """Yields the COLUMNS and the labels of consecutive rows, after one pass that also feeds `consume_scores`."""
    ranker = Ranker(model, limits.alpha)

    def consume(scored: Scored) -> None:
        ranker.add(scored)
        if consume_scores:
            consume_scores(scored)

    stream_scores(job, model, consume, "scaled")
    for scored, ranked, _ in ranker.replay():
        found = limits.measure(unwhitened(model, scored.scores), scored.errors, scored.gaps)
        yield dict(zip(COLUMNS, (*found, ranked.anomaly, ranked.reasons()), strict=True)), scored.labels


def _label_keys(source: Source) -> dict[str, str]:
    """Returns the labels that a file of diagnostics has, each with its key in the batches of a `LocatedSource`."""
    schema = source.schema
    keys = {name: name for name in schema.label_names}
    for name, key in {"input": INPUT, **({} if schema.is_image or schema.grid else {"line": LINE})}.items():
        while name in keys:
            name = f"_{name}"
        keys[name] = key
    return {f"{name}_label" if name == "reason" else name: key for name, key in keys.items()}


def write_diagnostics(
    job: Job,
    model: Model,
    limits: Limits,
    path: Location,
    scores_path: Location | None = None,
    list_column: str | None = None,
) -> str:
    """Diagnoses a job of a `LocatedSource` in one pass, which can write the scores too. Returns a summary."""
    rows = outliers = strays = 0
    keys, numbers = _label_keys(job.source), ("t2", "q", "cos2", "outlier", "anomaly")
    types = job.source.schema.label_types
    with (
        open_rows(path, numbers, DOUBLE, [*keys], flags=["outlier"], label_types=types, last_labels=["reason"]) as file,
        scores_file(job.source, model, scores_path, list_column) if scores_path else nullcontext() as write_scores,
    ):
        for found, labels in stream_diagnostics(job, model, limits, write_scores):
            texts = {name: labels[key] for name, key in keys.items()} | {"reason": found["reason"].tolist()}
            file.write(np.column_stack([found[name] for name in numbers]), texts)
            rows += len(found["outlier"])
            outliers += int(found["outlier"].sum())
            strays += int((found["anomaly"] > 1).sum())
    passed = [f"{name} > {limit:.6g}" for name, limit in (("T²", limits.t2), ("Q", limits.q)) if limit < math.inf]
    return (
        f"Standing out from the others, with an anomaly above 1: {strays:,} of {rows:,} rows.\n"
        f"Outliers at alpha={limits.alpha:g}: {outliers:,} of {rows:,} rows ({' or '.join(passed) or 'no limits'})."
    )
