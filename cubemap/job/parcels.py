"""The parcels that each get one class."""

from cubemap.job.fields import ExistingLocation, Section


class ParcelSettings(Section):
    path: ExistingLocation | None = None
