"""The products in an output folder: which are ours, which are current, and their replacement."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cubemap.errors import CubemapError
from cubemap.runtime.runner import Runner
from cubemap.runtime.storage import Folder

SUMMARY = "summary.json"
_RECORD = "products.json"


@dataclass(frozen=True)
class Product:
    """Files that are made together. `build` writes them, and nothing else, in the folder given."""

    name: str
    fingerprint: str
    build: Callable[[Path], Any]


@dataclass
class Shelf:
    """Builds products aside, and swaps them in once all exist.

    The record holds each product's fingerprint and the versions of its files as they were stored.
    """

    runner: Runner
    aside: Path
    record: dict[str, dict[str, Any]]
    files: dict[str, list[str]] = field(default_factory=dict)
    built: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The files of the products so far."""
        return sorted(name for names in self.files.values() for name in names)

    def add(self, product: Product) -> None:
        """Build `product` aside, unless the output holds it untouched."""
        stored = self.record.get(product.name, {})
        if stored.get("fingerprint") == product.fingerprint and (
            self._versions(stored["files"]) == stored["files"]
        ):
            self.files[product.name] = list(stored["files"])
            return
        folder = self.aside / product.name
        folder.mkdir()
        product.build(folder)
        # A model's card names its weights, so it goes in after them.
        names = sorted(Folder.at(folder).names(), key=lambda name: name.endswith(".json"))
        self.files[product.name], self.built[product.name] = names, product.fingerprint

    def adopt(self, names: Iterable[str]) -> None:
        """Take files that were stored some other way for ours, so that stale ones are removed."""
        self.record["adopted"] = {"files": dict.fromkeys(names)}

    def home(self, product: str) -> Folder:
        """Where the product's files are until the swap."""
        return Folder.at(self.aside / product) if product in self.built else self.runner.output

    def read(self, product: str, name: str) -> bytes:
        content = self.home(product).read(name)
        assert content is not None
        return content

    def swap_in(self) -> None:
        """Replace the old products. The old summary goes first; the caller writes the new one."""
        self.runner.check_lease()
        output, before = self.runner.output, _recorded_files(self.record)
        refuse_others_files(self.runner, self.names)
        stale = {name: before[name] for name in before.keys() - set(self.names)}
        if not self.built and not stale:
            return
        kept = {name: self.record[name] for name in self.files.keys() - self.built.keys()}
        # Should the swap be cut short, the next run knows all of these files for ours.
        claimed = dict.fromkeys(self.names) | before
        self.runner.work.write_json(_RECORD, kept | {"claimed": {"files": claimed}})
        output.delete(SUMMARY)
        for product in self.built:
            for name in self.files[product]:
                _move(self.aside / product / name, output, name)
        for name, version in stale.items():
            self._remove_stale(name, version)
        for product, made_from in self.built.items():
            kept[product] = {"fingerprint": made_from, "files": self._versions(self.files[product])}
        self.runner.work.write_json(_RECORD, kept)

    def _remove_stale(self, name: str, version: str | None) -> None:
        output = self.runner.output
        if version is None or output.version(name) in (version, None):
            output.delete(name)
        else:
            self.runner.warn(
                f"{output}/{name} is no product of this run. It was kept, because it has changed "
                "since an earlier run wrote it."
            )

    def _versions(self, names: Iterable[str]) -> dict[str, str | None]:
        return {name: self.runner.output.version(name) for name in names}


@contextmanager
def open_shelf(runner: Runner) -> Iterator[Shelf]:
    """On a disk, products are built beside the output, so that the swap needs no free space."""
    home = None if runner.work.is_remote else Path(str(runner.work), "publishing")
    if home:
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
    with TemporaryDirectory(dir=home) as aside:
        yield Shelf(runner, Path(aside), _read_record(runner))


def refuse_others_files(runner: Runner, names: Iterable[str]) -> None:
    """Raise if a product of one of these names would replace a file that no run wrote."""
    record = _read_record(runner)
    ours = _recorded_files(record)
    for name in [*names, *([] if record else [SUMMARY])]:
        # Sidecars belong to their raster, and a model may have been copied here to be applied.
        is_replaceable = name in ours or name.endswith(".aux.xml") or name.startswith("model/")
        if not is_replaceable and runner.output.version(name) is not None:
            raise CubemapError(
                f"{runner.output}/{name} was not written by cubemap, and a product of the same "
                "name would replace it. Move it, or choose another output folder."
            )


def read_summary(output: Folder) -> dict[str, Any] | None:
    """The summary in `output`, unless there is none or another program wrote it."""
    try:
        summary = output.read_json(SUMMARY)
    except ValueError:
        return None
    return summary if isinstance(summary, dict) and "cubemap_version" in summary else None


def _read_record(runner: Runner) -> dict[str, dict[str, Any]]:
    """If the work folder was deleted, the summary still tells which files are ours."""
    if record := runner.work.read_json(_RECORD):
        return record
    summary = read_summary(runner.output)
    return {"claimed": {"files": dict.fromkeys(summary.get("products", ()))}} if summary else {}


def _recorded_files(record: dict[str, dict[str, Any]]) -> dict[str, str | None]:
    return {name: version for each in record.values() for name, version in each["files"].items()}


def _move(file: Path, output: Folder, name: str) -> None:
    if output.is_remote:
        output.write(name, file)
    else:
        target = Path(str(output), name)
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
