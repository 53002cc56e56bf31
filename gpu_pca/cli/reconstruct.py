"""gpu-pca reconstruct"""

from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import FILE, cluster_flags, machine_flags, read_flags, zca_flags
from gpu_pca.cli.messages import say
from gpu_pca.cli.transform import open_model_and_inputs

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location

_ROW_SUFFIXES = (".npy", ".csv", ".parquet")


@click.command()
@click.argument("model_path", metavar="MODEL", type=FILE)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option(
    "-o", "--output", type=FILE, required=True, metavar="PATH", help="A new folder for images, or .npy, .csv, .parquet."
)
@zca_flags
@read_flags
@machine_flags
@cluster_flags
@supervised
def reconstruct(
    model_path: "Location",
    inputs: tuple[str, ...],
    output: "Location",
    zca: bool,
    whiten_epsilon: float | None,
    **flags: Any,
) -> None:
    """Write the data as the model's components rebuild it, in the original units.

    Images become PNG or TIFF files under their own relative names. A table keeps its column names and labels, and an
    array its shape. Pixels and patches become whole images again; overlapping patches are averaged. With --zca, the
    whitened data is written instead.
    """
    from dataclasses import replace

    from gpu_pca.core.options import Options
    from gpu_pca.core.reconstruct import write_restored_images, write_restored_rows
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.io.outputs.images import check_folder
    from gpu_pca.io.outputs.rows import check_rows_path

    if whiten_epsilon is not None and not zca:
        raise click.UsageError("--whiten-epsilon is for whitening. Add --zca.")
    Options.checked(whiten_epsilon=whiten_epsilon or 0)
    is_table = output.suffix.lower() in _ROW_SUFFIXES[1:]
    with open_model_and_inputs(model_path, inputs, flags, whole_images=not is_table) as (model, job):
        epsilon = {} if whiten_epsilon is None else {"whiten_epsilon": whiten_epsilon}
        model = replace(model, whiten="zca" if zca else False, parameters=model.parameters | epsilon)
        source = job.source
        are_pictures = source.schema.label_names[-2:] == ("y", "x") if source.schema.grid else source.schema.is_image
        if are_pictures and "file" in source.schema.label_names and output.suffix.lower() not in _ROW_SUFFIXES:
            check_folder(output, source.access.files)
            for name, given in write_restored_images(job, model, output):
                say(f"Wrote {name} as {given}, since its own name was taken or not safe.")
        else:
            check_rows_path(output)
            check_outputs([output], [model_path, *source.access.files])
            write_restored_rows(job, model, output)
