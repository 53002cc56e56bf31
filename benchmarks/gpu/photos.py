"""The photo job as users run it: `gpu-pca fit photos/ -k 50 -o model.npz --scores scores.csv`, start included."""

import csv
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from shutil import disk_usage

import numpy as np
import psutil
from PIL import Image
from references import PROMISED_ERROR, errors

from gpu_pca import load

SIZE = 640, 480
# A CPU would take many minutes over the larger set.
FEW, MANY = 4000, 50_000
TARGET_SECONDS = 10
FILE_BYTES = 100_000
CHECKED_ROWS = 64


class Photos:
    """A folder of JPEGs cut from scikit-learn's two photographs. Indexing gives Pillow's pixels."""

    def __init__(self, folder, count, size):
        self.paths = [folder / f"{number:06}.jpg" for number in range(count)]
        self.size, self.shape = size, (count, 3 * size[0] * size[1])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, rows):
        with ThreadPoolExecutor() as pool:
            return np.stack(list(pool.map(_pixels, self.paths[rows])))

    def write(self):
        """Write those that are not there yet."""
        scenes = [_scene(name) for name in ("china.jpg", "flower.jpg")]

        def save(number):
            rng, scene = np.random.default_rng(number), scenes[number % 2]
            extent = rng.uniform(0.4, 0.9) * np.array(scene.size)
            corner = rng.uniform(0, np.array(scene.size) - extent)
            photo = scene.resize(self.size, Image.Resampling.BILINEAR, (*corner, *(corner + extent)))
            photo.save(self.paths[number], quality=85)

        with ThreadPoolExecutor() as pool:
            list(pool.map(save, [number for number, path in enumerate(self.paths) if not path.exists()]))


def _scene(name):
    with Image.open(files("sklearn.datasets.images") / name) as scene:
        return scene.convert("RGB")


def _pixels(path):
    with Image.open(path) as photo:
        return np.asarray(photo).ravel()


def photos(rehearsal):
    """Time a small set on the card and on the CPU, and then the full set on the card."""
    size, k, few, many = ((32, 24), 4, 20, 40) if rehearsal else (SIZE, 50, FEW, MANY)
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "photos")).mkdir()
        runs, seconds = {}, {}
        for count, devices in ((few, ("cuda", "cpu")), (many, ("cuda",))):
            pictures = Photos(folder, count, size)
            if psutil.virtual_memory().available < 1.15 * count * pictures.shape[1] or (
                disk_usage(root).free < count * FILE_BYTES
            ):
                yield seconds, {"runs": runs, "right": _all_right(runs), "left_out": f"no room for {count:,} photos"}
                return
            pictures.write()
            for device in devices:
                label = f"{count:,} photos on {device}"
                seconds[label], runs[label] = _job(pictures, k, device, Path(root))
                yield seconds, {"runs": runs, "right": _all_right(runs)}
        target = {"measured": seconds[label], "target": TARGET_SECONDS, "met": seconds[label] <= TARGET_SECONDS}
        yield seconds, {"runs": runs, "right": _all_right(runs), "targets": {"seconds": target}}


def _all_right(runs):
    return all(max(run["error"], run["score_error"]) <= PROMISED_ERROR for run in runs.values())


def _job(pictures, k, device, root):
    model, table = root / "model.npz", root / "scores.csv"
    arguments = [root / "photos", "-k", k, "--device", device, "-o", model, "--scores", table, "--quiet"]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "gpu_pca", "fit", *map(str, arguments)], check=True, stdout=subprocess.PIPE)
    seconds = time.perf_counter() - began

    pca, some = load(model), slice(None, None, max(1, len(pictures) // CHECKED_ROWS))
    with open(table, newline="") as lines:
        scores = np.array([row[-k:] for row in list(csv.reader(lines))[1:]], float)
    missed = scores[some] - (pictures[some] - pca.mean_) @ pca.components_.T
    return seconds, {
        **errors(pictures, pca.explained_variance_, pca.components_, pca.mean_),
        "score_error": float(abs(missed / np.sqrt(pca.explained_variance_)).max()),
        "seconds_by_stage": pca.report_.seconds,
        **{name: getattr(pca.report_, name) for name in ("plan", "notes")},
    }
