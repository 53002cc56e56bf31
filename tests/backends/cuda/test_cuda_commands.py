"""Commands give on a GPU what they give on the CPU. Mixing host and device arrays fails only there."""

import numpy as np
import pytest
import scipy.sparse
from click.testing import CliRunner
from oracle import has_plots, planted, planted_bytes
from PIL import Image

from gpu_pca.cli import main

pytestmark = pytest.mark.any_card


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    X = planted(120, 12, 1 / np.arange(1, 13) ** 2, offset=3)
    np.save(folder / "floats.npy", X)
    np.save(folder / "wide.npy", X.T)
    scipy.sparse.save_npz(folder / "sparse.npz", scipy.sparse.csr_array(X * (rng.random(X.shape) < 0.4)))
    X[::9, 2] = X[5::11, 7] = np.nan
    np.save(folder / "gaps.npy", X)
    (folder / "photos").mkdir()
    for number, pixels in enumerate(planted_bytes(14, 8 * 12 * 3)):
        Image.fromarray(pixels.reshape(8, 12, 3)).save(folder / f"photos/{number:02}.png")
    return folder


def outputs(data, flags, device, folder):
    folder.mkdir()
    model, scores, again, restored = (folder / name for name in ("m.npz", "s.npy", "t.npy", "r.npy"))
    pages = ["--diagnostics", folder / "d.csv", *(["--report", folder / "r.html"] if has_plots() else [])]
    for command in (
        ["fit", data, "-k", 3, *flags.split(), "-o", model, "--scores", scores, *pages],
        ["transform", model, data, "-o", again],
        ["reconstruct", model, data, "-o", restored],
    ):
        done = CliRunner().invoke(main, [*map(str, command), "--device", device], catch_exceptions=False)
        assert done.exit_code == 0, done.output
    return [np.load(path) for path in (scores, again, restored)]


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        ("floats.npy", "--scale --whiten"),
        ("floats.npy", "--zca"),
        ("floats.npy", "--keep-sums --no-center"),
        ("wide.npy", "--solver gram_eigh"),
        ("sparse.npz", "--scale"),
        *(("gaps.npy", f"--missing {mode}") for mode in ("drop-rows", "drop-columns", "mean", "impute")),
        ("photos", "--zca"),
        ("photos", "--patches 4x4"),
        ("photos", "--feature-axis -1"),
    ],
)
def test_fit_transform_and_reconstruct(cupy, inputs, tmp_path, data, flags):
    on_gpu, on_cpu = (outputs(inputs / data, flags, device, tmp_path / device) for device in ("cuda", "cpu"))
    for found, expected in zip(on_gpu, on_cpu, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.nanmax(abs(expected)))
