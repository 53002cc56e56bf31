"""Ordinary JPEG and PNG files, decoded with almost no work under the interpreter lock.

Pillow spends longer in Python on a file than libjpeg does on a thumbnail, so its threads mostly wait for each other.
Here a header is only skimmed. Whatever is unusual or fails goes to Pillow, so the pixels and the errors are Pillow's.
"""

import io
import struct
import zlib
from contextlib import suppress

import imagecodecs
import numpy as np
from PIL import Image

from gpu_pca.arrays import Array
from gpu_pca.io.images import formats
from gpu_pca.io.images.pictures import BYTE, Header, Picture, Pixels, checked_orientation, upright_size, working_bytes
from gpu_pca.io.images.pillow import PillowPicture
from gpu_pca.io.images.transforms import Resize

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_SEQUENTIAL, _PROGRESSIVE, _SCAN, _METADATA = (0xC0, 0xC1), 0xC2, 0xDA, 0xE1
# Tables, the restart interval, comments and other programs' segments.
_PASSED_OVER = frozenset({0xC4, 0xDB, 0xDD, 0xFE, 0xE0, *range(0xE2, 0xF0)})
_SEGMENT = struct.Struct(">BBH").unpack_from
_FRAME = struct.Struct(">BHHB").unpack_from
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ORIENTATION_TAG, _ONE_SHORT = 274, (3, 1)
_REDUCTIONS = (8, 4, 2)

