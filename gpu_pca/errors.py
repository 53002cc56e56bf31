"""What the package raises and warns with."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Bad data or arguments. The message names the cause and the remedy."""


class AccuracyWarning(UserWarning):
    """Some variances may be further than 1e-5, relative, from those of a float64 SVD."""


class NonFiniteError(ArithmeticError):
    """A sum over the data is NaN or infinite. The runner turns it into an InputError that names the row."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f'Install it with: pip install "gpu-pca[{extra}]" (in a clone: pip install ".[{extra}]")'
        ) from error
