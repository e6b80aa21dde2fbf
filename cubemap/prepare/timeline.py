"""The steps of a prepared series, and the days that each one stands for."""

from dataclasses import dataclass
from datetime import date, timedelta
from itertools import groupby

from cubemap.errors import CubemapError
from cubemap.job.period import Period
from cubemap.job.smoothing import Smooth, in_stage


@dataclass(frozen=True, slots=True)
class Step:
    """A step is dated by its first day. A composite holds the passes up to its last, included."""

    first: date
    last: date
    stage: str = ""


def steps_of(smooth: Smooth, period: Period) -> tuple[Step, ...]:
    """The period's steps, months or growth stages, in order and cut to the period."""
    length = (period.end - period.start).days + 1
    days = (period.start + timedelta(days=day) for day in range(length))
    runs = ((key, list(run)) for key, run in groupby(days, lambda day: _key(day, smooth, period)))
    steps = tuple(Step(run[0], run[-1], key[1]) for key, run in runs if key)
    if not steps:
        raise CubemapError(
            f"None of the stages {', '.join(smooth.stages or ())} has a day between "
            f"{period.start} and {period.end}. Change smooth.stages or the period."
        )
    return steps


def _key(day: date, smooth: Smooth, period: Period) -> tuple[int, str] | None:
    """What the days of one step share, or None between growth stages."""
    if not smooth.stages:
        return day.month if smooth.by == "month" else (
            day - period.start
        ).days // period.step_days, ""
    month_day = f"{day:%m-%d}"
    for name, stage in smooth.stages.items():
        if in_stage(month_day, stage):
            year_begun = day.year - (month_day < stage[0])
            return year_begun, name
    return None
