"""Choose a source's bands, and deal with the scenes that lack some."""

from collections import defaultdict
from collections.abc import Sequence

from cubemap.catalog.listings import ABSENT, Listing, Notes
from cubemap.catalog.offsets import DARK_BANDS
from cubemap.errors import suggestion
from cubemap.job.sources import spelt_bands
from cubemap.sensors import (
    IMAGE,
    OPTICAL,
    POLARISATIONS,
    RADAR,
    RADAR_MASK,
    REFLECTANCES,
    SCENE_CLASSES,
    Sensor,
    measured_bands,
)

OFFERED = {RADAR: (*POLARISATIONS, RADAR_MASK), OPTICAL: (*REFLECTANCES, SCENE_CLASSES)}
_DEFAULTS: dict[Sensor, list[tuple[str, ...]]] = {
    RADAR: [("vv", "vh"), ("hh", "hv")],
    OPTICAL: [("B02", "B03", "B04", "B08", "B11", "B12"), REFLECTANCES],
}


def spelt(sensor: Sensor, names: tuple[str, ...] | None, notes: Notes) -> tuple[str, ...] | None:
    try:
        return names and spelt_bands(sensor, names)
    except ValueError as error:
        raise notes.error(str(error)) from None


def sought(sensor: Sensor, names: tuple[str, ...] | None) -> tuple[str, ...]:
    """The bands to look for in each item."""
    if names is None or sensor == RADAR:
        return OFFERED[sensor]
    return tuple(dict.fromkeys((*needed(sensor, names), *DARK_BANDS)))


def needed(sensor: Sensor, names: tuple[str, ...]) -> tuple[str, ...]:
    return measured_bands(sensor, names) + ((SCENE_CLASSES,) if sensor == OPTICAL else ())


def choose_bands(
    sensor: Sensor, names: tuple[str, ...] | None, listings: Sequence[Listing], notes: Notes
) -> tuple[str, ...]:
    """The job's bands, or else the sensor's usual ones, as far as the scenes have them."""
    held = tuple(dict.fromkeys(band for listing in listings for band in listing.assets))
    if names is None and sensor == IMAGE:
        return held
    if names is None:
        usual = (tuple(band for band in bands if band in held) for bands in _DEFAULTS[sensor])
        names = next(filter(None, usual), _DEFAULTS[sensor][0])
    for band in needed(sensor, names):
        if band not in held:
            raise notes.error(f"no scene has the band '{band}'. {_advice(sensor, band, held)}")
    return names


def complete(
    listings: Sequence[Listing], bands: tuple[str, ...]
) -> tuple[list[Listing], list[Listing]]:
    """The listings that have a file for each of `bands`, and the others."""
    faults = [_fault(listing, bands) for listing in listings]
    whole = [listing for listing, fault in zip(listings, faults, strict=True) if not fault]
    return whole, [listing for listing, fault in zip(listings, faults, strict=True) if fault]


def report_incomplete(listings: Sequence[Listing], bands: tuple[str, ...], notes: Notes) -> None:
    faulty, other_mode = defaultdict(list), defaultdict(list)
    for listing in listings:
        recorded = listing.polarisations
        if recorded and not set(bands) <= set(recorded):
            other_mode[f"the radar recorded only {' and '.join(recorded)}."].append(listing.id)
        else:
            faulty[_fault(listing, bands)].append(listing.id)
    for reason, scenes in sorted(faulty.items()):
        notes.bad(scenes, reason)
    for reason, scenes in sorted(other_mode.items()):
        notes.skip(scenes, reason)


def _fault(listing: Listing, bands: tuple[str, ...]) -> str:
    if lacking := [band for band in bands if band not in listing.assets]:
        return f"there is no file for the band {', '.join(lacking)}."
    assets = (listing.assets[band] for band in bands)
    return next((f"{a.href} does not exist." for a in assets if a.version == ABSENT), "")


def _advice(sensor: Sensor, band: str, held: tuple[str, ...]) -> str:
    if sensor == IMAGE:
        return f"{suggestion(band, held)} For Sentinel files, add sensor:."
    if band == SCENE_CLASSES:
        return "Clouds are masked by it. Add it to the scenes."
    return "Change bands, or name the asset that holds it in a provider file."
