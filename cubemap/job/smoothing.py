"""How a source's passes become a regular series."""

import re
from datetime import date, timedelta
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from cubemap.job.fields import Section

_LEAP_YEAR = [f"{date(2000, 1, 1) + timedelta(days=day):%m-%d}" for day in range(366)]
_KEYS_OF_METHOD = {
    "loess": ("radius_days", "degree", "robust"),
    "linear": ("radius_days",),
    "mean": ("by", "stages"),
    "median": ("by", "stages"),
}


def _month_day(text: str) -> str:
    padded = re.sub(r"\b(\d)\b", r"0\1", text)
    if padded not in _LEAP_YEAR:
        raise ValueError(f"'{text}' is not a month and a day. Write 03-15 for 15 March.")
    return padded


MonthDay = Annotated[str, AfterValidator(_month_day)]


def in_stage(day: str, stage: tuple[str, str]) -> bool:
    """Whether a month and day lie in a stage, which may run across New Year."""
    first, last = stage
    return first <= day <= last if first <= last else day >= first or day <= last


class Smooth(Section):
    """`stages` gives each growth stage its first and last day, such as [03-15, 05-31]."""

    method: Literal["loess", "mean", "median", "linear"] = "loess"
    radius_days: PositiveFloat = 40
    degree: int = Field(2, ge=0, le=2)
    robust: bool = False
    by: Literal["step", "month"] = "step"
    stages: dict[str, tuple[MonthDay, MonthDay]] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        for key in self.model_dump(exclude_defaults=True).keys() - self.in_effect().keys():
            methods = " or ".join(name for name, keys in _KEYS_OF_METHOD.items() if key in keys)
            raise ValueError(
                f"{key} does nothing with method {self.method}. Remove it, or use method {methods}."
            )
        if self.stages and self.by != "step":
            raise ValueError(f"by: {self.by} and stages both set the composites' days. Keep one.")
        return self

    @model_validator(mode="after")
    def _refuse_overlapping_stages(self) -> Self:
        for (name, days), (other, other_days) in combinations((self.stages or {}).items(), 2):
            if in_stage(days[0], other_days) or in_stage(other_days[0], days):
                raise ValueError(
                    f"the stages '{name}' and '{other}' share days. Both ends are included, "
                    "so start each stage after the last day of the one before."
                )
        return self

    def in_effect(self) -> dict[str, Any]:
        """The settings that the method uses, as JSON."""
        return self.model_dump(mode="json", include={"method", *_KEYS_OF_METHOD[self.method]})
