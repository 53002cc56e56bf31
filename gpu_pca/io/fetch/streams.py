"""A file's bytes: as stored, decompressed, or from a zip archive. Every reader opens its files through these."""

import errno
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.listing import is_hidden, suffix_of
from gpu_pca.io.fetch.urls import Location, Url


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into a message that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"{error.filename or name} cannot be opened: {error.strerror or error}. Check that it is there "
            "and that you may read it."
        ) from error
    # Parsers and codecs share no exception class.
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(f"There is no room for a scratch copy of {name}. Set TMPDIR to a larger disk.") from error
        raise InputError(
            f"{name} cannot be read: {str(error) or type(error).__name__}. If it is damaged or cut short, "
            "copy or write it again."
        ) from error


COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}


@contextmanager
def open_bytes(path: str | Location, compression: str | None = None) -> Iterator[IO[bytes]]:
    """Open a file, with one of the values of COMPRESSIONS if it has one. Without that, the stream can seek."""
    with path.open() if isinstance(path, Url) else open(path, "rb") as file:
        if compression == "zip":
            yield _only_member(zipfile.ZipFile(file), path)
        elif compression == "zstd":  # fsspec would need one more package for it
            import pyarrow

            yield pyarrow.CompressedInputStream(file, "zstd")
        else:
            from fsspec.compression import compr

            yield compr[compression](file, mode="rb")


@contextmanager
def open_decompressed(path: str | Location) -> Iterator[IO[bytes]]:
    """Open a file, decompressed as its suffix says. A failure within the block is an InputError that names it."""
    name = str(path)
    with reading(name), open_bytes(path, COMPRESSIONS.get(suffix_of(name))) as stream:
        yield stream


def _only_member(archive: zipfile.ZipFile, path: object) -> IO[bytes]:
    """Open an archive's one file. fsspec would read the first member, and ignore the others."""
    names = [name for name in archive.namelist() if not (name.endswith("/") or is_hidden(name))]
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files, not one table. Unpack it first.")
    return archive.open(names[0])


_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def zip_members(path: str | Location, name: str) -> list[zipfile.ZipInfo]:
    try:
        with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
    except zipfile.BadZipFile as error:
        raise InputError(f"{name} is cut short or is no zip file ({error}). Copy or write it again.") from error
    for member in members:
        if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
            raise InputError(f"{name} is encrypted, or compressed in an unusual way. Unpack it first.")
    return members


def zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & _UTF8_NAME:
        # macOS and Linux write UTF-8 without saying so, which zipfile takes for code page 437.
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def zip_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset)
    lengths: tuple[int, int] = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + sum(lengths)


def zip_span(member: zipfile.ZipInfo) -> tuple[int, int]:
    """Return about where a member's header starts and its data stop. The header may be longer than the index says."""
    header = _LOCAL_HEADER.size + len(member.filename.encode(errors="replace")) + len(member.extra) + 64
    return member.header_offset, member.header_offset + header + member.compress_size


@contextmanager
def open_zip_member(path: str | Location, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """Open a stream that ends at the member's declared size, without reading the archive's whole index again."""
    with open_bytes(path) as file:
        file.seek(zip_offset(file, member))
        yield cast(IO[bytes], zipfile.ZipExtFile(file, "r", member))
