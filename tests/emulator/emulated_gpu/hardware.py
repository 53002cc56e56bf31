"""The emulated machine of this process: its cards, its switches, and counts of what it was asked to do."""

import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

GIB = 1 << 30
MOST_CARDS = 8
CUDA_VERSION = 13000


class Model(NamedTuple):
    title: str
    capability: tuple[int, int]
    multiprocessors: int
    double_ratio: int  # how many times slower float64 is than float32
    memory: int
    bus_bits: int
    memory_kilohertz: int
    # A tensor core adds this many float16 products at once, and keeps this many bits below float32's last.
    # From Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores" (arXiv:2512.07004).
    fused_terms: int
    extra_bits: int


MODELS = {
    "h100": Model("H100", (9, 0), 132, 2, 80 * GIB, 5120, 2_619_000, 16, 2),
    "rtx4090": Model("RTX 4090", (8, 9), 128, 64, 24 * GIB, 384, 10_501_000, 8, 1),
}


@dataclass
class Card:
    model: Model
    index: int  # in the machine, whatever CUDA_VISIBLE_DEVICES says
    capacity: int
    allocated: int = 0
    peak: int = 0
    busy: bool = False  # another process has it in exclusive mode, so no context can be made
    has_context: bool = False
    integrated: bool = False  # it says that it shares the host's memory


class Operation(NamedTuple):
    """A call of cuBLAS, cuSOLVER or cuSPARSE. A product is m × k by k × n; a factorisation is of m × n."""

    name: str
    dtype: str
    m: int
    n: int
    k: int = 0
    batch: int = 1  # the products in this one call

    @property
    def multiplications(self):
        """Of a product."""
        terms = self.batch * self.m * self.n * self.k
        return terms // 2 if self.name == "syrk" else terms


@dataclass
class Counts:
    modules: int = 0  # that CuPy asked NVRTC for
    mallocs: int = 0
    frees: int = 0
    pinned_mallocs: int = 0
    kernels: Counter = field(default_factory=Counter)  # launches, by name
    operations: list[Operation] = field(default_factory=list)
    # Times that the host had to wait for unfinished work, by "stream", "event", "device", "copy" and "free".
    waits: Counter = field(default_factory=Counter)
    # By "upload", "download" and "device".
    copies: Counter = field(default_factory=Counter)
    bytes_moved: Counter = field(default_factory=Counter)
    selections: Counter = field(default_factory=Counter)  # calls of cudaSetDevice, by device
    calls: Counter = field(default_factory=Counter)  # of every function of CUDA and its libraries, by name

    @property
    def launches(self):
        return self.kernels.total() + len(self.operations)

    @property
    def stalls(self):
        """Waits that empty the card's queue. A wait for an event leaves later blocks in it."""
        return self.waits["stream"] + self.waits["device"] + self.waits["copy"]

    @property
    def multiplications(self):
        """In products, by routine and the operands' dtype, such as "gemm int8"."""
        totals = Counter()
        for operation in self.operations:
            totals[f"{operation.name} {operation.dtype}"] += operation.multiplications
        return +totals


class Machine:
    def __init__(self):
        self.counts = Counts()
        self.pinned = self.pinned_peak = 0
        self.cuda_version = CUDA_VERSION
        self.is_dry = False
        self.sanitizer = None  # "address" or "thread", for RawKernels
        self.misuses = []  # what a real card would punish with a wrong result or a crash

    @cached_property
    def cards(self):
        """The visible ones, by device number. As in CUDA, the environment is read once, at first use."""
        model, count = MODELS[os.environ["EMULATED_GPU"]], int(os.environ["EMULATED_GPU_COUNT"])
        # A card is named by its index, or by its UUID.
        indices = {name: index for index in range(count) for name in (str(index), f"GPU-{index:08}")}
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        visible = takewhile(indices.__contains__, map(str.strip, listed))
        return [Card(model, indices[name], model.memory) for name in visible]

    def install(self, model="h100", count=1):
        """Put fresh cards into this process, once CuPy is imported. Arrays that are alive stay valid."""
        from emulated_gpu import loading, memory

        loading.forget_cards()
        self.cards = [Card(MODELS[model], index, MODELS[model].memory) for index in range(count)]
        memory.move_to_new_cards()
        self.reset_counts()

    @contextmanager
    def borrowed(self):
        """One fresh H100, for a test. Afterwards the cards and the switches are as the environment says."""
        self.install()
        try:
            yield
        finally:
            self.cuda_version, self.sanitizer = CUDA_VERSION, None
            self.install(os.environ["EMULATED_GPU"], int(os.environ["EMULATED_GPU_COUNT"]))

    def reset_counts(self):
        """Also the peaks, and the record of contexts: a card has one again as soon as it is used."""
        self.counts = Counts()
        self.pinned_peak = self.pinned
        for card in self.cards:
            card.peak, card.has_context = card.allocated, False

    @contextmanager
    def dry(self, is_dry=True):
        """Count, but skip kernels, library calls and copies. Whatever is read back is zero."""
        before, self.is_dry = self.is_dry, is_dry
        try:
            yield
        finally:
            self.is_dry = before


machine = Machine()
