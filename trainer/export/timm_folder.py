"""`export --format timm`: a folder that timm loads without longtail, and that can be pushed to the Hugging Face Hub."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.storage.staging import DataSource
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.export.model_card import model_card
from longtail.trainer.inference.loading import sampled_centres
from longtail.trainer.inference.training_set import training_set_of
from longtail.trainer.model.adapters import AdaptedMlp, merged_weights
from longtail.trainer.model.backbones import FITS, timm_arguments
from longtail.trainer.model.branches import forks
from longtail.trainer.model.layers import SeveralLayers
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network, exact_float32

IMAGES_FOR_LENGTH = 128
LARGEST_MEAN_CHANGE = 0.05  # A cosine head is refused if exporting it would change the probabilities more than this.
CROP_MODES = {fit: mode for mode, fit in FITS.items()}


def check_fits_timm(network: Network, metadata: ModelMetadata) -> None:
    """Refuse a model for which timm has no equivalent, and name the setting that would give it one."""
    architecture = network.architecture
    obstacles = {
        "its backbone is not timm's. Train with model=timm/NAME": not timm_arguments(
            architecture.model, architecture.image_size
        ),
        "it has group norm in place of batch norm. Train with norm=batch": architecture.norm != "batch",
        "AdaptFormer's adapters cannot be merged into the weights. Train with network=lora": any(
            isinstance(module, AdaptedMlp) for module in network.modules()
        ),
        "its head reads several layers. Train with layers=1": isinstance(network.backbone, SeveralLayers),
        f"it has network={architecture.network['name']}. Train with network=plain or network=lora": bool(
            forks(network.backbone) or not isinstance(network.backbone.pooled_norm, nn.Identity)
        ),
        "it averages five crops. Train with preprocessing.five_crops=false": architecture.preprocessing.five_crops,
        "timm cannot answer at a higher rank. Leave out --confidence": metadata.confidence,
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        raise UserError(f"timm cannot load this model: {'. Also, '.join(found)}. Or use --format onnx or pt2.")


@torch.no_grad()
def write_timm_folder(
    out: Path, network: Network, metadata: ModelMetadata, prior: str, run: Path, data: str | None
) -> None:
    """Write the weights, the configuration and a model card.

    Args:
        network: A network with a linear head, which has the temperature and the prior built in.
        data: The set that trained the model. It is needed only if the head scales its features to length 1.
    """
    length, notes = 1.0, []
    if network.head.unit_features:
        shard_set = DataSource(data, cache_gb=0).open(splits=()) if data else training_set_of(run, metadata)
        if shard_set is None:
            raise UserError(
                "Exporting a cosine head for timm takes some of its training images. Give their set as --data."
            )
        length, note = _typical_length(network, shard_set.split("train"))
        notes.append(note)
    elif data:
        raise UserError("--data would have no effect, since this model's head is a plain linear layer. Leave it out.")
    config = _config(network, metadata)
    model = _plain_model(network, config, length)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as name:
        (folder := Path(name) / "model").mkdir()
        weights = {key: value.contiguous() for key, value in model.state_dict().items()}
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        (folder / "README.md").write_text(model_card(run, metadata, prior, notes), encoding="utf-8")
        folder.rename(out)
    for note in notes:
        say(note)


def _typical_length(network: Network, train: ImageStore) -> tuple[float, str]:
    """Return the mean length of the features, and a sentence on the error of dividing every image's by it."""
    rows, centres = sampled_centres(network, train, IMAGES_FOR_LENGTH)
    features = torch.cat([network.features(pixels) for pixels in centres])
    lengths = features.norm(dim=1)
    exact = network(features).logits.softmax(1)
    approximate = nn.functional.linear(features / lengths.mean(), *network.head.folded()).softmax(1)
    change = (exact - approximate).abs().amax(1)
    if change.mean() > LARGEST_MEAN_CHANGE:
        raise UserError(
            "This model's head scales each image's features to length 1, which timm cannot do. Without that, its "
            f"probabilities would change by {change.mean():.2f} in the mean. Train with a linear head, or use "
            "--format onnx or pt2."
        )
    return float(lengths.mean()), (
        "The trained head scales each image's features to length 1, which timm cannot do, so the exported head divides "
        f"by their mean length. On {len(rows)} training images, that changes the probabilities by "
        f"{change.mean():.3f} in the mean, and by {change.max():.3f} at most."
    )


def _config(network: Network, metadata: ModelMetadata) -> Settings:
    architecture = network.architecture
    size, preprocessing = architecture.image_size, architecture.preprocessing
    arguments = timm_arguments(architecture.model, size)
    assert arguments is not None
    layout = {key: network.backbone.net.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
    return {
        "architecture": arguments[0].partition(".")[0],
        "num_classes": len(metadata.classes),
        "num_features": network.backbone.width,
        "label_names": metadata.classes,
        "model_args": arguments[1] | architecture.model_options,
        "pretrained_cfg": layout
        | {
            "input_size": [3, size, size],
            "fixed_input_size": "img_size" in arguments[1],
            "interpolation": preprocessing.interpolation,
            "crop_mode": CROP_MODES[preprocessing.fit],
            "crop_pct": preprocessing.crop_fraction if preprocessing.fit == "crop" else 1.0,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "num_classes": len(metadata.classes),
        },
    }


def _plain_model(network: Network, config: Settings, length: float) -> nn.Module:
    """Build the model as timm will, give it our weights, and check on random images that it gives our logits."""
    import timm

    model: Any = timm.create_model(config["architecture"], num_classes=config["num_classes"], **config["model_args"])
    weight, bias = network.head.folded()
    size = network.architecture.image_size
    probe = torch.randint(256, (2, 3, size, size), generator=torch.Generator().manual_seed(0))
    try:
        unexpected = model.load_state_dict(merged_weights(network.backbone.net), strict=False).unexpected_keys
        for layer in _classifiers(model):
            layer.load_state_dict({"weight": (weight / length).view_as(layer.weight), "bias": bias})
        with exact_float32(network):
            ours: Tensor = network.features(probe) @ weight.T / length
            is_equal = (model.eval()(network.normalised(probe)) - bias - ours).abs().max() <= 1e-2 * ours.abs().max()
    except (AttributeError, RuntimeError):
        is_equal = False
    if not is_equal or unexpected:
        raise UserError(f"timm's {config['architecture']} does not give this model's logits. Use --format onnx or pt2.")
    return model


def _classifiers(model: Any) -> list[Any]:
    """Return the model's last layer. A distilled model has two, and averages them."""
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]
