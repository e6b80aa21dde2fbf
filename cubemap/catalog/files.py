"""List a source's scenes from plain files: undated images, or dated series."""

import re
from collections import defaultdict
from dataclasses import replace
from datetime import datetime

from cubemap.catalog.access import Access
from cubemap.catalog.filters import Filters
from cubemap.catalog.headers import Header, read_versions
from cubemap.catalog.images import list_images, usable_headers, with_sidecars
from cubemap.catalog.items import FIRST_BASELINE_WITH_OFFSET, baseline_in
from cubemap.catalog.listings import Listing, Notes, Offset, some
from cubemap.catalog.names import Name, date_in, is_opera, parse_name
from cubemap.catalog.scenes import Asset
from cubemap.job.sources import Source
from cubemap.sensors import IMAGE, OPTICAL, POLARISATIONS, RADAR, Sensor

_GRD = re.compile(r"s1[a-d]-[ie]w-grd-", re.IGNORECASE)


def sensor_of_files(source: Source, hrefs: list[str]) -> Sensor:
    names = {name.casefold() for name in source.bands or ()}
    is_radar_series = source.date_pattern and names & set(POLARISATIONS)
    return source.sensor or (RADAR if is_radar_series or any(map(is_opera, hrefs)) else IMAGE)


def list_image_files(
    hrefs: list[str], source: Source, access: Access, filters: Filters
) -> tuple[list[Listing], bool]:
    """The listings, and whether any file has sidecars."""
    times: dict[str, datetime | None] = dict.fromkeys(hrefs)
    if pattern := source.date_pattern:
        names = [Name(href=href, scene=href, time=date_in(href, pattern)) for href in hrefs]
        times = {name.href: name.time for name in _in_period(names, pattern, filters)}
    return list_images(times, access, source.crs, filters.notes)


def list_series_files(
    hrefs: list[str],
    source: Source,
    keys: dict[str, tuple[str, ...]],
    access: Access,
    filters: Filters,
) -> tuple[list[Listing], bool]:
    """As `list_image_files`. `keys` has, for each band, the words that may name it."""
    notes = filters.notes
    if grd := [href for href in hrefs if _GRD.search(href) and "rtc" not in href.casefold()]:
        raise notes.error(f"{grd[0]} is GRD, which is not corrected for terrain. Use RTC files.")
    bands = {word: band for band, words in keys.items() for word in words}
    names = [parse_name(href, source.date_pattern, bands) for href in hrefs]
    if any(name.band for name in names):
        names = [name for name in names if name.band]  # The others are previews and such.
    scenes = defaultdict(list)
    for name in _in_period(names, source.date_pattern, filters):
        scenes[name.scene].append(name)
    firsts = {files[0].href: files for files in scenes.values()}
    headers = usable_headers(list(firsts), access, source.crs, notes)
    versions = read_versions([name.href for href in headers for name in firsts[href]], access)
    listings = [
        _listing(firsts[href], header, _assets(firsts[href], header, bands, versions, notes))
        for href, header in headers.items()
    ]
    if source.sensor == OPTICAL:
        listings = list(map(_with_baseline, listings))
    return listings, any(header.sidecars for header in headers.values())


def _in_period(names: list[Name], pattern: str | None, filters: Filters) -> list[Name]:
    if undated := [name.href for name in names if name.time is None]:
        raise filters.notes.error(
            f"no date {f'like {pattern} ' if pattern else ''}is in the name of {some(undated)}. "
            "Say how dates are written with date_pattern, as in date_pattern: '%d.%m.%Y'."
        )
    return filters.in_period(names)


def _assets(
    files: list[Name], header: Header, bands: dict[str, str], versions: dict[str, str], notes: Notes
) -> dict[str, Asset]:
    def asset(name: Name, index: int = 1) -> Asset:
        version = with_sidecars(versions[name.href], header)
        return Asset(href=name.href, index=index, version=version)

    words = [text.casefold() for text in header.descriptions]
    described = {bands[w]: asset(files[0], i) for i, w in enumerate(words, start=1) if w in bands}
    if files[0].band and (len(words) == 1 or (not described and len(files) > 1)):
        return {name.band: asset(name) for name in reversed(files)}
    if not described:
        raise notes.error(
            f"neither the name of {files[0].href} nor its bands' descriptions say which bands it "
            "holds. Name each file after its band, as in 20240131_vv.tif or 20240131_B04.tif."
        )
    return {name.band: asset(name) for name in files[1:]} | described


def _listing(files: list[Name], header: Header, assets: dict[str, Asset]) -> Listing:
    name = files[0]
    return Listing(
        id=name.scene,
        time=name.time,
        footprint=header.footprint,
        assets=assets,
        crs=header.crs,
        platform=name.platform,
        orbit=name.track,
        orbit_state=header.tags.get("ORBIT_PASS_DIRECTION", "").casefold(),
        tile=name.burst,
        strip=name.burst,
        processed=name.processed,
    )


def _with_baseline(listing: Listing) -> Listing:
    baseline = baseline_in(listing.id)
    likely = Offset.LIKELY if baseline >= FIRST_BASELINE_WITH_OFFSET else Offset.NONE
    return replace(listing, baseline=baseline, offset=likely if baseline else Offset.UNSTATED)
