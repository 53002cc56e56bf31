"""One model from the models of shards, with two of them in memory at a time."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpu_pca.core.accumulator import (
    Accumulator,
    Purpose,
    carried_rank,
    low_rank_behind,
    outline_of,
    shared_settings,
    with_bound_stated,
)
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import InputError, advice
from gpu_pca.io.aligned import axes_of, column_labels
from gpu_pca.io.marks import MarkIndex
from gpu_pca.reductions.scatter import LowRankScatter
from gpu_pca.runtime.progress import Progress
from gpu_pca.solvers.columns import check_count

# Reading options that say how a file is laid out, and not what its rows mean. Columns are compared by their names.
_OF_THE_FILE = (
    *("sample_dim", "keep_totals"),
    *("skip_bad", "dataset", "delimiter", "decimal", "header", "skip_rows", "encoding"),
)
# Only an image source fills these in.
_OF_IMAGES = ("channels", "pixel_type")


@dataclass(frozen=True)
class ShardModel:
    name: str
    load: Callable[[bool], Model]  # the flag asks for the sums too
    is_shared: bool = False  # the caller keeps the model


def merge_shards(shards: Iterable[ShardModel], machine: Options, progress: Progress, keep_sums: bool = True) -> Model:
    """Merge shards. `machine` gives the number of components, if any, and where the work runs.

    A list is checked whole before any sums are read, and is merged in an order of its own, so that the order in which
    it was given changes no bit. An iterator is taken as it comes.
    """
    total = _Merge(machine)
    if isinstance(shards, list):
        shards = sorted(shards, key=lambda shard: total.admit(shard.name, shard.load(False)))
        for shard in shards:
            progress.say(f"Adding {shard.name}")
            total.add(shard.name, shard.load(True), shard.is_shared)
    else:
        for shard in shards:
            total.admit(shard.name, model := shard.load(True))
            total.add(shard.name, model, shard.is_shared)
            del shard, model  # before the iterator makes the next
    return total.solve(progress, keep_sums)


class _Merge:
    """What the shards asked for and who holds which rows, beside the accumulator of those rows."""

    def __init__(self, machine: Options) -> None:
        self.machine = machine
        self.first_name = ""
        self.total: Accumulator | None = None
        self.owners = MarkIndex()
        self.asked: list[Any] = []  # each shard's n_components
        self.most_components = 0
        self.n_samples = 0
        self.all_keep_sums = True

    def admit(self, name: str, model: Model) -> tuple[str, ...]:
        """Check a shard against those before it, and take over its notes. Returns its marks."""
        own = outline_of(model)
        if self.total is None:
            self.first_name = name
            self.total = Accumulator(own)
        else:
            _check_agreement(self.first_name, self.total.outline, name, own)
            self.total = self.total.with_outline(own)
        entries = (*own.parts, *own.input_marks)
        for marks in map(str.split, entries):
            if other := self.owners.owner(marks, len(marks)):
                cause = f"{name} is given twice" if other == name else f"{name} holds rows that {other} holds too"
                raise InputError(
                    f"{cause}, and they would count twice. Leave one out. If the rows do occur twice in the data, fit "
                    "both copies as one shard."
                )
        self.owners.add(entries, name)
        self.asked.append(model.parameters["n_components"])
        self.most_components = max(self.most_components, model.n_components)
        self.n_samples += model.n_samples
        return own.parts

    def add(self, name: str, model: Model, is_shared: bool) -> None:
        """Add a shard that was admitted. Its sums are overwritten, unless it `is_shared` with the caller."""
        total = self.total
        assert total is not None
        self.all_keep_sums &= model.keeps_sums and model.sums is not None
        if model.sums is None:
            part = low_rank_behind(model, name)
            self.total = replace(
                total, low_rank=self._shortened(total.low_rank, model).merge(part) if total.low_rank else part
            )
            return
        if total.sums is None:
            total.check_room(replace(self.machine, n_components=1), self._purpose(total))
        self.total = total.with_sums(replace(model.sums, matrix=model.sums.matrix.copy()) if is_shared else model.sums)

    def _shortened(self, rows: LowRankScatter, shard: Model) -> LowRankScatter:
        """Cut the rows' directions to make room for one more shard."""
        if self._count is None and not rows.lost.any():  # every direction is wanted, and there are no more than d
            return rows.reduced()
        count = self._count if isinstance(self._count, int) else 0
        factors = None if shard.feature_weights is None else np.ravel(shard.feature_weights)
        return rows.cut(carried_rank(max(count, self.most_components)), shard.parameters["scale"], factors)

    def solve(self, progress: Progress, keep_sums: bool) -> Model:
        if (total := self.total) is None:
            raise InputError("There are no models to merge. Give one or more.")
        count, is_exact = self._count, not (total.low_rank and total.low_rank.lost.any())
        if not is_exact and self.machine.n_components is None:
            count = self.most_components
        check_count(count, self.n_samples, total.outline.n_features)
        share = count if isinstance(count, float) and not is_exact else None
        keep_sums = keep_sums and self.all_keep_sums
        count = min(carried_rank(self.most_components), self.n_samples, total.outline.n_features) if share else count
        options = replace(self.machine, **shared_settings(total.outline), n_components=count, keep_sums=keep_sums)
        model = total.solve(options, self._purpose(total), progress)
        known = int(np.count_nonzero(model.variances))
        if share and model.ratios.sum() <= share:
            raise _beyond_the_shards(f"explain {model.ratios.sum():.4g} of the variance, which does not pass {share:g}")
        if not share and model.shortfall and known < model.n_components:
            raise _beyond_the_shards(f"span {known} directions, and not {model.n_components}")
        return with_bound_stated(model.truncated(model.count_for(share)) if share else model)

    @property
    def _count(self) -> int | float | None:
        """Return what was asked of the merge; else what was asked of every shard; else the most that a shard has."""
        if self.machine.n_components is not None:
            return self.machine.n_components
        first: int | float | None = self.asked[0]
        is_shared = all(asked == first for asked in self.asked) and not isinstance(first, str)
        return first if is_shared else self.most_components

    def _purpose(self, total: Accumulator) -> Purpose:
        name = f"{len(self.asked):,} merged model{'s' * (len(self.asked) != 1)}"
        remedy = "A merge holds the sums of two shards at a time. Run it where there is more memory."
        return Purpose(name, "models are merged", remedy, 8 * total.outline.n_features**2, passes=0)


