"""A network's scores on the blocks that were held out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.metrics.boundaries import BoundaryCounts, boundary_counts, boundary_scores
from cubemap.metrics.confusion import accuracies, confusion_matrix
from cubemap.metrics.overlap import mean_scores, overlap_scores
from cubemap.models.networks import peers
from cubemap.models.networks.segmenter import Segmenter
from cubemap.models.networks.windows import WindowPredictor
from cubemap.sensors import NO_CLASS
from cubemap.window import Window

Reader = Callable[[Window], NDArray[Any]]
AVERAGED = ("iou", "f1", "boundary_f1", "ecr", "hausdorff_px")


@dataclass
class Tally:
    """Counts that add across blocks and trainers."""

    matrix: NDArray[np.int64]
    boundaries: NDArray[np.float64]

    @classmethod
    def empty(cls, n: int) -> "Tally":
        return cls(np.zeros((n, n), np.int64), np.zeros((n, len(BoundaryCounts._fields))))

    def add(self, mapped: NDArray[np.uint8], truth: NDArray[np.uint8]) -> None:
        known, n = (truth != NO_CLASS) & (mapped != NO_CLASS), len(self.matrix)
        self.matrix += confusion_matrix(mapped[known], truth[known], n)
        self.boundaries += boundary_counts(mapped, truth, n)

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """`accuracies`, with the papers' scores for each class and their means over the classes."""
        scores = accuracies(self.matrix, names)
        by_class = list(scores["classes"].values())
        for extra in (overlap_scores(self.matrix), boundary_scores(self.boundaries)):
            for each, more in zip(by_class, extra, strict=True):
                each.update(more)
        return scores | mean_scores(by_class, AVERAGED)


def validate(
    segmenter: Segmenter,
    blocks: Sequence[Window],
    values: Reader,
    labels: Reader,
    names: Sequence[str],
) -> dict[str, Any]:
    """Scores, with the mean cross-entropy as `loss`. Windows do not overlap, which halves the cost.

    The trainers share the blocks, and each gets the whole result.
    """
    predictor = WindowPredictor(segmenter.eval(), overlap=0)
    tally, loss = Tally.empty(len(names)), 0.0
    for block in peers.own_share(blocks):
        truth = labels(block)
        probabilities = predictor.probabilities(values(predictor.reach(block)), block)
        tally.add(probabilities.argmax(0).astype(np.uint8), truth)
        rows, cols = np.nonzero(truth != NO_CLASS)
        loss -= float(np.log(probabilities[truth[rows, cols], rows, cols]).sum())
    matrices, boundaries, losses = zip(
        *peers.gathered((tally.matrix, tally.boundaries, loss)), strict=True
    )
    whole = Tally(np.sum(matrices, axis=0), np.sum(boundaries, axis=0))
    return whole.scores(names) | {"loss": sum(losses) / int(whole.matrix.sum())}
