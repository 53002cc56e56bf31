"""Object stores, through fsspec: the few requests that we make, their retries, and their failures in plain words."""

import errno
import os
import re
import secrets
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpu_pca.arrays import is_instance
from gpu_pca.errors import InputError, require

T = TypeVar("T")

MOST_REQUESTS = 64  # in flight, in one process
# Before each new try of a request that may have failed by chance.
PAUSE_SECONDS = (0.1, 0.5, 2.0)
# A server that says when to come back is obeyed so often in a row, and for so long each time.
BUSY_TRIES, MOST_BUSY_SECONDS = 10, 300
CHANGED = "it has changed since it was opened. Run again when it is no longer being written."

# The module that a protocol needs, and the extra that brings it.
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
}
_ACCESS = {
    "s3": "Check the credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY) and what they may do. "
    "For a public bucket, set FSSPEC_S3_ANON=true.",
    "gcs": "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS) and what they may do. "
    "For a public bucket, set FSSPEC_GS_TOKEN=anon.",
    "http": "If the URL is signed, it may have expired or been cut at an & by the shell: get a new one, and quote it.",
}
# What botocore and google-auth raise before any request is made.
_CREDENTIAL_ERRORS = {
    "botocore.exceptions": (
        *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "ProfileNotFound"),
        *("NoAuthTokenError", "TokenRetrievalError", "SSOError"),
    ),
    "google.auth.exceptions": ("DefaultCredentialsError", "RefreshError"),
}
# The fields in which fsspec's file systems say which version of a file they hold.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
_LOGIN = re.compile(r"(?<=://)[^/?#\s]*@")
# In a web address any "?" begins a query. Elsewhere it is a wildcard, unless a parameter follows.
_QUERY = re.compile(r"(https?://[^?#\s]*)[?#]\S*|(://[^?\s]*)\?[\w-]+=\S*", re.IGNORECASE)


class Status(NamedTuple):
    st_size: int
    version: str  # changes when the file is replaced; empty if the store does not say


class StoreError(InputError):
    """A request has failed, which says nothing about the contents of the file."""


class DeniedError(StoreError):
    """A store will not let us do what we asked."""


class Refused(Exception):
    """An answer that asking again would not change. Its text includes the remedy."""


class Busy(Exception):
    """An answer that says how many seconds to wait before asking again."""

    def __init__(self, text: str, seconds: float) -> None:
        super().__init__(text)
        self.seconds = seconds


