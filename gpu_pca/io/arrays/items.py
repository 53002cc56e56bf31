"""Finding the data in what a stream gives: batches or single samples, alone, beside labels or in dictionaries."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from gpu_pca.arrays import beside, gpu_of, is_instance, is_sparse
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.kinds import NotNumbersError, is_array, is_dataset, is_scalar, items_of, type_name
from gpu_pca.io.arrays.objects import as_array
from gpu_pca.sizes import MIB

# Under which keys libraries put the data, in a batch that also has labels and masks.
_DATA_KEYS = ("pixel_values", "image", "img", "x", "X", "features", "embedding", "embeddings", "data")
# (x, y), or (x, y, weight).
_LONGEST_PAIR = 3
_STACKED_BYTES = MIB
_ARRAY_BYTES = 125  # Python's own, for each array


def batches_of(data: Any, key: str | None, name: str, notes: list[str]) -> Iterator[Any]:
    """Batches, without their labels. The first item settles how all are taken, and may add to `notes`."""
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
        _check_not_collated(data, values, name)

    def pick(item: Any) -> Any:
        for step, length in path:
            if not (step in item if isinstance(item, Mapping) else _is_sequence(item) and len(item) == length):
                raise InputError(f"{name} gives items of several kinds. Have it give all as it gives the first.")
            item = item[step]
        _check_numbers(item, name)
        return item

    picked = map(pick, chain(iter([first]), items))
    del first, values, label
    yield from _stacked(picked) if of_samples else picked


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


def _check_not_collated(data: Any, batch: Any, name: str) -> None:
    """Refuse a list of tensors, unless a loader's batch size shows that each is a sample."""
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
    """Whether it is (x, y), and not a sequence of rows."""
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
    """Whether x is several augmented copies of a batch, as in contrastive learning, and not one item for each y."""
    return not of_samples and _is_sequence(values) and outline(label)[:1] not in ((), (len(values),))


def outline(value: Any) -> tuple[int, ...]:
    """Its shape, as far as first items show it."""
    if _is_sequence(value):
        return (len(value), *outline(value[0])) if value else (0,)
    return (value.height, value.width) if _is_picture(value) else tuple(getattr(value, "shape", ()))


def _is_picture(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def _data_key(item: Mapping[Any, Any], wanted: str | None, name: str, is_sample: bool) -> Any:
    """Choose the only array, or else the one under a usual key, unless another is both larger and deeper."""
    shapes = {key: outline(value) for key, value in item.items() if outline(value) and not _holds_text(value)}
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


def _holds_text(value: Any) -> bool:
    return isinstance(value, str | bytes) or (_is_sequence(value) and bool(value) and _holds_text(value[0]))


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
    """As opposed to batches."""
    if len(outline(values)) == 1 or _is_picture(values):
        return True
    is_unbatched = is_instance(data, "torch.utils.data", "IterableDataset") or (
        is_instance(data, "torch.utils.data", "DataLoader") and data.batch_sampler is None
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


def _stacked(samples: Iterator[Any]) -> Iterator[Any]:
    """Runs of samples of one shape and dtype. Each is copied before the next is asked for."""
    arrays = (sample if is_sparse(sample) else as_array(sample) for sample in samples)
    for (shape, dtype, gpu), run in groupby(arrays, lambda one: (one.shape, one.dtype, gpu_of(one))):
        count = max(1, _STACKED_BYTES // (_ARRAY_BYTES + math.prod(shape) * dtype.itemsize))
        while copies := [one.toarray().ravel() if is_sparse(one) else one.copy() for one in islice(run, count)]:
            with beside(copies[0]) as xp:
                stack = (np.ma if gpu is None and any(map(np.ma.is_masked, copies)) else xp).stack(copies)
            yield stack
