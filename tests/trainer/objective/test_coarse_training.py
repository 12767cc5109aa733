"""Training on labels that name only a higher taxon."""

import json
import shutil

import pytest
import torch

from longtail import Predictor, ShardDataset, UserError, audit, data_loader, shard
from longtail.trainer.model.files import read_metadata, read_model
from longtail.trainer.objective.losses import Batch
from longtail.trainer.objective.objective import LabelSets
from longtail.trainer.objective.softmax_losses import CostSensitive, CrossEntropy, LogitAdjustment, PriorSmoothing
from tests.helpers import (
    LONGTAIL,
    NO_BATCH_NORM,
    SMALL,
    assert_same_weights,
    results,
    run_process,
    stopping_after,
    train,
)
from tests.samples import ANIMALS, COUNTS, class_folders, fill, write_csv

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def coarse_set(tmp_path_factory):
    """Most bees are labelled only as insects, so most stand-ins for them are ants."""
    top = tmp_path_factory.mktemp("coarse")
    source = class_folders(top / "source")
    (source / "train" / "insect").mkdir()
    for file in sorted((source / "train" / "bee").iterdir())[4:]:
        file.rename(source / "train" / "insect" / file.name)
    return shard(source, taxonomy=write_csv(top / "ranks.csv", ANIMALS), out=top / "set", workers=1).folder


