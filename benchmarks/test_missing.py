"""Imputing a tenth of the values, against the fit of the same data when it is complete."""

import numpy as np
import pytest
from workloads import seconds

from gpu_pca import PCA

pytestmark = pytest.mark.extra

SHAPES = {"tiny": (3000, 200), "quick": (100_000, 768), "full": (500_000, 768)}
K, SHARE, TARGET = 20, 0.1, 15


def table(shape, spectrum):
    """Variances of 1/i in random directions: K of them above noise, or as many as there are columns."""
    rng, d = np.random.default_rng(0), shape[1]
    variances = 1 / np.arange(1, d + 1)
    if spectrum == "low rank and noise":
        variances[K:] = variances[K - 1] / 20
    mix = (np.sqrt(variances)[:, None] * np.linalg.qr(rng.standard_normal((d, d)))[0]).astype(np.float32)
    whole, gappy = np.empty((2, *shape), np.float32)
    for rows, copy in zip(np.array_split(whole, 100), np.array_split(gappy, 100), strict=True):
        rows[:] = rng.standard_normal(rows.shape, dtype=np.float32) @ mix
        copy[:] = np.where(rng.random(rows.shape, dtype=np.float32) < SHARE, np.nan, rows)
    return whole, gappy


@pytest.mark.parametrize("spectrum", ["low rank and noise", "variances of 1/i"])
def test_imputing(in_turns, figure, size, spectrum):
    whole, gappy = table(SHAPES[size], spectrum)

    complete, imputing = PCA(K, device="cpu"), PCA(K, missing="impute", device="cpu")
    runs = (lambda: seconds(lambda: complete.fit(whole)), lambda: seconds(lambda: imputing.fit(gappy)))
    plain, taken = map(min, in_turns(*runs))
    what = f"Imputing {SHARE:.0%} of {len(whole):,} × {whole.shape[1]} float32, k = {K}, {spectrum}"
    measured = f"{taken / plain:.1f}× the complete fit's {plain:.3g} s, in {imputing.report_.passes} passes"
    figure(what, measured, f"≤ {TARGET}×", taken <= TARGET * plain)

    # A time counts only for the fixed point.
    scatter, sums = 0.0, 0.0
    for rows in np.array_split(gappy, 20):
        filled = imputing.impute(rows).astype(np.float64)
        scatter, sums = scatter + filled.T @ filled, sums + filled.sum(axis=0)
    exact = np.linalg.eigvalsh(scatter - np.outer(sums, sums) / len(whole))[::-1][:K] / (len(whole) - 1)
    np.testing.assert_allclose(imputing.explained_variance_, exact, rtol=1e-5)
