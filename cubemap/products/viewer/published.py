"""A job's published rasters and parcels, read a piece at a time. Places are in pixels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import rasterio
import shapely
from odc.geo.geobox import GeoBox
from rasterio.io import DatasetReader
from rio_tiler.io import Reader

from cubemap.errors import CubemapError
from cubemap.grid import Grid
from cubemap.job.fields import is_url
from cubemap.products.colours import as_rgb
from cubemap.products.shelf import read_summary
from cubemap.runtime.storage import Folder

TILE = 256
MOST_PARCELS = 5000
CONFIDENCE_RAMP = {0: "#3b0a2a", 40: "#a3236b", 60: "#e8833a", 80: "#f2d98a", 100: "#f6faf4"}

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Published:
    output: Folder
    summary: dict[str, Any]
    grid: Grid

    @classmethod
    def at(cls, output: Folder) -> Published:
        summary = read_summary(output)
        if not summary or "products" not in summary:
            raise CubemapError(
                f"{output} holds no finished map. Give the output folder of a job with a model, "
                "after `cubemap run` has ended."
            )
        for name in ("map.tif", "pixel_map.tif", "confidence.tif"):
            if output.version(name) is None:
                raise CubemapError(f"{output}/{name} is missing. Run the job again to restore it.")
        with _raster(output, "map") as raster:
            geobox = GeoBox(raster.shape, raster.transform, raster.crs.to_wkt())
        return cls(output, summary, Grid(geobox, TILE, geobox.extent.geom))

    @property
    def has_parcels(self) -> bool:
        return "parcels.parquet" in self.summary["products"]

    def tile(self, layer: str, box: Box) -> bytes:
        """A square PNG of `box`, transparent where unmapped."""
        with _raster(self.output, layer) as raster:
            image = Reader(raster.name, dataset=raster).part(
                self._bounds(box), raster.crs, raster.crs, width=TILE, height=TILE
            )
            colours = _confidence_colours() if layer == "confidence" else raster.colormap(1)
        return image.render(colormap=colours)

    def value(self, layer: str, row: int, col: int) -> int | None:
        with _raster(self.output, layer) as raster:
            pixel = raster.read(1, window=((row, row + 1), (col, col + 1)))
            return None if pixel.size == 0 or pixel.item() == raster.nodata else pixel.item()

    def outlines(self, box: Box) -> list[Any] | None:
        """The parcels that may meet `box`, or None if they are too many to draw."""
        found = self._parcels(box, ["geometry"])
        if len(found) > MOST_PARCELS:
            return None
        return list(self.grid.to_pixels(shapely.from_wkb(found["geometry"])))

    def parcel_at(self, col: float, row: float) -> dict[str, Any]:
        """The columns of the smallest parcel that holds the place, if any does."""
        near = self._parcels((col, row, col, row))
        shapes = self.grid.to_pixels(shapely.from_wkb(near["geometry"]))
        holding = np.flatnonzero(shapely.intersects_xy(shapes, col, row))
        smallest = sorted(holding, key=lambda index: shapes[index].area)[:1]
        return near.drop_columns(["geometry", "bbox"]).to_pylist()[smallest[0]] if smallest else {}

    def _parcels(self, box: Box, columns: list[str] | None = None) -> pa.Table:
        """The bounding-box column lets Parquet skip the row groups that lie elsewhere."""
        west, south, east, north = self._bounds(box)
        xmin, ymin, xmax, ymax = (
            pyarrow.dataset.field("bbox", side) for side in ("xmin", "ymin", "xmax", "ymax")
        )
        meets = (xmin <= east) & (xmax >= west) & (ymin <= north) & (ymax >= south)
        path, filesystem = _located(self.output, "parcels.parquet")
        table = pyarrow.dataset.dataset(path, filesystem=filesystem)
        return table.head(MOST_PARCELS + 1, columns, meets, batch_readahead=1)

    def _bounds(self, box: Box) -> Box:
        return self.grid.from_pixels(shapely.box(*box)).bounds


@contextmanager
def _raster(output: Folder, layer: str) -> Iterator[DatasetReader]:
    path, filesystem = _located(output, f"{layer}.tif")
    with rasterio.open(path, opener=filesystem) as raster:
        yield raster


def _located(output: Folder, name: str) -> tuple[str, Any]:
    """Object storage is reached through the library, and so the settings, that wrote to it."""
    if not is_url(str(output)):
        return f"{output}/{name}", None
    from obstore.fsspec import FsspecStore

    scheme, _, path = str(output).partition("://")
    return f"{path}/{name}", FsspecStore(scheme)


def _confidence_colours() -> dict[int, tuple[int, ...]]:
    channels = zip(*map(as_rgb, CONFIDENCE_RAMP.values()), strict=True)
    ramps = [np.interp(range(101), list(CONFIDENCE_RAMP), channel) for channel in channels]
    return {percent: (*(int(ramp[percent]) for ramp in ramps), 255) for percent in range(101)}
