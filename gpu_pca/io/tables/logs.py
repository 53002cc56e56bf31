"""Folders of Parquet files in which a log says which files count: the others hold rows that were replaced.

A Delta table's log is followed. Other such tables are refused.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.listing import Listing, list_input
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.tables.parquet import open_parquet

_DELTA_LOG = "_delta_log"
_DELTA_ENTRY = re.compile(r"(\d{20})\.(?:json|(checkpoint)(?:\.\d{10}\.(\d{10}))?\.parquet)")
_DELTA_EXPORT = "polars.scan_delta(folder).sink_parquet('rows.parquet')"
# Each with the folder beside the data that holds its log, and the names of the files there.
_OTHER_LOGS = {
    "an Iceberg table": ("metadata", r".*\.metadata\.json(\.gz)?"),
    "a Paimon table": ("snapshot", r"snapshot-\d+"),
    "the output of a Spark stream": ("_spark_metadata", r"\d+(\.compact)?"),
}
# These are known by the names of the data files.
_OTHER_FILES = {
    "a Hudi table": r"[0-9a-f-]{36}(-\d+)?_\d+-\d+-\d+_\d{14,17}\.parquet",
    "a DuckLake table": r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet",
}


def current_files(listings: Sequence[Listing]) -> list[Listing]:
    """Keep the files that their tables' logs still count. A file that is named alone is read whatever a log says."""
    if len(listings) == 1 and listings[0].is_file:
        return list(listings)
    counted: dict[str, set[str] | None] = {}

    def counts(path: Location) -> bool:
        folder = _table_folder(path)
        if kind := next((kind for kind, name in _OTHER_FILES.items() if re.fullmatch(name, path.name)), None):
            raise _refusal(folder, kind)
        if str(folder) not in counted:
            counted[str(folder)] = _counted(folder)
        return (names := counted[str(folder)]) is None or path.name in names

    kept = [
        replace(one, files=[file for file, (path, _) in zip(one.files, one.located(), strict=True) if counts(path)])
        for one in listings
    ]
    if not (kept := [one for one in kept if one.files]):
        raise InputError(f"The table's log counts no file of {listings[0].name}. Name a table that has rows.")
    if old := sum(len(one.files) for one in listings) - sum(len(one.files) for one in kept):
        note = f"Passed over {old:,} of the files, which the table's log does not count."
        kept[0] = replace(kept[0], notes=(*kept[0].notes, note))
    return kept


def _table_folder(path: Location) -> Location:
    """Return the folder above a file's partitions and buckets."""
    below = re.compile(r".*=.*|bucket-\d+|_change_data")
    return next((folder for folder in path.parents if not below.fullmatch(folder.name)), path.parent)


def _counted(folder: Location) -> set[str] | None:
    """Return the names of the files that count, or None if the folder is under no log."""
    # Iceberg's files are in "data", and Delta's may be in folders of two random characters.
    for root in (folder, folder.parent) if folder.name == "data" or len(folder.name) == 2 else (folder,):
        if any(map(_DELTA_ENTRY.fullmatch, entries := _names_in(root / _DELTA_LOG))):
            return _delta_files(root, entries)
        for kind, (log, pattern) in _OTHER_LOGS.items():
            if any(re.fullmatch(pattern, name) for name in _names_in(root / log)):
                raise _refusal(root, kind)
    return None


def _names_in(folder: Location) -> list[str]:
    with suppress(InputError):  # it is not there
        return list_input(folder).files
    return []


def _delta_files(root: Location, entries: list[str]) -> set[str]:
    files: dict[str, Any] = {}
    is_renamed = False
    for action in _delta_actions(root, entries):
        if added := action.get("add"):
            files[unquote(added["path"])] = added.get("deletionVector")
        # A file may be added again, with more rows marked as deleted, before its former self is removed.
        if (gone := action.get("remove")) and files.get(unquote(gone["path"])) == gone.get("deletionVector"):
            files.pop(unquote(gone["path"]), None)
        if about := action.get("metaData"):
            is_renamed = dict(about.get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none"
        if action.get("sidecar"):
            raise _refusal(root, "a Delta table whose checkpoint is kept in other files", _DELTA_EXPORT)
    if is_renamed or any(files.values()) or any(name.startswith("/") or ":/" in name for name in files):
        raise _refusal(root, "a Delta table with deletion vectors, renamed columns or files elsewhere", _DELTA_EXPORT)
    if lost := next((name for name in files if not (root / name).is_file()), None):
        raise InputError(f"The log of {root} counts {lost}, which is not there. Copy the whole table again.")
    return {name.rpartition("/")[2] for name in files}


def _delta_actions(root: Location, entries: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the actions of the last whole checkpoint, and then those of each later commit."""
    found = sorted(filter(None, map(_DELTA_ENTRY.fullmatch, entries)), key=lambda entry: entry[0])
    checkpoints: dict[tuple[int, int], list[str]] = {}  # by version and number of parts
    for entry in (entry for entry in found if entry[2]):
        checkpoints.setdefault((int(entry[1]), int(entry[3] or 1)), []).append(entry[0])
    start = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    commits = [entry for entry in found if not entry[2] and int(entry[1]) > start[0]]
    if any(int(entry[1]) != version for version, entry in enumerate(commits, start[0] + 1)):
        raise _refusal(root, "a Delta table whose log has a gap or an unknown checkpoint", _DELTA_EXPORT)
    for name in checkpoints.get(start, ()):
        with open_parquet(root / _DELTA_LOG / name) as file:
            for rows in file.iter_batches(1024, columns=["add.path", "add.deletionVector", "metaData", "sidecar"]):
                yield from rows.to_pylist()
    for entry in commits:
        with reading(str(path := root / _DELTA_LOG / entry[0])), path.open("rb") as file:
            yield from (json.loads(line) for line in file.read().splitlines() if line.strip())


def _refusal(folder: Location, kind: str, export: str = "") -> InputError:
    return InputError(
        f"{folder} is {kind}, so its files may hold rows that were deleted or replaced. Export its current rows to "
        f"a plain Parquet file with its own tools{export and f', as in {export}'}, and give that file."
    )
