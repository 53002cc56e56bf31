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
from gpu_pca.plots.style import INK, LITERAL, MUTED

# Names inside the axes are shortened to this many letters.
PLACED_WIDTH = 20
# The candidate positions of a name: distances from its anchor in points, and angles from the preferred direction.
_BESIDE_GAPS, _LED_GAPS = (3, 5), (11, 18, 27, 38, 52)
_ARROW_GAPS = (2, 10, 18, 27, 36, 48, 60, 74, 90, 110)
_TURNS = np.radians([0, 45, -45, 90, -90, 135, -135, 180, 22, -22, 68, -68, 112, -112, 158, -158])
_BOXES_PER_LINE = 20
# A name without a line is at least this many points further from every other point than from its own.
_CLEAR = 5
# A name further than this many points from its arrow is joined to it by a dotted line.
_LEADER_GAP = 5
_VEILED = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
_FRAMED = {"facecolor": "white", "edgecolor": MUTED, "linewidth": 0.5, "pad": 1}


class LabelPlacer(Artist):
    """Places the names each time the axes are drawn, because only then is their size on screen known."""

    zorder = 3.5  # before the names themselves are drawn

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._tips: list[tuple[Text, Array]] = []
        self._points: list[tuple[Text, Array]] = []
        self._data = np.zeros((0, 2))
        self._leaders = LineCollection([], colors=INK, linewidths=0.8, linestyles=":", zorder=3.6)
        self._pointers = LineCollection([], colors=MUTED, linewidths=0.5, zorder=3.6)
        self.set_in_layout(False)
        ax.add_artist(self)
        ax.add_collection(self._leaders, autolim=False)
        ax.add_collection(self._pointers, autolim=False)

    def at_tip(self, name: str, tip: Array) -> None:
        """Name an arrow. The name is always shown, at the end of a dotted line if need be."""
        self._tips.append((self._text(name, tip, INK), tip))

    def at_point(self, name: str, point: Array) -> None:
        """Name a row, where the name can mean no other point. Earlier names choose first."""
        self._points.append((text := self._text(name, point, MUTED), point))
        text.set_fontsize("small")

    def avoid(self, points: Array) -> None:
        """Keep names off these points if possible. A dotted line that ended on one would seem to name it."""
        self._data = points

    def _text(self, name: str, place: Array, colour: str) -> Text:
        text = self._ax.text(place[0], place[1], name, ha="center", va="center", zorder=4, **LITERAL)
        text.set(color=colour, in_layout=False)
        return text

    def draw(self, renderer: RendererBase) -> None:
        to_screen, point = self._ax.transData.transform, _pixels_per_point(renderer)
        taken = [spot for _, tip in self._tips for spot in _line_boxes(to_screen((0, 0)), to_screen(tip), point / 2)]
        taken += [_box(to_screen(place), 2 * point).extents for _, place in self._points]
        taken += self._name_tips(taken, renderer)
        data, pointers = to_screen(self._data), []
        for text, place in self._points:
            text.set_visible(True)
            start = to_screen(place)
            others = data[np.hypot(*(data - start).T) > point]  # points that coincide cannot be told apart anyway
            others = others[
                np.hypot(*(others - start).T) < _LED_GAPS[-1] * point + text.get_window_extent(renderer).width
            ]
            found = self._room_for(text, place, others, np.array(taken), renderer)
            if found is None:
                text.set_visible(False)
                continue
            box, is_led = found
            taken.append(self._put(text, box).extents)
            if is_led:
                end = np.clip(start, box.min, box.max)
                pointers.append(self._ax.transData.inverted().transform([start, end]))
                taken += list(_line_boxes(start, end, point / 2))
        self._pointers.set_segments(pointers)

    def _room_for(
        self, text: Text, place: Array, others: Array, taken: Array, renderer: RendererBase
    ) -> tuple[Bbox, bool] | None:
        """Find a box for a row's name, and tell whether a line must join the two."""
        start, point = self._ax.transData.transform(place), _pixels_per_point(renderer)
        for box in self._candidates(text, place, np.pi / 2, _BESIDE_GAPS, renderer):
            if self._is_free(box, taken) and (_gaps(box, others) > _gaps(box, start) + _CLEAR * point).all():
                return box, False
        for box in self._candidates(text, place, np.pi / 2, _LED_GAPS, renderer):
            if self._is_free(box, taken) and (_gaps(box, others) > 3 * point).all():
                line = _line_boxes(start, np.clip(start, box.min, box.max), point / 2)
                if not _overlap(line[np.hypot(*(line[:, :2] - start).T) > 5 * point], taken):
                    return box, True
        return None

    def _name_tips(self, obstacles: list[Array], renderer: RendererBase) -> list[Array]:
        """Place the arrows' names. Returns the boxes that they and their leader lines cover."""
        to_screen, point = self._ax.transData.transform, _pixels_per_point(renderer)
        # A name too close to another arrow's tip would be taken for that one's.
        halos = [_box(to_screen(tip), 6 * point).extents for _, tip in self._tips]
        names: list[Array] = []
        dots: list[Array] = []
        leaders, data = [], to_screen(self._data)
        for number, (text, tip) in enumerate(self._tips):
            start, others = to_screen(tip), np.array(obstacles + names + dots + halos[:number] + halos[number + 1 :])
            across, up = start - to_screen((0, 0))
            boxes = list(self._candidates(text, tip, np.arctan2(up, across), _ARROW_GAPS, renderer))
            free = [box for box in boxes if self._is_free(box, others)] or boxes
            free = [box for box in free if not _leads_to_a_point(start, box, data, point)] or free
            lines = (_line_boxes(start, np.clip(start, box.min, box.max), point) for box in free)
            box = next((box for box, line in zip(free, lines, strict=True) if not _overlap(line, names)), free[0])
            names.append(self._put(text, box).extents)
            is_led = np.hypot(*(start - (end := np.clip(start, box.min, box.max)))) > _LEADER_GAP * point
            # In a dense cloud no end is clear of points, so the line ends on a frame that hides them.
            text.set_bbox(_FRAMED if is_led else _VEILED)
            if is_led:
                leaders.append(self._ax.transData.inverted().transform([start, end]))
                dots += list(_line_boxes(start, end, point))
        self._leaders.set_segments(leaders)
        return names + dots

    def _candidates(
        self, text: Text, anchor: Array, angle: float, gaps: tuple[float, ...], renderer: RendererBase
    ) -> Iterator[Bbox]:
        point, start = _pixels_per_point(renderer), self._ax.transData.transform(anchor)
        half = np.array(text.get_window_extent(renderer).size) / 2 + (1.5 * point, 0.5 * point)
        frame = self._ax.bbox
        for gap in gaps:
            for turn in angle + _TURNS:
                direction = np.array([np.cos(turn), np.sin(turn)])
                centre = start + gap * point * direction + half * direction / np.abs(direction).max()
                yield _box(np.clip(centre, frame.min + half + 1, frame.max - half - 1), half)

    def _is_free(self, box: Bbox, others: Array) -> bool:
        frame = self._ax.bbox
        return frame.contains(*box.min) and frame.contains(*box.max) and not _overlap(box.extents, others)

    def _put(self, text: Text, box: Bbox) -> Bbox:
        across, up = self._ax.transData.inverted().transform(box.get_points().mean(axis=0))
        text.set_position((across, up))
        return box


def _pixels_per_point(renderer: RendererBase) -> float:
    return float(np.asarray(renderer.points_to_pixels(1.0)))


def _box(centre: Array, half: Array) -> Bbox:
    return Bbox([centre - half, centre + half])


def _gaps(box: Bbox, points: Array) -> Array:
    return np.linalg.norm(points - np.clip(points, box.min, box.max), axis=-1)


def _leads_to_a_point(start: Array, box: Bbox, data: Array, point: float) -> bool:
    end = np.clip(start, box.min, box.max)
    return bool(np.hypot(*(start - end)) > _LEADER_GAP * point and (np.hypot(*(data - end).T) < 5 * point).any())


def _line_boxes(start: Array, end: Array, half: float) -> Array:
    """Return small boxes along a line, so that a line is tested for overlap as a name is."""
    spots = np.linspace(start, end, _BOXES_PER_LINE)
    return np.hstack([spots - half, spots + half])


def _overlap(extents: Array, others: Array) -> bool:
    ours, theirs = np.reshape(extents, (-1, 1, 4)), np.reshape(others, (-1, 4))
    return bool(((theirs[:, :2] < ours[..., 2:]) & (theirs[:, 2:] > ours[..., :2])).all(axis=2).any())
