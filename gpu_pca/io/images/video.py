"""The frames of a video, through PyAV. They can only be decoded in order, so that is done as they are listed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from gpu_pca.errors import InputError, require
from gpu_pca.io.fetch.streams import open_bytes, reading
from gpu_pca.io.fetch.urls import Url, as_location
from gpu_pca.io.images import formats, pictures
from gpu_pca.io.images.files import FileSet, ImageFile, Peek
from gpu_pca.io.images.pictures import DamagedImageError, Unreadable, damage

# EXIF's orientations, by the signs of the four entries of a display matrix that turn and mirror a frame.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# Earlier releases convert every frame by the colours of BT.601, whatever it states.
_OLDEST_PYAV = 17
# The frames that a decoder may refer to, and those that its threads work on.
_FRAMES_HELD = 24
_THREADS = 4


class Frame(pictures.Picture):
    def __init__(self, frame: Any) -> None:
        if frame.is_corrupt:
            raise ValueError("it is damaged")
        colour = not frame.format.name.startswith(("gray", "ya"))
        is_deep = not colour and frame.format.components[0].bits > 8
        self.stored_size = (frame.width, frame.height)
        self._orientation = _orientation_of(frame)
        self.pixels = np.atleast_3d(frame.to_ndarray(format="rgb24" if colour else "gray16le" if is_deep else "gray"))
        needed = pictures.working_bytes(frame.width * frame.height, self.pixels.dtype, colour)
        self.header = pictures.Header(self.pixels.dtype, colour, False, needed)
        self.nbytes = self.pixels.nbytes

    def decode(self) -> pictures.Pixels:
        return self.pixels


def _orientation_of(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    a, b, c, d = np.sign(entries).tolist()
    if (a, b, c, d) not in _ORIENTATIONS:
        raise ValueError("it is to be shown at an angle that is no multiple of 90°; convert it with ffmpeg")
    return _ORIENTATIONS[a, b, c, d]


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """Decode the frames, and refuse to go past one that H.264's decoder has dropped without a word.

    Those before the first may be dropped: in a clip that starts at an open GOP, they refer to what was cut off.
    """
    is_checked = stream.codec_context.name == "h264" and container.format.name != "avi"  # AVI has no times of showing
    awaited: set[int] = set()
    shown = math.inf
    for packet in container.demux(stream):
        if is_checked and packet.pts is not None and not packet.is_discard:
            awaited.add(packet.pts)
        for frame in packet.decode():
            is_checked = is_checked and frame.pts is not None and not frame.interlaced_frame
            if is_checked and any(shown < time < frame.pts for time in awaited):
                raise ValueError("a frame is lost")
            awaited = {time for time in awaited if is_checked and time > frame.pts}
            shown = frame.pts
            yield frame
    if any(time > shown for time in awaited if is_checked):
        raise ValueError("a frame is lost")


class Video(FileSet):
    sequential = True

    def __init__(self, path: str | Url, name: str, label: str) -> None:
        self.path = path
        self.name = name
        self.label = label

    def paths(self) -> Iterator[str | Url]:
        yield self.path

    def __iter__(self) -> Iterator[ImageFile]:
        """A fault takes the place of the rest, and is reported or skipped as a damaged image is."""
        count = 0
        try:
            with damage(), self._opened() as (container, stream):
                for frame in _frames(container, stream):
                    yield ImageFile(f"{self.label}#{count + 1}", self.path, Frame(frame), count, labels={})
                    count += 1
                if not count:
                    raise ValueError("it has no frames")
        except DamagedImageError as error:
            yield ImageFile(f"{self.label} from frame {count + 1}", self.path, Unreadable(error), count, labels={})

    def peek(self, wanted: int) -> Peek:
        sample = list(islice(self, 1))
        count = 1
        if isinstance(sample[0].member, Frame):
            with reading(self.name), self._opened() as (container, stream):
                # Headers count frames that an edit hides, or give only a duration, in microseconds.
                count = stream.frames or round((container.duration or 0) * (stream.average_rate or 25) / 10**6) or 1
        held = _FRAMES_HELD * sample[0].member_bytes
        return Peek(sample, count, False, False, "/" in self.label, read_overhead=held)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        av = require("av", "video", f"Reading {self.name}")
        if int(av.__version__.partition(".")[0]) < _OLDEST_PYAV:
            raise InputError(
                f"Reading {self.name} needs PyAV {_OLDEST_PYAV} or later, since {av.__version__} gives most videos "
                f'wrong colours. Upgrade it with: pip install "av>={_OLDEST_PYAV}"'
            )
        with open_bytes(self.path) as file:
            demuxer = formats.checked_container(file, as_location(self.path).stat().st_size)
            file.seek(0)
            # Left to guess, FFmpeg would also follow a playlist to other files and hosts.
            limit = {"max_pixels": str(formats.MAX_PIXELS)}
            with av.open(file, format=demuxer, options=limit, metadata_errors="replace") as container:
                if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                    raise ValueError("it has no video stream that can be decoded")
                pictures.checked_pixels((stream.width, stream.height))
                # H.264 marks its damaged frames. "explode" would also refuse a clip that was cut at an open GOP.
                is_marked = stream.codec_context.name == "h264"
                stream.codec_context.options = limit if is_marked else {**limit, "err_detect": "explode"}
                stream.thread_type, stream.thread_count = "AUTO", _THREADS
                yield container, stream
