"""The stages between a decoded image and its row. Each takes pixels and gives pixels, so they go in any order.

Pillow works on 8-bit pixels. It has no colour modes for deeper ones, so NumPy does the same for those.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from gpu_pca.arrays import Array, DType
from gpu_pca.io.images.pictures import BYTE, Pixels, Size
from gpu_pca.io.options import ReadOptions

# What shows an image upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation == 1:
        return pixels
    if isinstance(pixels, Image.Image):
        return pixels.transpose(_TURNS[orientation])
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def colours_only(pixels: Pixels) -> Pixels:
    """Leave out the bands that follow red, green and blue."""
    return pixels if isinstance(pixels, Image.Image) else pixels[:, :, :3]


def to_grey(pixels: Pixels) -> Pixels:
    if not isinstance(pixels, Image.Image) and pixels.shape[2] == 1:
        return pixels
    if image := _as_image(pixels):
        return image if image.mode == "L" else image.convert("L")
    return sum(weight * np.asarray(pixels)[:, :, [band]].astype(np.float64) for band, weight in enumerate(_LUMA))


@dataclass(frozen=True)
class Resize:
    """Brings an image to `size`. "crop" covers that and keeps the centre; "pad" fits within it, on black."""

    size: Size
    mode: str | None = None  # None stretches

    @classmethod
    def of(cls, options: ReadOptions) -> "Resize | None":
        return cls(options.resize, options.resize_mode) if options.resize else None

    def scaled_size(self, original: Size) -> Size:
        """Return the size that an image is scaled to. A decoder may do the scaling itself, where it is quicker."""
        if self.mode is None:
            return self.size
        scale = self._scale(original)
        return max(1, round(original[0] * scale)), max(1, round(original[1] * scale))

    def _scale(self, original: Size) -> float:
        return (max if self.mode == "crop" else min)(self.size[0] / original[0], self.size[1] / original[1])

    def __call__(self, pixels: Pixels) -> Pixels:
        original = pixels.size if isinstance(pixels, Image.Image) else pixels.shape[1::-1]
        if original == self.size:
            return pixels
        if self.mode == "crop":
            scale = self._scale(original)
            left, top = (max(0, (side - kept / scale) / 2) for side, kept in zip(original, self.size, strict=True))
            if scale == 1:  # half a pixel would blur it
                left, top = round(left), round(top)
            right, bottom = min(original[0], left + self.size[0] / scale), min(original[1], top + self.size[1] / scale)
            return _resampled(pixels, self.size, (left, top, right, bottom))
        size = self.scaled_size(original)
        scaled = pixels if size == original else _resampled(pixels, size)
        if size == self.size:
            return scaled
        across, down = self.size[0] - size[0], self.size[1] - size[1]
        margins = [(round(spare / 2), spare - round(spare / 2)) for spare in (down, across, 0)]
        return np.pad(as_array(scaled, BYTE) if isinstance(scaled, Image.Image) else scaled, margins)


def _resampled(pixels: Pixels, size: Size, box: tuple[float, float, float, float] | None = None) -> Pixels:
    if image := _as_image(pixels):
        return image.resize(size, Image.Resampling.BICUBIC, box)
    bands = np.moveaxis(np.asarray(pixels), 2, 0)
    planes = (Image.fromarray(band.astype(np.float32, order="C")) for band in bands)
    return np.dstack([np.asarray(plane.resize(size, Image.Resampling.BICUBIC, box)) for plane in planes])


def as_array(pixels: Pixels, dtype: DType) -> Array:
    """Return height × width × channels. The fractions that stages leave in deep pixels are rounded only here."""
    if isinstance(pixels, Image.Image):
        return np.frombuffer(pixels.tobytes(), BYTE).reshape(pixels.height, pixels.width, -1)
    if dtype.kind in "iu" and pixels.dtype.kind == "f":
        limits = np.iinfo(dtype)
        return np.rint(pixels, dtype=np.float64).clip(limits.min, limits.max)
    return pixels


def _as_image(pixels: Pixels) -> Image.Image | None:
    """Return None for pixels deeper than 8 bits, and for spectral bands."""
    if isinstance(pixels, Image.Image):
        return pixels
    if pixels.dtype != BYTE or pixels.shape[2] not in (1, 3):
        return None
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
