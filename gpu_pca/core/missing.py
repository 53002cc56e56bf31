"""A fit of data with missing values: a pass that finds them, then the solver, once or in rounds, on filled rows."""

from dataclasses import replace

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_DOUBLE, EPS_SINGLE, Array, to_host
from gpu_pca.core.filling import counted, most_gaps, with_deficits
from gpu_pca.core.finalize import fix_signs
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.errors import InputError, Message, Setting, advice
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import MappedSource
from gpu_pca.linalg.orthonormal import complete
from gpu_pca.planner.passes import scoring_schedule
from gpu_pca.planner.plan import Plan
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.gaps import CoefficientsPass, Filling, GapsPass, GapStatistics
from gpu_pca.reductions.scores import Projection, ScoresPass
from gpu_pca.runtime.runner import FilledRunner, Runner, take_saved
from gpu_pca.solvers.base import Attempt, Need, Solution
from gpu_pca.solvers.completion import (
    LARGE_ROWS,
    LEAST_FREEDOM,
    MAX_DEPTH,
    MAX_ROUNDS,
    PLAIN_ROUNDS,
    SLOW_STEPS,
    TOLERANCE,
    Completion,
    Counts,
    LowRank,
    completion_bytes,
    without_mean_filling,
)

_COLUMNS_NAMED = 5


