"""The season of a job."""

from datetime import date, timedelta
from typing import Self

from pydantic import PositiveInt, model_validator

from cubemap.job.fields import Section


class Period(Section):
    """Days from `start` to `end`, both included, in UTC."""

    start: date
    end: date
    step_days: PositiveInt = 12

    @model_validator(mode="after")
    def _refuse_reversed(self) -> Self:
        if self.end < self.start:
            raise ValueError(f"end {self.end} is before start {self.start}. Swap them.")
        return self

    @property
    def steps(self) -> tuple[date, ...]:
        days = range(0, (self.end - self.start).days + 1, self.step_days)
        return tuple(self.start + timedelta(days=day) for day in days)
