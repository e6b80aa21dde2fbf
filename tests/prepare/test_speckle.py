import numpy as np
import pytest

from cubemap.prepare.speckle import refined_lee
from tests.prepare.cubes import prepare, times_of, values_of, write_observed

ONES = np.ones((7, 7), bool)
ROW, COL = np.indices((7, 7))
# Each edge's gradient mask on the nine means, then the mean and the window on either side of it.
EDGES = [
    ([[-1, 0, 1], [-1, 0, 1], [-1, 0, 1]], ((1, 2), COL >= 3), ((1, 0), COL <= 3)),
    ([[-1, -1, -1], [0, 0, 0], [1, 1, 1]], ((2, 1), ROW >= 3), ((0, 1), ROW <= 3)),
    ([[-1, -1, 0], [-1, 0, 1], [0, 1, 1]], ((2, 2), ROW + COL >= 6), ((0, 0), ROW + COL <= 6)),
    ([[0, -1, -1], [1, 0, -1], [1, 1, 0]], ((2, 0), np.tril(ONES)), ((0, 2), np.triu(ONES))),
]


def textbook(window):
    parts = np.lib.stride_tricks.sliding_window_view(window, (3, 3))[::2, ::2]
    means, variances = np.nanmean(parts, (2, 3)), np.nanvar(parts, (2, 3), ddof=1)
    noise = np.sort(variances / means**2, axis=None)[:5].mean()
    _, *sides = max(EDGES, key=lambda edge: abs((edge[0] * means).sum()))
    _, half = min(sides, key=lambda side: abs(means[side[0]] - means[1, 1]))
    mean, variance = np.nanmean(window[half]), np.nanvar(window[half], ddof=1)
    gain = max((variance - mean**2 * noise) / (1 + noise), 0) / variance
    return mean + gain * (window[3, 3] - mean)


def speckled(clean, seed=0):
    return (clean * np.random.default_rng(seed).gamma(4.4, 1 / 4.4, clean.shape)).astype("f4")


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_it_equals_the_filter_written_out_pixel_by_pixel(gaps):
    rng = np.random.default_rng(1)
    power = speckled(np.kron(rng.uniform(0.01, 0.3, (4, 5)), np.ones((6, 6))))
    power[rng.random(power.shape) < gaps] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(power.astype(float), (7, 7))
    expected = [[textbook(window) for window in row] for row in windows]
    np.testing.assert_allclose(refined_lee(power), expected, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_clean_edge_stays_sharp(axis):
    power = np.where(np.indices((20, 20))[axis] < 10, 0.02, 0.3).astype("f4")
    np.testing.assert_allclose(refined_lee(power), power[3:-3, 3:-3], rtol=1e-5)


def test_a_lone_pixel_keeps_its_value_and_missing_ones_stay_missing():
    power = np.full((9, 9), np.nan, "f4")
    power[4, 4] = 0.1
    np.testing.assert_array_equal(refined_lee(power), power[3:-3, 3:-3])


def test_the_stage_filters_in_linear_power(tmp_path):
    decibels = 10 * np.log10(speckled(np.full((1, 96, 96), 0.1)))
    observed = write_observed(tmp_path, {"vv": decibels}, times_of([0]))
    filtered = values_of(prepare(observed, speckle="refined-lee"), "vv")[0]
    # The mean of the decibels is 0.5 dB below the true power.
    assert np.mean(10 ** (filtered / 10)) == pytest.approx(0.1, rel=0.04)
    assert filtered.std() < decibels.std() / 2.5
