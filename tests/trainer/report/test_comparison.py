import csv
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from longtail.common.errors import UserError
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.config.settings.schema import ClassGroups
from longtail.trainer.evaluation.scores import evaluation
from longtail.trainer.evaluation.selection import Selection
from longtail.trainer.report.comparison import Comparison
from longtail.trainer.report.overview import Overview, paper_table
from longtail.trainer.report.predictions_file import write_predictions
from longtail.trainer.report.rows import ComparisonRow
from tests.helpers import ROOT
from tests.trainer.evaluation.synthetic import metadata_of, predictions_of

OLD_RUN = ROOT / "tests" / "data" / "format-1" / "finished"
LABELS = np.repeat([0, 1, 2], [50, 20, 10])
FIRST = np.where(np.arange(80) % 15 < 8, LABELS, (LABELS + 1) % 3)  # right on 45 of 80
BETTER = np.where(np.arange(80) >= 60, LABELS, FIRST)


def row_of(folder, title, predicted, seeds=(0, 1, 2), first_row=0, **differing):
    """Every seed predicts the same."""
    predictions = predictions_of(np.eye(3)[predicted[first_row:]], LABELS[first_row:], metadata_of([200, 50, 5]))
    predictions = replace(predictions, selection=Selection(np.arange(first_row, 80), LABELS[first_row:]))
    results, runs = read_results(OLD_RUN) | evaluation(predictions, ClassGroups()) | differing, {}
    for seed in seeds:
        run = folder / f"{title}-{seed}"
        run.mkdir()
        write_predictions(run, predictions, [f"{row}\r.jpg" for row in range(80)])
        runs[run] = results | {"seed": seed}
    return ComparisonRow(title, runs)


def test_seeds_that_agree_do_not_look_certain(tmp_path):
    Comparison([row_of(tmp_path, "first", FIRST), row_of(tmp_path, "better", BETTER)]).write(tmp_path)
    text = (tmp_path / "table.md").read_text()
    assert "| first | 56.2 (45.3 to 66.6) |" in text
    assert "| +8.8 (+1.7 to +15.8) |" in text
    with (tmp_path / "table.csv").open() as file:
        first, better = csv.DictReader(file)
    assert first["top1_difference"] == ""
    balanced = [metrics.balanced_accuracy_score(LABELS, predicted) for predicted in (BETTER, FIRST)]
    assert float(better["balanced_top1_difference"]) == pytest.approx(100 * (balanced[0] - balanced[1]))
    assert float(better["tail_difference"]) == pytest.approx(float(better["tail"]) - float(first["tail"]))
    assert float(better["head_difference_low"]) < 0 < float(better["head_difference_high"])


def test_a_difference_covers_only_the_images_that_both_rows_scored(tmp_path):
    table = Comparison([row_of(tmp_path, "first", FIRST), row_of(tmp_path, "fewer", BETTER, [4], first_row=30)])
    assert table.differences[1]["top1"][0] == pytest.approx(100 * 7 / 50)
    assert "These runs left out different images. Δ covers those that both rows scored." in table.notes()


def test_runs_on_other_images_or_of_version_1_are_not_paired(tmp_path):
    other = row_of(tmp_path, "other", BETTER, fingerprint="y", split_fingerprint="x")
    old = ComparisonRow("old", {OLD_RUN: read_results(OLD_RUN)})
    table = Comparison([row_of(tmp_path, "first", FIRST), other, old])
    assert table.differences == [{}, {}, {}]
    assert "These runs were not all scored on the same images." in table.notes()
    assert not any("not all scored" in note for note in Comparison(table.rows[::2]).notes())
    assert "33.3<small>6.1 to 79.2" in table.page(tmp_path)


def test_predictions_that_do_not_belong_to_the_results_are_refused(tmp_path):
    rows = [row_of(tmp_path, "first", FIRST), row_of(tmp_path, "cut", BETTER)]
    (tmp_path / "cut-1" / "predictions.csv").write_text("row,label_id,predicted_id\n0,0,0\n")
    with pytest.raises(UserError, match=r"predictions\.csv is damaged"):
        Comparison(rows).show()


