"""Flags that several commands share, and the options that they stand for."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpu_pca.errors import InputError
from gpu_pca.io.options import READ_OPTIONS
from gpu_pca.option import Option

if TYPE_CHECKING:
    from gpu_pca.core.options import Options

Command = TypeVar("Command", bound=Callable[..., Any])


class _UserPath(click.Path):
    """Expands ~, which Windows shells never do, and others do not after `--output=`. A URL becomes a `Url`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from gpu_pca.io.fetch.urls import Url, locate

        try:
            place = locate(value)
        except InputError as error:
            self.fail(str(error), param, ctx)
        return place if isinstance(place, Url) else super().convert(place, param, ctx)


FILE = _UserPath(path_type=Path)


def _combined(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def flag_of(option: Option) -> Callable[[Any], Any]:
    """Make an option's flag. Its value is checked, and is None unless it is given."""
    kind = option.type
    if not kind.metavar and not kind.choices:
        has_opposite = option.default is not False
        names = f"{option.flag}/--no-{option.flag[2:]}" if has_opposite else option.flag
        return click.option(names, is_flag=True, default=None, help=option.help)

    def parse(context: click.Context, flag: click.Parameter, given: Any) -> Any:
        if given is None or given == ():
            return None
        try:
            value = [one for text in given for one in kind.from_text(text)] if kind.repeats else kind.from_text(given)
            kind.convert(value)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise click.BadParameter(f"{', '.join(given) if kind.repeats else given!r} is not {kind.text}.") from None
        return value

    choices = click.Choice(kind.choices) if kind.choices else None
    metavar = kind.metavar or None
    return click.option(
        option.flag, type=choices, metavar=metavar, multiple=kind.repeats, callback=parse, help=option.help
    )


read_flags = _combined(
    click.option(
        "--missing",
        type=click.Choice(["error", "drop-rows", "drop-columns", "mean", "impute"]),
        help="What to do about missing values. Default: error, or what the model does.",
    ),
    *map(flag_of, READ_OPTIONS.values()),
)

machine_flags = _combined(
    click.option("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N."),
    click.option("--precision", type=click.Choice(["auto", "single", "double"]), default="auto"),
    click.option("--memory-limit", metavar="SIZE", help="For each process, such as 8GB. Default: what is free."),
    click.option("--device-memory-limit", metavar="SIZE", help="For each GPU. Default: what is free."),
    click.option("-q", "--quiet", is_flag=True, help="Print no plan and no progress."),
)

cluster_flags = _combined(
    click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster: its address, or a scheduler file."),
    click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Start N worker processes here. They take the visible GPUs in turn, and share out the cores.",
    ),
)

checkpoint_flags = _combined(
    click.option(
        "--checkpoint",
        type=_UserPath(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Save progress here. The same command then resumes.",
    ),
    click.option(
        "--checkpoint-every",
        type=click.FloatRange(min=0),
        metavar="SECONDS",
        help="The most work that a kill may cost. Default: 300.",
    ),
)

alpha_flag = click.option(
    "--alpha",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.01,
    metavar="SHARE",
    help="The share of Gaussian rows that count as outliers. Default: 0.01.",
)
zca_flags = _combined(
    click.option("--zca", is_flag=True, help="Whiten, and turn the rows back to the features' axes."),
    click.option(
        "--whiten-epsilon", type=click.FloatRange(min=0), metavar="E", help="Add this to each variance to whiten."
    ),
)

score_flags = _combined(
    click.option("--dtype", type=click.Choice(["float16", "float32", "float64"]), help="The type of the scores."),
    click.option("--normalize/--no-normalize", default=None, help="Give each row of scores length 1."),
)
list_column_flag = click.option(
    "--list-column", metavar="NAME", help="In Parquet, write the scores as one column of lists, with this name."
)
diagnostics_flags = _combined(
    click.option("--diagnostics", type=FILE, metavar="FILE", help="Write each row's T², Q and cos², and the outliers."),
    alpha_flag,
)
colour_flag = click.option(
    "--color-by",
    "--colour-by",
    "colour_by",
    metavar="NAME",
    help="The label or column that colours the report's points.",
)


def count_or_share(context: click.Context, flag: click.Parameter, text: str | None) -> int | float | None:
    if text is None:
        return None
    try:
        number = int(text) if text.strip().isdigit() else float(text)
    except ValueError:
        number = 0
    if not (0 < number < 1 or (isinstance(number, int) and number > 0)):
        raise click.BadParameter(f"{text!r} is neither a number of components (50) nor a share of the variance (0.95).")
    return number


def given_inputs(inputs: tuple[str, ...], reading: dict[str, Any]) -> list[str]:
    if not inputs and "files_from" not in reading:
        raise click.UsageError("Missing argument 'INPUT...'. Name the data, or a list of it with --files-from.")
    return list(inputs)


def split_flags(flags: dict[str, Any]) -> tuple[dict[str, Any], "Options"]:
    """Of the flags that were given: the keywords for `open_data`, and the job's options."""
    from gpu_pca.core.options import Options
    from gpu_pca.runtime.cluster.clients import LocalWorkers

    given = {name: value for name, value in flags.items() if value is not None}
    reading = {name: given.pop(name) for name in READ_OPTIONS if name in given}
    if given.pop("zca", False):
        given["whiten"] = "zca"
    if "whiten_epsilon" in given and not given.get("whiten"):
        raise InputError("--whiten-epsilon is for whitening. Add --whiten or --zca.")
    scheduler, workers = given.pop("scheduler", None), given.pop("workers", None)
    if scheduler is not None and workers is not None:
        raise InputError("--scheduler and --workers cannot be combined. Use a running cluster, or start one here.")
    if scheduler is not None and not scheduler.strip():
        raise InputError("--scheduler is empty. Give an address, such as tcp://node1:8786, or a scheduler file.")
    if "checkpoint_every" in given and "checkpoint" not in given:
        raise InputError("--checkpoint-every needs a folder to save in. Add --checkpoint DIR.")
    return reading, Options.checked(**given, client=scheduler if workers is None else LocalWorkers(workers))
