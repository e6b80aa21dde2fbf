import json
import re

import numpy as np
import pytest
from affine import Affine
from odc.geo.geobox import GeoBox

from tests.products import made


def open_report(page, output):
    page.goto((output / "report.html").as_uri())
    return json.loads((output / "summary.json").read_bytes())


def cells(page, section):
    rows = page.locator(f"#{section} tbody tr").all()
    return [row.locator("th, td").all_inner_texts() for row in rows]


def numbers(text):
    return [float(each.replace(",", "")) for each in re.findall(r"\d[\d,.]*", text)]


def test_the_report_is_one_file_with_areas_first(page, published):
    open_report(page, published)
    assert [url for url in page.requested if not url.startswith("data:")] == [page.url]
    sections = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
    assert sections == [
        "map",
        "areas",
        "zones",
        "accuracy",
        "model",
        "coverage",
        "warnings",
        "inputs",
    ]
    assert page.locator("#profiles svg").count() == 2
    assert page.locator("#importance svg").count() == 1
    assert cells(page, "coverage")[0][1:] == ["4", "3", "2", "0", "1", "0", "0", "0"]


def test_users_markup_stays_text(page, published):
    open_report(page, published)
    assert page.title() == f"县 {made.MARKUP}"
    assert page.locator("img, script, #zones th b").count() == 0
    for section in ("map", "areas", "zones", "accuracy", "model", "coverage", "warnings", "inputs"):
        assert made.MARKUP in page.locator(f"#{section}").text_content()
    assert page.locator(".map .zone").all_text_contents() == sorted(made.ZONES)


def test_the_figures_are_the_summarys(page, published):
    accuracy = open_report(page, published)["accuracy"]

    def in_mu(figures):
        return pytest.approx(
            [15 * figures["area_ha"][key] for key in ("value", "low", "high")], abs=0.5
        )

    rows = cells(page, "areas")
    assert {row[0] for row in rows} == {*made.NAMES, "tea"}
    for name, estimate, interval, *_ in rows:
        assert numbers(f"{estimate} {interval}") == in_mu(accuracy["classes"][name])
    for zone, *by_class, _ in cells(page, "zones"):
        for (name, *_), cell in zip(rows, by_class, strict=True):
            assert numbers(cell) == in_mu(accuracy["zones"][zone.splitlines()[0]][name])
    matrix = [[int(count) for count in row[1:-1]] for row in cells(page, "accuracy")]
    assert matrix == accuracy["matrix"]
    assert "Simple random sample" in page.inner_text("#areas")
    assert f"{accuracy['overall']['value']:.1%}" in page.inner_text("#map")


def test_without_a_design_no_area_is_called_an_estimate(page, tmp_path):
    classes = made.stripes(made.UTM.shape.yx)
    made.Run(tmp_path / "out", classes, checks=made.checks_for(tmp_path, classes, None)).publish()
    open_report(page, tmp_path / "out")
    assert "counts of pixels" in page.inner_text("#areas")
    assert "interval" not in page.inner_text("#areas table") + page.inner_text("#zones")
    assert "No design is declared" in page.inner_text("#accuracy")


def test_a_network_on_undated_images_shows_its_curves(page, tmp_path):
    curves = {"train_loss": [0.9, 0.5, 0.4], "validation_iou": [None, 0.5, 0.5]}
    made.Run(tmp_path, model=made.model(dated=False, importance=None, curves=curves)).publish()
    open_report(page, tmp_path)
    assert page.locator("#curves svg").count() == 2
    assert page.locator("#profiles svg").count() == 1
    assert page.locator("#importance, #accuracy, #zones").count() == 0
    assert "Accuracy not assessed" in page.inner_text("#map")


@pytest.mark.parametrize(
    ("crs", "transform", "ground_km"),
    [
        ("EPSG:4326", Affine(0.01, 0, 10, 0, -0.01, 60.2), (22.32, 44.56)),
        ("EPSG:3857", Affine(1000, 0, 0, 0, -1000, 8_419_738), (20.05, 20.02)),
    ],
)
def test_the_map_and_its_scale_bar_are_true_to_the_ground(
    page, tmp_path, crs, transform, ground_km
):
    made.Run(tmp_path, np.zeros((40, 40), np.uint8), GeoBox((40, 40), transform, crs)).publish()
    open_report(page, tmp_path)
    [bar_km] = numbers(page.locator("#scale + text").text_content())
    bar, *sides = page.evaluate(
        """() => { const box = document.querySelector('.map image').getBBox();
        return [document.querySelector('#scale').getBBox().width, box.width, box.height] }"""
    )
    assert [side / bar * bar_km for side in sides] == pytest.approx(ground_km, rel=1e-3)


def test_a_map_without_one_classified_pixel_still_gets_a_report(page, tmp_path):
    made.Run(tmp_path, np.full((20, 20), 255, np.uint8)).publish()
    open_report(page, tmp_path)
    assert "more have no class" in page.inner_text("#map")
