"""Rows as image files, in a folder that appears whole or not at all."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gpu_pca.arrays import Array, DType
from gpu_pca.errors import InputError, require
from gpu_pca.io.fetch.urls import Location, Url, local
from gpu_pca.io.images.formats import SUFFIXES
from gpu_pca.io.outputs.atomic import check_output, check_remote_folder, staged, unfinished
from gpu_pca.io.recognition import IMAGE_MARK

# An archive's names may be longer or deeper than a file system takes.
_MAX_NAME_BYTES = 200
_MAX_DEPTH = 12
_PAGE = re.compile(r"(.*?)(?:#([0-9]+))?", re.DOTALL)


def check_folder(path: Location, inputs: Iterable[Location]) -> None:
    """Refuse, before any work is done, a folder that holds files or lies among the inputs."""
    if path.suffix.lower() in SUFFIXES and (isinstance(path, Url) or not path.exists()):
        raise InputError(f"Images are written to a folder, under their own names. Name one, such as {path.stem}.")
    if isinstance(path, Url):
        return check_remote_folder(path, inputs)
    target = path.resolve()
    if not target.exists():
        check_output(path)
    elif not target.is_dir() or any(target.iterdir()):
        raise InputError(f"{path} exists already, and nothing in it is replaced. Name a new folder for the images.")
    elif target.samefile(".") or os.path.ismount(target) or not os.access(target.parent, os.W_OK):
        raise InputError(f"The finished folder cannot take the place of {path}. Name a new folder inside it.")
    for other in local(inputs):
        if other.is_dir() and target.is_relative_to(other.resolve()):
            raise InputError(f"{path} is inside the input {other}, and inputs are never written to. Put it elsewhere.")


@contextmanager
def open_images(path: Location, shape: tuple[int, ...], dtype: DType, threads: int) -> Iterator["ImageWriter"]:
    with staged(path) if isinstance(path, Url) else _renamed_into(path.resolve()) as partial:
        partial.mkdir()
        with ThreadPoolExecutor(threads) as pool:
            yield ImageWriter(partial, shape, dtype, pool)


@contextmanager
def _renamed_into(target: Path) -> Iterator[Path]:
    with unfinished(target) as partial:
        yield partial
        partial.rename(target)  # this replaces an empty folder, and fails on anything else


class ImageWriter:
    """Writes without loss: TIFF for a TIFF and for pixels that Pillow's PNG cannot hold, otherwise PNG."""

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: DType, pool: Executor) -> None:
        self.folder, self.shape, self.dtype, self.pool = folder, shape, dtype, pool
        self.is_spectral = shape[2:] not in ((), (1,), (3,))
        self.fits_pillow = (dtype == np.uint8 and not self.is_spectral) or (dtype == np.uint16 and len(shape) == 2)
        self.tifffile = None if self.fits_pillow else require("tifffile", "images", f"Writing {dtype} images")
        # Images that could not have their own name, each with the one it got.
        self.renamed: list[tuple[str, str]] = []
        self._last_numbers: dict[Path, int] = {}

    def write(self, rows: Array, names: Sequence[str]) -> None:
        """Write each row as an image, and overwrite `rows`. Rows that have more than one axis keep their own shape."""
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            np.clip(np.rint(rows, out=rows), limits.min, limits.max, out=rows)
        list(self.pool.map(self._save, rows, [self._claim(name) for name in names]))

    def _save(self, row: Array, path: Path) -> None:
        pixels = row.astype(self.dtype).reshape(row.shape if row.ndim > 1 else self.shape)
        if self.tifffile:
            photometric = "rgb" if pixels.ndim == 3 and not self.is_spectral else "minisblack"
            layout = "contig" if pixels.ndim == 3 else None
            self.tifffile.imwrite(path, pixels, photometric=photometric, planarconfig=layout, software=IMAGE_MARK)
        elif path.suffix.lower() == ".png":
            info = PngInfo()
            info.add_text("Software", IMAGE_MARK)
            Image.fromarray(pixels).save(path, "PNG", compress_level=1, pnginfo=info)
        else:
            Image.fromarray(pixels).save(path, "TIFF", software=IMAGE_MARK)

    def _claim(self, name: str) -> Path:
        """Create an empty file for the image. The file system judges clashes, since it alone knows if case counts."""
        *folders, file = own = self._own_name(name).split("/")
        path = self.folder
        for folder in filter(None, map(_safe, folders[-_MAX_DEPTH:])):
            path /= folder
            while path.is_file():
                path = path.with_name(f"{path.name}~")
            path.mkdir(exist_ok=True)
        stem, _, suffix = file.rpartition(".")
        stem = _safe(stem) or "image"
        first = path = path / f"{stem}.{suffix}"
        while path.exists():
            number = self._last_numbers[first] = self._last_numbers.get(first, 1) + 1
            path = first.with_name(f"{stem}~{number}.{suffix}")
        path.touch(exist_ok=False)
        if (given := path.relative_to(self.folder).parts) != tuple(own):
            self.renamed.append((name, "/".join(given)))
        return path

    def _own_name(self, name: str) -> str:
        """Return the name with the suffix of the format that is written. Page 3 of a.tif becomes a-3.tif."""
        found = _PAGE.fullmatch(name)
        assert found is not None
        stem, suffix = os.path.splitext(found[1])
        if suffix.lower() not in SUFFIXES:
            stem, suffix = found[1], ""
        if suffix.lower() not in (".tif", ".tiff", *[".png"] * self.fits_pillow):
            suffix = ".png" if self.fits_pillow else ".tif"
        return f"{stem}-{found[2]}{suffix}" if found[2] else stem + suffix


def _safe(part: str) -> str:
    """Return one step of a path that leads nowhere but down. It is empty if nothing is left of it."""
    part = re.sub(r"[\x00-\x1f\\]", "_", part).encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    return part if part.strip(".") else ""
