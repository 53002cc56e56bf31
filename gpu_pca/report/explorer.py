"""The score explorer's data, and the scripts that show it. BokehJS comes from the installed `bokeh` package."""

import base64
import hashlib
import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.colors import to_hex

from gpu_pca.arrays import Array, largest, spans
from gpu_pca.plots.sampling import RAMP, Colouring
from gpu_pca.plots.style import BLUE, component_title, showable
from gpu_pca.report.data_uris import embed_sheet
from gpu_pca.report.row_sections import FILLED, REASON, RowSections
from gpu_pca.report.row_summary import BY_INPUT

# Thumbnails are stacked in sheets, since a JPEG's header is as large as a thumbnail. A browser decodes one at a time.
THUMBNAILS_PER_SHEET = 64
THUMBNAIL_BYTES = 4_000_000
FIRST_UNUSUAL = 8
# BokehJS's names for the shapes of `score_plots.MARKERS`, as far as it has them.
MARKERS = (
    *("circle", "square", "triangle", "diamond", "inverted_triangle", "plus"),
    *("star", "hex", "square_pin", "triangle_pin"),
)


def scripts() -> list[Markup]:
    spec = find_spec("bokeh")  # importing it would take a second
    assert spec and spec.origin
    folder = Path(spec.origin).parent / "server" / "static" / "js"
    paths = folder / "bokeh.min.js", folder / "bokeh-api.min.js", Path(__file__).with_name("explorer.js")
    return [Markup(path.read_text(encoding="utf-8")) for path in paths]


def script_hash(script: str) -> Markup:
    """Returns how a content security policy names the one script that may run."""
    return Markup(f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'")


def explorer_data(rows: RowSections, room: int) -> bytes:
    """Returns JSON for a script element. If it needs more than `room` bytes, the last rows are left out."""
    order = _by_priority(rows)
    while True:
        data = (
            json.dumps(_data(rows, order), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c").encode()
        )
        if len(data) <= room or len(order) == 1:
            return data
        order = order[: max(1, int(0.95 * len(order) * room / len(data)))]


def _by_priority(rows: RowSections) -> Array:
    """Orders the rows: the most unusual, the ends of the components, and then the others at random."""
    summary = rows.summary
    ends = [end for index in range(summary.leading) for end in summary.ends(index)]
    unusual = largest(summary.anomaly, max(FIRST_UNUSUAL, int((summary.anomaly > 1).sum())))
    first = np.concatenate([unusual, *ends, np.random.default_rng(0).permutation(len(summary.anomaly))])
    return first[np.sort(np.unique(first, return_index=True)[1])]


def _data(rows: RowSections, order: Array) -> dict[str, Any]:
    summary, sample, labels = rows.summary, rows.sample, rows.labels
    limits, chosen = summary.limits, rows.colouring
    components = [_numbers(component_title(rows.model, i), sample.scores[order, i]) for i in sample.components]
    distances = [
        {**_numbers(title, values[order]), "limit": limit if math.isfinite(limit) else None}
        for title, values, limit in (("T²", summary.t2, limits.t2), ("Q", summary.q, limits.q))
    ]
    features = [
        {"title": showable(name), "doubles": _base64(sample.values[order, column], "<f8")}
        for column, name in enumerate(rows.features)
    ]
    texts = list(labels.own.items())
    if labels.has_several_inputs or summary.colour_by == BY_INPUT:
        texts.append((BY_INPUT, labels.inputs))
    if chosen and chosen.title in rows.features and not chosen.is_continuous:
        texts.append((chosen.title, chosen.values))  # class numbers, which get a colour each
    # The others only colour the points, since a row's name, place and values are shown anyway.
    shown = [] if summary.is_cut else [name for name in labels.own if name not in sample.name_labels]
    if summary.filled_values:
        texts.append((FILLED, summary.gaps.astype(int)))
        shown.append(FILLED)
    if any(rows.reasons):
        texts.append((REASON, rows.reasons))
        shown.append(REASON)
    return {
        "seen": summary.scored_rows,
        "names": [showable(labels.names[place]) for place in order],
        "places": [showable(labels.where(place)) for place in order],
        "components": components,
        "distances": distances,
        "anomaly": {**_numbers("anomaly", summary.anomaly[order]), "limit": 1},
        "features": features,
        "labels": [{**_label(Colouring(name, values[order])), "isShown": name in shown} for name, values in texts],
        "colour": chosen and showable(chosen.title),
        "ringed": np.flatnonzero(summary.anomaly[order] > 1).tolist(),
        "firstUnusual": FIRST_UNUSUAL,
        "plain": BLUE,
        "ramp": [to_hex(colour) for colour in colormaps[RAMP].resampled(32)(np.arange(32))],
        "thumbnails": _thumbnails(rows, order),
    }


def _base64(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _numbers(title: str, values: Array) -> dict[str, Any]:
    """Packs numbers in single precision, as multiples of a unit that keeps them within its range."""
    unit = float(np.abs(values).max()) or 1.0
    return {"title": title, "unit": unit, "singles": _base64(values / unit, "<f4")}


def _label(colouring: Colouring) -> dict[str, Any]:
    """Packs each distinct text once, in order, and each row's place among them."""
    ranks, texts = colouring.ranks()
    label = {"title": showable(colouring.title), "texts": list(map(showable, texts)), "ranks": ranks.tolist()}
    if colouring.is_continuous:
        return label
    places, names = colouring.groups()
    groups = np.empty(len(texts), int)
    groups[ranks] = places
    colours, shapes = zip(*colouring.styles(), strict=True)
    looks = {"colours": colours, "markers": [MARKERS[shape] for shape in shapes]}
    return {**label, **looks, "groups": groups.tolist(), "legend": list(map(showable, names))}


def _thumbnails(rows: RowSections, order: Array) -> dict[str, Any] | None:
    if not (thumbnails := rows.summary.thumbnails):
        return None
    height, width, channels = thumbnails.shape
    pitch = -(-height // 8) * 8  # a block of JPEG must not span two pictures
    sheets = []
    for part in spans(len(order), THUMBNAILS_PER_SHEET):
        tiles = rows.sample.values[order[part]].reshape(-1, height, width, channels)
        sheet = np.pad(tiles, [(0, 0), (0, pitch - height), (0, 0), (0, 0)], "edge").reshape(-1, width, channels)
        sheets.append(embed_sheet(sheet, THUMBNAIL_BYTES * len(tiles) // len(order)))
    return {"width": width, "height": height, "pitch": pitch, "perSheet": THUMBNAILS_PER_SHEET, "sheets": sheets}
