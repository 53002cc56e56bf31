"""From what a user passes to a source."""

import os
from typing import Any

import numpy as np

from gpu_pca.arrays import is_on_gpu
from gpu_pca.sources.base import ReadOptions, Source
from gpu_pca.sources.memory import ArraySource
from gpu_pca.sources.stacked import stack


def open_data(*inputs: Any) -> Source:
    return as_source(list(inputs), ReadOptions())


def as_source(data: Any, options: ReadOptions) -> Source:
    """Open anything that `fit` takes. A source keeps the options it was opened with."""
    if isinstance(data, Source):
        return data
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike | Source):
        return stack([as_source(item, options) for item in data])
    return ArraySource(data if is_on_gpu(data) else np.asanyarray(data))
