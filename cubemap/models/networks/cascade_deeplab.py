"""Cascade DeepLab Net: DeepLabV3+ with style and spatial gates, then an optional refiner."""

from typing import Any

import torch
from segmentation_models_pytorch.decoders.deeplabv3.decoder import DeepLabV3PlusDecoder
from timm.layers.cbam import SpatialAttn
from torch import Tensor, nn

from cubemap.models.networks.layers import Output, by_class, resized
from cubemap.models.networks.refiner import Refiner

ATROUS_RATES = (6, 12, 18)


class CascadeDeepLab(nn.Module):
    """`encoder` ends at stride 16."""

    def __init__(
        self, encoder: Any, logits: int, width: int, refiner: Refiner | None, srm: bool, sam: bool
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = DeepLabV3PlusDecoder(
            [0, *encoder.feature_info.channels()],
            encoder_depth=5,
            out_channels=4 * width,
            atrous_rates=ATROUS_RATES,
            output_stride=16,
            aspp_separable=False,
            aspp_dropout=0.1,
        )
        for layer in self.decoder.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if srm:
            self.decoder.aspp[0].project.insert(0, SRM(5 * 4 * width))
        if sam:
            self.decoder.block2.insert(0, SpatialAttn())
        self.head = nn.Conv2d(4 * width, logits, 1)
        self.refiner = refiner

    def forward(self, image: Tensor) -> Output:
        coarse = resized(self.head(self.decoder([image, *self.encoder(image)])), image)
        refined = self.refiner(image, coarse) if self.refiner else []
        return Output([by_class(logits) for logits in [coarse, *refined]])


class SRM(nn.Module):
    """Style-based recalibration: each channel is gated by its own mean and spread."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(2, channels, 1, 1))
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, features: Tensor) -> Tensor:
        variance, mean = torch.var_mean(features.float(), (2, 3), keepdim=True)
        style = self.weights[0] * mean + self.weights[1] * (variance + 1e-5).sqrt()
        return features * self.norm(style.to(features.dtype)).sigmoid()
