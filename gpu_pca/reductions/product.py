"""The scatter matrix times a few vectors, in one read and without forming the matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from gpu_pca.arrays import Array, DType
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Batch
from gpu_pca.linalg.orthonormal import add_outer
from gpu_pca.reductions.base import Reduction, Statistics, Stored
from gpu_pca.reductions.moments import BlockCentring, Moments


@dataclass(frozen=True, eq=False)
class ProductStatistics(Statistics):
    """With `moments`, the product is about these rows' own mean. Without, it is about a shift that all rows share."""

    rows: int
    product: Array
    moments: Moments | None = None

    def merge(self, later: "ProductStatistics", vectors: Array | None = None) -> "ProductStatistics":
        """Moving two products to their common mean takes the `vectors` that they were made with."""
        product, moments = self.product, None
        product += later.product
        if self.moments is not None and later.moments is not None:
            moments, gap = self.moments.merge_with_gap(later.moments)
            correct_product(product, vectors, gap[None])
        return ProductStatistics(self.rows + later.rows, product, moments)

    def stored(self) -> Stored:
        return {"rows": self.rows, "product": self.product, **(self.moments.stored() if self.moments else {})}

    @classmethod
    def from_stored(cls, stored: Stored) -> "ProductStatistics":
        return cls(int(stored["rows"]), stored["product"], Moments.from_stored(stored) if "origin" in stored else None)


def correct_product(product: Array, vectors: Array, rows: Array, negate: bool = False) -> None:
    """Change product = vectors·S as adding or subtracting rowsᵀ·rows changes S."""
    along = rows @ vectors.T
    add_outer(product, -along if negate else along, rows)


@dataclass(frozen=True)
class ProductPass(Reduction[ProductStatistics]):
    """vectors · (X − shift)ᵀ(X − shift). With no `shift`, X is centred, and its moments are found on the way."""

    title = "Krylov step"
    statistics = ProductStatistics
    stored_name = "product"
    min_segment = 2048

    vectors: Array  # float64 rows
    dtype: DType
    shift: Array | None = None
    scaled: bool = False  # the vectors were divided by the columns' scales

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[ProductStatistics]:
        product = backend.product_sum(self.vectors, self.dtype, self.scaled)
        centring, count = BlockCentring(backend, self.dtype, partial(correct_product, product.total, self.vectors)), 0
        for batch in batches:
            product.add(batch.values, centring.shift_for(batch) if self.shift is None else self.shift, batch.weights)
            count += batch.values.shape[0]
        if count:
            centring.flush()
            yield ProductStatistics(count, product.result(), centring.moments)

    def combine(self, backend: Backend, total: ProductStatistics | None, part: ProductStatistics) -> ProductStatistics:
        return part if total is None else total.merge(part, self.vectors)
