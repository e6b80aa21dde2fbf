"""A saved network, made ready for inference on the best device at hand."""

from __future__ import annotations

import copy
import sys
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cubemap.models.networks.segmenter import Segmenter
from cubemap.models.networks.windows import WindowPredictor
from cubemap.window import Window

if TYPE_CHECKING:
    from cubemap.models.bundle import Model
    from cubemap.models.contract import Classifier

CHAINS = (nn.Sequential, FeatureListNet, BasicBlock, Bottleneck)
"""In these, a convolution that is listed just before a BatchNorm feeds nothing else."""


def load_classifier(model: Model) -> Classifier:
    return fast_classifier(Segmenter.from_files(model.files), own_device())


def fast_classifier(segmenter: Segmenter, device: torch.device) -> Classifier:
    """Takes `segmenter` over: it is changed in place, and can no longer be trained or saved."""
    fold_batch_norms(segmenter.eval())
    segmenter.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return HalfPrecision(segmenter) if device.type == "cuda" else WindowPredictor(segmenter)


def own_device() -> torch.device:
    """A GPU if there is one. In a Ray worker, only one that Ray has given to it."""
    ray = sys.modules.get("ray")
    is_allowed = not (ray and ray.is_initialized()) or ray.get_gpu_ids()
    return torch.device("cuda" if is_allowed and torch.cuda.is_available() else "cpu")


def fold_batch_norms(network: nn.Module) -> None:
    """Move each BatchNorm into the convolution before it, which saves a pass over its output."""
    for chain in [module for module in network.modules() if isinstance(module, CHAINS)]:
        for (conv_name, conv), (norm_name, norm) in pairwise(list(chain.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(chain, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(chain, norm_name, nn.Identity())


class HalfPrecision:
    """Predicts in float16, and again in float32 for a tile in which float16 overflows."""

    def __init__(self, segmenter: Segmenter) -> None:
        halved = copy.deepcopy(segmenter)
        for part in filter(None, [halved.network, halved.fusion]):
            part.half()
        self.fast, self.exact = WindowPredictor(halved), WindowPredictor(segmenter)

    def reach(self, window: Window) -> Window:
        return self.fast.reach(window)

    def probabilities(self, values: NDArray[Any], window: Window) -> NDArray[np.float32]:
        try:
            return self.fast.probabilities(values, window)
        except FloatingPointError:
            return self.exact.probabilities(values, window)
