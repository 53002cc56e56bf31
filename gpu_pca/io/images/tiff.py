"""TIFF pages through tifffile, which keeps every sample type that Pillow would cut down or refuse."""

import struct
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from gpu_pca.arrays import Array
from gpu_pca.errors import require
from gpu_pca.io.arrays.encoding import Encoding, fill_markers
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
    def __init__(self, file: IO[bytes]) -> None:
        self.library = require("tifffile", "images", "Reading TIFF")
        file.seek(0)
        self.file = file
        # For ScanImage's files, tifffile would work out where the pages lie, and can miss the last one.
        self.tiff = self.library.TiffFile(file, is_scanimage=False)

    def pages(self) -> list[Page]:
        """The images in the file, without thumbnails and masks."""
        found: list[Page] = []
        for page in self.tiff.pages:
            if not page.is_reduced and not page.is_mask:
                found.append(Page(page.offset))
            elif not page.is_reduced and found:
                found[-1] = found[-1]._replace(mask_offset=page.offset)
        # tifffile stops at a page that lies beyond the end of the file, and only logs it.
        self.file.seek(self.tiff.pages.next_page_offset)
        layout = self.tiff.tiff
        if not found or struct.unpack(layout.offsetformat, self.file.read(layout.offsetsize))[0]:
            raise ValueError(f"it breaks off after {len(found):,} pages")
        if len(found) > 1:
            return found
        first = self.tiff.pages.first
        if first.is_imagej:
            frames = self.tiff.imagej_metadata.get("images", 1)
        else:
            frames = self.tiff.series[0].size // first.size if first.is_shaped or first.is_stk else 1
        if frames > 1 and not first.is_final:
            raise ValueError(f"it should hold {frames:,} images and has one")
        return [found[0]._replace(frame=frame) for frame in range(max(1, frames))]

    def picture(self, page: Page) -> "TiffPicture":
        mask = None if page.mask_offset is None else self._page_at(page.mask_offset)
        return TiffPicture(self._page_at(page.offset), page.frame, mask)

    def _page_at(self, offset: int) -> Any:
        self.tiff.filehandle.seek(offset)
        return self.library.TiffPage(self.tiff, 0)


def _band_positions(page: Any, channels: int) -> list[int]:
    """The samples past the colours are measurements, unless they are marked as alpha."""
    extra = range(channels, page.samplesperpixel)
    if len(extra) == 1 and channels > 1 and not page.is_geotiff:  # photo editors save a mask without that mark
        return []
    return [
        position for position, mark in zip(extra, (*page.extrasamples, *[0] * len(extra)), strict=False) if not mark
    ]


class TiffPicture(pictures.Picture):
    def __init__(self, page: Any, frame: int, mask: Any) -> None:
        self.page, self.frame, self.mask = page, frame, mask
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
        self.header = pictures.Header(dtype, colour, extra > len(bands), needed, bands=spectral)

    def _read_orientation(self) -> int:
        return pictures.checked_orientation(self.page.tags.valueof(_ORIENTATION_TAG))

    def decode(self) -> pictures.Pixels:
        page = self.page
        values = self._samples()[:, :, self.kept]
        self._refuse_missing(values)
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

    def _refuse_missing(self, values: Array) -> None:
        """GDAL marks pixels that have no data by a value, or by a mask page."""
        nodata = self.page.tags.valueof(_GDAL_NODATA_TAG, "").replace(",", ".")  # some locales write a comma
        missing = Encoding(fill_markers(nodata, "its no-data value") if nodata else ())
        if self.mask is not None and self.mask.shape == values.shape[:2]:
            values = np.ma.masked_array(values, np.broadcast_to(self.mask.asarray()[..., None] == 0, values.shape))
        for band in range(values.shape[2]):
            if found := missing.find(values[:, :, band]):
                y, x, reason = found
                raise ValueError(f"a value is missing: the pixel at x={x}, y={y} {reason}")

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
            if page.compression != 1:
                require("imagecodecs", "images", "Reading compressed TIFF")
            values = page.asarray(maxworkers=1)
        planes, _, height, width, _ = page.shaped
        return np.moveaxis(values.reshape(planes, height, width, -1), 0, 2).reshape(height, width, -1)
