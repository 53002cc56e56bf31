"""The photo job, from files to scores, against its floor: bare decoding on every core, and the same fit of an array."""

import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
import skimage.data
from oracle import ROOT
from PIL import Image
from pyarrow import parquet
from workloads import PHOTOS, on_cores, seconds

from gpu_pca import PCA, open_data
from gpu_pca.arrays import spans
from gpu_pca.runtime.resources import available_threads

COMPONENTS = 50


class Kind(NamedTuple):
    size: tuple[int, int]
    suffix: str
    counts: dict[str, int]
    resize: tuple[int, int] | None = None


KINDS = {
    "32×32 PNG": Kind((32, 32), "png", {"tiny": 60, "quick": 20_000, "full": 60_000}),
    "64×64 JPEG": Kind((64, 64), "jpg", {"tiny": 60, "quick": 5_000, "full": 20_000}),
    "224×224 JPEG": Kind((224, 224), "jpg", {"tiny": 52, "quick": 1_000, "full": 3_000}),
    "640×480 JPEG": Kind((640, 480), "jpg", {"tiny": 0, "quick": 300, "full": 1_000}),
    "12-megapixel JPEG resized to 224×224": Kind(
        (4000, 3000), "jpg", {"tiny": 0, "quick": 60, "full": 200}, (224, 224)
    ),
}


class Photos(NamedTuple):
    what: str
    kind: Kind
    paths: list[str]
    inputs: dict[str, str]


