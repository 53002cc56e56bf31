"""The frames of a video, through PyAV. They can only be decoded in order, so that is done as they are listed."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from gpu_pca.errors import require
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.streams import open_bytes
from gpu_pca.io.fetch.urls import Url, as_location
from gpu_pca.io.images import formats, pictures
from gpu_pca.io.images.files import FileSet, ImageFile, Peek
from gpu_pca.io.images.pictures import DamagedImageError, damage

_ORIENTATIONS = {0: 1, 90: 8, 180: 3, 270: 6}  # by the anticlockwise turn that shows a frame upright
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
        self._orientation = _ORIENTATIONS.get(round(frame.rotation) % 360, 1)
        self.pixels = np.atleast_3d(frame.to_ndarray(format="rgb24" if colour else "gray16le" if is_deep else "gray"))
        needed = pictures.working_bytes(frame.width * frame.height, self.pixels.dtype, colour)
        self.header = pictures.Header(self.pixels.dtype, colour, False, needed)
        self.nbytes = self.pixels.nbytes

    def decode(self) -> pictures.Pixels:
        return self.pixels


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
                for frame in container.decode(stream):
                    yield ImageFile(f"{self.label}#{count + 1}", self.path, Frame(frame), count, labels={})
                    count += 1
                if not count:
                    raise ValueError("it has no frames")
        except DamagedImageError as error:
            yield ImageFile(f"{self.label} from frame {count + 1}", self.path, error, count, labels={})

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
        with open_bytes(self.path) as file:
            demuxer = formats.checked_container(file, as_location(self.path).stat().st_size)
            file.seek(0)
            # Left to guess, FFmpeg would also follow a playlist to other files and hosts.
            limit = {"max_pixels": str(formats.MAX_PIXELS)}
            with av.open(file, format=demuxer, options=limit, metadata_errors="replace") as container:
                if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                    raise ValueError("it has no video stream that can be decoded")
                pictures.checked_pixels((stream.width, stream.height))
                stream.codec_context.options = {**limit, "err_detect": "explode"}
                stream.thread_type, stream.thread_count = "AUTO", _THREADS
                yield container, stream
