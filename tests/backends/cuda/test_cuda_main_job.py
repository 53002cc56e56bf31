"""The main job on a GPU, from the command line: a folder of real photos becomes a model, scores and a report."""

import csv
import os
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_matches, has_plots, run_cli, svd_pca
from PIL import Image

from gpu_pca import load

WIDTH, HEIGHT, COMPONENTS = 160, 120, 10


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEG crops of scikit-learn's two photographs, in a folder for each; and their pixels by name."""
    folder, pixels = tmp_path_factory.mktemp("photos"), {}
    rng = np.random.default_rng(0)
    for subject in ("china", "flower"):
        (folder / subject).mkdir()
        with Image.open(files("sklearn.datasets.images") / f"{subject}.jpg") as photo:
            for number in range(30):
                left, top = rng.integers([photo.width - WIDTH, photo.height - HEIGHT])
                name = f"{subject}/{number:02}.jpg"
                photo.crop((left, top, left + WIDTH, top + HEIGHT)).save(folder / name)
                with Image.open(folder / name) as crop:
                    pixels[name] = np.asarray(crop).ravel()
    return folder, pixels


def succeed(*arguments):
    done = run_cli(*arguments)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("flags", [[], ["--workers", 2]], ids=["alone", "workers"])
@pytest.mark.any_card
def test_photos_become_a_model_scores_and_a_report(cupy, photos, tmp_path, flags):
    folder, pixels = photos
    model, scores, report = (tmp_path / name for name in ("model.npz", "scores.csv", "report.html"))
    outputs = ["-o", model, "--scores", scores, *(["--report", report] if has_plots() else [])]
    printed = succeed("fit", folder, "-k", COMPONENTS, "--device", "cuda", *outputs, *flags)

    X = np.stack(list(pixels.values()))
    pca, expected = load(model), svd_pca(X, COMPONENTS).scores
    assert_matches(pca, X)
    assert pca.report_.device.startswith("cuda") and pca.report_.precision == "exact"
    assert ("2 workers" in pca.report_.plan) == bool(flags)
    assert flags or "Starting the GPU" in printed
    with open(scores, newline="") as table:
        _, *rows = csv.reader(table)
    assert all(row[0].endswith(name) for row, name in zip(rows, pixels, strict=True))
    tolerance = 1e-5 * abs(expected).max()
    assert_allclose(np.array([row[-COMPONENTS:] for row in rows], float), expected, atol=tolerance)

    succeed("transform", model, folder / "flower", "--device", "cuda", "-o", tmp_path / "flowers.npy")
    assert_allclose(np.load(tmp_path / "flowers.npy"), expected[30:], atol=tolerance)

    is_emulated = "EMULATED_GPU" in os.environ
    assert pca.report_.emulated == is_emulated
    for text in (printed, succeed("show", model), *(page.read_text("utf-8") for page in tmp_path.glob("*.html"))):
        assert ("emulated, not a GPU" in text) == is_emulated
