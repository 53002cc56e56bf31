"""gpu-pca report"""

from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import FILE, alpha_flag, cluster_flags, colour_flag, machine_flags, read_flags
from gpu_pca.cli.transform import open_model_and_inputs

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location


@click.command()
@click.argument("model_path", metavar="MODEL", type=FILE)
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
) -> None:
    """Write one page that shows a model. With inputs, it shows their outliers and scores too."""
    from gpu_pca.core.model_file import load_model
    from gpu_pca.io.outputs.atomic import check_output
    from gpu_pca.report import check_report

    has_inputs = bool(inputs or flags["files_from"])
    if colour_by is not None and not has_inputs:
        raise click.UsageError("--color-by colours the rows of an INPUT, and none is given. Name the data too.")
    check_report(output)
    check_output(output, [model_path])
    from gpu_pca.report.page import write_report
    from gpu_pca.report.row_summary import summarize_rows

    if has_inputs:
        with open_model_and_inputs(model_path, inputs, flags, located=None) as (model, job):
            check_output(output, job.source.access.files)
            summary = summarize_rows(job, model, None, alpha, colour_by)
        write_report(output, model, summary)
    else:
        write_report(output, load_model(model_path), None)
