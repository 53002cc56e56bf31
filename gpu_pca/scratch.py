"""Values that are put aside on disk, because they do not fit in memory or cannot yet be put in order."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Self

import numpy as np

from gpu_pca.arrays import Array, DType
from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.errors import InputError


class NoScratchRoomError(InputError):
    """TMPDIR is full, or cannot be written to."""


class ScratchArray:
    """A vector in a file, which grows at its end. A `Layout` over the file reads it in any shape and order.

    Without a `path` the file has no name, so not even a killed process leaves it behind. It then serves one thread,
    within a `with` block. With a `path`, the file is open only during a call.
    """

    def __init__(self, dtype: DType, path: Path | None = None) -> None:
        self.dtype = dtype
        self.path = path or Path()
        self.shape = (0,)
        with self._writing():
            self._file = None if path else tempfile.TemporaryFile()  # noqa: SIM115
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def append(self, values: Array) -> slice:
        """Add the values in C order, and return where they lie."""
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        start = self.shape[0]
        with self._writing(), self.opened("r+b") as file:
            file.seek(start * self.dtype.itemsize)
            file.write(flat.view(np.uint8).data)
            file.flush()
        self.shape = (start + len(flat),)
        return slice(start, self.shape[0])

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.shape[0])
        values = np.empty(max(0, stop - start), self.dtype)
        with self.opened() as file:
            file.seek(start * self.dtype.itemsize)
            if file.readinto(values.view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
                raise InputError(f"The scratch file {self.path} was changed while the job ran. Run the job again.")
        return values

    @contextmanager
    def opened(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        if self._file:
            yield self._file
        else:
            with self.path.open(mode) as file:
                yield file

    @staticmethod
    @contextmanager
    def _writing() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise no_room(error) from error


def no_room(error: OSError) -> NoScratchRoomError:
    return NoScratchRoomError(
        f"Cannot keep a scratch copy of the rows in {tempfile.gettempdir()}: {error.strerror}. "
        "Set TMPDIR to a folder with more room, or raise the memory limit."
    )
