"""Scoring many files into a folder, with an output for each. A rerun does only what is missing or out of date.

Each finished output has a stamp, which is an empty file in the folder's `.gpu-pca`. Its name has three digests: of
the output's name, of the input's path, and of the model, the options and the versions of both files. On a disk the
stamp is made before the output takes its name, so a kill at any moment leaves no output without one.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from gpu_pca.backends.cuda.driver import card_count
from gpu_pca.cleanup import scratch_path
from gpu_pca.core.features import open_like
from gpu_pca.core.job import MEMORY_SHARE, Job
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.core.transform import open_scoring, write_scores
from gpu_pca.errors import InputError, Message
from gpu_pca.io.fetch.listing import Listing, digest_of_files, suffix_of, version_of
from gpu_pca.io.fetch.streams import COMPRESSIONS
from gpu_pca.io.fetch.urls import Location, Url, as_location, joined, local
from gpu_pca.io.fetch.web import WebStore
from gpu_pca.io.formats import format_of
from gpu_pca.io.opening import listed_inputs
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.outputs.atomic import remove_abandoned, unfinished
from gpu_pca.io.selection import own_output
from gpu_pca.io.tables.columns import EmptyTableError
from gpu_pca.prefetch import prefetch
from gpu_pca.runtime.cluster.clients import joined_cluster
from gpu_pca.runtime.cluster.inventory import Requirements, landmarks
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.resources import available_memory, available_threads
from gpu_pca.sizes import MIB

STAMPS = ".gpu-pca"
# So many failures in a row are taken for a fault of the job, and not of its files.
MOST_FAILURES = 10
MOST_NOTES = 50
# A process scores fewer files at once rather than give each less memory than this.
LEAST_TASK_BYTES = 256 * MIB


class Shard(NamedTuple):
    """One input file, and the name of its output within the folder."""

    listing: Listing
    name: str
    # Once it is found to be due: a digest of the input as it was then, and the stamps of earlier outputs.
    version: str = ""
    outdated: Sequence[str] = ()

    @property
    def input(self) -> Location:
        return as_location(joined(self.listing.root, self.listing.files[0]))

    @property
    def files(self) -> Sequence[str | Url]:
        """The input's files, of which a zarr store has many."""
        path = self.input
        if not self.listing.files[0].endswith("/"):
            return [path if isinstance(path, Url) else str(path)]
        if isinstance(path, Url):
            return [Url(path.store, key) for key in sorted(path.store.under(path.key))]
        return sorted(map(str, path.rglob("*")))

    @property
    def size(self) -> int:
        return sum(as_location(file).stat().st_size for file in self.files)


@dataclass
class Tally:
    """What has become of some shards."""

    written: int = 0
    current: int = 0  # they were up to date already
    empty: int = 0  # tables without rows, which get no output
    failures: list[str] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    filled: int = 0
    dropped: int = 0
    _failures_in_a_row: int = 0

    def add(self, other: "Tally") -> None:
        self.written += other.written
        self.empty += other.empty
        self.failures += other.failures
        self.notes |= other.notes if len(self.notes) < MOST_NOTES else {}
        self.skipped |= other.skipped
        self.filled += other.filled
        self.dropped += other.dropped
        self._failures_in_a_row = self._failures_in_a_row + 1 if other.failures else 0
        if self._failures_in_a_row == MOST_FAILURES:
            raise InputError(f"{MOST_FAILURES} files in a row could not be scored. The last: " + self.failures[-1])


def list_shards(inputs: Sequence[str], reading: dict[str, Any], format: str | None) -> tuple[list[Shard], list[str]]:
    """Return the inputs' files, with notes on what was passed over. `format` is a suffix without its dot."""
    given = ReadOptions().overridden({name: reading.get(name) for name in ("files_from", "exclude_rows", "dataset")})
    listings, left = listed_inputs(inputs, given)
    if left.exclude_rows:
        raise InputError("--exclude-rows cannot say which file a row is in. Leave it out, or write one file of scores.")
    shards = []
    for listing in listings:
        for file in listing.files:
            own = "npy" if suffix_of(file) == ".npy" else "parquet"
            shards.append(Shard(replace(listing, files=[file], notes=()), f"{_stem(file)}.{format or own}"))
    return shards, [note for listing in listings for note in listing.notes]


def _stem(file: str) -> str:
    """Return a name without its format's suffixes. A part that only counts, as in data.0001, stays."""
    path = PurePosixPath(file)
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return str(path if path.suffix[1:2].isdigit() else path.with_suffix(""))


