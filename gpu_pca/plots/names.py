"""Names beside points and arrows, placed so that none covers another."""

from collections.abc import Iterator

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from gpu_pca.arrays import Array
from gpu_pca.plots.style import INK, LITERAL, MUTED, legible

# Where to try a name: distances in points, and turns in degrees from its best direction.
_POINT_GAPS, _ARROW_GAPS = (3.5,), (2, 12, 24, 36, 50, 66, 84, 104)
_TURNS = np.radians([0, 45, -45, 90, -90, 135, -135, 180])


class Names(Artist):
    """It places the names each time the axes are drawn, because only then is their size known."""

    zorder = 3.5  # before the names themselves are drawn

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._tips: list[tuple[Text, Array]] = []
        self._points: list[tuple[Text, Array]] = []
        self._leaders = LineCollection([], colors=MUTED, linewidths=0.6, linestyles=":", zorder=3.6)
        self.set_in_layout(False)
        ax.add_artist(self)
        ax.add_collection(self._leaders, autolim=False)

    def at_tip(self, name: str, tip: Array) -> None:
        """An arrow's name is always shown, at the end of a dotted line if need be."""
        text = self._text(name, tip, INK, 9)
        text.set_bbox({"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5})
        self._tips.append((text, tip))

    def at_point(self, name: str, point: Array) -> None:
        """A row's name is left out where there is no room."""
        self._points.append((self._text(name, point, MUTED, 7.5), point))

    def _text(self, name: str, place: Array, colour: str, size: float) -> Text:
        text = self._ax.text(*place, legible(name, 20), ha="center", va="center", zorder=4, **LITERAL)
        text.set(color=colour, fontsize=size, in_layout=False)
        return text

    def draw(self, renderer: RendererBase) -> None:
        to_screen, point = self._ax.transData.transform, float(renderer.points_to_pixels(1.0))
        taken = [_box(to_screen(tip), np.full(2, point)) for _, tip in self._tips]
        leaders = []
        for text, tip in self._tips:
            across, up = to_screen(tip) - to_screen((0, 0))
            boxes = list(self._boxes(text, tip, np.arctan2(up, across), _ARROW_GAPS, renderer))
            free = next((i for i, box in enumerate(boxes) if self._is_free(box, taken)), 0)
            taken.append(self._put(text, boxes[free]))
            if free >= len(_TURNS):
                nearest = np.clip(to_screen(tip), boxes[free].min, boxes[free].max)
                leaders.append(np.array([tip, self._ax.transData.inverted().transform(nearest)]))
        self._leaders.set_segments(leaders)

        taken += [_box(to_screen(place), np.full(2, 2 * point)) for _, place in self._points]
        for text, place in self._points:
            text.set_visible(True)
            places = self._boxes(text, place, np.pi / 2, _POINT_GAPS, renderer)
            box = next((box for box in places if self._is_free(box, taken)), None)
            text.set_visible(box is not None)
            if box is not None:
                taken.append(self._put(text, box))

    def _boxes(
        self, text: Text, anchor: Array, angle: float, gaps: tuple[float, ...], renderer: RendererBase
    ) -> Iterator[Bbox]:
        point, start = float(renderer.points_to_pixels(1.0)), self._ax.transData.transform(anchor)
        half = text.get_window_extent(renderer).size / 2 + (1.5 * point, 0.5 * point)
        for gap in gaps:
            for turn in angle + _TURNS:
                direction = np.array([np.cos(turn), np.sin(turn)])
                yield _box(start + gap * point * direction + half * direction / np.abs(direction).max(), half)

    def _is_free(self, box: Bbox, taken: list[Bbox]) -> bool:
        frame = self._ax.bbox
        return frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken)

    def _put(self, text: Text, box: Bbox) -> Bbox:
        across, up = self._ax.transData.inverted().transform((box.min + box.max) / 2)
        text.set_position((across, up))
        return box


def _box(centre: Array, half: Array) -> Bbox:
    return Bbox([centre - half, centre + half])
