"""Reports and comparisons in real browsers, at the widths of a phone and a laptop."""

import pytest

from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.report.comparison import Comparison
from longtail.trainer.report.overview import Overview
from longtail.trainer.report.pages import report_page
from tests.browser import LAPTOP, PHONE, in_each_browser
from tests.helpers import train
from tests.trainer.report.test_comparison import FIRST, LABELS, row_of

pytestmark = [pytest.mark.processes, in_each_browser]
LINEAGE = "Animalia_Arthropoda_Insecta_Lepidoptera_Nymphalidae_Vanessa_"


@pytest.fixture(scope="session")
def report(tiny_set, tmp_path_factory):
    run = train("ce", tiny_set, tmp_path_factory.mktemp("run"), "epochs=3", "lr=1e-9")
    results = read_results(run) | {"images": 30}  # With this many images, every chart is drawn.
    results["per_class"] = [row | {"name": LINEAGE + row["name"]} for row in results["per_class"]]
    (run / "long-names.html").write_text(report_page(run, results), encoding="utf-8")
    return run / "long-names.html"


def are_in_view(browser, selector, width):
    boxes = browser.boxes(selector)
    return bool(boxes) and all(box["width"] and box["left"] >= 0 and box["right"] <= width for box in boxes)


@pytest.mark.parametrize("size", [PHONE, LAPTOP])
def test_a_report_fits_the_screen_and_leads_to_its_mistakes(browser, report, size):
    browser.open(report, size)
    assert browser.evaluate("document.documentElement.scrollWidth") <= size[0]
    assert are_in_view(browser, ".classes td:nth-child(-n+2)", size[0])
    assert browser.texts(".classes th")[:2] == ["class", "accuracy"]
    assert set(browser.values(".interval", "getClientRects().length")) == {1}
    assert browser.boxes("#confusions")[0]["top"] < browser.boxes("[alt=Calibration]")[0]["top"]
    assert all(browser.evaluate("all('nav a').map((link) => Boolean(document.querySelector(link.hash)))"))
    browser.click("nav a")
    assert browser.boxes("#confusions")[0]["top"] == pytest.approx(0, abs=2)

    browser.click(".classes th", 1)
    accuracies = list(map(float, browser.texts(".classes td:nth-child(2)")))
    assert accuracies == sorted(accuracies) != sorted(accuracies, reverse=True)
    assert not browser.errors


@pytest.mark.parametrize("size", [PHONE, LAPTOP])
def test_a_comparison_shows_its_verdict_and_every_column(browser, tmp_path, size):
    rows = [row_of(tmp_path, "ce", FIRST, total_epochs=2), row_of(tmp_path, "drw", LABELS, total_epochs=3)]
    (table := Comparison(rows)).write(tmp_path)
    browser.open(tmp_path / "report.html", size)
    assert browser.texts(".conclusion p")[0].startswith("drw wins")
    assert are_in_view(browser, "td:not(:empty)", size[0])
    assert browser.texts("[data-title='Δ tail'] .direction") == ["better"]
    assert browser.texts("h2:first-of-type + div [data-title=epochs]") == ["2", "3"]

    Overview({"june": table, "july": table}).write(tmp_path, [tmp_path] * 2)
    browser.open(tmp_path / "report.html", size)
    assert browser.texts(".conclusion p")[1].startswith("Set july. drw wins")
    assert are_in_view(browser, "td:not(:empty)", size[0])
    assert browser.texts("[data-title='june balanced'] b") == ["100.0 ± 0.0"]
