"""Encoders from timm, and where their weights come from."""

from typing import Any

import timm
from torch import nn

from cubemap.errors import CubemapError, suggestion

IMAGENET = "imagenet"
RANDOM = "random"
STRIDES = (2, 4, 8, 16, 32)


def create_encoder(name: str, bands: int, weights: str, stride: int = 32) -> Any:
    """A module that gives five feature maps, from stride 2 down to `stride`.

    `weights` is `IMAGENET` (from the model hub), `RANDOM` or the path of a file.
    """
    # timm would fetch whatever a name such as hf-hub:owner/model points to.
    if ":" in name or not timm.is_model(name):
        known = timm.list_models(["resnet*", "xception*", "efficientnet_b*"])
        raise CubemapError(f"timm has no encoder '{name}'. {suggestion(name, known)}")
    options: dict[str, Any] = {"features_only": True, "in_chans": bands}
    if stride != 32:
        options["output_stride"] = stride
    encoder = _untrained(name, options, [min(each, stride) for each in STRIDES])
    return encoder if weights == RANDOM else _pretrained(name, options, weights)


def _untrained(name: str, options: dict[str, Any], strides: list[int]) -> nn.Module:
    fault = (
        f"The encoder '{name}' does not give feature maps at the strides {strides}. "
        "Use a convolutional one, such as resnet18, resnet50 or efficientnet_b0."
    )
    try:
        encoder: Any = timm.create_model(name, **options)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise CubemapError(fault) from error
    if encoder.feature_info.reduction() != strides:
        raise CubemapError(fault)
    return encoder


def _pretrained(name: str, options: dict[str, Any], weights: str) -> nn.Module:
    source = None if weights == IMAGENET else {"file": weights}
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
    except Exception as error:  # The hub's client, safetensors and torch each have their own.
        cause = str(error).strip().partition("\n")[0][:200]
        if source:
            raise CubemapError(
                f"{weights} does not hold timm's weights of '{name}' ({cause}). "
                "Set model.encoder to the encoder that the file is for."
            ) from error
        raise CubemapError(
            f"The pretrained weights of '{name}' could not be fetched from the model hub "
            f"({cause}). Without a connection, copy the encoder's model.safetensors here and set "
            "model.weights to its path, or set model.weights: random to train from scratch."
        ) from error
