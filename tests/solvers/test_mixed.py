"""The covariance method in mixed precision, on a CPU that rounds to float16, and on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from oracle import assert_matches, planted, svd_pca

from gpu_pca import PCA
from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.solvers import CHOICES, covariance, mixed

ROWS, WIDTH, COUNT = 1500, 160, 12
PLACE = np.arange(1.0, WIDTH + 1)


class RoundingSum:
    """The contract of `HalfSum.add_halves`, in NumPy."""

    def __init__(self, total):
        self.add, self.result = total.add, total.result

    def add_halves(self, values, shift, units, weights):
        terms = (values - shift) * np.sqrt(1 if weights is None else weights[:, None]) / units
        assert abs(terms).max() <= 2**15
        self.add(terms.astype(np.float16) * units)


@pytest.fixture(params=[False, True], ids=["single", "double"])
def fit(request, device, monkeypatch):
    """Starts every fit in mixed precision, with thin passes in either precision, however small the data."""
    from gpu_pca.planner.planner import Planner

    forced = replace(mixed.SOLVER, applies=lambda *_: True)
    monkeypatch.setitem(CHOICES, "covariance_eigh", [covariance.SOLVER, forced])
    monkeypatch.setattr(Planner, "choose", lambda planner: planner.plan_for(forced, request.param))
    monkeypatch.setattr(CpuBackend, "half_sum", lambda self, order: RoundingSum(self.symmetric_sum(order)))

    def fitted(X, count=COUNT, sample_weight=None, **settings):
        return PCA(count, svd_solver="covariance_eigh", device=device, **settings).fit(X, sample_weight=sample_weight)

    return fitted


def assert_refined(pca, X, most_passes=3, **settings):
    report = pca.report_
    assert (report.solver, report.precision, report.converged) == ("covariance_eigh", "mixed", True), report.notes
    assert 2 <= report.passes <= most_passes and 0 < report.residuals.max() <= 1e-5
    assert_matches(pca, X, rtol=1e-6, **settings)


@pytest.mark.parametrize("spectrum", [1 / PLACE, 2 - PLACE / WIDTH, PLACE**-2.5, (PLACE <= COUNT) / PLACE])
def test_thin_passes_make_float16_sums_right(fit, spectrum):
    X = planted(ROWS, WIDTH, spectrum, offset=30, dtype=np.float32)
    assert_refined(fit(X), X)


def test_feature_weights(fit):
    weights = np.geomspace(0.01, 100, WIDTH)
    X = (planted(ROWS, WIDTH, 1 / PLACE) / weights).astype("f4")
    pca = fit(X, feature_weights=weights)
    assert pca.report_.precision == "mixed"
    np.testing.assert_allclose(pca.explained_variance_, svd_pca(X * weights).variances[:COUNT], rtol=1e-6)


@pytest.mark.parametrize("kind", ["float16", "float64", "int16", "heavy tails", "columns first", "huge", "one hot"])
def test_kinds_of_data(fit, kind):
    X, rng = planted(ROWS, WIDTH, 1 / PLACE), np.random.default_rng(0)
    X = {
        "float16": X.astype("f2"),
        "float64": X + 1e9,
        "int16": (3000 * X).astype("i2"),
        "heavy tails": (X * rng.standard_t(2, (ROWS, 1))).astype("f4"),
        "columns first": X.astype("f4", order="F"),
        "huge": (1e25 * X).astype("f4"),
        "one hot": 0.37 * np.eye(WIDTH, dtype="f4")[rng.geometric(0.1, ROWS) % WIDTH],
    }[kind]
    assert_refined(fit(X), X, most_passes=4)


@pytest.mark.parametrize("settings", [{"scale": True}, {"center": False}, {"scale": True, "center": False}], ids=str)
def test_scaling_and_no_centring(fit, settings):
    X = planted(ROWS, WIDTH, 1 / PLACE, offset=0.1) * (np.logspace(-9, 9, WIDTH) if "scale" in settings else 1)
    X[:, 7] = 0
    X = X.astype(np.float32)
    assert_refined(fit(X, **settings), X, **settings)


def test_weights_count_as_repeated_rows_across_blocks(fit, device):
    X = planted(ROWS, WIDTH, 1 / PLACE, dtype=np.float32)
    X[:400] += 3
    weights = np.random.default_rng(0).integers(0, 4, ROWS)
    pca = fit(X, sample_weight=weights, **{"cpu": {"memory_limit": "2MB"}}.get(device, {"device_memory_limit": "4MB"}))
    assert f"blocks: {ROWS:,}" not in pca.report_.plan
    assert_refined(pca, X.repeat(weights, axis=0))


def test_a_smaller_tolerance_is_met(fit):
    X = planted(ROWS, WIDTH, 1 / PLACE, dtype=np.float32)
    pca = fit(X, tol=1e-11)
    assert pca.report_.residuals.max() <= 1e-11
    assert_matches(pca, X)


@pytest.mark.parametrize(
    "X",
    [
        planted(ROWS, WIDTH, np.where(PLACE <= 60, 1 - 1e-6 * PLACE, 0.1), dtype=np.float32),
        planted(ROWS, WIDTH, 1 / PLACE[:5], dtype=np.float64),
        planted(ROWS, WIDTH, PLACE**-7.5),
    ],
    ids=["cluster", "low rank", "steep"],
)
def test_what_float16_cannot_resolve_goes_to_the_accurate_method(fit, X):
    pca = fit(X)
    assert pca.report_.precision in ("single", "double") and "16" in pca.report_.notes[0]
    assert_matches(pca, X)


def test_a_variance_that_rounding_hides_is_not_missed(fit):
    """With orthogonal columns every residual is zero, whichever of them the float16 sums put first."""
    from scipy.linalg import hadamard

    sizes = np.ones((4, 60))
    sizes[:, 0] = 1.00045  # the largest, but the smallest once it is rounded to 1
    sizes[:, 1] = [1.4146, 1.4146, 0, 0]  # 1.00027 on average, and 1.00058 when rounded
    sizes[0, 2:] = 1 + 2.0**-10  # 1.00024 either way
    X = np.kron(sizes, np.ones((64, 1))) * np.tile(hadamard(64)[:, 1:61], (4, 1))
    assert_matches(fit(X, 1), X)


@pytest.mark.parametrize("on_diagonal", [True, False], ids=["diagonal", "elsewhere"])
def test_wrong_float16_sums_cannot_make_a_wrong_result(fit, monkeypatch, on_diagonal):
    from gpu_pca.reductions.scatter import RoughScatterPass

    def spoilt(self, backend, *rest, fold=RoughScatterPass.fold):
        for rough in fold(self, backend, *rest):
            sums = rough.sums
            order = np.random.default_rng(0).permutation(WIDTH)
            matrix, diagonal = sums.matrix[order][:, order], sums.matrix.diagonal()
            if not on_diagonal:
                matrix += backend.xp.diag(diagonal - matrix.diagonal())
            yield replace(rough, sums=replace(sums, matrix=matrix.copy()))

    monkeypatch.setattr(RoughScatterPass, "fold", spoilt)
    X = planted(ROWS, WIDTH, 1 / PLACE, dtype=np.float32)
    pca = fit(X)
    assert ("came out wrong" if on_diagonal else "failed their test") in pca.report_.notes[0]
    assert pca.report_.precision != "mixed"
    assert_matches(pca, X)


def test_single_passes_whose_terms_all_round_alike_are_not_trusted(fit, device, monkeypatch):
    """Two distinct rows, and sums taken term by term as a GPU thread takes them."""

    def in_order(self, left, right):
        total = np.zeros((len(left), right.shape[1]), left.dtype)
        for column, row in zip(left.T, right, strict=True):
            total += column[:, None] * row
        return total

    monkeypatch.setattr(CpuBackend, "matmul", in_order)
    for size in (0.37, 0.61, 0.93):
        X = (size * np.outer(np.resize([-1, 1], 4096), np.ones(40))).astype(np.float32)
        assert_matches(fit(X, 1), X)


@pytest.mark.parametrize("stop_at", [1, 2, 3])
def test_a_checkpoint_resumes_in_any_pass(fit, monkeypatch, tmp_path, stop_at):
    from gpu_pca.runtime.runner import Runner

    def interrupted(self, *arguments, reduce=Runner.reduce):
        total = reduce(self, *arguments)
        if self.count == stop_at:
            raise KeyboardInterrupt
        return total

    X = planted(ROWS, WIDTH, PLACE**-2.5, dtype=np.float32)
    monkeypatch.setattr("gpu_pca.runtime.journal.DUE_SHARE", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "reduce", interrupted)
        fit(X, checkpoint=tmp_path)
    pca = fit(X, checkpoint=tmp_path)
    assert f"after pass {stop_at}" in pca.report_.notes[0]
    assert_refined(pca, X)
