"""AnnData objects, read as their .h5ad files are."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpu_pca.arrays import DOUBLE
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.h5ad import open_h5ad
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import Window, with_labels

NAME = "the AnnData"


def open_anndata(data: Any, dataset: str | None, open_matrix: Callable[[Any], Source]) -> Source:
    """X, or the matrix that `dataset` names, under the names of its observations and variables."""
    groups = {group: getattr(data, group) for group in ("layers", "obsm", "obsp")}
    shapes = {f"{group}/{key}": one.shape for group, held in groups.items() for key, one in held.items() if key}
    shapes |= {"X": data.shape} if data.isbacked or data.X is not None else {}
    shapes |= {"raw/X": data.raw.shape} if data.raw is not None else {}
    key = choose(
        {key: (shape, DOUBLE) for key, shape in shapes.items()}, dataset or ("X" if "X" in shapes else None), NAME
    )
    group, _, member = key.partition("/")
    owner = data.raw if group == "raw" else data
    if group in groups:
        source = open_matrix(groups[group][member])
    elif not data.isbacked:
        source = open_matrix(owner.X)
    elif data.is_view:
        raise InputError(
            f"{NAME} is a view of a backed one, which can only be read whole. Pass its to_memory(), or write it to a "
            "file of its own with copy(filename=...) and pass that."
        )
    else:
        source = open_h5ad(Path(data.filename).absolute(), NAME, key)
    source.amend(name=f"{NAME}'s {key}")
    if not key.startswith("obs"):
        source.amend(feature_names=tuple(map(str, owner.var_names)))
    columns = {data.obs_names.name or "row": data.obs_names.to_numpy()}
    columns |= {str(title): one.array for title, one in data.obs.items() if one.dtype.name == "category"}
    return with_labels(source, tuple(columns), _texts, per_row=columns)


def _texts(window: Window) -> dict[str, Sequence[str]]:
    # A missing category is NaN, which differs from itself.
    return {title: [str(one) if one == one else "" for one in values] for title, values in window.per_row.items()}
