"""Several sources, one below the other."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import DType, gpu_of, is_sparse, module_of, to_host
from gpu_pca.errors import InputError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.aligned import aligned, axes_of
from gpu_pca.io.cache import on_workers
from gpu_pca.io.feature_labels import LabelledAxis
from gpu_pca.io.row_labels import Positions, common_types
from gpu_pca.io.source import Access, Batch, Block, Placement, Schema, Source, concatenate, with_origins
from gpu_pca.io.transforms import MappedBlock, MappedSource


def stack(parts: Sequence[Source], name: str | None = None) -> Source:
    return parts[0] if len(parts) == 1 else StackedSource(parts, name)


def leaves(source: Source) -> list[Source]:
    return [leaf for part in source.parts for leaf in leaves(part)] if isinstance(source, StackedSource) else [source]


def file_versions(source: Source) -> dict[str, str]:
    """Return what changes when a local file of the source is replaced or written to. A store checks its own."""
    if isinstance(source, StackedSource):
        return {name: version for part in source.parts for name, version in file_versions(part).items()}
    if isinstance(source, MappedSource):
        return file_versions(source.source)
    files = [path for path in source.access.files if isinstance(path, Path)]
    if not files or source.access.is_remote:
        return {}
    versions = {} if source.access.is_growing else source.fingerprint()
    # A copy that keeps the time and the size is still another file.
    return versions | {f"{path} itself": str(path.stat().st_ino) for path in files}


def changed_file(source: Source) -> str | None:
    """Name a file that is not as it was when the source was opened."""
    if not (then := source.access.versions):
        return None
    try:
        now = file_versions(source)
    except OSError as error:
        return str(error.filename)
    # By position, since a source may have been renamed.
    pairs = zip_longest(then.items(), now.values(), fillvalue=("a new file", ""))
    return next((name.removesuffix(" itself") for (name, old), new in pairs if old != new), None)


def joint_name(names: Sequence[str]) -> str:
    return " + ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more"


class StackedSource(Source):
    def __init__(self, parts: Sequence[Source], name: str | None = None) -> None:
        first = parts[0]
        labelled = next((part for part in parts if axes_of(part.schema)), first).schema
        parts = [aligned(part, labelled, labelled.name) for part in parts]
        for part in parts[1:]:
            _check_alike(first, part)
        images = [part for part in parts if part.schema.is_image]
        if other := next((part for part in images if part.dtype != images[0].dtype), None):
            raise InputError(
                f"{other.name} has {other.dtype} pixels and {images[0].name} has {images[0].dtype} pixels, "
                "on another scale. Convert the images to one depth."
            )
        self.parts = tuple(parts)
        schemas = [part.schema for part in parts]
        options = (images[0] if images else first).schema.options
        schema = Schema(
            name or joint_name([part.name for part in parts]),
            np.result_type(*{part.dtype for part in parts}),
            labelled.sample_shape if labelled.feature_axes else max((part.sample_shape for part in parts), key=len),
            n_rows=None if any(part.n_rows is None for part in parts) else self.estimated_rows,
            feature_names=labelled.feature_names,
            feature_axes=labelled.feature_axes,
            label_names=tuple(dict.fromkeys(label for one in schemas for label in one.label_names)),
            label_types=common_types([(one.label_names, one.label_types) for one in schemas]),
            notes=tuple(dict.fromkeys(note for one in schemas for note in one.notes)),
            options=replace(options, unpacked=any(one.options.unpacked for one in schemas)),
            is_image=len(images) == len(parts),
            density=None if first.schema.density is None else max(one.density or 0.0 for one in schemas),
            peak_density=max(one.peak_density for one in schemas),
        )
        super().__init__(schema, _joint_access(parts))
        if all(one.row_axis for one in schemas):
            self.amend(row_axis=partial(_joint_axis, [one.row_axis for one in schemas if one.row_axis]))
        if grids := [one.grid for one in schemas if one.grid is not None]:
            are_alike = len(grids) == len(parts) and len({grid[1:] for grid in grids}) == 1
            self.amend(grid=(sum(grid[0] for grid in grids), *grids[0][1:]) if are_alike else (self.estimated_rows,))

    @property
    def estimated_rows(self) -> int:
        return sum(part.estimated_rows for part in self.parts)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        samples = 0
        names = Counter(part.name for part in self.parts)
        for number, part in enumerate(self.parts, 1):
            for block, origin in with_origins(part, max_rows):
                conformed = self._conformed(block, samples)
                conformed.origin = (
                    origin._replace(name=f"{part.name} (input {number})") if names[origin.name] > 1 else origin
                )
                yield conformed
            samples += part.schema.grid[0] if part.schema.grid else 0

    def panel(self, columns: slice) -> Block:
        panels = [self._conformed(part.panel(columns)) for part in self.parts if part.n_rows]
        return _Column(panels, self.estimated_rows)

    def row_labels(self) -> dict[str, list[str]]:
        if not self.schema.is_image or self.schema.grid or len({part.schema.label_names for part in self.parts}) > 1:
            return super().row_labels()
        each = [part.row_labels() for part in self.parts]
        return {name: [text for labels in each for text in labels[name]] for name in self.schema.label_names}

    def fingerprint(self) -> dict[str, str]:
        return {
            f"input {number}, {name}": value
            for number, part in enumerate(self.parts, 1)
            for name, value in part.fingerprint().items()
        }

    def for_tasks(self, client: Any, decoder_bytes: int) -> Source:
        parts = tuple(part.for_tasks(client, decoder_bytes) for part in self.parts)
        parts = parts if client is None else tuple(on_workers(part, decoder_bytes) for part in parts)
        if parts == self.parts:
            return self
        other = copy.copy(self)
        other.parts, other.access = parts, replace(_joint_access(parts), versions=self.access.versions)
        return other

    def _conformed(self, block: Block, samples: int = 0) -> Block:
        return MappedBlock(block, partial(_conform, self.dtype, self.schema.label_names, self.access.gpu, samples))


def _joint_axis(each: Sequence[Callable[[], LabelledAxis]]) -> LabelledAxis:
    axes = [axis_of() for axis_of in each]
    are_alike = all(axis.names == axes[0].names and axis.labels is not None for axis in axes)
    return replace(axes[0], labels=tuple(label for axis in axes for label in axis.labels or ()) if are_alike else None)


def _joint_access(parts: Sequence[Source]) -> Access:
    each = [part.access for part in parts]
    return Access(
        files=tuple(path for one in each for path in one.files),
        window="; ".join(one.window for one in each if one.window) or None,
        identifiable=all(one.identifiable for one in each),
        costly=any(one.costly for one in each),
        sequential=any(one.sequential for one in each),
        once=next((one.once for one in each if one.once), None),
        has_panels=all(one.has_panels for one in each),
        read_overhead=max(one.read_overhead for one in each),
        gpu=each[0].gpu if all(one.gpu == each[0].gpu for one in each) else None,
        own_placement=_joint_placement(parts),
    )


def _joint_placement(parts: Sequence[Source]) -> Placement:
    each = [part.access.placement for part in parts]
    offset = 0
    stretches: list[tuple[int, int]] = []
    for part, placement in zip(parts, each, strict=True):
        if part.n_rows is None:
            break
        stretches += [(offset + start, offset + stop) for start, stop in placement.stretches]
        offset += part.n_rows
    return Placement(
        through_driver=any(one.through_driver for one in each),
        holds_rows=any(one.holds_rows for one in each),
        files=tuple(path for one in each for path in one.files),
        stretches=tuple(stretches),
        streams=tuple(stream for one in each for stream in one.streams),
    )


def _check_alike(first: Source, part: Source) -> None:
    both_shaped = min(len(first.sample_shape), len(part.sample_shape)) > 1
    if part.n_features != first.n_features or (both_shaped and part.sample_shape != first.sample_shape):
        raise InputError(
            f"The samples of {part.name} have shape {part.sample_shape}, but those of {first.name} have "
            f"{first.sample_shape}. Stack only inputs with the same features; for images, use --resize WxH."
        )
    if (first.schema.density is None) != (part.schema.density is None):
        raise InputError("Sparse and dense inputs cannot be stacked. Convert one kind to the other.")


def _conform(dtype: DType, label_names: tuple[str, ...], gpu: int | None, samples: int, batch: Batch) -> Batch:
    """Give a part's batch the dtype, labels and device of the whole. `samples` come before it on a grid."""
    values = to_host(batch.values) if gpu is None else batch.values
    given = {name: one.after(samples) if isinstance(one, Positions) else one for name, one in batch.labels.items()}
    labels = {name: given[name] if name in given else [""] * values.shape[0] for name in label_names}
    return replace(batch, values=values if values.dtype == dtype else values.astype(dtype), labels=labels)


class _Column(Block):
    """The same panel of each part."""

    def __init__(self, panels: list[Block], n_rows: int) -> None:
        self.panels, self.n_rows, self.size = panels, n_rows, panels[0].size

    def read(self) -> Batch:
        values, row = None, 0
        batches = (panel.read() for panel in self.panels)
        for batch in batches:
            if is_sparse(batch.values):
                return concatenate([batch, *batches])
            with on_gpu(gpu_of(batch.values)):
                if values is None:  # filled part by part, so that the parts are not all held beside it
                    values = module_of(batch.values).empty((self.n_rows, self.size), batch.values.dtype)
                values[row : row + len(batch.values)] = batch.values
            row += len(batch.values)
        return Batch(values)
