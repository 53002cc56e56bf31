"""The imagined card: its memory, its clock, and the switches and counters that tests use."""

import threading
from collections import Counter

import numpy as np


class Card:
    def __init__(self):
        self.allocated = 0
        self.clock = 0  # operations queued on the default stream so far
        self.finished = 0  # how many of them the host knows to be done
        self.reset()

    def reset(self):
        self.count = 1
        self.capacity = 16 << 30
        self.capability, self.double_ratio = "86", 64
        self.peak = self.allocated
        # Waits for the whole queue, bytes "uploaded" and "downloaded", and calls by name.
        self.counts = Counter()
        self.sanitizer = None  # "address" or "thread"

    def wait(self):
        self.counts["waits"] += 1
        self.finished = self.clock


class ThreadState(threading.local):
    """All of this is per thread in CuPy too."""

    device = 0
    stream = None
    allocator = None
    linalg = "ignore"


card, thread = Card(), ThreadState()
lock = threading.RLock()


class Allocation:
    """What one cudaMalloc returned."""

    def __init__(self, size):
        spacious = np.empty(size + 256, np.uint8)
        self.bytes = spacious[-spacious.ctypes.data % 256 :][:size]
        self.address, self.device = self.bytes.ctypes.data, thread.device
        self.last_used = 0

    def use(self):
        """By an operation on the default stream."""
        if self.device != thread.device:
            raise ValueError(f"an array on device {self.device} is used on device {thread.device}")
        with lock:
            card.clock += 1
            self.last_used = card.clock


class Address(int):
    """A device pointer that knows its allocation, so that cuBLAS can check bounds."""

    def __new__(cls, value, allocation):
        address = super().__new__(cls, value)
        address.allocation = allocation
        return address
