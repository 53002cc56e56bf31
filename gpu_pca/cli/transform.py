"""gpu-pca transform"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import (
    FILE,
    cluster_flags,
    diagnostics_flags,
    given_inputs,
    list_column_flag,
    machine_flags,
    read_flags,
    split_flags,
)
from gpu_pca.cli.messages import printable, say, say_warning

if TYPE_CHECKING:
    from gpu_pca.core.job import Job
    from gpu_pca.core.model import Model
    from gpu_pca.io.fetch.urls import Location


@click.command()
@click.argument("model_path", metavar="MODEL", type=FILE)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("-o", "--output", type=FILE, metavar="FILE", help=".npy, .csv or .parquet.")
@list_column_flag
@diagnostics_flags
@read_flags
@machine_flags
@cluster_flags
@supervised
def transform(
    model_path: "Location",
    inputs: tuple[str, ...],
    output: "Location | None",
    list_column: str | None,
    diagnostics: "Location | None",
    alpha: float,
    **flags: Any,
) -> None:
    """Write the scores of new data, in input order. It is read as the fit read its own."""
    from gpu_pca.core.transform import write_scores
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_list_column, check_rows_path

    if not output and not diagnostics:
        raise click.UsageError("Missing option '-o' / '--output'. Give it, or --diagnostics, or both.")
    for path in filter(None, (output, diagnostics)):
        check_rows_path(path)
    check_list_column(list_column, output)
    with open_model_and_inputs(model_path, inputs, flags, located=bool(diagnostics)) as (model, job):
        check_outputs([output, diagnostics], [model_path, *job.source.access.files])
        if diagnostics:
            diagnose_rows(job, model, alpha, diagnostics, output, list_column)
        elif output:
            write_scores(job, model, output, list_column)


def diagnose_rows(
    job: "Job", model: "Model", alpha: float, path: "Location", scores: "Location | None", list_column: str | None
) -> None:
    from gpu_pca.core.diagnostics import Limits, write_diagnostics

    limits = Limits.of(model, alpha=alpha)
    say(write_diagnostics(job, model, limits, path, scores, list_column))
    if limits.warning:
        say_warning(limits.warning)


@contextmanager
def open_model_and_inputs(
    model_path: "Location",
    inputs: tuple[str, ...],
    flags: dict[str, Any],
    located: bool | None = False,  # None locates the rows unless they were cut from samples
    whole_images: bool = False,
    imputes: bool = False,
) -> Iterator[tuple["Model", "Job"]]:
    """A saved model, and a job that reads the inputs as the model read its own. Afterwards, lists what was left out."""
    from gpu_pca.cli.printing import skipped_lines
    from gpu_pca.core.features import open_like
    from gpu_pca.core.filling import for_imputing, gaps_lines
    from gpu_pca.core.model_file import load_model
    from gpu_pca.core.transform import open_scoring
    from gpu_pca.io.origins import LocatedSource
    from gpu_pca.runtime.progress import make_progress

    progress = make_progress(not flags.pop("quiet"))
    reading, options = split_flags(flags)
    model = load_model(model_path)
    model = model.with_missing(options.missing) if flags["missing"] else model
    model = for_imputing(model) if imputes else model
    source = open_like(model, given_inputs(inputs, reading), whole_images, **reading)
    progress.say(printable(f"Reading {source.describe()}"))
    located = source.schema.grid is None if located is None else located
    with open_scoring(model, LocatedSource(source) if located else source, options, progress) as job:
        yield model, job
        notes = dict.fromkeys([*source.schema.notes, *job.worker_notes])
        for line in (*notes, *skipped_lines(job.log.skipped), *gaps_lines(job.log.filled, job.log.dropped)):
            say(line)
