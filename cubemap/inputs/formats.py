"""The layers of a file, whatever its format. Libraries do the parsing."""

import csv
import io
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile, ZipFile

import geopandas
import pandas as pd
import pyarrow
import pyogrio
from geopandas import GeoDataFrame, GeoSeries

from cubemap.errors import CubemapError
from cubemap.inputs.tables import COORDINATE_ADVICE, Rows, find_header, points_of
from cubemap.job.fields import VectorFile, is_url
from cubemap.runtime.copies import on_disk
from cubemap.urls import scrubbed, unsigned

_ZIPPED = (".shp", ".gpkg", ".geojson", ".kml", ".fgb", ".tab", ".gml")

Batches = Iterator[tuple[pyarrow.Table, GeoSeries]]


@dataclass(frozen=True)
class FileLayer:
    """A layer or a sheet. Its columns are known before its features are read."""

    name: str
    columns: list[str]
    read: Callable[[], GeoDataFrame]
    stream: Callable[[int], Batches] | None = None


def list_layers(file: VectorFile) -> list[FileLayer]:
    """The layers that hold geometries or coordinates. There is at least one."""
    given, file = file.path, file.model_copy(update={"path": on_disk(file.path)})
    lister = _LISTERS.get(PurePosixPath(file.path).suffix.lower(), _gdal_layers)
    with _reading(file):
        layers = lister(file)
    if not layers:
        raise CubemapError(f"{given} holds no geometries. {COORDINATE_ADVICE}")
    return layers


@contextmanager
def _reading(file: VectorFile) -> Iterator[None]:
    from python_calamine import CalamineError

    gdal_errors = pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Measured|Non closed ring")
            yield
    except UnicodeError:
        raise CubemapError(
            f"The text in {file.path} is not UTF-8, and its encoding is not stated. Save a table "
            "as 'CSV UTF-8' or as an Excel workbook, and give a Shapefile its .cpg file."
        ) from None
    except (*gdal_errors, OSError, ValueError, BadZipFile, CalamineError, csv.Error) as error:
        cause = scrubbed(str(error), file.path).split("; It might help")[0].rstrip(".")
        raise CubemapError(
            f"{unsigned(file.path)} cannot be read: {cause}. Give a whole GeoPackage, Shapefile, "
            "GeoJSON, KML, GeoParquet, CSV or Excel file."
        ) from None


def _gdal_layers(file: VectorFile, path: str | None = None) -> list[FileLayer]:
    path = path or file.path

    def read(name: str) -> GeoDataFrame:
        with _reading(file):
            return pyogrio.read_dataframe(path, layer=name, on_invalid="fix")

    def stream(name: str, rows: int) -> Batches:
        options = {"layer": name, "batch_size": rows, "use_pyarrow": True}
        with _reading(file), pyogrio.open_arrow(path, **options) as (meta, batches):
            for batch in batches:
                yield _split(batch, meta["geometry_name"] or "wkb_geometry", meta["crs"])

    def describe(name: str) -> FileLayer:
        columns = list(pyogrio.read_info(path, layer=name)["fields"])
        return FileLayer(name, columns, partial(read, name), partial(stream, name))

    return [
        describe(name)
        for name, geometry_type in pyogrio.list_layers(path)
        if geometry_type is not None
    ]


def _split(batch: pyarrow.RecordBatch, column: str, crs: Any) -> tuple[pyarrow.Table, GeoSeries]:
    shapes = GeoSeries.from_wkb(batch[column].to_numpy(False), crs=crs, on_invalid="fix")
    return pyarrow.Table.from_batches([batch]).drop_columns(column), shapes


def _zipped_layers(file: VectorFile) -> list[FileLayer]:
    """GDAL looks only at the top of an archive, and publishers ship folders."""
    if is_url(file.path):
        return _gdal_layers(file)
    with ZipFile(file.path) as archive:
        members = [PurePosixPath(name) for name in sorted(archive.namelist())]
    return [
        layer
        for member in members
        if member.suffix.lower() in _ZIPPED and not member.name.startswith("._")
        for layer in _gdal_layers(file, f"/vsizip/{{{file.path}}}/{member}")
    ] or _gdal_layers(file)


