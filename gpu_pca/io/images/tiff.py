"""TIFF pages through tifffile, which keeps every sample type that Pillow would cut down or refuse."""

import json
import math
import struct
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from gpu_pca.arrays import DOUBLE, Array
from gpu_pca.errors import require
from gpu_pca.io.arrays.encoding import Encoding, dtype_with_gaps, fill_markers
from gpu_pca.io.images import pictures
from gpu_pca.io.images.formats import MAX_BAND_VALUES

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_CHANNELS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_JPEG = (6, 7)
_ORIENTATION_TAG, _GDAL_NODATA_TAG = 274, 42113


class Page(NamedTuple):
    offset: int  # of its directory, so that reaching it does not mean walking the pages before it
    frame: int = 0  # ImageJ stores a long stack as one page followed by bare frames
    mask_offset: int | None = None  # of a page that is 0 where this one has no data


class Tiff:
    def __init__(self, file: IO[bytes], allows_gaps: bool = False) -> None:
        self.allows_gaps = allows_gaps
        self.library = require("tifffile", "images", "Reading TIFF")
        file.seek(0)
        self.file = file
        # For ScanImage's files, tifffile would work out where the pages lie, and can miss the last one.
        self.tiff = self.library.TiffFile(file, is_scanimage=False)

    def pages(self) -> list[Page]:
        """List the images in the file, without thumbnails and masks."""
        found: list[Page] = []
        described = []  # the pages that may stand for several frames
        for page in self.tiff.pages:
            if not page.is_reduced and not page.is_mask:
                found.append(Page(page.offset))
                if len(found) == 1 or "truncated" in page.description:
                    described.append(page)
            elif not page.is_reduced and found:
                found[-1] = found[-1]._replace(mask_offset=page.offset)
        # tifffile stops at a page that lies beyond the end of the file, and only logs it.
        self.file.seek(self.tiff.pages.next_page_offset)
        layout = self.tiff.tiff
        if not found or struct.unpack(layout.offsetformat, self.file.read(layout.offsetsize))[0]:
            raise ValueError(f"it breaks off after {len(found):,} pages")
        frames = {page.offset: self._frames_in(page, len(found) == 1) for page in described}
        return [page._replace(frame=frame) for page in found for frame in range(frames.get(page.offset, 1))]

    def _frames_in(self, page: Any, is_alone: bool) -> int:
        """Count the images that follow one another in a page's data."""
        frames = 1
        if is_alone and page.is_imagej:
            frames = self.tiff.imagej_metadata.get("images", 1)
        elif page.is_shaped and page.shaped_description.startswith("{"):
            description = json.loads(page.shaped_description)
            frames = math.prod(description["shape"]) // page.size if is_alone or description.get("truncated") else 1
        elif is_alone and (page.is_shaped or page.is_stk):
            frames = self.tiff.series[0].size // page.size
        if frames > 1 and not page.is_final:
            raise ValueError(f"it should hold {frames:,} images and has one")
        return max(1, int(frames))

    def picture(self, page: Page) -> "TiffPicture":
        mask = None if page.mask_offset is None else self._page_at(page.mask_offset)
        return TiffPicture(self._page_at(page.offset), page.frame, mask, self.allows_gaps)

    def _page_at(self, offset: int) -> Any:
        self.tiff.filehandle.seek(offset)
        return self.library.TiffPage(self.tiff, 0)


def _band_positions(page: Any, channels: int) -> list[int]:
    """List the samples past the colours that are measurements: those that are not marked as alpha."""
    extra = range(channels, page.samplesperpixel)
    if len(extra) == 1 and channels > 1 and not page.is_geotiff:  # photo editors save a mask without that mark
        return []
    return [
        position for position, mark in zip(extra, (*page.extrasamples, *[0] * len(extra)), strict=False) if not mark
    ]


