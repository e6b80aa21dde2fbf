"""The variables of a group, laid out by the CF conventions so that plain xarray decodes them."""

import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS

from cubemap.cube.arrays import create_array
from cubemap.grid import Grid
from cubemap.runtime.storage import Folder
from cubemap.sensors import MISSING, Band

STEPS_PER_CHUNK = 4


def create_bands(group: Folder, grid: Grid, bands: Sequence[Band]) -> None:
    """Create the bands, with no steps yet, and the coordinates of the pixels' centres."""
    for band in bands:
        packing = {"scale_factor": band.scale, "_FillValue": MISSING}
        create_array(
            group / band.name,
            band.dtype,
            shape=(0, *grid.window.shape),
            chunks=(STEPS_PER_CHUNK, grid.tile, grid.tile),
            fill_value=band.missing,
            dimension_names=("time", "y", "x"),
            attributes={"units": band.units, "grid_mapping": "spatial_ref"}
            | (packing if band.dtype == "int16" else {}),
        )
    crs = CRS(grid.crs)
    axes = {axis["axis"].lower(): axis for axis in crs.cs_to_cf()}
    for name, centres in zip("yx", grid.geobox.coordinates.values(), strict=True):
        _write_coordinate(group / name, centres.values, (name,), axes.get(name, {}))
    transform = " ".join(map(repr, grid.geobox.transform.to_gdal()))
    mapping = crs.to_cf() | {"spatial_ref": grid.crs, "GeoTransform": transform}
    _write_coordinate(group / "spatial_ref", np.array(0, np.int32), (), mapping)


def lay_out_steps(
    group: Folder,
    bands: Sequence[Band],
    times: Sequence[datetime],
    coordinates: Mapping[str, Sequence[str]],
) -> None:
    """Give the bands one step for each time. Chunks of the steps that stay are untouched."""
    import zarr

    seconds = np.array(times, "datetime64[s]").astype(np.int64)
    clock = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}
    _write_coordinate(group / "time", seconds, ("time",), clock)
    for name, texts in coordinates.items():
        _write_coordinate(group / name, np.array(texts, np.dtypes.StringDType()), ("time",), {})
    for band in bands:
        array = zarr.open_array((group / band.name).zarr_store(), zarr_format=3)
        array.resize((len(times), *array.shape[1:]))
        array.update_attributes({"coordinates": " ".join(["spatial_ref", *coordinates])})


def consolidate(cube: Folder) -> None:
    """Copy all metadata into the root, which is where plain xarray looks first."""
    import zarr

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Not yet in the standard.
        zarr.consolidate_metadata(cube.zarr_store(), zarr_format=3)


def _write_coordinate(
    folder: Folder, values: NDArray[Any], dimensions: tuple[str, ...], attributes: dict[str, Any]
) -> None:
    import zarr

    zarr.create_array(
        folder.zarr_store(),
        data=values,
        chunks=values.shape,
        dimension_names=dimensions,
        attributes=attributes,
        overwrite=True,
    )
