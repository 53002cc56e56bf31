"""The benchmark's inputs and targets. The data is synthetic: variances that fall as 1/i, over noise."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from gpu_pca.arrays import spans

RANK = 256
CHUNK_VALUES = 1 << 27
# The fits that are timed beside the default one; measure.py says what each is.
FLOAT_VARIANTS = ("default", "mixed", "single", "double", "weighted")
BYTE_VARIANTS = ("default", "randomized", "plain Krylov")


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    columns: int
    dtype: str
    components: int = 50
    on_card: bool = True  # and then it is compared with the baseline
    streamed: bool = False  # under a device_memory_limit of a quarter of its size
    variants: tuple[str, ...] = ("default",)
    target_seconds: float | None = None
    target_speedup: float | None = None
    target_share: float | None = None

    @property
    def nbytes(self):
        return self.rows * self.columns * np.dtype(self.dtype).itemsize

    @property
    def device_memory_limit(self):
        return self.nbytes // 4 if self.streamed else None

    @property
    def is_mid_size(self):
        return self.name.startswith("mid-")

    def tiny(self):
        """For a rehearsal."""
        rows = 30_000 // np.dtype(self.dtype).itemsize if self.streamed else 600
        shape = (140, 900) if self.columns > self.rows else (rows, 140)
        return replace(self, rows=shape[0], columns=shape[1], components=4)

    def generate(self):
        import cupy

        rng, rank = cupy.random.default_rng(0), min(RANK, self.rows // 4, self.columns // 4)
        spreads = cupy.asarray((12 / np.sqrt(np.arange(1, rank + 1))).astype(np.float32))
        directions = rng.standard_normal((rank, self.columns), dtype=np.float32) * spreads[:, None]
        data = (cupy.empty if self.on_card else _touched)((self.rows, self.columns), self.dtype)
        for rows in spans(self.rows, CHUNK_VALUES // self.columns):
            count = rows.stop - rows.start
            chunk = rng.standard_normal((count, self.columns), dtype=np.float32) * 8 + 120
            chunk += rng.standard_normal((count, rank), dtype=np.float32) @ directions
            chunk = (chunk.clip(0, 255) if self.dtype == "uint8" else chunk / 255).astype(self.dtype)
            if self.on_card:
                data[rows] = chunk
            else:
                chunk.get(out=data[rows])
        return data


def _touched(shape, dtype):
    """Many threads fault the pages in sooner than the copies from the card would."""
    array = np.empty(shape, dtype)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda rows: array[rows].fill(0), spans(shape[0], CHUNK_VALUES // shape[1])))
    return array


# Small ones first, so that a run that is cut short has something to show.
WORKLOADS = [
    Workload("mid-784", 70_000, 784, "float32"),
    *(Workload(f"mid-{width}", 1_000_000, width, "float32") for width in (128, 384, 768)),
    Workload("small-bytes", 50_000, 3072, "uint8"),
    Workload("small-wide", 10_000, 150_528, "uint8"),
    Workload("small-halves", 200_000, 4096, "float16", variants=FLOAT_VARIANTS),
    Workload("narrow-floats", 1_000_000, 768, "float32", on_card=False, variants=FLOAT_VARIANTS),
    Workload("bytes", 500_000, 12_288, "uint8", variants=BYTE_VARIANTS, target_seconds=0.15, target_speedup=25),
    Workload("floats", 2_000_000, 4096, "float32", variants=FLOAT_VARIANTS, target_seconds=0.3, target_speedup=5),
    Workload("streamed-floats", 1_000_000, 4096, "float32", on_card=False, streamed=True, target_share=0.8),
    Workload("streamed-bytes", 2_600_000, 12_288, "uint8", on_card=False, streamed=True, target_share=0.8),
    Workload("wide", 50_000, 921_600, "uint8", on_card=False, variants=("default", "float pass"), target_seconds=3),
]
