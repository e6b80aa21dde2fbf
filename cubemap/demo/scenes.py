"""A year of simulated scenes behind a static STAC catalog."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pystac
from numpy.random import Generator

from cubemap.demo.covers import BAND_METRES
from cubemap.demo.imagery import Ground, write_optical, write_radar
from cubemap.products.stac import PROJECTION, footprint, projection_fields
from cubemap.sensors import OPTICAL, RADAR

SIMULATED = "Simulated by cubemap demo. No satellite took it, and the place is imaginary."
MOST_THREADS = 8


@dataclass(frozen=True)
class _Mission:
    collection: str
    days: range
    hour: int
    write: Callable[[Path, Ground, int, Generator], dict[str, Path]]
    properties: dict[str, Any]


_RADAR = _Mission(
    RADAR,
    range(3, 363, 12),
    10,
    write_radar,
    {"sar:polarizations": ["VV", "VH"], "sat:relative_orbit": 157, "sat:orbit_state": "ascending"},
)
_OPTICAL = _Mission(
    OPTICAL, range(2, 365, 15), 3, write_optical, {"s2:processing_baseline": "05.00"}
)


def write_catalog(folder: Path, ground: Ground, *, year: int, seed: int, optical: bool) -> None:
    catalog = pystac.Catalog("simulated-county", SIMULATED)
    for mission in (_RADAR, _OPTICAL) if optical else (_RADAR,):
        catalog.add_child(_collection(folder / mission.collection, mission, ground, year, seed))
    catalog.normalize_and_save(str(folder), pystac.CatalogType.SELF_CONTAINED)


def _collection(
    folder: Path, mission: _Mission, ground: Ground, year: int, seed: int
) -> pystac.Collection:
    def scene(day: int) -> pystac.Item:
        time = datetime(year, 1, 1, mission.hour, 30, tzinfo=UTC) + timedelta(days=day)
        own = folder / f"simulated-{mission.collection}-{time:%Y%m%d}"
        own.mkdir(parents=True)
        files = mission.write(
            own, ground, day, np.random.default_rng([seed, year, mission.hour, day])
        )
        return _item(own.name, time, mission, ground, files)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        items = list(threads.map(scene, mission.days))
    extent = pystac.Extent.from_items(items)
    collection = pystac.Collection(mission.collection, SIMULATED, extent, license="CC0-1.0")
    collection.add_items(items)
    return collection


def _item(
    name: str, time: datetime, mission: _Mission, ground: Ground, files: dict[str, Path]
) -> pystac.Item:
    geometry, bbox = footprint(ground.geobox.extent.geom, str(ground.geobox.crs))
    properties = {"description": SIMULATED, **mission.properties}
    item = pystac.Item(name, geometry, bbox, time, properties, stac_extensions=[PROJECTION])
    for band, file in files.items():
        metres = 10 if mission is _RADAR else BAND_METRES.get(band, 20)
        fields = projection_fields(ground.geobox.zoom_out(metres // 10))
        item.add_asset(
            band,
            pystac.Asset(f"./{file.name}", None, None, pystac.MediaType.COG, ["data"], fields),
        )
    return item
