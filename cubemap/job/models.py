"""The model of a job: one to train, or one that is saved."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from cubemap.errors import suggestion
from cubemap.job.fields import ExistingLocation, Section
from cubemap.job.networks import NETWORK_KINDS, NetworkSettings


class ForestSettings(Section):
    kind: Literal["forest"] = "forest"
    trees: int = Field(500, ge=1, le=10_000)
    seed: int = Field(0, ge=0, lt=2**31)


class SavedModel(Section):
    path: ExistingLocation


def _by_kind(given: Any, info: ValidationInfo) -> Any:
    """Validate as the one section that is meant, so that errors speak of it alone."""
    if not isinstance(given, dict):
        if isinstance(given, Section):
            return given
        raise ValueError(f"{given!r} is not a mapping. Write {{kind: forest}} or {{path: ...}}.")
    if "path" in given:
        return SavedModel.model_validate(given, context=info.context)
    kind = given.get("kind", "forest")
    if kind != "forest" and kind not in NETWORK_KINDS:
        raise ValueError(f"unknown kind '{kind}'. {suggestion(kind, ['forest', *NETWORK_KINDS])}")
    section = ForestSettings if kind == "forest" else NetworkSettings
    return section.model_validate(given, context=info.context)


ModelSettings = Annotated[ForestSettings | NetworkSettings | SavedModel, BeforeValidator(_by_kind)]
