"""Reading a timm or OpenCLIP model repository: `model=hf-hub:NAME`, or `model=local-dir:FOLDER`.

A repository is translated into one of timm's architectures and a file of weights when the recipe is resolved. A trained
model therefore loads without the repository.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.common.files import read_json
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.backbones import input_settings
from longtail.trainer.model.hub import fetch_first

HUB, FOLDER = "hf-hub:", "local-dir:"
TIMM_CONFIG, OPEN_CLIP_CONFIG = "config.json", "open_clip_config.json"
OPEN_CLIP_WEIGHTS = ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"]
TIMM_WEIGHTS = ["model.safetensors", OPEN_CLIP_WEIGHTS[0], "pytorch_model.bin", OPEN_CLIP_WEIGHTS[1]]
CROP_MODES = {"shortest": "center", "longest": "border", "squash": "squash"}  # OpenCLIP's `resize_mode` in timm's words
# The settings of OpenCLIP's own vision transformer that we translate, with OpenCLIP's defaults.
OPEN_CLIP_VIT = {"image_size": 224, "patch_size": 16, "width": 768, "layers": 12, "head_width": 64, "mlp_ratio": 4.0}


@dataclass(frozen=True)
class Repository:
    """What a repository's configuration says.

    Attributes:
        location: The value of `model` that named it.
        architecture: timm's name for its image network.
        options: The keyword arguments with which timm builds that network.
        settings: The image size and preprocessing that the network was trained with.
        weight_files: The names that its file of weights may have, in order of preference.
    """

    location: str
    architecture: str
    options: Settings
    settings: Settings
    weight_files: list[str]

    def translated(self, settings: Settings) -> Settings:
        """Return a recipe's settings with the repository replaced by its architecture, and by its weights if wanted."""
        options = self.options | settings.get("model_options", {})
        settings = settings | {"model": f"timm/{self.architecture}", "model_options": options}
        if settings.get("pretrained") is True:
            settings["pretrained"] = str(_file(self.location, self.weight_files, "the weights").resolve())
        return settings


def is_repository(model: object) -> bool:
    return isinstance(model, str) and model.startswith((HUB, FOLDER))


def read_repository(location: str) -> Repository:
    """Read a repository's configuration. Its weights are not fetched yet."""
    config: Any = read_json(_file(location, [TIMM_CONFIG, OPEN_CLIP_CONFIG], "the configuration"))
    try:
        if "architecture" in config:
            return _from_timm(location, config)
        if "model_cfg" not in config:  # Many OpenCLIP repositories also have a config.json, for Transformers.
            config = read_json(_file(location, [OPEN_CLIP_CONFIG], "the OpenCLIP configuration"))
        return _from_open_clip(location, config["model_cfg"], config.get("preprocess_cfg", {}))
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The configuration of {location} is neither timm's nor OpenCLIP's: {error!r}.") from None


def _file(location: str, names: list[str], what: str) -> Path:
    if location.startswith(HUB):
        return fetch_first(location.removeprefix(HUB), names, f"{what} of {location}")
    folder = Path(location.removeprefix(FOLDER))
    if found := next((folder / name for name in names if (folder / name).is_file()), None):
        return found
    raise UserError(f"{folder} has no {' or '.join(names)}, so it is not a timm or OpenCLIP model's folder.")


def _from_timm(location: str, config: Settings) -> Repository:
    trained = config.get("pretrained_cfg", config)  # Older repositories keep these keys at the top level.
    # The run chooses the image size and builds its own head.
    options = {
        key: value for key, value in config.get("model_args", {}).items() if key not in ("img_size", "num_classes")
    }
    return Repository(location, config["architecture"], options, input_settings(trained), TIMM_WEIGHTS)


def _from_open_clip(location: str, model: Settings, preprocessing: Settings) -> Repository:
    from timm.data.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

    vision = OPEN_CLIP_VIT | model["vision_cfg"]
    trained = {
        "input_size": [3, vision["image_size"], vision["image_size"]],
        "crop_mode": CROP_MODES[preprocessing.get("resize_mode", "shortest")],
        "crop_pct": 1,
        "interpolation": preprocessing.get("interpolation", "bicubic"),
        "mean": preprocessing.get("mean", OPENAI_CLIP_MEAN),
        "std": preprocessing.get("std", OPENAI_CLIP_STD),
    }
    if architecture := vision.get("timm_model_name"):
        pooling = vision.get("timm_pool", "avg")
        unknown = [f"timm_pool={pooling}"] if pooling in ("abs_attn", "rot_attn") else []
        options = {"global_pool": pooling} if pooling else {}
    else:
        # `patch_dropout` applies only in OpenCLIP's own training.
        unknown = [f"{key}={vision[key]}" for key in sorted(vision.keys() - {*OPEN_CLIP_VIT, "patch_dropout"})]
        unknown += ["a ResNet"] if isinstance(vision["layers"], list) else []
        architecture = f"vit_base_patch16_clip_{'quickgelu_' if model.get('quick_gelu') else ''}224"
        options = {
            "patch_size": vision["patch_size"],
            "embed_dim": vision["width"],
            "depth": vision["layers"],
            "num_heads": vision["width"] // vision["head_width"],
            "mlp_ratio": vision["mlp_ratio"],
        }
    if unknown:
        raise UserError(
            f"The image network of {location} uses {', '.join(unknown)}, which longtail cannot translate for timm. "
            "Give timm's version of the model as model=timm/NAME, or build it in a function: model=FILE.py:NAME."
        )
    return Repository(location, architecture, options, input_settings(trained), OPEN_CLIP_WEIGHTS)