def _beyond_the_shards(cause: str) -> InputError:
    return InputError(
        f"Without sums, only the shards' components can be merged, and they {cause}. Ask for less, or fit the shards "
        + advice("again with more components or with {keep_sums=True}.")
    )


def _check_agreement(first_name: str, first: Model, name: str, other: Model) -> None:
    for what, ours, theirs, remedy in _comparisons(first, other):
        if ours != theirs:
            raise InputError(
                f"{name} cannot be merged with {first_name}: {what} is {theirs!r} in the one and {ours!r} in the "
                f"other. {remedy}"
            )


def _comparisons(first: Model, other: Model) -> Iterable[tuple[str, object, object, str]]:
    """Yield what must agree, with its value in both models and a remedy."""
    alike = "Fit every shard with the same options."
    theirs = shared_settings(other)
    for option, value in shared_settings(first).items():
        yield f"the option '{option}'", value, theirs[option], alike
    is_named = axes_of(first) and axes_of(other)
    for option, value in asdict(first.read_options.as_stored()).items():
        given = getattr(other.read_options.as_stored(), option)
        is_settled = option in _OF_THE_FILE or (is_named and option in ("columns", "exclude"))
        if not is_settled and not (option in _OF_IMAGES and None in (value, given)):
            yield f"the reading option '{option}'", value, given, alike
    remedy = "Fit every shard on the same features in the same order; --columns chooses and orders those of a table."
    yield "the number of features", first.n_features, other.n_features, remedy
    yield "the shape of a sample", first.sample_shape, other.sample_shape, remedy
    unnamed = [None] * first.n_features
    for number, labels in enumerate(zip(column_labels(first) or unnamed, column_labels(other) or unnamed, strict=True)):
        yield f"the name of feature {number + 1}", *labels, remedy
    for number, axes in enumerate(zip(first.feature_axes or (), other.feature_axes or (), strict=False), 1):
        yield f"the name of axis {number}", axes[0].names, axes[1].names, remedy
        if not axes[0].lies_like(axes[1]):
            yield f"the place of axis {number}", axes[0].place, axes[1].place, "Resample all the files to one grid."
        for labels in zip(axes[0].labels or (), axes[1].labels or (), strict=False):
            yield f"a label on axis {number}", *labels, remedy
