"""NIfTI-1 and NIfTI-2 images. Each time is a row, so a 3-D file has one and a 4-D series has many.

Axes after the fourth hold several values for each voxel, such as a vector, and belong to the row.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array
from gpu_pca.errors import InputError, require
from gpu_pca.io.arrays.encoding import Packing, converted
from gpu_pca.io.arrays.raw import open_maybe_gzipped, open_unzipped
from gpu_pca.io.feature_labels import FeatureAxes, LabelledAxis
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.layout import Layout, possible_shape
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import Window, with_labels

MAX_VOXELS = 2**31 - 1
_MAX_EXTENSION_BYTES = 64 << 20
# The millimetres in a unit of space, by its code. Any other is taken for a millimetre.
_MILLIMETRES = {1: 1000.0, 3: 0.001}


def open_nifti(path: Location, name: str, _dataset: str | None) -> Source:
    nibabel = require("nibabel", "nifti", f"Reading {name}")
    with reading(name):
        with open_unzipped(path) as file:
            header = _read_header(nibabel, file)
        x, y, z, count, *rest = possible_shape((*header.get_data_shape(), 1, 1, 1))
        volume = (x, y, z, *(length for length in rest if length != 1))
        if math.prod(volume) > MAX_VOXELS:
            raise InputError(f"{name} has volumes of {volume}, past the limit of {MAX_VOXELS:,} voxels. Resample it.")
        if not header.single_vox_offset <= header.get_data_offset() <= _MAX_EXTENSION_BYTES:
            raise ValueError(f"its header puts its voxels at byte {header.get_data_offset():,}")
        # The first axis varies fastest, so a volume lies in the file as a C array with its axes reversed.
        layout = Layout(path, header.get_data_offset(), (count, *volume[::-1]), header.get_data_dtype())
        if count > 1 and (extra := len(volume) - 3):  # time lies between the later axes and those of space
            layout = replace(layout, shape=(*volume[:2:-1], count, z, y, x))
            layout = layout.transposed([extra, *range(extra), *range(extra + 1, extra + 4)])
        stored = open_maybe_gzipped(layout, name)
        slope, intercept = header.get_slope_inter()
        packing = None if slope is None or (slope, intercept) == (1, 0) else Packing(slope, intercept)
        source = converted(stored, DOUBLE if packing else stored.dtype, partial(_volumes, volume, packing))
        source.amend(sample_shape=volume, feature_axes=_grid(nibabel, header, volume))
    source.amend(has_panels=False, costly=True)
    return with_labels(source, ("file",), partial(_names, name, count))


def _read_header(nibabel: Any, file: IO[bytes]) -> Any:
    start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    # CIFTI is NIfTI-2 too, but its axes are not those of space.
    if nibabel.Cifti2Image.header_class.may_contain_header(start):
        raise ValueError("it is CIFTI, not a volume; save nibabel.load(path).get_fdata() as .npy")
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(start):
            return kind.from_fileobj(io.BytesIO(start[: kind.sizeof_hdr]))
    raise ValueError("it does not begin with a NIfTI header")


def _grid(nibabel: Any, header: Any, volume: tuple[int, ...]) -> FeatureAxes | None:
    """Say where each axis lies and which way it runs, so that a file stored left to right matches its mirror."""
    affine = header.get_best_affine()
    if not (header["sform_code"] or header["qform_code"]) or not np.isfinite(affine).all():
        return None
    if np.isnan(orientation := nibabel.io_orientation(affine)).any():
        return None
    affine = affine[:3] * _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
    corner = affine @ [*np.where(orientation[:, 1] < 0, np.subtract(volume[:3], 1), 0), 1]
    axes = []
    for (axis, direction), length, step in zip(orientation, volume, affine.T, strict=False):
        place = tuple(np.append(corner, direction * length * step).tolist())
        axes.append(LabelledAxis(("xyz"[int(axis)],), tuple(range(1, length + 1)[:: int(direction)]), place=place))
    return (*axes, *(LabelledAxis((name,), None) for name in "uvw"[: len(volume) - 3]))


def _volumes(shape: tuple[int, ...], packing: Packing | None, stored: Array) -> Array:
    """Put the axes in the order in which nibabel gives them."""
    values = stored.reshape(-1, *shape[::-1]).transpose(0, *range(len(shape), 0, -1)).reshape(len(stored), -1)
    return packing(values) if packing else values


def _names(name: str, count: int, window: Window) -> dict[str, Sequence[str]]:
    rows = window.rows
    return {"file": [f"{name}#{row + 1}" if count > 1 else name for row in range(rows.start, rows.stop)]}
