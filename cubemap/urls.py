"""URLs without the tokens and passwords that they may carry."""

import logging
import re
from urllib.parse import unquote, urlsplit

_QUERY = re.compile(r"\?[^\s'\"]*[^\s'\":,.)]")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_SHORTEST_SECRET = 6


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def unsigned(location: str) -> str:
    """A path as it is, and a web address without its query and login."""
    return _LOGIN.sub("", location.partition("?")[0]) if is_http(location) else location


def scrubbed(text: str, url: str = "") -> str:
    """`text` without the query or login of any address, and without any piece of `url`'s query.

    GDAL names a file by what follows its last slash, which may be the tail of a signature.
    """
    text = _LOGIN.sub("", _QUERY.sub("", text))
    query = urlsplit(url).query if is_http(url) else ""
    pieces = {*re.split("[&=/]", query), *re.split("[&=/]", unquote(query))}
    for piece in sorted(pieces, key=len, reverse=True):
        text = text.replace(piece, "...") if len(piece) >= _SHORTEST_SECRET else text
    return text


def scrub_logs(*loggers: str) -> None:
    """Keep tokens out of the records of libraries that log the addresses they open."""
    for name in loggers:
        logging.getLogger(name).addFilter(_scrub_record)


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrubbed(record.getMessage()), ()
    return True
