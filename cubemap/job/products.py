"""How the products look."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from cubemap.job.fields import Section

AreaUnit = Literal["ha", "mu", "acres", "km2"]


def _check_colour(given: str) -> str:
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", given):
        raise ValueError(f"'{given}' is not a colour. Write it in quotes, as in '#e6a817'.")
    return given.lower()


class ProductSettings(Section):
    """`note` is shown under the `title` wherever that appears. `colours` is by class name."""

    title: str | None = None
    note: str | None = None
    area_unit: AreaUnit = "ha"
    colours: dict[str, Annotated[str, AfterValidator(_check_colour)]] = Field(default_factory=dict)
