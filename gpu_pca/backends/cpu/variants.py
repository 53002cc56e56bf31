"""The builds of the native kernels. setup.py runs this file alone, so it imports only the standard library."""

import hashlib
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has the sources inside the package; a checkout, installed or not, beside it.
SOURCES = (_PACKAGE if (_PACKAGE / "kernels" / "cpu").is_dir() else _PACKAGE.parent) / "kernels" / "cpu"

# Packed words are written as 8-bit and 16-bit terms, hence no strict aliasing.
COMMON_FLAGS = ("-std=c++17", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=fast")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


class Variant(NamedTuple):
    title: str
    flags: tuple[str, ...]
    # How many times as fast as in float32 its 8-bit and its 16-bit products are, for the planner.
    byte_speedup: float
    pair_speedup: float


# By the name of the source file, from the fastest to the slowest.
VARIANTS = {
    "avx512_vnni": Variant("AVX-512 VNNI", (*_AVX512, "-mavx512vnni"), 3.2, 1.9),
    "avx512": Variant("AVX-512", _AVX512, 1.0, 1.0),
    "avx2_vnni": Variant("AVX2 VNNI", (*_AVX2, "-mavxvnni"), 3.2, 1.9),
    "avx2": Variant("AVX2", _AVX2, 1.5, 1.45),
}


def source_digest() -> int:
    """Each library is stamped with this, so that one built from other sources is never called."""
    text = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("[a-z]*.[ch]pp")))
    return int.from_bytes(hashlib.sha256(text).digest()[:8])
