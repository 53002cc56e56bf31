"""Flags that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(path_type=Path)
READ_FLAGS = (
    *("resize", "gray", "skip_bad", "columns", "exclude", "dataset"),
    *("delimiter", "decimal", "header", "skip_rows", "encoding"),
)


def together(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


def take(flags: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Remove the named flags, and return those of them that were given."""
    taken = {name: flags.pop(name) for name in names if name in flags}
    return {name: value for name, value in taken.items() if value is not None}


def _size(context: click.Context, flag: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*([1-9][0-9]*)\s*[xX×]\s*([1-9][0-9]*)\s*", text)):
        raise click.BadParameter(f"{text!r} is not a width and a height, such as 640x480.")
    return int(match[1]), int(match[2])


def _names(context: click.Context, flag: click.Parameter, lists: tuple[str, ...]) -> tuple[str, ...] | None:
    import csv

    return tuple(name.strip() for row in csv.reader(lists, skipinitialspace=True) for name in row) or None


# What may differ between the file that was fitted and a later one.
file_flags = together(
    click.option("--skip-bad", is_flag=True, default=None, help="Skip and list damaged images."),
    click.option("--dataset", metavar="NAME", help="The array in an .npz, HDF5 or zarr file, or a workbook's sheet."),
    click.option("--delimiter", metavar="CHAR", help="A text table's separator."),
    click.option("--decimal", metavar="CHAR", help="A text table's decimal mark: . or ,"),
    click.option("--header/--no-header", default=None, help="Whether a table's first row names the columns."),
    click.option("--skip-rows", type=click.IntRange(min=0), metavar="N", help="Lines above a table to pass over."),
    click.option("--encoding", metavar="NAME", help="A text table's encoding, such as cp1252."),
)

feature_flags = together(
    click.option("--resize", metavar="WxH", callback=_size, help="Bring every image to this size."),
    click.option("--gray", is_flag=True, default=None, help="Read images as grey."),
    click.option("--columns", metavar="A,B", multiple=True, callback=_names, help="Use only these columns."),
    click.option("--exclude", metavar="A,B", multiple=True, callback=_names, help="Leave out these columns."),
)

machine_flags = together(
    click.option("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N."),
    click.option("--precision", type=click.Choice(["auto", "single", "double"]), default="auto"),
    click.option("--memory-limit", metavar="SIZE", help="For each process, such as 8GB. Default: what is free."),
    click.option("--device-memory-limit", metavar="SIZE", help="For each GPU. Default: what is free."),
    click.option("-q", "--quiet", is_flag=True, help="Print no plan and no progress."),
)
