"""The automatic choice against the best of our solvers, over shapes, k and spectra."""

import time
from functools import cache
from itertools import product

import numpy as np
import pytest

from gpu_pca import PCA

pytestmark = pytest.mark.extra

TARGET = 1.3
SHAPES = {
    "tiny": [(300, 80)],
    "quick": [(20_000, 500), (4000, 2500), (600, 30_000)],
    "full": [(100_000, 500), (40_000, 2000), (16_000, 4000), (5000, 5000), (3000, 20_000), (800, 100_000)],
}


def pytest_generate_tests(metafunc):
    cases = list(product(SHAPES[metafunc.config.getoption("size")], ("steep", "flat"), (5, 60)))
    metafunc.parametrize(("shape", "spectrum", "k"), cases, ids=lambda value: str(value).replace(" ", ""))


def data(shape, spectrum):
    """Noise, with variances of 1/i along its shorter side if steep."""
    X = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    if spectrum == "steep":
        spreads = np.arange(1, min(shape) + 1, dtype=np.float32) ** -0.5
        X *= spreads if shape[0] >= shape[1] else spreads[:, None]
    return X


@cache
def true_variances(shape, spectrum):
    X = data(shape, spectrum).astype(np.float64)
    X -= X.mean(axis=0)
    return np.linalg.eigvalsh(X.T @ X if shape[0] >= shape[1] else X @ X.T)[::-1] / (len(X) - 1)


def test_choice(figure, in_turns, shape, spectrum, k):
    X, (n, d) = data(shape, spectrum), shape
    # The larger of the two direct solvers cannot win. Nor can `full`, which does the smaller's work many times.
    solvers = ["auto", "randomized", "covariance_eigh" if d <= n else "gram_eigh"]
    seconds, fits = dict.fromkeys(solvers, np.inf), {}

    def one_round():
        for solver in solvers:
            if 2 * min(seconds.values()) < seconds[solver] < np.inf and solver != "auto":
                continue
            began = time.perf_counter()
            fits[solver] = PCA(k, svd_solver=solver, device="cpu").fit(X)
            seconds[solver] = min(seconds[solver], time.perf_counter() - began)

    PCA(k, device="cpu").fit(X[:1000, :1000])  # loads the libraries
    in_turns(one_round)
    chosen, ratio = fits["auto"].report_.solver, seconds["auto"] / min(seconds[solver] for solver in solvers[1:])
    what = f"The planner's choice against our best solver, {n:,} × {d:,}, {spectrum} spectrum, k = {k}"
    figure(what, f"{ratio:.2f}× as long ({chosen}, {seconds['auto']:.3g} s)", f"{TARGET}×", ratio <= TARGET)
    assert chosen in solvers or (n == d and chosen == "gram_eigh")
    for fit in fits.values():  # a time counts only for the right answer
        np.testing.assert_allclose(fit.explained_variance_, true_variances(shape, spectrum)[:k], rtol=1e-5)
