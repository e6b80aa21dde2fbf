"""What a file's name says: its date, its band, and for OPERA its burst."""

import re
from dataclasses import dataclass
from datetime import datetime
from posixpath import basename

_OPERA = re.compile(
    r"OPERA_L2_RTC-S1_(?P<burst>T(?P<track>\d{3})-\d{6}-IW\d)_(?P<acquired>\d{8}T\d{6})Z"
    r"_(?P<processed>\d{8}T\d{6})Z_S(?P<platform>1[A-Z])_\d+_v[\d.]*\d"
)
USUAL_DATES = ("%Y%m%dT%H%M%S", "%Y-%m-%dT%H%M%S", "%Y-%m-%dT%H:%M:%S", "%Y%m%d", "%Y-%m-%d")
_DIGITS = {"Y": 4, "j": 3}


@dataclass(frozen=True, slots=True, kw_only=True)
class Name:
    """Files with the same `scene` are bands of one scene. `band` is empty if none is named."""

    href: str
    scene: str
    time: datetime | None
    band: str = ""
    platform: str = ""
    track: int | None = None
    burst: str = ""
    processed: str = ""


def is_opera(href: str) -> bool:
    return bool(_OPERA.search(basename(href)))


def parse_name(href: str, date_pattern: str | None, bands: dict[str, str]) -> Name:
    """`bands` gives the band for each word that names one, in lower case."""
    folder, _, file = href.rpartition("/")
    words = re.split(r"([\W_])", file)
    at = max((i for i, word in enumerate(words) if word.casefold() in bands), default=None)
    band = "" if at is None else bands[words[at].casefold()]
    if opera := _OPERA.search(file):
        return Name(
            href=href,
            scene=opera[0],
            time=datetime.fromisoformat(opera["acquired"]),
            band=band,
            platform=opera["platform"].casefold(),
            track=int(opera["track"]),
            burst=opera["burst"],
            processed=opera["processed"],
        )
    scene = href
    if at is not None:
        # ESA ends both a folder's and a file's name with the band's resolution.
        parts = [p for p in folder.split("/") if not re.fullmatch(r"R\d0m", p)]
        parts = [p for p in parts if p.casefold() != words[at].casefold()]
        after = re.sub(r"^_\d0m", "", "".join(words[at + 1 :]))
        scene = "/".join([*parts, "".join(words[:at]) + "*" + after])
    return Name(href=href, scene=scene, time=date_in(href, date_pattern), band=band)


def date_in(href: str, pattern: str | None) -> datetime | None:
    """The first date in the file's name, or else in the nearest folder that has one."""
    parts = href.split("/")
    for depth in range(1, len(parts) + 1):
        text = "/".join(parts[-depth:])
        for form in (pattern,) if pattern else USUAL_DATES:
            for match in re.finditer(_expression(form), text):
                try:
                    return datetime.strptime(match[0], form)
                except ValueError:
                    continue
    return None


def _expression(form: str) -> str:
    digits = re.sub("%(.)", lambda code: rf"\d{{{_DIGITS.get(code[1], 2)}}}", re.escape(form))
    return rf"(?<!\d){digits}(?!\d)"
