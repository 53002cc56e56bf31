"""When a fit is saved, what a rerun takes up, and what must be the same for it to do so."""

import hashlib
import json
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import to_host
from gpu_pca.cleanup import SCRATCH_NAME, before_exit, remove_earlier
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location, local
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import leaves
from gpu_pca.reductions.base import Stored, array_bytes, map_arrays
from gpu_pca.runtime.checkpoints import KEPT, AttemptRecord, Folder, SavedPass, Snapshot, pass_record, saved_pass
from gpu_pca.runtime.progress import Progress, format_duration
from gpu_pca.runtime.segments import PassState

# Texts under names that a message can quote, in the sections "options" and "inputs".
Identity = dict[str, dict[str, str]]

_MOST_LISTED = 6


def identify(source: Source, settings: dict[str, Any], sample_weight: Any) -> Identity:
    # Only those that are set, so that a reading option which a later version adds changes nothing.
    settings = settings | {
        name: value for name, value in asdict(source.schema.options).items() if value not in (None, False)
    }
    for name in ("model_dims", "model_features"):  # they follow from the model that is updated
        settings.pop(name, None)
    if source.schema.options.header is False:
        settings["header"] = False
    if source.schema.options.feature_axis == 0:
        settings["feature_axis"] = 0
    if sample_weight is not None:
        weights = np.ascontiguousarray(to_host(sample_weight), np.float64)
        settings["sample_weight"] = _digest(weights.data)
    inputs = {**source.fingerprint(), "the samples": f"{source.dtype}, of shape {source.sample_shape}"}
    if source.schema.feature_names:
        inputs["the names of the columns"] = _digest(json.dumps(source.schema.feature_names).encode())
    for number, part in enumerate(leaves(source.original), 1):
        if part.access.window:
            inputs[f"the array within input {number}"] = part.access.window
    return {"options": {name: str(value) for name, value in settings.items()}, "inputs": inputs}


def _digest(data: bytes | memoryview) -> str:
    return f"SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def differences(then: Identity, now: Identity) -> str:
    """Return what has changed in words, or an empty text."""
    found = []
    for section in ("options", "inputs"):
        old, new = then[section], now[section]
        for name in {**old, **new}:
            if old.get(name) == new.get(name):
                continue
            if section == "options" or (name in old and name in new):
                found.append(f"{name}: was {old.get(name, 'not set')}, is now {new.get(name, 'not set')}")
            else:
                found.append(f"{name}: {'a new input' if name in new else 'no longer an input'}")
    more = f"; and {len(found) - _MOST_LISTED:,} more" if len(found) > _MOST_LISTED else ""
    return "; ".join(found[:_MOST_LISTED]) + more


def check_apart(folder: Path, inputs: Iterable[Location]) -> None:
    """Refuse a checkpoint folder within an input, since the next run would take its files for input."""
    above = {folder.resolve(), *folder.resolve().parents}
    for path in local(inputs):
        if path.is_dir() and path.resolve() in above:
            raise InputError(f"The checkpoint folder {folder} is inside the input {path}. Choose a folder outside it.")


# Of the interval; the rest is left for the tasks in flight.
DUE_SHARE = 0.8
# How long a signal waits for the work in hand to reach a point at which it can be saved.
GRACE_SECONDS = 3.0
# A finished pass is written at once if it took this many times as long as writing it will.
WORK_PER_WRITE = 50
WRITE_RATE, WRITE_LATENCY = 3e8, 0.02


