"""One level for each radar orbit, from the differences between pairs of them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cubemap.prepare.differences import Difference

SAME_ORBIT_MINUTES = 3
_MINUTES_A_DAY = 24 * 60

Levels = dict[str, dict[str, float]]
"""What to subtract, in dB, by band and orbit."""


def solve_levels(
    orbits: Sequence[str], differences: Iterable[Difference]
) -> list[dict[str, float]]:
    """Levels in dB, in groups of orbits that overlaps link. Each group's mean is 0.

    Each pair counts by its median, so a flood or a rainy day moves nothing, and least squares
    reconciles the pairs.
    """
    by_pair = defaultdict(list)
    for first, second, gap, count in differences:
        by_pair[first, second].append((gap, count))
    design, medians = np.zeros((len(by_pair), len(orbits))), np.zeros(len(by_pair))
    groups = {orbit: frozenset([orbit]) for orbit in orbits}
    for row, (pair, samples) in enumerate(sorted(by_pair.items())):
        gaps, counts = np.array(samples).T
        weight = np.sqrt(counts.sum())
        design[row, [orbits.index(orbit) for orbit in pair]] = weight, -weight
        medians[row] = weight * np.quantile(gaps, 0.5, weights=counts, method="inverted_cdf")
        linked = groups[pair[0]] | groups[pair[1]]
        groups |= dict.fromkeys(linked, linked)
    # Of all solutions, the one of least norm has a mean of 0 in each group.
    levels = dict(
        zip(orbits, np.linalg.lstsq(design, medians, rcond=1e-9)[0].tolist(), strict=True)
    )
    return [
        {orbit: levels[orbit] for orbit in group}
        for group in sorted(map(sorted, set(groups.values())))
    ]


def shift_to_anchor(levels: Mapping[str, float], anchor: Mapping[str, float]) -> float | None:
    """What to add so that the orbits shared with `anchor` have its mean. None if there are none."""
    shifts = [
        anchored - level
        for orbit, level in levels.items()
        for other, anchored in anchor.items()
        if _same_orbit(orbit, other)
    ]
    return float(np.mean(shifts)) if shifts else None


def _same_orbit(first: str, second: str) -> bool:
    """An orbit without a number is named after its time of day, which drifts a little."""
    clocks = [re.fullmatch(r"(\d\d):(\d\d)", name) for name in (first, second)]
    if not (clocks[0] and clocks[1]):
        return first == second
    apart = abs(
        60 * (int(clocks[0][1]) - int(clocks[1][1])) + int(clocks[0][2]) - int(clocks[1][2])
    )
    return min(apart, _MINUTES_A_DAY - apart) <= SAME_ORBIT_MINUTES
