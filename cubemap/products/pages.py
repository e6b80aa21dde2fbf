"""HTML from the templates. Every value is escaped."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cubemap.products import charts


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("cubemap.products"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["chart_size"] = charts.WIDTH, charts.HEIGHT
    environment.filters["percent"] = lambda share: "n/a" if share is None else f"{share:.1%}"
    return environment
