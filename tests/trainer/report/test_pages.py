import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.trainer.evaluation.intervals import wilson_interval
from longtail.trainer.report.tables import to_csv, to_latex, to_markdown
from tests.helpers import train

HOSTILE = ["<b>x", "=1+1", "a_b%", "蘭", "[red]x"]


@pytest.fixture(scope="module")
def run(photo_set, tmp_path_factory):
    return train("ce", photo_set, tmp_path_factory.mktemp("run"), "epochs=4")


def test_titles_stay_text_in_tables():
    rows = [[r"\input{x} a_b% <b>|", "1"]]
    assert r"\textbackslash{}input\{x\} a\_b\% \textless{}b\textgreater{}\textbar{} & 1" in to_latex(["a", "b"], rows)
    assert r"| \\input{x} a\_b% \<b\>\| | 1 |" in to_markdown(["a", "b"], rows)
    assert to_csv(["a"], [["@x"], [-1]]) == "a\n'@x\n-1\n"


def test_report_writes_the_same_page_again(cli, run, tmp_path):
    page = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    assert "balanced" in cli("report", run, run, "--out", tmp_path / "both.html").out
    assert (run / "report.html").read_bytes() == page
    assert "seed 0" in (tmp_path / "both.html").read_text()


@given(st.integers(1, 500), st.floats(0, 1))
def test_an_interval_holds_its_accuracy(images, share):
    percent = 100 * round(share * images) / images
    low, high = wilson_interval(percent, images)
    assert 0 <= low <= percent + 1e-9
    assert percent - 1e-9 <= high <= 100


def test_a_known_wilson_interval():
    assert wilson_interval(80, 100) == pytest.approx([71.12, 86.66], abs=0.01)
