"""What a card is, and roughly how fast."""

import cupy

from gpu_pca.backends.base import Hardware
from gpu_pca.backends.cuda.paths import Paths
from gpu_pca.sizes import MIB, format_size

TYPICAL_CLOCK = 1.5e9
# Compute capabilities with 64 float32 units in a multiprocessor; the others have 128.
HALF_WIDTH = ("60", "70", "72", "75", "80")
# Those whose tensor cores double the float64 rate, and those whose int8 rate is far above the rest.
DOUBLE_TENSOR_CORES = ("80", "90")
FAST_INT8 = ("80", "90", "100")
# Nine int8 products and five widenings.
SPLIT_COST = 12


def describe_card(device: int) -> str:
    name, card = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode(), cupy.cuda.Device(device)
    return f"{name}, sm_{card.compute_capability}, {format_size(card.mem_info[1])}"


def usable_memory(device: int) -> int:
    """What is free or idle in CuPy's pool, less a margin for kernels and libraries that load later."""
    with cupy.cuda.Device(device) as card:
        free = card.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    return int(free - min(free // 8, 1024 * MIB))


def card_hardware(device: int, paths: Paths, memory: int) -> Hardware:
    card = cupy.cuda.Device(device)
    capability, attributes = card.compute_capability, card.attributes
    single = attributes["MultiProcessorCount"] * (64 if capability in HALF_WIDTH else 128) * 2 * TYPICAL_CLOCK
    double = single / attributes.get("SingleToDoublePrecisionPerfRatio", 32)
    if capability in DOUBLE_TENSOR_CORES:
        double *= 2
    exact = single / 2 if "integers" in paths.faults else single * (24 if capability in FAST_INT8 else 8)
    if "floats" in paths.faults:
        single = double = double / 2
    if paths.split:
        single = max(single, exact / SPLIT_COST)
    block_bytes = max(1, min(256 * MIB, memory // 16))
    return Hardware(f"cuda:{device}", single, double, exact, 10e9, block_bytes, memory)
