"""Requests to a provider's services: spaced out, retried, and never shown with their tokens."""

import json
import threading
import time
from collections.abc import Callable, Container, Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from cubemap import __version__
from cubemap.catalog.retries import Failure, Retries
from cubemap.errors import CubemapError
from cubemap.urls import scrub_logs, scrubbed, unsigned

THREADS = 16
BUSY = frozenset({408, 429, 500, 502, 503, 504})
_ADVICE = {
    401: "Check your credentials.",
    403: "Check your credentials.",
    404: "Check the address.",
}

scrub_logs("urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry")


class Web:
    """Thread-safe. The query and login of `home`, and `headers`, go to `home`'s host alone."""

    def __init__(
        self,
        home: str,
        retries: Retries,
        headers: Mapping[str, str] = {},
        requests_per_second: float | None = None,
    ) -> None:
        self._home, self._retries, self._headers = urlsplit(home), retries, headers
        self._spacing_s = 1 / requests_per_second if requests_per_second else 0
        self._next_start, self._lock = 0.0, threading.Lock()
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"cubemap/{__version__}"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=THREADS))

    def get_json(self, url: str) -> dict[str, Any]:
        return parse_json(self.send("GET", url).content, url)

    def send(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] = {},
        busy: Container[int] = BUSY,
        on_busy: Callable[[int], None] = lambda status: None,
        **options: Any,
    ) -> requests.Response:
        """A successful reply. `on_busy` gets each status in `busy`, before the next try."""
        url = self.with_credentials(url)
        headers = {**(self._headers if self._is_home(url) else {}), **headers}

        def attempt() -> requests.Response:
            reply = self._request(method, url, headers=headers, **options)
            if reply.ok:
                return reply
            cause = f"status {reply.status_code} {reply.reason}"
            if reply.status_code not in busy:
                advice = _ADVICE.get(reply.status_code, scrubbed(reply.text[:300], url))
                raise CubemapError(f"{unsigned(url)} answered with {cause}. {advice}")
            on_busy(reply.status_code)
            raise Failure(cause, wait_s=_asked_wait(reply))

        try:
            return self._retries.retrying()(attempt)
        except Failure as failure:
            raise CubemapError(
                f"{unsigned(url)} still fails after retries: {failure}. Check the address, the "
                "network and your credentials, or try again later."
            ) from None

    def with_credentials(self, url: str) -> str:
        """`url` with the login of `home`, and with those keys of its query that `url` lacks."""
        if not self._is_home(url):
            return url
        parts = urlsplit(url)
        pairs = [pair for pair in parts.query.split("&") if pair]
        keys = {pair.partition("=")[0] for pair in pairs}
        pairs += [p for p in self._home.query.split("&") if p and p.partition("=")[0] not in keys]
        netloc = parts.netloc if parts.username else self._home.netloc
        return parts._replace(netloc=netloc, query="&".join(pairs)).geturl()

    def _is_home(self, url: str) -> bool:
        return urlsplit(unsigned(url))[:2] == urlsplit(unsigned(self._home.geturl()))[:2]

    def _request(self, method: str, url: str, **options: Any) -> requests.Response:
        with self._lock:
            time.sleep(max(self._next_start - time.monotonic(), 0))
            self._next_start = time.monotonic() + self._spacing_s
        try:
            return self._session.request(method, url, timeout=self._retries.timeout_s, **options)
        except requests.RequestException as error:
            # Its text holds the address and may hold a header.
            is_slow = isinstance(error, requests.Timeout)
            raise Failure(type(error).__name__, attempts=None if is_slow else 5) from None


def parse_json(content: bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise CubemapError(
            f"{unsigned(origin)} is not JSON ({error}). Check that it is the right address."
        ) from None
    if not isinstance(parsed, dict):
        raise CubemapError(f"{unsigned(origin)} holds no JSON object. Check the address.")
    return parsed


def _asked_wait(reply: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0
