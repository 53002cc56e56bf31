"""Joining a fit to its checkpoints. Each function does nothing for a job that has none."""

import hashlib
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.model_file import load_model
from gpu_pca.errors import AccuracyWarning, InputError, advice
from gpu_pca.planner.passes import reading_schedule
from gpu_pca.planner.plan import Plan
from gpu_pca.planner.planner import Planner
from gpu_pca.reductions.base import RowHashPass
from gpu_pca.runtime.checkpoints import AttemptRecord, SavedPass
from gpu_pca.runtime.journal import check_apart, identify
from gpu_pca.solvers import SOLVERS


def recover(job: Job, sample_weight: Any, updated: str | None = None) -> Model | None:
    """Take the checkpoint folder for the rest of the job. Returns the result if an earlier run had finished.

    `updated` is the mark of a model that the fit adds to.
    """
    if job.options.checkpoint is None:
        return None
    folder, source = Path(job.options.checkpoint).expanduser().absolute(), job.given_source
    check_apart(folder, source.access.files)
    settings = job.options.settings() | ({"the model that is updated": updated} if updated else {})
    if job.options.feature_weights:
        settings["feature_weights"] = repr(job.options.feature_weights)
    journal = job.open_journal(folder, identify(source, settings, sample_weight))
    if finished := journal.recover(None if source.access.identifiable else _digest_of_rows(job)):
        with suppress(InputError):
            return _recovered(load_model(finished, with_sums=True), job)
        job.progress.warn(f"{finished} is damaged, so the fit starts again.")
        journal.start_afresh()
    return None


def resumed_plan(job: Job, planner: Planner) -> Plan | None:
    """Saved sums hold for their own solver and precision, with any blocks and on any device."""
    if not (saved := job.journal and job.journal.unfinished):
        return None
    if (solver := SOLVERS.get(saved.attempt.solver)) is None:
        cause = f"this gpu-pca has no solver {saved.attempt.solver!r}. Upgrade it"
    elif isinstance(plan := planner.plan_for(solver, saved.attempt.double), Plan):
        return replace(plan, reason="the checkpoint was made with it")
    else:
        cause = f"its solver, {solver.name}, " + plan.message
    raise InputError(
        advice("The checkpoint cannot be resumed here: {}. Or delete the checkpoint folder to start again.", cause)
    )


def rewound_plan(job: Job, planner: Planner) -> Plan | None:
    """After a failed attempt: a plan that goes on from the work done so far, if such a plan fits."""
    if job.journal is None:
        return None
    job.journal.rewind()
    try:
        return resumed_plan(job, planner)
    except InputError:
        job.journal.take_unfinished()
        return None


def begin_attempt(job: Job, plan: Plan, notes: list[str], warned: list[str]) -> None:
    """Have checkpoints record this attempt. If it takes up an earlier one, what that had to report carries over."""
    if job.journal is None:
        return
    if saved := job.journal.unfinished:
        job.log.count = saved.passes_before
        job.log.skipped.update(saved.attempt.skipped)
        notes += [*saved.attempt.notes, _announce(job, _position(job, plan, saved))]
        warned += saved.attempt.warnings
    job.journal.begin(AttemptRecord(plan.solver.title, plan.double, notes, warned, job.log.skipped), plan.copy_bytes)


def _digest_of_rows(job: Job) -> str:
    """One read of a source whose description does not identify its values."""
    digest = hashlib.sha256()
    job.runner(reading_schedule(job.source, job.machine)).stream(RowHashPass(), digest.update)
    return f"SHA-256 {digest.hexdigest()[:32]}"


def _recovered(model: Model, job: Job) -> Model:
    note = _announce(job, "after the fit, which an earlier run had finished")
    for warning in model.report.warnings:
        warnings.warn(warning, AccuracyWarning, stacklevel=6)
    return replace(model, report=replace(model.report, notes=[*model.report.notes, note]))


def _announce(job: Job, position: str) -> str:
    """Returns the note for the report."""
    job.progress.say(f"Checkpoint {job.options.checkpoint}: resuming {position}")
    return f"Took up a checkpoint, resuming {position}."


def _position(job: Job, plan: Plan, saved: SavedPass) -> str:
    number, done, source = saved.passes_before + 1, saved.position.done, job.source
    if saved.position.complete:
        return f"after pass {number}"
    if plan.cost.by_columns:
        return f"pass {number} at column {done:,} of {source.n_features:,}"
    return f"pass {number} at row {done:,} of {'about ' if source.n_rows is None else ''}{source.estimated_rows:,}"
