"""Decoding through Pillow, which has the last word on every format but TIFF and HEIC, and HEIC through libheif."""

import io
import struct
import zlib
from functools import cache
from importlib import import_module, util
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageMode

from gpu_pca.arrays import Array, DType, spans
from gpu_pca.errors import require
from gpu_pca.io.images import pictures
from gpu_pca.io.images.formats import checked_container
from gpu_pca.io.images.pictures import BYTE, Header, Picture, Pixels, upright_size
from gpu_pca.io.images.transforms import Resize
from gpu_pca.sizes import MIB

_WORD: DType = np.dtype(np.uint16)
_PNG_SIGNATURE_BYTES = 8
# The chunks of a PNG that can hold an orientation, as EXIF or XMP.
_PNG_METADATA = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")


class PillowPicture(Picture):
    def __init__(self, file: IO[bytes], plugin: str, resize: Resize | None) -> None:
        # Image.open would try other plugins, and apply a pixel limit that only a global can change.
        reader = getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
        image = reader(file)
        self.file = file
        self.image = image
        self.stored_size = image.size
        pixels = pictures.checked_pixels(image.size)
        self._orientation = 0
        self.deep = _is_deep(image)
        colour, alpha = _has_colour(image), image.has_transparency_data
        # JPEG decodes at 1/2, 1/4 or 1/8 of the size in a fraction of the time. Pillow calls that a draft.
        self.draft_box = None
        if resize and plugin == "Jpeg":
            self.scaled_size = upright_size(resize.scaled_size(self.size), self.orientation)
            if (draft := image.draft(None, self.scaled_size)) and image.size != self.stored_size:
                self.draft_box = draft[1]
        dtype = _WORD if self.deep else BYTE
        needed = pictures.working_bytes(image.width * image.height, dtype, colour or alpha)
        if image.info.get("progressive") or plugin in ("WebP", "Avif"):  # these hold whole-image buffers of their own
            needed += 8 * pixels
        animated = plugin != "Jpeg" and getattr(image, "is_animated", False)
        self.header = Header(dtype, colour, alpha, needed, animated)

    @property
    def orientation(self) -> int:
        self._read_metadata()
        return self._orientation

    def _read_metadata(self) -> None:
        if not self._orientation:
            if self.image.format == "PNG":
                self.image.info.update(_png_metadata(self.file))
            self._orientation = _orientation_of(self.image)

    def decode(self) -> Pixels:
        self._read_metadata()
        if self.deep:
            return self._decode_deep()[:, :, : 3 if self.header.colour else 1]
        _load_whole(self.image, self.file)
        image = _in_bytes(self.image, self.header.colour)
        if self.draft_box:
            # The box leaves out the part of the last reduced pixel that lies beyond the image.
            image = image.resize(self.scaled_size, Image.Resampling.BICUBIC, self.draft_box)
        return image

    def _decode_deep(self) -> Array:
        """Read the stored values. Pillow cuts 16-bit colour to 8 bits, and stretches a PGM's values to fill 16."""
        width, height = self.image.size
        codec, _, offset, _ = self.image.tile[0]
        if self.image.format == "PPM":
            self.file.seek(offset)
            count = width * height * len(self.image.getbands())
            if codec == "ppm_plain":
                values = np.array(self.file.read().split()[:count], _WORD)
            else:
                values = np.frombuffer(self.file.read(2 * count), ">u2")
            if values.size < count:
                raise ValueError("it is cut short")
        elif self.image.mode == "I;16":
            _load_whole(self.image, self.file)
            values = np.asarray(self.image)
        else:
            self.file.seek(0)
            values = imagecodecs.png_decode(self.file.read())
        return values.reshape(height, width, -1)


class ObjectPicture(Picture):
    """One of the caller's Pillow images, which is left as it is."""

    def __init__(self, image: Image.Image) -> None:
        image.load()
        self.image = image
        self.stored_size = image.size
        self._orientation = _orientation_of(image)
        depth = np.dtype(ImageMode.getmode(image.mode).typestr).newbyteorder("=") if image.mode != "1" else BYTE
        colour = Image.getmodebase(image.mode) == "RGB"
        if image.mode in ("P", "PA"):
            table = np.reshape(image.getpalette() or [], (-1, 3))
            colour = bool((table[:, 1:] != table[:, :1]).any())
        needed = pictures.working_bytes(image.width * image.height, depth, colour)
        self.header = Header(depth, colour, image.has_transparency_data, needed)

    def decode(self) -> Pixels:
        if self.header.dtype == BYTE:
            return _in_bytes(self.image, self.header.colour)
        return np.atleast_3d(np.asarray(self.image, self.header.dtype))


