import numpy as _np

from cupy._array import stored as _stored


class Generator:
    def __init__(self, source):
        self._source = source

    def standard_normal(self, size=None, dtype=_np.float64):
        return _stored(self._source.standard_normal(size, dtype))


def default_rng(seed=None):
    return Generator(_np.random.default_rng(seed))
