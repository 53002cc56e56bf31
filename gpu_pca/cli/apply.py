"""The commands that apply a saved model to data: transform, reconstruct, impute and report."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.flags import (
    FILE,
    Flagged,
    alpha_flag,
    cluster_flags,
    colour_flag,
    count_flag,
    diagnostics_flags,
    dry_run_flag,
    list_column_flag,
    machine_flags,
    option_flags,
    read_flags,
    score_flags,
    split_flags,
    zca_flags,
)
from gpu_pca.cli.terminal import Reply, say, say_warning, supervised, with_flags
from gpu_pca.core.options import OPTIONS

if TYPE_CHECKING:
    from gpu_pca.core.estimate import Estimate, Estimator, Outputs
    from gpu_pca.core.job import Job
    from gpu_pca.core.model import Model
    from gpu_pca.core.shards import Shard, ShardJob
    from gpu_pca.io.fetch.urls import Location

_ROW_SUFFIXES = (".npy", ".csv", ".parquet")

_model_argument = click.argument("model_path", metavar="MODEL", type=FILE)
_inputs_argument = click.argument("inputs", nargs=-1, metavar="INPUT...")


def _share(context: click.Context, flag: click.Parameter, text: str | None) -> slice | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]+)/([0-9]+)", text)) or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter(f"{text!r} is not one of so many shares, from 1/16 to 16/16 for example.")
    return slice(int(found[1]) - 1, None, int(found[2]))


@click.command()
@_model_argument
@_inputs_argument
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
@count_flag("Write only the leading components.")
@score_flags
@list_column_flag
@diagnostics_flags
@dry_run_flag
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
    dry_run: bool,
    **flags: Any,
) -> Reply:
    """Write the scores of new data, in input order. It is read as the fit read its own."""
    began = time.perf_counter()
    from gpu_pca.core.estimate import Outputs
    from gpu_pca.core.transform import write_scores
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_list_column, check_rows_path

    flagged = split_flags(flags, dry_run)
    output = FILE.convert(named, None, None) if named else None
    if named and output and (named.endswith(("/", os.sep)) or (isinstance(output, Path) and output.is_dir())):
        if diagnostics:
            raise click.UsageError("--diagnostics writes one file for all inputs. Run it without -o FOLDER/.")
        work, shards, notes = _shard_job(model_path, inputs, output, format, list_column, flagged)
        shards = shards[share or slice(None)]
        return _size_files(work, shards, began) if dry_run else _score_files(work, shards, notes, output, flagged)
    if format or share:
        raise click.UsageError("--format and --share are for a folder of outputs. End its name in a slash: -o FOLDER/.")
    if not output and not diagnostics:
        raise click.UsageError("Missing option '-o' / '--output'. Give it, or --diagnostics, or both.")
    for path in filter(None, (output, diagnostics)):
        check_rows_path(path)
    check_list_column(list_column, output)
    model = _load(model_path, flagged)
    with _scoring(model, inputs, flagged, located=bool(diagnostics)) as job:
        check_outputs([output, diagnostics], [model_path, *flagged.lists, *job.source.access.files])
        if dry_run:
            estimator = _estimator(job, model, Outputs(output, list_column, diagnostics), began)
            return dry_reply(job, estimator.estimate(), {})
        if diagnostics:
            diagnose_rows(job, model, alpha, diagnostics, output, list_column)
        elif output:
            write_scores(job, model, output, list_column)
    return _reply(job, model, output, diagnostics)


def _shard_job(
    model_path: "Location",
    inputs: tuple[str, ...],
    folder: "Location",
    format: str | None,
    list_column: str | None,
    flagged: Flagged,
) -> "tuple[ShardJob, list[Shard], list[str]]":
    """Return the job that scores files into a folder, those files, and notes on any that were passed over."""
    from gpu_pca.core.shards import ShardJob, check_names, job_identity, list_shards
    from gpu_pca.io.outputs.rows import check_list_column

    model = _load(model_path, flagged)
    shards, notes = list_shards(flagged.inputs(inputs), flagged.reading, format)
    check_names(shards, folder, model_path)
    for shard in shards:
        check_list_column(list_column, folder / shard.name)
    reading = {name: value for name, value in flagged.reading.items() if name not in ("files_from", "exclude_rows")}
    # A change in these settings, or in how the files are read, makes the outputs stale.
    settings = {name: value for name, value in flagged.stated.items() if OPTIONS[name].stored}
    identity = job_identity(model_path, {**settings, **reading, "list_column": list_column})
    return ShardJob(model, reading, flagged.options, list_column, folder.absolute(), identity), shards, notes


def _size_files(work: "ShardJob", shards: "list[Shard]", began: float) -> Reply:
    """Estimate the scoring of the files that are due, from the largest of them."""
    from gpu_pca.core.estimate import Estimate, Outputs
    from gpu_pca.io.tables.columns import EmptyTableError

    due = list(work.due(shards))
    record = {"due": len(due), "up_to_date": len(shards) - len(due)}
    count = f"{len(due):,} of {len(shards):,} files are to be scored."
    sizes = [shard.size for shard in due]
    at_once, work = work.shared_out(len(due))
    for size, largest in sorted(zip(sizes, due, strict=True), key=lambda pair: -pair[0]):
        with suppress(EmptyTableError), work.open(largest) as job:
            estimator = _estimator(job, work.model, Outputs(work.folder / largest.name, work.list_column), began)
            return dry_reply(job, estimator.estimate(None, len(due), sum(sizes) / size, at_once), record, count)
    return Reply(record | {"estimate": Estimate.of_start_up(began)._asdict()}, count)


def _score_files(
    work: "ShardJob", shards: "list[Shard]", notes: list[str], folder: "Location", flagged: Flagged
) -> Reply:
    """Write a file of scores for each input file that has none, or one that is out of date."""
    tally = work.run(shards, flagged.progress)
    left_out = _left_out([*notes, *tally.notes], tally.skipped, tally.filled, tally.dropped)
    flagged.progress.say(f"Wrote {tally.written:,} of the files in {folder}; {tally.current:,} were up to date")
    record = {"outputs": [str(folder)], "written": tally.written, "up_to_date": tally.current, **left_out}
    if not tally.failures:
        return Reply(record)
    count = f"{len(tally.failures):,} of {len(shards):,} files could not be scored, and a rerun tries them:"
    return Reply(record | {"failures": tally.failures}, error="\n".join([count, *tally.failures]), status=2)


@click.command()
@_model_argument
@_inputs_argument
@click.option(
    "-o", "--output", type=FILE, required=True, metavar="PATH", help="A new folder for images, or .npy, .csv, .parquet."
)
@click.option("--from-scores", metavar="FILE", help="Use these stored scores in place of any INPUT.")
@option_flags("normalize")
@zca_flags
@read_flags
@machine_flags
@cluster_flags
@supervised
def reconstruct(
    model_path: "Location", inputs: tuple[str, ...], output: "Location", from_scores: str | None, **flags: Any
) -> Reply:
    """Write the data as the model's components rebuild it, in the original units.

    Images become PNG or TIFF files under their own relative names. A table keeps its column names and labels, and an
    array its shape. Pixels and patches become whole images again; overlapping patches are averaged. With --zca, the
    whitened data is written instead. With --from-scores no data is needed, only what `transform` wrote of it.
    """
    from gpu_pca.core.reconstruct import stream_restored, stream_stored, write_images, write_rows
    from gpu_pca.core.stored_scores import RestoredSource, open_scores
    from gpu_pca.core.transform import open_scoring
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.images import check_folder
    from gpu_pca.io.outputs.rows import check_rows_path

    flagged, suffix = split_flags(flags), output.suffix.lower()
    if from_scores is not None and (inputs or flagged.lists or {"whiten", "client"} & flagged.stated.keys()):
        raise click.UsageError("--from-scores takes no INPUT, list of names, --zca, --workers or --scheduler.")
    if from_scores is None and "normalize" in flagged.stated:
        raise click.UsageError("--normalize and --no-normalize say how stored scores were written. Add --from-scores.")
    stored = _load(model_path, flagged)
    model = replace(stored, whiten=flagged.options.whiten)
    scoring: AbstractContextManager[Job]
    if from_scores is None:
        scoring, stream = (
            _scoring(model, inputs, flagged, whole_images=suffix not in _ROW_SUFFIXES[1:]),
            stream_restored,
        )
    else:
        scores = open_scores(stored, from_scores, **flagged.reading)
        flagged.progress.say(f"Reading {scores.describe()}")
        source = RestoredSource(scores, stored, suffix, are_plain=flags["normalize"] is False)
        model, stream = replace(source.model, whiten=False), stream_stored
        scoring = open_scoring(model, source, replace(flagged.options, device="cpu"), flagged.progress)
    with scoring as job:
        schema, files = job.source.schema, job.source.access.files
        are_pictures = schema.label_names[-2:] == ("y", "x") if schema.grid else schema.is_image
        if are_pictures and "file" in schema.label_names and suffix not in _ROW_SUFFIXES:
            check_folder(output, files)
            for name, given in write_images(job, model, output, stream):
                say(f"Wrote {name} as {given}, since its own name was taken or not safe.")
        else:
            check_rows_path(output)
            check_outputs([output], [model_path, *flagged.lists, *files])
            write_rows(job, model, output, stream)
    return _reply(job, model, output)


@click.command()
@_model_argument
@_inputs_argument
@click.option("-o", "--output", type=FILE, required=True, metavar="FILE", help=".npy, .csv or .parquet.")
@read_flags
@machine_flags
@cluster_flags
@supervised
def impute(model_path: "Location", inputs: tuple[str, ...], output: "Location", **flags: Any) -> Reply:
    """Write the data with its gaps filled from the model, and every other value as it is.

    A table keeps its column names and labels, and an array its shape.
    """
    from gpu_pca.core.filling import for_imputing
    from gpu_pca.core.reconstruct import write_imputed
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_rows_path

    check_rows_path(output)
    flagged = split_flags(flags)
    model = for_imputing(_load(model_path, flagged))
    with _scoring(model, inputs, flagged) as job:
        check_outputs([output], [model_path, *flagged.lists, *job.source.access.files])
        write_imputed(job, model, output)
    return _reply(job, model, output)


@click.command()
@_model_argument
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@click.option("-o", "--output", type=FILE, required=True, metavar="FILE.html", help="The page to write.")
@colour_flag
@alpha_flag
@read_flags
@machine_flags
@cluster_flags
@supervised
def report(
    model_path: "Location",
    inputs: tuple[str, ...],
    output: "Location",
    colour_by: str | None,
    alpha: float,
    **flags: Any,
) -> Reply:
    """Write one page that shows a model. With inputs, it shows their outliers and scores too."""
    from gpu_pca.io.outputs.atomic import check_output
    from gpu_pca.report import check_report

    has_inputs = bool(inputs or flags["files_from"])
    if colour_by is not None and not has_inputs:
        raise click.UsageError("--color-by colours the rows of an INPUT, and none is given. Name the data too.")
    check_report(output)
    check_output(output, [model_path])
    from gpu_pca.report.page import write_report
    from gpu_pca.report.row_summary import summarize_rows

    flagged = split_flags(flags)
    model = _load(model_path, flagged)
    if not has_inputs:
        write_report(output, model, None)
        return Reply({"outputs": [str(output)]})
    with _scoring(model, inputs, flagged, located=None) as job:
        check_output(output, job.source.access.files)
        summary = summarize_rows(job, model, None, alpha, colour_by)
    write_report(output, model, summary)
    return _reply(job, model, output)


def diagnose_rows(
    job: "Job", model: "Model", alpha: float, path: "Location", scores: "Location | None", list_column: str | None
) -> None:
    from gpu_pca.core.diagnostics import Limits, write_diagnostics

    limits = Limits.of(model, alpha=alpha)
    say(write_diagnostics(job, model, limits, path, scores, list_column))
    if limits.warning:
        say_warning(limits.warning)


def dry_reply(job: "Job", estimate: "Estimate", record: dict[str, Any], remark: str = "") -> Reply:
    source = job.given_source
    lines = [source.describe(), *source.schema.notes, *job.backend.notes, record.get("plan"), estimate, remark]
    text = "\n".join(map(with_flags, filter(None, lines)))
    return Reply({"input": source.describe(), **record, "estimate": estimate._asdict()}, text)


def _estimator(job: "Job", model: "Model", outputs: "Outputs", began: float) -> "Estimator":
    from gpu_pca.core.estimate import Estimator, ModelSize

    dtype = job.source.dtype
    has_gaps = model.missing != "error" and dtype.kind == "f"
    return Estimator(
        job, ModelSize(model.n_components, model.n_outputs, model.output_dtype(dtype), has_gaps), outputs, began
    )


def _load(path: "Location", flagged: Flagged) -> "Model":
    """Load a model, with the changes that need no new fit."""
    from gpu_pca.core.model import APPLIED
    from gpu_pca.core.model_file import load_model

    model = load_model(path)
    if count := flagged.options.n_components:
        model = model.truncated(model.checked_count(count))
    return model.applying({name: value for name, value in flagged.stated.items() if name in APPLIED})


@contextmanager
def _scoring(
    model: "Model", inputs: tuple[str, ...], flagged: Flagged, located: bool | None = False, whole_images: bool = False
) -> Iterator["Job"]:
    from gpu_pca.core.features import open_like
    from gpu_pca.core.transform import open_scoring

    source = open_like(model, flagged.inputs(inputs), whole_images, **flagged.reading)
    flagged.progress.say(f"Reading {source.describe()}")
    with open_scoring(model, source, flagged.options, flagged.progress, located) as job:
        yield job


def _reply(job: "Job", model: "Model", *outputs: "Location | None") -> Reply:
    source, log = job.given_source.original, job.log
    return Reply(
        {
            "input": source.describe(),
            "outputs": [str(path) for path in outputs if path],
            "n_components": model.n_components,
            **_left_out([*source.schema.notes, *job.worker_notes], log.skipped, log.filled, log.dropped),
            **job.record(),
        }
    )


def _left_out(notes: list[str], skipped: dict[str, str], filled: int, dropped: int) -> dict[str, Any]:
    """Say what was left out or filled in, and return the same for --json."""
    from gpu_pca.cli.printing import skipped_lines
    from gpu_pca.core.filling import gaps_lines

    notes = list(dict.fromkeys(notes))
    for line in (*notes, *skipped_lines(skipped), *gaps_lines(filled, dropped)):
        say(line)
    return {"notes": notes, "skipped": skipped, "filled": filled, "dropped_rows": dropped}