@pytest.mark.parametrize(
    "loss", [CrossEntropy(name="ce"), LogitAdjustment(name="a", tau=0.5), PriorSmoothing(name="p")]
)
def test_the_loss_sums_the_probabilities_of_a_taxons_classes(loss):
    logits, counts = torch.randn(3, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([9.0, 5, 3, 1])
    sets = LabelSets(torch.tensor([2, 0, 1]), torch.tensor([[0, 1, 2, 3], [0, 0, 1, 2], [0, 0, 0, 1]]))
    labels = torch.tensor([1, 1, 2])
    batch = Batch(counts, None, candidates=sets.candidates(torch.tensor([1, 2, 0]), labels))
    adjusted = counts ** getattr(loss, "tau", 0)
    p = logits.exp() * adjusted / (logits.exp() @ adjusted)[:, None]
    own = -torch.stack([p[0, 1], p[1, :2].sum(), p[2, :3].sum()]).log()
    expected = torch.lerp(own, -p.log() @ (adjusted / adjusted.sum()), getattr(loss, "epsilon", 0))
    torch.testing.assert_close(loss.per_sample(logits, labels, batch), expected)


def test_a_coarse_label_is_no_rival_and_its_stand_in_is_not_believed(coarse_set, tmp_path):
    run = train("ce", coarse_set, tmp_path / "run", "epochs=12")
    metadata = read_metadata(run)
    assert dict(zip(metadata.classes, metadata.train_counts, strict=True)) == COUNTS | {
        "ant": 41,
        "bee": 5,
        "insect": 0,
    }
    rows = Predictor(run).predict(coarse_set.parent / "source" / "train" / "insect")
    assert [row.label for row in rows].count("bee") >= 10
    assert "insect" not in {item.label for item in audit(run, coarse_set, top=100)}


def test_a_loop_of_ones_own_does_not_get_a_rival_class(coarse_set):
    dataset = ShardDataset(coarse_set)
    assert dict(zip(dataset.classes, dataset.counts, strict=True)) == COUNTS | {"bee": 4}


def test_the_loader_skips_coarse_images_without_shifting_the_labels(tmp_path):
    fill(tmp_path / "source", {"ant": 3, "bee": 3, "insect": 4, "wasp": 3})
    table = write_csv(tmp_path / "kinds.csv", [["name", "kind"], ["ant", "insect"], ["bee", "insect"], ["wasp", "x"]])
    data = shard(tmp_path / "source", out=tmp_path / "set", taxonomy=table, holdout=0, workers=1)
    unchanged = {"crop": "pad", "padding": 0, "mirror": False}
    loader = data_loader(data, 9, image_size=16, augment=unchanged, preprocessing={"crop_fraction": 1}, normalise=False)
    ((images, labels),) = loader
    loaded = zip(images.permute(0, 2, 3, 1).numpy(), labels.tolist(), strict=True)
    expected = {(image.tobytes(), label) for image, label in loader.dataset}
    assert {(pixels.tobytes(), label) for pixels, label in loaded} == expected


def test_recipes_that_cannot_use_them_refuse(coarse_set, tmp_path):
    for recipe, cause in [("ldam", "the ldam loss"), ("kd", "distillation"), ("cam-drs", "action")]:
        with pytest.raises(UserError, match=f"coarse labels, such as 'insect', and .*{cause} cannot learn"):
            train(recipe, coarse_set, tmp_path / "never")
    with pytest.raises(UserError, match="without a training stage"):
        train("linear-probe", coarse_set, tmp_path / "never", "pretrained=false", "layers=1")

    class Own(CrossEntropy):
        def per_sample(self, logits, labels, batch):
            return -logits.gather(1, labels[:, None])[:, 0]

    assert [own(name="own").learns_from_coarse_labels() for own in (Own, CostSensitive)] == [False, True]


@pytest.mark.parametrize("model", ["timm/test_vit", "timm/test_resnet"])
def test_finetune_starts_from_the_images_whose_class_is_known(coarse_set, tmp_path, model):
    source = shutil.copytree(coarse_set.parent / "source", tmp_path / "source")
    shutil.rmtree(source / "train" / "insect")
    without = shard(source, out=tmp_path / "without", workers=1).folder
    settings = (f"model={model}", "pretrained=false", "image_size=32", "epochs=1")
    runs = [train("finetune", data, tmp_path / f"on-{data.name}", *settings) for data in (coarse_set, without)]
    heads = [read_model(next((run / "checkpoints").glob("*means*"))).weights["head.weight"] for run in runs]
    torch.testing.assert_close(*heads, atol=1e-3, rtol=1e-3)


def test_the_holdout_has_no_coarse_labels(cli, coarse_set, tmp_path):
    command = ("shard", coarse_set.parent / "source" / "train", "--holdout", 0.3, "--workers", 1)
    said = cli(*command, "--taxonomy", coarse_set.parent / "ranks.csv", "--out", tmp_path / "set").out
    assert "12 images with a coarse label" in said
    summary = json.loads(cli("inspect", tmp_path / "set", "--json").out)
    assert (summary["coarse_labels"], summary["splits"]["val"]["counts"][-1]) == (["insect"], 0)
    (tmp_path / "insect_ant").symlink_to(coarse_set.parent / "source" / "train" / "ant")
    (tmp_path / "insect").symlink_to(coarse_set.parent / "source" / "train" / "insect")
    shutil.rmtree(tmp_path / "set")
    assert "'insect' of 'insect_ant'" in cli("shard", tmp_path, "--out", tmp_path / "set", "--dry-run").out


@pytest.mark.processes
def test_resumed_and_on_two_ranks_with_mixing_and_a_refit(coarse_set, tmp_path):
    settings = (*NO_BATCH_NORM, "stages.train.sampler=square-root", "refit=true")
    whole = train("mixup", coarse_set, tmp_path / "whole", *settings)
    with stopping_after(5):
        assert not (train("mixup", coarse_set, tmp_path / "resumed", *settings) / "results.json").exists()
    moved = write_csv(tmp_path / "ranks.csv", [*ANIMALS[:-1], ["eel", "insect", "Animalia"]])
    with pytest.raises(UserError, match="training images"):
        train(
            "mixup", shard(coarse_set, taxonomy=moved, out=tmp_path / "other").folder, tmp_path / "resumed", *settings
        )
    assert_same_weights(whole, train("mixup", coarse_set, tmp_path / "resumed", *settings))
    command = ("train", "mixup", "--data", coarse_set, "--out", tmp_path / "two", "--processes", 2, *SMALL, "epochs=2")
    assert not (done := run_process(*LONGTAIL, *command, *settings)).returncode, done.stderr
    assert_same_weights(whole, tmp_path / "two", 1e-4)
    assert results(whole)["refit"]["images"] == sum(read_metadata(whole).train_counts)
