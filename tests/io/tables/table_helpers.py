import numpy as np

from gpu_pca import open_data
from gpu_pca.io.source import concatenate

NAMES = ("height", "weight", "income")
# Short decimals, so that every way of writing them is exact.
VALUES = np.round(np.random.default_rng(0).normal([2, 0, 30_000], [0.3, 40, 9_000], (12, 3)), 2)
PEOPLE = [f"José {letter}" for letter in "abcdefghijkl"]


def read(*inputs, max_rows=5, **options):
    """The source, and all its rows as one batch."""
    source = open_data(*inputs, **options)
    batches = [block.read() for block in source.blocks(max_rows)]
    assert all(len(batch.values) <= max_rows and batch.values.dtype == source.dtype for batch in batches)
    batch = concatenate(batches)
    assert source.n_rows in (None, len(batch.values))
    assert source.n_features == batch.values.shape[1]
    assert source.label_names == tuple(batch.labels)
    return source, batch


def table(sep=",", number=repr, header=("name", *NAMES), names=PEOPLE, end="\n"):
    rows = [[number(value) for value in row] for row in VALUES.tolist()]
    if names is not None:
        rows = [[name, *row] for name, row in zip(names, rows, strict=True)]
    return "".join(sep.join(row) + end for row in [header] * bool(header) + rows)


def saved(folder, content, name="t.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
