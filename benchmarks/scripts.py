"""What a user would write in place of each command: python -m benchmarks.scripts NAME ARGUMENTS.

Each imports only what it needs, and holds whole rasters in memory, which is quickest.
"""

import sys
from pathlib import Path


def plan(catalog):
    import odc.stac
    import pystac

    items = list(pystac.Catalog.from_file(catalog).get_items(recursive=True))
    cube = odc.stac.load(items, chunks={})
    print(cube.time.dt.month.to_series().value_counts(), cube.nbytes)


def extract(output, places, table):
    import geopandas
    import xarray as xr

    points = geopandas.read_file(places).geometry
    cube = xr.open_zarr(f"{output}/cube.zarr", "prepared/s1", chunks=None, consolidated=False)
    where = {axis: xr.DataArray(getattr(points, axis).to_numpy(), dims="point") for axis in "xy"}
    cube.sel(where, method="nearest").to_dataframe().to_parquet(table)


def assess(path, reference, zones):
    """Plain accuracies and mapped areas: no ready-made Python tool gives the intervals."""
    import geopandas
    import numpy as np
    import pandas as pd
    import rasterio
    from rasterio.features import rasterize

    units, shapes = geopandas.read_file(reference), geopandas.read_file(zones).geometry
    with rasterio.open(path) as raster:
        classes, transform = raster.read(1), raster.transform
    places = rasterio.transform.rowcol(transform, units.geometry.x, units.geometry.y)
    zone = rasterize(zip(shapes, shapes.index, strict=True), classes.shape, transform=transform)
    return pd.crosstab(classes[places], units["crop"]), np.bincount((zone * 256 + classes).ravel())


def sample(path, table):
    import geopandas
    import numpy as np
    import rasterio

    with rasterio.open(path) as raster:
        classes, random = raster.read(1), np.random.default_rng(0)
        present = np.flatnonzero(np.bincount(classes.ravel()))
        drawn = [random.choice(np.flatnonzero(classes == each), 100) for each in present]
        x, y = raster.xy(*np.divmod(np.concatenate(drawn), raster.width))
        geopandas.GeoSeries.from_xy(x, y, crs=raster.crs).to_file(table)


def change(before, after, output):
    import numpy as np
    import rasterio

    with rasterio.open(before) as first, rasterio.open(after) as second:
        pairs = first.read(1) * 16 + second.read(1)
        with rasterio.open(output, "w", **first.meta | {"driver": "COG"}) as raster:
            raster.write(pairs, 1)
    print(np.bincount(pairs.ravel()))


def map_files(folder, trees):
    import os
    from concurrent.futures import ThreadPoolExecutor

    import geopandas
    import numpy as np
    import rasterio
    from rasterio.merge import merge
    from sklearn.ensemble import RandomForestClassifier

    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):
        photo, transform = merge(sorted(Path(folder).glob("flight/*.tif")))
    labels = geopandas.read_file(f"{folder}/labels.gpkg")
    rows, cols = rasterio.transform.rowcol(transform, labels.geometry.x, labels.geometry.y)
    forest = RandomForestClassifier(int(trees), n_jobs=-1, random_state=0)
    forest.fit(photo[:, rows, cols].T, labels["cover"]).set_params(n_jobs=1)
    batches = np.array_split(photo.reshape(len(photo), -1).T, photo[0].size // 16_384)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shares = np.vstack(list(pool.map(forest.predict_proba, batches)))
    _, height, width = photo.shape
    grid = {"crs": labels.crs, "transform": transform, "height": height, "width": width}
    for name, values in (("map", shares.argmax(1)), ("confidence", 100 * shares.max(1))):
        with rasterio.open(f"{folder}/{name}.tif", "w", "COG", count=1, dtype="uint8", **grid) as r:
            r.write(values.reshape(height, width), 1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
