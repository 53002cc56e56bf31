"""RawKernel: the CUDA source, unchanged, compiled for the CPU. Unlike CuPy, it checks the arguments."""

import ctypes
import getpass
import hashlib
import os
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cupy._array import ndarray
from cupy._card import card

HEADER = Path(__file__).with_name("host_cuda.h")
FLAGS = {
    None: ["-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"],
    "address": ["-g1", "-DPROGRAM", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-g1", "-DPROGRAM", "-pthread", "-fsanitize=thread"],
}


class RawKernel:
    def __init__(self, code, name, options=()):
        assert isinstance(options, tuple)
        self.code, self.name, self.options = code, name, options
        macros = dict(option[2:].split("=") for option in options)
        declared = re.search(rf'extern "C" __global__ void {name}\((.*?)\)', code, re.DOTALL)[1]
        types = [re.match(r"\s*(?:const )?(\w+)(\*?)", part).groups() for part in declared.split(",")]
        self._parameters = [(macros.get(kind, kind), star) for kind, star in types]

    def __call__(self, grid, block, args):
        assert isinstance(grid, tuple) and isinstance(block, tuple) and len(grid) == 1
        shape = (*grid, *block, 1)[:3]
        assert 0 < shape[0] < 2**31 and 0 < shape[1] * shape[2] <= 1024, "invalid launch configuration"
        words = [_word(value, *kind) for value, kind in zip(args, self._parameters, strict=True)]
        card.counts[self.name] += 1
        binary = _built(self.code, self.name, self.options, tuple(self._parameters), card.sanitizer)
        if card.sanitizer:
            _run_program(binary, shape, args, words)
        else:
            _library(binary).launch(*shape, b"".join(words))


def _word(value, kind, star):
    """An argument's eight bytes, as CuPy would pass them."""
    if not star:
        assert (type(value), kind) in ((int, "int64"), (float, "float64")), f"{value!r} is passed as {kind}"
        return struct.pack("q" if kind == "int64" else "d", value)
    if value is None:
        return bytes(8)
    assert isinstance(value, ndarray) and value.dtype == kind, f"{value!r} is passed as {kind}*"
    value._allocation.use()
    return struct.pack("Q", value.data.ptr)


@cache
def _built(code, name, options, parameters, sanitizer):
    arguments = ", ".join(f"argument<{kind}{star}>({place})" for place, (kind, star) in enumerate(parameters))
    source = f"{HEADER.read_text()}\n{code}\nstatic void run_thread() {{ {name}({arguments}); }}\n"
    command = ["g++", "-std=c++17", f"-DBARRIERS={int('__shared__' in code)}", *FLAGS[sanitizer], *options]
    folder = Path(tempfile.gettempdir(), f"gpu-pca-kernels-{getpass.getuser()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid(), f"{folder} belongs to another user"
    binary = folder / f"{name}-{hashlib.sha256(repr((source, command)).encode()).hexdigest()[:20]}"
    if not binary.exists():
        with tempfile.TemporaryDirectory(dir=folder) as private:
            subprocess.run([*command, "-x", "c++", "-", "-o", f"{private}/a"], input=source.encode(), check=True)
            os.replace(f"{private}/a", binary)
    return str(binary)


@cache
def _library(binary):
    return ctypes.PyDLL(binary)  # which keeps the interpreter lock: a launch uses static storage


def _run_program(binary, shape, arguments, words):
    """Each array gets a heap block of exactly its extent, so that a step outside is caught."""
    request, extents = [struct.pack("4q", *shape, len(words))], []
    for value, word in zip(arguments, words, strict=True):
        if isinstance(value, ndarray):
            low, high = byte_bounds(value._host)
            start = low - value._allocation.address
            extents.append(value._allocation.bytes[start : start + high - low])
            request += [struct.pack("2q", high - low, value.data.ptr - low), extents[-1].tobytes()]
        else:
            request += [struct.pack("q", 0), word]
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"] if _can_fix_addresses() else []
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    done = subprocess.run([*fixed, binary], input=b"".join(request), capture_output=True, env=environment, timeout=120)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    reply = np.frombuffer(done.stdout, np.uint8)
    for extent in extents:
        extent[:], reply = reply[: extent.size], reply[extent.size :]


@cache
def _can_fix_addresses():
    command = ["setarch", platform.machine(), "-R", "true"]
    return bool(shutil.which("setarch")) and not subprocess.run(command, capture_output=True).returncode
