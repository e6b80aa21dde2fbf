"""One row for each comparison, and the table that they make."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """`bar` is the least that `ratio` should be. `note_holds` is whether the note meets its own."""

    work: str
    peer: str
    ours_s: float
    peer_s: float | None
    bar: float | None
    note: str = ""
    note_holds: bool = True

    @classmethod
    def alone(cls, work: str, seconds: float, note: str = "") -> "Row":
        """For work that no ready-made tool does."""
        return cls(work, "", seconds, None, None, note)

    @property
    def holds(self) -> bool:
        return self.note_holds and (self.bar is None or self.peer_s / self.ours_s >= self.bar)

    def __str__(self) -> str:
        bar = "" if self.bar is None else f"{self.bar:.2g}x" + ("" if self.holds else ", missed")
        peer = ["", ""]
        if self.peer_s:
            peer = [f"{self.peer_s:.3g}", f"{self.peer_s / self.ours_s:.2f}x"]
        return _line([self.work, self.peer, f"{self.ours_s:.3g}", *peer, bar, self.note])


def header() -> str:
    names = ["work", "beside", "cubemap, s", "peer, s", "ratio", "bar", "note"]
    return f"{_line(names)}\n{_line(['---'] * len(names))}"


def best_of(work: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of several runs, in seconds."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