class Store:
    """One bucket or host, for as long as one input is in use. A key is a path within it, without a leading slash."""

    def __init__(self, protocol: str, host: str) -> None:
        self.protocol, self.host = protocol, host
        self.token = secrets.token_hex(8)
        self.statuses: dict[str, Status] = {}
        self.following: dict[str, str] = {}  # the long file that is read after each
        self.begun: dict[str, Any] = {}  # the first pages of one such file, until it is opened
        self._answers = 0  # requests that have succeeded
        self._not_before = 0.0  # a busy server is sent nothing until then, by time.monotonic

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), self.token, *self._arguments())

    def _arguments(self) -> tuple[str, ...]:
        return self.protocol, self.host

    @property
    def extra(self) -> str | None:
        return _PACKAGES.get(self.protocol, (None, None))[1]

    def name(self, key: str) -> str:
        """Return a key's URL for messages and records, without credentials."""
        return f"{self.protocol}://{self.host}/{key}"

    def address(self, key: str) -> str:
        """Return a key's URL for requests, with any credentials."""
        return self.name(key)

    def settings(self) -> dict[str, Any]:
        """Return what we add to the user's own configuration of fsspec."""
        if self.protocol in _PACKAGES:
            require(*_PACKAGES[self.protocol], f"Using {self.protocol}:// URLs")
        settings: dict[str, Any] = {"use_listings_cache": False}  # a second fit must see the files as they are then
        if self.extra == "s3":
            from fsspec.config import conf

            own = conf.get("s3", {}).get("config_kwargs", {})
            settings["config_kwargs"] = {"max_pool_connections": MOST_REQUESTS, **own}
            settings["local_expiry_check"] = True  # some servers ignore If-Match
        return settings

    @property
    def files(self) -> Any:
        """The file system. fsspec keeps the instances, one for each thread where they cannot be shared."""
        import fsspec  # which a job on local files does without

        try:
            return fsspec.filesystem(self.protocol, **self.settings())
        except ImportError as error:
            raise InputError(f"Using {self.protocol}:// URLs needs another package. {error}") from None

    def status(self, key: str) -> Status | None:
        """Return a file's size and version, or None if the key is that of no file."""
        if key not in self.statuses and (found := self.request(key, lambda: self._status(key))):
            self.statuses[key] = found
        return self.statuses.get(key)

    def _status(self, key: str) -> Status | None:
        try:
            return _status_from(self.files.info(self.address(key)))
        except FileNotFoundError:
            return None

    def read(self, key: str, start: int, stop: int) -> bytes:
        """Return exactly these bytes, which lie within the file."""

        def attempt() -> bytes:
            if len(data := self._read(key, start, stop)) > stop - start:
                raise Refused("the server ignores requests for a range. Download the file, or give its https:// URL.")
            if len(data) < stop - start:
                raise ConnectionError(f"{len(data):,} bytes came where {stop - start:,} were asked for")
            return data

        return self.request(key, attempt)

    def _read(self, key: str, start: int, stop: int) -> bytes:
        if self.extra != "s3" or not (opened := self.statuses.get(key)) or not opened.version:
            return self.files.cat_file(self.address(key), start=start, end=stop)  # type: ignore[no-any-return]
        with self.files.open(self.address(key), size=opened.st_size, cache_type="none") as file:
            # s3fs compares each answer's ETag with this one, which some servers list without its quotes.
            file.details = {"name": key, "size": opened.st_size, "ETag": '"{}"'.format(opened.version.strip('"'))}
            file.seek(start)
            return file.read(stop - start)  # type: ignore[no-any-return]

    def under(self, folder: str) -> list[str]:
        """Return the keys of the files below a prefix, at any depth."""
        return self._keys(self.request(folder, lambda: self.files.find(self.address(f"{folder}/"), detail=True)))

    def matching(self, pattern: str) -> list[str]:
        """Return the keys of the files that a glob matches, or that its matches hold."""
        found = self.request(pattern, lambda: self.files.glob(self.address(pattern), detail=True))
        folders = {self._key(name) for name, info in found.items() if info["type"] == "directory"}
        outermost = [folder for folder in folders if folder.rpartition("/")[0] not in folders]
        return list(dict.fromkeys(self._keys(found) + [key for folder in outermost for key in self.under(folder)]))

    def _keys(self, found: dict[str, dict[str, Any]]) -> list[str]:
        # A web console makes a folder as an empty object whose name ends in a slash.
        statuses = {
            self._key(name): status
            for name, info in found.items()
            if not name.endswith("/") and (status := _status_from(info))
        }
        self.statuses.update(statuses)
        return list(statuses)

    def _key(self, listed: str) -> str:
        """Return the key of a listed name, which may or may not begin with a slash, and with the host."""
        from fsspec.core import strip_protocol

        top = strip_protocol(self.address("")).strip("/")
        return listed.lstrip("/").removeprefix(top).strip("/")

    def upload(self, path: Path, key: str) -> None:
        """Upload a file, which appears whole or not at all."""
        self.request(key, lambda: self._upload(path, key), "written")

    def _upload(self, path: Path, key: str) -> None:
        if self.extra:  # in S3 and GCS, an object is there only once its upload is complete
            self.files.put_file(str(path), self.address(key))
            return
        partial = self.address(_hidden_beside(key))
        self.files.put_file(str(path), partial)
        self.files.mv(partial, self.address(key))

    def check_writable(self, key: str) -> None:
        """Write an empty file beside the key, since no store will say beforehand what it would allow."""
        trial = _hidden_beside(key)
        self.touch(trial, named=key)
        self.remove(trial)

    def touch(self, key: str, named: str = "") -> None:
        """Write an empty file. An error is said to be that of the key `named`, if one is given."""
        self.request(named or key, lambda: self.files.pipe_file(self.address(key), b""), "written")

    def remove(self, key: str) -> None:
        """Remove a file, if that is allowed."""
        try:
            self.request(key, lambda: self.files.rm_file(self.address(key)))
        except InputError:
            return

    def request(self, key: str, send: Callable[[], T], verb: str = "read") -> T:
        """Return what `send` does, trying again after a passing fault and waiting as long as a busy server asks.

        A failure is a StoreError without a cause, since a library's own error may quote a signed URL.
        """
        faults = refusals = 0
        while True:
            answers = self._answers
            if (wait := self._not_before - time.monotonic()) > 0:
                time.sleep(wait)
            try:
                result = send()
            except (InputError, MemoryError):
                raise
            except Busy as busy:
                refusals = 1 if self._answers > answers else refusals + 1  # our other requests may have had their turn
                if refusals < BUSY_TRIES and busy.seconds <= MOST_BUSY_SECONDS:
                    self._not_before = max(self._not_before, time.monotonic() + max(busy.seconds, PAUSE_SECONDS[0]))
                    continue
                failure = StoreError
                reason = f"the server answers {busy}, and asks for {busy.seconds:,.0f} s of quiet. Run it again later."
            except Exception as error:  # the stores' libraries share no exception class
                lasting = self._lasting_reason(error, verb)
                if lasting is None and faults < len(PAUSE_SECONDS):
                    time.sleep(PAUSE_SECONDS[faults])
                    faults += 1
                    continue
                failure = DeniedError if isinstance(error, PermissionError) else StoreError
                reason = lasting or (
                    f"{_text_of(error)}, in each of {faults + 1} tries. "
                    "Check the address, the network and the server, and run it again."
                )
            else:
                self._answers += 1
                return result
            raise failure(f"{self.name(key)} cannot be {verb}: {reason}")

    def _lasting_reason(self, error: Exception, verb: str) -> str | None:
        """Return the cause and the remedy of a failure, or None for what may be a passing fault."""
        lacks_credentials = any(
            is_instance(error, module, name) for module, names in _CREDENTIAL_ERRORS.items() for name in names
        )
        # gcsfs has a class of its own for 401, but only the text of a plain OSError for 403.
        is_denied = getattr(error, "code", None) == 401 or str(error).startswith("Forbidden")
        if isinstance(error, PermissionError) or lacks_credentials or is_denied:
            remedy = _ACCESS.get(self.extra or "", "Check the credentials in fsspec's configuration.")
            return f"access is denied ({_text_of(error)}). {remedy}"
        if isinstance(error, FileNotFoundError):
            return f"{'it' if verb == 'read' else 'its bucket or folder'} does not exist. Check the URL."
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return "there is no room for a copy of it. Set TMPDIR to a larger disk."
        if is_instance(error, "s3fs.utils", "FileExpired"):
            return CHANGED
        if isinstance(error, Refused):
            return str(error)
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            return f"{_text_of(error)}. Check the URL, and fsspec's configuration."
        return None


@lru_cache(maxsize=256)
def _restored(kind: type[Store], token: str, *arguments: str) -> Store:
    """Unpickle a store once, so that the tasks of a job on one worker share what has been fetched."""
    return kind(*arguments)


def _status_from(info: dict[str, Any]) -> Status | None:
    if info["type"] != "file":
        return None
    return Status(int(info["size"]), next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), ""))


def _hidden_beside(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return f"{folder}{slash}.{name[:50]}.{os.getpid()}-{secrets.token_hex(4)}.part"


def redacted(text: str) -> str:
    """Return the text with the user, password and query of each URL in it left out."""
    return _QUERY.sub(lambda found: found[1] or found[2], _LOGIN.sub("", text))


def _text_of(error: Exception) -> str:
    return redacted(str(error))[:300].rstrip(". ") or type(error).__name__
