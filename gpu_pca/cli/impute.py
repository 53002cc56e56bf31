"""gpu-pca impute"""

from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import FILE, cluster_flags, machine_flags, read_flags
from gpu_pca.cli.transform import open_model_and_inputs

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location


@click.command()
@click.argument("model_path", metavar="MODEL", type=FILE)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("-o", "--output", type=FILE, required=True, metavar="FILE", help=".npy, .csv or .parquet.")
@read_flags
@machine_flags
@cluster_flags
@supervised
def impute(model_path: "Location", inputs: tuple[str, ...], output: "Location", **flags: Any) -> None:
    """Write the data with its gaps filled from the model, and every other value as it is.

    A table keeps its column names and labels, and an array its shape.
    """
    from gpu_pca.core.reconstruct import write_imputed
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.rows import check_rows_path

    check_rows_path(output)
    with open_model_and_inputs(model_path, inputs, flags, imputes=True) as (model, job):
        check_outputs([output], [model_path, *job.source.access.files])
        write_imputed(job, model, output)
