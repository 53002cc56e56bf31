"""Lanczos iteration with one vector, which must give up rather than miss an eigenvalue."""

import numpy as np
import pytest
from oracle import svd_pca

from gpu_pca import PCA
from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.linalg.eigenpairs import leading_eigenpairs
from gpu_pca.linalg.lanczos import lanczos_pairs

ORDER, COUNT = 400, 8
PLACE = np.arange(1.0, ORDER + 1)
SIMPLE = {
    "falling": 1 / PLACE,
    "steep": np.exp(-PLACE),
    "flat": 2 - PLACE / ORDER,
    "low rank": (PLACE <= 12) / PLACE,
    "spiked": np.where(PLACE <= 3, 1e6, 1) / PLACE,
    "huge": 1e200 / PLACE,
    "tiny": 1e-200 / PLACE,
}


def planted(spectrum, seed=0):
    axes = np.linalg.qr(np.random.default_rng(seed).standard_normal((ORDER, ORDER)))[0]
    matrix = (axes * spectrum) @ axes.T
    return matrix / 2 + matrix.T / 2


def iterated(matrix, count=COUNT, reach=0.0):
    backend = CpuBackend(1)
    with backend.activate():
        return lanczos_pairs(backend, matrix, count, reach, 1e-9, 2 * ORDER // 3)


def assert_leading(matrix, spectrum, values, vectors):
    unit, count = spectrum[0], len(vectors)
    np.testing.assert_allclose(values[:count] / unit, spectrum[:count] / unit, rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(count), atol=1e-13)
    residuals = np.linalg.norm((vectors @ matrix - values[:count, None] * vectors) / unit, axis=1)
    assert (residuals <= 1e-9 * spectrum[:count] / unit + 1e-13).all()


@pytest.mark.parametrize("name", SIMPLE)
def test_simple_eigenvalues_are_found(name):
    matrix = planted(SIMPLE[name])
    values, vectors = iterated(matrix)
    assert len(vectors) == COUNT
    assert_leading(matrix, SIMPLE[name], values, vectors)


@pytest.mark.parametrize("share", [0.3, 0.8, 0.95])
def test_as_many_are_found_as_pass_a_share(share):
    spectrum = PLACE**-1.6
    matrix = planted(spectrum)
    values, vectors = iterated(matrix, reach=share * spectrum.sum())
    assert len(vectors) == np.count_nonzero(spectrum.cumsum() <= share * spectrum.sum()) + 1
    assert_leading(matrix, spectrum, values, vectors)


@pytest.mark.parametrize("decay", [0.3, 1, 2])
@pytest.mark.parametrize("place", [0, 3, COUNT - 2, COUNT - 1])
@pytest.mark.parametrize("gap", [0, 1e-13, 1e-10, 1e-7])
def test_a_repeated_eigenvalue_is_found_as_often_as_it_occurs(decay, place, gap):
    spectrum = PLACE**-decay
    spectrum[place + 1] = spectrum[place] * (1 - gap)
    matrix = planted(spectrum, seed=place)
    assert_leading(matrix, spectrum, *leading_eigenpairs(CpuBackend(1), matrix, COUNT, 1 << 30, 0)[:2])


@pytest.mark.parametrize("decay", [0.3, 1, 2])
@pytest.mark.parametrize("place", [0, COUNT - 1])
def test_an_eigenvector_that_the_start_lacks_is_noticed(monkeypatch, decay, place):
    starts, spectrum = np.random.default_rng(1).standard_normal((2, ORDER)), PLACE**-decay
    starts[0, place] = 0  # which a diagonal matrix keeps, whatever the rounding
    monkeypatch.setattr("gpu_pca.linalg.lanczos._starts", lambda order: starts)
    matrix = np.diag(spectrum)
    assert iterated(matrix) is None
    assert_leading(matrix, spectrum, *leading_eigenpairs(CpuBackend(1), matrix, COUNT, 1 << 30, 0)[:2])


@pytest.mark.parametrize("seed", [0, 1, 42])
@pytest.mark.parametrize("k", [1, 0.1])
def test_data_from_a_common_seed_has_nothing_to_do_with_the_starts(seed, k):
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.standard_normal((3, ORDER)).T)[0].T
    scores = rng.standard_normal((2000, 3))
    scores = np.linalg.qr(scores - scores.mean(axis=0))[0] * 1999**0.5
    assert PCA(k).fit((scores * [2, 1, 5]) @ axes).explained_variance_ == pytest.approx([25], rel=1e-10)


@pytest.mark.parametrize("matrix", [np.zeros((ORDER, ORDER)), np.eye(ORDER), np.diag(1.0 * (PLACE <= 3))])
def test_it_gives_up_on_too_few_distinct_values(matrix):
    assert iterated(matrix) is None


@pytest.mark.parametrize("k", [2, 9, 0.9])
def test_every_shift_of_a_signal_gives_variances_in_pairs(k):
    signal = np.fft.irfft(np.exp(1j * PLACE[:201] ** 2) / PLACE[:201])
    rows = np.array([np.roll(signal, step) for step in range(ORDER)])
    found = PCA(k).fit(rows).explained_variance_
    np.testing.assert_allclose(found, svd_pca(rows).variances[: len(found)], rtol=1e-10)
