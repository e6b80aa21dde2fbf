"""The ways that units of work reach Ray's workers."""

from __future__ import annotations

import logging
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from cubemap.errors import CubemapError
from cubemap.runtime.cluster import Cluster

ATTEMPTS = 2
TASKS_IN_FLIGHT_PER_CPU = 2
BLOCKS_PER_ACTOR = 256
WORKER_DIED = "A worker died each time it tried this work"


@dataclass(frozen=True, slots=True)
class Unit:
    """A piece of a step, often a tile. `fingerprint` covers all that its result depends on."""

    name: str
    fingerprint: str
    task: Any


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    error: str = ""


Work = Callable[[Unit], None]
Engine = Callable[[Cluster, Work, Sequence[Unit]], Iterator[Outcome]]


def attempt(work: Work, unit: Unit) -> Outcome:
    """Do a unit, once more after an unforeseen error. An error is returned, not raised."""
    for _ in range(ATTEMPTS):
        try:
            work(unit)
        except CubemapError as error:
            return Outcome(unit.name, str(error))
        except Exception:
            cause = traceback.format_exc()
        else:
            return Outcome(unit.name)
    return Outcome(unit.name, cause.rstrip())


def in_process(cluster: Cluster, work: Work, units: Sequence[Unit]) -> Iterator[Outcome]:
    """No workers: for steps too small to be worth them."""
    return (attempt(work, unit) for unit in units)


def on_dask(
    cluster: Cluster, work: Work, units: Sequence[Unit], at_most: int | None = None
) -> Iterator[Outcome]:
    """One Dask task a unit, scheduled on Ray, with a bounded number in flight."""
    cluster.start()
    import dask
    import ray
    from ray.util.dask import ray_dask_get

    shared = ray.put(work)
    waiting, flying = iter(units), {}
    try:
        while True:
            room = at_most or TASKS_IN_FLIGHT_PER_CPU * cluster.cpus
            for unit in islice(waiting, max(room - len(flying), 0)):
                task = dask.delayed(_attempt_shared)(_Sealed(shared, unit))
                [ref] = ray_dask_get(dict(task.dask), [task.key], ray_persist=True)
                flying[ref] = unit
            if not flying:
                return
            [ready], _ = ray.wait(list(flying))
            name = flying.pop(ready).name
            try:
                yield ray.get(ready)
            except ray.exceptions.RayError as error:
                yield Outcome(name, f"{WORKER_DIED}: {error}")
    finally:
        for ref in flying:
            ray.cancel(ref, force=True)


class _Sealed:
    """Hides a unit from Dask, which would search its fields for other tasks."""

    def __init__(self, work: Any, unit: Unit) -> None:
        self.work, self.unit = work, unit


def _attempt_shared(sealed: _Sealed) -> Outcome:
    import ray

    return attempt(ray.get(sealed.work), sealed.unit)


def on_ray_data(
    cluster: Cluster, work: Work, units: Sequence[Unit], *, gpus: int = 0
) -> Iterator[Outcome]:
    """Ray Data hands the units to actors, which each hold one copy of `work`.

    With `gpus`, there are that many actors with a GPU each. An actor works on two units at once,
    so that it reads one while it computes the other.
    """
    cluster.start()
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.enable_auto_log_stats = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    actors = min(gpus or cluster.cpus, len(units))
    outcomes = ray.data.from_items(
        [{"unit": pickle.dumps(unit)} for unit in units],
        override_num_blocks=min(len(units), BLOCKS_PER_ACTOR * actors),
    ).map(
        _Actor,
        fn_constructor_args=(ray.put(work),),
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=actors, max_size=actors, enable_true_multi_threading=True
        ),
        num_cpus=1,
        num_gpus=1 if gpus else 0,
        max_concurrency=2,
        max_restarts=ATTEMPTS,
        max_task_retries=ATTEMPTS,
    )
    try:
        for row in outcomes.iter_rows():
            yield Outcome(**row)
    except ray.exceptions.RayError as error:
        yield Outcome("one of its tiles", f"{WORKER_DIED}: {error}")


class _Actor:
    def __init__(self, work: Any) -> None:
        import ray

        self.work = ray.get(work)

    def __call__(self, row: dict[str, bytes]) -> dict[str, str]:
        return asdict(attempt(self.work, pickle.loads(row["unit"])))
