"""The papers' losses. An unlabelled pixel adds nothing to any of them."""

import torch
from segmentation_models_pytorch.losses import DiceLoss
from torch import Tensor, nn
from torch.nn import functional as F

from cubemap.metrics.boundaries import on_boundary
from cubemap.models.networks.layers import Output, filtered, gaussian
from cubemap.sensors import NO_CLASS

FOCAL_ALPHA = 0.5
FOCAL_GAMMA = 2
SSIM_WINDOW, SSIM_SIGMA = 11, 1.5


class SegmentationLoss(nn.Module):
    """The loss of a kind of network. `class_weights` enter only the three-part loss."""

    class_weights: Tensor

    def __init__(self, kind: str, class_weights: Tensor) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("class_weights", class_weights.float(), persistent=False)
        # smp halves both sides of Dice's ratio, so this is an epsilon of 1.
        self.dice = DiceLoss("multiclass", smooth=0.5, ignore_index=NO_CLASS)

    def forward(self, output: Output, labels: Tensor) -> Tensor:
        labels, known = labels.long(), labels != NO_CLASS
        stages = [logits.float() for logits in output.stages]
        errors = [
            F.cross_entropy(z, labels, ignore_index=NO_CLASS, reduction="none") for z in stages
        ]
        if self.kind == "cascade-deeplab":
            return _mean(torch.stack(errors).mean(0), known)
        focal = _mean(FOCAL_ALPHA * (-torch.expm1(-errors[-1])) ** FOCAL_GAMMA * errors[-1], known)
        if self.kind == "es-net":
            return focal if output.edges is None else focal + _edge_loss(output.edges, labels)
        weighted = _mean(errors[-1], self.class_weights[labels * known] * known)
        return 0.5 * weighted + 0.3 * focal + 0.2 * self.dice(stages[-1].contiguous(), labels)


def fusion_loss(fused: Tensor, target: Tensor) -> Tensor:
    """L1 + 0.5 (1 - SSIM) + 0.3 spectral angle, over the pixels where `target` has no NaN."""
    known = ~target.isnan().any(1, keepdim=True)
    fused, target = torch.where(known, fused.float(), 0), torch.where(known, target, 0)
    whole = -F.max_pool2d(-known.float(), SSIM_WINDOW, stride=1)
    return (
        _mean((fused - target).abs(), known)
        + 0.5 * _mean(1 - structural_similarity(fused, target), whole)
        + 0.3 * _mean(spectral_angle(fused, target), known[:, 0] & target.any(1))
    )


def structural_similarity(one: Tensor, other: Tensor) -> Tensor:
    """SSIM (Wang et al. 2004) of each whole window, for values in [0, 1]."""
    kernel = gaussian(SSIM_WINDOW, SSIM_SIGMA).to(one)
    a, b, squares, product = (
        filtered(each, kernel) for each in (one, other, one**2 + other**2, one * other)
    )
    brightness = (2 * a * b + 0.01**2) / (a**2 + b**2 + 0.01**2)
    return brightness * (2 * (product - a * b) + 0.03**2) / (squares - a**2 - b**2 + 0.03**2)


def spectral_angle(one: Tensor, other: Tensor) -> Tensor:
    """Radians between the pixels' spectra. Unlike arccos, this has a gradient where they agree."""
    chord = torch.linalg.vector_norm(F.normalize(one) - F.normalize(other), dim=1)
    return 2 * torch.asin(chord / 2)


def _edge_loss(edges: Tensor, labels: Tensor) -> Tensor:
    errors = F.binary_cross_entropy_with_logits(
        edges[:, 0].float(), on_boundary(labels).float(), reduction="none"
    )
    return _mean(errors, labels != NO_CLASS)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    """A weighted mean that is 0, not NaN, where nothing has weight."""
    weights = weights.float().expand_as(values)
    return (values * weights).sum() / weights.sum().clamp(min=1e-12)
