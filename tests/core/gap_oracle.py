"""Data with gaps, and their filling by its definition: the plain iteration, with a float64 SVD in each step."""

import numpy as np
from oracle import planted, svd_pca


def with_gaps(X, share, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X).astype(X.dtype)


def noisy(n, d, variances=(9, 4, 1), noise=0.1, **settings):
    X = planted(n, d, variances, **settings)
    return X + (noise * np.random.default_rng(1).normal(size=X.shape)).astype(X.dtype)


def mean_filled(X):
    return np.where(np.isnan(X), np.nanmean(X.astype(float), axis=0), X)


def completed(X, k, center=True, scale=False):
    """Josse and Husson's regularised iterative PCA, with the gaps taken off the noise's degrees of freedom."""
    gaps, filled, (n, d) = np.isnan(X), mean_filled(X), X.shape
    complete = (n - center - k) * (d - k)
    freedom = max(complete - gaps.sum(), complete / 4)
    for _ in range(5000):
        pca = svd_pca(filled, k, center=center, scale=scale)
        noise = pca.all_variances[k:].sum() * (n - center) / freedom * d / min(n - center, d)
        rebuilt = pca.scores * np.maximum(1 - noise / pca.variances, 0) @ pca.components * pca.scale + pca.mean
        if abs((rebuilt - filled) / pca.scale)[gaps].max() < 1e-9:
            return filled
        filled = np.where(gaps, rebuilt, X)
    raise AssertionError("the oracle did not converge")


def hard_case(seed):
    """Return data of low rank whose rounds of imputing creep, with a few gaps, and its rank."""
    rng = np.random.default_rng(seed)
    k, n, d = rng.integers(1, 4), rng.integers(15, 60), rng.integers(8, 20)
    scores, gaps = rng.normal(size=(n, k)), rng.random((n, d)) < rng.choice([0, 0.02, 0.1])
    loadings, size = rng.normal(size=(k, d)), 10 ** rng.uniform(1, 3.5)
    if seed % 4 == 0:  # huge rows
        scores[:k] *= size
        gaps[np.arange(k), rng.integers(d, size=k)] = True
    elif seed % 4 == 1:  # a far cluster that lacks a column
        scores[:4] += size * rng.normal(size=k)
        gaps[:4, 0] = True
    elif seed % 4 == 2:  # rows and columns of very different sizes
        scores *= rng.lognormal(0, 2, (n, 1))
        loadings *= rng.lognormal(0, 1.5, d)
        gaps |= rng.random((n, d)) < 0.05
    else:  # two surveys that share few questions
        gaps[: n // 2, :2] = gaps[n // 2 :, -2:] = True
        scores[: n // 2] *= np.sqrt(size)
    whole = scores @ loadings + rng.choice([0, 1e-3, 0.1]) * rng.normal(size=(n, d))
    return np.where(gaps, np.nan, whole), int(k)


def nearest_completion(X, k, filled):
    """Return the completion that `completed` defines, by Newton's method on the gaps from a filling near it."""
    gaps, (n, d) = np.isnan(X), X.shape
    freedom = max((n - 1 - k) * (d - k) - gaps.sum(), (n - 1 - k) * (d - k) / 4)

    def with_fills(fills):
        rows = X.copy()
        rows[gaps] = fills
        return rows

    def step(fills):
        rows = with_fills(fills)
        left, spreads, right = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        noise = (spreads[k:] ** 2).sum() * (n - 1) / freedom * d / min(n - 1, d)
        shrunk = np.maximum(spreads[:k] - noise / spreads[:k], 0)
        return (left[:, :k] * shrunk @ right[:k] + rows.mean(axis=0))[gaps] - fills

    fills = filled[gaps]
    for _ in range(3):
        nudges = np.diag(1e-5 * (abs(fills) + np.median(abs(X[~gaps]))))
        slopes = np.array([(step(fills + nudge) - step(fills - nudge)) / (2 * nudge.sum()) for nudge in nudges])
        fills = fills - np.linalg.solve(slopes.T, step(fills))
    return with_fills(fills)
