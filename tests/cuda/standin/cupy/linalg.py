"""cuSOLVER's factorisations, with their work space, and their silence about failure outside `errstate`."""

import numpy as _np
from numpy.linalg import LinAlgError

from cupy import _array
from cupy._card import thread as _thread


def _factorisation(function, keywords, copies):
    def solve(matrix, *arguments, **options):
        if matrix.dtype.char not in "fd":
            raise TypeError(f"{matrix.dtype} is not supported")
        _array.ndarray(copies * matrix.size, matrix.dtype)
        try:
            return function(matrix, *arguments, **options)
        except LinAlgError:
            if _thread.linalg == "raise":
                raise
            return function(_np.eye(*matrix.shape, dtype=matrix.dtype), *arguments, **options)

    return _array.lifted(solve, keywords, function.__name__, waits=True)


eigh = _factorisation(_np.linalg.eigh, "UPLO", 5)
eigvalsh = _factorisation(_np.linalg.eigvalsh, "UPLO", 3)
svd = _factorisation(_np.linalg.svd, "full_matrices compute_uv", 3)
qr = _factorisation(_np.linalg.qr, "mode", 2)
cholesky = _factorisation(_np.linalg.cholesky, "", 1)
norm = _array.lifted(_np.linalg.norm, "ord axis keepdims")
