"""Which units of work are done, and under which fingerprint."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

from cubemap.errors import CubemapError
from cubemap.runtime.storage import Folder, check_format

FORMAT = 1
READS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class Ledger:
    """The marks of one step, each stored as `<unit>/<fingerprint>` and holding the unit's result.

    A unit's mark is erased before its data is touched and written after its data is stored, so
    a mark never vouches for data that is half written or made with other settings.
    """

    folder: Folder

    def done(self) -> dict[str, str]:
        """The fingerprint of each finished unit."""
        marks = (name.rpartition("/") for name in self.folder.names())
        return {unit: fingerprint for unit, _, fingerprint in marks}

    def result(self, unit: str, fingerprint: str) -> Any:
        content = (self.folder / unit).read(fingerprint)
        if content is None:
            raise CubemapError(
                f"The record {self.folder}/{unit} was removed during the run. Run the job again."
            )
        return json.loads(content)

    def results(self, fingerprints: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        """Each unit's name and result. In a bucket, one read after another would take hours."""
        names = iter(fingerprints)
        with ThreadPoolExecutor(READS_AT_ONCE) as pool:
            each = pool.map if self.folder.is_remote else map
            while batch := list(islice(names, 4 * READS_AT_ONCE)):
                found = each(self.result, batch, map(fingerprints.__getitem__, batch))
                yield from zip(batch, found, strict=True)

    def erase(self, unit: str) -> None:
        (self.folder / unit).clear()

    def mark(self, unit: str, fingerprint: str, result: Any) -> None:
        (self.folder / unit).write_json(fingerprint, result)

    def clear(self) -> None:
        self.folder.clear()


def open_ledgers(folder: Folder) -> Folder:
    """Check or record the format of the folder that holds every step's ledger."""
    if stored := folder.read_json("format.json"):
        check_format(f"The ledger in {folder}", stored["version"], FORMAT)
    else:
        folder.write_json("format.json", {"version": FORMAT})
    return folder
