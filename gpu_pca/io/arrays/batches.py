"""Generators, data loaders and data sets. They may shuffle or augment, so a job goes through them only once."""

import math
import os
import sys
from array import array
from collections import Counter, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, beside, gpu_of, is_instance, is_sparse, spans
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import aligned, axes_of
from gpu_pca.io.arrays.objects import NotNumbersError, as_array, is_array, is_scalar, type_name, values_of
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import NUMBERS, Origin
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, SingleRead, Source, refusal_of
from gpu_pca.io.tables import is_frame
from gpu_pca.sizes import MIB

Shape = tuple[int, ...]
Opener = Callable[[Any, ReadOptions], Source]

# A stream that ends within this is held in memory, where it can be read as often as a solver likes.
HELD_BYTES = 8 * MIB
_BATCH_BYTES = 1000  # Python's own, for each batch
_GUESSED_BATCHES = 1000
_NEVER_STREAMS = (list, tuple, deque, UserList, Mapping, Set, str, bytes, bytearray, memoryview, array, range, type)
_CONTAINERS = (("zarr", "Group"), ("anndata", "AnnData"))
# Under which keys libraries put the data, in a batch that also has labels and masks.
_DATA_KEYS = ("pixel_values", "image", "img", "x", "X", "features", "embedding", "embeddings", "data")
# (x, y), or (x, y, weight).
_LONGEST_PAIR = 3
_STACKED_BYTES = MIB
_ARRAY_BYTES = 125  # Python's own, for each array


