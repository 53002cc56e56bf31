from contextlib import contextmanager

import numpy as np
from cupy._card import card, thread


@contextmanager
def errstate(*, linalg):
    earlier, thread.linalg = thread.linalg, linalg
    try:
        yield
    finally:
        thread.linalg = earlier


def empty_pinned(shape, dtype=float):
    pinned = np.empty(shape, dtype)
    card.counts["pinned"] += 1 << (pinned.nbytes - 1).bit_length()
    return pinned
