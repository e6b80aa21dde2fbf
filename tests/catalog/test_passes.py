from datetime import datetime, timedelta

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests.catalog.listed import BOX, find, granule, ids, item, saved

NORTH, SOUTH = shapely.box(4, 50.5, 5, 51), shapely.box(4, 50, 5, 50.5)


def radar(name, time, state=None, orbit=None, footprint=BOX, **properties):
    flight = {"sat:orbit_state": state, "sat:relative_orbit": orbit}
    return item(name, time, footprint, **flight, **properties)


def orbits(inventory):
    return [each.orbit for each in inventory.passes]


MIXED = [
    granule("old", "2021-05-01T10:30:00.000", strip="20210501T102900"),
    granule("new", "2021-05-01T10:30:00.001", BOX, "05.00", "20210501T102900", "2023"),
    granule("later-but-older", "2021-05-01T10:30:00", BOX, "04.00", "20210501T102900", "2024"),
    granule("neighbour", "2021-05-01T10:30:04", strip="20210501T102900", **{"s2:mgrs_tile": "X"}),
    granule("north", "2021-05-06T10:30:00", NORTH, strip="20210506T102000"),
    granule("south", "2021-05-06T10:30:00", SOUTH, strip="20210506T103000"),
    granule("south-again", "2021-05-06T10:30:00", SOUTH, strip="20210506T103000", made="2022"),
]


@given(items=st.permutations(MIXED))
def test_duplicates_go_and_halves_stay_in_any_order(tmp_path_factory, items):
    inventory = find(saved(tmp_path_factory.getbasetemp(), items), BOX, to_read=False)
    assert ids(inventory) == [["new", "neighbour"], ["south-again", "north"]]
    assert not inventory.warnings


def test_without_datastrips_only_an_older_baseline_is_a_duplicate(tmp_path):
    items = [
        granule("old", "2021-05-01T10:30:00"),
        granule("new", "2021-05-01T10:30:00", baseline="05.00"),
        granule("one-half", "2021-05-06T10:30:00"),
        granule("other-half", "2021-05-06T10:30:00", made="2020"),
    ]
    assert ids(find(saved(tmp_path, items), to_read=False)) == [["new"], ["one-half", "other-half"]]


def test_a_reprocessing_that_covers_less_or_lacks_a_band_leaves_the_original(tmp_path):
    lacking = granule("lacking", "2021-05-06T10:30:00", BOX, "05.00", "20210506T102900")
    del lacking["assets"]["B04"]
    items = [
        granule("whole", "2021-05-01T10:30:00", strip="20210501T102900"),
        granule("half", "2021-05-01T10:30:00", NORTH, "05.00", "20210501T102900"),
        granule("sound", "2021-05-06T10:30:00", strip="20210506T102900"),
        lacking,
    ]
    assert ids(find(saved(tmp_path, items), to_read=False)) == [["half", "whole"], ["sound"]]


def test_a_lacking_half_is_reported(tmp_path):
    inventory = find(saved(tmp_path, MIXED[:5]), BOX, to_read=False)
    assert "1 of 2 passes cover only part" in inventory.warnings[0]
    assert "2021-05-06 (50%)" in inventory.warnings[0]
    alone = find(saved(tmp_path, MIXED[4:5]), BOX, to_read=False)
    assert "no scene covers 50% of the region" in alone.warnings[0]


def test_slices_on_both_sides_of_midnight_are_one_pass(tmp_path):
    times = ["2021-05-01T23:59:50", "2021-05-02T00:00:15", "2021-05-02T01:38:00"]
    inventory = find(saved(tmp_path, [radar(str(i), time) for i, time in enumerate(times)]))
    assert ids(inventory) == [["0", "1"], ["2"]]


def test_directions_orbits_and_platforms_never_share_a_pass(tmp_path):
    time = "2021-05-01T06:00:00"
    items = [
        radar("a", time, "ascending", 37),
        radar("b", time, "descending", 37),
        radar("c", time, "ascending", 38),
        radar("d", time, "ascending", 38, platform="SENTINEL-1C"),
    ]
    inventory = find(saved(tmp_path, items))
    assert ids(inventory) == [["a"], ["b"], ["c"], ["d"]]
    assert orbits(inventory) == ["37 ascending", "37 descending", "38", "38"]
    assert len({each.time for each in inventory.passes}) == 4
    assert ids(find(saved(tmp_path, items), orbit_state="descending")) == [["b"]]


@pytest.mark.parametrize(("south", "north"), [(28, 29), (175, 1)])
def test_a_track_keeps_its_name_across_the_equator(tmp_path, south, north):
    items = [
        radar("s", "2021-05-01T16:00:00", "ascending", south, shapely.box(30, -1.5, 32, 0.1)),
        radar("n", "2021-05-01T16:00:25", "ascending", north, shapely.box(30, 0, 32, 1.6)),
        radar("alone", "2021-05-13T16:00:25", "ascending", north, shapely.box(30, 0, 32, 1.6)),
    ]
    inventory = find(saved(tmp_path, items))
    assert ids(inventory) == [["n", "s"], ["alone"]]
    assert orbits(inventory) == [str(south)] * 2


@given(start=st.integers(0, 86_399) | st.integers(86_300, 86_399), data=st.data())
def test_the_time_of_day_tells_neighbouring_tracks_apart(tmp_path_factory, start, data):
    tracks = data.draw(st.lists(st.integers(0, 2), min_size=1, max_size=8))
    seconds = [start + 494 * track + data.draw(st.integers(-60, 60)) for track in tracks]
    times = [datetime(2021, 1, 1) + timedelta(3 * day, s) for day, s in enumerate(seconds)]
    items = [radar(str(i), time.isoformat()) for i, time in enumerate(times)]
    names = orbits(find(saved(tmp_path_factory.getbasetemp(), items)))
    assert len(set(zip(names, tracks, strict=True))) == len(set(names)) == len(set(tracks))


@pytest.mark.parametrize(("year", "tracks"), [(2019, {"17:32"}), (2018, {"17:32", "17:41"})])
def test_the_tracks_over_flanders(real_data, year, tracks):
    inventory = find(real_data / f"flanders-{year}/items.json", collection="sentinel-1-rtc")
    assert set(orbits(inventory)) == tracks
