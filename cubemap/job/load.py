"""Read a job file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from cubemap.errors import CubemapError
from cubemap.job.schema import Job


def load_job(job: str | Path | Mapping[str, Any], overrides: Iterable[str] = ()) -> Job:
    """Validate a job file or its content as a mapping. An override reads `key.path=value`."""
    if isinstance(job, Mapping):
        origin, folder, content = "The job", Path.cwd(), job
    else:
        path = Path(job).expanduser()
        if not path.is_file():
            raise CubemapError(f"The job file {path} does not exist. Check the path.")
        origin, folder, content = str(path), path.absolute().parent, _parse(path, str(path))
    if not isinstance(content, Mapping):
        raise CubemapError(f"{origin} holds no job. A job needs the keys sources and output.")
    for override in overrides:
        keys, equals, value = override.partition("=")
        if not equals:
            raise CubemapError(f"--set {override} has no value. Write --set key.path=value.")
        content = _replaced(content, keys.strip().split("."), _parse(value, f"--set {override}"))
    try:
        return Job.model_validate(dict(content), context={"folder": folder})
    except ValidationError as error:
        faults = "\n".join(_describe(fault) for fault in error.errors())
        raise CubemapError(f"{origin} is not valid:\n{faults}") from None


def _parse(text: Path | str, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        raise CubemapError(f"{origin} is not valid YAML: {error}") from None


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
    else:
        what = f"{fault['input']!r} is not allowed. {fault['msg']}."
    return f"  {where}: {what}" if where else f"  {what}"
