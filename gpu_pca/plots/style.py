"""What the plots share: colours, new axes, and users' names as plain text."""

import io
import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from os.path import commonprefix
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from gpu_pca.core.model import Model

# The ten colours for colour-blind readers of Petroff (2021), arXiv:2107.02270, with the greys later.
COLOURS = ("#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#92dadd", "#a96b59", "#717581", "#e76300", "#b9ac70", "#94a4a2")
BLUE, AMBER, RED = COLOURS[:3]
INK, MUTED, FAINT = "#1c2330", "#566070", "#d5d9df"

# For any text of a user's: Matplotlib would otherwise read `$…$` as mathematics.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
NAME_WIDTH = 26
# In inches. At this width, 10-point text can still be read when a figure is shrunk to fit a phone.
WIDTH = 4.4

# Controls, overrides of the writing direction, and what UTF-8 or XML cannot hold.
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# How the name of a pixel or a patch ends.
_PLACE = re.compile(r", y \d+, x \d+$")


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show a figure that pyplot does not know of."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


class _Axes(Axes):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show the axes that a plot returns."""
        assert isinstance(self.figure, _Figure)
        return self.figure._repr_png_()


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """Returns the caller's axes, or new ones on a figure of that many inches, which pyplot does not manage."""
    if ax is not None:
        return ax
    return _Figure((width, height), layout=ConstrainedLayoutEngine(w_pad=0.09, h_pad=0.06)).add_subplot(
        axes_class=_Axes
    )


def hide_top_and_right(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def showable(text: str) -> str:
    return _UNSHOWABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def shorten(text: str, width: int = NAME_WIDTH) -> str:
    """Returns one line as wide as `width` Latin letters. The middle goes, since names tend to differ at an end."""
    if len(text) > width - 4 and (place := _PLACE.search(text[-40:])):  # half a number would be another number
        return shorten(text.removesuffix(place[0]), max(9, width - len(place[0]))) + place[0]
    if len(text) > 2 * width:
        text = text[:width] + text[-width:]
    text = showable(text)
    widths = [2 if unicodedata.east_asian_width(sign) in "WF" else 1.25 if sign.isupper() else 1 for sign in text]
    if sum(widths) <= width:
        return text
    head, tail = (sum(total <= (width - 1) // 2 for total in accumulate(end)) for end in (widths, widths[::-1]))
    return f"{text[:head]}…{text[len(text) - tail :]}"


def shorten_distinctly(texts: Sequence[str], width: int = NAME_WIDTH) -> list[str]:
    """Shortens names so that those which would come out equal show a part in which they differ, or else a number."""
    plain = [shorten(text, width) for text in texts]
    shown = plain.copy()
    for place, text in enumerate(texts):
        if alike := [other for other, cut in zip(texts, plain, strict=True) if cut == plain[place] and other != text]:
            start = max(0, max(len(commonprefix([text, other])) for other in alike) - width // 3)  # noqa: RUF071
            shown[place] = shorten(f"…{text[start : start + 2 * width // 3]}…", width)
    owners: dict[str, list[str]] = {}
    for text, cut in dict.fromkeys(zip(texts, shown, strict=True)):
        owners.setdefault(cut, []).append(text)
    return [
        f"{cut} ({owners[cut].index(text) + 1})" if len(owners[cut]) > 1 else cut
        for text, cut in zip(texts, shown, strict=True)
    ]


def percent(share: float) -> str:
    """Format a share, which is never rounded to 0% or 100%."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-9 else f"{share:.1%}"


def plural(noun: str) -> str:
    return f"{noun}es" if noun.endswith("ch") else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def component_title(model: Model, index: int) -> str:
    return f"PC{index + 1} ({percent(model.ratios[index])})"
