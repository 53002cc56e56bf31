"""Plots and images as data URIs, so that the page is one file."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from gpu_pca.arrays import Array
from gpu_pca.plots.style import FAINT, INK, MUTED

# Tiles up to this size are PNG, shown without smoothing. Larger ones are JPEG, which keeps the page small.
MAX_LOSSLESS_PIXELS = 96 * 96
TILE_BYTES = 40_000
DOTS_PER_INCH = 180
_QUALITIES = (88, 75, 55, 35, 20, 10)

# Text stays text in the SVG, so that the browser finds a font for any script.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gpu-pca",
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
}
# What a plot's colours become in dark mode. They are those of page.css.
_DARK = {"#ffffff": "#14181f", INK: "#e4e8ee", MUTED: "#a9b2c0", FAINT: "#39414e"}
_DARK_RULES = "".join(
    f'[style*="{part}: {light}"]{{{part}:{dark}!important}}'
    for light, dark in _DARK.items()
    for part in ("fill", "stroke")
)
_SVG_STYLE = f"<style>text{{white-space:pre}}@media(prefers-color-scheme:dark){{{_DARK_RULES}}}</style>".encode()


@dataclass(frozen=True)
class Embedded:
    uri: Markup
    width: int
    height: int
    is_lossless: bool = False


@contextmanager
def page_style() -> Iterator[None]:
    """Give plots the same look whatever the user's matplotlibrc says."""
    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def embed_plot(ax: Axes) -> Embedded:
    figure, buffer = ax.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    width, height = (round(96 * inches) for inches in figure.get_size_inches())
    if engine := figure.get_layout_engine():  # or else savefig would draw every point twice
        engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(buffer, format="svg", dpi=DOTS_PER_INCH, metadata=dict.fromkeys(("Creator", "Date")))
    return Embedded(_uri("svg+xml", buffer.getvalue().replace(b"</defs>", _SVG_STYLE + b"</defs>", 1)), width, height)


def embed_tile(tile: Array, most_bytes: int = TILE_BYTES) -> Embedded:
    image = _image(tile)
    if image.width * image.height <= MAX_LOSSLESS_PIXELS:
        image.save(buffer := io.BytesIO(), "png", compress_level=2)
        if buffer.tell() <= most_bytes:
            return Embedded(_uri("png", buffer.getvalue()), image.width, image.height, is_lossless=True)
    return Embedded(_jpeg(image, most_bytes, _QUALITIES, subsampling=2), image.width, image.height)


def embed_sheet(sheet: Array, most_bytes: int) -> Markup:
    """Embed thumbnails, one below the other. Colour is not subsampled, since it would bleed between them."""
    return _jpeg(_image(sheet), most_bytes, _QUALITIES[1:], subsampling=0)


def _image(tile: Array) -> Image.Image:
    return Image.fromarray(tile[..., 0] if tile.shape[2] == 1 else tile[..., :3])


def _jpeg(image: Image.Image, most_bytes: int, qualities: tuple[int, ...], subsampling: int) -> Markup:
    """Encode at the first quality that fits, or else at the last."""
    for quality in qualities:
        image.save(buffer := io.BytesIO(), "jpeg", quality=quality, subsampling=subsampling)
        if buffer.tell() <= most_bytes:
            break
    return _uri("jpeg", buffer.getvalue())


def _uri(kind: str, data: bytes) -> Markup:
    return Markup(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
