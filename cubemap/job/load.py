"""Read a job file."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, SafeConstructor, ScalarNode, YAMLError

from cubemap.errors import CubemapError
from cubemap.job.fields import is_url
from cubemap.job.schema import Job
from cubemap.job.years import job_of_year

_PADDED_NUMBER = re.compile(r"0\d+|\d+\.\d+0")


class _Constructor(SafeConstructor):
    """Keeps 01 and 1.10 as written, since they may be names. A key for a number takes them too."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, ScalarNode) and _PADDED_NUMBER.fullmatch(node.value):
            return node.value
        return super().construct_object(node, deep)


def load_job(
    job: str | Path | Mapping[str, Any],
    overrides: Iterable[str] = (),
    year: int | str | None = None,
) -> Job:
    """Validate a job file or its content as a mapping. An override reads `key.path=value`.

    `year`, a number or `latest`, moves the job to the season that ends in that year.
    """
    origin, folder, content = _read(job)
    if not isinstance(content, Mapping):
        raise CubemapError(f"{origin} holds no job. A job needs the keys sources and output.")
    given_output = content.get("output")
    for override in overrides:
        keys, equals, value = override.partition("=")
        if not equals:
            raise CubemapError(f"--set {override} has no value. Write --set key.path=value.")
        content = _replaced(content, keys.strip().split("."), _parse(value, f"--set {override}"))
    try:
        return job_of_year(content, folder, year, own_output=content.get("output") != given_output)
    except ValidationError as error:
        faults = "\n".join(_describe(fault) for fault in error.errors())
        raise CubemapError(f"{origin} is not valid:\n{faults}") from None


def _read(job: str | Path | Mapping[str, Any]) -> tuple[str, str | Path, Any]:
    """What to call the job, the folder that its paths start at, and its content."""
    if isinstance(job, Mapping):
        return "The job", Path.cwd(), job
    folder, _, name = str(job).rpartition("/")
    if is_url(str(job)):
        from cubemap.runtime.storage import Folder, storage_faults

        home: str | Path = folder
        with storage_faults():
            text = Folder.at(folder).read(name)
    else:
        path = Path(os.path.expanduser(job)).absolute()  # noqa: PTH111
        home, text = path.parent, _read_local(path)
    if text is None:
        raise CubemapError(f"The job file {job} does not exist. Check the path.")
    return str(job), home, _parse(text, str(job))


def _read_local(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise CubemapError(
            f"The job file {path} cannot be read: {error.strerror}. Give a YAML file."
        ) from None


def _parse(text: bytes | str, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except (YAMLError, ValueError, KeyError, RecursionError) as error:
        hint = "\nPut a path that holds {year} in quotes." if "{year" in str(error) else ""
        raise CubemapError(f"{origin} is not valid YAML: {error}{hint}") from None


def _replaced(section: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    section = section if isinstance(section, Mapping) else {}
    return {**section, keys[0]: _replaced(section.get(keys[0]), keys[1:], value)}


def _describe(fault: Mapping[str, Any]) -> str:
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] == "value_error":
        what = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        what = "this key is missing. Add it."
    elif fault["type"] in ("model_type", "dict_type"):
        what = f"{fault['input']!r} is not a mapping. Write {{key: value, ...}}."
    elif fault["type"].startswith("date_"):
        what = f"{fault['input']!r} is not a date. Write year-month-day, as in 2018-12-31."
    else:
        what = f"{fault['input']!r} is not allowed. {fault['msg']}."
    return f"  {where}: {what}" if where else f"  {what}"
