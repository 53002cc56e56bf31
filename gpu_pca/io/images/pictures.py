"""What a decoder gives: an image whose header has been read, and its pixels on request."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from gpu_pca.arrays import Array, DType
from gpu_pca.errors import InputError
from gpu_pca.io.images import formats

Size = tuple[int, int]  # width, height
# Pillow's image in mode L or RGB, or an array of height × width × channels. Converting between them takes a copy,
# so pixels keep their form until a stage needs the other.
Pixels: TypeAlias = Image.Image | Array
BYTE: DType = np.dtype(np.uint8)


class Header(NamedTuple):
    dtype: DType
    colour: bool
    alpha: bool
    working_bytes: int  # what decoding and transforming hold at their peak
    animated: bool = False
    bands: int = 0  # where there are 2, or over 3. With `colour`, the first are red, green and blue
    has_gaps: bool = False  # it can mark pixels as missing


class Picture(ABC):
    header: Header
    stored_size: Size
    nbytes = 0  # what it holds before `decode`
    _orientation = 1

    @property
    def orientation(self) -> int:
        """Its EXIF orientation. Finding that may mean reading the whole file."""
        return self._orientation

    @property
    def size(self) -> Size:
        """Its width and height when it is upright."""
        return upright_size(self.stored_size, self.orientation)

    @abstractmethod
    def decode(self) -> Pixels:
        """Return the pixels, not yet turned upright."""


class DamagedImageError(Exception):
    """What `skip_bad` skips. Its text is the reason."""


class Unreadable(Picture):
    """Stands for an image that could not be opened, and raises that fault when its size or its pixels are asked for."""

    def __init__(self, error: DamagedImageError) -> None:
        self.error = error

    @property
    def size(self) -> Size:
        raise self.error

    def decode(self) -> Pixels:
        raise self.error


class MissingPixelError(DamagedImageError):
    """The file marks a pixel as having no data, and gaps are not allowed."""


@contextmanager
def damage() -> Iterator[None]:
    """Take any failure inside for damage to the file, since decoders share no exception class."""
    try:
        yield
    except (DamagedImageError, InputError, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise DamagedImageError(reason) from error


def upright_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def checked_orientation(tag: object) -> int:
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1


def checked_pixels(size: Size) -> int:
    if (pixels := size[0] * size[1]) > formats.MAX_PIXELS:
        raise ValueError(f"it has {size[0]:,}×{size[1]:,} pixels, and the limit is {formats.MAX_PIXELS:,}")
    return pixels


def working_bytes(pixels: int, dtype: DType, colour: bool) -> int:
    """Count the decoded image, a converted and a turned copy, and for deep pixels a float32 plane to resize."""
    return pixels * (3 * (4 if colour else 1) * dtype.itemsize + (0 if dtype == BYTE else 8))
