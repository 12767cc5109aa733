"""Finding a network's weights in a file that other training code has saved. No code in the file is ever run."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.text import quoted, some
from longtail.trainer.model.files import Tensors

# Where a checkpoint keeps its weights, in order of preference: the moving average, the best epoch, the latest epoch.
ENTRIES = ("state_dict_ema", "model_ema", "state_dict_best", "state_dict", "model")
MOMENTUM_COPY = "encoder_k."  # MoCo and PaCo keep this second network only to compute their targets.
_scalar = np.float64().__reduce__()[0]
# Checkpoints often hold their options, and scores as NumPy scalars. NumPy 1 stored those under another module's name.
HARMLESS: list[Any] = [
    argparse.Namespace,
    _scalar,
    (_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
]


def network_weights(file: Path, names: Set[str]) -> Tensors:
    """Return the tensors of the network whose `state_dict` has these `names`, without any wrapper's prefix.

    If the names are found nowhere, all tensors are returned, since timm may still be able to translate them.
    """
    saved = _read(file)
    saved = next((saved[entry] for entry in ENTRIES if isinstance(saved.get(entry), Mapping)), saved)
    weights = {name: value for name, value in _flattened(saved) if MOMENTUM_COPY not in name}
    if not weights:
        raise UserError(f"{file} holds no weights.")
    if "layers.0.0.conv1.weight" in names:  # Our CIFAR ResNets call `layers.0` what the papers' code calls `layer1`.
        weights = {re.sub(r"\blayer([123])\.", _numbered_from_zero, name): value for name, value in weights.items()}
    return _unwrapped(weights, names, file)


def _numbered_from_zero(match: re.Match[str]) -> str:
    return f"layers.{int(match[1]) - 1}."


def _read(file: Path) -> Mapping[str, Any]:
    """Read a safetensors or pickle file. The content decides, since the Hugging Face cache has no file extensions."""
    with file.open("rb") as opened:
        is_safetensors = opened.read(9).endswith(b"{")
    try:
        with torch.serialization.safe_globals(HARMLESS):
            saved = safetensors.torch.load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # each reader raises its own types
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{file} holds a pickled {found[1]}, and loading that could run any code. If you trust the file, load "
                "it in the program that wrote it, and save only the network's state_dict."
            ) from None
        raise UserError(f"{file} is not a file of weights: {str(error).strip().partition(chr(10))[0][:200]}") from None
    return saved if isinstance(saved, Mapping) else {}


def _flattened(saved: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in nested dictionaries by its dotted name, without the prefixes of DDP and torch.compile."""
    for key, value in saved.items():
        name = prefix + str(key).removeprefix("module.").removeprefix("_orig_mod.")
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.")


def _unwrapped(weights: Tensors, names: Set[str], file: Path) -> Tensors:
    """Strip a wrapper's prefix, such as Lightning's `model.`, if most of the network's `names` are found under it."""
    found: Counter[str] = Counter()
    for key in weights:
        starts = [0, *(at + 1 for at, sign in enumerate(key) if sign == ".")]
        found.update(key[:start] for start in starts if key[start:] in names)
    prefixes = [prefix for prefix, count in found.items() if 2 * count > len(names)]
    if not prefixes or "" in prefixes:
        return weights
    if len(prefixes) > 1:
        raise UserError(
            f"{file} holds this network under each of the prefixes {some(map(quoted, prefixes))}. "
            "Save the tensors of one in a file of their own."
        )
    return {key.removeprefix(prefixes[0]): value for key, value in weights.items() if key.startswith(prefixes[0])}