class HeifPicture(Picture):
    """A HEIC photo, which libheif turns upright. Using that as a Pillow plugin would change a global."""

    def __init__(self, file: IO[bytes]) -> None:
        data = file.read()
        checked_container(io.BytesIO(data), len(data))
        self.heif = require("pillow_heif", "heic", "Reading HEIC").open_heif(data)
        self.stored_size = self.heif.size
        pixels = pictures.checked_pixels(self.stored_size)
        colour = self.heif.mode.startswith("RGB")
        dtype = _WORD if ";16" in self.heif.mode else BYTE
        needed = pictures.working_bytes(pixels, dtype, colour) + 8 * pixels
        self.header = Header(dtype, colour, self.heif.has_alpha, needed, animated=len(self.heif) > 1)

    def decode(self) -> Pixels:
        values = np.atleast_3d(np.array(self.heif))
        if values.shape[1::-1] != self.stored_size:
            raise ValueError("its pixels do not have the size that its header gives")
        return values[:, :, : 3 if self.header.colour else 1]


def _orientation_of(image: Image.Image) -> int:
    if not any(key in image.info for key in ("exif", "xmp", "Raw profile type exif")):
        return 1
    try:
        # PNG's own getexif would decode the pixels.
        return pictures.checked_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
    except (SyntaxError, ValueError, struct.error):  # viewers, too, show the pixels as stored
        return 1


def _in_bytes(image: Image.Image, colour: bool) -> Image.Image:
    """Convert an image to mode RGB or L, keeping the colours that lie under transparent pixels."""
    mode = "RGB" if colour else "L"
    if image.mode == mode:
        return image
    if "transparency" in image.info:
        image = image.copy()
        del image.info["transparency"]
    return image.convert(mode)


def _load_whole(image: Any, file: IO[bytes]) -> None:
    """Raise on a damaged file, even where the host program has set Pillow's LOAD_TRUNCATED_IMAGES."""
    if ImageFile.LOAD_TRUNCATED_IMAGES and image.format not in ("WEBP", "AVIF"):  # their libraries ignore the setting
        if image.format == "JPEG":
            image.load_read = file.read  # its own would make up an ending
        _default_image_file().ImageFile.load(image)
    else:
        image.load()


@cache
def _default_image_file() -> Any:
    """Load a private copy of PIL.ImageFile, with its default settings. Other threads may rely on the real one's."""
    spec: Any = ImageFile.__spec__
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _png_metadata(file: IO[bytes]) -> dict[Any, Any]:
    """Go through a PNG's chunks, checking those of the pixels against their checksums.

    Pillow skips those checksums, and sees what follows the pixels only once it has decoded them.
    """
    parser = import_module("PIL.PngImagePlugin").PngStream(file)
    file.seek(_PNG_SIGNATURE_BYTES)
    while len(start := file.read(8)) == 8 and start[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", start)
        end = file.tell() + length + 4
        if kind in _PNG_METADATA:
            parser.call(kind, file.tell(), length)
        elif kind == b"IDAT":
            checksum = zlib.crc32(kind)
            for piece in spans(length, MIB):
                checksum = zlib.crc32(file.read(piece.stop - piece.start), checksum)
            if file.read(4) != struct.pack(">I", checksum):
                raise ValueError("its pixels are cut short or fail their checksum")
        file.seek(end)
    return dict(parser.im_info)


def _is_deep(image: ImageFile.ImageFile) -> bool:
    if image.format not in ("PNG", "PPM"):
        return False
    layout: Any = image.tile[0].args
    if image.format == "PNG":
        return ";16" in layout
    return image.mode == "I" or (isinstance(layout, tuple) and layout[-1] > 255)


def _has_colour(image: ImageFile.ImageFile) -> bool:
    if image.mode == "P" and image.palette is not None:
        layout, entries = image.palette.getdata()
        table = np.frombuffer(bytes(entries), BYTE).reshape(-1, len(layout))
        return bool((table[:, 1:3] != table[:, :1]).any())
    # Pillow calls 16-bit grey with alpha RGBA.
    return image.mode not in ("1", "L", "LA", "I", "I;16") and not (
        image.format == "PNG" and image.tile[0].args == "LA;16B"
    )
