"""Which reader a table's file needs."""

from typing import Literal

from gpu_pca.io.fetch.urls import Location

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def format_of(path: Location) -> Literal["text", "workbook", "parquet"]:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return "parquet"
    return "workbook" if path.suffix.lower() in WORKBOOK_SUFFIXES else "text"
