"""What summary.json says of a run's inputs."""

from collections import Counter
from typing import Any

from cubemap import __version__
from cubemap.cube.planning import SourcePlan
from cubemap.stages.preflight import Inputs


def describe_inputs(inputs: Inputs) -> dict[str, Any]:
    return {
        "cubemap_version": __version__,
        "inputs": inputs.job.model_dump(mode="json", exclude_none=True),
        "period": inputs.period.model_dump(mode="json") if inputs.period else None,
        "coverage": {name: _coverage(plan) for name, plan in inputs.plans.items()},
    }


def _coverage(plan: SourcePlan) -> dict[str, Any]:
    dates = sorted(each.time.date().isoformat() for each in plan.passes if each.time)
    return {
        "passes": len(plan.passes),
        "scenes": sum(len(each.scenes) for each in plan.passes),
        "first": min(dates, default=None),
        "last": max(dates, default=None),
        "by_month": dict(Counter(day[:7] for day in dates)),
    }
