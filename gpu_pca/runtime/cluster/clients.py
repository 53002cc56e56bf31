"""Which cluster a job runs on, if any."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_pca.backends.cuda.driver import card_count
from gpu_pca.cleanup import temporary
from gpu_pca.errors import InputError, require
from gpu_pca.io.source import Source
from gpu_pca.runtime.cluster.inventory import Requirements
from gpu_pca.runtime.progress import Progress
from gpu_pca.sizes import MIB

if TYPE_CHECKING:
    from gpu_pca.runtime.cluster.session import Cluster

CONNECT_SECONDS = 10.0
# Data this small is done with here before a cluster could answer, so an active client is not asked.
TINY_BYTES = MIB
NARROW = 4096


@dataclass(frozen=True)
class LocalWorkers:
    """A cluster to start on this machine, for the length of the job."""

    count: int

    def own_cards(self, source: Source, device: str) -> int:
        """Return how many GPUs the driver can use itself in place of processes, which would send it their sums.

        Several streams of narrow rows are left to processes, which read one each, and whose sums are small.
        """
        are_streams = source.access.sequential and len(source.access.files) > 1
        if device not in ("auto", "cuda") or (are_streams and source.n_features <= NARROW):
            return 0
        return min(self.count, card_count())


def find_client(given: Any, source: Source, device: str) -> Any:
    """Return what names the job's cluster, given the `client` option, or None for threads. False asks for threads."""
    if given is None:
        given = _implied(source, device)
    return None if given is False else given


@contextmanager
def joined_cluster(given: Any, required: Requirements, scratch: Path, progress: Progress) -> Iterator["Cluster"]:
    """Start or join what `find_client` has found. `scratch` is made now, to learn whether the workers see it."""
    with temporary(scratch):
        scratch.mkdir(mode=0o700)
        with _client(given, required.device, scratch) as client:
            from gpu_pca.runtime.cluster.session import Cluster

            with closing(Cluster(client, required, scratch, progress)) as cluster:
                yield cluster


def _client(given: Any, device: str, scratch: Path) -> AbstractContextManager[Any]:
    distributed = require("distributed", "cluster", "Running on a cluster")
    if isinstance(given, LocalWorkers):
        from gpu_pca.runtime.cluster.local import local_client

        return local_client(given.count, device, scratch)
    if isinstance(given, distributed.Client):
        if given.asynchronous or given.status != "running":
            raise InputError(
                f"The client is {'asynchronous' if given.asynchronous else given.status}. Pass a running, blocking "
                "Client or the scheduler's address."
            )
        return nullcontext(given)
    if isinstance(given, str | os.PathLike) or hasattr(given, "scheduler_address"):
        return _connected(distributed, given)
    raise InputError(
        f"client={given!r} is not valid. It must be a distributed.Client, a scheduler's address or a scheduler file."
    )


def _implied(source: Source, device: str) -> Any:
    if "distributed" not in sys.modules:
        return None
    # A GPU that is asked for may be one that only the workers have.
    if _is_tiny(source) and not device.startswith("cuda"):
        return None
    import distributed

    is_lazy = source.access.dask_array is not None
    if is_lazy and (futures := distributed.futures_of(source.access.dask_array)) and futures[0].client:
        return futures[0].client
    # A task that waited for tasks of its own could hold the very thread that they need.
    with suppress(ValueError):
        distributed.get_worker()
        return None
    with suppress(ValueError):
        client = distributed.default_client()
        if not client.asynchronous and (is_lazy or source.access.gpu is None):
            return client
    return None


def _is_tiny(source: Source) -> bool:
    """Return whether the rows are few and quick. Those of a Dask graph, a remote file or photos may take long."""
    is_quick = source.access.in_memory or (
        source.access.identifiable and not source.access.is_remote and not source.schema.is_image
    )
    return is_quick and source.estimated_rows * source.row_bytes * (source.schema.density or 1) <= TINY_BYTES


@contextmanager
def _connected(distributed: Any, given: Any) -> Iterator[Any]:
    where = {"address": given}
    if isinstance(given, os.PathLike) or (isinstance(given, str) and (":" not in given or os.path.isfile(given))):
        where = {"scheduler_file": _awaited(Path(given))}
    try:
        client = distributed.Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, KeyError, TypeError) as error:  # the last is for tls:// without a key
        raise InputError(
            f"Cannot reach a Dask scheduler at {given} ({str(error) or 'timed out'}). Check that it is running, "
            "and give its address, such as tcp://node1:8786, or its scheduler file. For tls://, set Dask's keys."
        ) from error
    try:
        yield client
    finally:
        client.close()


def _awaited(path: Path) -> str:
    """Wait for a scheduler file, which a scheduler that was started just now may not have written yet."""
    deadline = time.monotonic() + CONNECT_SECONDS
    while not path.is_file():
        if time.monotonic() > deadline:
            raise InputError(
                f"There is no scheduler file {path}. Start `dask scheduler --scheduler-file FILE` first, "
                "or give an address with its port, such as tcp://node1:8786."
            )
        time.sleep(0.1)
    return str(path)
