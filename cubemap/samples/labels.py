"""Labels of either kind, vector or raster, behind one interface."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from cubemap.errors import CubemapError
from cubemap.grid import Grid
from cubemap.job.labels import LabelFile
from cubemap.sensors import NO_CLASS
from cubemap.window import Window

if TYPE_CHECKING:
    from geopandas import GeoSeries

PIXEL_BUDGET = 50_000
"""About how many pixels a forest draws from polygons or rasters."""
_VECTOR_ENDINGS = (
    *(".gpkg", ".shp", ".zip", "json", ".fgb", "parquet", ".gdb", ".kml", ".kmz", ".gml"),
    *(".csv", ".tsv", ".xlsx", ".xls", ".ods"),
)


@dataclass(frozen=True, kw_only=True)
class LabelPixels:
    """Labelled pixels. Those of one label, or one square of a label raster, share a group."""

    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    classes: NDArray[np.int64]
    groups: NDArray[np.int64]
    weights: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: NDArray[Any]) -> Self:
        return type(self)(**{each.name: getattr(self, each.name)[which] for each in fields(self)})


@dataclass(frozen=True)
class Draw:
    pixels: LabelPixels
    warnings: list[str] = field(default_factory=list)


class Labels(Protocol):
    """Labels on a grid. A class's position in `classes` is its pixel value."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def version(self) -> str:
        """Changes when the labels do."""

    @property
    def warnings(self) -> tuple[str, ...]: ...

    def burn(self, window: Window) -> NDArray[np.uint8]:
        """Each pixel's class, or `NO_CLASS` where it has no label or two that disagree."""

    def blocks(self, size: int) -> list[Window]:
        """The squares of the grid that may hold labels."""

    def draw(self, seed: int) -> Draw:
        """A bounded number of pixels inside the region, the same for any tile size."""


class LabelSource(Protocol):
    @property
    def geometries(self) -> GeoSeries | None:
        """Vector labels as they were given."""

    def on(self, grid: Grid) -> Labels: ...


def read_labels(file: LabelFile) -> LabelSource:
    if file.column is None and file.path.casefold().endswith(_VECTOR_ENDINGS):
        raise CubemapError(
            f"{file.path} holds points or polygons, and labels has no column. "
            "Name the one that holds the class, as in labels: {path: ..., column: crop}."
        )
    if file.column is None:
        from cubemap.samples.raster_labels import read_label_rasters

        return read_label_rasters(file)
    from cubemap.samples.vector_labels import read_label_vectors

    return read_label_vectors(file, file.column)


def check_classes(classes: tuple[str, ...], which: str) -> None:
    """`which` names the labels, as the subject of a sentence."""
    if len(classes) == 1:
        raise CubemapError(
            f"{which} hold a single class, '{classes[0]}', and a model needs two or more. "
            "Add labels of what else is there, such as a class called other."
        )
    if len(classes) > NO_CLASS:
        raise CubemapError(
            f"{which} hold {len(classes):,} classes, and a map can have {NO_CLASS}. "
            "Check that they are classes and not ids or measurements."
        )
