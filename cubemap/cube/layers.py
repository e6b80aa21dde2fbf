"""Single rasters that stages hand to each other, such as the classes of the pixels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from cubemap.cube.arrays import Array, create_array
from cubemap.grid import Grid
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.runner import Runner
from cubemap.runtime.storage import Folder
from cubemap.window import Window


@dataclass(frozen=True)
class Layer:
    """A (y, x) array on the grid. Tiles that were never written read as `fill`."""

    folder: Folder
    grid: Grid
    fill: int

    def read(self, window: Window) -> NDArray[Any]:
        return self._array.read(window, [0])[0]

    def write(self, tiles: Window, values: NDArray[Any]) -> None:
        self._array.write(tiles, values[None])

    @cached_property
    def _array(self) -> Array:
        return Array.open(self.folder)


def open_layer(
    runner: Runner, step: str, name: str, grid: Grid, dtype: str, fill: int, chunk: int = 0
) -> Layer:
    """The layer that `step` writes. One that is absent or on another grid starts empty."""
    folder = runner.work / "layers" / name
    layout = fingerprint(grid, dtype, fill, chunk)
    if (folder.read_json("zarr.json") or {}).get("attributes") != {"layout": layout}:
        runner.ledger(step).clear()
        folder.clear()
        create_array(
            folder,
            dtype,
            shape=grid.window.shape,
            chunks=(chunk or grid.tile,) * 2,
            fill_value=fill,
            attributes={"layout": layout},
        )
    return Layer(folder, grid, fill)


@dataclass(frozen=True)
class Versions:
    """The fingerprint of each tile of something stored. It stays on the driver."""

    grid: Grid
    by_tile: dict[Window, str]

    def of(self, window: Window | None = None) -> str:
        """One fingerprint for the tiles that `window` touches, or for all."""
        tiles = self.grid.tiles if window is None else self.grid.tiles_in(window)
        return fingerprint([self.by_tile[tile] for tile in tiles])
