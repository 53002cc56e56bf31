"""IDX, the format of MNIST: two zero bytes, a type, a count of axes, their lengths, the values."""

import struct

import numpy as np

from gpu_pca.io.arrays.raw import open_unzipped
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.layout import Layout, possible_shape

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_layout(path: Location, name: str) -> Layout:
    with reading(name), open_unzipped(path) as file:
        zeros, code, ndim = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
        lengths = file.read(4 * ndim)
        if zeros or code not in _DTYPES or len(lengths) < 4 * ndim:
            raise ValueError("it does not begin with an IDX header")
        shape = possible_shape(struct.unpack(f">{ndim}I", lengths))
        return Layout(path, 4 + len(lengths), shape, np.dtype(_DTYPES[code]))
