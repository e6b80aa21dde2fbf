"""Zarr arrays on the job's grid, one chunk a tile."""

from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import BloscCodec

from cubemap.runtime.storage import Folder
from cubemap.window import Window


def create_array(folder: Folder, dtype: str, **layout: Any) -> None:
    codec = BloscCodec(cname="lz4", clevel=5, shuffle="shuffle", typesize=np.dtype(dtype).itemsize)
    zarr.create_array(folder.zarr_store(), dtype=dtype, compressors=codec, **layout)


def open_array(folder: Folder) -> Any:
    return zarr.open_array(folder.zarr_store(), zarr_format=3)


def read_window(folder: Folder, window: Window, *leading: Any) -> NDArray[Any]:
    """The pixels of `window`, with the array's fill value past the grid's edges."""
    array = open_array(folder)
    inner = window & Window(0, 0, *array.shape[-2:])
    values = array.oindex[(*leading, *inner.slices)]
    if inner == window:
        return values
    padded = np.full((*values.shape[:-2], *window.shape), array.fill_value, values.dtype)
    if not inner.is_empty:
        padded[(..., *inner.within(window))] = values
    return padded


def write_window(folder: Folder, window: Window, values: NDArray[Any], *leading: slice) -> None:
    """Store whole chunks. Parallel writes to parts of one chunk would lose data."""
    array = open_array(folder)
    selection = (*leading, *window.slices)
    for part, chunk, size in zip(selection, array.chunks, array.shape, strict=True):
        start, stop, _ = part.indices(size)
        if start % chunk or (stop % chunk and stop != size):
            raise ValueError(f"{selection} cuts across the chunks {array.chunks} of {folder}")
    array[selection] = values
