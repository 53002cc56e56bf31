"""Reading a source as a pass would, and making small image files."""

import io
import pickle
import struct
import tarfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import ROOT
from PIL import Image

from gpu_pca.io.source import concatenate

PUBLIC_DATA = ROOT.parent / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public sample files are absent")


def read_all(source, max_rows=4):
    """Every row, from blocks that were pickled as for a worker and are read by two threads."""
    blocks = pickle.loads(pickle.dumps(list(source.blocks(max_rows))))
    with ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(lambda block: block.read(), blocks))
    for batch in batches:
        assert batch.values.shape[0] <= max_rows
        assert batch.values.dtype == source.dtype
        assert tuple(batch.labels) == source.schema.label_names
    whole = concatenate(batches)
    assert source.n_rows in (None, whole.values.shape[0])
    return whole


def assert_holds(source, expected, max_rows=4):
    expected = np.asarray(expected)
    flat = expected.reshape(len(expected), -1)
    assert source.sample_shape == expected.shape[1:]
    whole = read_all(source, max_rows)
    np.testing.assert_array_equal(whole.values, flat)
    if source.access.has_panels:
        for columns in (slice(0, flat.shape[1]), slice(1, max(1, flat.shape[1] - 1)), slice(0, 1)):
            np.testing.assert_array_equal(source.panel(columns).read().values, flat[:, columns])
    return whole


def noise(*shape, dtype=np.uint8, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(0, np.iinfo(dtype).max, shape, endpoint=True).astype(dtype)


def encoded(image, format="PNG", **settings):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **settings)
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else encoded(content))
    return folder


def pack(path, files):
    if path.suffix == ".zip":
        method = zipfile.ZIP_STORED if "stored" in path.name else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(path, "w", method) as archive:
            for name in reversed(files):
                archive.writestr(name, files[name])
        return path
    with tarfile.open(path, {".tar": "w", ".tgz": "w:gz"}.get(path.suffix, f"w:{path.suffix[1:]}")) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def deep_png(pixels, claimed_size=None):
    """A 16-bit PNG of 1 to 4 channels, which Pillow cannot write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBB3x", *(claimed_size or (width, height)), 16, (0, 4, 2, 6)[channels - 1])
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
    parts = (chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)
