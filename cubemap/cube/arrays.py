"""Zarr arrays on the job's grid, one chunk a tile.

The zarr library lays the arrays out, and reads them for users. The stages move chunks through
Blosc themselves: that spares two copies of each, and reads twice as fast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from cubemap.errors import CubemapError
from cubemap.runtime.storage import Folder
from cubemap.window import Window

T = TypeVar("T")
COMPRESSOR, LEVEL = "lz4", 5
"""After a shuffle of bits, not bytes: LZ4 then skips the planes of noise and packs the others."""
REQUESTS_AT_ONCE = 8

blosc.use_threads = False  # Each worker has one CPU.


def create_array(folder: Folder, dtype: str, **layout: Any) -> None:
    import zarr
    from zarr.codecs import BloscCodec

    size = np.dtype(dtype).itemsize
    codec = BloscCodec(cname=COMPRESSOR, clevel=LEVEL, shuffle="bitshuffle", typesize=size)  # type: ignore[arg-type]
    zarr.create_array(folder.zarr_store(), dtype=dtype, compressors=codec, **layout)


@dataclass(frozen=True)
class Array:
    """A stored array, seen as (time, y, x). One that is stored as (y, x) has a single step."""

    folder: Folder
    has_steps: bool
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    fill: Any

    @classmethod
    def open(cls, folder: Folder) -> Array:
        stored = folder.read_json("zarr.json")
        if stored is None:
            raise CubemapError(f"The array {folder} is gone. Run the job again to rebuild it.")
        shape, chunk = stored["shape"], stored["chunk_grid"]["configuration"]["chunk_shape"]
        fill = np.dtype(stored["data_type"]).type(stored["fill_value"])
        return cls(folder, len(shape) == 3, (1, *shape)[-3:], (1, *chunk)[-3:], fill)

    def read(self, window: Window, steps: Sequence[int]) -> NDArray[Any]:
        """The pixels of `window`, with the fill value past the array's edges."""
        inner = window & Window(0, 0, *self.shape[1:])
        values = np.empty((len(steps), *window.shape), self.fill.dtype)
        if inner != window:
            values[:] = self.fill
        chunk_of, offset = np.divmod(np.asarray(steps, int), self.chunk[0])

        def copy(piece: tuple[int, Window]) -> None:
            number, square = piece
            chunk, part = self.read_chunk(number, square), square & inner
            for step in np.flatnonzero(chunk_of == number):
                values[step][part.within(window)] = chunk[offset[step]][part.within(square)]

        squares = list(inner.squares(self.chunk[1]))
        self._each(copy, [(n, square) for n in set(chunk_of.tolist()) for square in squares])
        return values

    def read_chunk(self, number: int, square: Window) -> NDArray[Any]:
        """A whole chunk, read-only. `number` counts chunks along time."""
        key = self.key(number, square)
        content = self.folder.read(key)
        if content is None:
            return np.broadcast_to(self.fill, self.chunk)
        try:
            # Blosc trusts the length in its header, and would read past a file that is cut short.
            if len(content) < 16 or int.from_bytes(content[12:16], "little") != len(content):
                raise ValueError("it is cut short")
            return np.frombuffer(blosc.decompress(content), self.fill.dtype).reshape(self.chunk)
        except (RuntimeError, ValueError) as error:
            raise CubemapError(
                f"{self.folder}/{key} is damaged: {error}. "
                "Delete cube.zarr and .cubemap from the output, and run the job again."
            ) from None

    def write(self, window: Window, values: NDArray[Any], first_step: int = 0) -> None:
        """Store whole chunks. Parallel writes to parts of one chunk would lose data."""
        starts = (first_step, window.row, window.col)
        for start, length, chunk, size in zip(
            starts, values.shape, self.chunk, self.shape, strict=True
        ):
            if start % chunk or (length % chunk and start + length != size):
                raise ValueError(f"{window} cuts across the chunks {self.chunk} of {self.folder}")

        def store(piece: tuple[int, Window]) -> None:
            step, square = piece
            part = values[(slice(step, step + self.chunk[0]), *(square & window).within(window))]
            self._write_chunk(self.key((first_step + step) // self.chunk[0], square), part)

        steps, squares = range(0, len(values), self.chunk[0]), list(window.squares(self.chunk[1]))
        self._each(store, [(step, square) for step in steps for square in squares])

    def _write_chunk(self, key: str, part: NDArray[Any]) -> None:
        def is_blank(values: NDArray[Any]) -> Any:
            return np.all(np.isnan(values) if np.isnan(self.fill) else values == self.fill)

        if is_blank(part[:, ::16, ::16]) and is_blank(part):
            self.folder.delete(key)
            return
        if part.shape != self.chunk:
            room = [(0, whole - size) for whole, size in zip(self.chunk, part.shape, strict=True)]
            part = np.pad(part, room, constant_values=self.fill)
        chunk = np.ascontiguousarray(part, self.fill.dtype)
        self.folder.write(key, blosc.compress(chunk, COMPRESSOR.encode(), LEVEL, blosc.BITSHUFFLE))

    def key(self, number: int, square: Window) -> str:
        place = f"{square.row // self.chunk[1]}/{square.col // self.chunk[2]}"
        return f"c/{number}/{place}" if self.has_steps else f"c/{place}"

    def _each(self, work: Callable[[T], None], pieces: Iterable[T]) -> None:
        if "://" in str(self.folder):
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                list(pool.map(work, pieces))
        else:
            for piece in pieces:
                work(piece)
