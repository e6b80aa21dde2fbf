import os
from functools import partial

import pytest

from cubemap import CubemapError
from cubemap.runtime.engines import Unit, in_process, on_dask, on_ray_data
from cubemap.runtime.runner import Runner

ENGINES = {
    "in process": in_process,
    "dask": on_dask,
    "ray data tasks": partial(on_ray_data, actors=False),
    "ray data actors": on_ray_data,
}


def units(mark="first", count=4):
    return [Unit(f"unit{number}", mark, number) for number in range(count)]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_each_engine_gives_the_serial_result_and_a_rerun_redoes_only_what_changed(runner, engine):
    assert list(runner.map("step", lambda n: n * n, units(), engine).values()) == [0, 1, 4, 9]
    changed = [Unit("unit0", "second", 10), *units()[1:]]
    assert list(runner.map("step", lambda n: -n, changed, engine).values()) == [-10, 1, 4, 9]
    assert (runner.stages["work"].tiles_done, runner.stages["work"].tiles_reused) == (5, 3)


def test_a_failed_unit_is_named_and_its_old_mark_is_gone(runner):
    runner.map("step", lambda n: "old", units(), in_process)
    with pytest.raises(CubemapError, match=r"(?s)ZeroDivisionError.*at the tile unit2"):
        runner.map("step", lambda n: 1 / (n - 2), units("second"), in_process)
    assert runner.ledger("step").done() == {"unit0": "second", "unit1": "second", "unit3": "first"}


@pytest.mark.parametrize("engine", list(ENGINES)[1:])
def test_a_unit_that_kills_its_worker_ends_the_step_and_is_named(runner, engine):
    with pytest.raises(CubemapError, match=r"(?s)worker died.*at the tile unit1"):
        runner.map("step", lambda n: n and os._exit(1), units(count=2), ENGINES[engine])


def test_a_newer_ledger_is_refused(runner):
    (runner.work / "ledger").write_json("format.json", {"version": 99})
    with pytest.raises(CubemapError, match="format version 99"):
        Runner(runner.output, runner.cluster).ledger("step")
