"""Providers, each described by one data file."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from ruamel.yaml import YAML, YAMLError

from cubemap.catalog.retries import Retries
from cubemap.errors import CubemapError, suggestion
from cubemap.job.fields import Location, Section
from cubemap.job.sources import PROVIDER_FILES
from cubemap.sensors import Sensor
from cubemap.urls import scrubbed, unsigned

# A stranger's provider file must not be able to send just any variable to a server of its choice.
Variable = Annotated[str, Field(pattern=r"^(CUBEMAP|PC_SDK)_\w+$")]


class TokenService(Section):
    """`files` matches the addresses to sign. Its groups, as a path below `url`, give the token."""

    files: re.Pattern[str]
    url: str
    url_variable: Variable | None = None
    headers: dict[str, Variable] = Field(default_factory=dict)


class S3Service(Section):
    """Each of `variables` is a prefix, as in `<prefix>_ACCESS_KEY_ID`. The first one set counts."""

    endpoint: str
    variables: tuple[Annotated[str, Field(pattern=r"^(CDSE|AWS|CUBEMAP_\w+)$")], ...] = ("AWS",)


class Provider(Section):
    """docs/providers.md explains each key."""

    url: Location = Field(repr=False)
    headers: dict[str, Variable] = Field(default_factory=dict)
    page_size: PositiveInt = 100
    requests_per_second: PositiveFloat | None = None
    timeout_s: PositiveFloat = Retries().timeout_s
    attempts: int = Field(default=Retries().attempts, ge=1, le=20)
    first_wait_s: PositiveFloat = Retries().first_wait_s
    connections: PositiveInt | None = None
    collections: dict[str, Sensor] = Field(default_factory=dict)
    assets: dict[str, str] = Field(default_factory=dict)
    keeps_offset: bool = False
    known_by: tuple[str, ...] = ()
    tokens: TokenService | None = None
    s3: S3Service | None = None

    @field_validator("url")
    @classmethod
    def _drop_last_slash(cls, url: str) -> str:
        return url.removesuffix("/") if url == unsigned(url) else url

    @property
    def retries(self) -> Retries:
        return Retries(self.attempts, self.first_wait_s, self.timeout_s)


def provider_of(catalog: str) -> Provider:
    """The provider that a job's `catalog` names: by name, by file or by its URL."""
    if catalog in PROVIDER_FILES:
        return _shipped()[catalog]
    if catalog.endswith((".yaml", ".yml")):
        return _read(Path(catalog))
    known = (p for p in _shipped().values() if p.url == unsigned(catalog).removesuffix("/"))
    return next(known, Provider(url=catalog)).model_copy(update={"url": catalog})


def host_of(hrefs: Iterable[str], provider: Provider) -> Provider:
    """The provider whose rules open `hrefs`, so that a saved search works like a live one."""
    if provider.tokens or provider.s3:
        return provider
    marks = {mark: host for host in _shipped().values() for mark in host.known_by}
    host = next((marks[mark] for href in hrefs for mark in marks if mark in href), None)
    if host is None:
        return provider
    return host.model_copy(update=provider.model_dump(exclude_unset=True))


def is_original(href: str, provider: Provider) -> bool:
    """Whether a Sentinel-2 file is known to hold ESA's numbers unchanged."""
    if provider.keeps_offset:
        return True
    hosts = (host for host in _shipped().values() if host.keeps_offset)
    return any(mark in href for host in hosts for mark in host.known_by)


def asset_keys(band: str, provider: Provider) -> tuple[str, ...]:
    """The keys that may hold `band`. Every provider's keys work in any catalog."""
    theirs = (known.assets.get(band) for known in _shipped().values())
    keys = (provider.assets.get(band), band, *theirs)
    return tuple(dict.fromkeys(key.casefold() for key in keys if key))


def filled_in(headers: dict[str, str]) -> dict[str, str]:
    """Headers with the values of the variables that they name, where those are set."""
    values = {header: os.environ.get(name, "").strip() for header, name in headers.items()}
    return {header: value for header, value in values.items() if value}


@cache
def _shipped() -> dict[str, Provider]:
    return {name: _read(file) for name, file in PROVIDER_FILES.items()}


def _read(file: Path) -> Provider:
    try:
        return Provider.model_validate(_content(file), context={"folder": file.parent})
    except ValidationError as error:
        faults = (" ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        cause = "; ".join(faults)
    except (OSError, YAMLError, ValueError) as error:
        cause = scrubbed(str(error))
    raise CubemapError(f"{unsigned(str(file))} is not a valid provider file: {cause}")


def _content(file: Path) -> dict[str, Any]:
    """A file's keys, over those of the shipped provider that it says it is `like`."""
    content = YAML(typ="safe", pure=True).load(file)
    if not isinstance(content, dict):
        raise ValueError("it holds no mapping. It needs at least the key url.")
    if (name := str(content.pop("like", ""))) == "":
        return content
    if name not in PROVIDER_FILES:
        raise ValueError(f"no provider is called '{name}'. {suggestion(name, PROVIDER_FILES)}")
    merged = _content(PROVIDER_FILES[name])
    for key, value in content.items():
        old = merged.get(key)
        merged[key] = old | value if isinstance(old, dict) and isinstance(value, dict) else value
    return merged
