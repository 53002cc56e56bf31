"""A folder served on loopback, as a web server and as a read-only S3, with the delays and faults of real ones.

python tests/store_server.py FOLDER SECONDS    # prints its address, and delays each request by so long
"""

import gzip
import os
import re
import sys
import threading
import time
from contextlib import contextmanager, suppress
from html import escape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import MappingProxyType
from urllib.parse import parse_qs, urlsplit


def confine_s3(patch, endpoint):
    """With a pytest MonkeyPatch: s3:// goes to `endpoint` with dummy credentials, and nothing looks for real ones."""
    from fsspec.config import conf
    from s3fs import S3FileSystem

    for name in [name for name in os.environ if re.match(r"AWS_|FSSPEC_|(?i:(https?|all)_proxy)", name)]:
        patch.delenv(name)
    for name in list(conf):
        patch.delitem(conf, name)
    settings = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "DUMMYKEY",
        "SECRET_ACCESS_KEY": "DUMMYSECRET",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        patch.setenv(f"AWS_{name}", value)
    S3FileSystem.clear_instance_cache()


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    delay = 0.0
    honours_ranges = True
    status = None  # answers every request with this error
    cuts = 0  # so many more of the long answers stop half way
    signature = None  # must be in the query
    compresses = False  # sends every file with Content-Encoding: gzip
    busy = ()  # so many more requests get these (status, Retry-After) pairs
    redirects = MappingProxyType({})  # from a path to a Location

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *given: _Handler(*given, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.waiting, self.most_waiting, self.sent = threading.Lock(), 0, 0, 0


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *parts):
        pass

    def handle(self):
        with suppress(ConnectionError):  # a client hangs up on a whole file where it asked for a range
            super().handle()

    def do_GET(self):
        server, path, query = self.server, Path(self.translate_path(self.path)), urlsplit(self.path).query
        with server.lock:
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        time.sleep(server.delay)
        with server.lock:
            server.waiting -= 1
            busy, server.busy = server.busy[:1], server.busy[1:]
        if busy:
            self._start(busy[0][0], 0, Retry_After=busy[0][1])
        elif self.path in server.redirects:
            self._start(302, 0, Location=server.redirects[self.path])
        elif server.status or (server.signature and server.signature not in query):
            self.send_error(server.status or 403)
        elif "list-type" in query:
            self._list(path, parse_qs(query))
        elif server.compresses and (file := path / "index.html" if path.is_dir() else path).is_file():
            body = file.read_bytes() if file.suffix == ".gz" else gzip.compress(file.read_bytes(), 1)
            self._start(200, len(body), Content_Encoding="gzip")
            self.wfile.write(body)
        elif path.is_file():
            self._send_file(path)
        elif self.command == "HEAD":
            self._start(404, 0)
        else:
            super().do_GET()

    do_HEAD = do_GET

    def _start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _send_file(self, path):
        server, stat = self.server, path.stat()
        start, stop, version = 0, stat.st_size, f'"{stat.st_mtime_ns}"'
        if server.honours_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            start, stop = int(asked[1]), min(int(asked[2]) + 1, stop)
            self._start(206, stop - start, Content_Range=f"bytes {start}-{stop - 1}/{stat.st_size}", ETag=version)
        else:
            self._start(200, stop, ETag=version)
        if self.command == "HEAD" or start == stop:
            return
        with server.lock:
            if server.cuts and stop - start > 100_000:
                server.cuts, stop, self.close_connection = server.cuts - 1, (start + stop) // 2, True
            server.sent += stop - start
        with path.open("rb") as file:
            self.connection.sendfile(file, start, stop - start)

    def _list(self, bucket, query):
        files = {path.relative_to(bucket).as_posix(): path.stat() for path in bucket.rglob("*") if path.is_file()}
        entries = "".join(
            f'<Contents><Key>{escape(key)}</Key><Size>{stat.st_size}</Size><ETag>"{stat.st_mtime_ns}"</ETag></Contents>'
            for key, stat in sorted(files.items())
            if key.startswith(query.get("prefix", [""])[0])
        )
        body = f"<ListBucketResult><KeyCount>{entries.count('<Key>')}</KeyCount>{entries}</ListBucketResult>".encode()
        self._start(200, len(body))
        self.wfile.write(body)


if __name__ == "__main__":
    with Server(sys.argv[1]) as slow:
        slow.delay = float(sys.argv[2])
        print(slow.url, flush=True)
        slow.serve_forever()
