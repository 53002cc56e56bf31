"""Every kernel compiles on its own for old, current and new cards. NVRTC needs no driver."""

import re

import numpy as np
import pytest

from gpu_pca.backends.base import exact_in
from gpu_pca.backends.cuda.driver import FOLDER, kernel_source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and nvidia-cuda-nvrtc")

FILES = sorted(path.name for path in FOLDER.glob("*.cu"))
# CuPy adds these to every compilation.
CUPY_OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]
DTYPES = [np.dtype(code) for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")]


def compiled(source, *options):
    """The PTX, or None if it does not compile; and the log."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (*CUPY_OPTIONS, *options)]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return None if failed else ptx.decode(), log.decode().strip("\0 \n")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_compiles_without_warnings_or_local_memory(name, architecture):
    ptx, log = compiled((FOLDER / name).read_text(), f"-I{FOLDER}", f"-arch={architecture}")
    assert ptx and not log, log
    assert ".entry" in ptx and ".local" not in ptx


@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_the_variants_for_each_dtype_compile(stored):
    exact, total = exact_in(stored, np.dtype("f4")), "int64" if stored.itemsize == 1 else "float64"
    types = [f"-DSTORED={stored}", f"-DEXACT={exact}", "-DWORKING=float32", f"-DTOTAL={total}"]
    ptx, log = compiled(kernel_source("shift.cu") + kernel_source("columns.cu"), "-arch=sm_90", *types)
    assert ptx and not log, log


def test_subnormal_floats_are_widened_and_not_flushed():
    ptx, _ = compiled(kernel_source("columns.cu"), "-arch=sm_90")
    assert "cvt.f64.f32" in ptx and "cvt.ftz.f64.f32" not in ptx


def test_column_sums_have_many_loads_in_flight():
    ptx, _ = compiled(kernel_source("columns.cu"), "-arch=sm_90")
    between_uses = re.split(r"cvt\.f64\.f32|\bbra\b", ptx)
    assert max(len(re.findall(r"ld\.global\S*\.[bf]32", code)) for code in between_uses) >= 8


def test_a_faulty_source_is_noticed():
    assert len(FILES) >= 6
    ptx, log = compiled(kernel_source("mirror.cu").replace("__syncthreads", "__sync"), "-arch=sm_90")
    assert ptx is None and "__sync" in log
