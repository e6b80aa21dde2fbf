"""What covers the simulated land, and how each cover looks through the year."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

POLARISATIONS = ("vv", "vh")
BAND_METRES = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "B11": 20}

Spectrum = tuple[float, float, float, float, float]
SOIL: Spectrum = (0.08, 0.11, 0.15, 0.22, 0.29)
LEAVES: Spectrum = (0.03, 0.06, 0.035, 0.40, 0.18)
WATER: Spectrum = (0.045, 0.055, 0.04, 0.03, 0.015)
ROOFS: Spectrum = (0.12, 0.14, 0.16, 0.21, 0.25)
ALL_YEAR = ((-200, 600),)


@dataclass(frozen=True)
class Cover:
    """`seasons` run from green-up to harvest, in days of the year.

    Backscatter goes from `bare_db` to `grown_db` (VV, VH), and reflectance from `ground` to
    leaves, as the cover grows. `share` is a crop's weight among the fields.
    """

    name: str
    share: float
    seasons: tuple[tuple[int, int], ...]
    grown_db: tuple[float, float]
    bare_db: tuple[float, float] = (-11.5, -19.5)
    ground: Spectrum = SOIL
    leafiness: float = 0.9


COVERS = (
    Cover("sugarcane", 36, ((135, 335),), (-8.6, -14.8)),
    Cover("rice", 20, ((115, 195), (240, 305)), (-9.5, -15.8), (-14.5, -22), WATER),
    Cover("maize", 18, ((120, 235),), (-8.4, -15)),
    Cover("forest", 3, ALL_YEAR, (-8, -13.8)),
    Cover("water", 0, (), (-20, -26), (-20, -26), WATER),
    Cover("built-up", 0, (), (-5.5, -13.5), (-5.5, -13.5), ROOFS),
    Cover("cassava", 13, ((155, 310),), (-9.3, -15.6), leafiness=0.8),
    Cover("orchard", 9, ALL_YEAR, (-9.3, -15.6), leafiness=0.65),
    Cover("peanut", 8, ((105, 200),), (-9.8, -16.8), leafiness=0.75),
    Cover("vegetables", 7, ((-30, 70), (290, 400)), (-9, -16), leafiness=0.7),
    Cover("soybean", 7, ((200, 290),), (-8.8, -15.4)),
    Cover("fallow", 5, ((150, 290),), (-11, -18), leafiness=0.4),
)
FOREST, OPEN_WATER, BUILT_UP = 3, 4, 5


def class_names(n_classes: int) -> list[str]:
    """The class of each cover in use. With too few classes for them, the last one is "other"."""
    names = [cover.name for cover in COVERS[: max(n_classes, BUILT_UP + 1)]]
    if n_classes == len(names):
        return names
    return [name if index < n_classes - 1 else "other" for index, name in enumerate(names)]


@dataclass(frozen=True)
class Patches:
    """Each patch of land's cover, and how it departs from the cover's norm."""

    covers: NDArray[np.integer]
    delay_days: NDArray[np.floating]
    vigour: NDArray[np.floating]
    level_db: NDArray[np.floating]
    brightness: NDArray[np.floating]

    @classmethod
    def draw(cls, covers: NDArray[np.integer], rng: np.random.Generator) -> Patches:
        n = len(covers)
        return cls(
            covers,
            delay_days=rng.normal(0, 12, n),
            vigour=rng.uniform(0.8, 1.1, n),
            level_db=rng.normal(0, 0.45, n) + rng.normal(0, 0.3, (len(POLARISATIONS), n)),
            brightness=rng.lognormal(0, 0.1, (len(BAND_METRES), n)),
        )

    def growth(self, day: int) -> NDArray[np.floating]:
        """0 for bare ground, and about 1 for a full crop."""
        growth = np.zeros(len(self.covers))
        for index, cover in enumerate(COVERS):
            own = self.covers == index
            days = day - self.delay_days[own]
            for start, end in cover.seasons:
                growth[own] += (np.tanh((days - start) / 24) - np.tanh((days - end) / 12)) / 2
        return growth.clip(0) * self.vigour

    def backscatter_db(self, day: int) -> NDArray[np.floating]:
        """(polarisation, patch)"""
        bare, grown = self._trait("bare_db"), self._trait("grown_db")
        return bare + (grown - bare) * self.growth(day) + self.level_db

    def reflectance(self, day: int) -> NDArray[np.floating]:
        """(band, patch)"""
        leaves = self.growth(day) * self._trait("leafiness")
        mixed = self._trait("ground") * (1 - leaves) + np.outer(LEAVES, leaves)
        return mixed * self.brightness

    def _trait(self, name: str) -> NDArray[np.floating]:
        return np.array([getattr(cover, name) for cover in COVERS])[self.covers].T
