"""`pretrained` and `start` load all that they name, or refuse."""

import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.config.settings.user_code import add_object
from longtail.trainer.model import files
from longtail.trainer.model.backbones import build_backbone
from longtail.trainer.model.files import load_model
from longtail.trainer.model.weights import initial_backbone
from tests.helpers import SMALL, contents, results, train
from tests.samples import class_folders
from tests.trainer.config.test_config import load

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]
MEANS = "stages=[{name: means, action: class-means, head: cosine}]"


@pytest.fixture(scope="module")
def trained(tiny_set, tmp_path_factory):
    return train("ce", tiny_set, tmp_path_factory.mktemp("trained"), "epochs=6")


def backbone_of(run):
    return load_model(run)[0].backbone.state_dict()


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_model_of_ours_gives_its_backbone_and_settings(cli, trained, tiny_set, tmp_path, name):
    cli("train", "linear-probe", "--data", tiny_set, "--out", tmp_path, f"pretrained={trained / name}", "epochs=1")
    torch.testing.assert_close(backbone_of(tmp_path), backbone_of(trained), rtol=0, atol=0)
    ours, theirs = (load_model(run)[1].architecture for run in (tmp_path, trained))
    assert (ours.model, ours.image_size, ours.preprocessing) == (theirs.model, 16, theirs.preprocessing)


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_timms_weights_load_through_a_symlink_to_a_file_without_a_suffix(tiny_set, tmp_path, save):
    weights = timm.create_model("test_resnet").state_dict()
    save(weights, tmp_path / "0123abcd")
    (tmp_path / "model.safetensors").symlink_to("0123abcd")
    train("ce", tiny_set, tmp_path / "run", MEANS, "model=timm/test_resnet", f"pretrained={tmp_path}/model.safetensors")
    assert all(torch.equal(value, weights[name[4:]]) for name, value in backbone_of(tmp_path / "run").items())


