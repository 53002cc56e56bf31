"""Keeping strangers out of the clusters that we start: mutual TLS with a key made for the job, and no HTTP port.

Dask runs code for whoever can connect, and loopback is open to every user of a node.

`python -m gpu_pca.runtime.cluster.security FOLDER` serves job scripts. It makes the folder, writes a new key there, and
prints the settings as environment variables, one on each line.
"""

import sys
from pathlib import Path
from typing import Any

import dask
from distributed import Security

from gpu_pca.errors import require

_PRELOAD = "gpu_pca.runtime.cluster.security"


def private_settings(folder: Path | None = None) -> dict[str, Any]:
    """Return Dask's settings for a cluster with a new key, which stays in memory unless a `folder` is to hold it."""
    require("cryptography", "cluster", "Starting a cluster")
    made = Security.temporary().get_tls_config_for_role("client")  # one self-signed key serves every role
    secrets = {name: made[name] for name in ("cert", "key")}
    if folder:
        folder.mkdir(mode=0o700)
        for name, contents in secrets.items():
            path = folder.absolute() / f"{name}.pem"
            path.touch(mode=0o600, exist_ok=False)
            path.write_text(contents, encoding="ascii")
            secrets[name] = str(path)
    settings: dict[str, Any] = {
        "distributed.comm.default-scheme": "tls",
        "distributed.comm.require-encryption": True,
        "distributed.comm.tls.ca-file": secrets["cert"],
    }
    for role in ("client", "scheduler", "worker"):
        settings |= {f"distributed.comm.tls.{role}.{name}": secret for name, secret in secrets.items()}
    for server in ("scheduler", "worker"):  # a nanny has no HTTP server
        settings[f"distributed.{server}.http.routes"] = []
        settings[f"distributed.{server}.preload"] = [*dask.config.get(f"distributed.{server}.preload"), _PRELOAD]
    return settings


def dask_setup(server: Any) -> None:
    """Close the HTTP port that a scheduler or a worker always opens. Dask calls this while the server starts."""
    server.http_server.stop()


if __name__ == "__main__":
    for key, value in private_settings(Path(sys.argv[1])).items():
        print(f"DASK_{key.upper().replace('.', '__').replace('-', '_')}={value!r}")
