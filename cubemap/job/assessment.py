"""What a map is checked against, and the zones that its areas are given for."""

from typing import Literal

from cubemap.job.fields import VectorFile, Years

Design = Literal["stratified", "random"]


class ReferenceFile(VectorFile):
    """`design` says how the units were drawn: at random in each class of the map, or in all."""

    column: str
    design: Design | None = None
    years: Years = None


class ZoneFile(VectorFile):
    column: str
