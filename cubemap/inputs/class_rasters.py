"""The names of the classes in a raster."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import rasterio.shutil
from rasterio.io import DatasetReader, MemoryFile

from cubemap.inputs.classes import class_name

_TAG = "CLASS_NAMES"
# The roles that GDAL gives to an attribute table's columns, and their usual names without one.
_NAME_ROLE, _VALUE_ROLE = "2", "5"
_NAME_COLUMN = re.compile(r"class(_?names?)?|names?|label|category", re.IGNORECASE)
_VALUE_COLUMN = re.compile("value", re.IGNORECASE)


def class_tags(names: Sequence[str]) -> dict[str, str]:
    """Tags for a GeoTIFF in which a class's position in `names` is its pixel value."""
    return {_TAG: json.dumps(list(names), ensure_ascii=False)}


def read_class_names(dataset: DatasetReader) -> dict[int, str]:
    """The name of each pixel value that has one.

    Names come from `class_tags`, or else from GDAL's category names or an attribute table.
    """
    tag = (dataset.tags(1) | dataset.tags()).get(_TAG, "")
    if tag.startswith('["'):
        return dict(enumerate(json.loads(tag)))
    band = _band_description(dataset)
    categories = {i: entry.text for i, entry in enumerate(band.iterfind("CategoryNames/Category"))}
    names = categories or _gdal_table(band) or _esri_table(dataset)
    return {value: name for value, text in names.items() if (name := class_name(text))}


def _band_description(dataset: DatasetReader) -> ElementTree.Element:
    """rasterio has no call for categories and tables, but a VRT copy spells them out."""
    with MemoryFile(ext=".vrt") as copy:
        rasterio.shutil.copy(dataset, copy.name, driver="VRT")
        return ElementTree.fromstring(copy.read()).findall("VRTRasterBand")[0]


def _gdal_table(band: ElementTree.Element) -> dict[int, str | None]:
    fields = band.findall("GDALRasterAttributeTable/FieldDefn")
    rows = [[cell.text for cell in row] for row in band.iterfind("GDALRasterAttributeTable/Row")]
    roles = {_NAME_ROLE: "name", _VALUE_ROLE: "value"}
    columns = [roles.get(f.findtext("Usage", ""), f.findtext("Name", "")) for f in fields]
    return _names_in_table(columns, rows)


def _esri_table(dataset: DatasetReader) -> dict[int, str | None]:
    path = Path(f"{dataset.name}.vat.dbf")
    if not path.is_file():
        return {}
    import pyogrio

    table = pyogrio.read_dataframe(path, read_geometry=False)
    return _names_in_table(list(table.columns), table.to_numpy().tolist())


def _names_in_table(columns: list[str], rows: list[list]) -> dict[int, str | None]:
    """Without a column of values, a row's position is its value."""
    name, value = (
        next((i for i, column in enumerate(columns) if pattern.fullmatch(column)), None)
        for pattern in (_NAME_COLUMN, _VALUE_COLUMN)
    )
    if name is None:
        return {}
    return {i if value is None else int(float(row[value])): row[name] for i, row in enumerate(rows)}
