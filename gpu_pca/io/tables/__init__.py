"""Tables: delimited text, workbooks, Parquet and data frames. Readers are imported when they are needed."""

from typing import Any

from gpu_pca.arrays import is_instance
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Source


def is_frame(data: object) -> bool:
    return _is_arrow(data) or any(is_instance(data, name, "DataFrame") for name in ("pandas", "dask.dataframe"))


def open_frame(data: Any, options: ReadOptions) -> Source:
    if _is_arrow(data):
        from gpu_pca.io.tables.arrow import ArrowSource, with_any_lengths

        return with_any_lengths(ArrowSource(data, options))
    from gpu_pca.io.tables.frames import DaskFrameSource, FrameSource

    kind = FrameSource if is_instance(data, "pandas", "DataFrame") else DaskFrameSource
    return kind(data, options)


def _is_arrow(data: object) -> bool:
    kinds = (("pyarrow", "Table"), ("pyarrow", "RecordBatch"), ("polars", "DataFrame"))
    return any(is_instance(data, *kind) for kind in kinds)
