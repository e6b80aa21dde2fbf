import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.nonparametric.smoothers_lowess import lowess

from cubemap.prepare.loess import fill_linearly, loess
from cubemap.sensors import MISSING

DAYS = np.arange(31) * 12.0


def direct(y, days, target, radius, degree):
    """A weighted least-squares fit, its leverage and the window's values."""
    near = ~np.isnan(y) & (np.abs(days - target) < radius)
    if near.sum() <= degree:
        return np.nan, np.inf, y[near]
    x = (days[near] - target) / radius
    root = (1 - np.abs(x) ** 3) ** 1.5
    solver = np.linalg.pinv(np.vander(x, degree + 1, increasing=True) * root[:, None])[0]
    return solver @ (root * y[near]), solver @ solver, y[near]


def smooth(y, days, targets, radius=40, degree=2):
    arrays = (np.array(each, float) for each in (days, targets))
    return loess(np.array(y, float)[:, None], *arrays, radius=radius, degree=degree)[:, 0]


def gappy(seed, n_days=50, n_pixels=12, gaps=0.3):
    rng = np.random.default_rng(seed)
    days = rng.uniform(0, 365, n_days)
    y = np.rint(3000 * np.sin(days / 50)[:, None] + rng.normal(4000, 400, (n_days, n_pixels)))
    return np.where(rng.random(y.shape) < gaps, np.nan, y), days


def as_int16(y):
    return np.nan_to_num(y, nan=MISSING).astype(np.int16)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("delay", [0, 0.7])
def test_a_series_without_gaps_equals_the_direct_fit_to_its_ends(degree, delay):
    y = np.sin(DAYS / 40) + np.random.default_rng(1).normal(0, 0.05, len(DAYS))
    expected = [direct(y, DAYS + delay, day, 40, degree)[0] for day in DAYS]
    np.testing.assert_allclose(smooth(y, DAYS + delay, DAYS, degree=degree), expected, atol=1e-10)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-6), ("f4", 0.5), ("i2", 1)])
def test_gappy_irregular_series_equal_the_direct_fit_where_it_is_supported(seed, dtype, tolerance):
    y, days = gappy(seed)
    values = as_int16(y) if dtype == "i2" else y.astype(dtype)
    fitted = loess(values, days, DAYS, radius=40, degree=2)
    compared = 0
    for (step, pixel), actual in np.ndenumerate(fitted):
        fit, leverage, window = direct(y[:, pixel], days, DAYS[step], 40, 2)
        if leverage < 3.99 and window.min() <= fit <= window.max():
            assert actual == pytest.approx(fit, abs=tolerance)
            compared += 1
    assert compared > 0.6 * fitted.size


def test_degree_1_equals_statsmodels():
    rng = np.random.default_rng(2)
    days = np.sort(rng.uniform(0, 365, 80))
    y = np.sin(days / 50) + rng.normal(0, 0.2, 80)
    for target in DAYS[1:-1]:
        # statsmodels sets the radius by a count of neighbours: it is the distance to the last.
        radius = np.sort(np.abs(days - target))[19]
        expected = lowess(y, days, frac=20 / 80, it=0, xvals=[target])
        np.testing.assert_allclose(smooth(y, days, [target], radius, 1), expected, atol=1e-9)


@pytest.mark.parametrize("radius", [0.5, 1, 1.5, 2, 2.5, 3, 5, 40])
@pytest.mark.parametrize("degree", [1, 2])
def test_a_clean_line_comes_back_at_any_span(radius, degree):
    days = np.arange(5.0, 15)
    np.testing.assert_allclose(smooth(days, days, days, radius, degree), days, atol=1e-9)


def test_with_no_clear_date_all_is_missing():
    assert np.isnan(smooth([np.nan] * 3, [0, 12, 24], DAYS)).all()
    assert np.isnan(smooth([], [], DAYS)).all()


