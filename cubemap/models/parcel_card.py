"""What a model holds for parcels, and which rule that allows a job."""

from collections.abc import Sequence

from cubemap.errors import CubemapError, suggestion
from cubemap.inputs.classes import match_classes
from cubemap.job.parcels import ParcelSettings
from cubemap.models.bundle import Model
from cubemap.models.parcel_forest import TREES_FILE


def target_of(settings: ParcelSettings, classes: Sequence[str]) -> int | None:
    """The class that wins a tied vote."""
    if settings.target is None:
        return None
    [target] = match_classes([settings.target], classes)
    if target < 0:
        hint = suggestion(settings.target, classes)
        raise CubemapError(f"parcels.target is '{settings.target}', which is no class. {hint}")
    return target


def rule_of(settings: ParcelSettings, model: Model) -> tuple[str, str]:
    """The rule to apply, and a sentence that says why."""
    learnt = model.card.parcels or {}
    if settings.rule == "forest" and TREES_FILE not in model.files:
        raise CubemapError(
            "parcels.rule is 'forest', but the saved model has no forest for parcels. "
            "Use rule: vote, or train the model in a job with these parcels."
        )
    if settings.rule != "auto":
        return settings.rule, "The job asks for it."
    if learnt.get("kind") != settings.kind:
        return "vote", "The model was not trained with parcels of this kind."
    return learnt["rule"], learnt["reason"]