_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND\xaeB`\x82"
_PNG_SIGNATURE_BYTES = 8
_PNG_HEADER = struct.Struct(">IIBBxxB").unpack_from
_CHECKSUM = struct.Struct(">I").unpack_from
_CHUNK = struct.Struct(">I4s").unpack_from
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}  # by colour type
# The header, the pixels, and what changes neither them nor the orientation. Text can do that, under some keywords.
_PLAIN_CHUNKS = frozenset(b"IHDR IDAT pHYs sRGB gAMA cHRM cICP iCCP sBIT bKGD tIME tEXt zTXt iTXt".split())
_TURNING_TEXT = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif", b"xmp")


class PlainPicture(Picture):
    """A whole file of 8-bit grey or RGB. `shape` is that of the pixels as stored, with any alpha."""

    def __init__(self, contents: bytes, shape: tuple[int, int, int], orientation: int, resize: Resize | None) -> None:
        self.contents = contents
        self.shape = shape
        self._orientation = orientation
        self.resize = resize

    @property
    def stored_size(self) -> tuple[int, int]:  # type: ignore[override]
        return self.shape[1], self.shape[0]

    @property
    def header(self) -> Header:  # type: ignore[override]
        height, width, channels = self.shape
        needed = working_bytes(height * width // self._reduction() ** 2, BYTE, channels > 1)
        if self.contents.startswith(_JPEG_START) and _jpeg_frame(self.contents)[2]:
            needed += 8 * height * width  # a progressive file holds all its coefficients
        return Header(BYTE, channels > 1, channels == 4, needed)

    def decode_into(self, pixels: Array) -> bool:
        """Fill an array of `shape` with the upright image. Returns False if that takes more than decoding."""
        return self._orientation == 1 and self.shape[2] < 4 and self._fills(pixels)

    def decode(self) -> Pixels:
        if (reduction := self._reduction()) > 1:
            with suppress(ValueError):
                return self._reduced(reduction)
        elif self._fills(pixels := np.empty(self.shape, BYTE)):
            return pixels[:, :, :3]
        plugin = "Jpeg" if self.contents.startswith(_JPEG_START) else "Png"
        return PillowPicture(io.BytesIO(self.contents), plugin, self.resize).decode()

    def _fills(self, pixels: Array) -> bool:
        # Not png_decode, which can crash the process when it reports damage.
        decode = imagecodecs.jpeg8_decode if self.contents[0] == 0xFF else imagecodecs.spng_decode
        try:
            decode(self.contents, out=pixels)
        except (RuntimeError, ValueError):
            return False
        return True

    def _scaled_size(self) -> tuple[int, int]:
        assert self.resize
        return upright_size(self.resize.scaled_size(self.size), self.orientation)

    def _reduction(self) -> int:
        """Return by how much libjpeg may shrink the image as it decodes, which takes a fraction of the time."""
        if not self.resize or not self.contents.startswith(_JPEG_START):
            return 1
        width, height = self._scaled_size()
        most = min(self.shape[1] // width, self.shape[0] // height)
        return next((reduction for reduction in _REDUCTIONS if reduction <= most), 1)

    def _reduced(self, reduction: int) -> Image.Image:
        """Do what Pillow's `draft` does, with the arguments that it gives its decoder."""
        height, width, channels = self.shape
        mode = "RGB" if channels == 3 else "L"
        size = -(-width // reduction), -(-height // reduction)
        image = Image.frombytes(mode, size, self.contents, "jpeg", mode, "", reduction, 0)
        # The box leaves out the part of the last reduced pixel that lies beyond the image.
        return image.resize(
            self._scaled_size(), Image.Resampling.BICUBIC, (0, 0, width / reduction, height / reduction)
        )


def plain_picture(contents: bytes, resize: Resize | None) -> PlainPicture | None:
    """Return None for a file that is not plainly a whole JPEG or PNG of 8-bit grey or RGB."""
    shape = None
    orientation = 1
    try:
        # libjpeg makes up the rest of a file that is cut short.
        if contents.endswith(_JPEG_END) and contents.startswith(_JPEG_START):
            shape, orientation, _ = _jpeg_frame(contents)
        elif contents.endswith(_PNG_END) and contents.startswith(_PNG_START):
            shape = _png_shape(contents)
    except struct.error:
        return None
    if shape is None or not 0 < shape[0] * shape[1] <= formats.MAX_PIXELS:
        return None
    return PlainPicture(contents, shape, orientation, resize)


def _jpeg_frame(contents: bytes) -> tuple[tuple[int, int, int] | None, int, bool]:
    """Return the shape, or None for an unusual file; the orientation; and whether the file is progressive."""
    shape, progressive = None, False
    metadata = []
    position = 2
    while True:
        mark, kind, length = _SEGMENT(contents, position)
        if mark != 0xFF or length < 2:
            return None, 1, False
        if kind in _PASSED_OVER:
            pass
        elif kind == _SCAN:
            break
        elif kind == _METADATA:
            metadata.append(contents[position + 4 : position + 2 + length])
        elif kind in _SEQUENTIAL or kind == _PROGRESSIVE:
            bits, height, width, channels = _FRAME(contents, position + 4)
            shape = (height, width, channels) if bits == 8 and channels in (1, 3) else None
            progressive = kind == _PROGRESSIVE
        else:
            return None, 1, False
        position += 2 + length
    orientation = _orientation_in(metadata) if metadata else 1
    return (shape, orientation, progressive) if orientation else (None, 1, False)


def _orientation_in(segments: list[bytes]) -> int | None:
    """Read the first directory of the EXIF. Returns None if the orientation may be given in some other way."""
    exifs = [segment[6:] for segment in segments if segment.startswith(b"Exif\0\0")]
    if len(exifs) > 1:
        return None
    for exif in exifs:
        if (order := _BYTE_ORDERS.get(exif[:4])) is None:
            return None
        start = struct.unpack_from(order + "I", exif, 4)[0] + 2
        stop = start + 12 * struct.unpack_from(order + "H", exif, start - 2)[0]
        for tag, kind, count, value in struct.iter_unpack(order + "HHIH2x", exif[start:stop]):
            if tag == _ORIENTATION_TAG:
                return checked_orientation(value) if (kind, count) == _ONE_SHORT else None
    return None if any(b"tiff:Orientation" in segment for segment in segments) else 1


def _png_shape(contents: bytes) -> tuple[int, int, int] | None:
    """Return the shape, or None if the file is unusual or fails a checksum, which the decoder would not notice."""
    width, height, bits, colour_type, interlaced = _PNG_HEADER(contents, len(_PNG_START))
    if bits != 8 or interlaced or colour_type not in _PNG_CHANNELS:
        return None
    position, end = _PNG_SIGNATURE_BYTES, len(contents) - len(_PNG_END)
    view = memoryview(contents)
    while position < end:
        length, kind = _CHUNK(contents, position)
        start, position = position + 8, position + 12 + length
        if kind not in _PLAIN_CHUNKS or contents.startswith(_TURNING_TEXT, start):
            return None
        if zlib.crc32(view[start - 4 : position - 4]) != _CHECKSUM(contents, position - 4)[0]:
            return None
    return (height, width, _PNG_CHANNELS[colour_type]) if position == end else None
