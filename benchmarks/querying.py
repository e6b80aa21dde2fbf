"""Series at 10,000 points, beside xarray's vectorised selection, and the time to open a cube."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import geopandas
import numpy as np
import xarray as xr

import cubemap
from benchmarks.counties import County
from benchmarks.report import Row, best_of

POINTS = 10_000
OPEN_WITH_CUBEMAP = "import sys, cubemap; cubemap.open_cube(sys.argv[1])"
OPEN_WITH_XARRAY = (
    "import sys, xarray;"
    "xarray.open_zarr(sys.argv[1] + '/cube.zarr', group='prepared/s1', consolidated=False)"
)


def measure(size: int = 2048) -> Iterator[Row]:
    job = County.simulate(size).job
    output = job.parent / "queried"
    run = ["run", str(job), "--until", "prepare", "--set", f"output={output}"]
    subprocess.run([sys.executable, "-m", "cubemap", *run], check=True, capture_output=True)
    points = scatter(output)
    extracted = cubemap.extract(output, points, bands="vv")["value"].to_numpy()
    selected = _select(output, points, None)["vv"].transpose("point", "time")
    np.testing.assert_allclose(extracted, selected.to_numpy().ravel(), atol=1e-4)
    ours = best_of(partial(cubemap.extract, output, points))
    for how, chunks, bar in (("as `open_zarr` opens it", {}, 2), ("without Dask", None, None)):
        peer = best_of(partial(_select, output, points, chunks))
        yield Row(f"`extract`, {POINTS:,} points", f"xarray's `sel`, {how}", ours, peer, bar)
    ours, peer = (
        best_of(partial(subprocess.run, [sys.executable, "-c", script, output], check=True))
        for script in (OPEN_WITH_CUBEMAP, OPEN_WITH_XARRAY)
    )
    yield Row("`open_cube`, whole process", "`xarray.open_zarr`", ours, peer, peer / 2, "under 2 s")


def scatter(output: Path) -> geopandas.GeoSeries:
    cube, random = cubemap.open_cube(output), np.random.default_rng(3)
    x, y = (random.uniform(cube[axis].min(), cube[axis].max(), POINTS) for axis in "xy")
    return geopandas.GeoSeries.from_xy(x, y, crs=cube.odc.crs.wkt)


def _select(output: Path, points: geopandas.GeoSeries, chunks: dict | None) -> xr.Dataset:
    cube = xr.open_zarr(output / "cube.zarr", "prepared/s1", chunks=chunks, consolidated=False)
    where = {axis: xr.DataArray(getattr(points, axis).to_numpy(), dims="point") for axis in "xy"}
    return cube.sel(where, method="nearest").load()
