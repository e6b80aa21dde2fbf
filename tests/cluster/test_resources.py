"""What tasks ask of Ray, and how many are under way."""

from functools import partial

import pytest
import ray

from cubemap.runtime.engines import Unit, on_dask, on_ray_data

MEMORY = 1200 << 20


@pytest.mark.parametrize(
    "engine", [on_dask, partial(on_ray_data, actors=False)], ids=["dask", "data"]
)
def test_a_task_holds_one_cpu_and_the_memory_that_its_stage_names(runner, engine):
    def held(_):
        return ray.get_runtime_context().get_assigned_resources()

    results = runner.map("step", held, [Unit("tile", "mark", None)], partial(engine, memory=MEMORY))
    assert results["tile"] == {"CPU": 1, "memory": MEMORY}


def test_the_tasks_in_flight_are_bounded(cluster):
    started = []

    def units():
        for number in range(30):
            started.append(number)
            yield Unit(str(number), "mark", None)

    outcomes = on_dask(cluster, lambda _: None, units())
    flying = [len(started) - finished for finished, _ in enumerate(outcomes)]
    assert len(flying) == 30 and max(flying) == 2 * cluster.cpus
