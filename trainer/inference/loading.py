"""A stored model, made ready for inference."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.machine import usable_cores
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.checkpoint.identity import IDENTITY, read_identity
from longtail.trainer.data.loader import MAX_WORKERS, Loader
from longtail.trainer.model.files import MODEL, StoredModel, model_file, read_model
from longtail.trainer.model.network import Network

BATCH_SIZE = 64


def open_model(run: Path) -> StoredModel:
    """A recorded prior that may be a guess is checked against the run's recipe, if the model is still in its folder."""
    stored, file = read_model(run), model_file(run)
    if stored.metadata.prior_is_checked or file.name != MODEL or not file.with_name(IDENTITY).is_file():
        return stored
    counts = np.array(stored.metadata.train_counts)
    checked: dict[str, object] = {"prior": None, "prior_is_checked": True}
    with suppress(UserError):  # such as for a loss of the user's own
        identity = read_identity(file.parent)
        checked["trained_splits"] = list(identity.training_images.values())
        if identity.stages()[-1].prior(counts[counts > 0]) is not None:
            del checked["prior"]
    return stored._replace(metadata=stored.metadata.model_copy(update=checked))


def placed(stored: StoredModel, device: torch.device) -> Network:
    return stored.network().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def loader_for(network: Network, images: ImageStore, device: torch.device) -> Loader:
    workers = min(MAX_WORKERS, usable_cores()) if device.type == "cuda" else 0
    return Loader(images, network.architecture.image_size, network.architecture.preprocessing, device, workers)
