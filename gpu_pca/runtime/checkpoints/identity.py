"""What must be the same for a job to go on from a checkpoint."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import to_host
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location, local
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import leaves

# Texts under names that a message can quote, in the sections "options" and "inputs".
Identity = dict[str, dict[str, str]]

_MOST_LISTED = 6


def identify(source: Source, settings: dict[str, Any], sample_weight: Any) -> Identity:
    # Only those that are set, so that a reading option which a later version adds changes nothing.
    settings = settings | {
        name: value for name, value in asdict(source.schema.options).items() if value not in (None, False)
    }
    if source.schema.options.header is False:
        settings["header"] = False
    if source.schema.options.feature_axis == 0:
        settings["feature_axis"] = 0
    if sample_weight is not None:
        weights = np.ascontiguousarray(to_host(sample_weight), np.float64)
        settings["sample_weight"] = _digest(weights.data)
    inputs = {**source.fingerprint(), "the samples": f"{source.dtype}, of shape {source.sample_shape}"}
    if source.schema.feature_names:
        inputs["the names of the columns"] = _digest(json.dumps(source.schema.feature_names).encode())
    for number, part in enumerate(leaves(source.original), 1):
        if part.access.window:
            inputs[f"the array within input {number}"] = part.access.window
    return {"options": {name: str(value) for name, value in settings.items()}, "inputs": inputs}


def _digest(data: bytes | memoryview) -> str:
    return f"SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def differences(then: Identity, now: Identity) -> str:
    """In words; empty if there are none."""
    found = []
    for section in ("options", "inputs"):
        old, new = then[section], now[section]
        for name in {**old, **new}:
            if old.get(name) == new.get(name):
                continue
            if section == "options" or (name in old and name in new):
                found.append(f"{name}: was {old.get(name, 'not set')}, is now {new.get(name, 'not set')}")
            else:
                found.append(f"{name}: {'a new input' if name in new else 'no longer an input'}")
    more = f"; and {len(found) - _MOST_LISTED:,} more" if len(found) > _MOST_LISTED else ""
    return "; ".join(found[:_MOST_LISTED]) + more


def check_apart(folder: Path, inputs: Iterable[Location]) -> None:
    """Its files would be taken for input by the next run."""
    above = {folder.resolve(), *folder.resolve().parents}
    for path in local(inputs):
        if path.is_dir() and path.resolve() in above:
            raise InputError(f"The checkpoint folder {folder} is inside the input {path}. Choose a folder outside it.")
