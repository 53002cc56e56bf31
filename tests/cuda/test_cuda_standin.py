"""The stand-in refuses what CuPy refuses, and offers nothing that CuPy lacks."""

import inspect
import sys
from importlib import import_module
from types import ModuleType

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda xp: np.asarray(xp.ones(3)), TypeError),
        (lambda xp: xp.ones(3) + np.ones(3), TypeError),
        (lambda xp: np.ones(3) * xp.ones(3), TypeError),
        (lambda xp: xp.ones((3, 3)) @ np.ones((3, 3)), (TypeError, ValueError, AttributeError)),
        (lambda xp: xp.concatenate([xp.ones(3), np.ones(3)]), TypeError),
        (lambda xp: xp.ones(3).__setitem__(slice(1, 3), np.ones(2)), (TypeError, ValueError)),
        (lambda xp: xp.sqrt([1.0, 2.0]), TypeError),
        (lambda xp: xp.ones(3).max(initial=0), TypeError),
        (lambda xp: xp.ones(3).set(np.ones(3, np.float32)), TypeError),
        (lambda xp: [1, 2][xp.zeros((), int)], TypeError),
        (lambda xp: xp.errstate, AttributeError),
        (lambda xp: xp.linalg.svdvals, AttributeError),
    ],
)
def test_both_refuse(cupy, mistake, error):
    with pytest.raises(error):
        mistake(cupy)


def test_a_missing_wait_shows(standin):
    stream, target = standin.cuda.Stream(non_blocking=True), standin.zeros(3)
    with pytest.raises(RuntimeError, match="still using"):
        target.set(np.ones(3), stream)
    stream.wait_event(standin.cuda.Stream.null.record())
    target.set(np.ones(3), stream)
    assert not target.get().any()
    stream.synchronize()
    assert target.get().all()


def test_int8_operands_must_suit_the_tensor_cores(standin, cuda):
    products, operand = cuda("blas").CublasProducts(), standin.ones((32, 32), np.int8)
    out = standin.empty((16, 16), np.int32)
    products.gemm(operand[:16, :16], operand[:16, :16].T, out, 0)
    assert (out.get() == 16).all()
    for right in (operand[:16, :16], operand[:16, 4:20].T):
        with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
            products.gemm(operand[:16, :16], right, out, 0)


@pytest.fixture
def real_cupy():
    """Importing it needs no GPU."""
    cupy = pytest.importorskip("cupy", reason="needs CuPy itself, to compare the stand-in with")
    if "stand-in" in cupy.__version__:
        pytest.skip("the stand-in is on PYTHONPATH")
    import_module("cupyx.scipy.sparse")
    assert cupy.cuda.cublas
    modules = {name: sys.modules[name] for name in ("cupy", "cupy.linalg", "cupyx", "cupyx.scipy.sparse")}
    return {**modules, "cupy.cuda": cupy.cuda, "cupy.cuda.cublas": cupy.cuda.cublas}


def parameters(function):
    """Compiled functions state theirs in the first line of the docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        listed = (function.__doc__ or "").partition("\n")[0].partition("(")[2].rpartition(")")[0]
        return [part.split("=")[0].split()[-1] for part in listed.split(",") if part.strip()]


def test_every_name_and_keyword_is_cupys_own(real_cupy, standin):
    compared = 0
    for module, real in real_cupy.items():
        for name, own in vars(import_module(module)).items():
            defined_here = getattr(own, "__module__", "").startswith("cupy") and not isinstance(own, ModuleType)
            if name.startswith("_") or not defined_here or own.__module__ == "cupy._card" or name == "lifted":
                continue
            theirs, compared = getattr(real, name), compared + 1
            if module.endswith("cublas") and inspect.isfunction(own):
                assert parameters(own) == parameters(theirs)
            if not isinstance(theirs, real_cupy["cupy"].ufunc):
                assert set(getattr(own, "keywords", "").split()) <= set(parameters(theirs)), name
            if name in ("ndarray", "Device", "Event", "Stream"):
                for member in (member for member in vars(own) if not member.startswith("_")):
                    keywords = getattr(getattr(own, member), "keywords", "").split()
                    assert set(keywords) <= set(parameters(getattr(theirs, member))), member
    assert compared > 90
