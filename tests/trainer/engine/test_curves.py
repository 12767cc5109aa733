"""Each recipe's first steps, pinned. A change that should not alter the numbers must leave them as they are.

To pin a new recipe, or one that is meant to change: python -m tests.trainer.engine.test_curves RECIPE...
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from longtail.trainer.evaluation.priors import calibrate
from tests.helpers import ROOT, SELF_CONTAINED_RECIPES, metrics, results, run_process, train
from tests.samples import COUNTS, class_folders

pytestmark = pytest.mark.slow

PINNED = ROOT / "tests" / "data" / "loss_curves.json"
# Few steps at a low rate, so that one processor's rounding does not grow apart from another's.
SHORT = ("epochs=2", "batch_size=12", "lr=0.004", "pretrained=false")
TOLERANCE = 1e-3
EXCEPTIONS = {
    **dict.fromkeys(["sprint", "sprint-long"], ("model=wide8", "precision=fp32", "lr=0.001")),
    "lift": ("model=timm/test_vit", "image_size=32"),  # adapters need a transformer
    "ldam": ("lr=0.0004",),  # its logits are scaled by 30, and so is the growth of rounding
}


def short(recipe):
    return (*SHORT, *EXCEPTIONS.get(recipe, ()))


def uncalibrated(recipe, data, out):
    """A fitted temperature would hide a change in the scale of the logits."""
    with mock.patch("longtail.trainer.workflow.final_model.calibrate", without_temperature):
        return train(recipe, data, out, *short(recipe))


def without_temperature(*arguments):
    return (fit := calibrate(*arguments)) and fit._replace(temperature=1.0)


def curve(run):
    """Each epoch's loss, and then the mean confidence on the test images, which also shows what actions did."""
    bins = results(run)["calibration"]["bins"]
    confidence = sum(row["confidence"] * row["images"] for row in bins) / sum(row["images"] for row in bins)
    return [*(epoch["loss"] for epoch in metrics(run)), confidence]


@pytest.mark.parametrize("recipe", SELF_CONTAINED_RECIPES)
def test_every_recipe_follows_its_pinned_curve(tiny_set, tmp_path, no_reports, recipe):
    found = results(uncalibrated(recipe, tiny_set, tmp_path))
    assert curve(tmp_path) == pytest.approx(json.loads(PINNED.read_text())[recipe], rel=TOLERANCE)
    assert [row["train_count"] for row in found["per_class"]] == list(COUNTS.values())
    assert found["top1"] == found["stages"][-1]["top1"] == 100 * sum(row["correct"] for row in found["per_class"]) / 12
    assert found["head"] is None
    assert all(sum(stage["class_draws"]) == 12 * stage["steps"] for stage in found["stages"])
    assert len(metrics(tmp_path)) == found["total_epochs"]


def pin(recipes):
    curves = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        source = class_folders(top / "source")
        run_process(sys.executable, "-m", "longtail.launch.cli", "shard", source, "--out", top / "set", check=True)
        for recipe in recipes:
            run = uncalibrated(recipe, top / "set", top / recipe)
            curves[recipe] = [float(f"{value:.7g}") for value in curve(run)]
    lines = (f" {json.dumps(recipe)}: {json.dumps(curves[recipe])}" for recipe in sorted(curves))
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    pin(sys.argv[1:])