def write_photos(kind, count, place):
    """Write windows of a few photographs as a folder, a tar and a Parquet file."""
    rng = np.random.default_rng(0)
    width, height = kind.size
    sources = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOS]
    sources = [one.resize((max(160, width * 5 // 4), max(120, height * 5 // 4))) for one in sources]
    (place / "folder").mkdir(parents=True, exist_ok=True)
    paths = [place / f"folder/{number:06}.{kind.suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        source = sources[number % len(sources)]
        x, y = rng.integers(source.width - width), rng.integers(source.height - height)
        source.crop((x, y, x + width, y + height)).save(path, quality=90)
    with tarfile.open(place / "photos.tar", "w") as archive:
        for path in paths:
            archive.add(path, path.name)
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    parquet.write_table(pa.table({"image": cells}), place / "photos.parquet", row_group_size=100)


def prepared(name, size, data_folder):
    kind = KINDS[name]
    if not (count := kind.counts[size]):
        pytest.skip("too large for a check of the suite")
    place = data_folder / f"photo-job-{kind.size[0]}-{count}"
    if not place.exists():
        write_photos(kind, count, place.with_suffix(".partial"))
        place.with_suffix(".partial").rename(place)
    inputs = {"a folder": "folder", "a tar": "photos.tar", "Parquet": "photos.parquet"}
    paths = sorted(map(str, (place / "folder").iterdir()))
    return Photos(f"{count:,} photos ({name})", kind, paths, {form: str(place / file) for form, file in inputs.items()})


@pytest.fixture(scope="module", params=KINDS, ids=lambda name: str(KINDS[name].size[0]))
def photos(request, size, data_folder):
    return prepared(request.param, size, data_folder)


def contents_of(path):
    descriptor = os.open(path, os.O_RDONLY)
    contents = os.read(descriptor, 1 << 16)
    if len(contents) == 1 << 16:
        contents += os.read(descriptor, os.fstat(descriptor).st_size)
    os.close(descriptor)
    return contents


def decode_barely(photos):
    """Decode by the fastest way that we know, with no check, into an array that is ready."""
    kind, threads = photos.kind, available_threads()
    X = np.empty((len(photos.paths), *(kind.resize or kind.size)[::-1], 3), np.uint8)
    decode = imagecodecs.spng_decode if kind.suffix == "png" else imagecodecs.jpeg8_decode

    def decode_part(part):
        if kind.resize:
            for path, pixels in zip(photos.paths[part], X[part], strict=True):
                with Image.open(path) as image:
                    image.draft(None, kind.resize)
                    pixels[...] = image.resize(kind.resize)
        else:
            for contents, pixels in zip(list(map(contents_of, photos.paths[part])), X[part], strict=True):
                decode(contents, out=pixels)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode_part, spans(len(X), min(400, len(X) // (8 * threads)))))
    return X


def scores_of(data, resize=None):
    return PCA(COMPONENTS, device="cpu").fit_transform(open_data(data, resize=resize) if resize else data)


def best(in_turns, *steps):
    return [min(times) for times in in_turns(*(partial(seconds, step) for step in steps))]


@pytest.mark.filterwarnings("ignore:Read the images")
def test_scores_cost_the_decoding_and_the_fit(figure, in_turns, photos):
    X = decode_barely(photos)
    jobs = [partial(scores_of, path, photos.kind.resize) for path in photos.inputs.values()]
    decoding, fitting, *whole = best(in_turns, partial(decode_barely, photos), partial(scores_of, X), *jobs)
    ratios = [one / (decoding + fitting) for one in whole]
    figure(
        f"`fit_transform` of {photos.what}, against bare decoding ({decoding:.2f} s) and the array's ({fitting:.2f} s)",
        ", ".join(f"{ratio:.2f}× from {form}" for form, ratio in zip(photos.inputs, ratios, strict=True)),
        "1.2×",
        max(ratios) <= 1.2,
    )


def test_the_command_costs_the_decoding_and_the_fit(figure, in_turns, photos, tmp_path):
    def command(*arguments):
        outputs = ["-o", tmp_path / "model.npz", "--scores", tmp_path / "scores.csv"]
        start = [sys.executable, "-m", "gpu_pca", "fit", f"-k{COMPONENTS}", "-q", "--device=cpu"]
        subprocess.run([*start, *arguments, *outputs], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)

    np.save(tmp_path / "X.npy", decode_barely(photos))
    resize = ["--resize", "{}x{}".format(*photos.kind.resize)] if photos.kind.resize else []
    steps = partial(command, tmp_path / "X.npy"), partial(command, photos.inputs["a folder"], *resize)
    decoding, fitting, whole = best(in_turns, partial(decode_barely, photos), *steps)
    ratio = whole / (decoding + fitting)
    what = f"`gpu-pca fit -k 50 -o --scores` of {photos.what}, against bare decoding and that command on a .npy file"
    figure(what, f"{ratio:.2f}× ({whole:.2f} s)", "1.2×", ratio <= 1.2)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or available_threads() < 2, reason="needs two cores")
def test_a_second_core(figure, in_turns, photos):
    def job(cores):
        with on_cores(cores):
            scores_of(photos.inputs["a folder"], photos.kind.resize)

    one, two = best(in_turns, partial(job, 1), partial(job, 2))
    figure(f"What a second core gives `fit_transform` of {photos.what}", f"{one / two:.2f}×", "1.7×", one / two >= 1.7)


def test_the_time_under_the_interpreter_lock(figure, in_turns, photos, monkeypatch):
    """Reads on one thread with the decoders taken out, and subtracts the reading of the files, which is outside too."""
    if photos.kind.resize:
        pytest.skip("Pillow's work under the lock cannot be told from the rest")
    blocks = list(open_data(photos.inputs["a folder"]).blocks(1000))
    for name in ("jpeg8_decode", "spng_decode"):
        monkeypatch.setattr(imagecodecs, name, lambda contents, out: out)
    steps = (lambda: [len(contents_of(path)) for path in photos.paths], lambda: [one.read().skipped for one in blocks])
    reading, whole = best(in_turns, *steps)
    micros = 1e6 * (whole - reading) / len(photos.paths)
    figure(f"Python's work for each of {photos.what}", f"{micros:.1f} µs", "15 µs", micros <= 15)
