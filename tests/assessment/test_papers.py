"""The papers' worked examples, from files to figures."""

import json

import numpy as np
import pytest
from affine import Affine

import cubemap
from tests.assessment.simulated import TRANSFORM, point, write_map, write_shapes


def example(real_data, name):
    return json.loads((real_data / "accuracy" / f"{name}.json").read_text())


def assess_units(folder, names, rows, mapped, truth, design=None, width=100, scale=1, **columns):
    """A map with `rows` rows of each class, and a unit on a pixel of its own for each label."""
    values = np.repeat(np.arange(len(names), dtype=np.uint8), rows)[:, None].repeat(width, axis=1)
    path = write_map(folder / "map.tif", values, names, transform=TRANSFORM @ Affine.scale(scale))
    tops = np.cumsum([0, *rows])[mapped]
    points = [point(i % width * scale, (top + i // width) * scale) for i, top in enumerate(tops)]
    write_shapes(folder / "check.gpkg", points, crop=np.array(names)[truth], **columns)
    return cubemap.assess(path, folder / "check.gpkg", "crop", design=design)


def units_of(matrix):
    return np.divmod(np.repeat(np.arange(np.size(matrix)), np.ravel(matrix)), len(matrix))


def assert_figure(found, value, margin, limit=1, within=5.1e-5):
    expected = {"value": value, "low": value - margin, "high": min(value + margin, limit)}
    assert found["value"] == pytest.approx(value, abs=within)
    assert found == pytest.approx(expected, abs=2 * within)


def test_olofsson_2014(real_data, tmp_path):
    paper = example(real_data, "olofsson2014")
    counts, known = paper["counts_rows_map_cols_reference"], paper["recomputed_z196_no_fpc"]
    rows = np.array(paper["mapped_pixels"]) // 2000
    units = units_of(counts)
    result = assess_units(tmp_path, paper["classes"], rows, *units, "stratified", 2000, scale=3)
    assert result["matrix"] == counts and result["warnings"] == []
    assert_figure(result["overall"], known["oa"], known["oa_ci95"])
    for i, found in enumerate(result["classes"].values()):
        assert_figure(found["area_ha"], known["area_ha"][i], known["area_ci95_ha"][i], np.inf)
        assert_figure(found["users"], known["ua"][i], known["ua_ci95"][i])
        assert_figure(found["producers"], known["pa"][i], known["pa_ci95"][i])


def test_stehman_2014(real_data, tmp_path):
    paper, names = example(real_data, "stehman2014"), list("ABCD")
    mapped, truth = ([names.index(name) for name in paper[key]] for key in ("map", "reference"))
    pixels = [paper["stratum_pixels"][name] for name in paper["stratum"]]
    strata = {"stratum": paper["stratum"], "stratum_pixels": pixels}
    result = assess_units(tmp_path, names, [31, 47, 12, 10], mapped, truth, "random", **strata)
    classes, known = result["classes"], paper["recomputed_with_fpc"]
    found = {
        "area_A": {end: ha / 100 for end, ha in classes["A"]["area_ha"].items()},
        "area_C": {end: ha / 100 for end, ha in classes["C"]["area_ha"].items()},
        "oa": result["overall"],
        "ua_B": classes["B"]["users"],
        "pa_B": classes["B"]["producers"],
    }
    for name, figure in found.items():
        assert_figure(figure, known[name][0], 1.96 * known[name][1], within=8e-5)
    assert result["proportions"][1][2] == pytest.approx(known["p_BC"][0])
    assert "Stehman" in result["method"]


def test_the_sugarcane_tables(real_data, tmp_path):
    paper = example(real_data, "suixi-sugarcane")
    for table in paper["tables"].values():
        units = units_of(table["counts_rows_map_cols_reference"])
        result = assess_units(tmp_path, paper["classes"], [10, 10], *units)
        assert round(100 * result["overall"]["value"], 2) == table["published_oa_percent"]
        assert round(result["kappa"], 2) == table["published_kappa"]
        assert result["classes"]["other"]["area_ha"] == {"value": None, "low": None, "high": None}
        assert "cubemap sample" in result["warnings"][0]
