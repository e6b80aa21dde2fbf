"""Pixel and parcel maps of two real squares in Flanders, over their declared fields.

    python -m benchmarks.parcels_flanders DATA

DATA holds flanders-2019 and flanders-2018. The model of each square maps both. It
prints the share of the fields' pixels that are right, and draws in out/benchmarks/flanders.
"""

import sys
from itertools import product
from pathlib import Path
from typing import Any

import geopandas
import numpy as np
import rasterio
from matplotlib.figure import Figure
from rasterio.features import rasterize
from rasterio.plot import plotting_extent

import cubemap
from benchmarks.counties import FOLDER
from cubemap.inputs.classes import match_classes
from cubemap.sensors import NO_CLASS

PALETTE: dict[str, Any] = {"cmap": "Set2", "vmin": 0, "vmax": 8}
UNKNOWN_CROP = 7
BANDS = (["B02", "B03", "B04", "B08", "NDVI"], ["B04", "B08", "NDVI"])
MONTHS = (13, 10)
"""The lengths of the seasons, which end with October."""


def run(
    square: Path, year: int, trained: int, bands: list[str], months: int, kind: str
) -> tuple[Path, dict]:
    catalog, fields = str(square / "items.json"), str(square / "fields.gpkg")
    start, output = np.datetime64(f"{year}-11") - months, FOLDER / "flanders"
    job = {
        "region": str(square / "region.gpkg"),
        "period": {"start": f"{start}-01", "end": f"{year}-10-31"},
        "sources": {
            "s1": {"catalog": catalog, "collection": "sentinel-1-rtc", "bands": ["vv", "vh"]},
            "s2": {"catalog": catalog, "collection": "sentinel-2-l2a", "bands": bands},
        },
        "model": {"path": str(output / str(trained) / "model")},
        "parcels": {"path": fields} if kind == "supplied" else {"method": "multiresolution"},
        "output": str(output / str(year)),
    }
    if year == trained:
        job |= {"labels": {"path": fields, "column": "crop"}, "model": {"kind": "forest"}}
    return output / str(year), cubemap.run(job)


def show(axes: Any, output: Path, fields_path: Path, classes: list[str]) -> list[float]:
    """Draw the declared crops and both maps, and give the maps' accuracies."""
    with (
        rasterio.open(output / "pixel_map.tif") as pixel,
        rasterio.open(output / "map.tif") as final,
    ):
        fields, maps = (
            geopandas.read_file(fields_path).to_crs(final.crs),
            [pixel.read(1), final.read(1)],
        )
        crops = [UNKNOWN_CROP if i < 0 else i for i in match_classes(fields["crop"], classes)]
        shapes = zip(fields.geometry, crops, strict=True)
        truth = rasterize(shapes, final.shape, NO_CLASS, transform=final.transform)
        extent = plotting_extent(final)
    right = [float((each == truth)[truth != NO_CLASS].mean()) for each in maps]
    titles = (
        "declared fields, and parcels in white",
        f"pixels: {right[0]:.1%}",
        f"parcels: {right[1]:.1%}",
    )
    for ax, values, title in zip(axes, [truth, *maps], titles, strict=True):
        ax.imshow(np.ma.masked_equal(values, NO_CLASS), extent=extent, **PALETTE)
        fields.boundary.plot(ax=ax, color="black", linewidth=1)
        ax.set(
            title=f"{output.name}, {title}",
            xticks=[],
            yticks=[],
            xlabel="",
            ylabel="",
            facecolor="0.45",
        )
    geopandas.read_parquet(output / "parcels.parquet").boundary.plot(
        ax=axes[0], color="white", linewidth=0.6
    )
    axes[0].set(xlabel="", ylabel="")
    return right


def main(
    data: Path, directions: tuple[tuple[int, int], ...] = ((2019, 2018), (2018, 2019))
) -> None:
    """Each cell gives the pixel map's accuracy, and then the parcel map's."""
    print(
        "| model | optical bands | months | parcels | rule | held out | trained on | other square |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for years, bands, months, kind in product(directions, BANDS, MONTHS, ("segments", "supplied")):
        figure, pairs = Figure((12, 8), layout="constrained"), []
        for year, axes in zip(years, figure.subplots(2, 3), strict=True):
            square = data / f"flanders-{year}"
            output, summary = run(square, year, years[0], bands, months, kind)
            pairs.append(show(axes, output, square / "fields.gpkg", summary["classes"]))
        rule, validation = summary["parcels"]["rule"], summary["parcels"]["validation"]
        pairs.insert(0, [summary["validation"]["overall"], validation[rule]])
        cells = [str(years[0]), " ".join(bands), str(months), kind, rule]
        print(f"| {' | '.join(cells + [f'{a:.1%}, {b:.1%}' for a, b in pairs])} |", flush=True)
        figure.savefig(
            FOLDER / "flanders" / f"{years[0]}-{kind}-{len(bands)}-bands-{months}-months.png",
            dpi=80,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
