"""The few layers that are segmented in place of the whole series, in units of their own noise.

Noise is what tells near pixels of one field apart. Components are ranked by their spread over
their noise (the minimum noise fraction of Green and others, 1988), so that units do not matter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cubemap.cube.encoding import as_float
from cubemap.sensors import MISSING

MOST_COMPONENTS = 8
CANDIDATES = 24
"""Smoothing leaves the later principal components little but rounding, so they are left out."""
LAG = 2
"""The distance between the pixels of a pair. Adjacent ones share noise through resampling."""
PAIRS = 20_000
WITHIN_FIELDS = 0.7
"""The share of pairs, the most alike, that are taken to lie in one field."""
LEAST_SIGNAL = 0.15
NOISE_FLOOR = 1e-4

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Projection:
    """layers = `weights` (layer, feature) @ (features - `centre`). A missing value adds nothing."""

    centre: Values
    weights: Values

    def __call__(self, stored: NDArray[Any]) -> Values:
        """(y, x, layer) from stored (feature, y, x). The window does not change a pixel."""
        layers = _project(stored.reshape(len(stored), -1), self.centre, self.weights)
        return layers.reshape(*stored.shape[1:], -1)


def near_pairs(windows: Sequence[NDArray[Any]], valid: Sequence[NDArray[np.bool_]]) -> Values:
    """(2, pair, feature): a seeded sample of valid pixels `LAG` apart, in stored units."""
    random, found = np.random.default_rng(0), []
    for values, mask in zip(windows, valid, strict=True):
        for down, across in ((0, LAG), (LAG, 0)):
            moved = mask[down:, across:]
            places = np.argwhere(moved & mask[: moved.shape[0], : moved.shape[1]])
            count = min(PAIRS // (2 * len(windows)), len(places))
            y, x = random.choice(places, count, replace=False).T
            found.append([values[:, y, x].T, values[:, y + down, x + across].T])
    return as_float(np.concatenate(found, axis=1))


def fit_components(pairs: Values, labelled: Values | None = None) -> Projection:
    """The leading components. (n, feature) `labelled` pixels bring in covers that `pairs` miss."""
    centre, spread = _centre_and_spread(pairs[0])
    signal = _covariance((pairs[0] - centre) / spread)
    if labelled is not None:
        signal = (signal + _covariance((labelled - centre) / spread)) / 2
    variances, axes = np.linalg.eigh(signal)
    axes = axes[:, -CANDIDATES:] / np.sqrt(variances[-CANDIDATES:].clip(0) + NOISE_FLOOR)
    noise = _noise(np.nan_to_num((pairs[0] - pairs[1]) / spread) @ axes)
    shares, turns = np.linalg.eigh(noise)
    # A component of noise alone has about the share of the noisiest one.
    is_signal = shares < (1 - LEAST_SIGNAL) * min(shares[-1], 1) if len(shares) > 3 else shares > 0
    count = np.clip(is_signal.sum(), 3, MOST_COMPONENTS)
    weights = (axes @ turns / np.sqrt(shares)).T[:count] / spread
    return Projection(centre.astype(np.float32), np.ascontiguousarray(weights, np.float32))


def fit_features(pairs: Values, chosen: Sequence[int]) -> Projection:
    """The `chosen` features as they are, each in units of its noise."""
    centre, spread = _centre_and_spread(pairs[0])
    noise = _noise(np.nan_to_num((pairs[0] - pairs[1]) / spread)[:, chosen])
    weights = np.diag(1 / spread)[list(chosen)] / np.sqrt(noise.diagonal())[:, None]
    return Projection(centre.astype(np.float32), weights.astype(np.float32))


def _centre_and_spread(values: Values) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    known = np.ma.masked_invalid(values.astype(np.float64))
    spread = known.std(axis=0).filled(0)
    return known.mean(axis=0).filled(0), np.where(spread > 0, spread, np.inf)


def _covariance(centred: NDArray[np.float64]) -> NDArray[np.float64]:
    filled = np.nan_to_num(centred)
    return filled.T @ filled / max(len(filled), 1)


def _noise(differences: NDArray[np.float64]) -> NDArray[np.float64]:
    """The covariance of one pixel's noise, from the pairs that do not straddle a border."""
    from scipy.stats import chi2

    n_layers, kept = differences.shape[1], differences
    # How much of a normal distribution's variance is left when its tails are cut off.
    left = chi2.cdf(chi2.ppf(WITHIN_FIELDS, n_layers), n_layers + 2) / WITHIN_FIELDS
    for _ in range(4):
        noise = _covariance(kept) / left / 2 + NOISE_FLOOR * np.eye(n_layers)
        distance = (differences @ np.linalg.inv(noise) * differences).sum(axis=1)
        kept = differences[np.argsort(distance)[: round(WITHIN_FIELDS * len(distance))]]
    return noise


@njit(cache=True, nogil=True)
def _project(stored: NDArray[Any], centre: Values, weights: Values) -> Values:
    """Unlike a BLAS product, this adds in one order whatever the number of pixels."""
    n_layers, stretch = len(weights), 512
    layers = np.empty((stored.shape[1], n_layers), np.float32)
    sums, centred = np.empty((n_layers, stretch), np.float32), np.empty(stretch, np.float32)
    for first in range(0, stored.shape[1], stretch):
        sums[:] = 0
        n = min(stretch, stored.shape[1] - first)
        for feature in range(len(stored)):
            values, middle = stored[feature, first : first + n], centre[feature]
            for i in range(n):
                known = (values[i] == values[i]) & (values[i] != MISSING)
                centred[i] = np.float32(values[i]) - middle if known else np.float32(0)
            for k in range(n_layers):
                weight, total = weights[k, feature], sums[k]
                for i in range(n):
                    total[i] += weight * centred[i]
        for i in range(n):
            for k in range(n_layers):
                layers[first + i, k] = sums[k, i]
    return layers
