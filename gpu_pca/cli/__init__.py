"""The command line. Commands import the engine when they run, so that --help answers at once."""

import atexit
import gc
import io
import logging
import sys
from contextlib import ExitStack
from typing import Any

import click

from gpu_pca.cli.apply import impute, reconstruct, report, transform
from gpu_pca.cli.bench import bench
from gpu_pca.cli.doctor import doctor
from gpu_pca.cli.fit import fit, merge, show
from gpu_pca.cli.terminal import exit_on_error
from gpu_pca.version import VERSION


class _Program(click.Group):
    def main(self, *arguments: Any, **settings: Any) -> Any:
        with ExitStack() as restore:
            if isinstance(sys.stdout, io.TextIOWrapper):
                # A character that the encoding lacks is escaped, as Python does on standard error.
                restore.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
                sys.stdout.reconfigure(errors="backslashreplace")
            # On Windows click would expand globs itself, in no useful order, and in column names too.
            return super().main(*arguments, **{"windows_expand_args": False, **settings})

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        arguments = ctx.meta["arguments"] = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            exit_on_error(error, arguments)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            exit_on_error(error, ctx.meta["arguments"])


@click.group(
    cls=_Program,
    commands=[fit, merge, transform, reconstruct, impute, show, report, bench, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="gpu-pca")
def main() -> None:
    """PCA for data that is too large or too wide for other tools, on GPUs and CPUs."""
    # What tifffile logs about a damaged file is in our own message already.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    # A last collection among all that was imported would take a tenth of a second.
    atexit.register(gc.freeze)