HEAD_ONLY = np.where(np.arange(80) < 52, LABELS, 0)  # Its top-1 is above FIRST's, and its balanced accuracy below.


def test_the_verdict_names_a_winner_only_if_it_beats_every_other_row(tmp_path):
    first, perfect = row_of(tmp_path, "first", FIRST), row_of(tmp_path, "perfect", LABELS)
    nearly = row_of(tmp_path, "nearly", np.r_[1, LABELS[1:]])
    assert Comparison([first, perfect]).verdict == [
        "perfect wins: it has the highest balanced accuracy, 100.0, and its lead over every other row is beyond chance."
    ]
    assert Comparison([first, nearly, perfect]).verdict == [
        "No clear winner: perfect has the highest balanced accuracy, 100.0, but its lead over nearly may be chance."
    ]
    assert Comparison([first, ComparisonRow("failed", {}, ["NaN"])]).verdict == []
    other = row_of(tmp_path, "other", LABELS, split_fingerprint="x")
    assert "No winner can be named" in Comparison([first, other]).verdict[0]


def test_the_verdict_says_what_weakens_it(tmp_path):
    rows = [row_of(tmp_path, "ce", FIRST, [0], total_epochs=2), row_of(tmp_path, "drw", LABELS, [0], total_epochs=3)]
    _, one_seed, epochs = Comparison(rows).verdict
    assert "With one seed" in one_seed
    assert epochs == "The rows trained for different numbers of epochs: 2 for ce and 3 for drw."


def test_a_long_tailed_split_is_judged_by_balanced_accuracy(tmp_path):
    top1, balanced = (
        [100 * score(LABELS, predicted) for predicted in (FIRST, HEAD_ONLY)]
        for score in (metrics.accuracy_score, metrics.balanced_accuracy_score)
    )
    assert top1[0] < top1[1]
    table = Comparison([row_of(tmp_path, "ce", FIRST, [0]), row_of(tmp_path, "drw", HEAD_ONLY, [0])])
    Overview({"june": table}).write(tmp_path, [tmp_path])
    text = (tmp_path / "table.md").read_text()
    assert "| recipe | june top-1 | june balanced |" in text
    assert f"| ce | {top1[0]:.1f} | **{balanced[0]:.1f}** |" in text
    assert f"| drw | {top1[1]:.1f} | {balanced[1]:.1f} |" in text
    assert "drw has the highest top-1" in text
    assert "recipe & top-1 & balanced &" in paper_table(table)


def test_the_table_of_balanced_sets_is_as_papers_print_it():
    def row(title, *scores):
        common = {"split": "test", "model": "resnet10", "forward_passes": 1000, "seconds": 90}
        common |= {"per_class": [{"support": 100}, {"support": 100}, {"support": 0}]}
        runs = {seed: common | {"top1": score, "balanced_top1": score} for seed, score in enumerate(scores)}
        return ComparisonRow(title, runs, [] if scores else ["NaN"])

    first = Comparison([row("ce", 40, 42), row("a_&_b", 43, 47), row("c", 44, 46.02)])
    second = Comparison([row("ce", 60, 61), row("a_&_b", 50, 50), row("c")])
    assert Overview({"r100": first, "r_10": second}).latex().splitlines()[2:7] == [
        r"recipe & r100 & r\_10 & network & passes & minutes \\",
        r"\hline",
        r"ce & 41.0 $\pm$ 1.4 & \textbf{60.5 $\pm$ 0.7} & resnet10 & 2,000 & 3.0 \\",
        r"a\_\&\_b & \textbf{45.0 $\pm$ 2.8} & 50.0 $\pm$ 0.0 & resnet10 & 2,000 & 3.0 \\",
        r"c & \textbf{45.0 $\pm$ 1.4} & failed & resnet10 &  &  \\",
    ]
