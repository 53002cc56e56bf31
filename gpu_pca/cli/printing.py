"""A model as text and as JSON."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.core.model import Model
from gpu_pca.core.model_file import describe_model, stored_bytes
from gpu_pca.io.aligned import column_labels
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.marks import input_bytes
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import leaves
from gpu_pca.io.tables.columns import TableSource
from gpu_pca.runtime.progress import format_duration
from gpu_pca.sizes import format_size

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


def model_text(model: Model, most: int | None = None) -> str:
    """Describe a model, with a line for each of the first `most` components and one for the rest."""
    report = model.report
    lines = [f"Read {report.input}"]
    if labels := column_labels(model):
        lines.append(f"Columns: {list_names(labels)}")
    lines += [*report.notes, *skipped_lines(report.skipped)]
    treatment = [name for name in ("scale", "feature_weights", "whiten", "normalize") if model.parameters.get(name)]
    treatment += ["ZCA"] * model.is_zca
    treatment += [] if model.parameters["center"] else ["no centring"]
    lines.append(
        f"Solver: {report.solver} on {report.device_text}, {report.passes} pass{'es' * (report.passes != 1)}, "
        f"{format_duration(report.seconds['total'])}" + "".join(f", {name}" for name in treatment)
    )
    lines += ["", f"{'component':<10}{'variance':>16}{'std. dev.':>16}{'ratio':>12}{'cumulative':>12}"]
    ratios, totals, names = model.ratios, np.cumsum(model.ratios), model.score_names
    count = most if most and model.n_components > most + 2 else model.n_components
    for name, variance, ratio, total in zip(names[:count], model.variances, ratios, totals, strict=False):
        lines.append(f"{name:<10}{variance:>16.8g}{np.sqrt(variance):>16.8g}{ratio:>12.8f}{total:>12.8f}")
    if rest := names[count:]:
        title = f"{len(rest):,} more, {rest[0]} to {rest[-1]}"
        lines.append(f"{title:<42}{ratios[count:].sum():>12.8f}{totals[-1]:>12.8f}")
    return "\n".join(lines)


def sizes_of(
    source: Source, model: Model, n_rows: int, output: Location | None, scores: Location | None
) -> dict[str, int]:
    """Return the bytes of a fit's input, model and scores. What was not written is counted as its arrays."""
    score_bytes = n_rows * model.n_outputs * model.output_dtype(source.dtype).itemsize
    return {
        "input": input_bytes(source) or n_rows * source.row_bytes,
        "model": output.stat().st_size if isinstance(output, Path) else stored_bytes(model),
        "scores": scores.stat().st_size if isinstance(scores, Path) else score_bytes,
    }


def sizes_line(sizes: dict[str, int]) -> str:
    share = (sizes["model"] + sizes["scores"]) / sizes["input"]
    comparison = f"{100 * share:.2g}% of" if share < 0.995 else f"{share:,.1f} times"
    model, scores, given = (format_size(sizes[name]) for name in ("model", "scores", "input"))
    return f"Size: the model takes {model} and the scores {scores}, together {comparison} the input's {given}"


def skipped_lines(skipped: dict[str, str]) -> list[str]:
    return [f"Skipped {name}: {reason}" for name, reason in skipped.items()]


def scale_hint(model: Model, source: Source) -> str:
    """Point out a column whose spread lets it decide the components alone."""
    if model.scale is not None or model.spread_range is None or len(model.sample_shape) > 1:
        return ""
    (narrow, least), (wide, most) = model.spread_range
    names = column_labels(model) or _numbers_in_file(source)
    # An array's columns mostly share a unit, and uneven spreads alone are usual there, as among pixels.
    if most <= UNEVEN_SPREADS * least or (names is None and most**2 < DOMINANT_SHARE * model.total_variance):
        return ""
    widest, narrowest = (f"column {names[i]!r}" if names else f"X[:, {i}]" for i in (wide, narrow))
    return (
        f"Hint: the standard deviation of {widest} is {most / least:,.0f} times that of {narrowest}. "
        "If the columns have different units, add --scale. If it is an identifier, leave it out"
        + (" with --exclude." if names else ".")
    )


def axis_hint(source: Source) -> str:
    """Point out tokens and spectral cubes, which are easily taken for a few very long samples."""
    shape, rows = source.sample_shape, source.estimated_rows
    is_plain = (
        source.dtype.kind == "f" and len(shape) > 1 and not source.schema.is_image and not source.schema.options.cuts
    )
    # The dimensions of maps in time, for one, have names, and their order is meant.
    if is_plain and not source.schema.feature_axes and source.n_features >= max(MIN_WIDE_ROW, WIDE_ROWS * rows):
        return (
            f"Hint: each of the {rows:,} rows is a whole sample of {'×'.join(map(str, shape))} values. If these are "
            f"tokens, pixels or spectra, add --feature-axis -1, for {rows * source.n_features // shape[-1]:,} rows of "
            f"{shape[-1]:,} features; for channels first, add --feature-axis 1. Maps or frames in time need neither."
        )
    return ""


def _numbers_in_file(source: Source) -> list[int] | None:
    """Return each feature's number among the columns of a table without a header, as --exclude takes it."""
    table = leaves(source)[0]
    if isinstance(table, TableSource) and len(table.columns.features) == table.n_features:
        return [position + 1 for position in table.columns.features]
    return None


def model_record(model: Model, **more: Any) -> dict[str, Any]:
    meta = describe_model(replace(model, input_marks=()))
    return {
        "n_features": model.n_features,
        "n_components": model.n_components,
        "explained_variance": model.variances.tolist(),
        "explained_variance_ratio": model.ratios.tolist(),
        "cumulative_ratio": np.cumsum(model.ratios).tolist(),
        **meta.pop("report"),
        **meta,
        **more,
    }
