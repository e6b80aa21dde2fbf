"""From how a reference was drawn to the strata that the estimators use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cubemap.assessment.estimators import Floats, Sample
from cubemap.inputs.classes import match_classes

Indices = NDArray[np.int64]
_SAME_AREA = 1e-3
_BEYOND_CHANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class StoredStrata:
    """The strata that a reference file carries. Only the ratios of `sizes` matter.

    `hectares` is the land that the sample was drawn from, where the file says.
    """

    names: list[str]
    sizes: Floats
    hectares: float | None = None
    pixels: Floats | None = None

    def are_classes(self, names: Sequence[str], mapped_ha: Floats) -> bool:
        """Whether the strata have the names and areas of the map's classes."""
        classes = np.array(match_classes(self.names, names))
        areas = self.sizes / self.sizes.sum() * (self.hectares or mapped_ha.sum())
        return min(classes) >= 0 and np.allclose(mapped_ha[classes], areas, rtol=_SAME_AREA)


def stratified_by_class(mapped: Indices, truth: Indices, mapped_ha: Floats) -> Sample:
    """A random sample in each of the map's classes."""
    counts = np.bincount(mapped, minlength=len(mapped_ha))
    return Sample(
        mapped=mapped,
        truth=truth,
        stratum=mapped,
        stratum_ha=mapped_ha,
        mapped_ha=mapped_ha,
        unsampled_ha=mapped_ha * (counts == 0),
        unknown_ha=mapped_ha[counts < 2].sum(),
    )


def simple_random(mapped: Indices, truth: Indices, mapped_ha: Floats) -> Sample:
    """A simple random sample, post-stratified by the map's classes.

    Classes with under two units are joined, with the next smallest if need be. That is sound
    here alone, where all land had the same chance. A class that is too large to have been missed
    by chance, such as an undeclared nodata value, was not sampled, and is joined with none.
    """
    counts = np.bincount(mapped, minlength=len(mapped_ha))
    n, shares = len(mapped), mapped_ha / mapped_ha.sum()
    chance_of_under_two = (1 - shares) ** (n - 1) * (1 + (n - 1) * shares)
    missed = (counts < 2) & (chance_of_under_two < _BEYOND_CHANCE)
    joined = (counts < 2) & (mapped_ha > 0) & ~missed
    if joined.any() and counts[joined].sum() < 2:
        joined[np.where(counts < 2, np.inf, mapped_ha).argmin()] = True
    stratum = np.where(joined, joined.argmax(), np.arange(len(counts)))
    return Sample(
        mapped=mapped,
        truth=truth,
        stratum=stratum[mapped],
        stratum_ha=np.bincount(stratum, mapped_ha, len(counts)).astype(float),
        mapped_ha=mapped_ha,
        unsampled_ha=mapped_ha * (missed & (counts == 0)),
        unknown_ha=mapped_ha[missed | (n < 2)].sum(),
    )


def other_strata(
    mapped: Indices, truth: Indices, mapped_ha: Floats, stratum: Indices, strata: StoredStrata
) -> Sample:
    """A random sample in each of some strata, such as the classes of an earlier map."""
    total = mapped_ha.sum()
    hectares = strata.sizes / strata.sizes.sum() * (strata.hectares or total)
    counts = np.bincount(stratum, minlength=len(hectares))
    on_map = np.bincount(stratum, mapped >= 0, len(hectares))
    # Units off the map show how much of the sampled land the map has lost, to within chance.
    share = (on_map / np.maximum(counts, 1))[counts >= 2]
    gauged = hectares[counts >= 2]
    chance = 3 * np.sqrt(gauged**2 @ (share * (1 - share) / (counts[counts >= 2] - 1)))
    beyond = total - min(gauged @ share + chance, gauged.sum())
    return Sample(
        mapped=mapped,
        truth=truth,
        stratum=stratum,
        stratum_ha=hectares,
        stratum_pixels=strata.pixels,
        mapped_ha=mapped_ha,
        unsampled_ha=np.zeros(len(mapped_ha)),
        unknown_ha=beyond if beyond > _SAME_AREA * total else 0,
    )