def test_one_clear_date_is_held_for_a_radius():
    fitted = smooth([np.nan, 7, np.nan], [88, 100, 112], [59, 60, 100, 140, 141])
    np.testing.assert_array_equal(fitted, [np.nan, 7, 7, 7, np.nan])


@pytest.mark.parametrize("apart", [12, 50, 80])
def test_two_clear_dates_are_joined_by_a_line(apart):
    targets = np.linspace(100, 100 + apart, 9)
    np.testing.assert_allclose(smooth([1, 3], [100, 100 + apart], targets), np.linspace(1, 3, 9))


@pytest.mark.parametrize("method", [fill_linearly, lambda *a, **k: loess(*a, **k, degree=2)])
def test_nothing_is_invented_deep_in_a_long_gap(method):
    y = np.where((DAYS > 100) & (DAYS < 250), np.nan, DAYS)[:, None]
    filled = method(y, DAYS, DAYS, radius=40)[:, 0]
    np.testing.assert_array_equal(np.isnan(filled), (DAYS > 96 + 40) & (DAYS < 252 - 40))


@given(seed=st.integers(0, 10**6), gaps=st.floats(0.1, 0.9))
def test_a_window_with_a_gap_never_overshoots(seed, gaps):
    y, days = gappy(seed, gaps=gaps)
    y = np.where(y > 4000, y + 5000, y)
    fitted = loess(y, days, DAYS, radius=40, degree=2)
    for (step, pixel), value in np.ndenumerate(fitted):
        distance = np.abs(days - DAYS[step])
        if np.isnan(y[distance < 40, pixel]).any() and not np.isnan(value):
            reach = y[distance <= 80, pixel]
            assert np.nanmin(reach) <= value <= np.nanmax(reach)


def test_a_hole_in_the_timeline_is_a_gap_too():
    days = np.array([0, 5, 10, 15, 60, 65, 70, 75])
    fitted = smooth([0, 0.3, 0.6, 0.9, 0.9, 0.6, 0.3, 0], days, np.arange(-20, 95))
    assert fitted.min() >= 0
    assert fitted.max() <= 0.9


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_pixel_depends_on_neither_its_neighbours_nor_the_order_of_passes(dtype):
    y, days = gappy(3, n_pixels=777)
    values = as_int16(y) if dtype == "i2" else (y / 7).astype(dtype)
    whole = loess(values, days, DAYS, radius=40, degree=2)
    order = np.argsort(days)
    for part in (slice(0, 1), slice(3, 12), slice(250, 777)):
        alone = loess(values[order, part], days[order], DAYS, radius=40, degree=2)
        np.testing.assert_array_equal(alone, whole[:, part])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_fit_that_int16_cannot_hold_does_not_wrap(sign):
    step = sign * np.where(DAYS < 180, 0, 32767).astype(np.int16)[:, None]
    fitted = loess(step, DAYS, DAYS, radius=40, degree=2)
    assert (sign * fitted[DAYS > 190].astype(int) > 29_000).all()


def test_infinity_is_missing():
    np.testing.assert_allclose(smooth([1, np.inf, 1, -np.inf, 1], DAYS[:5], DAYS[:5]), 1)


def test_linear_filling_equals_numpy():
    y, days = gappy(5, n_days=90)
    filled = fill_linearly(y, days, DAYS, radius=60)
    for pixel, actual in zip(y.T, filled.T, strict=True):
        clear = np.flatnonzero(~np.isnan(pixel))
        clear = clear[np.argsort(days[clear])]
        np.testing.assert_allclose(actual, np.interp(DAYS, days[clear], pixel[clear]))


def test_threads_change_no_bit():
    random, days = np.random.default_rng(0), np.arange(0.0, 100, 12)
    values = random.normal(size=(len(days), 30_001)).astype(np.float32)
    values[random.random(values.shape) < 0.3] = np.nan
    one, three = (loess(values, days, days, radius=40, degree=2, threads=n) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
