"""What a process that exits in mid-job must still do: save checkpoints, stop workers, remove temporary files."""

import hashlib
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

SCRATCH_NAME = r"gpu-pca-[0-9a-f]{16}"

_paths: set[Path] = set()
_duties: list[Callable[[], None]] = []


def scratch_path(checkpoint: str | PathLike[str] | None = None) -> Path:
    """Return an unused name in TMPDIR. The names for one `checkpoint` folder differ only in their last eight digits."""
    family = hashlib.sha256(bytes(Path(checkpoint).resolve())).hexdigest()[:8] if checkpoint else secrets.token_hex(4)
    return Path(tempfile.gettempdir(), f"gpu-pca-{family}{secrets.token_hex(4)}")


def remove_earlier(scratch: Path) -> None:
    """Remove what killed runs with the same checkpoint folder have left. The caller holds that folder's lock."""
    for path in scratch.parent.glob(f"{scratch.name[:-8]}*"):
        if path != scratch:
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    _paths.add(path)
    try:
        yield path
    finally:
        remove(path)
        _paths.discard(path)


@contextmanager
def before_exit(duty: Callable[[], None]) -> Iterator[None]:
    _duties.append(duty)
    try:
        yield
    finally:
        _duties.remove(duty)


def wind_up() -> None:
    """Do every duty, the latest first, and remove every path. An error is raised once the rest is done."""
    with ExitStack() as steps:
        steps.callback(_remove_all)
        for duty in list(_duties):
            steps.callback(duty)


def _remove_all() -> None:
    for path in list(_paths):
        remove(path)


def remove(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # Under another name, tasks that are still running cannot add to it.
    with suppress(OSError):
        path = path.rename(path.with_name(f"{path.name}.gone"))
    shutil.rmtree(path, ignore_errors=True)
