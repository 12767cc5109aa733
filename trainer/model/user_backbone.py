"""Wrapping a user's module as a backbone, and declaring which user code a saved model is allowed to run."""

import copy
import inspect
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings import user_code
from longtail.trainer.model.checksums import tensors_checksum


class UserBackbone(nn.Module):
    """Adds timm's `forward_features` and `forward_head` to a user's module.

    The module may return feature vectors, or a feature map, which is then average-pooled.
    """

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.name, build = user_code.short_name(name), user_code.find(name)
        try:
            inspect.signature(build).bind(**options)
        except TypeError as error:
            raise UserError(f"model={self.name} does not fit model_options={options}: {error}.") from None
        self.module = build(**options)
        if not isinstance(self.module, nn.Module):
            raise UserError(f"model={self.name} must return a torch.nn.Module, not {type(self.module).__name__}.")

    def forward_features(self, images: Tensor) -> Tensor:
        features = self.module(images)
        if not isinstance(features, Tensor) or features.ndim not in (2, 4):
            found = f"shape {tuple(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
            raise UserError(f"{self.name} must give images × width, or images × width × rows × columns, not {found}.")
        return features

    def forward_head(self, feature_map: Tensor, pre_logits: bool = True) -> Tensor:
        return feature_map.mean((2, 3)) if feature_map.ndim == 4 else feature_map


def add_module(module: nn.Module) -> str:
    """Register a module instance as a backbone, and return its name. Training works on a copy of it."""
    original = copy.deepcopy(module).cpu()
    kinds = dict.fromkeys(map(type, original.modules()))
    layers = re.sub(r"0x[0-9a-f]+", "", repr(original))  # strip memory addresses, which vary between runs
    contents = [layers, tensors_checksum(original.state_dict()), *map(user_code.source_of, kinds)]
    return user_code.add_object(lambda: copy.deepcopy(original), contents, type(module).__name__)


def allow_code(code: Iterable[user_code.Code]) -> None:
    """Allow saved models to run this user code when they are loaded: files, classes, functions or modules."""
    for item in [code] if isinstance(code, str | os.PathLike) else code:
        if isinstance(item, str | os.PathLike):
            user_code.run_file(Path(item))
        else:
            user_code.allow_stand_in(add_module(item) if isinstance(item, nn.Module) else user_code.add_object(item))
