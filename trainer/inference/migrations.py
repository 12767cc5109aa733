"""What inference does differently for the models of earlier releases."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.trainer.checkpoint.identity import IDENTITY, read_identity
from longtail.trainer.evaluation.ood import MEANS, Familiarity
from longtail.trainer.model.files import MODEL, StoredModel
from longtail.trainer.model.network import Network


def migrated_model(stored: StoredModel, file: Path) -> StoredModel:
    """Complete the metadata of a model of format 1 or 2 from its run's `run.json`, if that is beside the model.

    Those formats did not list the splits that trained the model, and guessed a prior for methods without an exact one.
    """
    if stored.metadata.prior_is_checked or file.name != MODEL or not file.with_name(IDENTITY).is_file():
        return stored
    counts = np.array(stored.metadata.train_counts)
    checked: dict[str, object] = {"prior": None, "prior_is_checked": True}
    with suppress(UserError):  # The recipe may name a loss that the user wrote, which cannot be loaded here.
        identity = read_identity(file.parent)
        checked["trained_splits"] = list(identity.training_images.values())
        if identity.stages()[-1].prior(counts[counts > 0]) is not None:
            del checked["prior"]
    return stored._replace(metadata=stored.metadata.model_copy(update=checked))


def without_single_images(familiarity: Familiarity, train_counts: list[int]) -> Familiarity:
    """Drop the means of classes with one training image. Format 2 has them, and they reveal that image."""
    counts = torch.tensor([count for count in train_counts if count])
    if len(counts) != len(familiarity.class_means):
        return familiarity
    return Familiarity(familiarity.state_dict() | {MEANS: familiarity.class_means[counts > 1]})


@torch.no_grad()
def misses_noise(familiarity: Familiarity, network: Network) -> bool:
    """Return whether a model of format 2, which has no pixel test, takes noise or blank frames for familiar images."""
    if familiarity.pixel_centre is not None:
        return False
    size = network.architecture.image_size
    probes = torch.randint(256, (8, 3, size, size), generator=torch.Generator().manual_seed(0))
    probes[4:] = probes[4:, :, :1, :1].clone()
    probes = probes.to(familiarity.class_means.device)
    return not familiarity(network(probes).features, probes).all()
