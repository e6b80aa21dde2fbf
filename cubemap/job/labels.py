"""The labels that a model learns from."""

from typing import Self

from pydantic import Field, model_validator

from cubemap.job.fields import Location, VectorFile, Years, must_exist


class LabelFile(VectorFile):
    """Points or polygons with their class in `column`, or else class rasters (a pattern)."""

    path: Location
    column: str | None = None
    years: Years = None
    classes: dict[int, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_vectors(self) -> Self:
        if self.column is not None:
            must_exist(self.path)
        return self
