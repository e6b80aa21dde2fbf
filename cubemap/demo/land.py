"""The simulated land, in pixel coordinates: districts between roads, cut into fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.random import Generator
from numpy.typing import NDArray

from cubemap.demo.covers import BUILT_UP, COVERS, FOREST, OPEN_WATER

Shapes = NDArray[Any]

FIELDS_PER_DISTRICT = 30
ROAD_HALF_WIDTH = 0.6
# A cover that is no crop, and the range of its radius as a share of a district's width.
LANDMARKS = ((BUILT_UP, 0.1, 0.22), (FOREST, 0.2, 0.45), (OPEN_WATER, 0.06, 0.14))


@dataclass(frozen=True)
class Land:
    """Polygons that do not overlap, and the cover of each. What lies between them is road."""

    polygons: Shapes
    covers: NDArray[np.integer]


def draw_land(size: int, field_px: float, n_covers: int, rng: Generator) -> Land:
    width = min(np.sqrt(field_px * FIELDS_PER_DISTRICT), size / 2)
    cells = _partition(size, rng.uniform(0, size, (round((size / width) ** 2), 2)))
    districts = shapely.buffer(cells, -ROAD_HALF_WIDTH, join_style="mitre")
    covers, radii = _landmark_sizes(len(districts), rng)
    river, landmarks = _river(size, rng), _blobs(shapely.centroid(cells), radii * width, rng)
    banks = shapely.difference(districts, river)
    fields = _cut_into_fields(shapely.difference(banks, landmarks), field_px, rng)
    shares = np.array([cover.share for cover in COVERS[:n_covers]])
    polygons, origins = _polygons(
        np.concatenate(
            [fields, shapely.intersection(banks, landmarks), shapely.intersection(cells, river)]
        )
    )
    crops = rng.choice(n_covers, len(fields), p=shares / shares.sum())
    return Land(polygons, np.concatenate([crops, covers, np.full(len(cells), OPEN_WATER)])[origins])


def draw_townships(size: int, rng: Generator) -> Shapes:
    """Six, of about equal size."""
    places = np.indices((3, 2)).reshape(2, -1).T + rng.uniform(0.25, 0.75, (6, 2))
    return _partition(size, places / (3, 2) * size)


def _partition(size: int, centres: NDArray[np.floating]) -> Shapes:
    """Convex cells that cover the square."""
    square = shapely.box(0, 0, size, size)
    seeds = shapely.multipoints(centres)
    cells = shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=square))
    return shapely.intersection(cells, square)


def _landmark_sizes(n: int, rng: Generator) -> tuple[NDArray[np.integer], NDArray[np.floating]]:
    covers, smallest, largest = rng.permutation(np.resize(LANDMARKS, (n, 3))).T
    return covers.astype(int), rng.uniform(smallest, largest, n)


def _blobs(centres: Shapes, radii: NDArray[np.floating], rng: Generator) -> Shapes:
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    phases = rng.uniform(0, 2 * np.pi, (3, len(radii), 1))
    lobes = sum(np.sin(k * angles + phase) / k for k, phase in zip((2, 3, 5), phases, strict=True))
    reach = radii[:, None] * (1 + 0.4 * lobes)
    outlines = np.stack([reach * np.cos(angles), reach * np.sin(angles)], axis=-1)
    starts = shapely.get_coordinates(centres) + rng.normal(0, 1, (len(radii), 2)) * radii[:, None]
    return shapely.polygons(starts[:, None] + outlines)


def _river(size: int, rng: Generator) -> Any:
    x = np.arange(-8, size + 16, 4)
    first, second = rng.uniform(0, 2 * np.pi, 2)
    y = 0.3 * size + 0.35 * x + 30 * np.sin(x / 55 + first) + 9 * np.sin(x / 19 + second)
    return shapely.linestrings(x, y).buffer(np.clip(size / 100, 2, 6))


def _cut_into_fields(farmland: Shapes, field_px: float, rng: Generator) -> Shapes:
    """Halve each piece, roughly along its district's bearing, until it is as small as it draws."""
    bearings = rng.uniform(0, np.pi, len(farmland))
    usual_px = field_px * rng.lognormal(0.2, 0.6, len(farmland))
    pieces, districts = _polygons(farmland)
    fields = []
    while len(pieces):
        small = shapely.area(pieces) < usual_px[districts] * rng.lognormal(0, 0.7, len(pieces))
        fields.append(pieces[small])
        pieces, districts = pieces[~small], districts[~small]
        sides = _one_side(pieces, bearings[districts], rng)
        halves = [shapely.intersection(pieces, sides), shapely.difference(pieces, sides)]
        pieces, origins = _polygons(np.concatenate(halves))
        districts = np.tile(districts, 2)[origins]
    return np.concatenate(fields)


def _one_side(pieces: Shapes, bearings: NDArray[np.floating], rng: Generator) -> Shapes:
    """For each piece, all that lies on one side of a bent line across its longer extent."""
    n = len(pieces)
    centres = shapely.get_coordinates(shapely.centroid(pieces)) @ [1, 1j]
    corners, owners = shapely.get_coordinates(pieces, return_index=True)
    turned = (corners @ [1, 1j] - centres[owners]) * np.exp(-1j * bearings[owners])
    along, across = np.zeros((2, n))
    np.maximum.at(along, owners, np.abs(turned.real))
    np.maximum.at(across, owners, np.abs(turned.imag))
    bearings = bearings + np.pi / 2 * (across * rng.lognormal(0, 0.4, n) > along)
    outline = np.array([-3j, -0.2j, 0.2j, 3j, 3 + 3j, 3 - 3j])
    outline = outline + rng.uniform(-0.2, 0.2, (n, 1)) + rng.normal(0, 0.025, (n, 6))
    stretch = np.hypot(along, across) * np.exp(1j * (bearings + rng.normal(0, 0.07, n)))
    placed = centres[:, None] + outline * stretch[:, None]
    return shapely.polygons(np.stack([placed.real, placed.imag], axis=-1))


def _polygons(shapes: Shapes) -> tuple[Shapes, NDArray[np.integer]]:
    """The parts larger than a few pixels, and the index of the shape that each came from."""
    parts, origins = shapely.get_parts(shapes, return_index=True)
    large = shapely.area(parts) > 3
    return parts[large], origins[large]
