"""The commands that make a model or show one: fit, merge and show."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.apply import diagnose_rows, dry_reply
from gpu_pca.cli.flags import (
    FILE,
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
from gpu_pca.cli.terminal import Reply, say, say_warning, supervised
from gpu_pca.core.options import AtMost
from gpu_pca.errors import printable

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location

# Without -k: this many, or all that smaller data has, of which the first few are printed.
DEFAULT_COMPONENTS = 50
PRINTED_COMPONENTS = 10

_output_flag = click.option("-o", "--output", type=FILE, metavar="MODEL.npz", help="Save the model.")


@click.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@count_flag(f"How many components, or the share of the variance to keep. Default: up to {DEFAULT_COMPONENTS}.")
@_output_flag
@click.option("--scores", type=FILE, metavar="FILE", help="Write the scores: .npy, .csv or .parquet.")
@list_column_flag
@click.option("--report", type=FILE, metavar="FILE.html", help="Write one page of plots and tables.")
@colour_flag
@dry_run_flag
@click.option("--update", type=FILE, metavar="MODEL", help="Add the inputs to this model's rows, with its options.")
@option_flags("scale", "feature_weights", "center", "whiten")
@zca_flags
@score_flags
@option_flags("keep_sums", "ddof", "svd_solver", "tol", "iterated_power", "n_oversamples")
@diagnostics_flags
@read_flags
@machine_flags
@cluster_flags
@option_flags("checkpoint", "checkpoint_every")
@supervised
def fit(
    inputs: tuple[str, ...],
    output: "Location | None",
    update: "Location | None",
    scores: "Location | None",
    list_column: str | None,
    report: "Location | None",
    colour_by: str | None,
    diagnostics: "Location | None",
    alpha: float,
    dry_run: bool,
    **flags: Any,
) -> Reply:
    """Find the principal components of files and folders, stacked in the order given."""
    began = time.perf_counter()
    from gpu_pca.cli.printing import axis_hint, model_record, model_text, scale_hint, sizes_line, sizes_of
    from gpu_pca.core.accumulator import Accumulator, options_for_update, with_bound_stated
    from gpu_pca.core.estimate import Estimator, ModelSize, Outputs
    from gpu_pca.core.fit import Fit
    from gpu_pca.core.model_file import load_model, save_model
    from gpu_pca.core.transform import write_scores
    from gpu_pca.io.fetch.urls import locate, shown
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_list_column, check_rows_path
    from gpu_pca.report import check_report
    from gpu_pca.runtime.journal import check_apart

    flagged = split_flags(flags, dry_run)
    options, progress, given = flagged.options, flagged.progress, flagged.inputs(inputs)
    for path in filter(None, (scores, diagnostics)):
        check_rows_path(path)
    check_list_column(list_column, scores)
    if report:
        check_report(report)
        from gpu_pca.report.page import write_report
        from gpu_pca.report.row_summary import colour_feature, summarize_rows
    elif colour_by is not None:
        raise click.UsageError("--color-by colours the report, and none is asked for. Add --report FILE.html.")
    if options.checkpoint:
        check_apart(Path(options.checkpoint).expanduser(), map(locate, inputs))
    earlier = None
    if update:
        model = load_model(update, with_sums=True)
        options, earlier = options_for_update(model, options, flagged.stated), Accumulator.of(model)
    if options.n_components is None:
        options = replace(options, n_components=AtMost(DEFAULT_COMPONENTS))
    outputs = Outputs(scores, list_column, diagnostics, report)
    work = Fit(given, options, progress, later_reads=outputs.passes, earlier=earlier, reading=flagged.reading)
    source = work.source
    weights = flags["feature_weights"] and locate(flags["feature_weights"])
    check_outputs(
        [output, scores, report, diagnostics], [*source.access.files, *flagged.lists, *filter(None, [update, weights])]
    )
    if report:
        colour_feature(source, colour_by)  # refuses a wrong name before the fit
    progress.say(f"Reading {source.describe()}")
    if hint := axis_hint(source):
        say(hint)
    if diagnostics or (report and source.schema.grid is None):
        work.locate_rows()

    with work:
        job = work.job
        estimator = Estimator(job, ModelSize.planned(work.planner, bool(output)), outputs, began)
        if dry_run:
            plan = work.planner.choose()
            estimate = estimator.estimate(plan)
            guess = f"It is for {estimator.result.n_components} components, since only the fit can tell their number."
            record = plan.to_json(estimate.peak_memory)
            return dry_reply(job, estimate, record, guess if options.share else "")
        model = with_bound_stated(work.run(estimator.peak_memory))
        # The model first: it is the costly part, and must not be lost to a failure in what follows.
        if output:
            save_model(model, output)
        if diagnostics:
            diagnose_rows(job, model, alpha, diagnostics, scores, list_column)
        if report:
            summary = summarize_rows(job, model, None if diagnostics else scores, alpha, colour_by, list_column)
        elif scores and not diagnostics:
            write_scores(job, model, scores, list_column)
    if report:  # drawn once the job has given back its memory
        write_report(report, model, summary, same_data=not update)
    sizes = sizes_of(source, model, model.n_samples - (earlier.n_samples if earlier else 0), output, scores)
    progress.say(sizes_line(sizes))
    return Reply(
        model_record(model, inputs=list(map(shown, inputs)), sizes=sizes, **job.record()),
        model_text(model, None if "n_components" in flagged.stated else PRINTED_COMPONENTS),
        scale_hint(model, source),
    )


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", type=FILE)
@count_flag("How many components, or the share of the variance to keep. Default: as for the shards.")
@_output_flag
@click.option("--keep-sums/--no-keep-sums", default=True, help="Keep the sums if every shard has them (the default).")
@machine_flags
@supervised
def merge(models: "tuple[Location, ...]", output: "Location | None", keep_sums: bool, **flags: Any) -> Reply:
    """Make one model from the models of shards. It equals one fit if they were fitted with --keep-sums."""
    from gpu_pca.cli.printing import model_record, model_text
    from gpu_pca.core.merging import ShardModel, merge_shards
    from gpu_pca.core.model_file import load_model, save_model
    from gpu_pca.io.outputs.atomic import check_outputs

    check_outputs([output], models)
    flagged = split_flags(flags)
    shards = [ShardModel(printable(str(path)), partial(load_model, path)) for path in models]
    model = merge_shards(shards, flagged.options, flagged.progress, keep_sums)
    if output:
        save_model(model, output)
    return Reply(model_record(model, inputs=list(map(str, models))), model_text(model))


@click.command()
@click.argument("model_path", metavar="MODEL", type=FILE)
@supervised
def show(model_path: "Location") -> Reply:
    """Print what a saved model holds and how it was fitted."""
    from gpu_pca.cli.printing import model_record, model_text
    from gpu_pca.core.model_file import load_model

    model = load_model(model_path)
    for warning in model.report.warnings:
        say_warning(warning)
    return Reply(model_record(model), model_text(model))
