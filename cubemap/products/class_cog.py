"""Class maps that a GIS opens with their colours and names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from odc.geo.geobox import GeoBox
from rasterio.io import DatasetWriter

from cubemap.inputs.class_rasters import class_tags
from cubemap.products.cog import writing_cog
from cubemap.products.colours import as_rgb, class_colours
from cubemap.sensors import NO_CLASS

# The name, GDAL type and GDAL usage of each column of the attribute table.
_COLUMNS = (("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8))


@contextmanager
def writing_class_cog(
    path: Path, geobox: GeoBox, names: Sequence[str], colours: Sequence[str] | None = None
) -> Iterator[DatasetWriter]:
    """`writing_cog` for a map whose pixels index `names`. It also writes `<path>.aux.xml`."""
    colours = colours or class_colours(names)
    dtype, nodata = ("uint8", NO_CLASS) if len(names) <= NO_CLASS else ("uint16", 65535)
    with writing_cog(path, geobox, dtype, nodata, overviews="nearest", level=3) as raster:
        raster.write_colormap(1, dict(enumerate(map(as_rgb, colours))))
        raster.update_tags(**class_tags(names))
        raster.set_band_description(1, "class")
        yield raster
    Path(f"{path}.aux.xml").write_bytes(_sidecar(names, colours))


def _sidecar(names: Sequence[str], colours: Sequence[str]) -> bytes:
    """QGIS labels a legend from an attribute table since 3.30, and from category names before.

    GDAL keeps both beside a GeoTIFF, and rasterio has no call that writes them. The colours are
    repeated here because a TIFF's own table has 256 entries, which a legend would all list.
    """
    root = Element("PAMDataset")
    band = SubElement(root, "PAMRasterBand", band="1")
    categories = SubElement(band, "CategoryNames")
    palette = SubElement(band, "ColorTable")
    table = SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, column in enumerate(_COLUMNS):
        field = SubElement(table, "FieldDefn", index=str(index))
        for tag, text in zip(("Name", "Type", "Usage"), column, strict=True):
            SubElement(field, tag).text = str(text)
    for value, (name, colour) in enumerate(zip(names, colours, strict=True)):
        SubElement(categories, "Category").text = name
        rgba = {f"c{i + 1}": str(part) for i, part in enumerate((*as_rgb(colour), 255))}
        SubElement(palette, "Entry", rgba)
        row = SubElement(table, "Row", index=str(value))
        for cell in (value, name, *as_rgb(colour)):
            SubElement(row, "F").text = str(cell)
    return tostring(root, encoding="unicode").encode()
