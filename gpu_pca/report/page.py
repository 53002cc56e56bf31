"""Filling in the template."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpu_pca.core.model import Model
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.plots.arguments import check_components
from gpu_pca.plots.style import counted, percent, plural, shorten
from gpu_pca.report.data_uris import page_style
from gpu_pca.report.explorer import explorer_data, script_hash, scripts
from gpu_pca.report.row_sections import RowSections
from gpu_pca.report.row_summary import RowSummary, image_tiles_for
from gpu_pca.report.sections import (
    dropped_columns,
    feature_section,
    image_section,
    row_meaning,
    row_noun,
    variance_section,
)
from gpu_pca.runtime.progress import format_duration
from gpu_pca.sizes import format_size

# Every text is shortened to MAX_LETTERS, and the template cuts lists short. The explorer gets the room that is left.
MAX_LETTERS = 900
MAX_BYTES = 14_900_000
# No text of a user's can hold this, since `<` is escaped there.
_DATA_MARK = Markup("<!--explorer-data-->")


def write_report(path: Location, model: Model, summary: RowSummary | None, same_data: bool = False) -> None:
    """Writes the page. `same_data` says that `summary` describes the rows that were fitted."""
    check_components(model)
    images, rows = image_tiles_for(model), RowSections(summary) if summary else None
    sample, colouring = (rows.sample, rows.colouring) if rows else (None, None)
    with page_style():
        text = (
            _environment()
            .get_template("page.html")
            .render(
                model=model,
                fit=model.report,
                summary=summary,
                same_data=same_data,
                rows=rows,
                noun=row_noun(model),
                row_meaning=row_meaning(model),
                dropped_columns=dropped_columns(model),
                variance=variance_section(model, with_features=not images),
                features=None if images else feature_section(model, sample, colouring),
                images=image_section(images) if images else None,
                scripts=scripts() if rows else [],
                explorer_data=_DATA_MARK,
            )
        )
    page = text.encode()
    if rows:
        page = page.replace(_DATA_MARK.encode(), explorer_data(rows, MAX_BYTES - len(page)), 1)
    with atomic_path(path) as partial:
        partial.write_bytes(page)


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("gpu_pca.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_bounded,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted,
        duration=format_duration,
        figure=_figure,
        script_hash=script_hash,
        shorten=shorten,
        percent=percent,
        plural=plural,
        size=format_size,
    )
    return environment


def _figure(value: float, digits: int = 6) -> str:
    """Formats a number, with an exponent only if it is tiny or vast."""
    text = f"{value:,.{digits}g}"
    return f"{value:,.0f}" if "e+" in text and abs(value) < 1e12 else text


def _bounded(value: Any) -> Any:
    return shorten(value, MAX_LETTERS) if isinstance(value, str) and not isinstance(value, Markup) else value
