"""How many reference units to draw in each class."""

import numpy as np
from numpy.typing import NDArray

from cubemap.assessment.estimators import Floats, Z
from cubemap.errors import CubemapError

Counts = NDArray[np.int64]

RARE_CLASS_UNITS = 50
MAX_UNITS = 1_000_000
_FINEST = 1e-9
"""A finer precision needs every pixel too, and its size would overflow."""


def cochran_size(shares: Floats, accuracies: Floats, precision: float) -> int:
    """Units for an overall accuracy within +/- `precision` (Olofsson et al. 2014, equation 13)."""
    return int(np.ceil((shares @ np.sqrt(accuracies * (1 - accuracies)) * Z / precision) ** 2))


def expected_precision(shares: Floats, accuracies: Floats, counts: Counts, pixels: Counts) -> float:
    """Half the 95% interval of overall accuracy, if the classes have these user's accuracies."""
    variances = accuracies * (1 - accuracies) / counts * (counts < pixels)
    return float(Z * np.sqrt(shares**2 @ variances))


def allocate(shares: Floats, pixels: Counts, size: int, minimum: int | None = None) -> Counts:
    """`size` units in proportion to area, with at least `minimum` a class and at most its pixels.

    By default a rare class gets 50, or fewer if such minimums would take over half the sample.
    """
    if minimum is None:
        minimum = int(np.clip(size // (2 * len(shares)), 2, RARE_CLASS_UNITS))
    least, most = np.minimum(minimum, pixels), min(int(pixels.sum()), MAX_UNITS)
    if not least.sum() <= size <= most:
        raise CubemapError(
            f"A sample of {size:,} does not fit {len(shares)} classes with {minimum} units "
            f"each on {pixels.sum():,} pixels. Ask for {least.sum():,} to {most:,} units."
        )
    low, high = 0.0, size / shares.min()
    for _ in range(200):
        middle = (low + high) / 2
        fits = np.clip(middle * shares, least, pixels).sum() <= size
        low, high = (middle, high) if fits else (low, middle)
    exact = np.clip(low * shares, least, pixels)
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: size - counts.sum()]] += 1
    return counts


def allocate_for(
    shares: Floats, pixels: Counts, accuracies: Floats, precision: float, minimum: int | None = None
) -> Counts:
    """Cochran's size, raised until the precision holds with the units that rare classes take."""
    minimum = minimum or RARE_CLASS_UNITS
    size = cochran_size(shares, accuracies, max(precision, _FINEST))
    size = max(size, int(np.minimum(minimum, pixels).sum()))
    while True:
        counts = allocate(shares, pixels, min(size, int(pixels.sum())), minimum)
        if expected_precision(shares, accuracies, counts, pixels) <= precision:
            return counts
        size += 1 + size // 500
