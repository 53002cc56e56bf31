"""What runs on a cluster's workers, and what they keep. No task changes its arguments, so Dask may repeat any."""

import copy
import io
import pickle
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle  # type: ignore[import-untyped]
from distributed import get_worker

from gpu_pca.arrays import to_host
from gpu_pca.backends.base import Allowance
from gpu_pca.backends.cpu.native import cpu_backend
from gpu_pca.io.arrays.dask import LazyRows
from gpu_pca.io.cache import GatheredPanel, KeptPanel, Strip, WorkerCache, cut_strip
from gpu_pca.reductions.base import Pass, Reduction, array_bytes, map_arrays
from gpu_pca.runtime.cluster.inventory import Requirements
from gpu_pca.runtime.resources import peak_memory
from gpu_pca.runtime.task import Control, Outcome, Slots, fold_segment

# One for all jobs, since a scheduler never forgets a topic.
TOPIC = "gpu-pca"
REPORT_SECONDS = 2.0

_awaited: "WeakValueDictionary[str, Receipt]" = WeakValueDictionary()


class Receipt:
    """The driver's latest word from one task, by Dask's event stream. No result depends on it."""

    def __init__(self) -> None:
        self.ticket = uuid.uuid4().hex
        self.worker: str | None = None
        self.done = 0  # rows or columns
        self.seconds = 0.0  # these three come at the end
        self.result_bytes = self.peak_memory = 0
        _awaited[self.ticket] = self


def listen(client: Any) -> None:
    client.subscribe_topic(TOPIC, _receive)


def _receive(event: tuple[float, dict[str, Any]]) -> None:
    if receipt := _awaited.get(event[1]["ticket"]):
        vars(receipt).update(event[1])


def sender(ticket: str) -> Callable[..., None]:
    """Return, within a task, a function that sets its receipt's attributes from any thread."""
    worker = get_worker()
    return lambda **fields: worker.log_event(TOPIC, {"ticket": ticket, "worker": worker.address, **fields})


def progress_sender(ticket: str) -> Callable[[int], None]:
    send, done, sent_at = sender(ticket), 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, sent_at
        done += size
        if time.monotonic() - sent_at > REPORT_SECONDS:
            sent_at = time.monotonic()
            send(done=done)

    return advance


_sites: "weakref.WeakValueDictionary[str, Site]" = weakref.WeakValueDictionary()
_finding = threading.Lock()


class Device:
    """A worker's backend under one plan."""

    def __init__(self, plan_number: int, allowance: Allowance, required: Requirements) -> None:
        self.plan_number, stack = plan_number, ExitStack()
        self.backend = required.backend(get_worker().address, allowance.threads)
        stack.enter_context(self.backend.job(allowance))
        weakref.finalize(self, stack.close)
        self.slots = Slots(self.backend)
        self.host = cpu_backend(1) if self.backend.hardware.is_gpu else self.backend  # for merges


class Site:
    """What a process's workers keep for a job between passes: their backends and their scratch folders.

    It is the result of a task, of which only the name travels, and it lives as long as Dask keeps that. So nothing
    stays behind even if the driver is killed.
    """

    def __init__(self, job: str) -> None:
        self.job, self._lock = job, threading.Lock()
        self._devices: dict[str, Device] = {}
        self._folders: dict[str, Path] = {}
        self._caches: dict[tuple[str, str], WorkerCache] = {}
        self._removals: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return site_of, (self.job,)

    def device(self, plan_number: int, allowance: Allowance, required: Requirements) -> Device:
        address = get_worker().address
        with self._lock:
            if address in self._devices and self._devices[address].plan_number < plan_number:
                del self._devices[address]  # its memory is freed before the new plan takes any
            if address not in self._devices:
                self._devices[address] = Device(plan_number, allowance, required)
            return self._devices[address]

    def cache(self, wanted: WorkerCache) -> WorkerCache:
        """Open a cache in Dask's own folder, which the next worker on the host clears if this one is killed."""
        worker = get_worker()
        with self._lock:
            if worker.address not in self._folders:
                folder = self._folders[worker.address] = Path(tempfile.mkdtemp("", "gpu-pca-", worker.local_directory))
                self._removals.append(removal := weakref.finalize(self, _remove, folder))
                removal.atexit = False
            if (worker.address, wanted.name) not in self._caches:
                wanted.open_in(self._folders[worker.address])
                self._caches[worker.address, wanted.name] = wanted
            return self._caches[worker.address, wanted.name]

    def clear(self) -> None:
        """Free everything, since the traceback of a failed task may hold on to the site long after the job."""
        with self._lock:
            while self._removals:
                self._removals.pop()()
            self._devices, self._folders, self._caches = {}, {}, {}


def site_of(job: str) -> Site:
    with _finding:
        return _sites.setdefault(job, Site(job))


def _remove(folder: Path) -> None:
    """Remove it on a thread: Dask lets go of a result on its event loop, which must not wait for a disk."""
    threading.Thread(target=shutil.rmtree, args=(folder, True)).start()


