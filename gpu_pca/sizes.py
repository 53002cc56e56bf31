"""Byte counts as people write and read them."""

import math
import re
from contextlib import suppress
from numbers import Real

MIB = 1 << 20


def parse_size(size: object) -> int:
    """Return bytes from a number or from text such as "8GB" (powers of 1000) or "512MiB" (powers of 1024)."""
    count = 0.0
    # Dask would also take "GB" for 1GB, and "1 5GB" for 15GB.
    if isinstance(size, str) and re.fullmatch(r"\s*[\d.]\S*\s*[a-zA-Z]*\s*", size):
        from dask.utils import parse_bytes

        with suppress(ValueError, OverflowError):
            count = parse_bytes("".join(size.split()))
    elif isinstance(size, Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise ValueError(size)
    return int(count)


def format_size(count: float) -> str:
    """Three digits, rounded up, so that a size quoted as needed is enough when typed back."""
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            step = 10 ** (len(str(int(count))) - 3)
            return f"{math.ceil(count / step) * step / 1000**power:g}{unit}"
    return f"{math.ceil(count)}B"
