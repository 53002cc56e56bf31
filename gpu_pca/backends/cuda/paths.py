"""Which implementation of each operation a device uses."""

import warnings
from dataclasses import dataclass, field

from gpu_pca.arrays import Array
from gpu_pca.backends.cuda.plain import PlainKernels, PlainProducts

NOT_SUPPORTED = 15  # CUBLAS_STATUS_NOT_SUPPORTED

TITLES = {
    "kernels": "fused kernels",
    "floats": "cuBLAS float products",
    "integers": "int8 tensor-core products",
}


@dataclass
class Paths:
    kernels: PlainKernels = field(default_factory=PlainKernels)
    floats: PlainProducts = field(default_factory=PlainProducts)
    integers: PlainProducts = field(default_factory=PlainProducts)
    split: bool = False  # float32 products are made of int8 ones
    # Why a fast path is not in use, by the name of its field.
    faults: dict[str, str] = field(default_factory=dict)

    def byte_product(self, left: Array, right: Array, out: Array, beta: int) -> None:
        """left @ rightᵀ for packed int8 operands. cuBLAS may refuse a large shape after passing the check."""
        try:
            self.integers.gemm(left, right.T, out, beta)
        except RuntimeError as error:
            if getattr(error, "status", None) != NOT_SUPPORTED:
                raise
            self.integers = PlainProducts()
            self.give_up("integers", str(error))
            self.integers.gemm(left, right.T, out, beta)

    def give_up(self, name: str, reason: str) -> None:
        self.faults[name] = reason
        self.split &= name != "integers"
        warnings.warn(self.note(name), RuntimeWarning, stacklevel=2)

    def note(self, name: str) -> str:
        return (
            f"The {TITLES[name]} do not work on this GPU ({self.faults[name]}). Plain CuPy is used instead, "
            "which is as accurate but slower. Newer CUDA libraries may help; see `gpu-pca doctor`."
        )
