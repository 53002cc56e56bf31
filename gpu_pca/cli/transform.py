"""gpu-pca transform"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import (
    FILE,
    cluster_flags,
    count_or_share,
    diagnostics_flags,
    given_inputs,
    list_column_flag,
    machine_flags,
    read_flags,
    score_flags,
    split_flags,
)
from gpu_pca.cli.messages import printable, say, say_warning
from gpu_pca.errors import InputError

if TYPE_CHECKING:
    from gpu_pca.core.job import Job
    from gpu_pca.core.model import Model
    from gpu_pca.io.fetch.urls import Location

# The flags that change no output. A change in any other makes a folder's outputs stale.
_OF_THE_RUN = ("device", "memory_limit", "device_memory_limit", "scheduler", "workers", "files_from", "exclude_rows")


def _share(context: click.Context, flag: click.Parameter, text: str | None) -> slice | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]+)/([0-9]+)", text)) or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter(f"{text!r} is not one of so many shares, from 1/16 to 16/16 for example.")
    return slice(int(found[1]) - 1, None, int(found[2]))


@click.command()
@click.argument("model_path", metavar="MODEL", type=FILE)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option(
    "-o", "--output", "named", metavar="PATH", help=".npy, .csv or .parquet; or FOLDER/, for a file for each input."
)
@click.option(
    "--format",
    type=click.Choice(["npy", "csv", "parquet"], case_sensitive=False),
    help="The format of the files in FOLDER/. Default: npy for .npy inputs, else parquet.",
)
@click.option(
    "--share", metavar="I/N", callback=_share, help="Score only every Nth file into FOLDER/, from the Ith on."
)
@click.option(
    "-k", "--n-components", metavar="N|FRACTION", callback=count_or_share, help="Write only the leading components."
)
@score_flags
@list_column_flag
@diagnostics_flags
@read_flags
@machine_flags
@cluster_flags
@supervised
def transform(
    model_path: "Location",
    inputs: tuple[str, ...],
    named: str | None,
    format: str | None,
    share: slice | None,
    list_column: str | None,
    diagnostics: "Location | None",
    alpha: float,
    **flags: Any,
) -> None:
    """Write the scores of new data, in input order. It is read as the fit read its own."""
    from gpu_pca.core.transform import write_scores
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_list_column, check_rows_path

    output = FILE.convert(named, None, None) if named else None
    if named and output and (named.endswith(("/", os.sep)) or (isinstance(output, Path) and output.is_dir())):
        if diagnostics:
            raise click.UsageError("--diagnostics writes one file for all inputs. Run it without -o FOLDER/.")
        return score_files(model_path, inputs, output, format, share or slice(None), list_column, flags)
    if format or share:
        raise click.UsageError("--format and --share are for a folder of outputs. End its name in a slash: -o FOLDER/.")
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


def score_files(
    model_path: "Location",
    inputs: tuple[str, ...],
    folder: "Location",
    format: str | None,
    share: slice,
    list_column: str | None,
    flags: dict[str, Any],
) -> None:
    """Write a file of scores for each input file that has none, or one that is out of date."""
    from gpu_pca.cli.printing import skipped_lines
    from gpu_pca.core.filling import gaps_lines
    from gpu_pca.core.shards import ShardJob, check_names, job_identity, list_shards
    from gpu_pca.io.outputs.rows import check_list_column
    from gpu_pca.runtime.progress import make_progress

    progress = make_progress(not flags.pop("quiet"))
    reading, options = split_flags(flags)
    model = _as_flagged(model_path, flags)
    shards, notes = list_shards(given_inputs(inputs, reading), reading, format)
    check_names(shards, folder, model_path)
    for shard in shards:
        check_list_column(list_column, folder / shard.name)
    settings = {name: value for name, value in flags.items() if name not in _OF_THE_RUN}
    identity = job_identity(model_path, {**settings, "list_column": list_column})
    tally = ShardJob(model, reading, options, list_column, folder.absolute(), identity).run(shards[share], progress)
    for line in (*notes, *tally.notes, *skipped_lines(tally.skipped), *gaps_lines(tally.filled, tally.dropped)):
        say(line)
    progress.say(printable(f"Wrote {tally.written:,} of the files in {folder}; {tally.current:,} were up to date"))
    if tally.failures:
        count = f"{len(tally.failures):,} of {len(shards[share]):,} files could not be scored, and a rerun tries them:"
        raise InputError("\n".join([count, *tally.failures]))


def _as_flagged(path: "Location", flags: dict[str, Any]) -> "Model":
    """Load a model, with the changes that need no new fit."""
    from dataclasses import replace

    from gpu_pca.core.model_file import load_model

    model = load_model(path)
    if count := flags.get("n_components"):
        model = model.truncated(model.checked_count(count))
    given = {name: flags[name] for name in ("missing", "dtype", "normalize") if flags.get(name) is not None}
    return replace(model, parameters=model.parameters | given)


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
    from gpu_pca.core.transform import open_scoring
    from gpu_pca.io.transforms import LocatedSource
    from gpu_pca.runtime.progress import make_progress

    progress = make_progress(not flags.pop("quiet"))
    reading, options = split_flags(flags)
    model = _as_flagged(model_path, flags)
    model = for_imputing(model) if imputes else model
    source = open_like(model, given_inputs(inputs, reading), whole_images, **reading)
    progress.say(printable(f"Reading {source.describe()}"))
    located = source.schema.grid is None if located is None else located
    with open_scoring(model, LocatedSource(source) if located else source, options, progress) as job:
        yield model, job
        notes = dict.fromkeys([*source.schema.notes, *job.worker_notes])
        for line in (*notes, *skipped_lines(job.log.skipped), *gaps_lines(job.log.filled, job.log.dropped)):
            say(line)
