"""The one reader of vector files and tables of points."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from cubemap.errors import CubemapError, suggestion
from cubemap.inputs.classes import match_classes
from cubemap.job.fields import VectorFile

if TYPE_CHECKING:
    import pyarrow
    from geopandas import GeoDataFrame, GeoSeries

    from cubemap.inputs.formats import FileLayer


def read_vector(file: VectorFile, column: str | None = None) -> GeoDataFrame:
    """The features of a file, with a CRS and valid 2-D geometries. A geometry may be missing.

    Of several layers, the one named in `file` is read, or else the only one that has `column`.
    That column is found in any letter case, and is returned under the name given here.
    """
    layer = _choose_layer(file, column)
    frame = layer.read().reset_index(drop=True)
    if frame.geometry.name != "geometry":
        frame = frame.rename_geometry("geometry")
    if column is not None:
        frame = frame.rename(columns={find_column(layer.columns, column): column})
    shapes = _cleaned(frame.geometry, file)
    return frame.set_crs(shapes.crs, allow_override=True).set_geometry(shapes)


def read_batches(file: VectorFile, rows: int) -> Iterator[tuple[pyarrow.Table, GeoSeries]]:
    """The columns and geometries of `read_vector`, at most `rows` features at a time."""
    import pyarrow

    layer = _choose_layer(file, None)
    if layer.stream:
        for table, shapes in layer.stream(rows):
            yield table, _cleaned(shapes, file)
        return
    frame = read_vector(file)
    cells = frame.drop(columns="geometry")
    texts = dict.fromkeys(cells.select_dtypes(object), "string")
    table = pyarrow.Table.from_pandas(cells.astype(texts), preserve_index=False)
    for start in range(0, len(frame), rows):
        yield table.slice(start, rows), frame.geometry[start : start + rows].reset_index(drop=True)


def _cleaned(shapes: GeoSeries, file: VectorFile) -> GeoSeries:
    from cubemap.inputs.placement import with_crs

    shapes = with_crs(shapes, file).force_2d()
    broken = ~shapes.is_valid & ~shapes.isna()
    shapes[broken] = shapes[broken].make_valid(method="structure", keep_collapsed=False)
    return shapes


def find_column(columns: list[str], wanted: str) -> str | None:
    """The column of that name, in any letter case."""
    if wanted in columns:
        return wanted
    [position] = match_classes([wanted], columns)
    return columns[position] if position >= 0 else None


def _choose_layer(file: VectorFile, column: str | None) -> FileLayer:
    from cubemap.inputs.formats import list_layers

    layers = list_layers(file)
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
