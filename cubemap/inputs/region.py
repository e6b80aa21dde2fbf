"""The region of a job."""

from dataclasses import dataclass

import shapely
from pyproj import CRS
from shapely.geometry.base import BaseGeometry

from cubemap.errors import CubemapError
from cubemap.job.fields import VectorFile
from cubemap.job.schema import Box
from cubemap.lonlat import box_in_lonlat, from_lonlat, to_lonlat


@dataclass(frozen=True)
class Region:
    """An outline as it was given, and in longitude and latitude."""

    outline: BaseGeometry
    crs: str
    lonlat: BaseGeometry

    @classmethod
    def of(cls, outline: BaseGeometry, crs: str) -> "Region":
        return cls(outline, crs, to_lonlat(outline, crs))

    def in_crs(self, crs: str) -> BaseGeometry:
        is_own = CRS(crs).equals(CRS(self.crs), ignore_axis_order=True)
        return self.outline if is_own else from_lonlat(self.lonlat, crs)


def read_region(given: VectorFile | Box) -> Region:
    if not isinstance(given, VectorFile):
        box = box_in_lonlat(given)
        return Region(box, "EPSG:4326", box)
    from cubemap.inputs.vectors import read_vector

    frame = read_vector(given)
    shapes = shapely.make_valid(shapely.force_2d(frame.geometry.to_numpy()), method="structure")
    outline = shapely.union_all(shapes[shapely.area(shapes) > 0])
    if outline.is_empty:
        raise CubemapError(
            f"The region {given.path} holds no polygon. "
            "Give a file with the region's outline, or [west, south, east, north] in degrees."
        )
    return Region.of(outline, frame.crs.to_wkt())
