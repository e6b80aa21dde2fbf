"""Gather on the driver what workers need to open files, and take tokens out of addresses."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from cubemap.catalog.access import Access
from cubemap.catalog.listings import Listing
from cubemap.catalog.providers import Provider, S3Service, filled_in
from cubemap.catalog.tokens import Signer
from cubemap.errors import CubemapError
from cubemap.runtime.buckets import s3_settings
from cubemap.urls import unsigned

_AWS_VARIABLES = (
    *("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"),
    *("NO_SIGN_REQUEST", "REGION", "DEFAULT_REGION"),
)


def access_for(provider: Provider) -> Access:
    signer = None
    if tokens := provider.tokens:
        url = os.environ.get(tokens.url_variable or "") or tokens.url
        signer = Signer(tokens.files, url, filled_in(tokens.headers), provider.retries)
    return Access(
        connections=provider.connections,
        retries=provider.retries,
        signer=signer,
        s3=_provider_keys(provider.s3) if provider.s3 else _own_keys(),
    )


def require_keys(provider: Provider, access: Access, listings: Sequence[Listing]) -> None:
    if provider.s3 is None or access.s3:
        return
    if any(a.href.startswith("s3://") for listing in listings for a in listing.assets.values()):
        prefix = provider.s3.variables[0]
        raise CubemapError(
            f"The files at {provider.s3.endpoint} need your own S3 keys. Set "
            f"{prefix}_ACCESS_KEY_ID and {prefix}_SECRET_ACCESS_KEY."
        )


def without_tokens(labels: Mapping[str, str], access: Access) -> tuple[dict[str, str], Access]:
    """The unsigned name of each address in `labels`, and an access that knows the signed ones.

    Addresses that differ only in their query are told apart by their labels.
    """
    uses = Counter(map(unsigned, labels))
    names, presigned = {}, {}
    for href, label in labels.items():
        name = unsigned(href)
        # A token that cubemap can fetch itself replaces a saved one, which has likely expired.
        if name != href and not (access.signer and access.signer.files.match(name)):
            name = f"{name}#{label}" if uses[name] > 1 else name
            presigned[name] = href
        names[href] = name
    return names, replace(access, presigned=presigned)


def unsigned_listings(listings: Sequence[Listing], access: Access) -> tuple[list[Listing], Access]:
    labels = {a.href: f"{one.id}/{band}" for one in listings for band, a in one.assets.items()}
    names, access = without_tokens(labels, access)

    def renamed(listing: Listing) -> Listing:
        if all(names[asset.href] == asset.href for asset in listing.assets.values()):
            return listing
        assets = {band: replace(a, href=names[a.href]) for band, a in listing.assets.items()}
        return replace(listing, assets=assets)

    return list(map(renamed, listings)), access


def _provider_keys(service: S3Service) -> dict[str, str]:
    for prefix in service.variables:
        key, secret = (os.environ.get(f"{prefix}_{name}") for name in _AWS_VARIABLES[:2])
        if key and secret:
            return _endpoint(os.environ.get(f"{prefix}_S3_ENDPOINT") or service.endpoint) | {
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
                # Whatever is set for the user's own bucket is not for this service.
                "AWS_SESSION_TOKEN": "",
                "AWS_NO_SIGN_REQUEST": "NO",
            }
    return {}


def _own_keys() -> dict[str, str]:
    names = (f"AWS_{name}" for name in _AWS_VARIABLES)
    keys = {name: os.environ[name] for name in names if name in os.environ}
    endpoint = dict(s3_settings()).get("endpoint")
    return keys | (_endpoint(endpoint) if endpoint else {})


def _endpoint(url: str) -> dict[str, str]:
    parts = urlsplit(url if "://" in url else f"//{url}")
    options = {"AWS_S3_ENDPOINT": parts.netloc, "AWS_VIRTUAL_HOSTING": "FALSE"}
    if parts.scheme:
        options["AWS_HTTPS"] = "YES" if parts.scheme == "https" else "NO"
    return options
