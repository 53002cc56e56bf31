"""The table of all the options of a job: the settings, and where and how it runs.

Nothing heavy is imported here, since `--help` reads the table.
"""

import re
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any

from gpu_pca.errors import InputError
from gpu_pca.option import NOT_NEGATIVE, ValueType, accepting, option, options_of
from gpu_pca.pickling import StablePickle
from gpu_pca.settings import Settings
from gpu_pca.sizes import parse_size

if TYPE_CHECKING:
    from gpu_pca.io.aligned import Features

# These are always recorded, and any other only where it is set, so that stored checkpoints stay valid.
_ALWAYS_RECORDED = {
    *("n_components", "center", "scale", "ddof", "whiten", "svd_solver"),
    *("tol", "iterated_power", "n_oversamples", "random_state", "precision"),
}
_UNSET = vars(Settings())


class AtMost(int):
    """A number of components that gives way to small data."""


def _folder(value: Any) -> Any:
    from gpu_pca.io.fetch.urls import Url, is_url, locate

    if is_url(value) and isinstance(value := locate(value), Url):
        raise InputError(f"Checkpoints need file locks, which {value} does not have. Name a folder on a disk.")
    if not isinstance(value, str | PathLike) or value == "":
        raise ValueError(value)
    return value


def _weights(value: Any) -> Any:
    from gpu_pca.io.feature_weights import FeatureWeights

    return FeatureWeights.checked(value)


_DEVICE = ValueType(
    "auto, cpu, cuda, or a numbered GPU such as cuda:1",
    accepting(re.compile(r"auto|cpu|cuda(:[0-9]+)?").fullmatch, str),
    "DEVICE",
)
_SIZE = ValueType("a size: a number of bytes, or text such as 8GB", parse_size, "SIZE")


@dataclass(frozen=True)
class Options(Settings, StablePickle):
    """The checked options of a job. Numbers are plain Python ones, and sizes are bytes."""

    feature_weights: Any = option(
        ValueType("an array, a labelled series or xarray, or the path of one", _weights, "FILE"),
        None,
        "Multiply each centred and scaled column by its weight. A file is .npy, .nc or a table.",
    )
    device: str = option(_DEVICE, "auto", "Where to compute: auto, cpu, cuda or cuda:N.", stored=False)
    memory_limit: int | None = option(
        _SIZE, None, "The memory for each process, such as 8GB. Default: what is free.", stored=False
    )
    device_memory_limit: int | None = option(
        _SIZE, None, "The memory on each GPU. Default: what is free.", stored=False
    )
    client: Any = option(
        ValueType("a Dask client, a scheduler's address or file, or False", lambda client: client, "ADDRESS"),
        None,
        "Run on a Dask cluster, given by its address or its scheduler file.",
        flags=("--scheduler",),
        stored=False,
    )
    checkpoint: str | PathLike[str] | None = option(
        ValueType("the path of a folder", _folder, "DIR"),
        None,
        "Save progress in this folder. The same job then resumes.",
        stored=False,
    )
    checkpoint_every: float = option(
        replace(NOT_NEGATIVE, metavar="SECONDS"), 300.0, "The most work that a kill may cost.", stored=False
    )

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        unset = vars(DEFAULTS)
        return DEFAULTS.having(
            **{name: OPTIONS[name].checked(value) for name, value in given.items() if value is not unset[name]}
        )

    def for_features(self, features: "Features") -> "Options":
        """Match any feature weights to these features."""
        return replace(self, feature_weights=self.feature_weights.matched(features)) if self.feature_weights else self

    def settings(self) -> dict[str, Any]:
        """Return the options that a model stores. The others belong to one run on one machine."""
        given = vars(self)
        return {name: given[name] for name, unset in _UNSET.items() if name in _ALWAYS_RECORDED or given[name] != unset}


OPTIONS = options_of(Options)
DEFAULTS = Options()
