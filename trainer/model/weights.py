"""A new backbone's initial weights: random, or from timm's hub, a file of weights or an earlier run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.model.backbones import Backbone, build_backbone
from longtail.trainer.model.files import (
    StoredModel,
    is_saved_model,
    read_metadata,
    read_model,
    restore_network,
)
from longtail.trainer.model.foreign_weights import network_weights
from longtail.trainer.model.hub import fetch_weights
from longtail.trainer.model.layers import with_layers
from longtail.trainer.model.structures import Structure

PLAIN = {"name": "plain"}


def source_model(start: str | None, pretrained: object) -> Path | None:
    """The path of the longtail model that `start` or `pretrained` names, or None if neither names one."""
    if start:
        return Path(start)
    if isinstance(pretrained, str) and not Path(pretrained).exists():
        raise UserError(f"pretrained={pretrained} is not a file. Give true, false, a run or a file of weights.")
    return Path(pretrained) if isinstance(pretrained, str) and is_saved_model(Path(pretrained)) else None


def source_settings(source: Path, with_head: bool) -> Settings:
    """Return the settings that a new run inherits from `source`, the model that initialises it."""
    architecture = read_metadata(source).architecture
    kept = {"model", "model_options", "norm", "image_size", "preprocessing"}
    if fixes_layers(source, with_head):
        kept.add("layers")
    if architecture.network != PLAIN:
        kept.add("network")
    return architecture.model_dump(mode="json", include=kept)


def fixes_layers(source: Path, with_head: bool) -> bool:
    """Return whether a run that is initialised from the model `source` must use the same `layers` setting.

    It must if it reuses weights that take the pooled features as input, since `layers` changes their width.
    """
    network = read_metadata(source).architecture.network
    if with_head or user_code.is_user_code(network["name"]):
        return True
    return not build_component(Structure, network, "network").keeps_features


def check_weights(config: Config) -> None:
    if config.start and config.pretrained:
        raise UserError("Give start or pretrained, not both: each sets the backbone's weights.")
    if source := source_model(config.start, config.pretrained):
        theirs = read_metadata(source).architecture
        pairs: dict[str, tuple[object, object]] = {
            "model": (_family(theirs.model), _family(config.model)),
            "norm": (theirs.norm, config.norm),
            "network": (theirs.network, theirs.network if theirs.network == PLAIN else config.network),
        }
        if fixes_layers(source, with_head=bool(config.start)):
            pairs["layers"] = theirs.layers, config.layers
        for key, (stored, wanted) in pairs.items():
            if stored != wanted:
                raise UserError(f"{source} has {key}={stored}, so its weights do not fit {wanted}. Leave {key} out.")
    elif config.pretrained is True and not (config.model.startswith("timm/") or user_code.is_user_code(config.model)):
        raise UserError(
            f"{config.model} has no pretrained weights. Set pretrained=false, or try model=timm/resnet50.a1_in1k."
        )


def head_misfit(source: Path, head: str) -> UserError:
    return UserError(
        f"The head of {source} does not fit head={head} with these classes. "
        f"To take its backbone alone, give pretrained={source} in place of start."
    )


def initial_backbone(
    config: Config, classes: int, read: Callable[[Path], StoredModel] = read_model
) -> tuple[Backbone, Settings]:
    """Return the backbone of a new network, and the settings of its `Structure` (adapters, experts and so on)."""
    if source := source_model(config.start, config.pretrained):
        stored = read(source)
        architecture = stored.metadata.architecture.model_copy(update={"model_options": config.model_options})
        backbone = restore_network(architecture, stored.weights).backbone
        if architecture.image_size != config.image_size:
            _resize(backbone, config)
        if architecture.layers != config.layers:
            backbone = with_layers(Backbone(backbone.net, config.image_size), config.layers, config.image_size)
        if architecture.network != PLAIN:
            return backbone, architecture.network
    else:
        file = config.pretrained
        backbone = _from_file(config, Path(file)) if isinstance(file, str) else _from_hub(config)
        backbone = with_layers(backbone, config.layers, config.image_size)
    structure = build_component(Structure, config.network, "network").for_classes(classes)
    return structure.build(backbone), structure.model_dump(mode="json")


def _built(config: Config, **timm_options: Any) -> Backbone:
    return build_backbone(config.model, config.norm, config.image_size, **config.model_options, **timm_options)


def _from_hub(config: Config) -> Backbone:
    if not config.pretrained or user_code.is_user_code(config.model):
        return _built(config)
    overlay = {"file": str(fetch_weights(config.model)), "custom_load": False}
    return _built(config, pretrained=True, pretrained_cfg_overlay=overlay)


def _from_file(config: Config, file: Path) -> Backbone:
    backbone = _built(config)
    net = getattr(backbone.net, "module", backbone.net)
    weights = network_weights(file, net.state_dict().keys())
    # timm renames and resizes the tensors as it loads them, but does not report missing keys, so we collect them.
    if config.model.startswith("timm/"):
        with _missing_keys() as reports:
            overlay = {"state_dict": weights, "custom_load": False}
            # timm discards the file's classifier only if it believes that the file has one.
            if f"{net.pretrained_cfg.get('classifier')}.weight" in weights or "visual.proj" in weights:
                overlay["num_classes"] = 1
            backbone = _built(config, pretrained=True, pretrained_cfg_overlay=overlay)
        missing = reports[-1]
    else:
        try:
            missing = net.load_state_dict(weights, strict=False).missing_keys
        except RuntimeError as error:
            raise UserError(f"{file} does not fit {config.model}: {' '.join(str(error).split()[5:])[:300]}") from None
    if missing:
        raise UserError(
            f"{file} leaves {len(missing)} of the {len(backbone.state_dict())} tensors of {config.model} unset, such "
            f"as {missing[0]}. Set model to the one that the file is for."
        )
    return backbone


@contextmanager
def _missing_keys() -> Iterator[list[list[str]]]:
    """Collect the keys that `load_state_dict` reports as missing, for the modules built inside this context."""
    reports: list[list[str]] = []

    def record(module: nn.Module, result: Any) -> None:
        reports.append(result.missing_keys)

    def watch(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        stack.enter_context(parent.register_load_state_dict_post_hook(record))

    with ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        yield reports


def _resize(backbone: Backbone, config: Config) -> None:
    """Adapt a trained backbone to `config.image_size`, by resampling a transformer's position embeddings.

    A convolutional network needs no change.
    """
    if getattr(backbone.net, "pretrained_cfg", {}).get("fixed_input_size"):
        if not hasattr(backbone.net, "set_input_size"):
            raise UserError(f"A trained {config.model} cannot change its image size. Leave image_size out.")
        backbone.net.set_input_size((config.image_size, config.image_size))


def _family(model: str) -> str:
    """Return the architecture's name, without timm's pretrained tag or the folder of a user's file."""
    return user_code.short_name(model) if user_code.is_user_code(model) else model.partition(".")[0]
