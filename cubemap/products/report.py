"""report.html: one file that needs no network and runs no script."""

from __future__ import annotations

import base64
import json
import math
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import rasterio

from cubemap import __version__
from cubemap.job.products import AreaUnit
from cubemap.models.bundle import Card
from cubemap.products.areas import PER_HECTARE, region_areas, zone_areas
from cubemap.products.figure import Figure
from cubemap.products.learning import curve_charts, importance_charts, profile_charts
from cubemap.products.pages import render

_LIBRARIES = ("numpy", "rasterio", "scikit-learn", "ray", "zarr")


def report_html(
    summary: dict[str, Any], card: Card, unit: AreaUnit, figure: Figure, picture: bytes
) -> str:
    """`picture` is a PNG of the grid that `figure` describes."""
    areas = region_areas(summary, unit)
    mapped = sum(area.mapped for area in areas.values())
    decimals = max(3 - math.floor(math.log10(mapped or 1)), 0)
    largest_first = sorted(areas, key=lambda name: -(areas[name].estimate or areas[name].mapped))
    return render(
        "report.html",
        summary=summary,
        accuracy=summary.get("accuracy"),
        card=card,
        colours=summary["colours"],
        figure=figure,
        picture=base64.b64encode(picture).decode(),
        unit="km²" if unit == "km2" else unit,
        amount=lambda value: f"{value:,.{decimals}f}",
        areas={name: areas[name] for name in largest_first},
        is_estimated=any(area.estimate is not None for area in areas.values()),
        longest=max(max(a.mapped, a.estimate or 0, a.high or 0) for a in areas.values()) or 1,
        mapped=mapped,
        unmapped=summary["unmapped_ha"] * PER_HECTARE[unit],
        zones=zone_areas(summary, unit),
        profiles=list(profile_charts(card, summary["colours"])),
        importance=importance_charts(card),
        curves=curve_charts(card),
        months=_months(summary),
        inputs=_flattened(summary.get("inputs") or {}),
        parcels=_flattened(summary.get("parcels") or {}),
        versions=_versions(),
        made=f"{datetime.now(UTC):%Y-%m-%d}",
    )


def _months(summary: dict[str, Any]) -> list[str]:
    """Every month of the period, so that one without a pass shows as a gap."""
    if not (period := summary.get("period")):
        return []
    first, last = (
        int(day[:4]) * 12 + int(day[5:7]) - 1 for day in (period["start"], period["end"])
    )
    return [f"{month // 12}-{month % 12 + 1:02}" for month in range(first, last + 1)]


def _flattened(section: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """The values that are set, under keys as `--set` spells them."""
    flat = {}
    for key, value in section.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, float):
            flat[f"{prefix}{key}"] = f"{value:.7g}"
        elif value not in (None, []):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[f"{prefix}{key}"] = text
    return flat


def _versions() -> dict[str, str]:
    own = {"cubemap": __version__, "Python": platform.python_version()}
    return own | {"GDAL": rasterio.__gdal_version__} | {name: version(name) for name in _LIBRARIES}
