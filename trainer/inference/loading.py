"""Loading a stored model for inference."""

from pathlib import Path

import torch

from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.data.loader import MAX_WORKERS, Loader
from longtail.trainer.inference.migrations import migrated_model
from longtail.trainer.model.files import StoredModel, model_file, read_model
from longtail.trainer.model.network import Network

BATCH_SIZE = 64


def open_model(run: Path) -> StoredModel:
    """Read a model for inference. If it is a checkpoint, print which step it is from."""
    stored = migrated_model(read_model(run), model_file(run))
    if position := stored.metadata.checkpoint:
        say(f"{run} gives the weights at {position}. Only a run's final model is calibrated.")
    return stored


def placed(stored: StoredModel, device: torch.device) -> Network:
    return stored.network().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def loader_for(network: Network, images: ImageStore, device: torch.device) -> Loader:
    workers = min(MAX_WORKERS, usable_cores()) if device.type == "cuda" else 0
    return Loader(images, network.architecture.image_size, network.architecture.preprocessing, device, workers)
