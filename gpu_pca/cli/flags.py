"""Flags that several commands share. Those that stand for options follow from the tables of options."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from gpu_pca.core.options import OPTIONS, Options
from gpu_pca.errors import InputError
from gpu_pca.io.options import READ_OPTIONS
from gpu_pca.option import Option
from gpu_pca.runtime.progress import Progress, make_progress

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
        names = option.flags or [f"{option.flag}/--no-{option.flag[2:]}" if has_opposite else option.flag]
        return click.option(*names, option.name, is_flag=True, default=None, help=option.help)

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

    return click.option(
        *(option.flags or [option.flag]),
        option.name,
        type=click.Choice(kind.choices) if kind.choices else None,
        metavar=kind.metavar or None,
        multiple=kind.repeats,
        callback=parse,
        help=option.help + (f" Default: {option.default}." if option.default else ""),
    )


def option_flags(*names: str) -> Callable[[Command], Command]:
    return _combined(*(flag_of(OPTIONS[name]) for name in names))


def count_flag(help: str) -> Callable[[Command], Command]:
    """Make -k, with what it means to one command."""
    return flag_of(replace(OPTIONS["n_components"], help=help))


reading_flags = _combined(*map(flag_of, READ_OPTIONS.values()))
read_flags = _combined(option_flags("missing"), reading_flags)
score_flags: Callable[[Command], Command] = option_flags("dtype", "normalize")
machine_flags = _combined(
    option_flags("device", "precision", "memory_limit", "device_memory_limit"),
    click.option("-q", "--quiet", is_flag=True, help="Print no plan and no progress."),
)
cluster_flags = _combined(
    option_flags("client"),
    click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Use N workers here: one for each of several GPUs, or else processes that share out the cores.",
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
    option_flags("whiten_epsilon"),
)
dry_run_flag = click.option(
    "--dry-run", is_flag=True, help="Time a sample, estimate the whole command's time, memory and output, and stop."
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


class Flagged(NamedTuple):
    """What a command's flags say."""

    options: Options
    stated: dict[str, Any]  # those of `options` that a flag gave
    reading: dict[str, Any]  # keywords of `open_data`
    progress: Progress

    @property
    def lists(self) -> list[Path]:
        """The files of names that the command reads."""
        paths = (self.reading.get("files_from"), getattr(self.reading.get("exclude_rows"), "path", None))
        return [Path(path).expanduser() for path in paths if path]

    def inputs(self, given: tuple[str, ...]) -> list[str]:
        if not given and "files_from" not in self.reading:
            raise click.UsageError("Missing argument 'INPUT...'. Name the data, or a list of it with --files-from.")
        return list(given)


def split_flags(flags: dict[str, Any], is_silent: bool = False) -> Flagged:
    from gpu_pca.runtime.cluster.clients import LocalWorkers

    given = {name: value for name, value in flags.items() if value is not None}
    reading = {name: given.pop(name) for name in READ_OPTIONS if name in given}
    progress = make_progress(not (given.pop("quiet") or is_silent))
    if given.pop("zca", False):
        given["whiten"] = "zca"
    if "whiten_epsilon" in given and not given.get("whiten"):
        raise InputError(f"--whiten-epsilon is for whitening. Add {'--whiten or ' * ('whiten' in flags)}--zca.")
    if "client" in given and "workers" in given:
        raise InputError("--scheduler and --workers cannot be combined. Use a running cluster, or start one here.")
    if "client" in given and not given["client"].strip():
        raise InputError("--scheduler is empty. Give an address, such as tcp://node1:8786, or a scheduler file.")
    if "workers" in given:
        given["client"] = LocalWorkers(given.pop("workers"))
    if "checkpoint_every" in given and "checkpoint" not in given:
        raise InputError("--checkpoint-every needs a folder to save in. Add --checkpoint DIR.")
    options = Options.checked(**given)
    return Flagged(options, {name: getattr(options, name) for name in given}, reading, progress)
