"""The one reader of vector files and tables of points."""

from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING

from cubemap.errors import CubemapError, suggestion
from cubemap.inputs.classes import match_classes
from cubemap.job.fields import VectorFile

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

    from cubemap.inputs.formats import FileLayer


def read_vector(file: VectorFile, column: str | None = None) -> GeoDataFrame:
    """The features of a file, with a CRS and valid 2-D geometries. A geometry may be missing.

    Of several layers, the one named in `file` is read, or else the only one that has `column`.
    That column is found in any letter case, and is returned under the name given here.
    """
    import shapely

    from cubemap.inputs.formats import list_layers
    from cubemap.inputs.placement import with_crs

    layer = _choose_layer(list_layers(file), file, column)
    frame = layer.read()
    if frame.geometry.name != "geometry":
        frame = frame.rename_geometry("geometry")
    if column is not None:
        frame = frame.rename(columns={find_column(layer.columns, column): column})
    frame = with_crs(frame.reset_index(drop=True), file)
    shapes = shapely.force_2d(frame.geometry.to_numpy())
    broken = ~shapely.is_valid(shapes)
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    return frame.set_geometry(shapes, crs=frame.crs)


def find_column(columns: list[str], wanted: str) -> str | None:
    """The column of that name, in any letter case."""
    if wanted in columns:
        return wanted
    [position] = match_classes([wanted], columns)
    return columns[position] if position >= 0 else None


def _choose_layer(layers: list[FileLayer], file: VectorFile, column: str | None) -> FileLayer:
    if file.layer is not None:
        names = [layer.name for layer in layers]
        layers = [layer for layer in layers if layer.name == file.layer]
        if not layers:
            hint = suggestion(file.layer, names)
            raise CubemapError(f"{file.path} has no layer '{file.layer}'. {hint}")
    if column is not None:
        columns = [name for layer in layers for name in layer.columns]
        layers = [layer for layer in layers if find_column(layer.columns, column)]
        if not layers:
            hint = suggestion(column, columns) if columns else "It holds geometries alone."
            raise CubemapError(f"{file.path} has no column '{column}'. {hint}")
    if len(layers) > 1:
        names = [layer.name for layer in layers]
        raise CubemapError(
            f"{file.path} has several layers that fit: {', '.join(names)}. Name one, as in "
            f"{{path: {PurePath(file.path).name}, layer: {names[0]}}}."
        )
    return layers[0]
