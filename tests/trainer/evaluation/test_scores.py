import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics

from longtail.common.errors import UserError
from longtail.trainer.config.settings.schema import ClassGroups
from longtail.trainer.evaluation.readout import answering
from longtail.trainer.evaluation.scores import accuracies, evaluation
from tests.trainer.evaluation.synthetic import metadata_of, predictions_of

# Class 2 has no training image, and so no output. Classes 3 and 8 have no scored image.
TRAIN_COUNTS = [500, 100, 0, 99, 21, 20, 7, 3, 1]
SUPPORT = [90, 31, 0, 0, 17, 8, 3, 1, 0]
OUTPUTS = np.flatnonzero(TRAIN_COUNTS)
LABELS = np.repeat(np.arange(len(SUPPORT)), SUPPORT)


def noisy_logits(seed):
    random = np.random.default_rng(seed)
    return random.normal(size=(len(LABELS), len(OUTPUTS))) + 2 * random.random(len(OUTPUTS)) * (
        LABELS[:, None] == OUTPUTS
    )


@settings(max_examples=6)
@given(st.integers(0, 1000))
@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_are_scikit_learns_on_uneven_support(seed):
    logits = noisy_logits(seed)
    scores = evaluation(predictions_of(logits, LABELS, metadata_of(TRAIN_COUNTS)), ClassGroups())
    predicted, scored = OUTPUTS[logits.argmax(1)], np.flatnonzero(SUPPORT)
    macro = {"average": "macro", "zero_division": 0}
    expected = {
        "top1": metrics.accuracy_score(LABELS, predicted),
        "balanced_top1": metrics.balanced_accuracy_score(LABELS, predicted),
        "head": metrics.recall_score(LABELS, predicted, labels=[0, 1], **macro),
        "medium": metrics.recall_score(LABELS, predicted, labels=[4], **macro),
        "tail": metrics.recall_score(LABELS, predicted, labels=[5, 6, 7], **macro),
        "top5": metrics.top_k_accuracy_score(LABELS, logits, k=5, labels=OUTPUTS),
        "macro_precision": metrics.precision_score(LABELS, predicted, labels=scored, **macro),
        "macro_f1": metrics.f1_score(LABELS, predicted, labels=scored, **macro),
    }
    assert {key: scores[key] / 100 for key in expected} == pytest.approx(expected)
    assert scores["intervals"].keys() == expected.keys()

    matrix = metrics.confusion_matrix(LABELS, predicted, labels=range(len(SUPPORT)))
    assert [row["correct"] for row in scores["per_class"]] == matrix.diagonal().tolist()
    assert scores["predicted_counts"] == matrix.sum(0).tolist()
    np.fill_diagonal(matrix, 0)
    assert all(pair["images"] == matrix[pair["label"], pair["predicted"]] for pair in scores["confusions"])
    assert [pair["images"] for pair in scores["confusions"]] == sorted(matrix.ravel(), reverse=True)[:12]


def test_a_score_says_which_classes_and_images_it_covers():
    scores = evaluation(predictions_of(noisy_logits(0), LABELS, metadata_of(TRAIN_COUNTS)), ClassGroups())
    assert (scores["images"], scores["classes_scored"]) == (150, 6)
    assert scores["support"]["tail"] == {"images": 12, "classes_scored": 3, "classes": 4}
    assert scores["support"]["all"] == {"images": 150, "classes_scored": 6, "classes": 8}


def test_thresholds_and_priors_follow_the_probabilities():
    logits, metadata = noisy_logits(1), metadata_of(TRAIN_COUNTS)
    balanced = softmax(logits - np.log(np.array(TRAIN_COUNTS)[OUTPUTS]), axis=1)
    scores = evaluation(predictions_of(logits, LABELS, metadata, "balanced"), ClassGroups())
    is_right = OUTPUTS[balanced.argmax(1)] == LABELS
    assert scores["top1"] == scores["by_prior"]["balanced"]["top1"] == pytest.approx(100 * is_right.mean())
    assert scores["by_prior"]["train"]["top1"] == pytest.approx(100 * (OUTPUTS[logits.argmax(1)] == LABELS).mean())
    assert len(scores["thresholds"]) > 15
    for row in scores["thresholds"]:
        answered = balanced.max(1) >= row["threshold"]
        assert [row["answered"], row["accuracy"]] == pytest.approx(
            [100 * answered.mean(), 100 * is_right[answered].mean()]
        )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_wrong_in_an_epoch_and_refused_in_results(value):
    predictions = predictions_of([[9, 0], [value, value], [0, value]], [0, 0, 0], metadata_of([3, 2]))
    assert accuracies(predictions, ClassGroups())["top1"] == pytest.approx(100 / 3)
    with pytest.raises(UserError, match="not finite for 2 of 3 images"):
        evaluation(predictions, ClassGroups())


FRUIT = metadata_of([4, 3, 2, 1], ["Gala", "Fuji", "Lime", "Leek"])


@pytest.mark.parametrize(
    "text",
    [
        "class,kind,aisle\nGala,apple,fruit\nFuji,apple,fruit\nLime,citrus,fruit\nLeek,,veg\n",
        "Our shop\n\nid;aisle;kind;name\n0;fruit;pear;Anjou\n1;veg;;LEEK\n2;fruit;Apple.;gala\n3;fruit;apple;Fuji\n"
        "4;fruit;citrus;Lime\n",
    ],
)
def test_each_coarser_rank_is_scored(tmp_path, text):
    (tmp_path / "ranks.csv").write_text(text)
    ranked = answering(FRUIT, tmp_path / "ranks.csv", 0.8)
    predictions = predictions_of(np.eye(4)[[1, 0, 0, 1, 2, 3]], [0, 0, 0, 2, 3, 3], ranked)
    scores = evaluation(predictions, ClassGroups())["taxonomy"]
    assert {rank: [found["top1"], found["balanced_top1"], found["classes"]] for rank, found in scores.items()} == {
        "kind": pytest.approx([100 * 4 / 6, 50, 3]),
        "aisle": pytest.approx([100 * 5 / 6, 75, 2]),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "none of the classes"),
        ("Gala,apple\nFuji,apple\n", "no row for 2 of the classes: 'Lime' and 'Leek'"),
        ("Gala,a\nFuji,a\nLime,b\nLeek,c\nGala,b\n", "two different rows for 'Gala'"),
        ("Gala,a,food\nFuji,b,food\nLime,c,food\nLeek,d,food\n", "no coarser rank"),
        ("Gala,Fuji\nFuji,Gala\nLime,Lime\nLeek,Leek\n", "could each be the class"),
    ],
)
def test_a_taxonomy_that_cannot_serve_is_refused(tmp_path, text, cause):
    (tmp_path / "ranks.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        answering(FRUIT, tmp_path / "ranks.csv", 0.8)
