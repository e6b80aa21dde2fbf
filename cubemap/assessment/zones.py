"""The zones that areas are given for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import shapely

from cubemap.errors import CubemapError
from cubemap.inputs.labelled import read_labelled
from cubemap.job.assessment import ZoneFile

if TYPE_CHECKING:
    from geopandas import GeoSeries

OUTSIDE_ZONES = "(outside zones)"
_SLIVER_SHARE = 0.02
_SLIVER_METRES = 200


@dataclass(frozen=True)
class Zones:
    """One shape a name, in the names' natural order."""

    path: str
    shapes: GeoSeries
    warnings: list[str]

    @property
    def names(self) -> list[str]:
        return list(self.shapes.index)


def read_zones(file: ZoneFile) -> Zones:
    """Features that share a name are one zone. Zones may overlap by slivers alone."""
    labelled = read_labelled(file, file.column)
    frame = labelled.frame[["label", "geometry"]].explode().explode()
    frame = frame[frame.geom_type == "Polygon"]
    if flat := sorted(set(labelled.classes) - set(frame["label"])):
        raise CubemapError(
            f"Zone '{flat[0]}' of {file.path} is a point or a line. Give zones as polygons."
        )
    shapes = frame.dissolve("label").geometry.loc[labelled.classes]
    _refuse_overlaps(shapes, file.path)
    warnings = []
    if labelled.empty:
        warnings.append(
            f"{labelled.empty} zones of {file.path} have no name or no shape, and are left out."
        )
    if repeated := sorted(set(labelled.frame["label"][labelled.frame["label"].duplicated()])):
        warnings.append(
            f"Features of {file.path} that share a name are one zone: {', '.join(repeated[:10])}."
        )
    return Zones(file.path, shapes, warnings)


def _refuse_overlaps(zones: GeoSeries, path: str) -> None:
    shapes = zones.to_numpy()
    first, second = shapely.STRtree(shapes).query(shapes, "intersects")
    first, second = first[first < second], second[first < second]
    shared = shapely.intersection(shapes[first], shapes[second])
    shares = shapely.area(shared) / np.minimum(*shapely.area(shapes)[[first, second]])
    unit = 111_000 if zones.crs.is_geographic else zones.crs.axis_info[0].unit_conversion_factor
    wide = ~shapely.is_empty(shapely.buffer(shared, -_SLIVER_METRES / 2 / unit))
    for pair in np.flatnonzero((shares > _SLIVER_SHARE) | wide):
        raise CubemapError(
            f"Zones '{zones.index[first[pair]]}' and '{zones.index[second[pair]]}' of {path} "
            f"overlap, by {shares[pair]:.1%} of the smaller, so their areas would not add up. "
            "Give zones of one level, such as townships without their county."
        )
