"""Starting from a timm or OpenCLIP repository, or from a checkpoint that other code has saved."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torch import nn

import longtail
from longtail.data_prep.dataset.manifest import read_manifest
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.model.backbones import build_backbone
from longtail.trainer.model.weights import initial_backbone

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
STATISTICS = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval()


def started(data, *overrides):
    """Return the settings and the first backbone of a run."""
    config = load_recipe("finetune", read_manifest(data), overrides=overrides).config
    return config, initial_backbone(config, 6)[0].eval()


def features(backbone):
    return backbone.pool(backbone(IMAGES))


def open_clip_folder(folder, vision, weights, **model):
    folder.mkdir()
    config = {"model_cfg": {"vision_cfg": vision | {"image_size": 32}, **model}, "preprocess_cfg": STATISTICS}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text('{"architectures": ["CLIPModel"]}')
    weights = {f"visual.{name}": value for name, value in weights.items()} | {"logit_scale": torch.ones(())}
    save_file(weights, folder / "open_clip_model.safetensors")
    return f"model=local-dir:{folder}"


class OpenClipVit(nn.Module):
    """OpenCLIP's vision transformer of one block, with its names for the tensors, from torch's own layers."""

    def __init__(self):
        super().__init__()
        self.conv1, self.ln_pre, self.ln_post = nn.Conv2d(3, 24, 8, 8, bias=False), nn.LayerNorm(24), nn.LayerNorm(24)
        self.class_embedding, self.positional_embedding, self.proj = (
            nn.Parameter(torch.empty(shape)) for shape in [(24,), (17, 24), (24, 5)]
        )
        block = {
            "ln_1": nn.LayerNorm(24),
            "attn": nn.MultiheadAttention(24, 3, batch_first=True),
            "ln_2": nn.LayerNorm(24),
            "mlp": nn.ModuleDict({"c_fc": nn.Linear(24, 96), "c_proj": nn.Linear(96, 24)}),
        }
        self.transformer = nn.ModuleDict({"resblocks": nn.ModuleList([nn.ModuleDict(block)])})

    def forward(self, images, activation):
        block, patches = self.transformer.resblocks[0], self.conv1(images).flatten(2).mT
        tokens = self.ln_pre(torch.cat([self.class_embedding.expand(2, 1, -1), patches], 1) + self.positional_embedding)
        tokens = tokens + block.attn(*[block.ln_1(tokens)] * 3)[0]
        return self.ln_post(tokens + block.mlp.c_proj(activation(block.mlp.c_fc(block.ln_2(tokens)))))[:, 0]


def test_a_timm_folder_gives_its_network_and_the_run_outlives_it(tiny_set, tmp_path, monkeypatch, no_reports):
    # timm's own DINOv2 has no classifier, unlike one that someone has fine-tuned.
    options = {"img_size": 32, "patch_size": 8, "depth": 1, "embed_dim": 24, "num_classes": 7}
    model = randomised(timm.create_model("vit_small_patch14_dinov2", **options))
    save_for_hf(model, tmp_path / "theirs", safe_serialization=True, data_config=STATISTICS)
    monkeypatch.chdir(tmp_path)
    config, backbone = started(tiny_set, "model=local-dir:theirs")
    torch.testing.assert_close(features(backbone), model.forward_head(model.forward_features(IMAGES), pre_logits=True))
    assert (config.image_size, config.preprocessing.model_dump(include={"mean", "std"})) == (32, STATISTICS)
    assert started(tiny_set, "model=local-dir:theirs", "pretrained=false")[0].pretrained is False
    run = longtail.train("finetune", data=tiny_set, out="run", model="local-dir:theirs", image_size=16, epochs=1)
    shutil.rmtree("theirs")
    assert any("adapter" in name for name in longtail.Predictor(run).network.state_dict())


@pytest.mark.parametrize("is_quick", [False, True])
def test_open_clips_own_transformer_gives_the_same_features(tiny_set, tmp_path, is_quick):
    theirs, vision = randomised(OpenClipVit()), {"layers": 1, "width": 24, "head_width": 8, "patch_size": 8}
    model = open_clip_folder(tmp_path / "clip", vision, theirs.state_dict(), quick_gelu=is_quick)
    config, backbone = started(tiny_set, model)
    expected = theirs(IMAGES, (lambda values: values * (1.702 * values).sigmoid()) if is_quick else F.gelu)
    torch.testing.assert_close(features(backbone), expected)
    assert (config.preprocessing.mean, config.preprocessing.crop_fraction) == (STATISTICS["mean"], 1)


def test_a_timm_network_inside_open_clip_gives_the_same_features(tiny_set, tmp_path):
    trunk = randomised(timm.create_model("test_vit3", img_size=32, num_classes=0))
    weights = {f"trunk.{name}": value for name, value in trunk.state_dict().items()}
    model = open_clip_folder(tmp_path / "siglip", {"timm_model_name": "test_vit3", "timm_pool": "map"}, weights)
    torch.testing.assert_close(features(started(tiny_set, model)[1]), trunk(IMAGES))


def test_a_repository_that_cannot_be_translated_is_refused(tiny_set, tmp_path):
    for model, cause in [
        (open_clip_folder(tmp_path / "coca", {"attentional_pool": True}, {}), "attentional_pool=True"),
        (open_clip_folder(tmp_path / "resnet", {"layers": [3, 4, 6, 3]}, {}), "a ResNet"),
        (f"model=local-dir:{tmp_path}", "has no config.json or open_clip_config.json"),
    ]:
        with pytest.raises(longtail.UserError, match=cause):
            started(tiny_set, model)


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "checkpoint",
    [
        lambda own, other: {"state_dict_best": {"feat_model": under("module.", own)}, "state_dict": other},
        lambda own, other: {"state_dict_model": under("module.", own), "state_dict_classifier": {"fc": torch.ones(1)}},
        lambda own, other: {"state_dict": under("module.backbone.", own), "best_result": np.float64(0.7)},
        lambda own, other: {"state_dict": under("module.encoder_q.", own) | under("module.encoder_k.", other)},
    ],
    ids=["classifier-balancing", "MiSLAS", "BBN", "PaCo"],
)
def test_the_network_is_found_in_a_papers_checkpoint(tiny_set, tmp_path, checkpoint):
    own, other = (build_backbone("cifar_resnet8", "batch", 16).net.state_dict() for _ in range(2))
    renamed = {name.replace("layers.0", "layer1").replace("layers.1", "layer2"): value for name, value in own.items()}
    torch.save(checkpoint(renamed, other), tmp_path / "best.pth")
    _, backbone = started(tiny_set, "model=cifar_resnet8", "image_size=16", f"pretrained={tmp_path}/best.pth")
    torch.testing.assert_close(backbone.net.state_dict(), own, rtol=0, atol=0)


def test_a_checkpoint_with_a_pickled_object_is_not_loaded(tiny_set, tmp_path):
    torch.save({"config": Fraction(1, 2), "state_dict": {}}, tmp_path / "best.pth")
    with pytest.raises(longtail.UserError, match=r"pickled fractions\.Fraction"):
        started(tiny_set, "model=cifar_resnet8", f"pretrained={tmp_path}/best.pth")
