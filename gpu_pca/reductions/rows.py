"""Passes that keep rows in place of their products: the R factor of a streamed QR, or a short batch whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpu_pca.arrays import DOUBLE, Array, module_of
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Batch
from gpu_pca.linalg.orthonormal import Tsqr
from gpu_pca.reductions.base import Reduction, Statistics, Stored
from gpu_pca.reductions.moments import Moments, measure


@dataclass(frozen=True, eq=False)
class QrStatistics(Statistics):
    moments: Moments
    factor: Array

    def merge(self, later: "QrStatistics") -> "QrStatistics":
        moments, gap = self.moments.merge_with_gap(later.moments)
        return QrStatistics(moments, Tsqr(self.factor, later.factor, gap[None]).factor())

    def stored(self) -> Stored:
        return {**self.moments.stored(), "triangle": self.factor}

    @classmethod
    def from_stored(cls, stored: Stored) -> "QrStatistics":
        return cls(Moments.from_stored(stored), stored["triangle"])


@dataclass(frozen=True)
class QrPass(Reduction[QrStatistics]):
    title = "QR factorisation"
    statistics = QrStatistics
    stored_name = "qr"
    min_segment = 16384

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[QrStatistics]:
        moments: Moments | None = None
        tsqr = Tsqr()
        for batch in batches:
            values = backend.dense(batch.values)
            own = measure(backend, replace(batch, values=values))
            centred = values.astype(DOUBLE)
            centred -= own.origin
            centred -= own.offset
            if batch.weights is not None:
                centred *= backend.xp.sqrt(batch.weights)[:, None]
            if moments is None:
                moments = own
                tsqr.add(centred)
            else:
                moments, gap = moments.merge_with_gap(own)
                tsqr.add(centred, gap[None])
        if moments is not None:
            yield QrStatistics(moments, tsqr.factor())


@dataclass(frozen=True, eq=False)
class HeldRows(Statistics):
    moments: Moments
    values: Array
    weights: Array | None

    def merge(self, *later: "HeldRows") -> "HeldRows":
        xp, parts, moments = module_of(self.values), (self, *later), self.moments
        for part in later:
            moments = moments.merge(part.moments)
        weights = None if self.weights is None else xp.concatenate([part.weights for part in parts])
        return HeldRows(moments, xp.concatenate([part.values for part in parts]), weights)

    def stored(self) -> Stored:
        return {**self.moments.stored(), "values": self.values, "weights": self.weights}

    @classmethod
    def from_stored(cls, stored: Stored) -> "HeldRows":
        return cls(Moments.from_stored(stored), stored["values"], stored.get("weights"))


@dataclass(frozen=True)
class HoldingPass(Reduction[HeldRows]):
    title = "new rows"
    statistics = HeldRows
    stored_name = "held rows"
    min_segment = 16384

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[HeldRows]:
        parts = []
        for batch in batches:  # copied, since a batch's buffers are used again
            values, weights = backend.dense(batch.values), None if batch.weights is None else batch.weights.copy()
            parts.append(HeldRows(measure(backend, replace(batch, values=values)), values.copy(), weights))
        if parts:
            yield parts[0].merge(*parts[1:]) if len(parts) > 1 else parts[0]
