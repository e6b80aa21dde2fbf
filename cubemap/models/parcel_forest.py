"""A forest on each parcel's mean series.

Means have little noise, so classes part along slanted directions that a tree's cuts, one feature
at a time, need many labels to follow. The forest also sees the series along those directions.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.models.forest.trees import Forest
from cubemap.segment.components import Projection

TREES_FILE = "parcel_forest.npz"
INPUTS_FILE = "parcel_inputs.json"


@dataclass(frozen=True)
class ParcelForest:
    """`steps` are those in which a stack of floats is summed."""

    trees: Forest
    discriminants: Projection
    steps: NDArray[np.float64]

    def probabilities(self, means: NDArray[np.float32]) -> NDArray[np.float32]:
        """(class, parcel) from (feature, parcel) in stored units."""
        return self.trees.probabilities(with_discriminants(means, self.discriminants))

    def to_files(self) -> dict[str, bytes]:
        inputs = self.discriminants.to_json() | {"steps": self.steps.tolist()}
        return {TREES_FILE: self.trees.to_bytes(), INPUTS_FILE: json.dumps(inputs).encode()}

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> ParcelForest:
        inputs: dict[str, Any] = json.loads(files[INPUTS_FILE])
        trees = Forest.from_bytes(files[TREES_FILE])
        return cls(trees, Projection.from_json(inputs), np.array(inputs["steps"]))


def with_discriminants(means: NDArray[np.float32], along: Projection) -> NDArray[np.float32]:
    return np.ascontiguousarray(np.concatenate([means, along(means).T]))
