"""Values that are put aside on disk, because they do not fit in memory or cannot yet be put in order."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Self, cast

import numpy as np

from gpu_pca.arrays import Array, DType
from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.errors import InputError


class ScratchArray:
    """A vector in a file, which grows as it is written. A `Layout` over the file reads it in any shape and order.

    Without a `path` the file has no name, so not even a killed process leaves it behind, and it is to be closed.
    With one, the file is open only during a call, since there may be very many.
    """

    def __init__(self, dtype: DType, path: Path | None = None) -> None:
        self.dtype = dtype
        self.path = path or Path()
        self.shape = (0,)
        with writing_scratch():
            self._unnamed = None if path else (tempfile.TemporaryFile(), threading.Lock())  # noqa: SIM115
            if path:
                path.touch(0o600)

    @classmethod
    def lasting(cls, dtype: DType, pieces: Iterable[Array] = ()) -> Self:
        """Make one whose file has a name in TMPDIR, and lasts as long as the object."""
        removal = ExitStack()
        array = cls(dtype, removal.enter_context(temporary(scratch_path())))
        weakref.finalize(array, removal.close)
        for piece in pieces:
            array.append(piece)
        return array

    def close(self) -> None:
        if self._unnamed:
            with suppress(OSError):  # what could not be written has been reported
                self._unnamed[0].close()

    def append(self, values: Array | bytes) -> slice:
        return self.write(self.shape[0], values)

    def write(self, start: int, values: Array | bytes) -> slice:
        """Put the values there in C order, and return where they lie."""
        values = np.frombuffer(values, self.dtype) if isinstance(values, bytes) else values
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        with writing_scratch(), self.opened("r+b") as file:
            file.seek(start * self.dtype.itemsize)
            file.write(flat.view(np.uint8).data)
            file.flush()
            self.shape = (max(self.shape[0], start + len(flat)),)
        return slice(start, start + len(flat))

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.shape[0])
        with self.opened() as file:
            file.seek(start * self.dtype.itemsize)
            return np.fromfile(file, self.dtype, max(0, stop - start))

    @contextmanager
    def opened(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        with self._unnamed[1] if self._unnamed else self.path.open(mode) as file:
            yield self._unnamed[0] if self._unnamed else cast(IO[bytes], file)


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep a scratch copy of the rows in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with more room, or raise the memory limit."
        ) from error
