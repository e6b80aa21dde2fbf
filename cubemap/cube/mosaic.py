"""Several scenes' bands as one array on the grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from odc.geo.geobox import GeoBox
from rasterio.io import DatasetReader

from cubemap.catalog.access import Access, ReadError
from cubemap.catalog.scenes import Asset, Scene
from cubemap.cube.canvas import Canvas
from cubemap.cube.radiometry import Measure, Values, numbers
from cubemap.cube.resampling import FileGrid, Placement, place
from cubemap.errors import CubemapError
from cubemap.sensors import RADAR_MASK
from cubemap.window import Window

MOST_FILE_PIXELS = 6_000_000
"""Read at once. A coarse grid over fine files would otherwise need gigabytes."""

Piece = tuple[Window, Values, Values | None]
"""Where a file's values go, the values, and the parts that `Placement.apply` gives."""


class SceneError(CubemapError):
    """A scene that cannot be read."""

    def __init__(self, scene: str, cause: str) -> None:
        super().__init__(cause)
        self.scene = scene


@dataclass(frozen=True)
class Mosaic:
    """Reads bands onto `grid`. `average` is off for classes, which take the nearest value."""

    grid: GeoBox
    access: Access
    measure: Measure
    average: bool = True

    def read(self, scenes: Sequence[Scene], bands: Sequence[str], window: Window) -> Values:
        """(band, y, x), NaN where no scene has a value. The first scene that has one wins."""
        canvas = Canvas((len(bands), *window.shape))
        for scene in scenes:
            if canvas.is_full:
                break
            for rows, (target, values, parts) in self._pieces(scene, bands, window):
                if RADAR_MASK in scene.assets and RADAR_MASK not in bands:
                    classes = Mosaic(self.grid, self.access, numbers, average=False)
                    values[:, classes.read([scene], [RADAR_MASK], target)[0] != 0] = np.nan
                canvas.add((rows, *target.within(window)), values, parts)
        return canvas.values

    def _pieces(
        self, scene: Scene, bands: Sequence[str], window: Window
    ) -> Iterator[tuple[slice, Piece]]:
        first = 0
        assets = [scene.assets[band] for band in bands]
        for href, group in groupby(assets, lambda asset: asset.href):
            in_file = list(group)
            try:
                pieces = self.access.read(href, partial(self._read_file, scene, in_file, window))
            except ReadError as error:
                raise SceneError(scene.id, str(error)) from None
            yield from ((slice(first, first + len(in_file)), piece) for piece in pieces)
            first += len(in_file)

    def _read_file(
        self, scene: Scene, assets: list[Asset], window: Window, dataset: DatasetReader
    ) -> list[Piece]:
        pieces = []
        file = file_grid(dataset, assets[0].href, scene.crs)
        for placement in _placements(file, self.grid, window):
            values = self.measure(dataset, assets, placement.source)
            pieces.append((placement.target, *placement.apply(values, average=self.average)))
        return pieces


def file_grid(dataset: DatasetReader, href: str, listed_crs: str | None) -> FileGrid:
    """The grid in the file's header, which catalogs sometimes misstate."""
    crs = dataset.crs.to_wkt() if dataset.crs else listed_crs
    if crs is None or dataset.transform.is_identity:
        raise CubemapError(
            f"{href} is not on a map grid: it has no CRS or no geotransform. "
            "Georeference it first; for Sentinel-1, use RTC and not GRD."
        )
    return FileGrid(crs, dataset.transform, dataset.shape)


def _placements(file: FileGrid, grid: GeoBox, window: Window) -> Iterator[Placement]:
    placement = place(file, grid, window)
    if placement is None:
        return
    if placement.source.height * placement.source.width <= MOST_FILE_PIXELS or (
        max(window.shape) <= 32
    ):
        yield placement
        return
    half = 1 << (max(window.shape) - 1).bit_length() - 1
    for square in window.squares(half):
        yield from _placements(file, grid, square & window)