class Parcel(cloudpickle.Pickler):  # type: ignore[misc]
    """A value pickled for a worker, without the parts that only the cluster has, however deep they lie in it."""

    def __init__(self, value: object) -> None:
        self.lazy: list[LazyRows] = []  # Dask is to compute them
        self.panels: list[KeptPanel] = []  # other workers hold their rows
        self.caches: list[WorkerCache] = []
        with io.BytesIO() as stream:
            super().__init__(stream, protocol=5)
            self.dump(value)
            self.pickled = stream.getvalue()

    def persistent_id(self, item: object) -> tuple[Any, ...] | None:
        if isinstance(item, LazyRows):
            if not self.lazy or item is not self.lazy[-1]:
                self.lazy.append(item)
            return "rows", len(self.lazy) - 1
        if isinstance(item, KeptPanel) and item.cache.is_on_workers:
            self.panels.append(item)
            return "panel", item.columns
        if isinstance(item, WorkerCache):
            self.caches.append(item)
            return "cache", pickle.dumps(item)
        return None


def unpacked(pieces: list[bytes], site: Site, inputs: Sequence[Any] = ()) -> Any:
    """Unpickle a parcel on a worker. `inputs` are its lazy rows, or the strips for its panels."""
    return _Unpickler(b"".join(pieces), site, inputs).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, site: Site, inputs: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.site, self.inputs = site, inputs

    def persistent_load(self, left_out: tuple[Any, ...]) -> Any:
        kind, which = left_out
        if kind == "cache":
            return self.site.cache(pickle.loads(which))
        return self.inputs[which] if kind == "rows" else GatheredPanel(self.inputs, which)


_arrived: "weakref.WeakValueDictionary[str, Assignment]" = weakref.WeakValueDictionary()


class Assignment:
    """One pass, as the result of a task. A process holds it once, by however many ways it arrives."""

    def __init__(
        self, work: Pass[Any], plan_number: int, allowance: Allowance, required: Requirements, name: str = ""
    ) -> None:
        self.work, self.plan_number, self.allowance, self.required = work, plan_number, allowance, required
        self.name, self._lock = name or uuid.uuid4().hex, threading.Lock()
        self._on_device: dict[str, Pass[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.work, self.plan_number, self.allowance, self.required, self.name)

    def device(self, site: Site) -> Device:
        return site.device(self.plan_number, self.allowance, self.required)

    def on(self, device: Device) -> Pass[Any]:
        """Return the pass with its arrays on this worker's device."""
        address = get_worker().address
        with self._lock:
            if address not in self._on_device:
                self._on_device[address] = map_arrays(self.work, device.backend.to_device)
            return self._on_device[address]


def _arrive(*fields: Any) -> Assignment:
    assignment = Assignment(*fields)
    return _arrived.setdefault(assignment.name, assignment)


def deliver(pickled: list[bytes]) -> object:
    return pickle.loads(b"".join(pickled))


def relay(value: object) -> object:
    """Return it under a key of its own, so that Dask fetches it from this worker and not from the first."""
    return value


def call(site: Site, ticket: str, pickled: list[bytes], *shared: object) -> Any:
    """Make one of the `Calls` on a worker."""
    result = unpacked(pickled, site)(*shared)
    sender(ticket)(peak_memory=peak_memory())
    return result


def fold(site: Site, ticket: str, assignment: Assignment, pickled_segment: list[bytes], *inputs: Any) -> Outcome:
    """Fold a segment into NumPy arrays. `inputs` are what other tasks computed for this one."""
    try:
        device, control = assignment.device(site), Control(progress_sender(ticket))
        work = assignment.on(device)
        with device.slots.borrow() as backend:
            outcome = fold_segment(work, unpacked(pickled_segment, site, inputs), backend, control)
            with backend.activate():
                results = [map_arrays(result, to_host) for result in outcome.results]
    except MemoryError as error:
        raise MemoryError(str(error)) from None  # the driver may have no CuPy to unpickle its class with
    size = sum(map(array_bytes, results))
    sender(ticket)(seconds=outcome.seconds, result_bytes=size, peak_memory=peak_memory())
    return replace(outcome, results=results)


def merge(site: Site, ticket: str, assignment: Assignment, earlier: Outcome, later: Outcome) -> Outcome:
    work, host = assignment.work, assignment.device(site).host
    assert isinstance(work, Reduction)
    total = None
    with host.activate():
        for part in [*earlier.results, *later.results]:
            # A merge overwrites its first argument.
            total = work.combine(host, total, copy.deepcopy(part) if total is None else part)
    sender(ticket)(peak_memory=peak_memory())
    return earlier.followed_by(later, [] if total is None else [total])


def strip(site: Site, pickled_pieces: bytes, columns: slice) -> Strip:
    return cut_strip(unpacked([pickled_pieces], site), columns)


def assemble(pieces: list[bytes]) -> bytes:
    return b"".join(pieces)
