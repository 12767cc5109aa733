"""Losses that read the whole batch, SAM, and a user's augmentation and callback, through whole runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.checks import check_zero
from longtail.trainer.model.files import read_model
from tests.group import FLOAT64, Fault, finish, run_group
from tests.helpers import NO_BATCH_NORM, SMALL, assert_same_weights, job, metrics, need_extra, results, stopping_after
from tests.test_manual_examples import blocks
from tests.trainer.config.test_config import load
from tests.trainer.distributed.test_processes import EXACT, ROUNDING, ZERO

pytestmark = pytest.mark.usefixtures("no_reports")

SETTINGS = (*NO_BATCH_NORM, "epochs=2", "batch_size=24", "image_size=8", "augment.autoaugment=null")
IMPORTS = "import torch, torch.nn.functional as F, longtail\n"


def documented(name):
    return next(block for block in blocks("python.md", "python") if f"class {name}(" in block).split("components = ")[0]


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "parts.py"
    file.write_text(IMPORTS + documented("SupCon") + documented("MaxNorm"))
    own = f"loss: '{file}:SupCon', augmentation: '{file}:Perspective', callback: '{file}:MaxNorm'"
    return {
        "bcl": ("bcl", "stages.train.loss.hidden=32"),
        "glmc": ("glmc",),
        "sam": ("cs-ce", "optimizer.sam=0.5", "stages.train.mixing=mixup"),
        "own": ("ce", f"stages.train={{views: [{{}}], {own}}}", "optimizer.sam=0.1"),
    }


def runs_of(methods, data, folder, *overrides):
    return [(job(recipe, data, *SETTINGS, *own, *overrides), folder / name) for name, (recipe, *own) in methods.items()]


@pytest.mark.processes
def test_two_processes_that_accumulate_give_the_weights_of_one_and_resume_exactly(methods, tiny_set, tmp_path):
    assert len((IMPORTS + documented("SupCon")).splitlines()) < 25
    finish(runs_of(methods, tiny_set, tmp_path / "one"), 1, FLOAT64)
    finish(runs_of(methods, tiny_set, tmp_path / "two", "accumulate=2"), 2, FLOAT64)
    for name in methods:
        assert_same_weights(tmp_path / "one" / name, tmp_path / "two" / name, EXACT)
        for ours, theirs in zip(*(metrics(tmp_path / count / name) for count in ("one", "two")), strict=True):
            terms = [key for key in ours if key.startswith("loss")]
            assert len(terms) > (name != "sam")
            assert [ours[key] for key in terms] == pytest.approx([theirs[key] for key in terms], rel=1e-6)

    (own,) = runs_of({"own": methods["own"]}, tiny_set, tmp_path / "killed", "accumulate=2", "checkpoint_steps=3")
    run_group([own], 2, Fault("kill", "train", count=4), FLOAT64)
    assert "Resuming train at step 3" in finish([own], 2, FLOAT64)
    assert_same_weights(tmp_path / "two" / "own", own[1])
    assert read_model(own[1]).weights["head.weight"].norm(dim=1).max() <= 1
    assert 0 < metrics(own[1])[-1]["shortest_row"] <= 1


@pytest.mark.parametrize("name", ["bcl", "glmc", "sam"])
def test_a_stopped_run_continues_bit_for_bit_with_batch_norm(methods, tiny_set, tmp_path, name):
    recipe, *own = methods[name]

    def train(out):
        return longtail.train(recipe, *SMALL, *SETTINGS, *own, "norm=batch", "accumulate=2", data=tiny_set, out=out)

    with stopping_after(3):
        assert not train(tmp_path / "stopped").finished
    stopped, unbroken = (train(tmp_path / out).folder for out in ("stopped", "unbroken"))
    assert_same_weights(stopped, unbroken)
    terms = [{key: value for key, value in metrics(run)[-1].items() if "loss" in key} for run in (stopped, unbroken)]
    assert terms[0] == pytest.approx(terms[1], rel=1e-12)


@pytest.mark.processes
def test_zero_matches_ddp_in_two_passes(methods, tiny_set, tmp_path):
    need_extra("deepspeed")
    for folder, environment in (("ddp", None), ("zero", ZERO[2])):
        finish(runs_of({"bcl": methods["bcl"]}, tiny_set, tmp_path / folder, "accumulate=2", "lr=0.02"), 2, environment)
    assert results(tmp_path / "zero" / "bcl")["backend"] == "deepspeed-zero2"
    assert_same_weights(tmp_path / "ddp" / "bcl", tmp_path / "zero" / "bcl", ROUNDING)


def train_with(data, out, *overrides, model=None, **parts):
    keywords = {"model": model} if model else {}
    settings = (*SMALL, "epochs=1", "batch_size=24", *overrides)
    return longtail.train("ce", *settings, data=data, out=out, stages={"*": parts}, **keywords).folder


class Gathers(longtail.Loss):
    def per_sample(self, logits, labels, batch):
        return F.cross_entropy(logits - batch.gather(logits).mean(0), labels, reduction="none")


class GathersAll(Gathers):
    needs_whole_batch = True


@pytest.mark.parametrize(("override", "passes"), [("accumulate=3", [0, 1, 2, 0, 1]), ("optimizer.sam=0.1", [0, 0])])
def test_a_second_pass_has_the_same_dropout_and_leaves_batch_norm_alone(tiny_set, tmp_path, override, passes):
    masks = []

    def backbone():
        dropout = nn.Dropout(0.5)
        dropout.register_forward_hook(lambda layer, _, kept: masks.append(kept == 0) if layer.training else None)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), dropout)

    weights = read_model(train_with(tiny_set, tmp_path, override, model=backbone, loss=GathersAll)).weights
    last_step = masks[-len(passes) :]
    assert [next(at for at, first in enumerate(last_step) if first.equal(mask)) for mask in last_step] == passes
    assert [value.item() for name, value in weights.items() if "tracked" in name] == [2 * len(set(passes))]


def test_gathering_is_refused_where_it_would_miss_images(tiny_set, tmp_path):
    with pytest.raises(UserError, match="Set needs_whole_batch = True"):
        train_with(tiny_set, tmp_path, "accumulate=2", loss=Gathers)


@pytest.mark.parametrize("mixing", ["none", "mixup", "cmo"])
def test_rows_go_with_the_labels_and_logged_terms_with_their_shares(tiny_set, tmp_path, mixing):
    every_label = torch.from_numpy(ShardSet(tiny_set).split("train").labels)

    class Checks(longtail.Loss):
        def per_sample(self, logits, labels, batch):
            assert every_label[batch.rows].equal(labels)
            batch.log("all", losses := F.cross_entropy(logits, labels, reduction="none"))
            return losses

    (epoch,) = metrics(train_with(tiny_set, tmp_path, "accumulate=2", "optimizer.sam=1", loss=Checks, mixing=mixing))
    assert epoch["loss_all"] == pytest.approx(epoch["loss"])


def test_a_callback_is_called_in_order_and_keeps_its_state_across_stops_and_stages(tiny_set, tmp_path):
    class Notes(longtail.Callback):
        _calls: str = ""

        def before_epoch(self, context):
            self._calls += "["

        def before_step(self, context):
            self._calls += str(context.position.step)

        def after_step(self, context):
            self._calls += "."

        def after_epoch(self, context, record):
            self._calls += f"]{context.position.epoch}"
            (context.folder / "calls").write_text(self._calls)
            return {"twice": 2 * record["loss"]}

    def train():
        stages = {"*": {"callback": Notes, "epochs": 1}}
        return longtail.train("drw", *SMALL, "batch_size=24", data=tiny_set, out=tmp_path, stages=stages)

    with stopping_after(1):
        assert not train().finished
    train()
    assert (tmp_path / "calls").read_text() == "[0.1.]1[0.1.]2"
    assert [epoch["twice"] / epoch["loss"] for epoch in metrics(tmp_path)] == [2, 2]


def test_an_augmentation_reaches_the_network(tiny_set, tmp_path):
    class Blackens(longtail.Augmentation):
        noise_columns = 1

        def many(self, images, context):
            return images * (context.noise < 0)[:, :, None, None]

    class SeesOneImage(longtail.Loss):
        def per_sample(self, logits, labels, batch):
            torch.testing.assert_close(logits, logits[:1].expand_as(logits))
            return logits[:, 0]

    assert metrics(train_with(tiny_set, tmp_path, augmentation=Blackens, loss=SeesOneImage))


class Normalises(longtail.Augmentation):
    def one(self, image, label):
        return image / 255


class Overwrites(longtail.Callback):
    def after_epoch(self, context, record):
        return {"loss": 0}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"augmentation": Normalises}, r"must return torch.uint8 of shape \[3, 16, 16\]"),
        ({"callback": Overwrites}, "returned 'loss', a name that the run itself uses"),
        ({"callback": Normalises}, "not a subclass of Callback"),
        ({"mixing": "glmc"}, "takes 2 views, not 1"),
        ({"mixing": "glmc", "loss": "ce-and-rotation", "views": [{}]}, "takes no mixing"),
    ],
)
def test_a_mistake_in_a_part_is_named(tiny_set, tmp_path, parts, message):
    with pytest.raises(UserError, match=message):
        train_with(tiny_set, tmp_path, **parts)


def test_zero_refuses_what_it_would_undo(methods):
    with pytest.raises(UserError, match="needs a second"):
        check_zero(load(*methods["sam"]).stages)
    with pytest.raises(UserError, match="changes_weights = False"):
        check_zero(load(*methods["own"][:2]).stages)
