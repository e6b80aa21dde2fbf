"""What a network is made of, as plain values that a saved model holds, and how to build it."""

from dataclasses import dataclass

from torch import nn

from cubemap.errors import CubemapError
from cubemap.models.networks.cascade_deeplab import CascadeDeepLab
from cubemap.models.networks.encoders import RANDOM, create_encoder
from cubemap.models.networks.layers import logits_needed
from cubemap.models.networks.mcanet import MCANet
from cubemap.models.networks.refiner import Refiner
from cubemap.models.networks.unet import UNet
from cubemap.models.networks.unet_dfh import UNetDFH


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """The features that MCANet fuses: for each date, the positions of each sensor's bands."""

    optical: list[list[int]]
    radar: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """`without` names the paper's modules that are switched off. A `width` of 64 is the paper's."""

    kind: str
    features: int
    classes: int
    patch: int = 256
    overlap: float = 0.25
    encoder: str = "resnet50"
    refiner_encoder: str = "resnet50"
    width: int = 64
    without: tuple[str, ...] = ()
    pairing: Pairing | None = None

    @property
    def unfused(self) -> list[int]:
        """The features that reach the network as they are."""
        dates = self.pairing.optical + self.pairing.radar if self.pairing else []
        return sorted(set(range(self.features)).difference(*dates))

    @property
    def bands(self) -> int:
        """How many channels the network takes, after any fusion."""
        return len(self.unfused) + sum(map(len, self.pairing.optical if self.pairing else []))

    def has(self, module: str) -> bool:
        return module not in self.without


def build_network(plan: Architecture, weights: str = RANDOM) -> nn.Module:
    """A module from (batch, band, y, x) to an `Output`. `weights` is for its encoders."""
    return _BUILDERS[plan.kind](plan, weights)


def build_fusion(plan: Architecture, pairing: Pairing, weights: str = RANDOM) -> MCANet:
    bands = len(pairing.optical[0]), len(pairing.radar[0])
    optical, radar = (create_encoder(plan.encoder, each, weights, stride=16) for each in bands)
    return MCANet(optical, radar, bands[0], plan.width)


def _unet(plan: Architecture, weights: str) -> nn.Module:
    return UNet(plan.bands, plan.classes, plan.width)


def _es_net(plan: Architecture, weights: str) -> nn.Module:
    logits = logits_needed(plan.classes)
    return UNet(plan.bands, logits, plan.width, plan.has("attention"), plan.has("edges"))


def _unet_dfh(plan: Architecture, weights: str) -> nn.Module:
    return UNetDFH(
        create_encoder(plan.encoder, plan.bands, weights),
        plan.classes,
        plan.width,
        smooth=plan.has("msef") and plan.has("gaussian"),
        edges=plan.has("msef") and plan.has("edges"),
        adfm=plan.has("adfm"),
    )


def _cascade_deeplab(plan: Architecture, weights: str) -> nn.Module:
    refiner = None
    if plan.has("refiner"):
        if plan.classes != 2:
            raise CubemapError(
                f"The refiner of cascade-deeplab is binary, but the labels have {plan.classes} "
                "classes. Set model.refiner: false."
            )
        encoder = create_encoder(plan.refiner_encoder, plan.bands, weights, stride=8)
        refiner = Refiner(encoder, plan.bands, plan.width)
    encoder = create_encoder(plan.encoder, plan.bands, weights, stride=16)
    logits = logits_needed(plan.classes)
    return CascadeDeepLab(encoder, logits, plan.width, refiner, plan.has("srm"), plan.has("sam"))


_BUILDERS = {
    "unet": _unet,
    "es-net": _es_net,
    "unet-dfh": _unet_dfh,
    "cascade-deeplab": _cascade_deeplab,
}
