"""The pixels of every parcel, stored in groups of neighbours.

A parcel is whole in one group, whatever tiles it crosses. Groups are anchored to the grid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.grid import Grid
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.pieces import read_arrays, write_arrays
from cubemap.runtime.storage import Folder
from cubemap.segment.runs import Runs, reach_of
from cubemap.window import Window


@dataclass(frozen=True)
class Shapes:
    """A group's parcels. `runs` counts them by their position in `ids`, which rise.

    `sizes` counts the pixel centres in each. A parcel of size 0 has one run all the same: the
    pixel that it lies in.
    """

    ids: NDArray[np.int64]
    sizes: NDArray[np.int64]
    runs: Runs


@dataclass(frozen=True, slots=True)
class Group:
    """Stored shapes: the window that holds them all, and a digest of them."""

    name: str
    reach: Window
    version: str

    def to_json(self) -> list[Any]:
        return [self.name, astuple(self.reach), self.version]

    @classmethod
    def from_json(cls, stored: list[Any]) -> Group:
        name, reach, version = stored
        return cls(name, Window(*reach), version)


@dataclass(frozen=True)
class Outlines:
    """All groups. It stays on the driver; a task is given `folder` and its own groups."""

    folder: Folder
    groups: tuple[Group, ...]

    @classmethod
    def from_json(cls, folder: Folder, groups: Iterable[list[Any]]) -> Outlines:
        return cls(folder, tuple(map(Group.from_json, groups)))

    def by_tile(self, grid: Grid) -> dict[Window, list[Group]]:
        """The groups that reach into each tile, for the tiles that have any."""
        found = defaultdict(list)
        for group in self.groups:
            for tile in grid.tiles_in(group.reach):
                found[tile].append(group)
        return dict(sorted(found.items()))


def write_shapes(folder: Folder, name: str, shapes: Shapes) -> Group:
    write_arrays(folder, name, [shapes.ids, shapes.sizes, shapes.runs])
    return Group(name, reach_of(shapes.runs), fingerprint(shapes))


def read_shapes(folder: Folder, group: Group) -> Shapes:
    return Shapes(*read_arrays(folder, group.name))
