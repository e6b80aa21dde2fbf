"""U-Net, and ES-Net, which adds fused and attended skips and an edge branch to it."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubemap.models.networks.layers import Output, by_class, conv_bn_relu, resized, squeeze_excite


class UNet(nn.Module):
    """Five levels with bilinear upsampling. ES-Net is this with `attention` and `edges`."""

    def __init__(
        self, bands: int, logits: int, width: int, attention: bool = False, edges: bool = False
    ) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width, 8 * width]
        skips = widths[:-1]
        self.down = nn.ModuleList(
            _Level(inputs, outputs, attention and depth < len(skips))
            for depth, (inputs, outputs) in enumerate(pairwise([bands, *widths]))
        )
        self.up = nn.ModuleList(
            nn.Sequential(
                conv_bn_relu(2 * skip, skip, bias=True),
                conv_bn_relu(skip, max(skip // 2, width), bias=True),
            )
            for skip in reversed(skips)
        )
        self.head = nn.Conv2d(width, logits, 1)
        self.edges = _EdgeBranch(width) if edges else None

    def forward(self, image: Tensor) -> Output:
        features, skips = image, []
        for depth, level in enumerate(self.down):
            features, skip = level(F.max_pool2d(features, 2) if depth else features)
            skips.append(skip)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            features = block(torch.cat([skip, resized(features, skip)], 1))
        edges = self.edges(skips[:3]) if self.edges and self.training else None
        return Output([by_class(self.head(features))], edges)


class _Level(nn.Module):
    """Two convolutions. Gives what goes on down, and what goes across to the decoder."""

    def __init__(self, inputs: int, outputs: int, attention: bool) -> None:
        super().__init__()
        self.first = conv_bn_relu(inputs, outputs, bias=True)
        self.second = conv_bn_relu(outputs, outputs, bias=True)
        self.fuse = None
        if attention:
            self.fuse = nn.Sequential(
                conv_bn_relu(2 * outputs, outputs, bias=True), squeeze_excite(outputs, bias=False)
            )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        first = self.first(features)
        second = self.second(first)
        return second, self.fuse(torch.cat([first, second], 1)) if self.fuse else second


class _EdgeBranch(nn.Module):
    """One logit for "on a boundary", from the three finest levels. It only feeds the loss."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(inputs * width, outputs * width, 3, padding=1)
            for inputs, outputs in [(1, 1), (2, 1), (4, 2)]
        )
        self.head = nn.Conv2d(4 * width, 1, 1)
        # Boundaries are rare. Left to learn that first, this branch would drown the main loss.
        nn.init.constant_(self.head.get_parameter("bias"), -3)

    def forward(self, levels: list[Tensor]) -> Tensor:
        maps = [F.relu(conv(level)) for conv, level in zip(self.convs, levels, strict=True)]
        return self.head(torch.cat([resized(each, maps[0]) for each in maps], 1))
