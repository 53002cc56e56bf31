"""A device array: NumPy does the arithmetic, behind a wall that only explicit copies cross."""

import math
import operator
import os

import numpy as np

from cupy import cuda
from cupy._card import card

# The keywords that each method takes.
METHODS = {
    **dict.fromkeys(["sum", "prod", "mean"], "axis dtype out keepdims"),
    **dict.fromkeys(["max", "min", "any", "all", "argmax", "argmin"], "axis out keepdims"),
    **dict.fromkeys(["var", "std"], "axis dtype out ddof keepdims"),
    **dict.fromkeys(["diagonal", "trace"], "offset axis1 axis2"),
    "fill": "",
    **dict.fromkeys(["copy", "ravel", "flatten"], "order"),
    "argsort": "axis",
    "astype": "dtype order copy",
    "clip": "min max out",
    "cumsum": "axis dtype out",
}
UFUNC_KEYWORDS = "out dtype casting"
_LARGEST_POISONED = 64 << 20


class ndarray:
    __array_priority__ = 100
    __hash__ = None
    base = None

    def __init__(self, shape, dtype=float, order="C"):
        """Unwritten memory reads as NaN, or as −1."""
        dtype, shape = np.dtype(dtype), (shape,) if np.isscalar(shape) else tuple(shape)
        if dtype.kind not in "biufc" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        size = math.prod(map(operator.index, shape)) * dtype.itemsize
        self._memory = cuda.alloc(size).mem
        self._allocation = self._memory.ptr.allocation
        raw = self._allocation.bytes[:size]
        if size <= _LARGEST_POISONED:
            raw.fill(255)
        self._host = raw.view(dtype).reshape(shape, order=order)

    def _view(self, host):
        view = object.__new__(ndarray)
        view._memory, view._allocation, view._host = self._memory, self._allocation, host
        view.base = self if self.base is None else self.base
        return view

    @property
    def data(self):
        return cuda.MemoryPointer(self._memory, self._host.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return cuda.Device(self._allocation.device)

    @property
    def T(self):
        return self._view(self._host.T)

    def view(self, dtype):
        return self._view(self._host.view(dtype))

    def reshape(self, *shape):
        return self._derived(self._host.reshape(*shape))

    def _derived(self, host):
        """A view costs the device nothing; a copy is an operation."""
        if np.may_share_memory(host, self._host) or not host.size:
            return self._view(host)
        self._allocation.use()
        return stored(host)

    def get(self, out=None):
        card.wait()
        card.counts["downloaded"] += self.nbytes
        if out is None:
            return self._host.copy()
        assert out.shape == self.shape and out.flags.forc
        np.copyto(out, self._host, casting="no")
        return out

    def set(self, arr, stream=None):
        if type(arr) is not np.ndarray or arr.dtype != self.dtype:
            raise TypeError("Only a numpy.ndarray of the same dtype can be set to a cupy.ndarray")
        if arr.shape != self.shape or not self.flags.forc:
            raise ValueError("Shape mismatch, or a target that is not contiguous")
        card.counts["uploaded"] += self.nbytes
        target = self._host
        (stream or cuda.get_current_stream())._submit(lambda: np.copyto(target, arr), self._allocation)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if method != "__call__":
            return NotImplemented
        if "out" in keywords:
            (keywords["out"],) = keywords["out"]
        return self.__array_function__(ufunc, (), inputs, keywords)

    def __array_function__(self, function, types, arguments, keywords):
        import cupy

        module = cupy.linalg if "linalg" in getattr(function, "__module__", "") else cupy
        return getattr(module, function.__name__)(*arguments, **keywords)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index):
        return self._derived(self._host[_index(index)])

    def __setitem__(self, index, value):
        self._allocation.use()
        with np.errstate(all="ignore"):
            self._host[_index(index)] = unwrap(value, [])

    def __format__(self, spec):
        return format(self.get(), spec)

    def __reduce__(self):
        return upload, (self.get(),)

    def __matmul__(self, other):
        return matmul(self, other) if isinstance(other, ndarray | np.ndarray) else NotImplemented


