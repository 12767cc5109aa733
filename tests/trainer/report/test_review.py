"""The review page in real browsers, from `suggest` and `audit` to the sets that `shard` makes of what it saves."""

import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

from longtail import models, shard
from longtail.data_prep.sources.missing_values import means_no_label
from longtail.trainer.report.review import Proposal, review_page
from tests.browser import CONTROL, DOWN, ENTER, ESCAPE, LAPTOP, LEFT, PHONE, SHIFT, UP, in_each_browser
from tests.helpers import train, wait_for
from tests.samples import fill, picture

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_reports"), in_each_browser]
GROCERIES = ["Cabbage", "Bravo-Apple-Juice", "Red-Grapefruit-Juice", "Asparagus", "Galia-Melon", "Mésange"]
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


@pytest.fixture(autouse=True)
def no_choices_or_errors_remain(browser):
    yield
    browser.evaluate("localStorage.clear()")
    errors, browser.errors[:] = list(browser.errors), []
    assert not errors


@pytest.fixture
def show(browser, tmp_path):
    """Open a page of made-up proposals, with three images for each class."""

    def open_page(names=GROCERIES, count=18, kind="suggest", size=LAPTOP):
        pixels, current = partial(np.asarray, picture(0, 0)), names[-1] if kind == "audit" else None
        proposals = [
            Proposal(f"/{at}.png", at + 1, at + 1, pixels, [names[at // 3], names[-2]], "", current)
            for at in range(count)
        ]
        page = review_page(kind, "project", "", proposals, dict.fromkeys(names, 1), lambda name: [pixels()])
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        browser.open(tmp_path / "page.html", size)

    return open_page


def sources_on(browser):
    return browser.values("main .file", "title")


def verdicts(browser):
    return browser.texts("main .verdict")


def decided(browser):
    return int(browser.texts("#tally")[0].split()[0])


def is_open(browser, dialog):
    return browser.values(dialog, "open")[0]


def saved_rows(browser, name, folder):
    with browser.saved(name, to=folder).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_labels_chosen_by_keyboard_survive_a_reload_and_reach_the_set(browser, run, hostile_set, tmp_path):
    fill(tmp_path / "new, <i>", dict.fromkeys("012345", 3), first=100)
    found = models.suggest(run, tmp_path / "new, <i>", count=12, out=tmp_path / "review.html")
    browser.open(tmp_path / "review.html")
    paths = sources_on(browser)
    assert paths == [row.path for row in found]
    assert browser.texts("aside h2") == list(dict.fromkeys(row.label for row in found))
    assert len(browser.boxes(".examples img")) == 4 * len(browser.boxes(".group"))
    assert browser.values("#save", "disabled") == [True]

    browser.press("a", "x", "a", LEFT, "u", "c", "never mind", ESCAPE, "c", "-new  <u>kind", ENTER)
    browser.press("c", "__PROTO__.", ENTER)
    for typed in ("mesange", "hyperlink", "</script>", "onerror", "7*7"):
        browser.press("c", typed, DOWN, ENTER)
    browser.reload()
    assert browser.texts("#tally") == ["9 of 12 decided"]
    browser.press("c", "new", DOWN, ENTER, "s")  # The page resumes at the first undecided image, and knows the name.

    saved = browser.saved("labels.csv", to=tmp_path)
    assert ",\"'=HYPERLINK(" in saved.read_text(encoding="utf-8")
    chosen = [found[0].label, None, "-new <u>kind", *(HOSTILE[at] for at in (3, 5, 2, 0, 1, 4)), "-new <u>kind"]
    expected = {path: label for path, label in zip(paths, chosen, strict=False) if label}
    grown = shard(hostile_set.folder, saved, out=tmp_path / "grown", workers=1)
    assert labels_in(grown) == labels_in(hostile_set) | expected
    assert "taken" not in browser.evaluate("document.title")
    assert not browser.boxes("main script, main u, main i, main b")


def test_corrections_chosen_by_mouse_reach_the_set(browser, run, hostile_set, tmp_path):
    run, before = shutil.copytree(run, tmp_path / "run"), labels_in(hostile_set)
    suggested = {row.source: row.suggested for row in models.audit(run, hostile_set, top=36)}
    browser.open(run / "audit.html")
    sources = sources_on(browser)
    odd = next(source for source in sources if "first" in source)
    kept, accepted, removed = [source for source in sources if source != odd][:3]
    for source, key in ((kept, "k"), (accepted, "a"), (removed, "x"), (odd, "c")):
        browser.click(f"main button[value={key}]", sources.index(source))
    browser.press("@other")
    browser.click("#matches li")
    browser.click("#save")

    saved = browser.saved("corrections.csv", to=tmp_path)
    del before[removed]
    corrected = shard(hostile_set.folder, corrections=saved, out=tmp_path / "corrected", workers=1)
    assert labels_in(corrected) == before | {accepted: suggested[accepted], odd: "@other"}


def test_keeping_and_leaving_out_last_into_the_next_round(browser, run, hostile_set, tmp_path):
    new, page = fill(tmp_path / "new", dict.fromkeys("012", 2), first=100), tmp_path / "review.html"
    first = [row.path for row in models.suggest(run, new, count=6, out=page)]
    browser.open(page)
    browser.press("x", "x", "s")
    june = shard(hostile_set.folder, browser.saved("labels.csv", to=tmp_path), out=tmp_path / "june", workers=1)
    assert {row.path for row in models.suggest(run, new, count=6, data=june)} == set(first[2:])

    models.audit(run, june, top=5, out=tmp_path / "audit.html")
    browser.open(tmp_path / "audit.html")
    kept = sources_on(browser)[:3]
    browser.press("k", "k", "k", "s")
    corrections = browser.saved("corrections.csv", to=tmp_path)
    july = shard(june.folder, corrections=corrections, out=tmp_path / "july", workers=1)
    listed = {row.source for row in models.audit(run, july, top=36, out=tmp_path / "audit.html")}
    assert listed == labels_in(hostile_set).keys() - set(kept)


def test_choices_follow_an_images_content_and_not_its_name(browser, run, tmp_path):
    inbox, page = fill(tmp_path / "inbox", {"a": 3}, first=100) / "a", tmp_path / "review.html"
    models.suggest(run, inbox, count=9, out=page)
    browser.open(page)
    browser.press(*["croses" + ENTER] * 3)
    (inbox / "0100.png").rename(inbox / "renamed.png")
    for number in (100, 101, 102):  # The camera has begun to count again.
        picture(4, number).save(inbox / f"0{number}.png")
    models.suggest(run, inbox, count=9, out=page)
    browser.reload()
    chosen = {file: text for file, text in zip(browser.texts(".file"), verdicts(browser), strict=True) if "→" in text}
    assert chosen == {"renamed.png": "→ roses (new class)"}
    assert browser.texts("#elsewhere:not([hidden]) strong") == ["2"]


def test_two_projects_keep_their_own_choices_on_the_same_photos(browser, run, tiny_set, tmp_path):
    inbox, page = fill(tmp_path / "inbox", {"a": 3}, first=100), tmp_path / "review.html"

    def open_project(**options):
        models.suggest(run, inbox, count=9, out=page, **options)
        browser.open(page)

    open_project()
    browser.press("a", "a", "a")
    before = verdicts(browser)
    open_project(data=tiny_set)
    assert decided(browser) == 0
    browser.press("x", "x", "u")
    open_project()
    assert verdicts(browser) == before


def test_a_longer_audit_keeps_the_choices_even_after_the_set_has_grown(browser, run, hostile_set, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    models.audit(run, hostile_set, top=4)
    browser.open(run / "audit.html")
    browser.press("a", "k", "x", "a")
    before = dict(zip(sources_on(browser), verdicts(browser), strict=True))
    grown = shard(hostile_set.folder, fill(tmp_path / "new", {"new": 2}, first=100), out=tmp_path / "grown", workers=1)
    models.audit(run, grown, top=99)
    browser.reload()
    assert browser.texts("#tally") == ["4 of 38 decided"]
    assert before.items() < dict(zip(sources_on(browser), verdicts(browser), strict=True)).items()


def test_two_tabs_stay_in_step(browser, show, tmp_path):
    show()
    first_tab, browser.tab = browser.tab, browser.command("browsingContext.create", type="tab")["context"]
    browser.open(tmp_path / "page.html")
    browser.press("x")
    browser.command("browsingContext.close", context=browser.tab)
    browser.tab = first_tab
    browser.command("browsingContext.activate", context=first_tab)
    wait_for(lambda: verdicts(browser)[0] == "✕ Left out", 10)


@pytest.mark.parametrize(("pointer", "size"), [("mouse", LAPTOP), ("touch", PHONE)])
def test_a_double_click_does_one_thing(browser, show, pointer, size):
    show(size=size)
    double_click = partial(browser.click, times=2, pointer=pointer)
    for count, at in enumerate((2, 5), start=1):
        double_click("main button[value=x]", at)
        assert decided(browser) == count
    for count, option in enumerate((1, 4), start=3):
        double_click("main button[value=c]", count + 3)
        assert is_open(browser, "#chooser")
        double_click("#matches li", option)
        assert (decided(browser), is_open(browser, "dialog#zoom")) == (count, False)
    assert [at for at, text in enumerate(verdicts(browser)) if "?" not in text] == [2, 5, 6, 7]
    double_click("main .photo", 9)
    assert is_open(browser, "#zoom")
    double_click("#zoom button[value=a]")
    assert decided(browser) == 5


def test_a_click_does_not_scroll_the_next_image_under_the_pointer(browser, show):
    show(size=PHONE)
    # Scroll only once. Firefox may round a second scroll to the same row of buttons to another pixel.
    browser.evaluate("all('main .actions')[3].scrollIntoView({block: 'end'})")
    before = browser.evaluate("scrollY")
    for key, verdict in (("a", "✓ Bravo-Apple-Juice"), ("x", "✕ Left out")):
        box = browser.boxes(f"main button[value={key}]")[3]
        browser.click_at(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert (verdicts(browser)[3], browser.evaluate("scrollY")) == (verdict, before)


def test_held_keys_decide_once_and_other_alphabets_work(browser, show):
    def key_down(**event):
        browser.evaluate(f"document.dispatchEvent(new KeyboardEvent('keydown', {json.dumps(event)}))")

    show()
    key_down(key="a", code="KeyA")
    key_down(key="a", code="KeyA", repeat=True)
    key_down(key="ч", code="KeyX")  # This is a Russian layout.
    key_down(key="&", code="Digit1")  # The next two are a French one.
    key_down(key="q", code="KeyA")
    assert verdicts(browser)[:4] == ["✓ Cabbage", "✕ Left out", "→ Galia-Melon", "Bravo-Apple-Juice?"]


def test_enter_takes_a_class_only_by_its_whole_name(browser, show):
    show()
    browser.press("cGrape", ENTER)
    assert (decided(browser), is_open(browser, "#chooser")) == (0, True)
    assert "No class is named “Grape”" in browser.texts("#hint")[0]
    browser.press(
        UP, ENTER, "cApple", DOWN, ENTER, "cgrape", ENTER, "casparagus", ENTER, "cmesange", ENTER, "cKiwi", ENTER
    )
    assert verdicts(browser)[:6] == [
        "→ Grape (new class)",
        "→ Bravo-Apple-Juice",
        "→ Grape (new class)",
        "→ Asparagus",
        "→ Mésange",
        "→ Kiwi (new class)",
    ]


def test_every_name_that_the_page_accepts_is_the_name_in_the_set(browser, run, hostile_set, tmp_path):
    refused = ["NA", "n/a", "N.A.", "?", "-", "na", "null", "#REF!", "'NA", "a;b", "a|b", "[1]", "'=x", "1.0"]
    accepted = ["Nan", "None", "?!", "Smith, 1840", "'Hass'", "007", "+1 day"]
    assert all(map(means_no_label, refused[:8]))
    fill(tmp_path / "new", {"a": len(accepted)}, first=100)
    models.suggest(run, tmp_path / "new", count=20, out=tmp_path / "review.html")
    browser.open(tmp_path / "review.html")
    for name in refused:
        browser.press("c", name, ENTER)
        assert "cannot be a new class" in browser.texts("#hint")[0], name
        assert name not in browser.texts("#matches span")
        browser.press(ESCAPE)
    assert decided(browser) == 0
    browser.press(*(f"c{name}{UP}{ENTER}" for name in accepted), "s")
    grown = shard(hostile_set.folder, browser.saved("labels.csv", to=tmp_path), out=tmp_path / "grown", workers=1)
    assert labels_in(grown) == labels_in(hostile_set) | dict(zip(sources_on(browser), accepted, strict=True))


@pytest.mark.parametrize(("pointer", "size"), [("mouse", LAPTOP), ("touch", PHONE)])
def test_a_pointer_alone_can_cancel_and_undo(browser, show, pointer, size):
    show(size=size)
    click = partial(browser.click, pointer=pointer)
    for opener, dialog in (("main button[value=c]", "#chooser"), ("main .photo", "#zoom")):
        for close in (partial(click, f"{dialog} .close"), partial(browser.click_at, 3, 3, pointer=pointer)):
            click(opener)
            assert is_open(browser, dialog)
            close()
            assert not is_open(browser, dialog)
    click("main button[value=x]")
    click("aside button")
    assert decided(browser) == 3
    click("#undo")
    assert verdicts(browser)[:3] == ["✕ Left out", "Cabbage?", "Cabbage?"]
    click("main button[value=u]")
    assert decided(browser) == 0
    browser.press("z", holding=CONTROL)
    assert decided(browser) == 1


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_long_names_are_shown_whole(browser, show, size):
    names = [f"Animalia_Arthropoda_Insecta_Lepidoptera_Nymphalidae_Vanessa_{name}" for name in ("a", "b", "c", "d")]
    show([*names, "Asparagus", "x" * 90], count=6, kind="audit", size=size)
    browser.press("c")
    assert not any(browser.values(".verdict, .others *, aside h2, #matches *", "scrollWidth > element.clientWidth + 1"))
    assert browser.evaluate("document.documentElement.scrollWidth") <= size[0]
    heights = dict(zip(browser.texts("#matches span"), browser.values("#matches span", "offsetHeight"), strict=True))
    assert heights["Asparagus"] < 45 < heights["x" * 90] + 20


def test_enlarging_shows_more_detail_and_what_was_decided(browser, run, tmp_path):
    for number in range(2):
        picture(number, 100).resize((2400, 1800), Image.Resampling.NEAREST).save(tmp_path / f"{number}.jpg")
    found = models.suggest(run, sorted(tmp_path.glob("*.jpg")), count=2, out=tmp_path / "review.html")
    browser.open(tmp_path / "review.html")
    browser.press("z")
    assert browser.evaluate("await all('#zoom .photo')[0].decode(), all('#zoom .photo')[0].naturalWidth") == 2048
    assert browser.boxes("#zoom .photo")[0]["height"] > 450
    assert browser.texts("#zoom .verdict") == [f"{found[0].label}?"]
    browser.press("a")
    assert browser.values("#zoom .file", "title") == [found[1].path]
    browser.press("x")
    assert browser.texts("#zoom .verdict") == ["✕ Left out"]


def test_a_class_is_found_among_ten_thousand_and_a_group_accepted_at_once(browser, show, tmp_path):
    names = [f"Genus{number // 10}_species{number}" for number in range(10_000)]
    show(names, count=6)
    browser.press("c")
    assert len(browser.texts("#matches li")) == 50
    browser.press("genus998 species998")
    assert browser.texts("#matches span") == ["genus998 species998", *names[9980:9990]]
    browser.press(DOWN * 3 + UP + ENTER, "1")
    browser.press("A", holding=SHIFT)
    browser.press("s")
    assert [row["label"] for row in saved_rows(browser, "labels.csv", tmp_path)] == [names[9981], names[-2], names[0]]
