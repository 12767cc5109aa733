"""The network, teacher and objective that a stage starts with."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F

from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.engine.session import Session
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.model.heads import Classifier, CosineClassifier, Head, Linear, LinearClassifier
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.model.structures import Structure
from longtail.trainer.model.surgery import ClassFeatures, take_over_rows
from longtail.trainer.model.weights import head_misfit, initial_backbone
from longtail.trainer.objective.objective import Objective
from longtail.trainer.plan.seeds import Purpose, seed_torch


def starting_network(session: Session, stage: Stage) -> Network:
    """A parent's weights always come from its checkpoint, so a resumed run and an unbroken one take the same path."""
    config, group = session.config, session.group
    continues = isinstance(stage, TrainingStage) and stage.continues
    previous = session.checkpoints.read_end(stage.parent.name).network(not continues) if stage.parent else None
    if previous and not stage.new_head:
        return group.place(previous, config)
    seed_torch(session.random(stage, Purpose.BACKBONE), group.device)
    if previous:
        backbone, structure = previous.backbone, previous.architecture.network
    else:
        backbone, structure = initial_backbone(config, len(session.data.counts), session.stored_model)
        if notice := build_component(Structure, structure, "network").notice(backbone):
            session.log.say(notice)
    seed_torch(session.random(stage, Purpose.HEAD), group.device)
    outputs = len(stage.task.counts(session.data.counts))
    head = stage.head.build(backbone, outputs, previous.head if previous else None)
    bias = stage.loss.initial_bias(outputs) if isinstance(stage, TrainingStage) else None
    if bias is not None and hasattr(head, "bias") and not stage.head.keeps_previous_weights:
        head.get_parameter("bias").data.fill_(bias)
    network = _placed(session, backbone, structure, stage.head, head, outputs)
    if config.start and stage.takes_starting_head:
        _take_over_head(session, network, Path(config.start))
    return network


def pretrained_network(session: Session) -> Network:
    """The backbone as the first stage gets it, so that the two share cached features, under any head."""
    seed_torch(session.random(session.recipe.stages[0], Purpose.BACKBONE), session.group.device)
    backbone, structure = initial_backbone(session.config, len(session.data.counts), session.stored_model)
    linear = Linear(name="linear")
    return _placed(session, backbone, structure, linear, linear.build(backbone, 1, None), 1)


def _placed(
    session: Session, backbone: Backbone, structure: Settings, head: Head, built: Classifier, outputs: int
) -> Network:
    shape = session.config.model_dump(
        include={"model", "model_options", "layers", "norm", "image_size", "preprocessing"}
    )
    architecture = Architecture(**shape, network=structure, head=head.model_dump(mode="json"), outputs=outputs)
    return session.group.place(Network(architecture, backbone, built), session.config)


def teacher_network(session: Session, stage: TrainingStage) -> Network | None:
    if (teacher := stage.teacher) is None:
        return None
    stored = session.stored_model(teacher) if isinstance(teacher, Path) else session.checkpoints.read_end(teacher.name)
    return session.group.place(stored.network(), session.config).requires_grad_(False)


def build_objective(session: Session, stage: TrainingStage, network: Network, teacher: Network | None) -> Objective:
    device = session.group.device
    counts = torch.tensor(stage.task.counts(session.data.counts), dtype=torch.float32, device=device)
    loss = stage.loss.for_backbone(network.backbone).model_copy(
        deep=True
    )  # whatever it remembers is this stage's alone
    seed_torch(session.random(stage, Purpose.LOSS), device)
    state = loss.build(counts, network.backbone.width)
    state = None if state is None else state.to(device)
    summed, size = session.group.sum_on_device, stage.image_size or session.config.image_size
    taught = teacher.teach if teacher else None
    return Objective(counts, loss, stage.mixing, stage.task, stage.distill, taught, state, summed, size)


def _take_over_head(session: Session, network: Network, source: Path) -> None:
    stored, names, head, say = session.stored_model(source), session.data.class_names, network.head, session.log.say
    their_classes = session.data.shard_set.manifest.current_names(stored.metadata.classes)
    metadata, (settings, weights) = stored.metadata.model_copy(update={"classes": their_classes}), stored.trained_head()
    if metadata.output_classes == names and settings == network.architecture.head:
        head.load_state_dict(weights)
        say(f"Starting from {source}, with all its {len(names):,} classes.")
        return
    if not isinstance(head, LinearClassifier | CosineClassifier):
        raise head_misfit(source, network.architecture.head["name"])
    kept = set(metadata.trained_classes) & set(names)
    say(f"Starting from {source}: {len(kept):,} classes keep their weights, {len(names) - len(kept):,} are new.")

    @cache
    def class_features() -> ClassFeatures:
        features, labels = session.training_features(network), session.data.pool().labels
        lengths = torch.zeros(len(names), dtype=torch.float64)
        for rows, values in features.chunks():
            lengths.index_add_(0, torch.from_numpy(labels[rows]), values.norm(dim=1).double())
        lengths, directions = features.total(lengths), F.normalize(features.class_sums(labels, len(names)))
        return ClassFeatures(
            directions, lengths / torch.from_numpy(session.data.counts), float(lengths.sum()) / len(labels)
        )

    their_rows = {name: row for row, name in enumerate(metadata.output_classes) if name in kept}
    take_over_rows(head, names, stored.network().head, their_rows, class_features)
