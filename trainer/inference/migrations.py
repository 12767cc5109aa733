"""Adapting models from earlier releases for inference."""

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

    Those formats did not list the splits that the model was trained on. They also stored a guessed class prior for
    methods whose prior is not known exactly.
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
    """Drop the class means of classes with only one training image.

    Format 2 stored them, but such a mean is that image's features, and so leaks information about it.
    """
    counts = torch.tensor([count for count in train_counts if count])
    if len(counts) != len(familiarity.class_means):
        return familiarity
    return Familiarity(familiarity.state_dict() | {MEANS: familiarity.class_means[counts > 1]})


@torch.no_grad()
def misses_noise(familiarity: Familiarity, network: Network) -> bool:
    """Return whether the out-of-distribution detector fails to flag noise or blank frames.

    Only a detector from format 2 can fail, since it has no test on pixel statistics.
    """
    if familiarity.pixel_centre is not None:
        return False
    size = network.architecture.image_size
    probes = torch.randint(256, (8, 3, size, size), generator=torch.Generator().manual_seed(0))
    probes[4:] = probes[4:, :, :1, :1].clone()
    probes = probes.to(familiarity.class_means.device)
    return not familiarity(network(probes).features, probes).all()
