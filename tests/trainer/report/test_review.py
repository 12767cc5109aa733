"""The review page in a browser, from `suggest` and `audit` to the sets that `shard` makes of what it saves."""

import csv
import shutil
from functools import partial

import numpy as np
import pytest

from longtail import models, shard
from longtail.trainer.report.review import Proposal, review_page
from tests.helpers import train
from tests.samples import fill, picture

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_reports")]
ENTER, DOWN, UP, LEFT, ESCAPE = "\ue007", "\ue015", "\ue013", "\ue012", "\ue00c"
HOSTILE = [
    "</script><script>document.title='taken'</script>",
    "<img src=x onerror=\"document.title='taken'\">",
    '=HYPERLINK("x","y")',
    "__proto__",
    "{{ 7*7 }} ${1} $& \\ <!--",
    'Mésange, "bleue" שלום',
]


def labels_in(shard_set):
    splits = map(shard_set.split, shard_set.manifest.splits)
    return {s: shard_set.classes[at] for split in splits for s, at in zip(split.sources(), split.labels, strict=True)}


@pytest.fixture(scope="module")
def hostile_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    fill(folder, dict.fromkeys("012345", 6))
    (folder / "0" / "0000.png").rename(folder / "0" / '@<b>, "first".png')
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(path, HOSTILE[int(path.parent.name)]) for path in sorted(folder.glob("*/*.png"))]
        csv.writer(file).writerows([("path", "label"), *((path.relative_to(folder), name) for path, name in rows)])
    shard_set = shard(folder / "labels.csv", out=folder / "set", holdout=0, workers=1)
    assert sorted(shard_set.classes) == sorted(HOSTILE)
    return shard_set


@pytest.fixture(scope="module")
def run(hostile_set, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)
        return train("ce", hostile_set.folder, tmp_path_factory.mktemp("run"), "epochs=4")


def sources_on(browser):
    return [element.get_property("title") for element in browser.all(".file")]


def test_labels_chosen_by_keyboard_survive_a_reload_and_reach_the_set(browser, run, hostile_set, tmp_path):
    fill(tmp_path / "new, <i>", dict.fromkeys("012345", 3), first=100)
    found = models.suggest(run, tmp_path / "new, <i>", count=12, out=tmp_path / "review.html")
    browser.open(tmp_path / "review.html")
    paths = sources_on(browser)
    assert paths == [row.path for row in found]
    assert browser.texts("aside h2") == list(dict.fromkeys(row.label for row in found))
    assert len(browser.all(".examples img")) == 4 * len(browser.all(".group"))
    assert not browser.all("#save")[0].is_enabled()

    browser.press("a", "x", "a", LEFT, "u", "c", "never mind", ESCAPE, "c", "-new  <u>kind", ENTER)
    for typed in ("mesange", "hyperlink", "__PROTO__.", "</script>", "onerror", "7*7"):
        browser.press("c", typed + ENTER)
    browser.driver.refresh()
    assert browser.texts("#tally") == ["9 of 12 decided"]
    browser.press("c", "new", ENTER, "s")  # it goes on at the first that is undecided, and knows the new name

    saved = browser.saved("labels.csv", to=tmp_path)
    assert ",\"'=HYPERLINK(" in saved.read_text(encoding="utf-8")
    chosen = [found[0].label, None, "-new <u>kind", *(HOSTILE[at] for at in (5, 2, 3, 0, 1, 4)), "-new <u>kind"]
    expected = {path: label for path, label in zip(paths, chosen, strict=False) if label}
    grown = shard(hostile_set.folder, saved, out=tmp_path / "grown", workers=1)
    assert labels_in(grown) == labels_in(hostile_set) | expected
    assert "taken" not in browser.driver.title
    assert not browser.errors()
    assert not browser.all("main script, main u, main i, main b")


def test_corrections_chosen_by_mouse_reach_the_set(browser, run, hostile_set, tmp_path):
    run, before = shutil.copytree(run, tmp_path / "run"), labels_in(hostile_set)
    suggested = {row.source: row.suggested for row in models.audit(run, hostile_set, top=36)}
    browser.open(run / "audit.html")
    cards = dict(zip(sources_on(browser), browser.all(".image"), strict=True))
    odd = next(source for source in cards if "first" in source)
    kept, accepted, removed = [source for source in cards if source != odd][:3]
    for source, key in ((kept, "k"), (accepted, "a"), (removed, "x"), (odd, "c")):
        cards[source].find_element("css selector", f"button[value={key}]").click()
    browser.press("@other")
    browser.all("#matches li")[-1].click()
    browser.all("#save")[0].click()

    saved = browser.saved("corrections.csv", to=tmp_path)
    del before[removed]
    corrected = shard(hostile_set.folder, corrections=saved, out=tmp_path / "corrected", workers=1)
    assert labels_in(corrected) == before | {accepted: suggested[accepted], odd: "@other"}
    assert not browser.errors()


def test_a_class_is_found_among_ten_thousand_and_a_group_accepted_at_once(browser, tmp_path):
    names = [f"Genus{number // 10}_species{number}" for number in range(10_000)]
    pixels = partial(np.asarray, picture(0, 0))
    proposals = [Proposal(f"/{at}.png", pixels, [names[at // 3], names[7]], "") for at in range(6)]
    page = review_page("suggest", "", proposals, dict.fromkeys(names, 1), lambda name: [])
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    browser.open(tmp_path / "page.html")
    browser.press("c")
    assert len(browser.all("#matches li")) == 50
    browser.press("genus998 species998")
    assert browser.texts("#matches span") == [*names[9980:9990], "genus998 species998"]
    browser.press(DOWN + DOWN + UP + ENTER, "1", "A", "s")
    with browser.saved("labels.csv", to=tmp_path).open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == [names[9981], names[7], names[0]]