class TiffPicture(pictures.Picture):
    def __init__(self, page: Any, frame: int, mask: Any, allows_gaps: bool) -> None:
        self.page = page
        self.frame = frame
        self.mask = mask
        self.allows_gaps = allows_gaps
        self._orientation = pictures.checked_orientation(page.tags.valueof(_ORIENTATION_TAG))
        self.no_data = page.tags.valueof(_GDAL_NODATA_TAG, "").replace(",", ".")  # some locales write a comma
        self.stored_size = (page.imagewidth, page.imagelength)
        pixels = pictures.checked_pixels(self.stored_size)
        self.channels = _CHANNELS.get(page.photometric, 0)
        extra = page.samplesperpixel - self.channels
        bands = _band_positions(page, self.channels)
        unfit = extra < 0 or (bands and page.photometric not in (_BLACK_IS_ZERO, _RGB))
        if not self.channels or unfit or page.imagedepth > 1 or page.dtype.kind not in "biuf":
            kind = getattr(page.photometric, "name", page.photometric)
            raise ValueError(
                f"its pages ({kind}, shape {page.shape}, {page.dtype}) are not grey, RGB, spectral, palette or CMYK "
                "images; save such data as .npy, HDF5 or zarr"
            )
        if pixels * page.samplesperpixel > MAX_BAND_VALUES:
            raise ValueError(f"its pages have the shape {page.shape}, and the limit is {MAX_BAND_VALUES:,} values")
        self.kept = [*range(self.channels), *bands] if 0 < len(bands) < extra else slice(self.channels + len(bands))
        count = self.channels + len(bands)
        colour = self.channels > 1 or count == 3
        if page.photometric == _PALETTE:
            colour = bool((page.colormap != page.colormap[0]).any())
        dtype = pictures.BYTE if page.photometric == _PALETTE or page.dtype == bool else page.dtype
        needed = pictures.working_bytes(pixels, dtype, colour) + 2 * page.nbytes
        spectral = count if bands and count != 3 else 0
        has_gaps = bool(self.no_data) or mask is not None
        if has_gaps and allows_gaps:
            needed += pictures.working_bytes(pixels * max(1, spectral), DOUBLE, colour)
        self.header = pictures.Header(dtype, colour, extra > len(bands), needed, bands=spectral, has_gaps=has_gaps)

    def decode(self) -> pictures.Pixels:
        """Return the pixels, as floats with NaN if the file marks any as missing and that is allowed."""
        values = self._samples()[:, :, self.kept]
        missing = self._missing(values) if self.header.has_gaps else None
        pixels = self._as_shown(values)
        if missing is None or not missing.any():
            return pixels
        floats = np.atleast_3d(np.array(pixels, dtype_with_gaps(self.header.dtype)))
        if self.page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):  # each colour comes of all the samples
            missing = missing.any(axis=2)
        floats[missing] = np.nan
        return floats

    def _as_shown(self, values: Array) -> pictures.Pixels:
        page = self.page
        if page.photometric == _PALETTE:
            # The table is meant to hold 16 bits, but some programs write 8.
            table = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            return table.astype(np.uint8)[values[:, :, 0].astype(np.uint16), : 3 if self.header.colour else 1]
        if page.bitspersample in (1, 2, 4):
            values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        if page.photometric == _WHITE_IS_ZERO and values.dtype.kind == "u":
            return (2 ** max(8, page.bitspersample) - 1) - values
        if page.photometric == _CMYK or (page.photometric == _YCBCR and page.compression not in _JPEG):
            if values.dtype != np.uint8:
                raise ValueError("CMYK and YCbCr are read only at 8 bits; save it as RGB")
            mode = "CMYK" if page.photometric == _CMYK else "YCbCr"
            return Image.frombytes(mode, self.stored_size, values.tobytes()).convert("RGB")
        return values

    def _missing(self, values: Array) -> Array:
        """Find, or refuse, the samples that have no data. GDAL marks them by a value, or by a mask page."""
        missing = Encoding(fill_markers(self.no_data, "its no-data value") if self.no_data else ())
        if self.mask is not None and self.mask.shape == values.shape[:2]:
            values = np.ma.masked_array(values, np.broadcast_to(self.mask.asarray()[..., None] == 0, values.shape))
        if self.allows_gaps:
            return missing.mask(values)
        if found := missing.find(values.reshape(len(values), -1)):
            y, column, reason = found
            x = column // values.shape[2]
            raise pictures.MissingPixelError(f"a value is missing: the pixel at x={x}, y={y} {reason}")
        return None

    def _samples(self) -> Array:
        page = self.page
        handle = page.parent.filehandle
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if end + self.frame * page.nbytes > handle.size and not page.parent.is_lsm:
            raise ValueError("it is cut short")
        if self.frame:
            handle.seek(page.dataoffsets[0] + self.frame * page.nbytes)
            values = handle.read_array(page.parent.byteorder + page.dtype.char, page.size)
        else:
            values = page.asarray(maxworkers=1)
        planes, _, height, width, _ = page.shaped
        return np.moveaxis(values.reshape(planes, height, width, -1), 0, 2).reshape(height, width, -1)
