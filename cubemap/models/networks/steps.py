"""The training step, on one device of any kind, alone or as one of several."""

from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from cubemap.models.networks.encoders import RANDOM
from cubemap.models.networks.losses import SegmentationLoss, fusion_loss
from cubemap.models.networks.recipes import Recipe
from cubemap.models.networks.segmenter import Segmenter

SGD_MOMENTUM = 0.9
NORM_MOMENTUM = 0.1
WARM_UP_SHARE = 0.15


class Objective(nn.Module):
    """A loss of (values, targets). Only `learner` is trained."""

    @property
    def learner(self) -> nn.Module:
        raise NotImplementedError


class Segmenting(Objective):
    def __init__(self, segmenter: Segmenter, class_weights: Tensor) -> None:
        super().__init__()
        self.segmenter = segmenter
        self.loss = SegmentationLoss(segmenter.plan.kind, class_weights)

    @property
    def learner(self) -> nn.Module:
        return self.segmenter.network

    def forward(self, values: Tensor, labels: Tensor) -> Tensor:
        output = self.segmenter(values)
        with torch.autocast(values.device.type, enabled=False):
            return self.loss(output, labels)


class Fusing(Objective):
    """MCANet's loss against the `clear` values: of one date in training, and else of all."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    @property
    def learner(self) -> nn.Module:
        assert self.segmenter.fusion is not None
        return self.segmenter.fusion

    def forward(self, values: Tensor, clear: Tensor) -> Tensor:
        pairing, scaling = self.segmenter.plan.pairing, self.segmenter.scaling
        assert pairing is not None
        dates = list(zip(pairing.optical, pairing.radar, strict=True))
        if self.learner.training:
            dates = [dates[int(torch.randint(len(dates), ()))]]
        scaled = scaling(values)
        target = ((clear - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
        fused = torch.cat([self.segmenter.fuse(scaled, *date) for date in dates])
        with torch.autocast(values.device.type, enabled=False):
            return fusion_loss(fused, torch.cat([target[:, optical] for optical, _ in dates]))


class Stepper:
    """Updates `objective.learner`. With a process group, gradients are averaged over it."""

    def __init__(
        self, objective: Objective, recipe: Recipe, total_steps: int, device: torch.device
    ) -> None:
        self.objective, self.device = objective, device
        # On a CPU, channels last doubles the cost of a large convolution's gradient.
        layout = torch.channels_last if device.type == "cuda" else torch.contiguous_format
        objective.to(device, memory_format=layout)  # type: ignore[call-overload]
        objective.eval().requires_grad_(False)
        objective.learner.requires_grad_(True)
        self.parallel = _parallel(objective, device)
        self.optimiser = _optimiser(objective.learner, recipe)
        self.schedule = _schedule(self.optimiser, recipe, total_steps)
        self.mixed = device.type == "cuda"
        has_bfloat16 = not self.mixed or torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        self.scaler = torch.GradScaler(device.type, enabled=not has_bfloat16)
        self.norms = [each for each in objective.learner.modules() if isinstance(each, _BatchNorm)]

    def __call__(self, values: Any, targets: Any) -> Tensor:
        """One step on a batch of arrays. The loss stays on the device, so nothing waits for it."""
        self.objective.learner.train()
        for norm in self.norms:  # A plain mean at first, or a short run keeps its initial values.
            norm.momentum = max(NORM_MOMENTUM, 1 / (self.schedule.last_epoch + 1))
        batch = [torch.as_tensor(each, device=self.device) for each in (values, targets)]
        with torch.autocast(self.device.type, self.dtype, enabled=self.mixed):
            loss = self.parallel(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.schedule.step()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may be another kind of device's, with another layout and no loss scaling."""
        for name, part in self._parts.items():
            if state[name]:
                part.load_state_dict(state[name])
        # A fused optimiser pairs a weight with its moments by their places in memory.
        for weight, moments in self.optimiser.state.items():
            for key, moment in moments.items():
                if moment.ndim == 4:
                    moments[key] = torch.empty_like(weight).copy_(moment)

    @property
    def _parts(self) -> dict[str, Any]:
        return {
            "learner": self.objective.learner,
            "optimiser": self.optimiser,
            "schedule": self.schedule,
            "scaler": self.scaler,
        }


def _parallel(objective: Objective, device: torch.device) -> nn.Module:
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return objective
    if device.type == "cpu":
        return DistributedDataParallel(objective)
    group = distributed.new_group(backend="nccl")
    convert_sync_batchnorm(objective.learner, group)
    return DistributedDataParallel(objective, device_ids=[device], process_group=group)


def _optimiser(learner: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    named = list(learner.named_parameters())
    slowed = 1 if recipe.weights == RANDOM else recipe.pretrained_rate
    groups = [
        {"params": [each for name, each in named if ("encoder" in name) == chosen], "lr": rate}
        for chosen, rate in [(False, recipe.learning_rate), (True, recipe.learning_rate * slowed)]
    ]
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=SGD_MOMENTUM, weight_decay=recipe.weight_decay)
    adam = torch.optim.AdamW if recipe.optimiser == "adamw" else torch.optim.Adam
    return adam(groups, weight_decay=recipe.weight_decay, fused=True)


def _schedule(optimiser: Any, recipe: Recipe, steps: int) -> lr_scheduler.LRScheduler:
    if recipe.schedule == "one-cycle":
        return lr_scheduler.OneCycleLR(
            optimiser,
            [group["lr"] for group in optimiser.param_groups],
            total_steps=steps + 1,
            pct_start=WARM_UP_SHARE,
            anneal_strategy="linear",
            cycle_momentum=False,
        )
    power = 0.9 if recipe.schedule == "polynomial" else 0
    return lr_scheduler.PolynomialLR(optimiser, steps + 1, power)
