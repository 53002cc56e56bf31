"""gpu-pca fit"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import (
    FILE,
    checkpoint_flags,
    cluster_flags,
    colour_flag,
    count_or_share,
    diagnostics_flags,
    given_inputs,
    list_column_flag,
    machine_flags,
    read_flags,
    score_flags,
    split_flags,
    zca_flags,
)
from gpu_pca.cli.messages import printable
from gpu_pca.cli.transform import diagnose_rows

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location

# Without -k: this many, or all that smaller data has.
DEFAULT_COMPONENTS = 50


@click.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option(
    "-k",
    "--n-components",
    metavar="N|FRACTION",
    callback=count_or_share,
    help=f"How many components, or the share of the variance to keep. Default: up to {DEFAULT_COMPONENTS}.",
)
@click.option("-o", "--output", type=FILE, metavar="MODEL.npz", help="Save the model.")
@click.option("--scores", type=FILE, metavar="FILE", help="Write the scores: .npy, .csv or .parquet.")
@list_column_flag
@click.option("--report", type=FILE, metavar="FILE.html", help="Write one page of plots and tables.")
@colour_flag
@click.option("--json", "as_json", is_flag=True, help="Print the result and the run's record as JSON.")
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
@click.option("--update", type=FILE, metavar="MODEL", help="Add the inputs to this model's rows, with its options.")
@click.option("--scale", is_flag=True, help="Divide each column by its standard deviation.")
@click.option("--feature-weights", metavar="FILE", help="Then multiply each by its weight, from .npy, .nc or a table.")
@click.option("--center/--no-center", default=None, help="Subtract each column's mean (the default).")
@click.option("--whiten", is_flag=True, help="Give the scores unit variance.")
@zca_flags
@score_flags
@click.option("--keep-sums", is_flag=True, help="Keep the d×d sums in the model, so that merges and updates are exact.")
@click.option("--ddof", type=int, metavar="N", help="Variances divide by n - N. Default: 1.")
@click.option(
    "--solver",
    "svd_solver",
    type=click.Choice(["auto", "covariance_eigh", "gram_eigh", "randomized", "full", "arpack"]),
    default="auto",
)
@click.option("--tol", type=float, default=0.0, metavar="T", help="The randomized solver's residual. Default: 1e-5.")
@click.option("--iterated-power", type=int, metavar="N", help="The most passes that the randomized solver may take.")
@click.option("--n-oversamples", type=int, metavar="N", help="The randomized solver's extra vectors. Default: 10.")
@diagnostics_flags
@read_flags
@machine_flags
@cluster_flags
@checkpoint_flags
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
    as_json: bool,
    dry_run: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    """Find the principal components of files and folders, stacked in the order given."""
    import json
    from dataclasses import replace

    from gpu_pca.cli.printing import print_axis_hint, print_json, print_model, print_scale_hint
    from gpu_pca.core.earlier import options_for_update, with_bound_stated
    from gpu_pca.core.features import open_like
    from gpu_pca.core.fit import Fit, open_fit
    from gpu_pca.core.model_file import load_model, save_model
    from gpu_pca.core.options import AtMost
    from gpu_pca.core.transform import write_scores
    from gpu_pca.io.fetch.urls import locate, shown
    from gpu_pca.io.opening import open_inputs
    from gpu_pca.io.options import ReadOptions
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_list_column, check_rows_path
    from gpu_pca.io.transforms import LocatedSource
    from gpu_pca.report import check_report
    from gpu_pca.runtime.journal import check_apart
    from gpu_pca.runtime.progress import make_progress

    reading, options = split_flags(flags)
    given = given_inputs(inputs, reading)
    for path in filter(None, (scores, diagnostics)):
        check_rows_path(path)
    check_list_column(list_column, scores)
    if report:
        check_report(report)
        from gpu_pca.report.labels import colour_feature
        from gpu_pca.report.page import write_report
        from gpu_pca.report.row_summary import summarize_rows
    elif colour_by is not None:
        raise click.UsageError("--color-by colours the report, and none is asked for. Add --report FILE.html.")
    if options.checkpoint:
        check_apart(Path(options.checkpoint), map(locate, inputs))
    if earlier := load_model(update, with_sums=True) if update else None:
        stated = [name for name in ("center", "ddof", "missing", "normalize") if flags[name] is not None]
        options = options_for_update(earlier, options, stated)
        source = open_like(earlier.with_missing(options.missing), given, **reading)
    else:
        source = open_inputs(given, ReadOptions(gaps=options.missing != "error").overridden(reading))
    check_outputs([output, scores, report, diagnostics], [*source.access.files, *filter(None, [update])])
    if report:
        colour_feature(source, colour_by)  # refuses a wrong name before the fit
    if options.n_components is None:
        options = replace(options, n_components=AtMost(DEFAULT_COMPONENTS))
    progress = make_progress(not quiet and not dry_run)
    progress.say(printable(f"Reading {source.describe()}"))
    print_axis_hint(source)

    is_located = diagnostics or (report and source.schema.grid is None)
    with open_fit(LocatedSource(source) if is_located else source, options, progress) as job:
        later_reads = bool(scores or diagnostics) + bool(report and (diagnostics or not scores))
        work = Fit(job, later_reads=later_reads, update=earlier)
        if dry_run:
            plan = work.planner.choose()
            record = {"input": source.describe(), **plan.to_json()}
            lines = [source.describe(), *source.schema.notes, *job.backend.notes, plan.describe()]
            click.echo(json.dumps(record, indent=2) if as_json else printable("\n".join(lines)))
            return
        model = with_bound_stated(work.run())
        # The model first: it is the costly part, and must not be lost to a failure in what follows.
        if output:
            save_model(model, output)
        if diagnostics:
            diagnose_rows(job, model, alpha, diagnostics, scores, list_column)
            scores = None  # written in the same pass
        if report:
            summary = summarize_rows(job, model, scores, alpha, colour_by, list_column)
        elif scores:
            write_scores(job, model, scores, list_column)
    if report:  # drawn once the job has given back its memory
        write_report(report, model, summary, same_data=not update)
    if as_json:
        print_json(model, inputs=list(map(shown, inputs)), **job.record())
    else:
        print_model(model)
    print_scale_hint(model, source)
