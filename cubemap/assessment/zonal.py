"""Class areas by zone that add up to the region's estimates and to each zone's own area.

A zone's mapped areas are corrected by the region's error rates, and then by how the zone's own
units depart from those rates. This regression estimator stays nearly unbiased where a zone's
errors are unlike the region's. Raking then makes the table add up both ways.
"""

import numpy as np
from numpy.typing import NDArray

from cubemap.assessment.estimators import Estimates, Floats, Sample, Z, group_sums

UNITS_FOR_AN_INTERVAL = 30
_PRIOR_ERRORS = 3
_UNSEEN_ERRORS = 0.1
_LEAST_SHARE_OF_EXPECTED = 0.05


def estimate_zones(sample: Sample, zone: NDArray[np.int64], mapped_ha: Floats) -> Estimates:
    """Hectares by (zone, class), from each unit's zone and the mapped hectares by (zone, class).

    A zone with too few units takes the region's error rates, and has no interval.
    """
    on_map, land = sample.mapped >= 0, mapped_ha.sum(axis=1)
    counts = np.bincount(zone[on_map], minlength=len(land))
    enough = (counts >= UNITS_FOR_AN_INTERVAL) & (land > 0)
    rates = _error_rates(sample)
    residuals = sample.weights[:, None] * (
        sample.flags(sample.truth) - rates[sample.mapped * on_map]
    )
    expected, departures = mapped_ha @ rates, group_sums(residuals, zone, len(land))
    if land[~enough].any():  # Thin zones share what their units say together.
        trust = min(counts[~enough].sum() / UNITS_FOR_AN_INTERVAL, 1)
        shares = land[~enough] / land[~enough].sum()
        departures[~enough] = trust * np.outer(shares, departures[~enough].sum(axis=0))
    start = np.maximum(expected + departures, _LEAST_SHARE_OF_EXPECTED * expected)
    value = rake(start, land, sample.matrix.sum(axis=0))

    seen = group_sums(residuals**2, zone, len(land))
    foreseen = _expected_variance(sample, rates, mapped_ha, value)
    cubes, squares = (np.bincount(zone, sample.weights**power, len(land)) for power in (3, 2))
    one_error = np.divide(cubes, squares, where=enough, out=land * np.nan)[:, None] ** 2
    margin = Z * np.sqrt(_blend(seen, foreseen, one_error))
    margin += _unknown_ha(sample, mapped_ha)[:, None]
    return Estimates.around(value, margin, margin, land[:, None])


def rake(table: Floats, row_sums: Floats, column_sums: Floats) -> Floats:
    """Scale rows and columns in turn until both add up (Deming and Stephan, 1940)."""
    # A trace in every cell ensures that a solution exists.
    table = table + 1e-12 * np.outer(row_sums, column_sums) / row_sums.sum()
    for _ in range(100_000):
        table *= _quotient(column_sums, table.sum(axis=0))
        table *= _quotient(row_sums, table.sum(axis=1))[:, None]
        if np.allclose(table.sum(axis=0), column_sums, rtol=1e-10, atol=0):
            break
    return np.minimum(table, row_sums[:, None])


def _error_rates(sample: Sample) -> Floats:
    """The share of each mapped class (row) that is truly each class (column)."""
    matrix = sample.matrix + np.diag(sample.matrix.sum(axis=1) == 0)
    return matrix / matrix.sum(axis=1, keepdims=True)


def _expected_variance(sample: Sample, rates: Floats, mapped_ha: Floats, true_ha: Floats) -> Floats:
    """The variance that a zone would have if it erred as the region does.

    A zone's own units often hold no error of a class, and so understate its variance. Errors
    may follow the mapped classes or the true ones; the larger of the two variances is taken.
    """
    flags = sample.flags(sample.mapped)
    weight = _quotient(sample.weights**2 @ flags, sample.weights @ flags)[:, None]
    by_mapped = mapped_ha @ (weight * rates * (1 - rates))
    mapped_as = _quotient(sample.matrix, sample.matrix.sum(axis=0))
    by_true = true_ha * (weight * mapped_as * (1 - 2 * rates)).sum(axis=0)
    return np.maximum(by_mapped, by_true + mapped_ha @ (weight * rates**2))


def _blend(seen: Floats, foreseen: Floats, one_error: Floats) -> Floats:
    """The variance that a zone's units show, but no less than its level of error foretells.

    `one_error` is the variance that one wrong unit adds to a class; it adds to two classes.
    """
    prior = 2 * _PRIOR_ERRORS * one_error
    level = (seen.sum(axis=1, keepdims=True) + prior) / (
        foreseen.sum(axis=1, keepdims=True) + prior
    )
    return np.maximum(seen, level * foreseen) + _UNSEEN_ERRORS * one_error


def _unknown_ha(sample: Sample, mapped_ha: Floats) -> Floats:
    """Each zone's part of the land whose error the sample cannot gauge."""
    unsampled = mapped_ha @ (sample.unsampled_ha > 0)
    return (
        unsampled + max(sample.unknown_ha - unsampled.sum(), 0) * mapped_ha.sum(1) / mapped_ha.sum()
    )


def _quotient(top: Floats, bottom: Floats) -> Floats:
    return np.divide(top, bottom, where=bottom > 0, out=np.zeros(np.broadcast(top, bottom).shape))
