"""The ways that units of work reach Ray's workers."""

from __future__ import annotations

import logging
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from cubemap.errors import CubemapError
from cubemap.runtime.cluster import Cluster

ATTEMPTS = 2
BLOCKS_PER_WORKER = 256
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
            room = at_most or cluster.most_tasks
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
    return attempt(_fetch(sealed.work), sealed.unit)


def on_ray_data(
    cluster: Cluster,
    work: Work,
    units: Sequence[Unit],
    *,
    actors: bool = True,
    gpus: int | None = 0,
) -> Iterator[Outcome]:
    """Ray Data fans the units out to workers that each hold one copy of `work`.

    Actors suit work that is slow to load. Each has two units under way, and one of `gpus` GPUs;
    None takes all that the cluster has. Without actors, the workers that are warm do the work.
    """
    cluster.start()
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    gpus = cluster.gpus if gpus is None else gpus
    size = min(gpus or cluster.cpus, len(units))
    items = ray.data.from_items(
        [{"unit": pickle.dumps(unit)} for unit in units],
        override_num_blocks=min(len(units), BLOCKS_PER_WORKER * size),
    )
    holder = _Holder(ray.put(work))
    if actors:
        pool = ray.data.ActorPoolStrategy(
            min_size=1, initial_size=size, max_size=size, enable_true_multi_threading=True
        )
        mapper: Any = _Holder
        options = {
            "fn_constructor_args": (holder.work,),
            "compute": pool,
            "num_gpus": 1 if gpus else 0,
            "max_concurrency": 2,
            "max_restarts": ATTEMPTS,
            "max_task_retries": ATTEMPTS,
        }
    else:
        mapper = holder.__call__
        tasks = ray.data.TaskPoolStrategy(size=cluster.workers and size)
        options = {"compute": tasks, "max_retries": ATTEMPTS}
    # Ray Data retries for ever by default, and calls the only options that bound it deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        outcomes = items.map(mapper, num_cpus=1, **options)
    try:
        for row in outcomes.iter_rows():
            yield Outcome(**row)
    except ray.exceptions.RayError as error:
        yield Outcome("one of its tiles", f"{WORKER_DIED}: {error}")


class _Holder:
    """Refers to a step's work in Ray's object store."""

    def __init__(self, work: Any) -> None:
        self.work = work

    def __call__(self, row: dict[str, bytes]) -> dict[str, str]:
        return asdict(attempt(_fetch(self.work), pickle.loads(row["unit"])))


@lru_cache(maxsize=1)
def _fetch(reference: Any) -> Work:
    """A worker keeps its copy of a step's work, with whatever that has loaded."""
    import ray

    return ray.get(reference)
