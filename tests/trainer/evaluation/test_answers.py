"""Calibrated probabilities, coarser answers, and scores under other test mixes."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score

from longtail import UserError, evaluate
from longtail.trainer.config.settings.schema import ClassGroups
from longtail.trainer.evaluation.readout import NO_ANSWER, Readout, answering
from longtail.trainer.evaluation.scores import evaluation
from longtail.trainer.model.files import read_metadata
from tests.helpers import results, train
from tests.samples import COUNTS
from tests.trainer.evaluation.synthetic import metadata_of, predictions_of

TREE = {  # the coarsest first, as floras have it
    "Gala": ("fruit", "Apple"),
    "Fuji": ("fruit", "Apple"),
    "Lime": ("fruit", "Citrus"),
    "Lemon": ("fruit", "Citrus"),
    "Leek": ("veg", ""),
    "Kale": ("veg", ""),
}
MODEL = metadata_of([9, 0, 7, 5, 3, 2, 1], ["Gala", "untrained", *list(TREE)[1:]])


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    file = tmp_path_factory.mktemp("ranks") / "ranks.csv"
    file.write_text("aisle,kind,variety\n" + "".join(f"{a},{kind},{name}\n" for name, (a, kind) in TREE.items()))
    return answering(MODEL, file, None, needs_confidence=False)


def name_at(rank, variety):
    return {"variety": variety, "kind": TREE[variety][1] or variety, "aisle": TREE[variety][0]}[rank]


def by_hand(probabilities, confidence):
    for rank in ("variety", "kind", "aisle"):
        sums = Counter()
        for variety, probability in zip(TREE, probabilities, strict=True):
            sums[name_at(rank, variety)] += probability
        label, total = sums.most_common(1)[0]
        if total >= confidence:
            return (label, rank), total
    return NO_ANSWER, max(probabilities)


@given(st.integers(0, 1000), st.floats(0.2, 0.99))
def test_the_answer_is_the_deepest_rank_that_passes_and_is_scored_there(ranked, seed, confidence):
    random, model = np.random.default_rng(seed), answering(ranked, None, confidence)
    logits, labels = 2 * random.normal(size=(30, len(TREE))), random.choice(MODEL.output_ids, 30)
    readout = Readout(model, "balanced")
    probabilities = readout(torch.from_numpy(logits).float()).softmax(1)
    expected, totals = zip(*(by_hand(row, confidence) for row in probabilities.tolist()), strict=True)
    answers, summed = readout.answer(probabilities)
    assert [readout.answers()[at] for at in answers] == list(expected)
    assert summed.tolist() == pytest.approx(totals, abs=1e-6)

    (scores,) = evaluation(predictions_of(logits, labels, model, "balanced"), ClassGroups())["answers"]
    assert scores["images"] == len(labels) - expected.count(NO_ANSWER)
    for rank, found in scores["ranks"].items():
        pairs = zip(expected, labels, strict=True)
        right = [label == name_at(rank, MODEL.classes[truth]) for (label, own), truth in pairs if own == rank]
        assert (found["images"], found["accuracy"]) == (
            len(right),
            pytest.approx(100 * np.mean(right)) if right else None,
        )


@pytest.mark.parametrize("confidence", [0, 1, 80, float("nan"), "0.8"])
def test_a_confidence_is_a_probability(confidence):
    with pytest.raises(UserError, match="between 0 and 1"):
        answering(MODEL, None, confidence)


def test_a_test_mix_is_the_accuracy_with_reweighted_images():
    random, counts = np.random.default_rng(0), [20, 300, 5, 80, 40]
    labels = random.choice([0, 1, 2, 3], 200, p=[0.1, 0.2, 0.3, 0.4])  # the last class has no image to score
    logits = random.normal(size=(200, 5)) + np.eye(5)[labels] * np.log(counts) / 2
    scores = evaluation(predictions_of(logits, labels, metadata_of(counts)), ClassGroups())
    place = np.array([2, 0, 3, 1]) / 3
    for name, shares in {"forward-50": 50**-place, "uniform": np.ones(4), "backward-5": 5**place}.items():
        weights = (shares / np.bincount(labels))[labels]
        expected = 100 * accuracy_score(labels, logits.argmax(1), sample_weight=weights)
        assert scores["test_mixes"][name]["top1"] == pytest.approx(expected)


def test_a_run_ships_its_temperature_and_reports_on_a_taxonomy(cli, tiny_set, tmp_path):
    ranks, run = tmp_path / "ranks.csv", train("ce", tiny_set, tmp_path / "run")
    assert results(run)["calibration"]["temperature"] == read_metadata(run).temperature != 1
    assert results(run)["calibration"]["error"] == pytest.approx(evaluate(run, tiny_set)["calibration"]["error"])

    ranks.write_text("name,<i>half\n" + "".join(f"{name},{at % 2}\n" for at, name in enumerate(COUNTS)))
    train("ce", tiny_set, run, f"taxonomy={ranks}")
    assert results(run)["answers"] == evaluate(run, tiny_set, taxonomy=ranks)["answers"] != []
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("<th>&lt;i&gt;half</th>", "Under other test mixes", "most need images"))
    assert "answered at 0.6" in cli("eval", run, "--data", tiny_set, "--taxonomy", ranks, "--confidence", "0.6").out
