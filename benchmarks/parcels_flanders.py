"""Pixel and parcel maps of two real squares in Flanders, over their declared fields.

    python -m benchmarks.parcels_flanders DATA

DATA holds flanders-2019 and flanders-2018. The model learns from the first and maps both. It
prints the share of the fields' pixels that are right, and draws out/benchmarks/flanders.png.
"""

import sys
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


def run(data: Path, year: int, name: str, parcels: dict[str, Any], seed: int) -> dict[str, Any]:
    square, output = data / f"flanders-{year}", FOLDER / f"flanders-{name}"
    catalog = str(square / "items.json")
    job = {
        "region": str(square / "region.gpkg"),
        "period": {"start": f"{year - 1}-11-01", "end": f"{year}-10-31"},
        "sources": {
            "s1": {"catalog": catalog, "collection": "sentinel-1-rtc", "bands": ["vv", "vh"]},
            "s2": {"catalog": catalog, "collection": "sentinel-2-l2a"},
        },
        "model": {"path": str(output / "2019" / "model")},
        "parcels": parcels,
        "output": str(output / str(year)),
    }
    if year == 2019:
        labels = {"path": str(square / "fields.gpkg"), "column": "crop"}
        job |= {"labels": labels, "model": {"kind": "forest", "seed": seed}}
    return cubemap.run(job)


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


def main(data: Path, seed: int = 0) -> None:
    print("| parcels | year | rule | pixel map | parcel map |\n|---|---|---|---|---|")
    figure = Figure((12, 16), layout="constrained")
    rows = iter(figure.subplots(4, 3))
    for name in ("segments", "supplied"):
        for year in (2019, 2018):
            fields = data / f"flanders-{year}" / "fields.gpkg"
            parcels = {"method": "multiresolution"} if name == "segments" else {"path": str(fields)}
            summary = run(data, year, name, parcels, seed)
            output = FOLDER / f"flanders-{name}" / str(year)
            right = show(next(rows), output, fields, summary["classes"])
            rule = summary["parcels"]["rule"]
            print(f"| {name} | {year} | {rule} | {right[0]:.1%} | {right[1]:.1%} |")
    figure.savefig(FOLDER / "flanders.png", dpi=80)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
