"""The settings of a job, checked once."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np

from gpu_pca.errors import InputError
from gpu_pca.io.aligned import Features
from gpu_pca.io.feature_weights import FeatureWeights
from gpu_pca.io.fetch.urls import Url, is_url, locate
from gpu_pca.pickling import StablePickle
from gpu_pca.sizes import parse_size
from gpu_pca.solvers import CHOICES
from gpu_pca.solvers.settings import Settings

PRECISIONS = ("auto", "single", "double")
SCORE_DTYPES = ("float16", "float32", "float64")
MISSING = ("error", "drop-rows", "drop-columns", "mean", "impute")
# Those of the first release. A later one is recorded only where it is set, so that checkpoints and files stay valid.
FIRST_SETTINGS = (
    *("n_components", "center", "scale", "ddof", "whiten", "svd_solver"),
    *("tol", "iterated_power", "n_oversamples", "random_state", "precision"),
)


class AtMost(int):
    """A number of components that gives way to small data."""


@dataclass(frozen=True)
class Options(Settings, StablePickle):
    """Adds where and how a job runs. After checking, numbers are plain Python ones and sizes are bytes."""

    device: str = "auto"
    memory_limit: int | None = None
    device_memory_limit: int | None = None
    client: Any = None
    checkpoint: str | PathLike[str] | None = None
    checkpoint_every: float = 300.0

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        return cls(**{name: _CHECKS[name](name, value) if name in _CHECKS else value for name, value in given.items()})

    def for_features(self, features: Features) -> "Options":
        """Match any feature weights to these features."""
        return replace(self, feature_weights=self.feature_weights.matched(features)) if self.feature_weights else self

    def settings(self) -> dict[str, Any]:
        """Those that decide the result. The others belong to one run on one machine."""
        unset = vars(Settings())
        given = {name: getattr(self, name) for name in unset}
        return {name: value for name, value in given.items() if name in FIRST_SETTINGS or value != unset[name]}


def _refuse(name: str, value: object, allowed: str) -> InputError:
    return InputError(f"{name}={value!r} is not valid. It must be {allowed}.")


def _is_integer(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _components(name: str, value: Any) -> int | float | None:
    if value is None:
        return None
    if _is_integer(value, 0):
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    raise _refuse(name, value, 'a whole number of components, a share of the variance between 0 and 1, or "mle"')


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _refuse(name, value, "True or False")
    return bool(value)


def _whitening(name: str, value: Any) -> bool | str:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, str) or value != "zca":
        raise _refuse(name, value, 'True, False or "zca"')
    return value


def _float_type(name: str, value: Any) -> str | None:
    with suppress(TypeError, ValueError):
        if value is None or np.dtype(value).name in SCORE_DTYPES:
            return value if value is None else np.dtype(value).name
    raise _refuse(name, value, "None or one of " + ", ".join(SCORE_DTYPES))


def _count(name: str, value: Any) -> int:
    least = 1 if name == "n_oversamples" else 0
    if not _is_integer(value, least):
        raise _refuse(name, value, f"a whole number, at least {least}")
    return int(value)


def _not_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise _refuse(name, value, "a number, at least 0")
    return float(value)


def _choice(name: str, value: Any) -> str:
    allowed = {"svd_solver": tuple(CHOICES), "precision": PRECISIONS, "missing": MISSING}[name]
    if not isinstance(value, str) or value not in allowed:
        raise _refuse(name, value, "one of " + ", ".join(allowed))
    return value


def _seed(name: str, value: Any) -> int:
    if isinstance(value, np.random.RandomState):
        return int(value.randint(2**31 - 1))
    if isinstance(value, np.random.Generator):
        return int(value.integers(2**31 - 1))
    return 0 if value is None else _count(name, value)


def _device(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", value):
        raise _refuse(name, value, '"auto", "cpu", "cuda", or a numbered GPU such as "cuda:1"')
    return value


def _folder(name: str, value: Any) -> Any:
    if is_url(value) and isinstance(value := locate(value), Url):
        raise InputError(f"Checkpoints need file locks, which {value} does not have. Name a folder on a disk.")
    if value is not None and (not isinstance(value, str | PathLike) or value == ""):
        raise _refuse(name, value, "the path of a folder")
    return value


_CHECKS: dict[str, Any] = {
    "n_components": _components,
    **dict.fromkeys(("center", "scale", "keep_sums", "normalize"), _flag),
    "whiten": _whitening,
    "dtype": _float_type,
    **dict.fromkeys(("ddof", "n_oversamples"), _count),
    **dict.fromkeys(("tol", "checkpoint_every", "whiten_epsilon"), _not_negative),
    **dict.fromkeys(("svd_solver", "precision", "missing"), _choice),
    **dict.fromkeys(
        ("memory_limit", "device_memory_limit"),
        lambda name, size: None if size is None else parse_size(size, name),
    ),
    "iterated_power": lambda name, value: value if isinstance(value, str) and value == "auto" else _count(name, value),
    "random_state": _seed,
    "device": _device,
    "checkpoint": _folder,
    "feature_weights": lambda name, given: FeatureWeights.checked(given),
}