class BatchSource(Source):
    def __init__(self, data: Any, options: ReadOptions, open_batch: Opener) -> None:
        """Draw the first batches. `open_batch` opens each, so it may be anything that a whole input may be."""
        self._state = SingleRead()
        super().__init__(
            Schema(f"the {type(data).__name__}", DOUBLE, (), None, options=options),  # until the first batch tells
            Access(sequential=True, identifiable=False, once=self._state),
        )
        self._open_batch = open_batch
        self._first: Source | None = None
        self._rows = 0  # that have been drawn
        notes: list[str] = []
        self._rest = self._batches(batches_of(data, options.dataset, self.name, notes))
        self._held: deque[tuple[Batch, Shape]] = deque()
        held_bytes = largest = 0
        for batch, shape in self._rest:
            self._held.append((batch, shape))
            size = (3 * batch.values.data.nbytes if is_sparse(batch.values) else batch.values.nbytes) + _BATCH_BYTES
            held_bytes += size
            largest = max(largest, size)
            if held_bytes > HELD_BYTES:
                break
        else:
            self.amend(once=None)
        if self._first is None:
            remedy = "It can be used only once: make a new one" if is_one_shot(data) else "Pass one that has rows"
            raise InputError(f"{self.name} has 0 sample(s). {remedy}.")
        self.add_notes(*notes)
        self.amend(read_overhead=2 * largest)
        self._example: Array = self._held[0][0].values[:1].copy()
        self._count(data)

    def _count(self, data: Any) -> None:
        self.amend(n_rows=self._rows if not self.access.once else len(data) if is_dataset(data) else None)
        batches = len(self._held) + _GUESSED_BATCHES
        with suppress(TypeError):  # a loader's length may be that of an IterableDataset, which has none
            batches = len(data)
        self.amend(guessed_rows=max(self._rows, self._rows * batches // len(self._held)))

    def shape_counts(self) -> dict[Shape, int]:
        if self.access.once:
            return super().shape_counts()
        counts: Counter[Shape] = Counter()
        for batch, shape in self._held:
            counts[shape] += batch.values.shape[0]
        return counts

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (block for block, _ in self.shaped_blocks(lambda shape: max_rows))

    def shaped_blocks(self, most: Callable[[Shape], int]) -> Iterator[tuple[Block, Shape]]:
        for batch, shape in self._once_only() if self.access.once else self._held:
            for rows in spans(batch.values.shape[0], most(shape)):
                labels = {name: texts[rows] for name, texts in batch.labels.items()}
                yield LoadedBlock(Batch(batch.values[rows], labels)), shape

    def _once_only(self) -> Iterator[tuple[Batch, Shape]]:
        if self._state.is_spent:
            raise InputError(
                f"{self.name} can be read only once, and has been. Make a new one, or pass something that can start "
                "again, such as a DataLoader. fit_transform gives the scores from the same reading as the fit."
            )
        self._state.is_spent = True
        while self._held:
            yield self._held.popleft()
        while True:
            # What the stream allocates on a GPU is the caller's, and not the job's.
            with beside(self._example):
                drawn = next(self._rest, None)
            if drawn is None:
                return
            yield drawn

    def fingerprint(self) -> dict[str, str]:
        raise InputError(
            f"A checkpoint cannot resume {self.name}, which may give other rows the next time. Leave out "
            "`checkpoint`, or save the batches as .npy files and fit their folder."
        )

    def _batches(self, given: Iterator[Any]) -> Iterator[tuple[Batch, Shape]]:
        for number, values in enumerate(given):
            if getattr(values, "shape", (1,))[0] == 0 or (isinstance(values, list | tuple) and not values):
                continue
            options = self.schema.options
            if options.channels == 1 and not options.for_model:  # a colour image must not be turned grey unasked
                options = replace(options, channels=None)
            if self._first and self._first.schema.feature_names:
                options = replace(options, columns=self._first.schema.feature_names, exclude=None)
            try:
                part = self._open_batch(values, options)
                part.amend(name=f"batch {number} (counting from 0) of {self.name}")
                part = self._matched(part, self._first) if self._first else self._describe(part, is_frame(values))
                shaped = _read_whole(part)
            except InputError as error:
                raise type(error)(f"In batch {number} (counting from 0) of {self.name}: {error}") from error
            for batch, shape in shaped:
                yield self._own(batch), shape

    def _describe(self, first: Source, is_table: bool) -> Source:
        options = self.schema.options
        if not (is_table or axes_of(first.schema) or options.for_model) and (options.columns or options.exclude):
            raise InputError("columns= and exclude= are for tables and labelled arrays, and it is neither. Omit them.")
        if first.schema.is_image:
            options = replace(
                options, channels=first.schema.options.channels, pixel_type=first.schema.options.pixel_type
            )
        elif not options.for_model and (options.resize or options.gray or options.skip_bad):
            raise InputError("resize=, gray= and skip_bad= are for images, and it is an array. Leave them out.")
        self._first = first
        # Later batches may have other types. Whole numbers often turn into fractions later in a table, or in lists.
        is_guess = first.dtype.kind != "f" and first.dtype.itemsize > (1 if is_table else 4)
        self.schema = replace(first.schema, name=self.name, n_rows=None, row_axis=None, options=options)
        self.amend(
            gpu=first.access.gpu,
            dtype=DOUBLE if is_guess else first.dtype,
            label_types={name: NUMBERS for name, kind in first.schema.label_types.items() if kind is not None},
            peak_density=min(1.0, 2 * first.schema.peak_density),
        )
        return first

    def _matched(self, part: Source, first: Source) -> Source:
        part = aligned(part, first.schema, "the first batch")
        shape = self.sample_shape
        options = self.schema.options
        axis = (options.feature_axis or 0) % (len(shape) + 1)
        fixed = slice(2, None) if options.patches else slice(axis - 1, axis) if axis else slice(None)
        if len(part.sample_shape) != len(shape) or part.sample_shape[fixed] != shape[fixed]:
            raise InputError(
                f"Its samples have the shape {part.sample_shape}, and those before it {shape}. Give all the same "
                "shape. Tokens may differ in number with gpu_pca.open_data(data, feature_axis=-1)."
            )
        if options.patches and len(shape) > 1 and np.less(part.sample_shape[1::-1], options.patches).any():
            raise InputError(f"Its samples have the shape {part.sample_shape}, and hold no patch. Give a smaller one.")
        if (part.schema.density is None) != (self.schema.density is None) or part.access.gpu != self.access.gpu:
            raise InputError("Batches must be all dense or all sparse, and all on one device.")
        if not np.can_cast(part.dtype, self.dtype):
            raise InputError(f"It holds {part.dtype}, and those before it {self.dtype}. Give all the same dtype.")
        return part

    def _own(self, batch: Batch) -> Batch:
        """Copy a batch, since the stream may fill the same buffer again."""
        with beside(batch.values) as xp:
            values = batch.values.astype(self.dtype, copy=True)
            if self.access.once and self.dtype.kind == "f":
                origin = Origin(self.name, range(self._rows + 1, self._rows + values.shape[0] + 1), "row")
                for takes_gaps in sorted({False, True} - self._state.refusals.keys()):
                    if not (refusal := refusal_of(Batch(values), origin, self.schema, takes_gaps)):
                        break
                    self._state.refusals[takes_gaps] = refusal
            if xp is not np:
                xp.cuda.get_current_stream().synchronize()
        rows = values.shape[0]
        self._rows += rows
        return Batch(values, {name: batch.labels.get(name, [""] * rows) for name in self.schema.label_names})


def is_stream(data: object) -> bool:
    """Tell whether its rows come from iterating it."""
    if _is_query(data):
        return True
    if is_array(data) or isinstance(data, _NEVER_STREAMS) or any(is_instance(data, *kind) for kind in _CONTAINERS):
        return False
    return isinstance(data, Iterable) or is_dataset(data)


def is_dataset(data: object) -> bool:
    """Tell whether it is a map-style data set, which gives one sample for each index. Keras's give batches."""
    is_indexed = hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")
    return is_indexed and not hasattr(data, "on_epoch_end")


def is_one_shot(data: object) -> bool:
    """Tell whether iterating it again would go on from where the last time stopped."""
    return isinstance(data, Iterator) or is_instance(data, "pyarrow", "RecordBatchReader")


def _is_query(data: object) -> bool:
    kinds = (("polars", "LazyFrame"), ("pyarrow.dataset", "Dataset"), ("pyarrow.dataset", "Scanner"))
    return any(is_instance(data, *kind) for kind in kinds)


def items_of(data: Any) -> Iterator[Any]:
    if is_instance(data, "polars", "LazyFrame"):
        if not hasattr(data, "collect_batches"):
            raise InputError(f"polars {sys.modules['polars'].__version__} cannot stream. Pass the frame's collect().")
        data = data.collect_batches()
    elif is_instance(data, "pyarrow.dataset", "Dataset"):  # by default it reads gigabytes ahead
        data = data.to_batches(batch_size=1 << 13, batch_readahead=1, fragment_readahead=1)
    elif is_instance(data, "pyarrow.dataset", "Scanner"):
        data = data.to_batches()
    is_indexed = not isinstance(data, Iterable) or (
        is_dataset(data) and is_instance(data, "torch.utils.data", "Dataset")
    )
    return (data[index] for index in range(len(data))) if is_indexed else iter(data)


def batches_of(data: Any, key: str | None, name: str, notes: list[str]) -> Iterator[Any]:
    """Yield the batches, without their labels. The first item settles how all are taken, and may add to `notes`."""
    items = items_of(data)
    if _collates_by_position(data):
        items = (_uncollated_item(item, name) for item in items)
    try:
        values = first = next(items)
    except StopIteration:
        return
    # The keys that lead to the data, each with the length of the pair or dictionary that it is taken from.
    path: list[tuple[Any, int]] = []
    label = None
    while isinstance(values, Mapping) or (not path and _is_pair(values, is_dataset(data))):
        if isinstance(values, Mapping):
            path.append((_data_key(values, key, name, is_dataset(data)), len(values)))
        else:
            path.append((0, len(values)))
            label = values[1] if len(values) > 1 else None
            if outline(label) == outline(values[0]) != ():
                notes.append(f"{name} gives {len(values)} arrays of one shape at a time. Only the first is read, as x.")
        values = values[path[-1][0]]
    _check_numbers(values, name)
    of_samples = is_dataset(data) or _are_samples(data, values, label, name)
    if _holds_views(values, label, of_samples):
        raise InputError(f"{name} gives (x, y) with {len(values)} arrays as x. Have it give one, such as x[0].")
    if not of_samples:
        _check_is_of_rows(data, values, name)

    def pick(item: Any) -> Any:
        for step, length in path:
            if not (step in item if isinstance(item, Mapping) else _is_sequence(item) and len(item) == length):
                raise InputError(f"{name} gives items of several kinds. Have it give all as it gives the first.")
            item = item[step]
        _check_numbers(item, name)
        return item

    picked = map(pick, chain(iter([first]), items))
    stack = _image_runs if _is_picture(values) else _stacked
    del first, values, label
    yield from stack(picked) if of_samples else picked


def _is_sequence(item: object) -> bool:
    return isinstance(item, tuple | list)


def _collates_by_position(data: Any) -> bool:
    """Tell whether PyTorch's own function makes the batches, which turns b lists of d items into d tensors of b."""
    if not is_instance(data, "torch.utils.data", "DataLoader") or data.batch_sampler is None:
        return False
    return data.collate_fn is sys.modules["torch.utils.data"].default_collate


def _uncollated_item(item: Any, name: str) -> Any:
    """Give each list in a loader's item one row for each sample. A pair stays a pair, and so do views of x."""
    if not _is_sequence(item) or not item:
        return _uncollated(item)
    parts = [part if _are_views(part) else _uncollated(part) for part in item]
    is_uniform = len(set(map(outline, parts))) == 1
    if is_uniform and (len(parts) > _LONGEST_PAIR or len(outline(parts[0])) == 1):
        return _uncollated(parts)
    if is_uniform and len(parts) > 1 and all(map(_is_sequence, item)):
        raise InputError(
            f"The samples of {name} are {len(parts)} lists of one length, which may be (x, y) or one matrix. Have "
            "the data set give arrays or tensors in place of lists."
        )
    return tuple(parts)


def _are_views(part: Any) -> bool:
    return _is_sequence(part) and all(getattr(one, "ndim", 0) > 1 for one in part)


def _uncollated(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _uncollated(one) for key, one in value.items()}
    if not _is_sequence(value):
        return value
    parts = list(map(_uncollated, value))
    return sys.modules["torch"].stack(parts, dim=1) if _are_like_tensors(parts) else parts


def _are_like_tensors(parts: Any) -> bool:
    are_tensors = all(is_instance(part, "torch", "Tensor") and part.ndim for part in parts)
    return are_tensors and len({part.shape for part in parts}) == 1


def _check_is_of_rows(data: Any, batch: Any, name: str) -> None:
    """Refuse a tuple that may be (x, y), and a list of tensors unless a loader's batch size shows them to be rows."""
    if isinstance(batch, tuple) and 1 < len(batch) <= _LONGEST_PAIR:
        raise InputError(
            f"{name} gives {len(batch)} vectors of one length at a time, which may be (x, y) or rows. Have it give x "
            "alone, or the rows as one array."
        )
    inner = batch
    while _is_sequence(inner) and inner and _is_sequence(inner[0]):
        inner = inner[0]
    if not _is_sequence(inner) or not _are_like_tensors(inner):
        return
    if not len(batch) == getattr(data, "batch_size", None) != len(inner[0]):
        raise InputError(
            f"{name} gives lists of tensors. Each tensor may be a sample, or one position of all the samples, which is "
            "how a DataLoader collates lists. Pass the DataLoader itself, with its default collate_fn, or give one "
            "tensor: torch.stack(x) of samples, or torch.stack(x, dim=1) of positions."
        )


def _is_pair(item: Any, is_sample: bool) -> bool:
    """Tell whether it is (x, y), and not a sequence of rows."""
    if not _is_sequence(item) or not item or is_scalar(item[0]):
        return False
    shapes = {outline(part) for part in item}
    if len(shapes) > 1:  # rows of uneven length are no pair
        return isinstance(item, tuple) or len({shape[:1] for shape in shapes} - {()}) == 1
    if len(item) > _LONGEST_PAIR:
        return False
    if is_sample and isinstance(item, tuple):
        return True
    return not isinstance(item[0], list) and (len(item) == 1 or len(shapes.pop()) > 1)


def _holds_views(values: Any, label: Any, of_samples: bool) -> bool:
    """Tell whether x is augmented copies of a batch, as in contrastive learning, and not one item for each y."""
    return not of_samples and _is_sequence(values) and outline(label)[:1] not in ((), (len(values),))


def outline(value: Any) -> tuple[int, ...]:
    """Return its shape, as far as first items show it."""
    if _is_sequence(value):
        return (len(value), *outline(value[0])) if value else (0,)
    return (value.height, value.width) if _is_picture(value) else tuple(getattr(value, "shape", ()))


def _is_picture(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def _data_key(item: Mapping[Any, Any], wanted: str | None, name: str, is_sample: bool) -> Any:
    """Choose the only array, or else the one under a usual key, unless another is both larger and deeper."""
    shapes = {key: shape for key, value in item.items() if (shape := _outline_of_numbers(value))}
    if not is_sample and len({shape[0] for shape in shapes.values()}) == 1:  # in a batch, a vector holds labels
        shapes = {key: shape for key, shape in shapes.items() if len(shape) > 1} or shapes
    if wanted is not None:
        found = [key for key in item if str(key) == wanted]
    elif not shapes:
        raise InputError(f"{name} gives dictionaries that hold no array. Pass a table as a data frame, or by its path.")
    else:
        found = [key for key in shapes if key in _DATA_KEYS] or list(shapes)
        chosen = shapes[found[0]]
        if any(len(shape) > len(chosen) and math.prod(shape) > math.prod(chosen) for shape in shapes.values()):
            found = []
    if len(found) != 1:
        raise InputError(
            f"{name} gives dictionaries, with the keys {', '.join(map(repr, item))}. Name the one that holds the "
            "data: gpu_pca.open_data(data, dataset=KEY)."
        )
    return found[0]


def _outline_of_numbers(value: Any) -> Shape:
    """Return the shape of a value, or of the largest in a dictionary. Texts have none."""
    if isinstance(value, Mapping):
        return max(map(_outline_of_numbers, value.values()), key=math.prod, default=())
    first = value
    while _is_sequence(first) and first:
        first = first[0]
    return () if isinstance(first, str | bytes) else outline(value)


def _check_numbers(value: Any, name: str) -> None:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(value[:4096])):
        raise NotNumbersError(f"{name} gives paths, and not arrays. Pass them as a list, such as sorted(paths).")
    if not is_array(value) and not _is_sequence(value):
        raise NotNumbersError(
            f"{name} gives items of type {type_name(value)}, and not arrays. Have it give arrays, tensors or data "
            "frames, alone or as (x, y). For a file, pass its path."
        )
    if isinstance(value, tuple) and len(value) > 1 and is_scalar(value[0]) and not is_scalar(value[-1]):
        raise NotNumbersError(f"{name} gives tuples that begin with a label. Have it give the data first, or alone.")


def _are_samples(data: Any, values: Any, label: Any, name: str) -> bool:
    """Tell whether the items are samples, and not batches."""
    shape = outline(values)
    is_batched = getattr(data, "batch_sampler", None) is not None
    if len(shape) == 1 and (is_batched or (outline(label)[:1] == shape and len(outline(label)) > 1)):
        raise InputError(
            f"{name} gives batches with one number for each sample, such as its label. Have it give the data first, "
            "or alone."
        )
    if len(shape) == 1 or _is_picture(values):
        return True
    is_unbatched = is_instance(data, "torch.utils.data", "IterableDataset") or (
        is_instance(data, "torch.utils.data", "DataLoader") and not is_batched
    )
    if is_unbatched and label is None:
        raise InputError(
            f"{name} gives arrays that may be samples or batches. For samples, pass DataLoader(dataset, "
            "batch_size=64); for batches, pass iter() of it."
        )
    if not is_unbatched and label is not None and is_scalar(label) and not isinstance(label, str):
        raise InputError(
            f"{name} gives (x, y) with a single y, so x may be a sample or a batch. Have it give x[None] for a "
            "sample, or x alone for a batch."
        )
    return is_unbatched and is_scalar(label)


def _read_whole(part: Source) -> list[tuple[Batch, Shape]]:
    return [(block.read(), shape) for block, shape in part.shaped_blocks(lambda _: part.estimated_rows)]


def pillow_images(data: object) -> Sequence[Any]:
    """Return a Pillow image, or a list that holds only such, as a list. Anything else gives an empty one."""
    images = data if isinstance(data, list | tuple) else [data]
    return images if all(map(_is_picture, images)) else []


def _image_runs(images: Iterator[Any]) -> Iterator[list[Any]]:
    """Gather Pillow images into lists, of which the first settles the channels. Each is copied as it comes."""
    run: list[Any] = []
    pixels = 0
    for image in images:
        if not _is_picture(image):
            raise InputError("The stream gives Pillow images and then other items. Have it give only one kind.")
        run.append(image.copy())
        if (pixels := pixels + _ARRAY_BYTES + image.width * image.height) >= _STACKED_BYTES:
            yield run
            run, pixels = [], 0
    if run:
        yield run


def _stacked(samples: Iterator[Any]) -> Iterator[Any]:
    """Stack runs of samples of one shape and dtype. Each is copied before the next is asked for."""
    arrays = (sample if is_sparse(sample) else as_array(values_of(sample)) for sample in samples)
    for (shape, dtype, gpu), run in groupby(arrays, lambda one: (one.shape, one.dtype, gpu_of(one))):
        count = max(1, _STACKED_BYTES // (_ARRAY_BYTES + math.prod(shape) * dtype.itemsize))
        while copies := [one.toarray().ravel() if is_sparse(one) else one.copy() for one in islice(run, count)]:
            with beside(copies[0]) as xp:
                stack = (np.ma if gpu is None and any(map(np.ma.is_masked, copies)) else xp).stack(copies)
            yield stack
