"""MCANet, as the UNet-DFH paper uses it: an optical and a radar image in, an optical one out."""

from typing import Any

import torch
from segmentation_models_pytorch.decoders.deeplabv3.decoder import ASPP
from torch import Tensor, nn
from torch.nn import functional as F

from cubemap.models.networks.cascade_deeplab import ATROUS_RATES
from cubemap.models.networks.layers import conv_bn_relu, resized

LOW_CHANNELS = 48


class MCANet(nn.Module):
    """Both encoders end at stride 16. The output has `bands` channels in [0, 1]."""

    def __init__(self, optical: Any, radar: Any, bands: int, width: int) -> None:
        super().__init__()
        _, low, *_, high = optical.feature_info.channels()
        inner = 4 * width
        self.encoders = nn.ModuleList([optical, radar])
        self.low_attention = CrossAttention(low, inner)
        self.low = conv_bn_relu(inner + 2 * low, LOW_CHANNELS, 1)
        self.high_attention = CrossAttention(high, inner)
        self.narrow = nn.ModuleList(conv_bn_relu(high, inner, 1) for _ in self.encoders)
        self.aspp = ASPP(3 * inner, inner, ATROUS_RATES, separable=False, dropout=0.1)
        self.decoder = nn.Sequential(
            conv_bn_relu(inner + LOW_CHANNELS, inner),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            conv_bn_relu(inner, 2 * width),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            conv_bn_relu(2 * width, width),
            conv_bn_relu(width, width),
            conv_bn_relu(width, width),
            nn.Conv2d(width, bands, 1),
            nn.Sigmoid(),
        )

    def forward(self, optical: Tensor, radar: Tensor) -> Tensor:
        streams = [self.encoders[0](optical), self.encoders[1](radar)]
        lows, highs = [maps[1] for maps in streams], [maps[-1] for maps in streams]
        low = self.low(torch.cat([self.low_attention(*lows), *lows], 1))
        narrow = [layer(each) for layer, each in zip(self.narrow, highs, strict=True)]
        high = self.aspp(torch.cat([self.high_attention(*highs), *narrow], 1))
        return self.decoder(torch.cat([resized(high, low), low], 1))


class CrossAttention(nn.Module):
    """The product of the two sensors' attention maps weights the values of both.

    A product of softmaxes, renormalised, is the softmax of the summed scores. So one attention
    over the concatenated queries and keys gives it, without ever holding either map.
    """

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.inner = channels // 2
        self.optical = nn.Conv2d(channels, 3 * self.inner, 1)
        self.radar = nn.Conv2d(channels, 3 * self.inner, 1)
        self.project = nn.Conv2d(self.inner, outputs, 1)

    def forward(self, optical: Tensor, radar: Tensor) -> Tensor:
        pairs = zip(self.optical(optical).chunk(3, 1), self.radar(radar).chunk(3, 1), strict=True)
        query, key, value = (torch.cat(pair, 1).flatten(2).mT[:, None] for pair in pairs)
        attended = F.scaled_dot_product_attention(query, key, value, scale=self.inner**-0.5)
        first, second = attended[:, 0].mT.unflatten(2, optical.shape[-2:]).chunk(2, 1)
        return self.project(first * second)
