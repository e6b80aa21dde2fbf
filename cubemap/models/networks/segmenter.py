"""A whole model: from a window's stored numbers to logits, and to and from a model's files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from cubemap.errors import CubemapError
from cubemap.models.networks.architecture import Architecture, Pairing, build_fusion, build_network
from cubemap.models.networks.encoders import RANDOM
from cubemap.models.networks.layers import Output
from cubemap.sensors import MISSING

ARCHITECTURE = "network.json"
WEIGHTS = "network.safetensors"
FILL_RADIUS = 2
MOST_DEVIATIONS = 20
"""Inputs are held within this, so that one wild value cannot swamp its window or overflow."""


class Scaling(nn.Module):
    """Standardises each feature, and gives missing pixels values that do not stand out.

    `low` and `high` are the stored numbers that MCANet's 0 and 1 stand for.
    """

    mean: Tensor
    deviation: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        for name, start in {"mean": 0.0, "deviation": 1.0, "low": 0.0, "high": 1.0}.items():
            self.register_buffer(name, torch.full((features, 1, 1), start))

    def fit(self, features: list[int], sample: NDArray[np.float32]) -> None:
        """Learn one scale for `features` from the values in `sample` that are not NaN."""
        known = sample[~np.isnan(sample)].astype(np.float64)
        if len(known):
            low, high = np.quantile(known, [0.001, 0.999]).tolist()
            usual = known.clip(low, high) if low < high else known
            self.mean[features] = usual.mean()
            self.deviation[features] = usual.std() or 1.0
            self.low[features] = min(low, 0.0)
            self.high[features] = high if high > min(low, 0) else high + 1

    def forward(self, values: Tensor) -> Tensor:
        """A gap takes the mean of its near neighbours, or else of its window, or else of all."""
        known = ~values.isnan() if values.is_floating_point() else values != MISSING
        scaled = ((values - self.mean) / self.deviation).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        if not values.is_cuda and known.all():  # On a GPU, asking costs more than filling.
            return scaled
        scaled, weight = torch.where(known, scaled, 0), known.float()
        overall = scaled.sum((2, 3), keepdim=True) / weight.sum((2, 3), keepdim=True).clamp(min=1)
        near, share = (
            F.avg_pool2d(each, 2 * FILL_RADIUS + 1, 1, FILL_RADIUS) for each in (scaled, weight)
        )
        return torch.where(known, scaled, torch.where(share > 0, near / share, overall))


class Segmenter(nn.Module):
    """Takes stored numbers as (batch, feature, y, x): int16 with `MISSING`, or floats with NaN."""

    def __init__(self, plan: Architecture, weights: str = RANDOM) -> None:
        super().__init__()
        self.plan = plan
        self.scaling = Scaling(plan.features)
        self.fusion = build_fusion(plan, plan.pairing, weights) if plan.pairing else None
        self.network = build_network(plan, weights)

    def forward(self, values: Tensor) -> Output:
        scaled = self.scaling(values)
        if self.plan.pairing:
            dates = zip(self.plan.pairing.optical, self.plan.pairing.radar, strict=True)
            with torch.no_grad():
                fused = [self._rescaled(self.fuse(scaled, *date), date[0]) for date in dates]
            scaled = torch.cat([*fused, scaled[:, self.plan.unfused]], 1)
        return self.network(_suited_to(self.network, scaled))

    def fuse(self, scaled: Tensor, optical: list[int], radar: list[int]) -> Tensor:
        """MCANet's image of one date, in [0, 1]."""
        assert self.fusion is not None
        return self.fusion(*(_suited_to(self.fusion, scaled[:, each]) for each in (optical, radar)))

    def to_files(self) -> dict[str, bytes]:
        state = {name: each.cpu().contiguous() for name, each in self.state_dict().items()}
        plan = json.dumps(asdict(self.plan), indent=1).encode()
        return {ARCHITECTURE: plan, WEIGHTS: safetensors.torch.save(state)}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Segmenter:
        """Runs no code from the files, and fetches nothing."""
        try:
            stored = json.loads(files[ARCHITECTURE])
            pairing = stored["pairing"] and Pairing(**stored["pairing"])
            segmenter = cls(
                Architecture(**stored | {"pairing": pairing, "without": tuple(stored["without"])})
            )
            segmenter.load_state_dict(safetensors.torch.load(files[WEIGHTS]))
        except (KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
            raise CubemapError(
                f"The model's network cannot be rebuilt ({str(error)[:300]}). Copy the model "
                "again, or install the releases of cubemap and timm that trained it."
            ) from error
        return segmenter

    def _rescaled(self, fused: Tensor, features: list[int]) -> Tensor:
        scale = self.scaling
        stored = torch.lerp(scale.low[features], scale.high[features], fused.float())
        return (stored - scale.mean[features]) / scale.deviation[features]


def _suited_to(module: nn.Module, features: Tensor) -> Tensor:
    return features.to(next(module.parameters()).dtype)
