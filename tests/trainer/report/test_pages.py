import base64
import csv
import errno
import hashlib
import io
import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.report import pages
from longtail.trainer.report.remarks import remarks, show_scores
from longtail.trainer.report.tables import to_csv, to_latex, to_markdown
from tests.helpers import contents, results, train


@pytest.fixture(scope="module")
def run(tiny_set, tmp_path_factory):
    return train("ce", tiny_set, tmp_path_factory.mktemp("run"), "epochs=3", "lr=1e-9")


def test_titles_stay_text_in_tables():
    rows = [[r"\input{x} a_b% <b>|", "1"]]
    assert r"\textbackslash{}input\{x\} a\_b\% \textless{}b\textgreater{}\textbar{} & 1" in to_latex(["a", "b"], rows)
    assert r"| \\input{x} a\_b% \<b\>\| | 1 |" in to_markdown(["a", "b"], rows)
    assert to_csv(["a"], [["@x"], [-1]]) == "a\n'@x\n-1\n"


@given(st.lists(st.text('a,"\r\n ').map("x{}".format), min_size=1, max_size=3))
def test_a_cell_never_splits_its_row(cells):
    assert list(csv.reader(io.StringIO(to_csv(["a\rb"], [cells]), newline=""))) == [["a\rb"], cells]


def test_report_writes_the_same_page_again(cli, run, tmp_path):
    page = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    assert "balanced" in cli("report", run, run, "--out", tmp_path / "both.html").out
    assert (run / "report.html").read_bytes() == page
    assert "seed 0" in (tmp_path / "both.html").read_text()


def test_the_page_names_files_lists_all_classes_and_allows_only_its_own_script(run):
    page = (run / "report.html").read_text()
    assert re.search(r"<figcaption><bdi>200\d\.png</bdi>", page)
    for row in results(run)["per_class"]:
        assert re.search(
            f"<tr><td>{row['name']}<td>{50 * row['correct']:.1f}<td>[^<]*<td>{row['train_count']}<td>2", page
        )
    (script,) = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    assert f"script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in page


def test_enough_images_bring_every_chart(run):
    page = pages.report_page(run, read_results(run) | {"images": 30})
    assert page.count('<img class="chart"') == 6


def test_a_read_only_run_is_reported_and_left_alone(cli, run, tmp_path, monkeypatch):
    def refuse(path, content):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(pages, "write_atomically", refuse)
    before = contents(run)
    assert "read-only" in cli("report", run, "--out", tmp_path / "page.html").err
    assert (tmp_path / "page.html").read_bytes() == before["report.html"]
    assert contents(run) == before


def test_a_report_needs_only_the_results(cli, run, tmp_path):
    shutil.copy(run / "results.json", tmp_path)
    (tmp_path / "examples.json").write_text("[]")
    cli("report", tmp_path)
    assert "examples.json is missing or damaged" in (tmp_path / "report.html").read_text()


def test_results_of_the_wrong_shape_are_refused_by_name(cli, run, tmp_path):
    sound = results(run)
    wrong = [[], None, {"version": 1}, {"version": "2"}, sound | {"top1": float("nan")}, sound | {"intervals": {}}]
    wrong += [sound | {key: value} for key in ("per_class", "left_out", "support", "top1") for value in ("x", [], [1])]
    for stored in wrong:
        (tmp_path / "results.json").write_text(json.dumps(stored))
        with pytest.raises(UserError, match=r"results\.json is damaged"):
            read_results(tmp_path)
    (tmp_path / "results.json").write_text(json.dumps(sound | {"version": 99}))
    cli("report", tmp_path, fails="Upgrade")


def test_remarks_on_few_images_and_on_val_against_test(run):
    found = results(run)
    assert found["val"]["images"] == 6
    assert "Few images: every figure rests on at most 12, so go by the intervals." in remarks(found)
    more = {"images": 30, "support": found["support"] | {"all": {"images": 30, "classes": 6, "classes_scored": 6}}}
    assert "Few images: medium on 2, tail on 10, so go by the interval." in remarks(found | more)
    assert not any("disagree" in remark for remark in remarks(found))
    flattering = {"balanced_top1": 99.0, "interval": [95.0, 100.0], "images": 200}
    assert any("Val and test disagree" in remark for remark in remarks(found | {"val": flattering}))


def test_a_holdouts_figures_are_marked_wherever_they_are_shown(cli, run, tmp_path, capsys):
    holdout = results(run) | {"split": "val", "automatic_holdout": True}
    *_, elsewhere, last = remarks(holdout)
    assert "elsewhere to score lower" in elsewhere
    assert "refit=true" in last

    refitted = holdout | {"refit": {"images": 71, "scored": False}}
    show_scores(refitted)
    printed = capsys.readouterr().out
    (tmp_path / "results.json").write_text(json.dumps(refitted))
    for text in (printed, cli("report", tmp_path, tmp_path).out, (tmp_path / "report.html").read_text()):
        assert "of the model before refitting" in text
        assert "refit=true" not in text


def test_a_report_and_a_comparison_name_the_run_and_its_set(cli, run, tiny_set, tmp_path):
    cli("report", run, run, "--out", tmp_path / "both.html")
    named = f"set {tiny_set.name} ({results(run)['fingerprint']})"
    assert f"<h1>{run.name}</h1>" in (run / "report.html").read_text()
    assert all(named in page.read_text() for page in (run / "report.html", tmp_path / "both.html"))
