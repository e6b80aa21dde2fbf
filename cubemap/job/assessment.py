"""What a map is checked against, and the zones that its areas are given for."""

from cubemap.job.fields import VectorFile


class ReferenceFile(VectorFile):
    column: str


class ZoneFile(VectorFile):
    column: str
