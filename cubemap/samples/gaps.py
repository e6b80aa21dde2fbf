"""Missing features: how many a model can bear, and training on those that the region has."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.encoding import is_missing
from cubemap.cube.stack import Feature

BEARABLE_EXCESS = 0.35
"""A pixel may lack this much more of a source's features than the training pixels did."""
WHOLE_SOURCE = 0.999


def missing_shares(values: NDArray[Any], features: Sequence[Feature]) -> dict[str, NDArray[Any]]:
    """By source, the share of its features that each pixel of (feature, ...) lacks."""
    sources = np.array([feature.source for feature in features])
    counts = {str(source): np.zeros(values.shape[1:], np.uint16) for source in np.unique(sources)}
    for source, layer in zip(sources, values, strict=True):
        counts[source] += is_missing(layer)
    return {source: count / np.sum(sources == source) for source, count in counts.items()}


def too_sparse(
    values: NDArray[Any], features: Sequence[Feature], limits: Mapping[str, float] | None = None
) -> NDArray[np.bool_]:
    """Pixels that lack more of a source than its limit. Without limits: the whole of one."""
    shares = missing_shares(values, features)
    return np.any([share > (limits or {}).get(s, WHOLE_SOURCE) for s, share in shares.items()], 0)


def missing_limits(values: NDArray[Any], features: Sequence[Feature]) -> dict[str, float]:
    """The limit for each source, given the (feature, sample) values that a model learnt from."""
    return {
        source: min(round(float(np.quantile(share, 0.99)) + BEARABLE_EXCESS, 3), WHOLE_SOURCE)
        for source, share in missing_shares(values, features).items()
    }


def with_gaps_of(
    region: NDArray[np.float32], values: NDArray[np.float32], features: Sequence[Feature], seed: int
) -> NDArray[np.float32]:
    """`values`, half of them with the gaps of a random pixel of `region` added.

    Labels are often gathered where the sky was clear. Both arrays are (pixel, feature).
    """
    gaps = np.isnan(region[~too_sparse(region.T, features)])
    if not gaps.any():
        return values
    random = np.random.default_rng(seed)
    gapped = np.where(gaps[random.integers(len(gaps), size=len(values))], np.nan, values)
    chosen = (random.random(len(values)) < 0.5) & ~too_sparse(gapped.T, features)
    return np.where(chosen[:, None], gapped, values)
