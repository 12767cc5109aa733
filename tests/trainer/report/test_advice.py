import pytest
from scipy.stats import binomtest

from longtail import evaluate, shard
from longtail.trainer.report.advice import neediest_classes, worse_classes
from tests.helpers import results, train
from tests.samples import write_csv


def classes(*rows):
    keys = ("name", "train_count", "support", "correct")
    scores = {"groups": {"head_from": 100, "tail_up_to": 20}, "head": 90.0, "medium": None, "tail": 40.0}
    return scores | {"per_class": [dict(zip(keys, row, strict=True)) for row in rows]}


def test_small_classes_that_fail_need_images_most():
    found = classes(("large", 900, 50, 5), ("easy", 3, 50, 50), ("unscored", 3, 0, 0), ("hard", 3, 50, 5))
    assert [row["name"] for row in neediest_classes(found)] == ["hard", "unscored", "easy", "large"]


def test_a_clear_loss_comes_before_one_that_may_be_chance():
    found = classes(("slightly", 9, 20, 10), ("new", 9, 20, 0), ("better", 9, 20, 15), ("much", 9, 20, 3))
    rows = worse_classes(found | {"correct_at_start": [12, None, 14, 19]})
    assert [(row["name"], row["is_clear"]) for row in rows] == [("much", True), ("slightly", False)]
    assert rows[0]["chance"] == pytest.approx(binomtest(17, 18, alternative="greater").pvalue)


def test_the_starting_model_is_scored_on_the_same_images_under_their_new_names(tiny_set, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)
        first = train("balanced-softmax", tiny_set, tmp_path / "first", "epochs=4")
    changes = write_csv(tmp_path / "changes.csv", [("source", "label"), ("ant", "wasp")])
    renamed = shard(tiny_set, corrections=changes, out=tmp_path / "set", workers=1)
    second = train("ce", renamed.folder, tmp_path / "second", f"start={first}", "lr=3", "epochs=1")
    before = {row["name"].replace("ant", "wasp"): row["correct"] for row in evaluate(first, tiny_set)["per_class"]}
    assert dict(zip(renamed.classes, results(second)["correct_at_start"], strict=True)) == before
    assert before["wasp"]
    worst = worse_classes(results(second))[0]["name"]
    assert f"<tr><td>{worst}</td>" in (second / "report.html").read_text().partition("got worse")[2][:400]
    assert results(first)["correct_at_start"] is None
