"""What the viewer shows of a clicked pixel."""

from __future__ import annotations

import math
from collections.abc import Iterator

import shapely

from cubemap.cube.encoding import decode
from cubemap.cube.points import read_pixels
from cubemap.cube.series import Series, open_series
from cubemap.errors import CubemapError
from cubemap.lonlat import to_lonlat
from cubemap.products.charts import Drawing, Line, draw_chart
from cubemap.products.learning import band_title
from cubemap.products.pages import render
from cubemap.products.viewer.published import Published

_COLOURS = {"observed": "#9aa6a0", "prepared": "#1e6b45"}


def pixel_html(published: Published, col: float, row: float) -> str:
    grid, names = published.grid, published.summary["classes"]
    if not (0 <= col < grid.window.width and 0 <= row < grid.window.height):
        return "<p>This place lies outside the map.</p>"
    pixel = math.floor(row), math.floor(col)
    final, single, confidence = (
        published.value(layer, *pixel) for layer in ("map", "pixel_map", "confidence")
    )
    try:
        charts, fault = list(_charts(published, *pixel)), None
    except CubemapError as error:
        charts, fault = [], str(error)
    return render(
        "pixel.html",
        place=to_lonlat(grid.from_pixels(shapely.Point(col, row)), grid.crs),
        name=None if final is None else names[final],
        single=None if single is None else names[single],
        confidence=confidence,
        colours=published.summary["colours"],
        parcel=published.parcel_at(col, row) if published.has_parcels else {},
        charts=charts,
        fault=fault,
    )


def _charts(published: Published, row: int, col: int) -> Iterator[Drawing]:
    """For each band, its passes and its prepared series; or the bands of an undated source."""
    for source in published.summary["coverage"]:
        observed = open_series(published.output, "observed", source)
        if observed.grid.geobox.transform != published.grid.geobox.transform:
            raise CubemapError("The cube's grid is no longer the map's. Run the job to its end.")
        if not observed.is_dated:
            names = [band.name for band in observed.bands]
            values = [_line(observed, name, row, col).y[0] for name in names]
            yield draw_chart(source, [Line("observed", _COLOURS["observed"], names, values)])
            continue
        prepared = open_series(published.output, "prepared", source)
        for band in prepared.bands:
            lines = [
                _line(series, band.name, row, col)
                for series in (observed, prepared)
                if band in series.bands
            ]
            yield draw_chart(band_title(source, band.name, band.units), lines)


def _line(series: Series, band: str, row: int, col: int) -> Line:
    values = decode(read_pixels(series, band, [row], [col])[:, 0], series.band(band))
    days = [time.date() for time in series.times]
    return Line(
        series.level, _COLOURS[series.level], days, values.tolist(), series.level == "observed"
    )
