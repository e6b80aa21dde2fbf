"""The curves of a season as a table, a plot and a few lines of text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from pandas import DataFrame

from cubemap.products.charts import Drawing, Line, draw_chart, write_png
from cubemap.products.colours import series_colours
from cubemap.products.tables import write_csv
from cubemap.runtime.storage import Folder
from cubemap.season.curves import SMOOTHED, Curve

TABLE, PLOT = "season.csv", "season.png"
TOLERANCE = 0.02


@dataclass(frozen=True)
class Result:
    """`scores` has `kappa` and `overall` by date, in order. They are None before the first pass."""

    curve: Curve
    trees: int
    scores: dict[date, dict[str, float | None]]

    @property
    def kappas(self) -> dict[date, float]:
        known = ((day, each["kappa"]) for day, each in self.scores.items())
        return {day: kappa for day, kappa in known if kappa is not None}

    @property
    def full_season(self) -> float | None:
        return self.kappas.get(max(self.scores))

    @property
    def earliest(self) -> date | None:
        """The first date whose kappa is at most `TOLERANCE` below the full season's."""
        if (full := self.full_season) is None:
            return None
        return min(day for day, kappa in self.kappas.items() if kappa >= full - TOLERANCE)


def write_results(output: Folder, results: Sequence[Result]) -> None:
    rows = [
        {"bands": each.curve.bands, "series": each.curve.series, "last_date": day.isoformat()}
        | scores
        | {"trees": each.trees, "is_earliest": day == each.earliest}
        for each in results
        for day, scores in each.scores.items()
    ]
    with TemporaryDirectory() as aside:
        write_png(Path(aside, PLOT), list(_charts(results)))
        output.write(PLOT, Path(aside, PLOT))
    write_csv(DataFrame(rows).round(4), f"{output}/{TABLE}")


def describe(results: Sequence[Result]) -> str:
    """A row for each curve, and the answer for the first."""
    rows = [
        (each.curve.bands, each.curve.series, each.full_season, each.earliest) for each in results
    ]
    frame = DataFrame(rows, columns=["bands", "series", "full-season kappa", "earliest date"])
    table = frame.to_string(index=False, float_format="{:.3f}".format, na_rep="-")
    own = results[0]
    if own.earliest is None:
        return f"{table}\n\nThe held-out labels have a single class, so kappa is undefined."
    return (
        f"{table}\n\nEarliest date within {TOLERANCE} of the full season: {own.earliest} "
        f"(kappa {own.kappas[own.earliest]:.3f}, against {own.full_season:.3f})"
    )


def _charts(results: Sequence[Result]) -> Iterator[Drawing]:
    """The job's curve; the kinds of series for each set of bands; then the sets, smoothed."""
    own, *others = results
    lines = _lines({"all sources, as the job prepares them": own})
    if own.earliest:
        lines.append(Line(str(own.earliest), "#c1272d", [own.earliest], [own.kappas[own.earliest]]))
    yield draw_chart("The job: kappa by the last date used", lines)
    for bands in dict.fromkeys(each.curve.bands for each in others):
        kinds = {each.curve.series: each for each in others if each.curve.bands == bands}
        yield draw_chart(f"{bands}: kappa", _lines(kinds))
    smoothed = {each.curve.bands: each for each in others if each.curve.series == SMOOTHED}
    if len(smoothed) > 1:
        yield draw_chart("Smoothed series: kappa", _lines(smoothed))


def _lines(results: dict[str, Result]) -> list[Line]:
    return [
        Line(name, colour, list(each.scores), [each.kappas.get(day) for day in each.scores])
        for (name, each), colour in zip(results.items(), series_colours(len(results)), strict=True)
    ]
