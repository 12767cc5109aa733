"""Using a trained model with a data set whose classes were renamed, merged or removed after the training."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.text import some
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.model.heads import Classifier, Output
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network

DROPPED = -1


class MappedHead(Classifier):
    """Wraps a head, and gives each new class the summed probability of the old outputs that map to it.

    Args:
        targets: The new class of each old output, or DROPPED. Every new class needs at least one output.
        temperature: The temperature at which the probabilities are summed.
    """

    sources: Tensor
    targets: Tensor

    def __init__(self, head: Classifier, targets: np.ndarray, temperature: float) -> None:
        super().__init__()
        self.head, self.reads_map, self.temperature = head, head.reads_map, temperature
        self.classes = int(targets.max()) + 1
        self.register_buffer("sources", torch.from_numpy(np.flatnonzero(targets != DROPPED)), persistent=False)
        self.register_buffer("targets", torch.from_numpy(targets[targets != DROPPED]), persistent=False)

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        output: Output = self.head(features, feature_map)
        return output._replace(logits=self._merge(output.logits), heads=self._merge(output.heads))

    def _merge(self, logits: Tensor) -> Tensor:
        """Compute log-sum-exp within each new class. Subtracting the class's largest logit prevents overflow."""
        logits = logits[..., self.sources]
        index, zeros = self.targets.expand_as(logits), logits.new_zeros(*logits.shape[:-1], self.classes)
        largest = zeros.scatter_reduce(-1, index, logits, "amax", include_self=False)
        sums = zeros.scatter_add(-1, index, ((logits - largest.gather(-1, index)) / self.temperature).exp())
        return largest + self.temperature * sums.log()


def current_class_names(metadata: ModelMetadata, manifest: Manifest) -> list[str]:
    """Return the name that each of the model's classes has in the data set now. Merged classes share a name."""
    names, in_use = manifest.class_map(metadata.classes, metadata.class_decisions), set(manifest.classes)
    # A removed class keeps its old name. If another class now has that name, "(removed)" is appended.
    if_removed = [f"{name} (removed)" if name in in_use else name for name in metadata.classes]
    return [old if new is None else new for new, old in zip(names, if_removed, strict=True)]


def check_teacher_classes(teacher: Path, metadata: ModelMetadata, names: Sequence[str], classes: Sequence[str]) -> None:
    """Raise a UserError unless the teacher was trained on all of `classes`.

    `names` are the teacher's own classes, under the names that they have in the data set now.
    """
    known = set(compress(names, metadata.checklist or metadata.train_counts))
    if lacking := [f"'{name}'" for name in classes if name not in known]:
        raise UserError(
            f"the teacher {teacher} was trained on other classes than this set's. It lacks {some(lacking)}."
        )


def map_outputs(network: Network, metadata: ModelMetadata, names: Sequence[str], classes: Sequence[str]) -> None:
    """Change the network in place so that its outputs are exactly `classes`. It must have been trained on them all.

    `names` gives the current name of each of the model's classes, as returned by `current_class_names`.
    """
    positions, counts = {name: at for at, name in enumerate(classes)}, metadata.train_counts
    targets = np.array([positions.get(names[at], DROPPED) if counts[at] else DROPPED for at in metadata.output_ids])
    if not np.array_equal(targets, np.arange(len(targets))):
        network.head = MappedHead(network.head, targets, metadata.temperature).to(network.gain.device)
        network.architecture = network.architecture.model_copy(update={"outputs": len(classes)})


def merge_values(values: Sequence[float], names: Sequence[str]) -> list:
    """Sum the values of the classes that share a name. The sums are ordered by each name's first appearance."""
    sums: dict[str, float] = {}
    for name, value in zip(names, values, strict=True):
        sums[name] = sums.get(name, 0) + value
    return list(sums.values())


def rename_classes(network: Network, metadata: ModelMetadata, names: Sequence[str]) -> ModelMetadata:
    """Rename the model's classes to `names`, and return its new metadata.

    Classes that get the same name are merged, which changes the head of `network` in place.
    """
    classes = list(dict.fromkeys(names))
    if len(classes) == len(names):
        return metadata.model_copy(update={"classes": classes})
    counts = merge_values(metadata.train_counts, names)
    map_outputs(network, metadata, names, [name for name, count in zip(classes, counts, strict=True) if count])
    taxonomy = metadata.taxonomy
    if taxonomy:  # In the taxonomy, a merged class takes the place of the old class that had the most training images.
        largest = {names[at]: at for at in np.argsort(metadata.train_counts, kind="stable")}
        taxonomy = taxonomy.of_classes([largest[name] for name in classes]).of_trained(counts)
    prior = merge_values(metadata.prior, names) if metadata.prior else None
    changes = {"classes": classes, "train_counts": counts, "prior": prior, "taxonomy": taxonomy}
    checklist = list(map(bool, merge_values(metadata.checklist, names))) if metadata.checklist else None
    return metadata.model_copy(update=changes | {"checklist": checklist, "architecture": network.architecture})
