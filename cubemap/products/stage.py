"""The `publish` stage of a job."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cubemap import __version__
from cubemap.classify.maps import ClassMap
from cubemap.errors import CubemapError, suggestion
from cubemap.inputs.classes import match_classes
from cubemap.job.products import AreaUnit, ProductSettings
from cubemap.models.bundle import Card, Model, load_model
from cubemap.products.areas import write_areas
from cubemap.products.colours import class_colours
from cubemap.products.learning import write_importance
from cubemap.products.rasters import write_classes, write_confidence, write_picture
from cubemap.products.shelf import SUMMARY, Product, Shelf, open_shelf, refuse_others_files
from cubemap.products.stac import map_item
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.progress import progress
from cubemap.runtime.runner import Runner
from cubemap.runtime.storage import Folder

if TYPE_CHECKING:
    from geopandas import GeoSeries

    from cubemap.parcels.stage import Parcels
    from cubemap.products.change import Previous

_DOCUMENTS = ("areas.csv", "item.json", "report.html")


def check_output(runner: Runner) -> None:
    """Refuse, before any work, an output where someone else's file has a usual product's name."""
    rasters = ("map.tif", "map.png", "pixel_map.tif", "confidence.tif")
    refuse_others_files(runner, [*rasters, *_DOCUMENTS])


def publish_products(
    runner: Runner,
    settings: ProductSettings,
    final: ClassMap,
    pixels: ClassMap,
    parcels: Parcels | None,
    model: Model,
    summary: dict[str, Any],
    zones: GeoSeries | None = None,
    previous: Previous | None = None,
) -> None:
    """Build what has changed aside, swap it in once all of it exists, and write the summary last.

    `zones`, indexed by name, are drawn on the report's map. With `previous`, the change since
    that map is published too.
    """
    with runner.stage("publish"), open_shelf(runner) as shelf:
        shelf.adopt(_saved_weights(runner.output))
        colours = _colours(runner, settings, final.names)
        products = [*_rasters(final, pixels, colours, settings.note), *_of_model(model)]
        if parcels:
            products.append(Product("parcels", parcels.version, parcels.write))
        with progress("publish", len(products) + 1) as advance:
            for product in products:
                shelf.add(product)
                advance()
            if previous:
                from cubemap.products.change import add_change

                add_change(shelf, previous, final)
            heading = {"title": settings.title or "Map and areas", "note": settings.note}
            summary = (
                heading
                | summary
                | {
                    "cubemap_version": __version__,
                    "colours": dict(zip(final.names, colours, strict=True)),
                    "products": sorted([*shelf.names, *_DOCUMENTS]),
                    "warnings": _warnings(runner, summary),
                }
            )
            shelf.add(_documents(shelf, summary, model.card, final, settings.area_unit, zones))
            shelf.swap_in()
            advance()
    record = runner.stages["publish"]
    record.tiles_done, record.tiles_reused = len(shelf.built), len(shelf.files) - len(shelf.built)
    stages = {name: asdict(record) for name, record in runner.stages.items()}
    last = {"warnings": _warnings(runner, summary), "stages": stages}
    runner.output.write_json(SUMMARY, summary | last)


def _saved_weights(output: Folder) -> list[str]:
    """A run that stopped after training has left a model, but no record of products."""
    try:
        return [f"model/{name}" for name in load_model(output / "model").card.files.values()]
    except CubemapError:
        return []


def _warnings(runner: Runner, summary: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys([*summary.get("warnings", ()), *runner.warnings]))


def _colours(runner: Runner, settings: ProductSettings, names: tuple[str, ...]) -> list[str]:
    for name, position in zip(
        settings.colours, match_classes(settings.colours, names), strict=True
    ):
        if position < 0:
            runner.warn(f"products.colours: '{name}' is no class. {suggestion(name, names)}")
    return class_colours(names, settings.colours)


def _rasters(
    final: ClassMap, pixels: ClassMap, colours: list[str], note: str | None
) -> Iterator[Product]:
    def maps(folder: Path) -> None:
        write_classes(folder / "map.tif", final, colours, note)
        write_picture(folder / "map.png", folder / "map.tif", colours)
        if pixels is final:
            for suffix in (".tif", ".tif.aux.xml"):
                shutil.copyfile(folder / f"map{suffix}", folder / f"pixel_map{suffix}")

    def pixel_map(folder: Path) -> None:
        write_classes(folder / "pixel_map.tif", pixels, colours, note)

    def confidence(folder: Path) -> None:
        write_confidence(folder / "confidence.tif", pixels, note)

    look = fingerprint(__version__, final.classes.grid, final.names, colours, note)
    yield Product("map", fingerprint(look, final.versions.of(), pixels is final), maps)
    if pixels is not final:
        yield Product("pixel_map", fingerprint(look, pixels.versions.of()), pixel_map)
    yield Product("confidence", fingerprint(look, pixels.versions.of()), confidence)


def _of_model(model: Model) -> Iterator[Product]:
    version = fingerprint(__version__, model.card, model.files)
    yield Product("model", version, lambda folder: model.save(Folder.at(folder / "model")))
    if model.card.training.get("importance"):
        yield Product("importance", version, lambda folder: write_importance(folder, model.card))


def _documents(
    shelf: Shelf,
    summary: dict[str, Any],
    card: Card,
    final: ClassMap,
    unit: AreaUnit,
    zones: GeoSeries | None,
) -> Product:
    grid, version = final.classes.grid, final.versions.of()

    def build(folder: Path) -> None:
        from cubemap.products.figure import map_figure
        from cubemap.products.report import report_html

        json.dumps(summary, allow_nan=False)  # A summary that cannot be stored must fail here.
        write_areas(folder / "areas.csv", summary, unit)
        Folder.at(folder).write_json("item.json", map_item(grid, summary, version))
        page = report_html(
            summary, card, unit, map_figure(grid, zones), shelf.read("map", "map.png")
        )
        (folder / "report.html").write_text(page, "utf-8")

    shapes = None if zones is None else zones.to_numpy()
    made_from = fingerprint(__version__, summary, card, grid, version, unit, shapes)
    return Product("documents", made_from, build)
