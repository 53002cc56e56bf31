"""The data that is benchmarked, written once to a folder, with its variances in float64."""

import gzip
import os
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import scipy.sparse
from PIL import Image

from gpu_pca.bench.workload import Workload, embedding_like, float64_variances

COMPONENTS = 50
FASHION = [Path(f"/usr/share/datasets/fashion-mnist/{part}-images-idx3-ubyte.gz") for part in ("train", "t10k")]
PHOTOS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "immunohistochemistry", "retina", "rocket")

SHAPES = {
    "tall-bytes": {"tiny": (600, 784), "quick": (70_000, 784), "full": (70_000, 784)},
    "tall-floats": {"tiny": (800, 64), "quick": (60_000, 768), "full": (500_000, 768)},
    "square": {"tiny": (200, 8, 8, 3), "quick": (6000, 40, 40, 3), "full": (20_000, 64, 64, 3)},
    "wide": {"tiny": (70, 12, 16, 3), "quick": (400, 120, 160, 3), "full": (1000, 480, 640, 3)},
    "embeddings": {"tiny": (256, 384), "quick": (25_600, 384), "full": (102_400, 384)},
    "counts": {"tiny": (400, 200), "quick": (10_000, 3000), "full": (40_000, 10_000)},
    "sparse": {"tiny": (400, 200), "quick": (20_000, 3000), "full": (100_000, 20_000)},
}
ABOUT = {
    "tall-bytes": "Fashion-MNIST (Zalando Research)",
    "tall-floats": "variances 1/i along random directions, means from N(0, 1)",
    "square": "random windows of the photos that scikit-learn and scikit-image ship",
    "wide": "random windows of the same photos, enlarged where they are too small",
    "embeddings": "the patch tokens that facebook/dinov2-small gives for windows of the same photos",
    "counts": "sparse log counts, simulated like single-cell data: 30 cell types, 40 programmes and uneven depths",
    "sparse": "5% of the entries uniform in (0, 1), at random places: a flat spectrum",
}
EXTRA = ("embeddings", "sparse")


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextmanager
def on_cores(count):
    """Keep this thread, and the threads and processes that it starts, to so many cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def prepare(name, size, folder):
    shape = SHAPES[name][size]
    path = folder / f"{name}-{size}.{'npz' if name in ('counts', 'sparse') else 'npy'}"
    about = ABOUT[name]
    if name == "tall-bytes" and not FASHION[0].exists():
        about = "grey photo windows of 28×28, since Debian's dataset-fashion-mnist is not installed"
        path = path.with_stem(f"{path.stem}-photos")
    if not path.exists():
        _save(path, _MAKERS[name](shape))
    return Workload.of(about, path)


def known_variances(workload):
    known = workload.path.with_name(f"{workload.path.stem}-variances-{COMPONENTS}.npy")
    if not known.exists():
        np.save(known, float64_variances(workload.read(), COMPONENTS))
    return np.load(known)


def _save(path, X):
    partial = path.with_stem(f"{path.stem}-partial")
    if scipy.sparse.issparse(X):
        scipy.sparse.save_npz(partial, X, compressed=False)
    else:
        np.save(partial, X.reshape(len(X), -1))
    partial.replace(path)


def photo_windows(shape):
    import skimage.data
    from sklearn.datasets import load_sample_images

    count, height, width, _ = shape
    photos = []
    for photo in [*load_sample_images().images, *(getattr(skimage.data, name)() for name in PHOTOS)]:
        zoom = max(1, 1.5 * height / photo.shape[0], 1.5 * width / photo.shape[1])
        photos.append(np.asarray(Image.fromarray(photo).resize([int(zoom * side) for side in photo.shape[1::-1]])))
    rng, windows = np.random.default_rng(0), np.empty(shape, np.uint8)
    for number in range(count):
        photo = photos[rng.integers(len(photos))]
        top, left = rng.integers(photo.shape[0] - height), rng.integers(photo.shape[1] - width)
        windows[number] = photo[top : top + height, left : left + width]
    return windows


def tall_bytes(shape):
    if not FASHION[0].exists():
        return photo_windows((shape[0], 28, 28, 3))[..., 1]
    parts = [np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16) for path in FASHION]
    return np.concatenate(parts).reshape(-1, 784)[: shape[0]]


def _embeddings(shape):
    import torch
    from transformers import AutoModel

    model, tokens = AutoModel.from_pretrained("facebook/dinov2-small").eval(), []
    photos = (photo_windows((shape[0] // 256, 224, 224, 3)) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        for batch in torch.from_numpy(photos).float().permute(0, 3, 1, 2).split(8):
            tokens.append(model(pixel_values=batch).last_hidden_state[:, 1:].numpy())
    return np.concatenate(tokens).reshape(shape)


def _counts(shape):
    rng, (n, d) = np.random.default_rng(0), shape
    types = rng.normal(0, 1.5, (30, d)) * (rng.random((30, d)) < 0.1) + rng.normal(0, 1.5, d)
    programmes = rng.normal(0, 1, (40, d)) * (rng.random((40, d)) < 0.05) / np.sqrt(np.arange(1, 41))[:, None]
    bands = []
    for start in range(0, n, 1000):
        cells = min(1000, n - start)
        rates = np.exp(types[rng.integers(30, size=cells)] + rng.standard_normal((cells, 40)) @ programmes)
        depths = 0.15 * d * rng.lognormal(0, 0.4, (cells, 1))
        counts = rng.poisson(rates / rates.sum(axis=1, keepdims=True) * depths)
        bands.append(scipy.sparse.csr_array(np.log1p(counts * (1e4 / depths)).astype("f4")))
    return scipy.sparse.vstack(bands, format="csr")


def _sparse(shape):
    rng, (n, d) = np.random.default_rng(0), shape
    bands = []
    for start in range(0, n, 1000):
        values = rng.random((min(1000, n - start), d), dtype="f4")
        bands.append(scipy.sparse.csr_array(np.where(values < 0.05, 20 * values.astype(float), 0)))
    return scipy.sparse.vstack(bands, format="csr")


_MAKERS = {
    "tall-bytes": tall_bytes,
    "tall-floats": embedding_like,
    "square": photo_windows,
    "wide": photo_windows,
    "embeddings": _embeddings,
    "counts": _counts,
    "sparse": _sparse,
}
