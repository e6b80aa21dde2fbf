"""What one step leaves in the job's storage for the next."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.errors import CubemapError
from cubemap.runtime.storage import Folder


def write_arrays(folder: Folder, name: str, arrays: Sequence[NDArray[Any]]) -> None:
    content = io.BytesIO()
    np.savez(content, *arrays)
    folder.write(name, content.getvalue())


def read_arrays(folder: Folder, name: str) -> list[NDArray[Any]]:
    return list(np.load(io.BytesIO(read_piece(folder, name))).values())


def read_piece(folder: Folder, name: str) -> bytes:
    """A file that an earlier step has vouched for."""
    content = folder.read(name)
    if content is None:
        raise CubemapError(
            f"{folder}/{name} is gone, though the step that wrote it is marked as done. "
            "Delete the output's .cubemap folder, and run the job again."
        )
    return content