class GappyFit:
    """It lasts through a fit's attempts, so a new plan goes on from the round that the last one reached."""

    found: GapStatistics

    def __init__(self, job: Job, is_update: bool) -> None:
        self.is_update = is_update
        self.job, self.options, self.d = job, job.options, job.source.n_features
        self.mode, wanted = self.options.missing, self.options.n_components
        self.completion: Completion | None = None
        self.filling: Filling | None = None  # of the latest round
        self.k = min(wanted, self.d) if self.mode == "impute" and isinstance(wanted, int) else 0
        room = job.machine.usable_memory // 4
        self.depth = next((n for n in range(MAX_DEPTH, 0, -1) if completion_bytes(self.k, self.d, n) <= room), 0)
        if self.k and self.k < self.d:
            job.reserve(0 if job.cluster else completion_bytes(self.k, self.d, self.depth))

    def solve(self, plan: Plan, attempt: Attempt, source: Source) -> Solution | Need:
        assert isinstance(attempt.passes, Runner)
        if saved := take_saved(attempt.passes):
            self.found = GapStatistics.from_stored(saved)
            self.completion = Completion.from_stored(saved, self.d) if "rounds" in saved else None
        elif not hasattr(self, "found"):
            runner, work = self._by_rows(plan, source), GapsPass(most_gaps(self.mode, self.d))
            with self.job.backend.activate():
                self.found = map_arrays(runner.reduce(work), to_host)
        self._check()
        if self.mode != "impute" or not self.n_filled or not self.k:
            return self._fit_filled(plan, attempt, source)
        return self._complete(plan, attempt, source)

    @property
    def unused(self) -> Array:
        """A mask of the columns that are dropped."""
        found = self.found
        if self.mode == "drop-rows":
            return np.zeros(self.d, bool)
        return found.gaps > found.dropped_rows if self.mode == "drop-columns" else found.gaps == found.rows

    @property
    def n_filled(self) -> int:
        return 0 if self.mode == "drop-rows" else int((self.found.gaps - self.found.dropped_rows)[~self.unused].sum())

    @property
    def counts(self) -> Counts:
        found, used = self.found, ~self.unused
        filled = float((found.kept_weight - found.weights[used]).sum()) if self.n_filled else 0.0
        return Counts(found.kept_weight, int(used.sum()), filled, self.options.center)

    def recorded(self, model: Model) -> Model:
        """The model, with what was dropped and filled."""
        unused, found, report = self.unused, self.found, model.report
        means = None if self.options.center else found.means * ~unused
        if unused.any():
            model = _without_columns(model, unused)
        omissions = tuple(self._omissions())
        notes = [*report.notes, *omissions, *self._fillings()]
        missing = {
            "values": int(found.gaps.sum()),
            "filled": self.n_filled,
            "dropped_rows": found.dropped_rows,
            "dropped_columns": int(unused.sum()),
        }
        model = replace(
            model,
            dropped_columns=unused if unused.any() else None,
            column_means=means,
            filled_weight=self.counts.filled,
            report=replace(model.report, missing=missing, notes=notes, omissions=omissions),
        )
        if not self.n_filled or not model.total_variance:
            return model
        return with_deficits(model, np.where(unused, 1, found.weights / found.kept_weight), bool(self.completion))

    def _complete(self, plan: Plan, attempt: Attempt, source: Source) -> Solution | Need:
        tolerance, cap = self.options.tol or TOLERANCE, self.options.iterated_power
        most_rounds = MAX_ROUNDS if isinstance(cap, str) else cap
        while True:
            result = self._fit_filled(plan, attempt, source)
            if isinstance(result, Need):
                return result
            fitted, rounding = self._low_rank(result)
            if self.completion is None:
                self.completion, change = Completion.start(fitted), np.inf
            else:
                change = self._advance(fitted.turned_to(self.completion.model), rounding, tolerance, plan, source)
                self.job.progress.say(f"Round {self.completion.rounds} of imputing changed the model by {change:.1e}")
            if change <= tolerance or self.completion.rounds >= most_rounds:
                break
            attempt.warnings.clear()  # they were about a model that is being replaced
            del result
        if (freedom := self.counts.freedom(self.k)) < LEAST_FREEDOM:
            attempt.warnings.append(
                f"The values that are there are {'too few' if freedom <= 0 else 'barely enough'} to determine "
                f"{self.k} components, so the filled values may follow noise. " + self._fewer()
            )
        if change > tolerance:
            attempt.warnings.append(
                f"Imputing has not converged after {counted(self.completion.rounds, 'round')} (the last changed the "
                f"model by {change:.1e}; the tolerance is {tolerance:g}). "
                + advice("Raise {iterated_power} or {tol}, or ask for fewer components.")
            )
        return replace(result, converged=result.converged and change <= tolerance)

    def _advance(self, fitted: LowRank, rounding: float, tolerance: float, plan: Plan, source: Source) -> float:
        """Move on from a round's fit, and return the largest of the steps that it calls for."""
        before = self.completion
        assert before is not None
        change = fitted.distance(before.model, rounding)
        if before.regresses or change <= tolerance or before.rounds >= PLAIN_ROUNDS:
            double = before.regresses or self.options.precision == "double"
            if work := fitted.regression(self._mean_filling, double, self.counts):
                with self.job.backend.activate():
                    sums = to_host(self._by_rows(plan, source).reduce_aside(work).value)
                regressed = fitted.regressed(work, sums)
                change = max(change, regressed.distance(fitted, rounding))
                if change > tolerance:
                    fitted, before = regressed, before if before.regresses else before.regressing()
        self.completion = before.after(fitted, self.depth)
        # Where the rounds creep, the extrapolation reaches much further than the last of them.
        change = max(change, self.completion.model.distance(before.model, rounding))
        return SLOW_STEPS * change if before.regresses else change

    @property
    def _mean_filling(self) -> Filling:
        unused, most = self.unused, most_gaps(self.mode, self.counts.columns)
        return Filling(self.found.means * ~unused, most, unused if unused.any() else None)

    def _fit_filled(self, plan: Plan, attempt: Attempt, source: Source) -> Solution | Need:
        job, found, completion = self.job, self.found, self.completion
        filling = self._mean_filling
        state, start, coefficients = found.stored(), None, None
        if completion:
            double, is_large = self.options.precision == "double", found.rows >= LARGE_ROWS and not self.options.tol
            filling, state = completion.model.filling(filling, double, is_large), state | completion.stored()
            start = completion.model.factors
        self.filling = filling if found.gaps.any() else None
        if plan.cost.by_columns and filling.basis is not None:
            parts: list[Array] = []
            self._by_rows(plan, source).stream(CoefficientsPass(filling), lambda part: parts.append(to_host(part)))
            coefficients = np.concatenate(parts)
        kept = MappedSource(source, transparent=True)
        kept.amend(n_rows=found.rows - found.dropped_rows)
        if source.schema.weights is not None and plan.cost.by_columns:
            kept.amend(weights=np.delete(source.schema.weights[source.schema.weights > 0], found.dropped_at))
        runner = job.runner(plan.schedule, source, "" if self.k else plan.passes_text())
        dropped_at = found.dropped_at if plan.cost.by_columns else None
        passes = FilledRunner(runner, kept, state, self.filling, dropped_at, coefficients)
        weight = attempt.weight and found.kept_weight
        with job.backend.activate():
            return plan.solver.solve(replace(attempt, passes=passes, weight=weight, start=start))

    def _by_rows(self, plan: Plan, source: Source) -> Runner:
        schedule = plan.schedule
        if plan.cost.by_columns:
            nothing = np.broadcast_to(0.0, (self.k, self.d))
            like = ScoresPass(Projection(nothing, nothing, None, DOUBLE), filling=Filling(nothing, 0, basis=nothing))
            schedule = scoring_schedule(self.job.source, self.job.machine, like)
        return self.job.runner(schedule, source)

    def _low_rank(self, result: Solution) -> tuple[LowRank, float]:
        """Return the model that fills gaps, and the variance that is lost in rounding."""
        columns, known, variances = result.columns, len(result.values), np.zeros(self.k)
        variances[:known], total = result.values / columns.divisor, columns.trace / columns.divisor
        with self.job.backend.activate():
            components = to_host(result.components)
        counts, left = self.counts, total - variances.sum()
        if self.completion is None and self.options.center and columns.diagonal is not None:
            share = counts.filled / (counts.rows * counts.columns)
            variances, left = without_mean_filling(components, variances, columns.diagonal / columns.divisor, share)
        noise = counts.noise(self.k, max(0.0, left))
        mean = columns.mean if self.options.center else np.zeros(self.d)
        varies = None if columns.diagonal is None else columns.diagonal > 0
        rounding = total * (100 * EPS_DOUBLE if result.precision == "double" else EPS_SINGLE / self.d)
        return LowRank.of(components, variances, mean, columns.scale, varies, noise), rounding

    def _check(self) -> None:
        found, name, counts, wanted = self.found, self.job.source.name, self.counts, self.options.n_components
        if not found.gaps.any():
            return
        kept_rows = found.rows - found.dropped_rows
        fill = advice('Fill the gaps with {missing="mean"} or {missing="impute"}.')
        if self.mode == "drop-rows" and max(kept_rows, counts.rows) < 2 - self.is_update:
            worst = int(found.gaps.argmax())
            raise InputError(
                f"Only {kept_rows} of the {found.rows:,} rows of {name} are complete. The column with the most gaps is "
                f"{self._names([worst])}, with {found.gaps[worst]:,}. Leave it out, or drop every such column with "
                + advice('{missing="drop-columns"}. Or: {}', fill)
            )
        if not kept_rows:
            raise InputError(f"Every value of {name} is missing. Check how it was written.")
        if self.is_update and (self.n_filled or counts.columns < self.d):
            raise InputError(
                f"{name} has gaps, and an update cannot fill them or drop their columns as a fit of all the rows "
                + advice('would. Use {missing="drop-rows"}, fill them first with `gpu-pca impute`, ')
                + "or fit all the rows again."
            )
        if not counts.columns:
            raise InputError(f"Every column of {name} has a gap, so dropping them leaves nothing. " + fill)
        if type(wanted) is int and wanted > counts.columns:
            raise InputError(
                Message(Setting("n_components", wanted))
                + f" is too large for the {counted(counts.columns, 'column')} that are not "
                f"dropped. Ask for at most {counts.columns}."
            )
        if self.mode == "impute" and self.n_filled and not (isinstance(wanted, int) and wanted < counts.rank):
            raise InputError(
                advice(
                    '{missing="impute"} needs a number of components below {} ({n_components}), ', f"{counts.rank:,}"
                )
                + "since that many would fit any filling of the gaps. "
                + self._fewer()
            )

    def _fewer(self) -> str:
        most = next((k for k in range(self.counts.rank - 1, 0, -1) if self.counts.freedom(k) >= LEAST_FREEDOM), 0)
        return f"Ask for at most {most:,}." if most else advice('Use {missing="mean"}.')

    def _omissions(self) -> list[str]:
        found, unused, notes = self.found, np.flatnonzero(self.unused).tolist(), []
        if found.dropped_rows:
            why = "missing values" if self.mode == "drop-rows" else "no values"
            notes.append(f"Dropped {found.dropped_rows:,} of {found.rows:,} rows, for {why}.")
        if unused:
            why = "missing values" if self.mode == "drop-columns" else "no values"
            notes.append(f"Dropped {len(unused):,} of {self.d:,} columns, for {why}: {self._names(unused)}.")
        return notes

    def _fillings(self) -> list[str]:
        found, notes = self.found, []
        if self.n_filled:
            share = self.n_filled / ((found.rows - found.dropped_rows) * self.counts.columns)
            how = "with the columns' means"
            if self.completion:
                how = f"from the components, in {counted(self.completion.rounds, 'round')}"
            notes.append(f"Filled {counted(self.n_filled, 'missing value')} ({100 * share:.3g}% of all) {how}.")
        return notes

    def _names(self, columns: list[int]) -> str:
        names = self.job.source.schema.feature_names
        named = ", ".join(repr(names[column]) if names else f"X[:, {column}]" for column in columns[:_COLUMNS_NAMED])
        return named + (", …" if len(columns) > _COLUMNS_NAMED else "")


def _without_columns(model: Model, unused: Array) -> Model:
    """Their loadings are exactly 0, in the arbitrary components of no variance too."""
    if model.n_components > (most := int((~unused).sum())):
        asked = model.parameters["n_components"]
        model = model.truncated(most)
        model.parameters["n_components"] = asked and most
    model.components[:, unused] = 0
    if (known := int(np.count_nonzero(model.variances))) < model.n_components:
        used = model.components[:, ~unused]
        complete(used, known)
        fix_signs(used[known:])
        model.components[:, ~unused] = used
    return model
