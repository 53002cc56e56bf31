"""The block Krylov iteration on matrices with planted spectra."""

from dataclasses import replace

import numpy as np
import pytest

from gpu_pca.backends.cpu.backend import CpuBackend
from gpu_pca.linalg.krylov import Krylov, MatrixKrylov, krylov_bytes

ORDER, COUNT = 240, 8
PLACE = np.arange(1.0, ORDER + 1)
SPECTRA = {
    "falling": 1 / PLACE,
    "steep": np.exp(-PLACE),
    "flat": 2 - PLACE / ORDER,
    "low rank": (PLACE <= 5) / PLACE,
    "repeated": np.where(PLACE <= 12, 5, 1 / PLACE),
    "spiked": np.where(PLACE <= 3, 1e6, 1 / PLACE),
    "huge": 1e200 / PLACE,
    "tiny": 1e-200 / PLACE,
    "zero": 0 * PLACE,
}


def planted_matrix(spectrum):
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((ORDER, ORDER)))[0]
    return (axes * spectrum) @ axes.T


def converged(matrix, double_rate, memory=1 << 30):
    """On a GPU, the rate decides how many products a step spends on its corrections."""
    backend = CpuBackend(1)
    backend.hardware = replace(backend.hardware, device="cuda:0", double_rate=double_rate)
    krylov = MatrixKrylov(backend, matrix, COUNT, memory, np.random.default_rng(0))
    assert krylov.converge(1e-9, 200)
    return krylov


@pytest.mark.parametrize("memory", [0, 1 << 30])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_leading_pairs_of_a_matrix_are_found(name, memory):
    spectrum = SPECTRA[name]
    matrix, unit = planted_matrix(spectrum), spectrum[0] or 1
    krylov = converged(matrix, 5e13, memory)
    values, vectors = krylov.values[:COUNT], krylov.vectors(COUNT)
    np.testing.assert_allclose(values / unit, spectrum[:COUNT] / unit, rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(COUNT), atol=1e-13)
    residuals = np.linalg.norm((vectors @ matrix - values[:, None] * vectors) / unit, axis=1)
    assert (residuals <= 1e-9 * spectrum[:COUNT] / unit + 1e-13).all()


def test_corrections_take_fewer_steps_than_residuals():
    matrix = planted_matrix(SPECTRA["flat"])
    plain = Krylov(CpuBackend(1), np.random.default_rng(0).standard_normal((18, ORDER)), COUNT, 0, None)
    for _ in range(2 * converged(matrix, 5e13, memory=0).steps):
        plain.take(plain.pending @ matrix)
        plain.advance(np.zeros(COUNT, bool))
    assert (plain.residuals[:COUNT] > 1e-9 * plain.values[:COUNT]).any()


def test_a_saved_iteration_goes_on_in_less_memory():
    matrix, rng = planted_matrix(SPECTRA["falling"]), np.random.default_rng(0)

    def run(krylov, steps):
        for _ in range(steps):
            krylov.take(krylov.pending @ matrix)
            krylov.advance(np.zeros(COUNT, bool))
        return krylov

    first = run(Krylov(CpuBackend(1), rng.standard_normal((18, ORDER)), COUNT, 1 << 30, rng), 5)
    second = Krylov(CpuBackend(1), rng.standard_normal((18, ORDER)), COUNT, krylov_bytes(ORDER, 18), rng)
    second.restore(first.state())
    assert run(second, 4).steps == 9
    np.testing.assert_allclose(second.values[:COUNT], SPECTRA["falling"][:COUNT], rtol=1e-9)
