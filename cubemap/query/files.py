"""The files that a query writes."""

from pathlib import Path

from cubemap.runtime.storage import Folder


def save(content: bytes, path: str | Path) -> None:
    """Write to a path or a URL, whole or not at all."""
    parent, _, name = Folder.at(path).location.rpartition("/")
    Folder(parent).write(name, content)
