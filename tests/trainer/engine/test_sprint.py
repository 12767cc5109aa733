"""`sprint`, and the general parts that it is made of."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import longtail
from longtail.common.errors import UserError
from longtail.trainer.config.settings.schema import Schedule
from longtail.trainer.model.backbones import Backbone, build_backbone
from longtail.trainer.model.files import load_model
from longtail.trainer.model.heads import Output
from longtail.trainer.model.wide import whitening_filters
from longtail.trainer.objective.losses import Batch
from longtail.trainer.objective.softmax_losses import PriorSmoothing
from longtail.trainer.plan.lr_schedule import lr_factor
from tests.benchmarks.multiplications import PUBLISHED, multiply_adds
from tests.group import FLOAT64, Fault, finish, run_group
from tests.helpers import ACCELERATE, assert_same_weights, job, results, run_process, stopping_after, train
from tests.trainer.config.test_config import load

pytestmark = pytest.mark.usefixtures("no_reports")
NARROW = ("model=wide8", "precision=fp32")
THUMBNAILS = ("preset=thumbnails", "image_size=32", "epochs=10")
ENSEMBLE = ("model_options.members=2",)
COUNTS = torch.tensor([500.0, 60, 5])


@pytest.fixture
def sides(monkeypatch):
    """Each size that a backbone has been given, with whether it was learning, in order."""
    seen, forward = {}, Backbone.forward

    def watched(backbone, images):
        seen[images.shape[-1], backbone.net.training] = None
        return forward(backbone, images)

    monkeypatch.setattr(Backbone, "forward", watched)
    return seen


def learning(sides):
    return [side for side, is_learning in sides if is_learning]


@pytest.mark.parametrize(("model", "size"), [("wide8", 16), ("cifar_resnet8", 16), ("timm/test_vit", 64)])
def test_the_image_grows_whatever_the_backbone(tiny_set, tmp_path, sides, model, size):
    train("sprint", tiny_set, tmp_path, f"model={model}", f"image_size={size}", "precision=fp32", "batch_size=24")
    assert learning(sides) == [size * 3 // 4, size]
    assert [stage["top1"] is None for stage in results(tmp_path)["stages"]] == [True, False, False]
    assert np.ptp(load_model(tmp_path)[1].prior) < 1e-12


def test_only_a_teacher_resizes(tiny_set, tmp_path, sides):
    stages = (
        "[{name: teacher}, {name: small, start: scratch, image_size: 8, distill: {name: kd, teacher: teacher}}, {}]"
    )
    train("ce", tiny_set, tmp_path, f"stages={stages}", "epochs=1", "batch_size=24")
    assert learning(sides) == [16, 8]
    assert max(side for side, is_learning in sides if not is_learning) == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.clean.image_size=16"], "must train at the run's image_size"),
        (["model=timm/mixer_s32_224", "image_size=128"], r"image_size=96.*stages\.\*\.image_size=100%"),
        (["model_options.height=2"], "Cannot build wide.*height"),
        (["stages=[{}, {action: offset-memorisation}, {}]"], "must be the last stage"),
        (["model=wide50"], "any width 8n"),
        (["schedule.milestones=[3]"], "linear schedule has no milestones"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(overrides, message):
    with pytest.raises(UserError, match=message):
        load("sprint", *overrides)


def test_a_run_starts_from_one_network_although_its_recipe_has_several(tiny_set, tmp_path):
    first = train("sprint", tiny_set, tmp_path / "first", "model=wide64", "precision=fp32", "batch_size=24", "epochs=3")
    assert load("sprint-long", f"start={first}", imbalance=100).config.model_options.get("members", 1) == 1


def test_model_options_reach_the_model_and_stay_with_it(tiny_set, tmp_path):
    options = "model=timm/test_vit", "image_size=32", "model_options.depth=1", "epochs=1", "batch_size=24"
    train("ce", tiny_set, tmp_path / "first", *options)
    run = longtail.train("ce", data=tiny_set, out=tmp_path / "next", start=tmp_path / "first", epochs=1, batch_size=24)
    assert len(load_model(run.folder)[0].backbone.net.blocks) == 1


def test_another_model_does_not_inherit_the_options(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: ce\nmodel: wide8\nmodel_options: {depth: 3}")
    assert load(tmp_path / "own.yaml").config.model_options == {"depth": 3, "side": 32}
    assert load(tmp_path / "own.yaml", "model=cifar_resnet8").config.model_options == {}


def test_the_decay_falls_on_a_set_of_many_steps_unless_it_is_given():
    def decay(*overrides):
        return load("sprint", *overrides, imbalance=100).config.optimizer.weight_decay

    assert decay() == decay("batch_size=512") == 0.2
    assert decay("batch_size=8") == pytest.approx(8 / (0.03 * 1.5 * 10_847), rel=0.05)
    assert decay("batch_size=8", "optimizer.weight_decay=0.3") == 0.3


@pytest.mark.parametrize(("size", "last_side"), [(4, 3), (8, 3), (32, 3), (64, 4), (96, 6), (224, 7)])
def test_the_wide_network_suits_the_size_of_the_images(size, last_side):
    assert build_backbone("wide8", "batch", size).eval()(torch.zeros(1, 3, size, size)).shape[-1] == last_side


def test_the_wide_networks_pooling_keeps_the_gradient_channels_last():
    feature_map, gradients = torch.rand(4, 8, 3, 3).contiguous(memory_format=torch.channels_last), []
    feature_map.requires_grad_().register_hook(gradients.append)  # `grad` itself would be restrided to match
    features = build_backbone("wide8", "batch", 32).pool(feature_map)
    features.square().sum().backward()
    torch.testing.assert_close(features, feature_map.mean((2, 3)))
    assert gradients[0].is_contiguous(memory_format=torch.channels_last)


def test_the_stem_whitens_real_photos(real_data):
    from PIL import Image

    files = sorted(real_data("flowers_lt.tar").glob("test/*/*.jpg"))
    pixels = np.stack([Image.open(file).convert("RGB").resize((32, 32)) for file in files])
    responses = F.conv2d((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.47) / 0.225, whitening_filters())
    sizes = responses.square().mean((0, 2, 3)).sqrt()
    assert 0.7 < sizes.min() < sizes.max() < 4  # unwhitened, the strongest is a hundred times the faintest


def test_a_linear_decay_is_torchs_after_its_hold():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=14)
    schedule = Schedule(decay="linear", length=10, hold=3, warmup=1)
    assert [lr_factor(schedule, epoch, 0.5, 10) for epoch in range(3)] == [0.5, 1, 1]
    for half in range(6, 20):
        assert lr_factor(schedule, half // 2, half % 2 / 2, 10) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_smoothing_towards_the_prior_leaves_the_rare_classes_no_advantage():
    logits, label = torch.zeros(1, 3, requires_grad=True), torch.tensor([0])
    batch, loss = Batch(COUNTS, Output(logits, logits, logits[None])), PriorSmoothing(epsilon=0.2)
    prior = COUNTS / COUNTS.sum()
    target = 0.8 * F.one_hot(label, 3) + 0.2 * prior
    trial = torch.tensor([[1.0, -2, 0.5]])
    assert loss.per_sample(trial, label, batch) == pytest.approx(F.cross_entropy(trial + prior.log(), target).item())
    search = torch.optim.LBFGS([logits], max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        search.zero_grad()
        (value := loss.per_sample(logits, label, batch).sum()).backward()
        return value

    search.step(closure)
    own, common, rare = logits[0].tolist()
    assert own > common == pytest.approx(rare, abs=0.05)


@pytest.mark.parametrize("head", ["cosine", "linear"])
def test_the_offset_raises_rare_classes_and_leaves_the_prior_uniform(tiny_set, tmp_path, head):
    train("sprint", tiny_set, tmp_path, *NARROW, *THUMBNAILS, "batch_size=32", f"stages.tiny.head={head}")
    trained, _ = load_model(next(tmp_path.glob("checkpoints/*-clean.end.*")))
    (offset, metadata), pixels = load_model(tmp_path), torch.randint(256, (3, 3, 32, 32))
    expected = trained(pixels).logits + 4 / torch.tensor(metadata.train_counts).sqrt()
    torch.testing.assert_close(offset(pixels).logits, expected, atol=1e-4, rtol=0)
    assert np.ptp(metadata.prior) < 1e-12


def test_a_run_starts_from_a_model_whose_head_the_offset_replaced(tiny_set, tmp_path):
    first = train("sprint-long", tiny_set, tmp_path / "first", *NARROW, *ENSEMBLE, "batch_size=24", "refit=true")
    train("sprint-long", tiny_set, tmp_path / "next", f"start={first}", *NARROW, "batch_size=24", "lr=1e-9")
    before, after = (F.normalize(load_model(run)[0].head.weight) for run in (first, tmp_path / "next"))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["loss", "mixing"])
def test_graphs_refuse_a_users_part_that_they_could_freeze(tmp_path, key):
    base = {"loss": "Loss", "mixing": "Mixing"}[key]
    code = f"import longtail\nclass Own(longtail.{base}): pass\nclass Safe(Own): is_replayable = True"
    (tmp_path / "own.py").write_text(code)
    load("ce", "cuda_graphs=true", f"stages.0.{key}={tmp_path}/own.py:Safe")
    with pytest.raises(UserError, match="Python of Own would run once"):
        load("ce", "cuda_graphs=true", f"stages.0.{key}={tmp_path}/own.py:Own")


@pytest.mark.processes
@pytest.mark.parametrize("kind", ["onnx", "pt2", "safetensors"])
@pytest.mark.parametrize("settings", [(), ENSEMBLE])
def test_every_export_gives_the_runs_logits(tiny_set, tmp_path, kind, settings):
    network, metadata = load_model(train("sprint", tiny_set, tmp_path / "run", *NARROW, *settings, "batch_size=24"))
    longtail.export(tmp_path / "run", out=(file := tmp_path / f"model.{kind}"), format=kind)
    pixels = torch.randint(256, (3, 3, 16, 16))
    images = network.normalised(pixels).contiguous()
    if kind == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        found = torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])
    else:
        found = torch.export.load(file).module()(images)["logits"] if kind == "pt2" else load_model(file)[0](pixels)[0]
    torch.testing.assert_close(found * metadata.temperature, network(pixels).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("recipe", "settings"), [("sprint", ()), ("sprint-long", ENSEMBLE)])
def test_on_thumbnails_it_resumes_exactly_among_its_windows(cli, tiny_set, tmp_path, sides, recipe, settings):
    words = ["train", recipe, "--data", tiny_set, *NARROW, *THUMBNAILS, *settings, "batch_size=32", "--out"]
    cli(*words, tmp_path / "unbroken")
    assert learning(sides) == [16, 24, 32]
    with stopping_after(15):
        assert "Saved full at step 1" in cli(*words, tmp_path / "run").err
    cli(*words, tmp_path / "run")
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.processes
def test_killed_in_each_stage_it_ends_bit_equal(tiny_set, tmp_path):
    work = job("sprint", tiny_set, "model=wide8", "checkpoint_steps=3")
    finish([(work, tmp_path / "unbroken")])
    for stage in ("small", "full", "clean"):
        assert run_group([(work, tmp_path / "run")], 1, Fault("kill", stage, count=5)).statuses == [-signal.SIGKILL]
    assert "Resuming clean at step 3" in finish([(work, tmp_path / "run")])
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.processes
# Muon amplifies rounding errors with every step, so these runs must be short.
@pytest.mark.parametrize(
    ("recipe", "settings"), [("sprint", ()), ("sprint-long", THUMBNAILS), ("sprint-long", (*ENSEMBLE, "epochs=4"))]
)
def test_two_processes_give_the_weights_of_one(tiny_set, tmp_path, recipe, settings):
    work = job(recipe, tiny_set, *NARROW, "norm=group", *settings)
    for size in (1, 2):
        finish([(work, tmp_path / str(size))], size, FLOAT64)
    assert_same_weights(tmp_path / "1", tmp_path / "2", 1e-8)


@pytest.mark.processes
@pytest.mark.parametrize(("recipe", "settings"), [("sprint", ()), ("sprint-long", ENSEMBLE)])
def test_it_runs_under_accelerate_launch(tiny_set, tmp_path, recipe, settings):
    flags = ["--multi_gpu", "--num_processes", "2", "--main_process_port", "0"]
    words = [recipe, "--data", tiny_set, "--out", tmp_path, "model=wide8", *settings, "image_size=16", "epochs=2"]
    answer = run_process(*ACCELERATE, *flags, "-m", "longtail.trainer", *words)
    assert answer.returncode == 0, answer.stderr
    assert results(tmp_path)["world_size"] == 2


@pytest.mark.parametrize(("name", "share"), [("sprint", 1 / 100), ("sprint-long", 1 / 25)])
def test_its_arithmetic_on_tiny_imagenet_stays_within_a_share_of_the_published_baselines(name, share):
    recipe = load(name, side=64)
    counts = (500 * 0.01 ** (np.arange(200) / 199)).astype(int)
    assert share / 4 < multiply_adds(replace(recipe, counts=counts)) / PUBLISHED < share


def test_the_count_of_multiplications_covers_every_view():
    one, two = (load("ce", "model=wide8", f"stages.0.views={views}") for views in ("[]", "[{}]"))
    assert multiply_adds(two) == 2 * multiply_adds(one) > 0
