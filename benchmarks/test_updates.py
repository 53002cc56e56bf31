"""Updates of a model that has no sums, beside scikit-learn's IncrementalPCA on the same batches."""

import time
import warnings

import numpy as np
import pytest
from sklearn.decomposition import IncrementalPCA
from workloads import COMPONENTS, known_variances, prepare

from gpu_pca import PCA, AccuracyWarning

pytestmark = pytest.mark.extra

BATCH_ROWS = {"tiny": 70, "quick": 1000, "full": 1000}


def test_update_without_sums(size, data_folder, in_turns, figure):
    workload = prepare("square", size, data_folder)
    X, k, known = workload.read(), COMPONENTS, known_variances(workload)
    first, *later = np.array_split(X, max(2, len(X) // max(BATCH_ROWS[size], k)))

    def ours():
        pca = PCA(k, device="cpu", svd_solver="gram_eigh").fit(first)  # a solver that forms no sums
        for batch in later:
            pca.partial_fit(batch)
        return pca

    def theirs():
        pca = IncrementalPCA(k)
        for batch in (first, *later):
            pca.partial_fit(batch)
        return pca

    def timed(run):
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            variances = run().explained_variance_
        return time.perf_counter() - began, abs(variances / known - 1).max()

    (seconds, error), (their_seconds, their_error) = map(min, in_turns(lambda: timed(ours), lambda: timed(theirs)))
    what, ratio = (
        f"`partial_fit` without sums against IncrementalPCA, square in {1 + len(later)} batches",
        their_seconds / seconds,
    )
    figure(f"{what}: speed", f"{ratio:.1f}× ({seconds:.2f} s and {their_seconds:.1f} s)", "at least 5×", ratio >= 5)
    figure(f"{what}: error", f"{error:.1e} and {their_error:.1e}", "no larger", error <= their_error)
