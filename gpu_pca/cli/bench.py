"""`gpu-pca bench`: the same fit on each device and by each peer."""

import re
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from gpu_pca.bench.contenders import PEERS
from gpu_pca.cli.flags import FILE, flag_of, reading_flags, split_flags
from gpu_pca.cli.terminal import Reply, supervised
from gpu_pca.core.options import OPTIONS
from gpu_pca.errors import InputError, require

if TYPE_CHECKING:
    from gpu_pca.io.fetch.urls import Location

DEFAULT_COMPONENTS = 50
BUILT_IN_SHAPE = (100_000, 384)
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.lower().split(",")))))


def _peers(context: click.Context, flag: click.Parameter, text: str) -> list[str]:
    names = {peer.module: name for name, peer in PEERS.items()} | {name: name for name in PEERS}
    if unknown := [item for item in _items(text) if item not in names and item != "none"]:
        raise click.BadParameter(f"{unknown[0]!r} is no peer. Choose among {', '.join(PEERS)}, or none.")
    return list(dict.fromkeys(names[item] for item in _items(text) if item != "none"))


def _devices(context: click.Context, flag: click.Parameter, text: str) -> list[str]:
    if not (devices := _items(text)) or not all(re.fullmatch(r"cpu|cuda(:[0-9]+)?", one) for one in devices):
        raise click.BadParameter(f"{text!r} is not a list of devices, such as cpu,cuda or cuda:1.")
    return devices


@click.command()
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option(
    "-k",
    "--n-components",
    "count",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"How many components. Default: up to {DEFAULT_COMPONENTS}.",
)
@click.option(
    "--against", default=",".join(PEERS), callback=_peers, metavar="A,B", help=f"Default: {', '.join(PEERS)}."
)
@click.option("--devices", default="cpu,cuda", callback=_devices, metavar="A,B", help="Default: cpu, cuda.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, metavar="N", help="The best one counts. Default: 3.")
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0, min_open=True),
    default=300,
    metavar="SECONDS",
    help="Stop a fit that takes longer. Default: 300.",
)
@flag_of(replace(OPTIONS["memory_limit"], help="Stop a process that holds more, such as 8GB. Default: what is free."))
@click.option("--plot", type=FILE, metavar="FILE", help=f"Draw the times and errors: {', '.join(PLOT_SUFFIXES)}.")
@reading_flags
@click.option("-q", "--quiet", is_flag=True, help="Print no progress.")
@supervised
def bench(
    inputs: tuple[str, ...],
    count: int | None,
    against: list[str],
    devices: list[str],
    rounds: int,
    time_limit: float,
    plot: "Location | None",
    **flags: Any,
) -> Reply:
    """Compare the time, memory and error of a fit with those of other libraries.

    The inputs, or else built-in rows like embeddings, are first copied to TMPDIR as one array, so decoding is not
    timed. Each contender has a process of its own. The error is the worst relative one of a variance, against float64.
    """
    from gpu_pca.bench.comparison import compare, draw, hardware, hardware_text, reference, table_rows
    from gpu_pca.bench.isolated import Caps, Failed
    from gpu_pca.bench.workload import Workload, embedding_like, save_rows
    from gpu_pca.cleanup import scratch_path, temporary
    from gpu_pca.io.opening import open_inputs
    from gpu_pca.io.options import ReadOptions
    from gpu_pca.io.outputs.atomic import atomic_path, check_outputs
    from gpu_pca.runtime.resources import available_memory
    from gpu_pca.solvers.columns import check_count, check_rows

    flagged = split_flags(flags)
    if plot:
        require("matplotlib", "plots", "--plot")
        if plot.suffix.lower() not in PLOT_SUFFIXES:
            raise InputError(f"{plot} names no kind of picture. End it with one of {', '.join(PLOT_SUFFIXES)}.")
    is_own = inputs or flagged.reading
    given = flagged.inputs(inputs) if is_own else [embedding_like(BUILT_IN_SHAPE)]
    source = open_inputs(given, ReadOptions(gaps=True).overridden(flagged.reading))
    check_outputs([plot], [*source.access.files, *flagged.lists])
    check_count(count, source.n_rows, source.n_features)
    with temporary(scratch_path()) as folder:
        folder.mkdir(mode=0o700)
        workload = Workload.of(source.name if is_own else "built-in rows", save_rows(source, folder))
        (n, d), notes = workload.shape, source.schema.notes
        del given, source
        check_rows(n, workload.about)
        check_count(k := count or min(DEFAULT_COMPONENTS, n - 1, d), n, d)
        limits = Caps(time_limit, flagged.options.memory_limit or int(0.9 * available_memory()))
        flagged.progress.say("Finding the variances in float64")
        try:
            variances = reference(workload, k, limits)
        except Failed as failure:
            variances = None
            warnings.warn(f"The errors are unknown: the float64 reference {failure}.", stacklevel=1)
        results = compare(workload, k, variances, against, devices, limits, rounds, flagged.progress)

    found, title = hardware(devices, limits), f"{workload.about}: {n:,} × {d:,} {workload.dtype}, k = {k}"
    if plot:
        from gpu_pca.plots.style import LITERAL, axes, shorten

        draw(results, ax := axes(None, 7, 1.4 + 0.4 * len(table_rows(results))))
        ax.set_title(shorten(title, 60), **LITERAL)
        with atomic_path(plot) as path:
            ax.figure.figure.savefig(path, format=plot.suffix[1:].lower(), dpi=150)
    rows = table_rows(results)
    width = max(len(row[0]) for row in rows)
    lines = [title, *notes, hardware_text(found), ""]
    lines += ["{:{width}}  {:>8}  {:>11}  {:>7}  {}".format(*row, width=width) for row in rows]
    lines += ["", *(f"Skipped {one['name']}: {one['skipped']}" for one in results if "skipped" in one)]
    facts = {"input": workload.about, "n_samples": n, "n_features": d, "dtype": workload.dtype.name, "n_components": k}
    return Reply({**facts, "notes": notes, "hardware": found, "results": results}, "\n".join(lines).rstrip())
