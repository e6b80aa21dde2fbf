"""A simulated radar year of 30 dates, from the catalog to the map, beside the ready-made stack."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.counties import FOLDER, County
from benchmarks.processes import Usage, python
from benchmarks.report import Row

PIXELS = ["parcels=null"]
PARCELS = ["parcels={method: multiresolution}"]


def run_command(county: County, output: Path, settings: list[str], *extra: str, **how) -> Usage:
    overrides = [part for each in [f"output={output}", *settings] for part in ("--set", each)]
    return python("-m", "cubemap", "run", county.job, *overrides, *extra, **how)


def run_ready_made(county: County, output: Path, *, parcels: bool) -> Usage:
    arguments = [county.catalog, county.inputs / "labels.gpkg", output] + ["--parcels"] * parcels
    return python("-m", "benchmarks.ready_made", *arguments)


def compare(size: int, bar: float | None, *, parcels: bool) -> Iterator[Row]:
    county, settings = County.simulate(size), PARCELS if parcels else PIXELS
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        ours, theirs = Path(folder, "cubemap"), Path(folder, "peer")
        first = run_command(county, ours, settings)
        again = run_command(county, ours, settings)
        peer = run_ready_made(county, theirs, parcels=parcels)
        right = [county.accuracy(each / "map.tif") for each in (ours, theirs)]
    work = f"Whole job {'with parcels' if parcels else 'by pixel'}, {size} x {size}"
    note = "{:.1%} of pixels right, against {:.1%}".format(*right)
    yield Row(work, "ready-made stack", first.seconds, peer.seconds, bar, note)
    if parcels and size == 2048:
        yield Row(
            "Its rerun, with nothing changed", "its first run", again.seconds, first.seconds, 5
        )


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:  # A fresh install compiles its kernels once.
        run_command(County.simulate(256), Path(folder), PARCELS)
    yield from compare(512, None, parcels=True)
    yield from compare(2048, 2, parcels=False)
    yield from compare(2048, 2.5, parcels=True)
    yield from compare(4096, 4, parcels=True)