def _kml_layers(file: VectorFile) -> list[FileLayer]:
    """GDAL makes a layer of each folder, but folders only tidy the placemarks of one survey."""
    folders = _gdal_layers(file)
    if file.layer is not None or len(folders) < 2:
        return folders
    columns = list(dict.fromkeys(name for folder in folders for name in folder.columns))
    return [FileLayer("all", columns, lambda: pd.concat([folder.read() for folder in folders]))]


def _geojson_layers(file: VectorFile) -> list[FileLayer]:
    """GDAL passes over a feature whose type is misspelt, without a word."""

    def read(layer: FileLayer) -> GeoDataFrame:
        frame, listed = layer.read(), 0
        with suppress(OSError, ValueError, KeyError, TypeError):  # GDAL reads looser forms too.
            listed = len(json.loads(Path(file.path).read_bytes())["features"])
        if listed > len(frame):
            raise CubemapError(
                f"{file.path} lists {listed:,} features, and only {len(frame):,} can be read. "
                'Give each one "type": "Feature", spelt just so.'
            )
        return frame

    return [replace(layer, read=partial(read, layer)) for layer in _gdal_layers(file)]


def _parquet_layers(file: VectorFile) -> list[FileLayer]:
    import pyarrow.parquet

    def read() -> GeoDataFrame:
        with _reading(file):
            return geopandas.read_parquet(file.path)

    def stream(rows: int) -> Batches:
        with _reading(file), pyarrow.parquet.ParquetFile(file.path) as source:
            for batch in source.iter_batches(rows, columns=columns):
                yield _split(batch, geo["primary_column"], shapes.get("crs", "OGC:CRS84"))

    schema = pyarrow.parquet.read_schema(file.path)
    if geo := json.loads((schema.metadata or {}).get(b"geo", "{}")):
        shapes = geo["columns"][geo["primary_column"]]
        boxes = shapes.get("covering", {}).get("bbox", {}).get("xmin", [])[:1]
        columns = [name for name in schema.names if name not in boxes]
        is_wkb = shapes["encoding"] == "WKB"
        return [FileLayer(Path(file.path).stem, columns, read, stream if is_wkb else None)]
    table = pd.read_parquet(file.path)
    return _table_layers(file, Path(file.path).stem, [schema.names, *table.to_numpy().tolist()])


def _text_layers(file: VectorFile) -> list[FileLayer]:
    """The delimiter is the one that splits some row into a header."""
    text = Path(file.path).read_text(encoding="utf-8-sig")
    csv.field_size_limit(2**31 - 1)  # A cell may hold a province's outline.
    for delimiter in ",;\t|":
        rows: list[Any] = list(csv.reader(io.StringIO(text), delimiter=delimiter))
        if layers := _table_layers(file, Path(file.path).stem, rows):
            return layers
    return []


def _workbook_layers(file: VectorFile) -> list[FileLayer]:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(file.path) as book:
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in book.sheet_names
        }
    return [layer for name, rows in sheets.items() for layer in _table_layers(file, name, rows)]


def _table_layers(file: VectorFile, name: str, rows: Rows) -> list[FileLayer]:
    header = find_header(rows, file)
    if header is None:
        return []
    return [FileLayer(name, header.columns, partial(points_of, rows, header, file))]


_LISTERS: dict[str, Callable[[VectorFile], list[FileLayer]]] = {
    ".zip": _zipped_layers,
    **dict.fromkeys((".geojson", ".json"), _geojson_layers),
    **dict.fromkeys((".kml", ".kmz"), _kml_layers),
    **dict.fromkeys((".parquet", ".geoparquet"), _parquet_layers),
    **dict.fromkeys((".csv", ".tsv", ".txt"), _text_layers),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _workbook_layers),
}
