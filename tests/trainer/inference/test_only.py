"""`predict`, `eval` and every export follow a checklist."""

import json

import numpy as np
import pytest
import torch

from longtail import Predictor, UserError, evaluate
from tests.helpers import need_extra, train
from tests.trainer.inference.views import view_of

ALLOWED = {"ant", "bee", "eel"}


@pytest.fixture
def checklist(tmp_path):
    (tmp_path / "list.txt").write_text("insect\neel\nyak\n")
    return tmp_path / "list.txt"


def test_predict_and_eval(cli, ranked_run, photo_set, photos, checklist, tmp_path):
    rows = json.loads(cli("predict", ranked_run, *photos, "--only", checklist, "--top-k", 6, "--json").out)
    assert [{row["label"] for row in rows[at : at + 3]} for at in range(0, len(rows), 3)] == [ALLOWED] * len(photos)
    right = [row["label"] == photo.parent.name for row, photo in zip(rows[::3], photos, strict=True)]
    answer = cli("eval", ranked_run, "--data", photo_set, "--only", checklist, "--json")
    scores = json.loads(answer.out)
    assert (scores["top1"], scores["top5"]) == (pytest.approx(100 * np.mean(right)), None)
    assert "lacks the class of 6 scored images" in answer.err
    cli("predict", ranked_run, photos[0], "--out", tmp_path / "rows.csv")
    cli(
        "predict", ranked_run, photos[0], "--out", tmp_path / "rows.csv", "--only", checklist, fails="another checklist"
    )


@pytest.mark.parametrize("kind", ["onnx", "pt2", "safetensors"])
def test_exports(cli, ranked_run, photo_set, photos, checklist, tmp_path, kind):
    predictor, file = Predictor(ranked_run, only=checklist), tmp_path / f"model.{kind}"
    expected = [row.label for row in predictor.predict(photos)]
    assert expected != [row.label for row in Predictor(ranked_run).predict(photos)]
    if kind == "onnx":
        need_extra("onnxscript")
    cli("export", ranked_run, "--format", kind, "--only", checklist, "--out", file)
    if kind == "pt2":
        views = torch.from_numpy(np.stack([view_of(predictor, photo.read_bytes()) for photo in photos]))
        logits = torch.export.load(file).module()(predictor.network.normalised(views.permute(0, 3, 1, 2)))["logits"]
        assert [predictor.classes[at] for at in logits.argmax(1)] == expected
    else:
        assert evaluate(file, photo_set)["predicted_counts"] == [expected.count(name) for name in predictor.classes]
    if kind == "safetensors":
        assert {row.label for row in Predictor(file, only=["bee", "cat"]).predict(photos, top_k=2)} == {"bee"}
        with pytest.raises(UserError, match="exported with --only"):
            train("ce", photo_set, tmp_path / "next", f"start={file}")
