"""Linking a recipe's stages: resolving each stage's parent, teacher, head and start in the learning-rate schedule."""

from pathlib import Path

from longtail.common.errors import UserError, suggest
from longtail.trainer.config.recipe.stages import ActionStage, Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.config.settings.images import Augment
from longtail.trainer.config.settings.schema import Config, OptimizerSettings, Schedule, StageConfig
from longtail.trainer.data.user_augmentation import Augmentation
from longtail.trainer.model.heads import Head
from longtail.trainer.model.structures import Structure
from longtail.trainer.objective.distillation import Distillation
from longtail.trainer.objective.losses import Loss
from longtail.trainer.objective.mixing import Mixing
from longtail.trainer.objective.tasks import Task
from longtail.trainer.optim.callbacks import Callback
from longtail.trainer.plan.samplers import Sampler
from longtail.trainer.posthoc.action import Action

ACTION_KEYS = {"name", "action", "start", "head"}


def link_stages(config: Config) -> list[Stage]:
    stages: dict[str, Stage] = {}
    for written in config.stages:
        if written.name in stages:
            raise UserError(f"Two stages are named '{written.name}'.")
        stages[written.name] = _stage(config, written, stages)
    ordered = list(stages.values())
    _choose_heads(config, ordered)

    # If the teacher is a finished run, drop the stages that would have trained a teacher. RNG stream 0, which those
    # stages would have used, stays reserved, so that the student gets the same random numbers either way.
    has_outside_teacher = any(isinstance(stage, TrainingStage) and isinstance(stage.teacher, Path) for stage in ordered)
    if has_outside_teacher:
        needed = {ordered[-1].name}
        for stage in reversed(ordered):
            needed |= {other.name for other in stage.needs if stage.name in needed}
        ordered = [stage for stage in ordered if stage.name in needed]
    next_stream = int(has_outside_teacher)
    for stage in ordered:
        stage.stream = stage.parent.stream if stage.parent else next_stream
        if stage.parent is None:
            next_stream += 1
    for stage in reversed(ordered):
        if isinstance(stage, TrainingStage) and stage.continues and isinstance(stage.parent, TrainingStage):
            stage.parent.clock_length = stage.clock_length
    return ordered


def _stage(config: Config, written: StageConfig, earlier: dict[str, Stage]) -> Stage:
    where = f"stages.{written.name}"
    if written.start == "previous":
        parent = next(reversed(earlier.values()), None)
    else:
        parent = None if written.start == "scratch" else _named(written.start, earlier, f"{where}.start")
    task = build_component(Task, written.task, f"{where}.task")
    common: Settings = {
        "name": written.name,
        "parent": parent,
        "epochs_before": parent.epochs_before + parent.epochs if parent else 0,
        "head": build_component(Head, written.head or {"name": "linear"}, f"{where}.head"),
        "new_head": parent is None or written.head is not None or task != parent.task,
        "task": task,
        "image_size": None if written.image_size == config.image_size else written.image_size,
    }
    if not written.action:
        return _training_stage(config, written, earlier, common)
    if extra := written.model_dump(exclude_defaults=True).keys() - ACTION_KEYS:
        raise UserError(f"{where} is an action and does not train, so it takes no '{min(extra)}'.")
    start = Path(config.start) if config.start and parent is None else None
    return ActionStage(**common, action=build_component(Action, written.action, f"{where}.action"), start=start)


def _training_stage(config: Config, written: StageConfig, earlier: dict[str, Stage], common: Settings) -> TrainingStage:
    where, parent = f"stages.{written.name}", common["parent"]
    lr, schedule, optimizer, clock_start = written.lr or config.lr, config.schedule, config.optimizer, 0
    if written.continues:
        if not isinstance(parent, TrainingStage):
            raise UserError(f"{where} continues an optimiser, but does not start from a stage that trains.")
        if own := next((key for key in ("lr", "schedule", "optimizer", "head") if getattr(written, key)), None):
            raise UserError(f"{where} continues '{parent.name}', so it has no '{own}' of its own. Set it there.")
        if written.freeze != parent.freeze:
            raise UserError(f"{where} continues the optimiser of '{parent.name}', so it must freeze the same.")
        lr, schedule, optimizer = parent.lr, parent.schedule, parent.optimizer
        clock_start = parent.clock_start + parent.epochs

    distill = build_component(Distillation, written.distill, f"{where}.distill") if written.distill else None
    teacher: Stage | Path | None = None
    if distill:
        is_outside = Path(distill.teacher).is_absolute()
        teacher = Path(distill.teacher) if is_outside else _named(distill.teacher, earlier, f"{where}.distill.teacher")
    augment = config.augment.model_dump() | written.augment
    further = [validated(Augment, augment | view, f"{where}.views.{at}") for at, view in enumerate(written.views)]
    is_same_kind = written.optimizer.get("kind", optimizer.kind) == optimizer.kind
    inherited = optimizer.model_dump(exclude=None if is_same_kind else {"options"})
    epochs, changes = written.epochs or 0, written.augmentation
    return TrainingStage(
        **common,
        epochs=epochs,
        continues=written.continues,
        clock_start=clock_start,
        clock_length=clock_start + epochs,
        freeze=written.freeze,
        update_bn=written.update_bn,
        cache_features=written.cache_features,
        drop_patches=written.drop_patches,
        epoch_images=config.epoch_images,
        sampler=build_component(Sampler, written.sampler, f"{where}.sampler"),
        generated=_named(written.generated, earlier, f"{where}.generated") if written.generated else None,
        mixing=build_component(Mixing, written.mixing, f"{where}.mixing"),
        loss=build_component(Loss, written.loss, f"{where}.loss"),
        distill=distill,
        teacher=teacher,
        lr=lr,
        schedule=validated(Schedule, schedule.model_dump() | written.schedule, f"{where}.schedule"),
        optimizer=validated(OptimizerSettings, inherited | written.optimizer, f"{where}.optimizer"),
        views=[validated(Augment, augment, f"{where}.augment"), *further],
        augmentation=build_component(Augmentation, changes, f"{where}.augmentation") if changes else None,
        callback=build_component(Callback, written.callback, f"{where}.callback") if written.callback else None,
    )


def _named(name: str, earlier: dict[str, Stage], where: str) -> Stage:
    if name not in earlier:
        raise UserError(f"{where}: no earlier stage is named '{name}'. {suggest(name, earlier)}")
    return earlier[name]


def _choose_heads(config: Config, stages: list[Stage]) -> None:
    """Choose a head wherever the recipe names none: the head that the network or the loss needs.

    A stage that keeps its parent's head passes its requirement back to the stage that creates that head.
    """
    chosen_by_user = {written.name for written in config.stages if written.head}
    for_network = build_component(Structure, config.network, "network").needs_head
    for stage in stages:
        owner = stage
        while not owner.new_head and owner.parent:
            owner = owner.parent
        needed = (stage.needs_head if isinstance(stage, TrainingStage) else None) or for_network
        if needed and owner.name not in chosen_by_user:
            owner.head = build_component(Head, {"name": needed}, "head")
    for stage in stages:
        if not stage.new_head and stage.parent:
            stage.head = stage.parent.head
