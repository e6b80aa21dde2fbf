"""Results as plain tables for a terminal."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

_WIDEST_MATRIX = 20


def table(rows: Sequence[Sequence[Any]], names: int = 1) -> str:
    """Aligned columns, of which the first `names` are flush left."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def aligned(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < names else padding + cell

    return "\n".join("  ".join(aligned(*cell) for cell in enumerate(row)).rstrip() for row in cells)


def hectares(estimate: dict[str, float | None]) -> str:
    return _with_interval(estimate, ",.2f")


def percent(estimate: dict[str, float | None]) -> str:
    return _with_interval(estimate, ".1%")


def _with_interval(estimate: dict[str, float | None], style: str) -> str:
    if estimate["value"] is None:
        return "-"
    if estimate["low"] is None:
        return f"{estimate['value']:{style}}"
    return f"{estimate['value']:{style}} ({estimate['low']:{style}} to {estimate['high']:{style}})"


def _areas(figures: dict[str, Any]) -> list[str]:
    return [hectares(figures["area_ha"]), f"{figures['mapped_ha']:,.2f}"]


def _headline(result: dict[str, Any]) -> str:
    kappa = "-" if result["kappa"] is None else f"{result['kappa']:.3f}"
    return (
        f"{result['method']}\nOverall accuracy {percent(result['overall'])}, kappa {kappa}, "
        f"on {result['units']['used']:,} reference units."
    )


def accuracy_text(result: dict[str, Any]) -> str:
    names = list(result["classes"])
    classes = [["class", "estimated ha (95%)", "mapped ha", "user's", "producer's"]] + [
        [name, *_areas(figures), percent(figures["users"]), percent(figures["producers"])]
        for name, figures in result["classes"].items()
    ]
    zones = [["zone", "class", "estimated ha (95%)", "mapped ha"]] + [
        [zone, name, *_areas(figures)]
        for zone, by_class in result["zones"].items()
        for name, figures in by_class.items()
    ]
    counts = ([name, *row] for name, row in zip(names, result["matrix"], strict=True))
    matrix = table([["mapped \\ true", *names], *counts])
    parts = [
        _headline(result),
        f"{table(classes)}\nUnmapped: {result['unmapped_ha']:,.2f} ha",
        matrix if len(names) <= _WIDEST_MATRIX else "The confusion matrix is in --json.",
        table(zones, 2) if result["zones"] else "",
    ]
    return "\n\n".join(filter(None, parts))


def change_text(result: dict[str, Any]) -> str:
    rows = [["from", "to", "estimated ha (95%)", "mapped ha (biased)"]]
    rows += [[one["from"], one["to"], *_areas(one)] for one in result["transitions"]]
    body = f"{table(rows, 2)}\nUnmapped in either year: {result['unmapped_ha']:,.2f} ha"
    zones = [["zone", *rows[0]]] + [
        [zone, one["from"], one["to"], *_areas(one)]
        for zone, transitions in result["zones"].items()
        for one in transitions
    ]
    parts = [
        _headline(result) if "overall" in result else "",
        body,
        table(zones, 3) if result["zones"] else "",
    ]
    return "\n\n".join(filter(None, parts))


def sample_text(result: dict[str, Any]) -> str:
    rows = [["stratum", "mapped ha", "units"]]
    rows += [[name, f"{s['mapped_ha']:,.2f}", s["units"]] for name, s in result["strata"].items()]
    return (
        f"{table(rows)}\n\n{result['size']:,} units should give overall accuracy within "
        f"{result['precision']:.1%} either way. Fill in `label` in {result['output']}, and pass "
        "the file to `cubemap assess` with --column label."
    )
