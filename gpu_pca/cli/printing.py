"""A model as text and as JSON."""

import json
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from gpu_pca.cli.messages import printable, say
from gpu_pca.core.model import Model
from gpu_pca.core.model_file import describe_model
from gpu_pca.io.aligned import column_labels
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import leaves
from gpu_pca.io.tables.columns import TableSource
from gpu_pca.runtime.progress import format_duration

# The hint is for columns whose standard deviations differ by more than this factor.
UNEVEN_SPREADS = 10
# In an array, one column must also hold this share of the variance.
DOMINANT_SHARE = 0.9
# The hint at --feature-axis is for this many times as many features as rows, and at least so many.
WIDE_ROWS, MIN_WIDE_ROW = 10, 512
MAX_NAMES = 20


def list_names(names: Sequence[object]) -> str:
    more = f", … and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(map(str, names[:MAX_NAMES])) + more


def print_model(model: Model) -> None:
    report = model.report
    lines = [f"Read {report.input}"]
    if labels := column_labels(model):
        lines.append(f"Columns: {list_names(labels)}")
    lines += [*report.notes, *skipped_lines(report.skipped)]
    treatment = [name for name in ("scale", "whiten") if model.parameters[name]] + ["ZCA"] * model.is_zca
    treatment += [] if model.parameters["center"] else ["no centring"]
    lines.append(
        f"Solver: {report.solver} on {report.device_text}, {report.passes} pass{'es' * (report.passes != 1)}, "
        f"{format_duration(report.seconds['total'])}" + "".join(f", {name}" for name in treatment)
    )
    lines += ["", f"{'component':<10}{'variance':>16}{'std. dev.':>16}{'ratio':>12}{'cumulative':>12}"]
    for name, variance, ratio, total in zip(
        model.score_names, model.variances, model.ratios, np.cumsum(model.ratios), strict=True
    ):
        lines.append(f"{name:<10}{variance:>16.8g}{np.sqrt(variance):>16.8g}{ratio:>12.8f}{total:>12.8f}")
    click.echo(printable("\n".join(lines)))


def skipped_lines(skipped: dict[str, str]) -> list[str]:
    return [f"Skipped {name}: {reason}" for name, reason in skipped.items()]


def print_scale_hint(model: Model, source: Source) -> None:
    """Point out a column whose spread lets it decide the components alone."""
    if model.scale is not None or model.spread_range is None or len(model.sample_shape) > 1:
        return
    (narrow, least), (wide, most) = model.spread_range
    names = column_labels(model) or _numbers_in_file(source)
    # An array's columns mostly share a unit, and uneven spreads alone are usual there, as among pixels.
    if most <= UNEVEN_SPREADS * least or (names is None and most**2 < DOMINANT_SHARE * model.total_variance):
        return
    widest, narrowest = (f"column {names[i]!r}" if names else f"X[:, {i}]" for i in (wide, narrow))
    say(
        f"Hint: the standard deviation of {widest} is {most / least:,.0f} times that of {narrowest}. "
        "If the columns have different units, add --scale. If it is an identifier, leave it out"
        + (" with --exclude." if names else ".")
    )


def print_axis_hint(source: Source) -> None:
    """Tokens and spectral cubes are easily taken for a few very long samples."""
    shape, rows = source.sample_shape, source.estimated_rows
    is_plain = (
        source.dtype.kind == "f" and len(shape) > 1 and not source.schema.is_image and not source.schema.options.cuts
    )
    # The dimensions of maps in time, for one, have names, and their order is meant.
    if is_plain and not source.schema.feature_axes and source.n_features >= max(MIN_WIDE_ROW, WIDE_ROWS * rows):
        say(
            f"Hint: each of the {rows:,} rows is a whole sample of {'×'.join(map(str, shape))} values. If these are "
            f"tokens, pixels or spectra, add --feature-axis -1, for {rows * source.n_features // shape[-1]:,} rows of "
            f"{shape[-1]:,} features; for channels first, add --feature-axis 1. Maps or frames in time need neither."
        )


def _numbers_in_file(source: Source) -> list[int] | None:
    """For a table without a header, each feature's number among all its columns, as --exclude takes it."""
    table = leaves(source)[0]
    if isinstance(table, TableSource) and len(table.columns.features) == table.n_features:
        return [position + 1 for position in table.columns.features]
    return None


def print_json(model: Model, **more: Any) -> None:
    meta = describe_model(model)
    record = {
        "n_features": model.n_features,
        "n_components": model.n_components,
        "explained_variance": model.variances.tolist(),
        "explained_variance_ratio": model.ratios.tolist(),
        "cumulative_ratio": np.cumsum(model.ratios).tolist(),
        **meta.pop("report"),
        **meta,
        **more,
    }
    click.echo(json.dumps(record, indent=2))
