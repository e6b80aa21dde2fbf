"""How the products look."""

from typing import Literal

from cubemap.job.fields import Section


class ProductSettings(Section):
    area_unit: Literal["ha", "mu", "acres", "km2"] = "ha"