def check_names(shards: Sequence[Shard], folder: Location, model_path: Location) -> None:
    """Refuse outputs that cannot be written, that would be the same file, or that would replace an input."""
    if isinstance(folder, Url) and isinstance(folder.store, WebStore):
        raise InputError(f"A folder cannot be written to the web address {folder}. Use s3://, gs:// or a disk.")
    if isinstance(folder, Path):
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot write in {nearest}. Name a folder that you can write to.")
    first: dict[str, Shard] = {}
    for shard in shards:
        if (other := first.setdefault(shard.name, shard)) is not shard:
            raise InputError(
                f"{other.input} and {shard.input} would both be written to {folder / shard.name}. Rename one, or "
                "score them into two folders. If their folders differ, you can also give one that holds both."
            )
    read = {str(path.resolve()) for path in (model_path, *(shard.input for shard in shards))}
    for shard in shards:
        if str((output := folder / shard.name).resolve()) in read:
            raise InputError(f"{output} is an input of this job, and inputs are never written to. Use another folder.")
        for above in first.keys() & map(str, PurePosixPath(shard.name).parents):
            raise InputError(f"{folder / above} would be both a file and the folder for {shard.input}. Rename one.")


@dataclass(frozen=True)
class ShardJob:
    """How each shard is scored, in the driver or on a worker."""

    model: Model
    reading: dict[str, Any]
    options: Options
    list_column: str | None
    folder: Location
    identity: str  # of the model, and of every option that changes an output
    threads: int = 0  # for each file, if not all

    def run(self, shards: Sequence[Shard], progress: Progress) -> Tally:
        """Score the shards that are not up to date. One that cannot be read does not hold up the others."""
        _prepare(self.folder)
        due = list(self.due(shards))
        tally = Tally(current=len(shards) - len(due))
        progress.say(f"{len(due):,} of {len(shards):,} files are to be scored into {self.folder}")
        if due and self.options.client:
            self._on_cluster(due, tally, progress)
        elif due:
            with progress.stage("scoring files", len(due)) as advance:
                for own in self._here(due):
                    tally.add(own)
                    advance(1)
        if tally.empty:
            tally.notes[f"Passed over {tally.empty:,} of {len(shards):,} files, which have no rows."] = None
        return tally

    def due(self, shards: Sequence[Shard]) -> Iterator[Shard]:
        """Yield each shard whose output is missing or stale."""
        stamps: dict[str, list[str]] = {}
        for stamp in _stamps(self.folder):
            stamps.setdefault(stamp.partition("-")[0], []).append(stamp)
        for shard in shards:
            output = self.folder / shard.name
            own = stamps.get(_digest(shard.name), [])
            found = shard._replace(version=digest_of_files(shard.files), outdated=own)
            exists = output.key in output.store.statuses if isinstance(output, Url) else output.exists()
            stamp = self.stamp(found, output) if exists else ""
            if stamp in own:
                continue
            if exists and own and stamp.split("-")[1] not in (one.split("-")[1] for one in own):
                raise InputError(
                    f"{output} holds the scores of another file than {shard.input}. Use another folder, or delete it."
                )
            if exists and not own and not _is_ours(output):
                raise InputError(f"{output} exists, and gpu-pca did not write it. Move it away, or use another folder.")
            yield found

    def shared_out(self, files: int) -> tuple[int, "ShardJob"]:
        """Return how many files this process is to score at once, and the job with the threads and memory for each."""
        options, threads = self.options, available_threads()
        if options.client or (options.device != "cpu" and (options.device != "auto" or card_count())):
            return 1, self
        memory = options.memory_limit or int(MEMORY_SHARE * available_memory())
        if (tasks := min(threads, files // 2, memory // LEAST_TASK_BYTES)) < 2:
            return 1, self
        return tasks, replace(self, options=replace(options, memory_limit=memory // tasks), threads=threads // tasks)

    def open(self, shard: Shard) -> Job:
        source = open_like(self.model, shard.listing, **self.reading)
        return open_scoring(self.model, source, self.options, Progress(), threads=self.threads)

    def stamp(self, shard: Shard, output: Location) -> str:
        place = _digest(str(shard.input.parent.resolve()), shard.input.name)
        return f"{_digest(shard.name)}-{place}-{_digest(self.identity, shard.version, version_of(output))}"

    def _here(self, due: list[Shard]) -> Iterator[Tally]:
        """Score files side by side. Any that fail are tried again alone, since they may need all the memory."""
        tasks, each = self.shared_out(len(due))
        alone = [] if tasks > 1 else due
        if tasks > 1:
            for shard, own in zip(due, prefetch(partial(_score, job=each), due, tasks), strict=True):
                if own.failures:
                    alone.append(shard)
                else:
                    yield own
        yield from (_score(shard, self) for shard in alone)

    def _on_cluster(self, due: list[Shard], tally: Tally, progress: Progress) -> None:
        """Have each of the workers' threads score a file at a time, so that no scores pass through the driver."""
        options = self.options
        files = landmarks(list(filter(Path.exists, local(shard.input for shard in due))))
        files |= {str(stamps): None for stamps in local([self.folder / STAMPS])}
        required = Requirements(files, options.device, options.device_memory_limit, cpu_seconds=math.inf)
        with joined_cluster(options.client, required, scratch_path(), progress) as cluster:
            from gpu_pca.runtime.cluster.dispatch import Calls

            worker = cluster.inventory
            memory = options.memory_limit or int(MEMORY_SHARE * worker.free_memory)
            tasks = max(1, min(worker.threads, memory // LEAST_TASK_BYTES))
            on_card = worker.hardware.memory // tasks if worker.hardware.memory else options.device_memory_limit
            each = replace(options, client=False, memory_limit=memory // tasks, device_memory_limit=on_card)
            calls = ((partial(_score, shard), 1) for shard in due)
            with progress.stage("scoring files", len(due)) as advance:
                Calls(
                    cluster, calls, tasks, advance, tally.add, shared=replace(self, options=each, threads=1)
                ).complete()


def _score(shard: Shard, job: ShardJob) -> Tally:
    """Write one output and its stamp. Doing that twice, even at the same time, does no harm."""
    try:
        with job.open(shard) as scoring:
            _write_stamped(shard, job, partial(write_scores, scoring, job.model, list_column=job.list_column))
    except EmptyTableError:  # Spark and Dask leave such parts
        if shard.outdated:
            (job.folder / shard.name).unlink(missing_ok=True)
        return Tally(empty=1)
    except InputError as error:
        is_named = shard.listing.files[0].rstrip("/") in str(error)
        return Tally(failures=[Message("" if is_named else f"{shard.input}: ", *error.args)])
    log = scoring.log
    notes = dict.fromkeys(scoring.given_source.schema.notes)
    return Tally(written=1, notes=notes, skipped=log.skipped, filled=log.filled, dropped=log.dropped)


def _write_stamped(shard: Shard, job: ShardJob, write: Callable[[Location], None]) -> None:
    output = job.folder / shard.name
    if isinstance(output, Url):
        write(output)
        output.store.statuses.pop(output.key, None)
        stamp = job.stamp(shard, output)
        (job.folder / STAMPS / stamp).touch()
    else:
        # Unfinished files have a folder of their own, which is quick to search for those of killed runs.
        with unfinished(Path(job.folder, STAMPS, "writing", _digest(shard.name))) as private:
            private.mkdir()
            write(staged := private / f"scores{output.suffix}")
            stamp = job.stamp(shard, staged)
            (job.folder / STAMPS / stamp).touch()
            output.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(output)
    for outdated in set(shard.outdated) - {stamp}:
        (job.folder / STAMPS / outdated).unlink(missing_ok=True)


def _prepare(folder: Location) -> None:
    """Make a folder ready for outputs."""
    if isinstance(folder, Url):
        return folder.store.check_writable((folder / STAMPS).key)
    try:
        (folder / STAMPS / "writing").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Name a folder that you can write to.") from error
    remove_abandoned(folder / STAMPS / "writing")


def _stamps(folder: Location) -> list[str]:
    if isinstance(folder, Url):
        return [key.rpartition("/")[2] for key in folder.store.under(folder.key) if f"{STAMPS}/" in key]
    return os.listdir(folder / STAMPS) if (folder / STAMPS).is_dir() else []


def _is_ours(output: Location) -> bool:
    root = output.parent if isinstance(output, Url) else str(output.parent)
    format = format_of(root, output.name) if output.is_file() else None
    return bool(format and own_output(format, root, output.name))


def job_identity(model_path: Location, settings: dict[str, Any]) -> str:
    """Return a digest of a model file's contents, and of the settings that are given."""
    with model_path.open("rb") as file:
        model = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    return _digest(model, repr(sorted((name, value) for name, value in settings.items() if value is not None)))


def _digest(*texts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(texts))).hexdigest()[:32]
