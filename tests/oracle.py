"""The float64 SVD that results are judged by, and data with known spectra."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

SOLVERS = ["covariance_eigh", "gram_eigh", "randomized", "full"]
ROOT = Path(__file__).resolve().parents[1]


def svd_pca(X, k=None, center=True, scale=False, ddof=1):
    X = np.asarray(X, dtype=np.float64).reshape(len(X), -1)
    # Subtracting a row first is exact for data far from zero, so the oracle itself loses nothing to an offset.
    deviations = X - X[0]
    mean = X[0] + deviations.mean(axis=0)
    deviations -= deviations.mean(axis=0)
    spreads = np.sqrt((deviations**2).sum(axis=0) / (len(X) - ddof)) if scale else np.ones(X.shape[1])
    spreads[spreads == 0] = 1
    Z = (deviations if center else X) / spreads
    _, singular, components = np.linalg.svd(Z, full_matrices=False)
    sizes = np.abs(components)
    first = (sizes >= 0.999 * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    components *= np.sign(components[np.arange(len(components)), first])[:, None]
    variances = singular**2 / (len(X) - ddof)
    return SimpleNamespace(
        variances=variances[:k],
        ratios=variances[:k] / (variances.sum() or 1),
        components=components[:k],
        scores=Z @ components[:k].T,
        mean=mean if center else np.zeros_like(mean),
        scale=spreads,
        all_variances=variances,
    )


def planted(n, d, variances, seed=0, offset=0.0, dtype=np.float64):
    """n×d data whose principal variances, before rounding to `dtype`, are exactly these."""
    rng = np.random.default_rng(seed)
    variances = np.asarray(variances, dtype=float)
    left = rng.standard_normal((n, len(variances)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(rng.standard_normal((d, len(variances))))[0]
    return ((left * np.sqrt(variances * (n - 1))) @ right.T + offset).astype(dtype)


def planted_bytes(n, d, seed=0):
    X = planted(n, d, 1 / np.arange(1, min(n - 1, d) + 1) ** 1.5, seed)
    return np.clip(np.rint(120 + 35 * X / X.std()), 0, 255).astype(np.uint8)


def assert_matches(pca, X, rtol=1e-5, **settings):
    """Variances within `rtol`; components, signs included, within rtol ÷ gap."""
    k = pca.n_components_
    expected = svd_pca(X, k, **settings)
    every = expected.all_variances
    real = expected.variances > 1e-13 * every[0]
    np.testing.assert_allclose(pca.explained_variance_[real], expected.variances[real], rtol=rtol)
    np.testing.assert_allclose(pca.explained_variance_ratio_[real], expected.ratios[real], rtol=rtol)
    assert (pca.explained_variance_[~real] <= 2e-13 * every[0]).all()
    unit = expected.scale
    np.testing.assert_allclose(pca.mean_ / unit, expected.mean / unit, rtol=1e-12, atol=1e-9 * np.sqrt(every[0]))
    np.testing.assert_allclose(pca.scale_, expected.scale, rtol=1e-9)
    components = pca.components_.astype(np.float64)
    np.testing.assert_allclose(
        components @ components.T, np.eye(k), atol=50 * np.finfo(pca.components_.dtype).eps + 1e-12
    )
    for i in np.flatnonzero(real):
        gap = min(np.abs(np.delete(every, i) / every[i] - 1).min(initial=1), 1)
        if gap > 1e-2:
            assert np.linalg.norm(components[i] - expected.components[i]) < 2e-5 / gap, f"component {i}"


def assert_within_bound(pca, X, warnings, **settings):
    """No variance is too high, and none is lower than the last warning allows. The rest of the model is exact."""
    bound = float(re.search(r"too low by up to ([^ ,]+),", str(warnings[-1].message))[1])
    expected = svd_pca(X, pca.n_components_, **settings)
    short = expected.variances - pca.explained_variance_
    assert (short >= -1e-5 * expected.variances).all() and 0 < short.max() <= bound < expected.variances[0]
    total = pca.explained_variance_[0] / pca.explained_variance_ratio_[0]
    np.testing.assert_allclose(total, expected.all_variances.sum(), rtol=1e-6)
    np.testing.assert_allclose([pca.mean_, pca.scale_], [expected.mean, expected.scale], rtol=1e-6, atol=1e-9)
    assert pca.n_samples_ == len(X)


def run_cli(*arguments, **settings):
    """`gpu-pca` in a process of its own."""
    command = [sys.executable, "-m", "gpu_pca", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, "timeout": 240, **settings})


MEASURED_CLI = """
import re
from gpu_pca.cli import main
main(standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run_measured(folder, line):
    """Run `gpu-pca` on the CPU. Return its record, its seconds, and the peak memory of its processes together."""
    command = [sys.executable, "-c", MEASURED_CLI, *line.split(), "--json", "--quiet", "--device=cpu"]
    began, together, environment = time.perf_counter(), 0, {**os.environ, "PYTHONPATH": str(ROOT)}
    with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, env=environment) as process:
        while "--workers" in line and process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                together = max(together, sum(one.memory_info().rss for one in family))
            time.sleep(0.05)
        record, _, kilobytes = process.stdout.read().rstrip().rpartition("\n")
    assert process.returncode == 0
    return json.loads(record), time.perf_counter() - began, max(together, 1024 * int(kilobytes))


def has_plots():
    """Tell whether a report can be drawn. A machine that is lent for its card may lack the packages."""
    return all(map(find_spec, ("bokeh", "jinja2", "matplotlib")))


def gpu_is_present():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.cuda.is_available()


HARD_KINDS = (
    *("smooth", "steep", "binary", "three values", "heavy tails", "bytes", "periodic", "sorted"),
    *("equal variances", "twins", "spikes", "far row"),
)


def hard_floats(kind, n, d, seed=0):
    """Return float32 rows of a kind on which rounding errors add up, or fall unevenly."""
    rng, place = np.random.default_rng(seed), np.arange(1, d + 1)
    rotation, noise = np.linalg.qr(rng.standard_normal((d, d)))[0], rng.standard_normal((n, d))
    smooth, size = noise / np.sqrt(place) @ rotation, rng.uniform(0.1, 1)
    signs = np.sign(noise[:, :1]) * size
    return {
        "smooth": lambda: smooth + 3,
        "steep": lambda: noise * place ** -rng.uniform(0.7, 1.5) @ rotation,
        "binary": lambda: size * (smooth > 0.1 * rng.standard_normal(d)),
        "three values": lambda: size * np.clip(np.rint(3 * smooth), -1, 1) + 0.1,
        "heavy tails": lambda: smooth * rng.standard_t(2, (n, 1)),
        "bytes": lambda: np.clip(np.rint(200 * smooth), 0, 255) / 255,
        "periodic": lambda: np.resize(smooth[:256], (n, d)),
        "sorted": lambda: smooth[np.argsort(smooth[:, 0])] * np.linspace(0, 1, n)[:, None] ** 4,
        "equal variances": lambda: (
            np.linalg.qr(noise - noise.mean(axis=0))[0] * (1 + 30 * size * (place == 1)) @ rotation
        ),
        "twins": lambda: signs + size / 3 * (noise > 1.5),
        "spikes": lambda: 0.2 * signs + np.eye(n, d) * (1024 + place),
        "far row": lambda: (0.245 * np.sign(signs) + np.eye(n, 1) * 1025) * np.ones(d),
    }[kind]().astype(np.float32)
