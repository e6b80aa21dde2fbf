"""How a source's passes become a regular series."""

from typing import Literal

from pydantic import Field, PositiveFloat

from cubemap.job.fields import Section


class Smooth(Section):
    method: Literal["loess", "mean", "median", "linear"] = "loess"
    radius_days: PositiveFloat = 40
    degree: int = Field(2, ge=0, le=2)
