"""One job's use of a client: its workers, which rows they keep, and how tasks are sent to them."""

import time
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
from distributed import KilledWorker

from gpu_pca.arrays import spans
from gpu_pca.errors import InputError, advice
from gpu_pca.io.source import Placement
from gpu_pca.runtime.cluster.inventory import Inventory, Requirements, take_inventory
from gpu_pca.runtime.cluster.worker import Site, deliver, listen, relay, site_of
from gpu_pca.runtime.progress import Progress
from gpu_pca.sizes import MIB


class Home(NamedTuple):
    start: int
    stop: int
    worker: str


class Homes:
    """Ranges that do not overlap, each the work of one earlier task."""

    def __init__(self) -> None:
        self._homes: list[Home] = []

    @property
    def workers(self) -> set[str]:
        return {home.worker for home in self._homes}

    @property
    def stops(self) -> set[int]:
        return {home.stop for home in self._homes}

    def record(self, new: Home) -> None:
        first = bisect_right(self._homes, new.start, key=lambda home: home.stop)
        last = bisect_left(self._homes, new.stop, key=lambda home: home.start)
        replaced = self._homes[first:last]
        before = [home._replace(stop=new.start) for home in replaced[:1] if home.start < new.start]
        after = [home._replace(start=new.stop) for home in replaced[-1:] if home.stop > new.stop]
        self._homes[first:last] = [*before, new, *after]

    def at_or_after(self, position: int) -> Home | None:
        index = bisect_right(self._homes, position, key=lambda home: home.stop)
        return self._homes[index] if index < len(self._homes) else None

    def at(self, position: int) -> Home | None:
        home = self.at_or_after(position)
        return home if home and home.start <= position else None


PIECE_BYTES = 8 * MIB
COUNT_SECONDS = 1.0
CLEARING_SECONDS = 0.5


class Cluster:
    placement: Placement  # of the job's source

    def __init__(self, client: Any, required: Requirements, scratch: Path, progress: Progress) -> None:
        self.client, self.required, self.scratch, self.progress = client, required, scratch, progress
        # For rows on their way to workers, and for those that one task holds.
        self.driver_bytes = self.task_bytes = 0
        self.peak_memory = 0  # the highest of any worker
        self.most_workers = 0
        self.received_bytes = 0  # of the results that the driver has fetched
        self.keeps_rows = False  # workers keep decoded rows, each on its own disk
        self.row_homes = Homes()  # of those rows
        self.plans = 0
        self._name = uuid.uuid4().hex
        self._sites: dict[str | None, Any] = {}
        self._workers: dict[str, int] = {}
        self._counted_at = 0.0
        with self.explaining_failures():
            self.inventory = self._await_workers()
            listen(client)

    @property
    def uses_driver_scratch(self) -> bool:
        """Whether decoded rows go to the driver's scratch, where on one machine any worker can read them."""
        inventory, placement = self.inventory, self.placement
        on_one_machine = inventory.shares_scratch and inventory.neighbours == inventory.workers
        return placement.through_driver or (on_one_machine and not placement.streams)

    def close(self) -> None:
        """Have the workers free their GPUs and scratch. One that is busy does so when Dask drops its site."""
        sites, self._sites = self._sites, {}
        ready = [at for at, site in sites.items() if site.status == "finished" and self.client.status == "running"]
        clearings = [self.submit(Site.clear, sites[at], at=at) for at in ready]
        deadline = time.monotonic() + CLEARING_SECONDS
        while not all(one.done() for one in clearings) and time.monotonic() < deadline:
            time.sleep(0.002)
        for future in (*clearings, *sites.values()):
            future.release()

    def _await_workers(self) -> Inventory:
        while (inventory := take_inventory(self.client, self.required, self.scratch)) is None:
            self.progress.say("Waiting for a worker to join the cluster")
            self.client.submit(int, pure=False).result()  # an adaptive cluster starts none until there is a task
        return inventory

    def can_require(self, files: dict[str, int | None]) -> bool:
        """Return whether every worker sees these files too. If so, those that join later must."""
        required = replace(self.required, files={**self.required.files, **files})
        try:
            with self.explaining_failures():
                take_inventory(self.client, required, self.scratch)
        except InputError:
            return False
        self.required = required
        return True

    def workers(self) -> dict[str, int]:
        """Return the number of threads of each worker."""
        if time.monotonic() - self._counted_at > COUNT_SECONDS:
            had_some, self._workers = bool(self._workers), self.client.nthreads()
            self._counted_at = time.monotonic()
            self.most_workers = max(self.most_workers, len(self._workers))
            if had_some and not self._workers:
                self.progress.say("Every worker has gone. Waiting for one to join the cluster")
            for address in self._workers:
                self.site(address)
        return self._workers

    def site(self, address: str | None) -> Any:
        """Return a worker's site. Each has its own key, since Dask drops spare copies of a key that no task awaits."""
        if address not in self._sites:
            self._sites[address] = self.submit(site_of, self._name, at=address)
        return self._sites[address]

    def submit(self, function: Callable[..., Any], *arguments: Any, at: str | None, priority: int = 0) -> Any:
        """Submit a task to the worker `at`. If that one is lost, Dask runs the task on another."""
        wish = {"workers": [at], "allow_other_workers": True} if at else {}
        key = f"gpu-pca-{function.__name__}-{uuid.uuid4().hex}"
        return self.client.submit(function, *arguments, key=key, priority=priority, **wish)

    def in_pieces(self, pickled: bytes, at: str | None) -> list[Any]:
        """Cut bytes into tasks below Dask's 10 MB. Scattering them would not survive the loss of a worker."""
        *leading, last = (pickled[part] for part in spans(len(pickled), PIECE_BYTES))
        return [*(self.submit(bytes, piece, at=at) for piece in leading), last]

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise ConnectionError(
                f"Workers keep dying under the same task, last {error.last_worker.address}. See their logs; "
                + advice("if they ran out of memory, set a lower {memory_limit}.")
            ) from error
        except Exception as error:
            if not isinstance(error, CancelledError) and self.client.status == "running":
                raise
            raise ConnectionError(
                "The Dask scheduler has gone, or has cancelled the job's tasks. Start it again and rerun the job; "
                "with a checkpoint folder, it resumes."
            ) from error


# Below this, one worker serves all the others sooner than a chain of tasks would.
RELAYED_BYTES = MIB // 4


class Broadcast:
    """Hands a value to every worker. The driver sends one copy, and each worker passes it on to at most two more."""

    def __init__(self, cluster: Cluster, value: object) -> None:
        pickled, first = cloudpickle.dumps(value), next(iter(cluster.workers()), None)
        self.cluster, self.is_relayed = cluster, len(pickled) > RELAYED_BYTES
        self._copies = [cluster.submit(deliver, cluster.in_pieces(pickled, first), at=first)]
        self._numbers = {first: 0}

    def copy_for(self, address: str | None) -> Any:
        if not self.is_relayed or address is None:
            return self._copies[0]
        if address not in self._numbers:
            number = self._numbers[address] = len(self._copies)
            self._copies.append(self.cluster.submit(relay, self._copies[(number - 1) // 2], at=address))
        return self._copies[self._numbers[address]]

    def release(self) -> None:
        for copy in self._copies:
            copy.release()
