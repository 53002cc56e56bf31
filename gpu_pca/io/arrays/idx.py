"""IDX, the format of MNIST: two zero bytes, a type, a count of axes, their lengths, the values."""

import struct
from functools import partial

import numpy as np

from gpu_pca.io.arrays.raw import Layout, RawSource, StreamSource, check_unpacks_to, is_gzip, possible_shape
from gpu_pca.io.fetch.streams import open_bytes, reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Source

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_layout(path: Location, name: str) -> Layout:
    with reading(name), open_bytes(path, "gzip" if is_gzip(path) else None) as file:
        zeros, code, ndim = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
        lengths = file.read(4 * ndim)
        if zeros or code not in _DTYPES or len(lengths) < 4 * ndim:
            raise ValueError("it does not begin with an IDX header")
        shape = possible_shape(struct.unpack(f">{ndim}I", lengths))
        layout = Layout(path, 4 + len(lengths), shape, np.dtype(_DTYPES[code]))
        if is_gzip(path):
            check_unpacks_to(layout)
        return layout


def open_idx(layout: Layout, name: str) -> Source:
    if is_gzip(layout.path):
        return StreamSource(layout, partial(open_bytes, layout.path, "gzip"), name)
    return RawSource(layout, name)
