"""`cubemap change`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cubemap.commands.assess import check_options, drafts_for, files_of, local_path, show
from cubemap.errors import CubemapError

if TYPE_CHECKING:
    from cubemap.assessment.change import Transitions
    from cubemap.assessment.checks import Checks

WHOLE_MAP = "(all)"


@click.command("change")
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False),
    callback=local_path,
    default="change",
    show_default=True,
    help="The folder for change.tif and change.csv.",
)
@click.option("--reference", metavar="FILE", help="Units with both years' labels.")
@click.option("--from-column", metavar="NAME", help="The reference's column for the year of A.")
@click.option("--to-column", metavar="NAME", help="The reference's column for the year of B.")
@check_options
def command(before: str, after: str, output: Path, as_json: bool, **options: Any) -> None:
    """The change map and from-to table of two maps. Classes are matched by name."""
    if len({options[key] is None for key in ("reference", "from_column", "to_column")}) > 1:
        raise CubemapError("Give all of --reference, --from-column and --to-column, or none.")

    from cubemap.assessment.change import Transitions, measure_change
    from cubemap.assessment.text import change_text

    maps = Transitions(before, after, options["nodata"])
    change = measure_change(maps, _read_checks(maps, options))
    with drafts_for(output) as drafts:
        _write_map(maps, change.listed, drafts / "change.tif")
        _write_table(change.summary, drafts / "change.csv")
    show(change.summary, as_json, change_text)


def _read_checks(maps: Transitions, options: dict[str, Any]) -> Checks:
    from cubemap.assessment.api import describe_file
    from cubemap.assessment.change import with_both_years
    from cubemap.assessment.checks import Checks, read_checks
    from cubemap.job.assessment import ReferenceFile, ZoneFile

    reference, zones = files_of(options)
    first_year = {"column": options["from_column"], "design": options["design"]}
    file = describe_file(ReferenceFile, "reference", reference, **first_year)
    zone_file = describe_file(ZoneFile, "zones", zones, column=options["zone_column"])
    return Checks(
        with_both_years(file, options["to_column"], maps) if file else None,
        read_checks(None, zone_file).zones,
    )


def _write_map(maps: Transitions, listed: list[int], path: Path) -> None:
    import numpy as np

    from cubemap.assessment.kernels import OUTSIDE
    from cubemap.assessment.streaming import blocks_of
    from cubemap.products.class_cog import writing_class_cog
    from cubemap.products.cog import as_ranges

    names = [maps.legend.names[index] for index in listed]
    with writing_class_cog(path, maps.geobox, names) as raster:
        values = np.full(len(maps.legend.names) - OUTSIDE, raster.nodata, raster.dtypes[0])
        values[listed] = range(len(listed))
        for window in blocks_of(maps.geobox):
            raster.write(values[maps.read(window)], 1, window=as_ranges(window))


def _write_table(summary: dict[str, Any], path: Path) -> None:
    import pandas as pd

    from cubemap.products.tables import write_csv

    rows = [
        (zone, one["from"], one["to"], one["mapped_ha"], *one["area_ha"].values())
        for zone, table in [(WHOLE_MAP, summary["transitions"]), *summary["zones"].items()]
        for one in table
    ]
    columns = ["zone", "from", "to", "mapped_ha", "area_ha", "low_ha", "high_ha"]
    write_csv(pd.DataFrame(rows, columns=columns), path)
