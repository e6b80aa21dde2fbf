"""Small parts that several networks share."""

from typing import NamedTuple

import torch
from timm.layers import SEModule
from torch import Tensor, nn
from torch.nn import functional as F


class Output(NamedTuple):
    """(batch, class, y, x) logits of each stage that the loss sees; the last is the answer."""

    stages: list[Tensor]
    edges: Tensor | None = None


def conv_bn_relu(inputs: int, outputs: int, size: int = 3, bias: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def squeeze_excite(channels: int, bias: bool = True) -> nn.Module:
    return SEModule(channels, rd_channels=max(channels // 16, 1), bias=bias)


def zeroed(conv: nn.Conv2d) -> nn.Conv2d:
    """A branch that ends in this adds nothing at first, so it cannot upset pretrained features."""
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv


def resized(features: Tensor, like: Tensor) -> Tensor:
    if features.shape[-2:] == like.shape[-2:]:
        return features
    return F.interpolate(features, like.shape[-2:], mode="bilinear")


def logits_needed(n_classes: int) -> int:
    """Where a paper has a sigmoid, two classes take one logit."""
    return 1 if n_classes == 2 else n_classes


def by_class(logits: Tensor) -> Tensor:
    """One logit a class. The softmax of (0, z) is the sigmoid of z."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def gaussian(size: int, sigma: float) -> Tensor:
    """A (size, size) kernel that sums to 1."""
    line = torch.signal.windows.gaussian(size, std=sigma)
    return torch.outer(line, line) / line.sum() ** 2


def filtered(features: Tensor, kernel: Tensor, padding: int = 0) -> Tensor:
    """Every channel under the same kernel."""
    channels = features.shape[1]
    return F.conv2d(features, kernel.repeat(channels, 1, 1, 1), padding=padding, groups=channels)
