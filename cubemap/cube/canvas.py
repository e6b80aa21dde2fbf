"""Lay files' values on one another: the first wins, and later ones fill what it lacks."""

from dataclasses import dataclass

import numpy as np

from cubemap.cube.resampling import Values

_AJAR = 1e-9


@dataclass
class Canvas:
    """`_lacking` is the share of each averaged pixel that no file has covered yet."""

    shape: tuple[int, int, int]
    _values: Values | None = None
    _lacking: Values | None = None

    @property
    def values(self) -> Values:
        if self._values is None:
            self._values = np.full(self.shape, np.nan, np.float32)
        return self._values

    @property
    def is_full(self) -> bool:
        """A glance at a few pixels spares most of a thousand small files a look at all."""
        if self._values is None or np.isnan(self._values[:, ::32, ::32]).any():
            return False
        return not (np.isnan(self._values).any() or np.any(self._lacking))

    def add(self, where: tuple[slice, ...], values: Values, lacking: Values | None) -> None:
        if self._values is None and values.shape == self.shape:
            self._values, self._lacking = values, lacking
            return
        part = self.values[where]
        if self._lacking is None and lacking is not None:
            self._lacking = np.zeros(self.shape, np.float32)
        if self._lacking is not None:
            theirs = np.zeros_like(values) if lacking is None else lacking
            _complete(part, self._lacking[where], values, theirs)
        np.copyto(part, values, where=np.isnan(part))


def _complete(part: Values, lacking: Values, values: Values, theirs: Values) -> None:
    """A file that has a whole pixel replaces a part of it. Parts, as of abutting files, add up."""
    has_value, is_empty = ~np.isnan(values), np.isnan(part)
    joins = has_value & ~is_empty & (lacking > 0)
    had, offered = 1 - lacking[joins], 1 - theirs[joins]
    covered = np.minimum(had + offered, 1)
    share = np.where(offered == 1, 1, 1 - had / covered)
    part[joins] += share * (values[joins] - part[joins])
    # Parts may overlap, so their sum stays open to a file that has the whole.
    lacking[joins] = np.where(offered == 1, 0, np.maximum(1 - covered, _AJAR))
    np.copyto(lacking, theirs, where=has_value & is_empty)
