"""Every solver against a float64 SVD."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SOLVERS, assert_matches, planted, planted_bytes, svd_pca

from gpu_pca import PCA, AccuracyWarning

every_solver = pytest.mark.parametrize("solver", [*SOLVERS, "auto"])
falling = 1 / np.arange(1, 61) ** 1.5

DATA = {
    "tall": lambda: planted(700, 60, falling, offset=3),
    "wide": lambda: planted(61, 900, falling, offset=-2),
    "rank-deficient": lambda: planted(150, 80, falling[:5], offset=1),
    "steep": lambda: planted(300, 70, 10.0 ** (-0.7 * np.arange(20))),
    "bytes": lambda: planted_bytes(400, 90),
    "wide bytes": lambda: planted_bytes(50, 1500),
    "float32": lambda: planted(500, 60, falling, offset=5, dtype=np.float32),
}


@every_solver
@pytest.mark.parametrize("kind", DATA)
def test_solvers_agree_with_the_svd(device, solver, kind):
    X = DATA[kind]()
    pca = PCA(10, svd_solver=solver, device=device).fit(X)
    assert_matches(pca, X)
    assert pca.report_.converged and pca.report_.device.startswith(device)
    assert pca.report_.residuals.shape == (10,) and pca.report_.residuals.max() <= 1e-5
    assert solver in ("auto", pca.report_.solver)
    if device == "cuda":
        on_cpu = PCA(10, svd_solver=solver, device="cpu").fit(X)
        np.testing.assert_allclose(pca.explained_variance_, on_cpu.explained_variance_, rtol=1e-5)
        np.testing.assert_allclose(pca.components_, on_cpu.components_, atol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["bytes", "float32"])
@pytest.mark.parametrize(
    ("center", "scale", "ddof"), [(False, False, 0), (True, True, 1), (False, True, 1), (True, True, 0)]
)
def test_centring_scaling_and_ddof(device, solver, kind, center, scale, ddof):
    X = DATA[kind]()
    X[:, 3] = 7
    chosen = {"center": center, "scale": scale, "ddof": ddof}
    pca = PCA(6, svd_solver=solver, device=device, **chosen).fit(X)
    assert_matches(pca, X, **chosen)
    expected = svd_pca(X, 6, **chosen).scores
    np.testing.assert_allclose(pca.transform(X) / expected.std(), expected / expected.std(), atol=1e-3)


@every_solver
@pytest.mark.parametrize("share", [0.3, 0.9, 0.999])
def test_a_share_of_the_variance(device, solver, share):
    X = planted(260, 130, 1 / np.arange(1, 121) ** 1.3)
    pca = PCA(share, svd_solver=solver, device=device).fit(X)
    assert pca.n_components_ == np.searchsorted(np.cumsum(svd_pca(X).ratios), share, side="right") + 1
    assert_matches(pca, X)


@every_solver
@pytest.mark.parametrize("shape", [(2, 1), (2, 9), (9, 2), (12, 12), (13, 40)])
def test_every_component_of_small_data(device, solver, shape):
    X = np.random.default_rng(1).standard_normal(shape)
    pca = PCA(svd_solver=solver, device=device).fit(X)
    assert pca.n_components_ == min(shape)
    assert_matches(pca, X, rtol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(X)), X, atol=1e-10)


@every_solver
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("wanted", [3, 0.5])
def test_constant_data_has_no_variance(device, solver, dtype, wanted):
    X = np.full((30, 8), 7.1).astype(dtype)
    pca = PCA(wanted, svd_solver=solver, device=device, whiten=True).fit(X)
    assert not pca.explained_variance_.any() and not pca.explained_variance_ratio_.any()
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(pca.n_components_), atol=1e-6)
    assert not pca.transform(X + 1).any()


@every_solver
@pytest.mark.parametrize("kind", ["tall", "wide bytes"])
@pytest.mark.parametrize("scale", [False, True])
def test_integer_weights_equal_repeated_rows(device, solver, kind, scale):
    X = DATA[kind]()
    weights = np.random.default_rng(2).integers(0, 4, len(X))
    pca = PCA(5, svd_solver=solver, scale=scale, device=device).fit(X, sample_weight=weights)
    assert_matches(pca, np.repeat(X, weights, axis=0), scale=scale)
    assert pca.n_samples_ == weights.sum()


@every_solver
@pytest.mark.parametrize(("center", "scale"), [(True, False), (True, True), (False, False)])
def test_sparse_input(device, solver, center, scale):
    rng = np.random.default_rng(3)
    X = rng.poisson(0.3 / np.arange(1, 71) ** 0.5, (300, 70)).astype(float)
    X[:, 5], X[:, 6], X[:, 7] = 0, 0.1, 30 + rng.standard_normal(300)
    sparse = scipy.sparse.csc_array(X)
    pca = PCA(5, svd_solver=solver, center=center, scale=scale, device=device)
    scores = pca.fit_transform(sparse)
    assert_matches(pca, X, center=center, scale=scale)
    np.testing.assert_allclose(scores, pca.transform(X), atol=1e-9)


def test_arpack_runs_to_full_accuracy(device):
    X = planted(400, 300, 1 / np.arange(1, 251), dtype=np.float32)
    pca = PCA(8, svd_solver="arpack", device=device).fit(X)
    assert_matches(pca, X, rtol=1e-12)
    assert pca.report_.residuals.max() < 1e-11


def test_a_cap_on_passes_warns(device):
    X = np.random.default_rng(0).standard_normal((400, 300))
    with pytest.warns(AccuracyWarning, match="not converged after 2 passes.*iterated_power"):
        pca = PCA(10, svd_solver="randomized", iterated_power=2, device=device).fit(X)
    assert pca.report_.passes == 2 and not pca.report_.converged and pca.report_.warnings


def test_a_looser_tolerance_takes_fewer_passes(device):
    X = planted(500, 400, 1 / np.arange(1, 351) ** 0.7)
    loose, tight = (PCA(10, svd_solver="randomized", tol=tol, device=device).fit(X) for tol in (1e-2, 1e-9))
    assert loose.report_.passes < tight.report_.passes
    for pca, tol in ((loose, 1e-2), (tight, 1e-9)):
        left = pca.components_ @ np.cov(X.T) - pca.explained_variance_[:, None] * pca.components_
        true = np.linalg.norm(left, axis=1) / pca.explained_variance_
        assert true.max() <= tol
        np.testing.assert_allclose(pca.report_.residuals, true, atol=1e-12)


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_large_matrices_are_solved_by_iteration(device, solver, decay):
    X = np.random.default_rng(4).standard_normal((1150, 1100)) / np.arange(1, 1101) ** decay
    assert_matches(PCA(4, svd_solver=solver, device=device).fit(X), X, rtol=1e-11)


@settings(max_examples=120)
@given(
    n=st.integers(2, 260),
    d=st.integers(1, 90),
    k=st.integers(1, 12),
    dtype=st.sampled_from(["u1", "i1", "?", "<i2", ">u2", "i4", "i8", "f2", "f4", ">f4", "f8"]),
    layout=st.sampled_from(["C", "F", "strided", "reversed", "dask"]),
    offset=st.sampled_from([0, 100, 1e4, 1e9]),
    chunks=st.tuples(st.integers(7, 300), st.integers(15, 90)),
    solver=st.sampled_from([*SOLVERS, "auto"]),
    seed=st.integers(0, 99),
)
def test_any_shape_dtype_layout_offset_and_chunking(device, n, d, k, dtype, layout, offset, chunks, solver, seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = rng.standard_normal((n, d)) * rng.uniform(2, 8, d)
    if dtype.kind == "b":
        X = values > 1
    else:
        most = {1: 70, 2: 1000, 4: 1e6, 8: 1e9}[dtype.itemsize]
        X = (values + min(offset, most) + 50 * (dtype.kind == "u")).astype(dtype)
    if layout == "dask":
        import dask.array

        given_as = dask.array.from_array(X, chunks=chunks)
    else:
        given_as = {
            "C": X,
            "F": np.asfortranarray(X),
            "strided": np.repeat(np.repeat(X, 2, 0), 3, 1)[::2, ::3],
            "reversed": X[::-1, ::-1].copy()[::-1, ::-1],
        }[layout]
    before = X.copy()
    pca = PCA(min(k, n, d), svd_solver=solver, device=device)
    scores = np.asarray(pca.fit_transform(given_as))
    assert_matches(pca, X)
    assert scores.dtype == (np.float32 if dtype.kind == "f" and dtype.itemsize == 4 else np.float64)
    expected = (X.astype(float) - pca.mean_) @ pca.components_.T.astype(float)
    np.testing.assert_allclose(scores, expected, atol=1e-5 * np.abs(expected).max() + 1e-12)
    assert np.array_equal(X, before)
