"""Building the network, the teacher and the objective that a stage starts with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from longtail.trainer.checkpoint.manager import CheckpointManager
from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.run_data import RunData
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.model.class_mapping import current_class_names, map_outputs
from longtail.trainer.model.files import StoredModel
from longtail.trainer.model.heads import Classifier, CosineClassifier, Head, Linear, LinearClassifier
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.model.structures import Structure
from longtail.trainer.model.surgery import ClassFeatures, take_over_rows
from longtail.trainer.model.weights import head_misfit, initial_backbone
from longtail.trainer.objective.objective import LabelSets, Objective
from longtail.trainer.plan.seeds import Purpose, generator, seed_torch


def stage_generator(seed: int, stage: Stage, purpose: Purpose, position: int = 0) -> np.random.Generator:
    """Return a generator that depends only on these arguments, so it is the same on all ranks and on resuming."""
    return generator(seed, stage.stream, stage.epochs_before, purpose, position)


@dataclass(frozen=True, kw_only=True)
class NetworkBuilder:
    """Builds a run's networks on this rank's device."""

    config: Config
    group: ProcessGroup
    data: RunData
    checkpoints: CheckpointManager
    read_model: Callable[[Path], StoredModel]
    training_features: Callable[[Network], FeatureTable]
    say: Callable[[str], None]

    def starting_network(self, stage: Stage) -> Network:
        """Return the network that `stage` begins with. Collective: call on all ranks.

        A parent stage's weights are always read from its checkpoint, so a resumed run and an uninterrupted one execute
        the same code.
        """
        config, counts = self.config, self.data.counts
        previous = None
        if stage.parent:
            continues = isinstance(stage, TrainingStage) and stage.continues
            previous = self.checkpoints.load_stage_end(stage.parent.name).network(averaged=not continues)
        if previous and not stage.new_head:
            return self.group.place(previous, config)

        self._seed(stage, Purpose.BACKBONE)
        if previous:
            backbone, structure = previous.backbone, previous.architecture.network
        else:
            backbone, structure = self._initial_backbone()
            if notice := build_component(Structure, structure, "network").notice(backbone):
                self.say(notice)

        self._seed(stage, Purpose.HEAD)
        outputs = len(stage.task.counts(counts))
        classifier = stage.head.build(backbone, outputs, previous.head if previous else None)
        bias = stage.loss.initial_bias(outputs) if isinstance(stage, TrainingStage) else None
        if bias is not None and hasattr(classifier, "bias") and not stage.head.keeps_previous_weights:
            classifier.get_parameter("bias").data.fill_(bias)
        network = self._assemble(backbone, structure, stage.head, classifier, outputs)
        if config.start and stage.takes_starting_head:
            self._load_starting_head(network, Path(config.start))
        return network

    def feature_extractor(self, first_stage: Stage) -> Network:
        """Return the first stage's backbone with a dummy head, to compute features that the stage can reuse."""
        self._seed(first_stage, Purpose.BACKBONE)
        backbone, structure = self._initial_backbone()
        linear = Linear(name="linear")
        return self._assemble(backbone, structure, linear, linear.build(backbone, 1, None), 1)

    def teacher(self, stage: TrainingStage) -> Network | None:
        """Return the frozen teacher of `stage`: another run's model, or an earlier stage's final network."""
        if (teacher := stage.teacher) is None:
            return None
        if isinstance(teacher, Path):
            stored = self.read_model(teacher)
            network, names = stored.network(), current_class_names(stored.metadata, self.data.shard_set.manifest)
            map_outputs(network, stored.metadata, names, self.data.class_names)
        else:
            network = self.checkpoints.load_stage_end(teacher.name).network()
        return self.group.place(network, self.config).requires_grad_(False)

    def _initial_backbone(self) -> tuple[Backbone, Settings]:
        with self.group.watchdog.long_work():  # This may download pretrained weights.
            return initial_backbone(self.config, len(self.data.counts), self.read_model)

    def _seed(self, stage: Stage, purpose: Purpose) -> None:
        seed_torch(stage_generator(self.config.seed, stage, purpose), self.group.device)

    def _assemble(
        self, backbone: Backbone, structure: Settings, head: Head, classifier: Classifier, outputs: int
    ) -> Network:
        shape = self.config.model_dump(
            include={"model", "model_options", "layers", "norm", "image_size", "preprocessing"}
        )
        architecture = Architecture(**shape, network=structure, head=head.model_dump(mode="json"), outputs=outputs)
        return self.group.place(Network(architecture, backbone, classifier), self.config)

    def _load_starting_head(self, network: Network, source: Path) -> None:
        """Copy the head of the `start=` model. Classes that are new to it are initialised from their mean features."""
        stored, names, head = self.read_model(source), self.data.class_names, network.head
        manifest = self.data.shard_set.manifest
        stored_classes = manifest.current_names(stored.metadata.classes, stored.metadata.class_decisions)
        metadata = stored.metadata.model_copy(update={"classes": stored_classes})
        settings, weights = stored.trained_head()
        if metadata.output_classes == names and settings == network.architecture.head:
            head.load_state_dict(weights)
            self.say(f"Starting from {source}, with all its {len(names):,} classes.")
            return
        if not isinstance(head, LinearClassifier | CosineClassifier):
            raise head_misfit(source, network.architecture.head["name"])
        kept = set(metadata.trained_classes) & set(names)
        new = len(names) - len(kept)
        self.say(f"Starting from {source}: {len(kept):,} classes keep their weights, {new:,} are new.")
        stored_rows = {name: row for row, name in enumerate(metadata.output_classes) if name in kept}
        take_over_rows(head, names, stored.network().head, stored_rows, cache(lambda: self._class_features(network)))

    def _class_features(self, network: Network) -> ClassFeatures:
        """Return the mean direction and the mean norm of the features of each class's training images."""
        exact = self.data.exact_rows
        features, labels = self.training_features(network).select(exact), self.data.pool().labels[exact]
        counts = np.bincount(labels)
        lengths = torch.zeros(len(counts), dtype=torch.float64)
        for rows, values in features.chunks():
            lengths.index_add_(0, torch.from_numpy(labels[rows]), values.norm(dim=1).double())
        lengths, directions = features.total(lengths), F.normalize(features.class_sums(labels, len(counts)))
        return ClassFeatures(directions, lengths / torch.from_numpy(counts), float(lengths.sum()) / len(labels))


def build_objective(
    stage: TrainingStage,
    network: Network,
    teacher: Network | None,
    class_counts: np.ndarray,
    config: Config,
    group: ProcessGroup,
    label_sets: LabelSets | None = None,
) -> Objective:
    counts = torch.tensor(stage.task.counts(class_counts), dtype=torch.float32, device=group.device)
    # The loss is copied so that its state does not carry over into other stages.
    loss = stage.loss.for_backbone(network.backbone).model_copy(deep=True)
    seed_torch(stage_generator(config.seed, stage, Purpose.LOSS), group.device)
    state = loss.build(counts, network.backbone.width)
    if state is not None:
        state = state.to(group.device)
    teach = teacher.teach if teacher else None
    image_size = stage.image_size or config.image_size
    return Objective(
        counts,
        loss,
        stage.mixing,
        stage.task,
        stage.distill,
        teach,
        state,
        group.sum_on_device,
        image_size,
        label_sets if stage.task.predicts_classes else None,
    )
