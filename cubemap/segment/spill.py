"""Records sorted into bins on the local disk, for when there are too many to hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Spill:
    folder: Path
    dtype: np.dtype[Any]

    def add(self, records: NDArray[Any], bins: NDArray[np.integer]) -> None:
        """Append each record to its bin, in the order given."""
        order = np.argsort(bins, kind="stable")
        names, firsts = np.unique(bins[order], return_index=True)
        for name, members in zip(names, np.split(order, firsts)[1:], strict=True):
            with (self.folder / str(name)).open("ab") as file:
                file.write(records[members].tobytes())

    def bins(self) -> list[int]:
        return sorted(int(file.name) for file in self.folder.iterdir())

    def read(self, name: int) -> NDArray[Any]:
        file = self.folder / str(name)
        return np.frombuffer(file.read_bytes() if file.exists() else b"", self.dtype)


@contextmanager
def spilling(dtype: np.dtype[Any]) -> Iterator[Spill]:
    with TemporaryDirectory(prefix="cubemap-parcels-") as folder:
        yield Spill(Path(folder), dtype)
