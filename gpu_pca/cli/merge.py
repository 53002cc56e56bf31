"""gpu-pca merge"""

from typing import TYPE_CHECKING, Any

import click

from gpu_pca.cli.exits import supervised
from gpu_pca.cli.flags import FILE, count_or_share, machine_flags, split_flags

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", type=FILE)
@click.option(
    "-k",
    "--n-components",
    metavar="N|FRACTION",
    callback=count_or_share,
    help="How many components, or the share of the variance to keep. Default: as for the shards.",
)
@click.option("-o", "--output", type=FILE, metavar="MODEL.npz", help="Save the model.")
@click.option("--keep-sums/--no-keep-sums", default=True, help="Keep the sums if every shard has them (the default).")
@click.option("--json", "as_json", is_flag=True, help="Print the result and the run's record as JSON.")
@machine_flags
@supervised
def merge(
    models: "tuple[Location, ...]", output: "Location | None", keep_sums: bool, as_json: bool, quiet: bool, **flags: Any
) -> None:
    """Make one model from the models of shards. It equals one fit if they were fitted with --keep-sums."""
    from functools import partial

    from gpu_pca.cli.messages import printable
    from gpu_pca.cli.printing import print_json, print_model
    from gpu_pca.core.merging import Shard, merge_shards
    from gpu_pca.core.model_file import load_model, save_model
    from gpu_pca.io.outputs.atomic import check_outputs
    from gpu_pca.runtime.progress import make_progress

    check_outputs([output], models)
    shards = [Shard(printable(str(path)), partial(load_model, path)) for path in models]
    model = merge_shards(shards, split_flags(flags)[1], make_progress(not quiet), keep_sums)
    if output:
        save_model(model, output)
    if as_json:
        print_json(model, inputs=list(map(str, models)))
    else:
        print_model(model)
