"""What every kind of model offers to the stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cubemap.window import Window

if TYPE_CHECKING:
    from cubemap.cube.stack import Feature


class Classifier(Protocol):
    def reach(self, window: Window) -> Window:
        """The pixels that `probabilities` needs to see for `window`."""

    def probabilities(self, values: NDArray[Any], window: Window) -> NDArray[np.float32]:
        """(class, y, x) for `window`, from the stored (feature, y, x) of `reach(window)`."""


@dataclass(frozen=True, kw_only=True)
class Trained:
    """What training gives. All but `files` goes into the card."""

    files: dict[str, bytes]
    features: tuple[Feature, ...]
    training: dict[str, Any]
    validation: dict[str, Any] | None
    warnings: list[str] = field(default_factory=list)
