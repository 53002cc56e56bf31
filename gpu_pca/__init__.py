"""PCA for data that is too large or too wide for other tools, on GPUs and CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpu_pca.compat import register_old_modules
from gpu_pca.errors import AccuracyWarning, InputError
from gpu_pca.version import VERSION as __version__

if TYPE_CHECKING:
    from gpu_pca.api.estimator import PCA, load
    from gpu_pca.api.functions import mean_and_covariance, merge
    from gpu_pca.api.powers import ScorePowers
    from gpu_pca.io.opened import open_data

__all__ = [
    "PCA",
    "AccuracyWarning",
    "InputError",
    "ScorePowers",
    "__version__",
    "load",
    "mean_and_covariance",
    "merge",
    "open_data",
]

# Imported on first use: scikit-learn alone takes seconds, and the command line does without it.
_HOMES = {
    "PCA": "gpu_pca.api.estimator",
    "ScorePowers": "gpu_pca.api.powers",
    "load": "gpu_pca.api.estimator",
    "mean_and_covariance": "gpu_pca.api.functions",
    "merge": "gpu_pca.api.functions",
    "open_data": "gpu_pca.io.opened",
}

register_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpu_pca' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
