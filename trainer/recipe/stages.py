"""Stages with everything they inherit filled in."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError, suggest
from longtail.trainer.actions.action import Action
from longtail.trainer.actions.head_actions import ACTIONS
from longtail.trainer.model.heads import HEADS, Head
from longtail.trainer.objective.distillation import DISTILLATIONS, Distillation
from longtail.trainer.objective.losses import Loss
from longtail.trainer.objective.mixing import MIXINGS, Mixing
from longtail.trainer.objective.registry import LOSSES
from longtail.trainer.objective.tasks import TASKS, Task
from longtail.trainer.plan.samplers import SAMPLERS, Sampler
from longtail.trainer.settings.base import validated
from longtail.trainer.settings.images import Augment
from longtail.trainer.settings.parts import build_part
from longtail.trainer.settings.schema import Config, Optimizer, Schedule, StageConfig

ACTION_KEYS = {"name", "action", "start", "head"}


@dataclass
class Stage:
    name: str
    action: Action | None
    parent: "Stage | None"  # whose weights it starts from; None for a new network
    stream: int
    epochs: int
    epochs_before: int  # along the lineage of its weights
    continues: bool
    clock_start: int  # the schedule's clock, which stages that continue one another share
    clock_length: int
    head: Head
    new_head: bool
    freeze: str
    update_bn: bool
    cache_features: bool
    task: Task
    sampler: Sampler
    generated: "Stage | None"
    mixing: Mixing
    loss: Loss
    distill: Distillation | None
    teacher: "Stage | Path | None"
    lr: float
    schedule: Schedule
    optimizer: Optimizer
    augment: Augment

    @property
    def keeps_backbone(self) -> bool:
        return self.action is not None or (self.freeze == "backbone" and not self.update_bn)

    def prior(self, counts: np.ndarray) -> np.ndarray:
        """The class distribution that the network's probabilities assume once this stage has run."""
        if self.action:
            prior = self.action.prior(self.parent.prior(counts) if self.parent else counts, counts)
        else:
            last = (self.clock_start + self.epochs) / self.clock_length
            shift = self.loss.prior_shift(counts)
            if self.distill and self.distill.balances:
                shift = 1 / counts
            prior = self.sampler.probabilities(counts, last) * shift
        return prior / prior.sum()


def resolve_stages(config: Config) -> list[Stage]:
    stages: dict[str, Stage] = {}
    for written in config.stages:
        if written.name in stages:
            raise UserError(f"Two stages are named '{written.name}'.")
        stages[written.name] = _resolve(config, written, stages)
    ordered = list(stages.values())
    _choose_heads(ordered, {written.name for written in config.stages if written.head})

    # A teacher from another run stands in for the stages that would have trained one, and for their stream.
    has_outside_teacher = any(isinstance(stage.teacher, Path) for stage in ordered)
    if has_outside_teacher:
        needed = {ordered[-1].name}
        for stage in reversed(ordered):
            if stage.name in needed:
                needed |= {
                    other.name for other in (stage.parent, stage.teacher, stage.generated) if isinstance(other, Stage)
                }
        ordered = [stage for stage in ordered if stage.name in needed]
    next_stream = int(has_outside_teacher)
    for stage in ordered:
        stage.stream = stage.parent.stream if stage.parent else next_stream
        next_stream += stage.parent is None
    for stage in reversed(ordered):
        if stage.continues and stage.parent:
            stage.parent.clock_length = stage.clock_length
    return ordered


def _resolve(config: Config, written: StageConfig, earlier: dict[str, Stage]) -> Stage:
    where = f"stages.{written.name}"

    def named(key: str, name: str) -> Stage:
        if name not in earlier:
            raise UserError(f"{where}.{key}: no earlier stage is named '{name}'. {suggest(name, earlier)}")
        return earlier[name]

    if written.action and (extra := written.model_dump(exclude_defaults=True).keys() - ACTION_KEYS):
        raise UserError(f"{where} is an action and does not train, so it takes no '{min(extra)}'.")
    if written.start == "previous":
        parent = next(reversed(earlier.values()), None)
    else:
        parent = None if written.start == "scratch" else named("start", written.start)

    lr, schedule, optimizer, clock_start = written.lr or config.lr, config.schedule, config.optimizer, 0
    if written.continues:
        if parent is None or parent.action:
            raise UserError(f"{where} continues an optimiser, but does not start from a stage that trains.")
        if own := next((key for key in ("lr", "schedule", "optimizer", "head") if getattr(written, key)), None):
            raise UserError(f"{where} continues '{parent.name}', so it has no '{own}' of its own. Set it there.")
        if written.freeze != parent.freeze:
            raise UserError(f"{where} continues the optimiser of '{parent.name}', so it must freeze the same.")
        lr, schedule, optimizer = parent.lr, parent.schedule, parent.optimizer
        clock_start = parent.clock_start + parent.epochs

    distill = build_part(Distillation, DISTILLATIONS, written.distill, f"{where}.distill") if written.distill else None
    teacher: Stage | Path | None = None
    if distill:
        teacher = (
            Path(distill.teacher) if Path(distill.teacher).is_absolute() else named("distill.teacher", distill.teacher)
        )
    task = build_part(Task, TASKS, written.task, f"{where}.task")
    epochs = written.epochs or 0
    return Stage(
        name=written.name,
        action=build_part(Action, ACTIONS, written.action, f"{where}.action") if written.action else None,
        parent=parent,
        stream=0,
        epochs=epochs,
        epochs_before=parent.epochs_before + parent.epochs if parent else 0,
        continues=written.continues,
        clock_start=clock_start,
        clock_length=clock_start + epochs,
        head=build_part(Head, HEADS, written.head or {"name": "linear"}, f"{where}.head"),
        new_head=parent is None or written.head is not None or task != parent.task,
        freeze=written.freeze,
        update_bn=written.update_bn,
        cache_features=written.cache_features,
        task=task,
        sampler=build_part(Sampler, SAMPLERS, written.sampler, f"{where}.sampler"),
        generated=named("generated", written.generated) if written.generated else None,
        mixing=build_part(Mixing, MIXINGS, written.mixing, f"{where}.mixing"),
        loss=build_part(Loss, LOSSES, written.loss, f"{where}.loss"),
        distill=distill,
        teacher=teacher,
        lr=lr,
        schedule=validated(Schedule, schedule.model_dump() | written.schedule, f"{where}.schedule"),
        optimizer=validated(Optimizer, optimizer.model_dump() | written.optimizer, f"{where}.optimizer"),
        augment=validated(Augment, config.augment.model_dump() | written.augment, f"{where}.augment"),
    )


def _choose_heads(stages: list[Stage], chosen_by_user: set[str]) -> None:
    """A head that the recipe leaves open is the one that a loss trained on it needs, however much later."""
    for stage in stages:
        owner = stage
        while not owner.new_head and owner.parent:
            owner = owner.parent
        if stage.loss.needs_head and owner.name not in chosen_by_user:
            owner.head = HEADS[stage.loss.needs_head](name=stage.loss.needs_head)
    for stage in stages:
        if not stage.new_head and stage.parent:
            stage.head = stage.parent.head
