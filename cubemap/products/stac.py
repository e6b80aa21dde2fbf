"""STAC descriptions of rasters."""

from __future__ import annotations

from typing import Any

from odc.geo.geobox import GeoBox
from odc.geo.geom import Geometry
from shapely.geometry import mapping

PROJECTION = "https://stac-extensions.github.io/projection/v2.0.0/schema.json"


def footprint(outline: Geometry) -> tuple[dict[str, Any], list[float]]:
    """GeoJSON in longitude and latitude, and its bounding box."""
    shape = outline.to_crs("EPSG:4326", resolution=outline.geom.length / 40).geom
    return mapping(shape), list(shape.bounds)


def projection_fields(geobox: GeoBox) -> dict[str, Any]:
    assert geobox.crs is not None
    code = geobox.crs.epsg
    crs = (
        {"proj:code": f"EPSG:{code}"} if code else {"proj:code": None, "proj:wkt2": geobox.crs.wkt}
    )
    return crs | {"proj:shape": list(geobox.shape), "proj:transform": list(geobox.transform[:6])}
