"""Fits whose scatter matrix comes from values rounded to 16 bits, and the estimate that lets it stand unrefined."""

import numpy as np
import pytest
from oracle import HARD_KINDS, assert_matches, hard_floats, svd_pca

from gpu_pca import PCA
from gpu_pca.backends.cpu.kernels import chosen_kernels
from gpu_pca.planner.planner import Planner
from gpu_pca.solvers import mixed

pytestmark = pytest.mark.skipif(not chosen_kernels().kernels, reason="only the native kernels round to 16 bits")


@pytest.fixture(autouse=True)
def rounded(monkeypatch):
    """The planner takes this form only for wider rows, which would make the tests slow."""
    monkeypatch.setattr(Planner, "choose", lambda planner: planner.plan_for(mixed.SOLVER, double=False))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_an_unrefined_result_has_a_margin_of_three(kind, seed):
    X, k = hard_floats(kind, 30_000 + 9000 * seed, 48, seed), 1 if kind == "far row" else 4
    pca = PCA(k, device="cpu").fit(X)
    tolerance = 1e-5 / 3 if pca.report_.passes == 1 else 1e-5
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(X, k).variances, rtol=tolerance)


@pytest.mark.parametrize(
    ("kind", "rows", "settings", "is_refined"),
    [
        ("smooth", 60_000, {}, False),
        ("smooth", 60_000, {"scale": True, "memory_limit": "8MB"}, False),
        ("smooth", 60_000, {"tol": 1e-7}, True),
        ("smooth", 2000, {}, True),
        ("equal variances", 60_000, {}, True),
        ("spikes", 60_000, {}, True),
    ],
)
def test_only_long_and_even_data_does_without_a_thin_pass(kind, rows, settings, is_refined):
    X = hard_floats(kind, rows, 48)
    pca = PCA(4, device="cpu", **settings).fit(X)
    assert (pca.report_.passes > 1) == is_refined
    assert_matches(pca, X, scale="scale" in settings)


@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_values_whose_squares_leave_float32(size):
    X = hard_floats("smooth", 60_000, 48) * np.float32(size)
    assert_matches(PCA(2, device="cpu").fit(X), X)


def test_rows_wider_than_one_call_of_the_kernel_with_weights():
    X, weights = hard_floats("smooth", 300, 1100), np.arange(300) % 3
    pca = PCA(3, device="cpu").fit(X, sample_weight=weights)
    assert pca.report_.precision == "mixed"
    assert_matches(pca, X.repeat(weights, axis=0))
