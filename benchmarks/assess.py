"""`cubemap assess` on a large simulated map with 100 zones, beside one plain read of it."""

import tempfile
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import shapely
from affine import Affine

from benchmarks.processes import python
from benchmarks.report import Row, best_of

CRS = "EPSG:32649"
TRANSFORM = Affine(10, 0, 400_000, 0, -10, 2_500_000)
MEMORY_GB = 1
READ_ONCE = """
import sys, rasterio
with rasterio.open(sys.argv[1]) as raster:
    for _, window in raster.block_windows(1):
        raster.read(1, window=window)
"""


def measure(size: int = 20_000) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        command = write_inputs(Path(scratch), size)
        peak_gb = python(*command, memory=True).peak_gb
        ours = best_of(lambda: python(*command))
        peer = best_of(lambda: python("-c", READ_ONCE, Path(scratch, "map.tif")))
    if peak_gb >= MEMORY_GB:
        raise RuntimeError(f"assess took {peak_gb:.2f} GB, and may take {MEMORY_GB}")
    work = f"assess, {size:,} x {size:,} pixels, 100 zones"
    return [Row(work, "one read with rasterio", ours, peer, 1 / 3, f"{peak_gb:.2f} GB at most")]


def write_inputs(folder: Path, size: int) -> list[object]:
    """The arguments of the command that assesses what this writes."""
    rng = np.random.default_rng(0)
    _write_map(folder / "map.tif", size, rng)
    x, y = TRANSFORM @ tuple(rng.uniform(0, size, (2, 5000)))
    points = shapely.points(x, y)
    check = gpd.GeoDataFrame({"crop": rng.integers(0, 8, len(points))}, geometry=points, crs=CRS)
    check.to_file(folder / "check.gpkg")
    extent = shapely.box(*TRANSFORM @ (0, size), *TRANSFORM @ (size, 0))
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(points[:100])))
    cells = shapely.segmentize(shapely.intersection(cells, extent), 50)
    gpd.GeoDataFrame({"name": range(100)}, geometry=cells, crs=CRS).to_file(folder / "zones.gpkg")
    return [
        *("-m", "cubemap", "assess", folder / "map.tif", "--design", "random", "--json"),
        *("--reference", folder / "check.gpkg", "--column", "crop"),
        *("--zones", folder / "zones.gpkg", "--zone-column", "name"),
    ]


def _write_map(path: Path, size: int, rng: np.random.Generator) -> None:
    """Fields of 32 x 32 pixels in eight classes, with 5% of the pixels astray."""
    shape = {"height": size, "width": size, "count": 1, "dtype": "uint8", "nodata": 255}
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate"}
    with rasterio.open(path, "w", crs=CRS, transform=TRANSFORM, **shape, **layout) as raster:
        for _, window in raster.block_windows(1):
            tile = rng.integers(0, 8, (16, 16), np.uint8).repeat(32, axis=0).repeat(32, axis=1)
            astray = rng.integers(0, tile.size, tile.size // 20)
            tile.flat[astray] = rng.integers(0, 8, len(astray))
            raster.write(tile[: window.height, : window.width], 1, window=window)
