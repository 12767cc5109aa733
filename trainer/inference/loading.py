"""Loading a stored model for inference."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.data.loader import MAX_WORKERS, Loader
from longtail.trainer.evaluation.ood import Familiarity, sampled_rows
from longtail.trainer.inference.exported_network import ExportedFlag, ExportedNetwork, is_export
from longtail.trainer.inference.migrations import migrated_model, misses_noise
from longtail.trainer.model.files import StoredModel, model_file, read_model
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network

BATCH_SIZE = 64
SAMPLED_AT_A_TIME = 8


def open_model(run: Path) -> StoredModel:
    """Read a model for inference. If it is a checkpoint, print which step it is from."""
    stored = migrated_model(read_model(run), model_file(run))
    if position := stored.metadata.checkpoint:
        say(f"{run} gives the weights at {position}. Only a run's final model is calibrated.")
    return stored


def placed(stored: StoredModel, device: torch.device) -> Network:
    return stored.network().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_to_predict(run: Path, device: torch.device) -> tuple[Network, ModelMetadata, Familiarity | None]:
    """Load a model or an export, with its out-of-distribution detector if it has one that works."""
    if is_export(run):
        export = ExportedNetwork(run, device)
        return export, export.metadata, ExportedFlag({}) if export.backbone.width else None
    stored = open_model(run)
    network, familiarity = placed(stored, device), Familiarity.stored_in(stored.extras)
    if familiarity and misses_noise(familiarity.to(device), network):
        familiarity = None
    return network, stored.metadata, familiarity


def sampled_centres(network: Network, images: ImageStore, count: int) -> tuple[np.ndarray, list[Tensor]]:
    """Sample `count` images evenly from all classes. Return their rows, and their centre crops in small batches."""
    rows = sampled_rows(images.labels, images.index["content"], count)
    requests = np.split(rows, range(SAMPLED_AT_A_TIME, len(rows), SAMPLED_AT_A_TIME))
    return rows, list(loader_for(network, images, torch.device("cpu")).centres(requests))


def loader_for(network: Network, images: ImageStore, device: torch.device) -> Loader:
    workers = min(MAX_WORKERS, usable_cores()) if device.type == "cuda" else 0
    return Loader(images, network.architecture.image_size, network.architecture.preprocessing, device, workers)
