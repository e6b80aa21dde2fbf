"""Lay files' values on one another: the first wins, and later ones fill what it lacks."""

from dataclasses import dataclass

import numpy as np

from cubemap.cube.radiometry import Values


@dataclass
class Canvas:
    """`_parts` sums the shares of a pixel that files have covered. It is 0 if whole or empty."""

    shape: tuple[int, int, int]
    _values: Values | None = None
    _parts: Values | None = None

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
        return not (np.isnan(self._values).any() or np.any(self._parts))

    def add(self, where: tuple[slice, ...], values: Values, parts: Values | None) -> None:
        if self._values is None and values.shape == self.shape:
            self._values, self._parts = values, parts
            return
        laid = self.values[where]
        if self._parts is None and parts is not None:
            self._parts = np.zeros(self.shape, np.float32)
        if self._parts is not None:
            offered = np.zeros_like(values) if parts is None else parts
            _complete(laid, self._parts[where], values, offered)
        np.copyto(laid, values, where=np.isnan(laid))


def _complete(laid: Values, parts: Values, values: Values, offered: Values) -> None:
    """Parts are averaged by area. They may overlap, so a file that has the whole replaces them."""
    has_value = ~np.isnan(values)
    joins = has_value & (parts > 0)
    had, more = parts[joins], offered[joins]
    mean = laid[joins] + more / (had + more) * (values[joins] - laid[joins])
    laid[joins] = np.where(more > 0, mean, values[joins])
    parts[joins] = np.where(more > 0, had + more, 0)
    np.copyto(parts, offered, where=has_value & np.isnan(laid))
