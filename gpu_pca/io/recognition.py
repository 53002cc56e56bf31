"""Telling the files that gpu-pca wrote from data. A file that cannot be read is not ours: its reader says why."""

import json
import re
import zipfile
from contextlib import suppress

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.streams import open_bytes, open_decompressed
from gpu_pca.io.fetch.urls import Location

MODEL, CHECKPOINT, ROWS = "a model", "a checkpoint", "scores or reconstructed rows"

IMAGE_MARK = "gpu-pca reconstruct"  # the Software tag of a PNG or a TIFF
PARQUET_MARK = {b"written_by": b"gpu-pca"}
PARQUET_LABELS = b"label_columns"  # their names as JSON, so that an id is not read back as a feature
PARQUET_MODEL = b"model"  # in a file of scores, the model's `signature` as JSON
# An .npy header has no room for a name, so ours has its padding inside the braces, and NumPy's after them.
_NPY_MARK = re.compile(rb"\x93NUMPY.{4}\{[^\n]*,  +\}\n", re.DOTALL)
# Nor has a CSV, and reconstructed rows have the header of their input. Their first row ends in a number whose
# exponent has four digits, which is the same number to any reader.
_CSV_MARK = re.compile(rb"\de[-+]0\d{3}\n\Z")
_DIAGNOSTICS = ("t2,q,cos2,outlier\n", "t2,q,cos2,outlier,anomaly,reason\n")
_LINE_BYTES = 16 << 20
# The start of a text that a spreadsheet would evaluate, for Python's engine and for Arrow's.
FORMULA = "^(?:[\t\r]|[\\s\xa0\u3000]*[-+=@－＋＝＠])"


def unguarded(text: str) -> str:
    """Return a text without the apostrophe that keeps a spreadsheet from running it."""
    return text[1:] if text.startswith("'") and re.match(FORMULA, text[1:]) else text


def marked_npy_header(header: bytes) -> bytes:
    """Return NumPy's header with our mark. It has the same length and the same meaning."""
    return header.rstrip(b" \n").removesuffix(b"}").ljust(len(header) - 2) + b"}\n"


def marked_csv_line(line: str) -> str:
    """Return a line that ends in a number, with our mark."""
    return re.sub(r"(?<=\d)(?:e([-+]\d+))?\n\Z", lambda end: f"e{int(end[1] or 0):+05}\n", line)


def in_image(path: str | Location) -> str | None:
    with suppress(OSError), open_bytes(path) as file:
        if IMAGE_MARK.encode() in file.read(4096):
            return ROWS
    return None


def in_npy(path: str | Location) -> str | None:
    with suppress(OSError), open_bytes(path) as file:
        if _NPY_MARK.match(file.read(1024)):
            return ROWS
    return None


def in_npz(path: str | Location) -> str | None:
    with suppress(InputError), open_decompressed(path) as file, zipfile.ZipFile(file) as archive:
        names = set(archive.namelist())
        if {"meta.npy", "components.npy", "explained_variance.npy"} <= names:
            return MODEL
        if "record.npy" in names and b'{"format_version": ' in archive.open("record.npy").read(1024):
            return CHECKPOINT
    return None


def in_csv(path: str | Location) -> str | None:
    with suppress(OSError), open_bytes(path) as file:
        header = file.readline(_LINE_BYTES).decode(errors="replace")
        is_results = header.endswith(_DIAGNOSTICS) or _ends_in_scores(header.removesuffix("\n").split(","))
        if is_results or _CSV_MARK.search(file.readline(_LINE_BYTES)):
            return ROWS
    return None


def in_parquet(path: str | Location) -> str | None:
    with suppress(InputError), open_decompressed(path) as file:
        from pyarrow.parquet import read_schema

        schema = read_schema(file)
        if PARQUET_MARK.items() <= (schema.metadata or {}).items() or _ends_in_scores(schema.names):
            return ROWS
    return None


def list_column_of(path: Location) -> tuple[str] | None:
    """Return the name of the one column of scores, in a file that was written so."""
    if path.suffix.lower() != ".parquet" or not path.is_file():
        return None
    from pyarrow import parquet, types

    with open_decompressed(path) as file:
        schema = parquet.read_schema(file)
    return (schema.names[-1],) if types.is_fixed_size_list(schema.types[-1]) else None


def model_behind(path: Location) -> list[float] | None:
    """Return the signature of the model that wrote these scores, if the file says."""
    if path.suffix.lower() != ".parquet":
        return None
    from pyarrow.parquet import read_schema

    with open_decompressed(path) as file:
        signature: list[float] | None = json.loads((read_schema(file).metadata or {}).get(PARQUET_MODEL, "null"))
    return signature


def is_report(path: str | Location) -> bool:
    with open_bytes(path) as file:
        return b"<title>PCA of " in file.read(1024)


def _ends_in_scores(names: list[str]) -> bool:
    scores = names[names.index("PC1") :] if "PC1" in names else []
    return bool(scores) and scores == [f"PC{number}" for number in range(1, len(scores) + 1)]