def _index(index):
    """Unlike other operands, host arrays may index. A mask makes the host wait for the number of hits."""
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        card.wait()
    parts = tuple(unwrap(part, []) if isinstance(part, ndarray) else part for part in parts)
    return parts if any(part is Ellipsis for part in parts) else (*parts, ...)


def stored(host, order="C"):
    array = ndarray(np.shape(host), host.dtype, order)
    array._allocation.use()
    array._host[...] = host
    return array


def upload(host):
    card.counts["uploaded"] += host.nbytes
    return stored(host, "F" if host.flags.fnc else "C")


def unwrap(value, found, in_sequence=True):
    if isinstance(value, ndarray):
        value._allocation.use()
        found.append(value)
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        if not in_sequence:
            raise TypeError(f"Unsupported type {type(value)}")
        return type(value)(unwrap(item, found) for item in value)
    return value


def lifted(function, keywords, name=None, waits=False):
    """A NumPy function that takes and returns device arrays."""
    name, is_ufunc = name or function.__name__, isinstance(function, np.ufunc)

    def call(*arguments, **options):
        if refused := set(options) - set(keywords.split()):
            raise TypeError(f"{name}() got unexpected keyword arguments {refused}")
        found = []
        arguments = [unwrap(value, found, not is_ufunc) for value in arguments]
        options = {key: unwrap(value, found) for key, value in options.items()}
        if waits:
            card.wait()
        with np.errstate(all="ignore"):
            return wrap(function(*arguments, **options), found)

    def wrap(result, found):
        if isinstance(result, tuple | list):
            return tuple(wrap(item, found) for item in result)
        if not isinstance(result, np.ndarray | np.generic):
            return result
        for operand in found:
            if result is operand._host:
                return operand
            if np.may_share_memory(result, operand._host):
                return operand._view(result)
        return stored(result, "F" if result.flags.fnc and not is_ufunc else "C")

    call.keywords, call.__name__ = keywords, name
    return call


def _product(left, right, out=None):
    dtype = np.result_type(left, right)
    # CuPy copies an operand that is strided or of the narrower type, which takes memory.
    _copies = [ndarray(x.size, dtype) for x in (left, right) if x.dtype != dtype or not x.flags.forc]
    if os.environ.get("CUPY_TF32") == "1" and dtype == np.float32:
        left, right = ((x.astype(np.float32).view(np.int32) >> 13 << 13).view(np.float32) for x in (left, right))
    return np.matmul(left, right, out=out)


matmul = lifted(_product, "out", "matmul")


def _operator(ufunc, form):
    call = lifted(ufunc, "out")
    return {
        "": lambda *operands: call(*operands),
        "r": lambda self, other: call(other, self),
        "i": lambda self, other: call(self, other, out=self),
    }[form]


_BINARY = "add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power "
_BINARY += "and:bitwise_and or:bitwise_or xor:bitwise_xor rshift:right_shift lshift:left_shift"
_OTHERS = "lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative abs invert"
for names, forms in ((_BINARY, ("", "r", "i")), (_OTHERS, ("",))):
    for entry in names.split():
        for form in forms:
            method = _operator(getattr(np, entry.split(":")[-1]), form)
            setattr(ndarray, f"__{form}{entry.split(':')[0]}__", method)
for name, keywords in METHODS.items():
    setattr(ndarray, name, lifted(getattr(np.ndarray, name), keywords))
for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
    setattr(ndarray, name, property(operator.attrgetter(f"_host.{name}")))
for name in ("__bool__", "__int__", "__float__", "item", "tolist"):
    setattr(ndarray, name, lambda self, name=name: getattr(self.get(), name)())
ndarray.__module__ = "cupy"
