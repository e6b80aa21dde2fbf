"""Folders on a disk or in object storage, behind one interface."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, from_url

from cubemap.errors import CubemapError
from cubemap.urls import scrubbed

STORAGE_ERRORS = (OSError, BaseError)
_PATIENCE: Any = {"max_retries": 20, "retry_timeout": timedelta(minutes=3)}


@dataclass(frozen=True, slots=True)
class Folder:
    """An absolute path or a URL. A reader sees each file whole or not at all."""

    location: str

    @classmethod
    def at(cls, location: str | Path) -> Folder:
        if "://" in str(location):
            return cls(str(location).rstrip("/"))
        return cls(str(Path(location).expanduser().absolute()))

    def __truediv__(self, name: str) -> Folder:
        return Folder(f"{self.location}/{name}")

    def __str__(self) -> str:
        return self.location

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        store, key = self._object(name)
        try:
            return bytes(obstore.get(store, key).bytes())
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes | Path) -> None:
        """Store bytes, or a copy of a local file."""
        obstore.put(*self._object(name), content)

    def read_json(self, name: str) -> Any:
        content = self.read(name)
        return None if content is None else json.loads(content)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, _as_json(value))

    def create_json(self, name: str, value: Any) -> bool:
        """Store a file unless it exists. Of writers that race, exactly one gets True."""
        try:
            obstore.put(*self._object(name), _as_json(value), mode="create")
        except AlreadyExistsError:
            return False
        return True

    def version(self, name: str) -> str | None:
        """Text that changes when a file is replaced, or None if there is no such file."""
        try:
            return obstore.head(*self._object(name))["e_tag"]
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        """The files below this folder, at any depth."""
        store, prefix = self._object("")
        found = obstore.list(store, prefix, chunk_size=10_000)
        return sorted(file["path"][len(prefix) :] for page in found for file in page)

    def delete(self, name: str) -> None:
        if self.version(name) is not None:
            obstore.delete(*self._object(name))

    def clear(self) -> None:
        """Delete every file below this folder."""
        if "://" in self.location:
            store, prefix = self._object("")
            obstore.delete(store, [prefix + name for name in self.names()])
        elif Path(self.location).exists():
            shutil.rmtree(self.location)  # zarr would take an empty folder for a broken array.

    def zarr_store(self) -> Any:
        """A store rooted here, so that zarr writes nothing in the folders above."""
        from zarr.storage import ObjectStore

        if "://" in self.location:
            return ObjectStore(_remote_store(self.location))
        return ObjectStore(LocalStore(self.location, mkdir=True))

    def _object(self, name: str) -> tuple[Any, str]:
        scheme, is_url, rest = self.location.partition("://")
        bucket, _, prefix = (rest if is_url else self.location).partition("/")
        return _store(f"{scheme}://{bucket}" if is_url else None), f"{prefix}/{name}".lstrip("/")


@lru_cache
def _store(bucket: str | None) -> Any:
    return LocalStore() if bucket is None else _remote_store(bucket)


@lru_cache
def _remote_store(url: str) -> Any:
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
    is_plain_http = url.startswith("http://") or endpoint.startswith("http://")
    return from_url(url, client_options={"allow_http": is_plain_http}, retry_config=_PATIENCE)


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False).encode()


def storage_fault(error: BaseException) -> str:
    """What to tell the user of one of `STORAGE_ERRORS`."""
    cause = scrubbed(str(error).partition("\n")[0]).rstrip(".")
    if "space" in cause or "quota" in cause:
        return f"The disk is full: {cause}. Free some space, or move the output."
    return f"Storage failed: {cause}. Check that it is there and that you may write to it."


@contextmanager
def storage_faults() -> Iterator[None]:
    try:
        yield
    except STORAGE_ERRORS as error:
        raise CubemapError(storage_fault(error)) from None


def check_format(what: str, stored: int, known: int) -> None:
    """Refuse a stored format that is newer than this release."""
    if stored > known:
        raise CubemapError(
            f"{what} has format version {stored}, and this cubemap reads up to {known}. "
            "Upgrade cubemap."
        )
