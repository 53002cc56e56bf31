"""Each library's calls for k variances. A conversion that a library needs is part of its call, as it is for a user.

Nothing heavy is imported here, since `--help` lists the peers.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gpu_pca.arrays import Array

OURS = "gpu-pca"
# faiss finds every eigenpair, which takes minutes above this order.
FAISS_ORDER = 6000


class Trial(NamedTuple):
    """What a contender is asked to do."""

    n: int
    d: int
    k: int
    dtype: str
    is_sparse: bool
    streams: bool  # the rows are too large for the memory limit, so they come as a `Workload` on disk
    memory_limit: int
    device: str = "cpu"


# Takes the rows, and returns their variances on the host.
Call = Callable[[Any], "Array"]


class Contender(NamedTuple):
    module: str
    calls: Callable[[Trial], dict[str, Call]]  # by description; the likely fastest comes first
    devices: tuple[str, ...] = ("cpu",)
    takes_sparse: bool = False
    streams: bool = False


def _ours(trial: Trial) -> dict[str, Call]:
    return {"PCA(k).fit" + ", from the file" * trial.streams: partial(_fit_ours, trial)}


def _fit_ours(trial: Trial, X: Any) -> "Array":
    from gpu_pca.api.estimator import PCA
    from gpu_pca.runtime.resources import resident_memory

    # Our limit leaves out the interpreter and the rows that are loaded, and some of it is kept for libraries to come.
    limit = max(1, int(0.8 * (trial.memory_limit - resident_memory())))
    return PCA(trial.k, device=trial.device, memory_limit=limit).fit(getattr(X, "path", X)).explained_variance_


def sklearn_solvers(n: int, d: int, k: int | float | None) -> list[str]:
    """Return scikit-learn's solvers for dense rows by their counts of operations, without any far above the least."""
    side = min(n, d)
    counts = {"covariance_eigh": n * d * d + 20 * d**3, "full": 8 * n * d * side + 20 * side**3}
    if isinstance(k, int) and k < side:
        counts |= {"randomized": 32 * n * d * (k + 30), "arpack": 60 * n * d * (k + 10)}
    most = max(2.5 * min(counts.values()), 1e8)
    return sorted((name for name, count in counts.items() if count < most), key=counts.__getitem__)


def _sklearn(trial: Trial) -> dict[str, Call]:
    if trial.streams:
        return {"IncrementalPCA, from the file": partial(_fit_incremental, trial.k)}
    if trial.is_sparse:
        solvers = ["arpack"] * (trial.k < min(trial.n, trial.d)) + ["covariance_eigh"] * (trial.d <= max(trial.k, 3000))
    else:
        solvers = sklearn_solvers(trial.n, trial.d, trial.k)
    dtypes = ["float32", "float64"] if trial.dtype == "float64" else ["float32"]
    return {f"{one}, {dtype}": partial(_fit_sklearn, trial.k, one, dtype) for dtype in dtypes for one in solvers}


def _fit_sklearn(k: int, solver: str, dtype: str, X: "Array") -> "Array":
    from sklearn.decomposition import PCA

    return PCA(k, svd_solver=solver, random_state=0).fit(X.astype(dtype, copy=False)).explained_variance_


def _fit_incremental(k: int, X: Any) -> "Array":
    from sklearn.decomposition import IncrementalPCA
    from sklearn.utils import gen_batches

    pca = IncrementalPCA(k)
    for rows in gen_batches(X.shape[0], 5 * X.shape[1], min_batch_size=k):  # as its own `fit` cuts them
        pca.partial_fit(X[rows])
    return pca.explained_variance_


def _cuml(trial: Trial) -> dict[str, Call]:
    return {"PCA, float32": partial(_fit_cuml, trial)}


def _fit_cuml(trial: Trial, X: "Array") -> "Array":
    with import_module("cupy").cuda.Device(int(trial.device.partition(":")[2] or 0)):
        pca = import_module("cuml").PCA(n_components=trial.k, output_type="numpy")
        return pca.fit(X.astype("float32", copy=False)).explained_variance_


def _torch(trial: Trial) -> dict[str, Call]:
    return {"pca_lowrank, q = k + 10, float32": partial(_fit_torch, trial)}


def _fit_torch(trial: Trial, X: "Array") -> "Array":
    torch = import_module("torch")
    torch.manual_seed(0)
    _, singular, _ = torch.pca_lowrank(torch.from_numpy(X).to(trial.device).float(), q=min(trial.k + 10, *X.shape))
    return singular[: trial.k].double().cpu().numpy() ** 2 / (len(X) - 1)


def _faiss(trial: Trial) -> dict[str, Call]:
    return {"PCAMatrix, on every row, float32": partial(_fit_faiss, trial.k)} if min(trial[:2]) <= FAISS_ORDER else {}


def _fit_faiss(k: int, X: "Array") -> "Array":
    faiss = import_module("faiss")
    matrix = faiss.PCAMatrix(X.shape[1], k)
    matrix.max_points_per_d = len(X)  # it would otherwise train on a sample
    matrix.train(X.astype("float32", order="C", copy=False))
    return faiss.vector_to_array(matrix.eigenvalues)[:k].astype(float) / (len(X) - 1)


def _dask_ml(trial: Trial) -> dict[str, Call]:
    return {"PCA, float32" + ", from the file" * trial.streams: partial(_fit_dask_ml, trial.k)}


def _fit_dask_ml(k: int, X: Any) -> "Array":
    lazy = import_module("dask.array").from_array(X, chunks=("auto", -1), name=False).astype("float32")
    return import_module("dask_ml.decomposition").PCA(k, random_state=0).fit(lazy).explained_variance_


PEERS = {
    "scikit-learn": Contender("sklearn", _sklearn, takes_sparse=True, streams=True),
    "cuml": Contender("cuml", _cuml, ("cuda",)),
    "torch": Contender("torch", _torch, ("cpu", "cuda")),
    "faiss": Contender("faiss", _faiss),
    "dask-ml": Contender("dask_ml", _dask_ml, streams=True),
}
CONTENDERS = {OURS: Contender("gpu_pca", _ours, ("cpu", "cuda"), takes_sparse=True, streams=True), **PEERS}