class Journal:
    """Keeps a fit's passes in a folder. Any thread may merge, and another may call `interrupt` meanwhile."""

    def __init__(self, path: Path, every: float, identity: Identity, scratch: Path, progress: Progress) -> None:
        self.folder, self.every, self.progress = Folder(path), every, progress
        # The pass that a checkpoint was taken in, until the solver has asked for it again.
        self.unfinished: SavedPass | None = None
        self.seconds = 0.0  # spent writing
        self._heading: dict[str, Any] = {"identity": identity, "scratch": str(scratch)}
        self._attempt: AttemptRecord | None = None
        self._copy_bytes = 0
        self._lock = threading.RLock()
        # The newest consistent state that is not on disk yet.
        self._unsaved: tuple[AttemptRecord, PassState] | None = None
        self._following: tuple[AttemptRecord, PassState] | None = None
        self._saved_at = time.monotonic()
        self._is_blank = False  # the folder is this job's, and holds no sums
        # A signal has asked for a save; it has been made; there is nothing more to wait for.
        self._urgent = self._served = False
        self._answered = threading.Event()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for a block, and save the work done however the block ends."""
        with self.folder.locked(), before_exit(self.interrupt):
            remove_earlier(Path(self._heading["scratch"]))
            try:
                yield
            except KeyboardInterrupt:
                self.save()
                raise
            except Exception as error:
                with suppress(OSError, MemoryError):  # the first error is the one to report
                    self.save()
                if isinstance(error, InputError) and self._is_blank:  # the corrected job is not to be refused
                    self.folder.clear()
                raise
            finally:
                self._answered.set()

    def recover(self, contents: str | None) -> Path | None:
        """Take up the newest whole checkpoint: a pass as `unfinished`, or a finished fit by returning its file.

        `contents` is a digest of the rows, for a source that its description does not identify.
        """
        self._heading["contents"] = contents
        stage = self._take_up(snapshot) if (snapshot := self._newest()) else "started"
        if stage == "started":
            self.start_afresh()
        return self.folder.model_path if stage == "finished" else None

    def rewind(self) -> None:
        """Save the work done, and take it up as a new run would."""
        self.save()
        self.recover(self._heading["contents"])

    def start_afresh(self) -> None:
        self.folder.clear()
        # An early write shows a folder that cannot be used before any work depends on it.
        self._write({"stage": "started"}, {})
        self._is_blank = True

    def _newest(self) -> Snapshot | None:
        for path in self.folder.files():
            if snapshot := self.folder.read(path):
                return snapshot
            self.progress.warn(f"{path} is damaged, and is passed over for the checkpoint before it, if any.")
            path.unlink()
        return None

    def _take_up(self, snapshot: Snapshot) -> str:
        """Return the stage from which this job goes on."""
        record, contents = snapshot.record, self._heading["contents"]
        stage: str = record["stage"]
        changed = differences(record["identity"], self._heading["identity"])
        # The first format kept no digest. Its sums are taken up with a warning, and its result is not.
        unchecked = contents is not None and record["contents"] is None
        if not changed and contents != record["contents"] and (stage == "finished" or not unchecked):
            changed = "the values of the input, or they cannot be checked" if unchecked else "the values of the input"
        if changed and stage != "finished":
            raise InputError(
                f"The checkpoint in {self.folder.path} belongs to another job. Changed: {changed}. "
                "Restore what changed to resume; or delete the folder, or name another, to start again."
            )
        stale = Path(record["scratch"])
        if re.fullmatch(SCRATCH_NAME, stale.name) and str(stale) != self._heading["scratch"]:
            shutil.rmtree(stale, ignore_errors=True)  # it may lie in another TMPDIR
        if changed:
            self.progress.say(f"The finished fit in {self.folder.path} gives way to this one. Changed: {changed}.")
            return "started"
        if stage == "started":
            self.progress.say(f"Checkpoint {self.folder.path}: resuming pass 1 at row 0")
        elif stage == "pass":
            self.unfinished = saved_pass(record, snapshot.sums)
            if unchecked:
                self.progress.warn(
                    f"The checkpoint in {self.folder.path} is from an earlier gpu-pca, and cannot be checked against "
                    "this input. If its values have changed since, delete the folder and fit again."
                )
        return stage

    def begin(self, attempt: AttemptRecord, copy_bytes: int) -> None:
        """Assign later passes to `attempt`. Sums of up to `copy_bytes` may be copied, to put off writing them."""
        self._attempt, self._copy_bytes = attempt, copy_bytes

    def take_unfinished(self) -> SavedPass | None:
        saved, self.unfinished = self.unfinished, None
        return saved

    @property
    def is_urgent(self) -> bool:
        """Whether the process is about to exit, so that the next merge is its last."""
        return self._urgent

    @property
    def due(self) -> bool:
        """Whether the next merge will be saved."""
        if self._urgent:
            return not self._served
        return time.monotonic() - self._saved_at >= DUE_SHARE * self.every

    @contextmanager
    def following(self, state: PassState) -> Iterator[None]:
        """Follow a pass for its length. Afterwards the solver is free to overwrite the state's arrays."""
        assert self._attempt is not None
        # The skipped files are not copied: they change only together with the state.
        attempt = replace(self._attempt, notes=list(self._attempt.notes), warnings=list(self._attempt.warnings))
        was_complete = state.position.complete
        with self.merging():
            self._following = attempt, state
        yield
        with self._lock:
            state.position = replace(state.position, complete=True)
            self._following = self._unsaved = None
            if not was_complete:
                self._protect(attempt, state)

    def _protect(self, attempt: AttemptRecord, state: PassState) -> None:
        """Write a finished pass, copy it or give it up, since the solver is about to overwrite it."""
        size = array_bytes(state)
        worthwhile = time.monotonic() - self._saved_at > WORK_PER_WRITE * (WRITE_LATENCY + size / WRITE_RATE)
        # A pass without a solver state is a direct solver's, and a long eigen-solve may follow it.
        is_direct = not state.solver_state
        if self.due or worthwhile or (is_direct and size > self._copy_bytes):
            self._unsaved = attempt, state
            self.save()
        elif is_direct:
            self._unsaved = attempt, map_arrays(state, lambda array: array.copy())

    @contextmanager
    def merging(self) -> Iterator[None]:
        """Guard a change of a pass's state, and save it if that is due."""
        with self._lock:
            self._unsaved = None  # an error would leave the total half merged
            yield
            self._unsaved = self._following
            if self.due:
                self.save()

    def save(self) -> None:
        with self._lock:
            if self._unsaved:
                self._write(*pass_record(*self._unsaved))

    def finish(self, write_result: Callable[[Path], None]) -> None:
        """Replace the passes by the result, so that a rerun has nothing left to compute."""
        with self._lock:
            with self._writing():
                write_result(self.folder.model_path)
            self._write({"stage": "finished"}, {}, keep=1)
            self._answered.set()

    def interrupt(self) -> None:
        """Save for a process that is about to exit, and let nothing be merged or written afterwards."""
        self._urgent = True
        if self._following or (self._attempt and not self._unsaved):
            self._answered.wait(GRACE_SECONDS)
        self._lock.acquire()
        if not self._served:
            self.save()

    def _write(self, record: dict[str, Any], sums: dict[str, Stored], keep: int = KEPT) -> None:
        began = time.monotonic()
        with self._writing():
            self.folder.write(Snapshot({**self._heading, **record}, sums), keep)
        self._unsaved, self._saved_at = None, time.monotonic()
        self._is_blank &= record["stage"] != "finished" and not any(sums.values())
        if self._urgent and sums:
            self._served = True
            self._answered.set()
        elif sums and self.every >= 10:
            self.progress.say(f"Checkpoint saved in {format_duration(self._saved_at - began)}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write a checkpoint in {self.folder.path}: {error.strerror or error}. The last good one is "
                "kept: make room, and run the job again to resume from it",
            ) from error
        self.seconds += time.perf_counter() - began
