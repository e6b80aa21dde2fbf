"""Find users' raster files."""

import glob
from collections.abc import Iterable
from pathlib import Path

from cubemap.errors import CubemapError
from cubemap.job.fields import is_url

_WORLD_FILES = (".wld", ".tfw", ".tifw", ".tiffw", ".jgw", ".jpgw", ".jpw", ".pgw", ".pngw", ".j2w")
_SIDECARS = (
    *_WORLD_FILES,
    *(".aux", ".xml", ".ovr", ".rrd", ".msk", ".prj", ".hdr", ".vat.dbf", ".cpg", ".qml", ".clr"),
    *(".txt", ".md", ".json", "thumbs.db", "desktop.ini"),
)


def find_files(patterns: str | Iterable[str]) -> list[str]:
    """The files that paths, URLs or patterns name, sorted and without sidecar files."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return sorted({path for pattern in patterns for path in _matches(pattern)})


def _matches(pattern: str) -> list[str]:
    if is_url(pattern) or Path(pattern).is_file():
        return [pattern]
    # A folder that exists is meant literally, even one called "flight [2]".
    folder = next((p for p in (Path(pattern), *Path(pattern).parents) if p.is_dir()), Path())
    rest = "*" if folder == Path(pattern) else str(Path(pattern).relative_to(folder))
    found = (folder / name for name in glob.glob(rest, root_dir=folder, recursive=True))  # noqa: PTH207
    files = [str(p) for p in found if p.is_file() and not p.name.lower().endswith(_SIDECARS)]
    if not files:
        raise CubemapError(
            f"No raster file matches {pattern}. Check the path: a relative one starts at the "
            "job file."
        )
    return files
