"""What every section of a job file shares: strict keys, and paths that start at the file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator

from cubemap.errors import suggestion


class Section(BaseModel):
    """Settings that only validate. An unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggestion(key, cls.model_fields)}")
        return given


def is_url(location: str) -> bool:
    return "://" in location


def locate(location: str, info: ValidationInfo) -> str:
    """An absolute path or a URL. A relative path starts at the job file's folder."""
    if not location.strip():
        raise ValueError("the path is empty. Give a path or a URL.")
    if is_url(location):
        return location
    folder = (info.context or {}).get("folder", Path.cwd())
    return str((folder / Path(location).expanduser()).resolve())


def must_exist(location: str) -> str:
    if not is_url(location) and not Path(location).exists():
        raise ValueError(f"{location} does not exist. A relative path starts at the job file.")
    return location


Location = Annotated[str, AfterValidator(locate)]
ExistingLocation = Annotated[Location, AfterValidator(must_exist)]


class VectorFile(Section):
    """A vector file or a table of points. `crs` is for a file that states none."""

    path: ExistingLocation
    layer: str | None = None
    crs: str | None = None
