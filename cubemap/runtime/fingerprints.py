"""Short digests of all that a result depends on."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from datetime import date
from typing import Any

import numpy as np


def fingerprint(*parts: Any) -> str:
    """A digest of plain values, dates, bytes, arrays, geometries, dataclasses and job sections."""
    return _digest(json.dumps(parts, sort_keys=True, default=_plain).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return _digest(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.dtype.str, value.shape, _digest(value.tobytes())]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "to_json"):
        return value.to_json()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "wkb"):
        return _digest(value.wkb)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    raise TypeError(f"{type(value).__name__} has no fingerprint")
