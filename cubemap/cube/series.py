"""The groups of `cube.zarr`: one source's bands on (time, y, x)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray

from cubemap.cube.arrays import Array
from cubemap.cube.layout import consolidate, create_bands, lay_out_steps
from cubemap.errors import CubemapError, suggestion
from cubemap.grid import Grid
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.ledger import Ledger
from cubemap.runtime.storage import Folder, check_format
from cubemap.sensors import Band, Sensor
from cubemap.window import Window

CUBE = "cube.zarr"
FORMAT = 1
EPOCH = datetime(1970, 1, 1)

Level = Literal["observed", "prepared"]


@dataclass(frozen=True, kw_only=True)
class Series:
    """One source at one level. An undated source has one step, dated `EPOCH`.

    Observed steps are passes in the order of their arrival, which need not be that of `times`.
    `coordinates` holds text for each step, such as `orbit`; `notes` is stored with the group.
    """

    output: Folder
    level: Level
    source: str
    sensor: Sensor
    grid: Grid
    bands: tuple[Band, ...]
    times: tuple[datetime, ...]
    coordinates: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def folder(self) -> Folder:
        return self.output / CUBE / self.level / self.source

    @property
    def is_dated(self) -> bool:
        return self.times != (EPOCH,)

    def band(self, name: str) -> Band:
        return next(band for band in self.bands if band.name == name)

    def read(
        self, band: str, window: Window, steps: slice | Sequence[int] = slice(None)
    ) -> NDArray[Any]:
        """Stored numbers as (time, y, x), missing outside the region and the grid."""
        chosen = range(len(self.times))[steps] if isinstance(steps, slice) else steps
        return self.array(band).read(window, chosen)

    def write(
        self, band: str, tiles: Window, values: NDArray[Any], steps: slice = slice(None)
    ) -> None:
        self.array(band).write(tiles, values, steps.start or 0)

    def array(self, band: str) -> Array:
        if band not in self._arrays:
            self._arrays[band] = Array.open(self.folder / band)
        return self._arrays[band]

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        return {}


def stored_sources(output: Folder, level: Level) -> list[str]:
    return _attributes(output / CUBE / level).get("sources", [])


def find_series(output: Folder, level: Level, source: str) -> Series | None:
    """The stored series, finished or not."""
    stored = _attributes(output / CUBE / level / source).get("cubemap")
    if stored is None:
        return None
    check_format(f"The cube in {output}", stored["format"], FORMAT)
    return Series(
        output=output,
        level=level,
        source=source,
        sensor=stored["sensor"],
        grid=Grid.from_json(stored["grid"]),
        bands=tuple(Band(**band) for band in stored["bands"]),
        times=tuple(map(datetime.fromisoformat, stored["times"])),
        coordinates=stored["coordinates"],
        notes=stored["notes"],
    )


def open_series(output: Folder, level: Level, source: str) -> Series:
    """The stored series, for reading. An unfinished one would pass off holes as missing data."""
    series = find_series(output, level, source)
    if series is None:
        known = stored_sources(output, level)
        fix = suggestion(source, known) if known else "Check the path, or run the job first."
        raise CubemapError(f"{output} holds no {level} cube of the source '{source}'. {fix}")
    if not _attributes(series.folder)["finished"]:
        raise CubemapError(
            f"The {level} cube of '{source}' in {output} is unfinished. Run its job to the end."
        )
    return series


@contextmanager
def writing(series: Series, ledger: Ledger, fingerprints: dict[str, str]) -> Iterator[None]:
    """Lay the group out, and call it unfinished until the block has stored every unit.

    `ledger` holds the marks of the group's chunks, and `fingerprints` those that are wanted.
    """
    described = _describe(series)
    stored = _attributes(series.folder)
    has_bands = all((series.folder / band.name).version("zarr.json") for band in series.bands)
    is_current = has_bands and stored == {"cubemap": described, "finished": True}
    if is_current and fingerprints.items() <= ledger.done().items():
        yield
        return
    _set_attributes(series.output / CUBE, {})  # This drops the copy of the groups' metadata.
    before = find_series(series.output, series.level, series.source)
    if not (before and has_bands) or _layout(before) != _layout(series):
        ledger.clear()
        series.folder.delete("zarr.json")
        series.folder.clear()
        create_bands(series.folder, series.grid, series.bands)
    _set_attributes(series.folder, {"cubemap": described, "finished": False})
    for unit in ledger.done().keys() - fingerprints.keys():
        ledger.erase(unit)
    for outdated in before.coordinates if before else ():
        (series.folder / outdated).clear()
    lay_out_steps(series.folder, series.bands, series.times, series.coordinates)
    _list_source(series)
    yield
    _set_attributes(series.folder, {"cubemap": described, "finished": True})
    consolidate(series.output / CUBE)


def _layout(series: Series) -> str:
    return fingerprint(series.grid, sorted(series.bands, key=lambda band: band.name))


def _describe(series: Series) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "sensor": series.sensor,
        "grid": series.grid.to_json(),
        "bands": [asdict(band) for band in series.bands],
        "times": [time.isoformat() for time in series.times],
        "coordinates": series.coordinates,
        "notes": series.notes,
    }


def _attributes(folder: Folder) -> dict[str, Any]:
    return (folder.read_json("zarr.json") or {}).get("attributes", {})


def _set_attributes(folder: Folder, attributes: dict[str, Any]) -> None:
    folder.write_json(
        "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    )


def _list_source(series: Series) -> None:
    sources = {*stored_sources(series.output, series.level), series.source}
    _set_attributes(series.output / CUBE / series.level, {"sources": sorted(sources)})
