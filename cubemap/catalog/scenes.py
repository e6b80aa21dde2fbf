"""What a search finds: files, the scenes that they belong to, and the passes that those form."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from shapely.geometry.base import BaseGeometry


@dataclass(frozen=True, slots=True, kw_only=True)
class Asset:
    """One band of one file. `href` is never signed.

    `dn_offset` is added to each valid Sentinel-2 number. `nodata` is the catalog's, which holds
    beside the file's own. `version` changes when the file is replaced under the same name.
    """

    href: str
    index: int = 1
    nodata: float | None = None
    dn_offset: int = 0
    version: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Scene:
    """`footprint` is in longitude and latitude, split at the date line. `crs` is as listed."""

    id: str
    footprint: BaseGeometry
    assets: dict[str, Asset]
    crs: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Pass:
    """The scenes of one overflight, or all undated files. Where they overlap, the first wins.

    `time` is in UTC, without a zone, and unique in its source. `orbit` names the radar track.
    """

    time: datetime | None
    orbit: str
    scenes: tuple[Scene, ...]
