"""A whole job."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cubemap.job.assessment import ReferenceFile, ZoneFile
from cubemap.job.fields import Location, Section, VectorFile
from cubemap.job.labels import LabelFile
from cubemap.job.models import ModelSettings, SavedModel
from cubemap.job.parcels import ParcelSettings
from cubemap.job.period import Period
from cubemap.job.products import ProductSettings
from cubemap.job.sources import Source

Box = tuple[float, float, float, float]


def _region(given: Any, info: ValidationInfo) -> Any:
    if not isinstance(given, list | tuple):
        vector = {"path": given} if isinstance(given, str) else given
        return VectorFile.model_validate(vector, context=info.context)
    if len(given) == 4:
        west, south, east, north = box = TypeAdapter(Box).validate_python(given)
        if -90 <= south < north <= 90 and west != east and max(abs(west), abs(east)) <= 360:
            return box
    raise ValueError(f"{list(given)} is not a box. Write [west, south, east, north] in degrees.")


class GridSettings(Section):
    resolution: PositiveFloat | None = None
    crs: str | None = None
    tile: int = Field(512, ge=16, le=4096)


class Resources(Section):
    gpus: NonNegativeInt | None = None


class Job(Section):
    region: Annotated[VectorFile | Box, BeforeValidator(_region)] | None = None
    period: Period | None = None
    grid: GridSettings = GridSettings()
    sources: dict[str, Source] = Field(min_length=1)
    labels: LabelFile | None = None
    model: ModelSettings | None = None
    parcels: ParcelSettings | None = None
    reference: ReferenceFile | None = None
    zones: ZoneFile | None = None
    products: ProductSettings = ProductSettings()
    resources: Resources = Resources()
    output: Location

    @field_validator("sources")
    @classmethod
    def _check_names(cls, sources: dict[str, Source]) -> dict[str, Source]:
        for name in sources:
            if not re.fullmatch(r"\w[\w-]*", name):
                raise ValueError(f"'{name}' cannot name a folder. Use letters, digits, - and _.")
        return sources

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.model and not isinstance(self.model, SavedModel) and not self.labels:
            raise ValueError(
                "a model needs labels to learn from. Add labels: {path: ..., column: ...}, "
                "or apply a saved model with model: {path: ...}."
            )
        return self
