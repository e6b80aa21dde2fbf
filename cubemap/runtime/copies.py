"""Copies of files in a bucket, for libraries that read from a disk."""

from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp

from cubemap.errors import CubemapError
from cubemap.runtime.storage import Folder, storage_faults
from cubemap.urls import is_http

_SIDECARS = (".dbf", ".shx", ".prj", ".cpg", ".dat", ".id", ".map", ".tfw", ".wld")
_APPENDED = (".aux.xml", ".vat.dbf", ".msk")


def on_disk(location: str) -> str:
    """The path of a copy, with its sidecars, of a file in a bucket. Other locations stay.

    A file is fetched once a process, and again if it was replaced.
    """
    if "://" not in location or is_http(location):
        return location
    parent, _, name = location.rpartition("/")
    stem = PurePosixPath(name).stem
    family = {name, *(stem + end for end in _SIDECARS), *(name + end for end in _APPENDED)}
    family = {each.casefold() for each in family}
    with storage_faults():
        found = Folder(parent).files()
        if name not in found:
            raise CubemapError(
                f"{location} does not exist. A relative path starts at the job file."
            )
        versions = tuple(each for each in sorted(found.items()) if each[0].casefold() in family)
        return str(_fetch(Folder(parent), versions) / name)


@cache
def _fetch(folder: Folder, versions: tuple[tuple[str, str | None], ...]) -> Path:
    home = Path(mkdtemp(dir=_scratch().name), str(folder).replace("://", "/"))
    home.mkdir(parents=True)
    for name, _ in versions:
        folder.download(name, home / name)
    return home


@cache
def _scratch() -> TemporaryDirectory[str]:
    """Deleted when the process ends."""
    return TemporaryDirectory(prefix="cubemap-")
