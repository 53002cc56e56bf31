"""Two Dask workers with an emulated card each, which the tests of this file share."""

import os

import numpy as np
import pytest
import scipy.sparse
from cluster_helpers import LOOPBACK, rows_for, saved
from oracle import SOLVERS, assert_matches, planted, svd_pca

from gpu_pca import PCA

distributed = pytest.importorskip("distributed")

LIMITS = {"device": "cuda", "memory_limit": "64MB", "device_memory_limit": "8MB"}


@pytest.fixture(scope="module")
def cluster():
    if "EMULATED_GPU" not in os.environ:
        pytest.skip("needs scripts/emulate-gpu")
    options = {"nthreads": 1, "host": LOOPBACK["host"], "dashboard_address": LOOPBACK["dashboard_address"]}
    workers = {
        card: {
            "cls": distributed.Nanny,
            "options": {**options, "env": {"EMULATED_GPU_COUNT": "2", "CUDA_VISIBLE_DEVICES": card}},
        }
        for card in "01"
    }
    scheduler = {"cls": distributed.Scheduler, "options": {**LOOPBACK, "dashboard": False}}
    with distributed.SpecCluster(workers, scheduler, silence_logs=50) as cluster:
        yield cluster


@pytest.fixture
def client(cluster, emulator):
    """Both workers' cards must have been used, and used rightly, and the driver's not at all."""

    def take_record():
        from emulated_gpu import machine

        record = machine.cards[0].index, machine.counts.bytes_moved["upload"] > 10_000, machine.misuses
        machine.reset_counts()
        return record

    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client
        assert sorted(client.run(take_record).values()) == [(0, True, []), (1, True, [])]
        assert not emulator.cards[0].has_context


@pytest.mark.parametrize("kind", ["bytes", "floats"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_on_two_cards(tmp_path, client, solver, kind):
    X = rows_for(solver, kind)
    pca = PCA(5, svd_solver=solver, **LIMITS)
    scores, expected = pca.fit_transform(saved(tmp_path, X)), svd_pca(X, 5).scores
    assert_matches(pca, X)
    np.testing.assert_allclose(scores, expected, atol=1e-4 * abs(expected).max())
    assert pca.report_.device.startswith("cuda") and "2 workers" in pca.report_.plan and pca.report_.emulated


def test_blocks_stay_on_the_cards_between_passes(tmp_path, client):
    X = rows_for("randomized", "floats")
    pca = PCA(5, svd_solver="randomized", **{**LIMITS, "device_memory_limit": "24MB"}).fit(saved(tmp_path, X))
    assert_matches(pca, X)
    uploaded = client.run(lambda: __import__("emulated_gpu").machine.counts.bytes_moved["upload"])
    assert pca.report_.passes > 2 and sum(uploaded.values()) < 1.5 * X.nbytes


def test_sparse_weighted_rows_on_two_cards(client):
    X = planted(24_000, 60, 1 / np.arange(1, 61)) * (np.random.default_rng(0).random((24_000, 60)) < 0.2)
    weights = np.arange(len(X)) % 3
    pca = PCA(5, **LIMITS).fit(scipy.sparse.csr_array(X), sample_weight=weights)
    assert_matches(pca, X.repeat(weights, axis=0))
