"""The accuracy of one set of features at one date."""

from dataclasses import dataclass
from datetime import date
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from cubemap.job.period import Period
from cubemap.models.forest.fit import fit_forest
from cubemap.models.validation import scores
from cubemap.samples.labels import LabelPixels
from cubemap.season.curves import Curve
from cubemap.season.passes import Passes

Split = tuple[NDArray[np.bool_], NDArray[np.bool_]]
"""Which samples to train on, and which to test."""

FEWEST_FOLDS_TO_PAIR = 5


@dataclass(frozen=True, kw_only=True)
class Trial:
    """All dates and curves share the samples, splits and seed, so only their features differ."""

    passes: dict[str, Passes]
    period: Period
    samples: LabelPixels
    classes: tuple[str, ...]
    splits: list[Split]
    seed: int

    def __call__(self, task: tuple[Curve, date, int]) -> dict[str, float | None]:
        """The held-out scores of a curve on a day, with about this many votes for each sample."""
        curve, last, trees = task
        layers = [
            layer
            for part in curve.parts
            for layer in self.passes[part.source].features(part, self.period, last)
        ]
        found = layers and scores(
            self._held_out(np.vstack(layers), trees), self.samples, self.classes
        )
        return {name: found[name] if found else None for name in ("kappa", "overall")}

    def _held_out(self, values: NDArray[np.float32], trees: int) -> NDArray[np.float32]:
        """(class, sample) votes from (feature, sample) values, NaN where a sample is not tested."""
        times_tested = np.sum([test for _, test in self.splits], axis=0)
        votes = np.zeros((len(self.classes), len(self.samples)), np.float32)
        for number, (train, test) in enumerate(self.splits):
            forest = fit_forest(
                values.T[train],
                self.samples.classes[train],
                self.samples.weights[train],
                n_classes=len(self.classes),
                trees=-(-trees // times_tested.max()),
                seed=self.seed + number,
                threads=1,
            )
            votes[:, test] += forest.probabilities(values[:, test])
        return np.where(times_tested > 0, votes, np.float32(np.nan))


def in_pairs(splits: list[Split]) -> list[Split]:
    """Hold out two folds at a time, so that each tree votes on twice as many samples.

    A sample's votes still come from all the other folds, and from none of its own.
    """
    pairs = [(a[0] & b[0], a[1] | b[1]) for a, b in combinations(splits, 2)]
    is_enough = len(splits) >= FEWEST_FOLDS_TO_PAIR and all(train.any() for train, _ in pairs)
    return pairs if is_enough else splits