def test_weights_that_leave_any_unset_are_refused_and_the_folder_stays_free(cli, trained, tiny_set, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    save_file({name: value for name, value in weights.items() if name != "bn1.bias"}, tmp_path / "all-but-one")
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit")
    (tmp_path / "notes").write_text("not weights")
    command = ("train", "ce", "--data", tiny_set, "--out", tmp_path / "run", *SMALL, MEANS)
    for model, file, cause in [
        ("timm/test_resnet", tmp_path / "all-but-one", "leaves 1 of the"),
        ("timm/test_resnet", tmp_path / "vit", "unset"),
        ("cifar_resnet8", tmp_path / "vit", "unset"),
        ("timm/test_resnet", tmp_path / "notes", "not a file of weights"),
        ("timm/test_resnet", trained, "has model=cifar_resnet8"),
    ]:
        cli(*command, f"model={model}", f"pretrained={file}", fails=cause)
    cli(*command)


@pytest.mark.parametrize("prefix", ["model.", "net._orig_mod.", "module.backbone."])
@pytest.mark.parametrize("model", ["timm/test_resnet", "cifar_resnet8"])
def test_weights_load_from_under_a_wrappers_prefix(tmp_path, model, prefix):
    weights, file = build_backbone(model, "batch", 16).net.state_dict(), tmp_path / "last.ckpt"
    wrapped = {prefix + name: value for name, value in weights.items()} | {"criterion.weight": torch.ones(3)}
    torch.save({"epoch": 1, "state_dict": wrapped}, file)
    config = load("ce", f"model={model}", "image_size=16", f"pretrained={file}").config
    torch.testing.assert_close(initial_backbone(config, 6)[0].net.state_dict(), weights, rtol=0, atol=0)
    torch.save(wrapped | {f"ema.{name}": value for name, value in weights.items()}, file)
    with pytest.raises(UserError, match=r"prefixes .* and 'ema\.'"):
        initial_backbone(config, 6)


def test_start_reads_its_source_once(cli, trained, tiny_set, tmp_path, monkeypatch):
    read, read_tensors = [], files.read_tensors
    monkeypatch.setattr(files, "read_tensors", lambda path: read.append(path) or read_tensors(path))
    monkeypatch.delattr(files, "file_sha256")
    cli("train", "finetune", "--data", tiny_set, "--out", tmp_path, f"start={trained}", "epochs=1", "refit=true")
    assert read.count(trained / "model.safetensors") == 1


def test_more_epochs_after_the_end_are_pointed_to_start(cli, trained, tiny_set):
    cli("train", "ce", "--data", tiny_set, "--out", trained, *SMALL, "epochs=7", fails=f"add start={trained}")


def test_a_trained_transformer_changes_its_image_size(tiny_set, tmp_path):
    train("ce", tiny_set, tmp_path / "small", MEANS, "model=timm/test_vit", "image_size=32")
    train("ce", tiny_set, tmp_path / "large", MEANS, "model=timm/test_vit", "image_size=48", f"start={tmp_path}/small")
    small, large = (backbone_of(tmp_path / name) for name in ("small", "large"))
    assert [weights.pop("net.pos_embed").shape[1] for weights in (small, large)] == [1 + 2 * 2, 1 + 3 * 3]
    torch.testing.assert_close(small, large, rtol=0, atol=0)


@pytest.mark.parametrize("head", ["cosine", "linear"])
def test_start_keeps_known_classes_by_name_and_points_new_ones_at_their_means(cli, tmp_path, head):
    source = class_folders(tmp_path / "source")
    cli("shard", source, "--out", tmp_path / "all")
    for split in source.iterdir():
        (split / "bee").rename(tmp_path / split.name)
    cli("shard", source, "--out", tmp_path / "fewer")
    old = train("ce", tmp_path / "fewer", tmp_path / "old", f"stages.train.head={head}", "epochs=5")
    before = contents(old)
    means = MEANS if head == "cosine" else "stages=[{action: {name: adjust-logits, tau: 0}}]"
    new = train("ce", tmp_path / "all", tmp_path / "new", means, f"start={old}")
    assert contents(old) == before

    theirs, ours = (load_file(run / "model.safetensors")["head.weight"] for run in (old, new))
    assert torch.equal(ours[[0, 2, 3, 4, 5]], theirs)
    right = [[row["correct"] for row in results(run)["per_class"] if row["name"] != "bee"] for run in (old, new)]
    assert sum(right[1]) > sum(right[0]) / 2  # the new class does not take the others' images
    network, split = load_model(new)[0], ShardSet(tmp_path / "all").split("train")
    bees = np.stack([split.pixels(row) for row in np.flatnonzero(split.labels == 1)])
    mean = network(torch.from_numpy(bees).permute(0, 3, 1, 2)).features.mean(0, keepdim=True)
    assert network(mean).logits.argmax() == 1


@pytest.mark.parametrize("head", ["linear", "cosine"])
def test_start_gives_known_classes_their_logits_when_others_come_go_and_move(cli, tiny_set, tmp_path, head):
    old = train("ce", tiny_set, tmp_path / "old", f"stages.train.head={head}")
    source = shutil.copytree(tiny_set.parent / "source" / "train", tmp_path / "source")
    (source / "ant").rename(source / "dodo")
    shutil.rmtree(source / "eel")
    (tmp_path / "later").mkdir()
    (source / "bee").rename(tmp_path / "later" / "bee")
    cli("shard", source, "--out", tmp_path / "earlier", "--holdout", "0")
    cli("shard", tmp_path / "earlier", tmp_path / "later", "--out", tmp_path / "set", "--holdout", "0")
    assert ShardSet(tmp_path / "set").classes == ["cat", "dodo", "dog", "fox", "bee"]
    still = (f"stages.train.head={head}", "epochs=1", "lr=1e-12", "stages.train.update_bn=false")
    new = train("ce", tmp_path / "set", tmp_path / "new", f"start={old}", *still)

    images = torch.randint(256, (4, 3, 16, 16), generator=torch.Generator().manual_seed(0))
    logits = []
    for network, metadata in map(load_model, (old, new)):
        logits.append(
            network(images).logits[:, [metadata.classes.index(name) for name in ("bee", "cat", "dog", "fox")]]
        )
    torch.testing.assert_close(*logits)


def test_start_trains_longer_from_the_very_weights(trained, tiny_set, tmp_path):
    train("ce", tiny_set, tmp_path, f"start={trained}", "lr=1e-12", "stages.train.update_bn=false")
    longer = Checkpoint.load(tmp_path / "checkpoints" / "01-train.end.safetensors").network().state_dict()
    torch.testing.assert_close(longer, load_model(trained)[0].state_dict())


def test_measuring_a_backbone_leaves_nothing_cached_from_its_first_weights():
    class Caching(torch.nn.Conv2d):
        """Like TinyViT's attention in timm 1.0.15, which forgets its cached biases only when it trains."""

        cached = None

        def train(self, mode=True):
            self.cached = None if mode else self.cached
            return super().train(mode)

        def forward(self, images):
            self.cached = self.bias.clone() if self.cached is None else self.cached
            return F.conv2d(images, self.weight, self.cached)

    backbone = build_backbone(add_object(lambda: Caching(3, 2, 1)), "batch", 4)
    backbone.net.module.load_state_dict({"weight": torch.zeros(2, 3, 1, 1), "bias": torch.tensor([5.0, 7.0])})
    assert backbone.pool(backbone(torch.zeros(1, 3, 4, 4))).tolist() == [[5, 7]]


def test_a_backbone_that_gives_a_list_of_maps(tiny_set, tmp_path):
    train("ce", tiny_set, tmp_path, "model=timm/coat_tiny", "image_size=32", "epochs=1", "batch_size=64")
    assert results(tmp_path)["stages"][0]["steps"] == 1


def test_a_later_stage_that_cannot_take_the_head_is_refused_before_any_training(trained, tiny_set, tmp_path):
    with pytest.raises(UserError, match="does not fit head=hard-and-soft"):
        train("ssd", tiny_set, tmp_path / "run", f"start={trained}", "epochs=1")
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_any_head_goes_on_with_the_same_classes(tiny_set, tmp_path):
    first = train("three-head", tiny_set, tmp_path / "first", "epochs=1")
    second = train("three-head", tiny_set, tmp_path / "second", f"start={first}", "epochs=1")
    assert f"Starting from {first}, with all its" in (second / "train.log").read_text()
