"""Finding the value behind a sum that is not finite. Passes only watch their sums, which costs nothing."""

import numpy as np

from gpu_pca.arrays import to_host
from gpu_pca.errors import InputError, MissingValueError
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import leaves
from gpu_pca.reductions.base import dense
from gpu_pca.sizes import MIB


def explain_non_finite(source: Source, clean_rows: int, takes_gaps: bool = False) -> InputError:
    """The error that names the first infinity or, unless gaps are taken, NaN. The first `clean_rows` rows have none."""
    if source.access.once:
        found = (
            part.access.once.bad_value if part.access.once else _first_bad_value(part, 0, takes_gaps)
            for part in leaves(source.original)
        )
        bad_value = next(filter(None, found), None)
    else:
        bad_value = _first_bad_value(source, clean_rows, takes_gaps)
    if bad_value and bad_value.startswith("NaN"):
        if not takes_gaps:
            return MissingValueError(f"Input contains {bad_value}. {MissingValueError.REMEDY}")
        bad_value = f"infinity: somewhere in {source.name}"  # a stream notes only its first value that is not finite
    if bad_value:
        return InputError(f"Input contains {bad_value}. PCA needs finite values; drop such rows or correct them.")
    return InputError(
        f"The values of {source.name} are so large that sums of them overflow. Divide the data by a constant."
    )


def _first_bad_value(source: Source, clean_rows: int, takes_gaps: bool) -> str | None:
    start = 0
    for block in source.blocks(max(1, 4 * MIB // source.row_bytes)):
        if source.n_rows is not None and start + block.size <= clean_rows:
            start += block.size
            continue
        values = dense(to_host(block.read().values))
        finite = ~np.isinf(values) if takes_gaps else np.isfinite(values)
        if not finite.all():
            row, column = (int(index) for index in np.unravel_index(finite.argmin(), finite.shape))
            place = block.locate(row) or f"row {start + row} (counting from 0) of {source.name}"
            name = repr(source.schema.feature_names[column]) if source.schema.feature_names else column
            kind = "NaN" if np.isnan(values[row, column]) else "infinity"
            return f"{kind}: {place}, column {name}"
        start += len(values)
    return None
