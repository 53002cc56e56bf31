"""The files of a checkpoint folder: numbered .npz archives of arrays and one JSON record, with no pickle."""

import errno
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.compat import upgraded_checkpoint
from gpu_pca.errors import InputError
from gpu_pca.io.checked_npz import DamagedError, add_array, as_damage, read_arrays, typed, typed_fields
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.reductions.base import Stored
from gpu_pca.runtime.segments import PassState, Position


@dataclass(frozen=True)
class AttemptRecord:
    """What a pass's sums depend on, and what the fit has to report so far."""

    solver: str
    double: bool
    notes: list[str]
    warnings: list[str]
    skipped: dict[str, str]


@dataclass(frozen=True)
class SavedPass:
    """A `PassState` as it was read, on the host. Its total is left in the stored form."""

    attempt: AttemptRecord
    name: str
    passes_before: int
    position: Position
    solver_state: Stored
    total: Stored | None


def pass_record(attempt: AttemptRecord, state: PassState) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Return the JSON record of a pass, and its groups of arrays."""
    position = state.position
    record = {
        "stage": "pass",
        "solver": attempt.solver,
        "double": attempt.double,
        "report": {"notes": attempt.notes, "warnings": attempt.warnings, "skipped": attempt.skipped},
        "pass": {"name": state.name, "passes_before": state.passes_before},
        "position": {"done": position.done, "skipped": position.skipped, "complete": position.complete},
    }
    groups = {"state": state.solver_state}
    return record, groups if state.total is None else {**groups, "total": state.total.stored()}


def checked_record(record: dict[str, Any], groups: dict[str, Stored]) -> dict[str, Any]:
    """Return the record, unless a field is absent or of the wrong type."""
    typed(record["scratch"], str, "scratch")
    typed(record["contents"], str | None, "contents")
    for section in ("options", "inputs"):
        typed(record["identity"][section], dict[str, str], section)
    if record["stage"] == "pass":
        saved_pass(record, groups)
    elif record["stage"] not in ("started", "finished"):
        raise DamagedError("its stage is unknown")
    return record


def saved_pass(record: dict[str, Any], groups: dict[str, Stored]) -> SavedPass:
    attempt = {"solver": record["solver"], "double": record["double"], **record["report"]}
    return SavedPass(
        AttemptRecord(**typed_fields(AttemptRecord, attempt)),
        typed(record["pass"]["name"], str, "name"),
        typed(record["pass"]["passes_before"], int, "passes_before"),
        Position(
            **typed_fields(Position, {name: record["position"][name] for name in ("done", "skipped", "complete")})
        ),
        groups["state"],
        groups.get("total"),
    )


FORMAT_VERSION = 2
KEPT = 2
# A requeued job can start while its earlier run is still being killed.
LOCK_WAIT_SECONDS = 2.0
# What flock answers where a file system has no locks: Lustre mounted without them, or NFS without its lock service.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_NAME = re.compile(r"checkpoint-(\d+)\.npz")


@dataclass(frozen=True)
class Snapshot:
    record: dict[str, Any]
    sums: dict[str, Stored]  # the solver's "state" and the pass's "total"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "checkpoint-model.npz"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The operating system lets go of the lock however the process ends."""
        from filelock import FileLock, Timeout

        # filelock's fallback is a marker file, which outlives a killed job and locks out the run that resumes it.
        lock = FileLock(self.path / "checkpoint.lock", thread_local=False, fallback_to_soft=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(LOCK_WAIT_SECONDS)
        except Timeout:
            raise InputError(
                f"The checkpoint folder {self.path} is in use by another job that is still running. "
                "Wait for it or stop it, or give this job a folder of its own."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise InputError(
                    f"Cannot use {self.path} as a checkpoint folder ({error}). Name a folder that you can write to."
                ) from error
            warnings.warn(
                f"The file system of {self.path} cannot lock files ({error.strerror}). Checkpoints work, but nothing "
                "keeps a second job out of the folder: give each job a folder of its own.",
                RuntimeWarning,
                stacklevel=1,
            )
        try:
            for torn in self.path.glob(".checkpoint-*.part"):
                torn.unlink()
            yield
        finally:
            lock.release()

    def files(self) -> list[Path]:
        """Return the checkpoints, the newest first."""
        return sorted((path for path in self.path.iterdir() if _NAME.fullmatch(path.name)), key=_number, reverse=True)

    def write(self, snapshot: Snapshot, keep: int = KEPT) -> None:
        earlier = self.files()
        number = _number(earlier[0]) + 1 if earlier else 1
        numbers: dict[str, Stored] = {group: {} for group in snapshot.sums}
        with (
            atomic_path(self.path / f"checkpoint-{number:06}.npz") as partial,
            zipfile.ZipFile(partial, "w") as archive,
        ):
            for group, sums in snapshot.sums.items():
                for name, value in sums.items():
                    if getattr(value, "ndim", 0):
                        add_array(archive, f"{group}.{name}", value)
                    else:
                        numbers[group][name] = value.item() if hasattr(value, "item") else value
            members = [name.removesuffix(".npy") for name in archive.namelist()]
            record = {"format_version": FORMAT_VERSION, **snapshot.record, "numbers": numbers, "members": members}
            record["seal"] = _seal(record, archive)
            add_array(archive, "record", np.frombuffer(json.dumps(record).encode(), np.uint8))
        for path in earlier[keep - 1 :]:
            path.unlink()

    def read(self, path: Path) -> Snapshot | None:
        """Return a checkpoint, or None if it is torn or was edited. Every byte is checked against the CRCs."""
        try:
            arrays = read_arrays(path)
            with as_damage(), zipfile.ZipFile(path) as archive:
                record = json.loads(arrays["record"].tobytes())
                if (version := typed(record["format_version"], int, "format_version")) <= FORMAT_VERSION:
                    if "seal" in record and record.pop("seal") != _seal(record, archive):
                        raise DamagedError("it was changed after it was written")
                    sums = typed(record.pop("numbers"), dict[str, dict[str, Any]], "numbers")
                    for member in record.pop("members"):
                        group, _, name = member.partition(".")
                        sums[group][name] = arrays[member]
                    return Snapshot(checked_record(upgraded_checkpoint(record), sums), sums)
        except DamagedError:
            return None
        raise InputError(
            f"{path} has format version {version}, and this gpu-pca reads up to {FORMAT_VERSION}. "
            "Upgrade gpu-pca, or delete the checkpoint folder to start again."
        )

    def clear(self) -> None:
        for path in [*self.files(), self.model_path]:
            path.unlink(missing_ok=True)


def _number(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def _seal(record: dict[str, Any], archive: zipfile.ZipFile) -> int:
    """Tie the record to its arrays, since sums that were changed and saved again would pass their own CRCs."""
    checksums = [archive.getinfo(f"{member}.npy").CRC for member in record["members"]]
    return zlib.crc32(json.dumps([record, checksums]).encode())
