"""Models and checkpoints on disk: safetensors, with a versioned, checksummed description as JSON in the header."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import write_atomically
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.settings.base import Settings, Strict

VERSION = 1
MODEL = "model.safetensors"
Tensors = dict[str, Tensor]


class DamagedFile(UserError):
    pass


class ModelMetadata(Strict):
    """What it takes to use a model's weights."""

    architecture: Architecture
    classes: list[str]
    train_counts: list[int]
    prior: list[float]  # the class distribution that its probabilities assume, by class id
    short_side: int  # what the training images were shrunk to when sharded

    @property
    def output_ids(self) -> np.ndarray:
        """The class id of each output. In training, a class without images has none."""
        every = self.architecture.outputs == len(self.classes)
        return np.arange(len(self.classes)) if every else np.flatnonzero(self.train_counts)

    @property
    def output_classes(self) -> list[str]:
        return [self.classes[label] for label in self.output_ids]


def write_tensors(path: Path, tensors: Tensors, description: Settings) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    header = {"version": VERSION, "checksum": _checksum(copies, description), "description": description}
    write_atomically(path, safetensors.torch.save(copies, {"longtail": json.dumps(header)}))


def read_tensors(path: Path) -> tuple[Tensors, Settings]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["longtail"])
            if header["version"] != VERSION:
                raise UserError(
                    f"{path} has model format {header['version']}; this longtail reads {VERSION}. Upgrade it."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dictionary)
        if _checksum(tensors, header["description"]) == header["checksum"]:
            return tensors, header["description"]
    except (safetensors.SafetensorError, KeyError, ValueError):
        pass
    raise DamagedFile(f"{path} is damaged, or was not written by longtail.")


def model_file(run: Path) -> Path:
    """The model of a finished run, or an exported one."""
    if run.is_file():
        return run
    if (run / MODEL).is_file():
        return run / MODEL
    if not run.exists():
        raise UserError(f"{run} does not exist. Give the folder of a finished run.")
    raise UserError(f"{run} has no {MODEL}. If the run is unfinished, its command continues it.")


def save_model(path: Path, network: Network, metadata: ModelMetadata) -> None:
    write_tensors(path, network.state_dict(), metadata.model_dump(mode="json"))


def read_metadata(run: Path) -> ModelMetadata:
    return _read_model(run)[1]


def load_model(run: Path) -> tuple[Network, ModelMetadata]:
    tensors, metadata = _read_model(run)
    return restore_network(metadata.architecture, tensors), metadata


def restore_network(architecture: Architecture, tensors: Tensors) -> Network:
    network = Network.untrained(architecture)
    network.load_state_dict(tensors)
    return network.eval()


def _read_model(run: Path) -> tuple[Tensors, ModelMetadata]:
    tensors, description = read_tensors(model_file(run))
    if "classes" not in description:
        raise UserError(f"{run} is a checkpoint, not a model. Give the run's folder.")
    return tensors, ModelMetadata.model_validate(description)


def _checksum(tensors: Tensors, description: Any) -> str:
    checksum = xxhash.xxh3_64(json.dumps(description).encode())
    for name in sorted(tensors):
        checksum.update(f"{name}{tuple(tensors[name].shape)}".encode())
        checksum.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
