"""Checks that reject a contradictory recipe before any training starts."""

from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.text import quoted
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.config.recipe.stages import ActionStage, Stage, TrainingStage
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.config.settings.user_code import is_user_code, short_name
from longtail.trainer.model.backbones import check_backbone, inspect_backbone
from longtail.trainer.model.class_mapping import check_teacher_classes, current_class_names
from longtail.trainer.model.files import read_metadata
from longtail.trainer.model.heads import Cosine, Head, Linear
from longtail.trainer.model.network import BRANCHES
from longtail.trainer.model.structures import Structure
from longtail.trainer.model.weights import PLAIN, check_weights, head_misfit, source_model
from longtail.trainer.optim.optimizers import optimizer_component


def check_recipe(
    config: Config, stages: list[Stage], counts: np.ndarray, classes: list[str], manifest: Manifest
) -> None:
    if len(counts) < 2:
        raise UserError(f"Only the class '{classes[0]}' has training images. Training needs two classes or more.")
    if config.groups.tail_up_to >= config.groups.head_from:
        raise UserError("groups.tail_up_to must be below groups.head_from.")
    check_backbone(config.model, config.norm)
    check_weights(config)
    if config.model_options or any(stage.image_size for stage in stages):
        inspect_backbone(config).check_sizes({stage.image_size for stage in stages if stage.image_size})
    _check_network(config)
    if not stages[-1].task.predicts_classes:
        raise UserError(f"The last stage, '{stages[-1].name}', does not learn the classes. Add one that does.")
    if stages[-1].image_size:
        raise UserError(f"The last stage, '{stages[-1].name}', must train at the run's image_size, which is scored.")
    for stage in stages:
        try:
            if stage.new_head:
                stage.head.check(stage.parent.head if stage.parent and stage.parent.task == stage.task else None)
            if stage.head.needs_network not in (None, config.network["name"]):
                raise UserError(f"the {stage.head.name} head needs network={stage.head.needs_network}.")
            if isinstance(stage, ActionStage):
                stage.action.check(config, stage.head, stage.new_head)
                if stage.action.must_be_last and stage is not stages[-1]:
                    raise UserError(f"{stage.action.name} must be the last stage.")
            elif isinstance(stage, TrainingStage):
                _check_training(config, stage, counts)
                _check_teacher(stage, classes, manifest)
        except UserError as error:
            raise UserError(f"Stage '{stage.name}': {error}") from None
        if config.start and stage.takes_starting_head:
            _check_starting_head(Path(config.start), stage.head, classes, manifest)


def check_coarse_labels(stages: list[Stage], names: list[str]) -> None:
    """Refuse a recipe that would take an image's stand-in for its class, or would learn nothing from such images."""
    obstacles = []
    training = [stage for stage in stages if isinstance(stage, TrainingStage) and stage.task.predicts_classes]
    for stage in training:
        if not stage.loss.learns_from_coarse_labels():
            obstacles.append(f"the {short_name(stage.loss.name)} loss")
        if stage.distill:
            obstacles.append("distillation")
    actions = [stage.action for stage in stages if isinstance(stage, ActionStage)]
    obstacles += [f"the {short_name(action.name)} action" for action in actions if not action.allows_coarse_labels]
    if obstacles or not training:
        obstacle = obstacles[0] if obstacles else "a recipe without a training stage"
        raise UserError(
            f"The set has coarse labels, such as {quoted(names[0])}, and {obstacle} cannot learn from them. "
            "Use finetune or a cross-entropy recipe such as ce or balanced-softmax, "
            "or remove those classes with `shard --corrections`."
        )


def images_kept_together(stages: list[Stage]) -> int:
    """Return 2 if mixing pairs neighbouring images, else 1. A micro-batch's size must be a multiple of this."""
    mixings = [stage.mixing for stage in stages if isinstance(stage, TrainingStage)]
    return 2 if any(mixing.pairs_images and mixing.partner_sampler is None for mixing in mixings) else 1


def check_zero(stages: list[Stage]) -> None:
    """Check that DeepSpeed's ZeRO can run each stage's optimiser and callback."""
    for stage in (stage for stage in stages if isinstance(stage, TrainingStage)):
        if stage.optimizer.sam:
            raise UserError(
                f"Stage '{stage.name}': ZeRO steps as soon as it has a gradient, and optimizer.sam needs a second. "
                "Leave one of them out."
            )
        if stage.callback and stage.callback.changes_weights:
            raise UserError(
                f"Stage '{stage.name}': ZeRO would undo what {short_name(stage.callback.name)} does to the weights. "
                "If it leaves them alone, set changes_weights = False in its class."
            )
        if not optimizer_component(stage.optimizer).is_elementwise:
            raise UserError(
                f"Stage '{stage.name}': ZeRO hands the optimiser flat slices of the weights, which "
                f"{short_name(stage.optimizer.kind)} is not known to take. Leave ZeRO out, or use sgd or adamw."
            )


def check_division(config: Config, stages: list[Stage], processes: int) -> None:
    """Check that the global batch divides evenly into micro-batches on this many ranks."""
    together = images_kept_together(stages)
    pairs, unit = together > 1, processes * config.accumulate * together
    if config.batch_size % unit:
        below = config.batch_size // unit * unit
        sizes = " or ".join(f"batch_size={size}" for size in (below, below + unit) if size)
        raise UserError(
            f"batch_size={config.batch_size} cannot be shared by {processes} process(es) with accumulate="
            f"{config.accumulate}{', in the pairs that mixing needs' if pairs else ''}. Try {sizes}."
        )


def warnings(stages: list[Stage], counts: np.ndarray) -> list[str]:
    found = []
    for stage in (stage for stage in stages if isinstance(stage, TrainingStage)):
        resamples = not np.allclose(stage.sampler.probabilities(counts, 1), counts / counts.sum())
        by_teacher = stage.distill and stage.distill.balances
        by_loss = stage.loss.corrects_imbalance(counts) and not _together_at_most_balance(stage, counts)
        if (resamples or stage.mixing.balances) and (by_teacher or by_loss):
            first = f"{stage.sampler.name} sampler" if resamples else f"{stage.mixing.name} mixing"
            second = "teacher's target" if by_teacher else f"{stage.loss.name} loss"
            found.append(
                f"Stage '{stage.name}' corrects for the imbalance twice, with the {first} "
                f"and the {second}. That favours rare classes more than a balanced model would."
            )
    return found


def _together_at_most_balance(stage: TrainingStage, counts: np.ndarray) -> bool:
    """Return whether the sampler and the loss together stop short of favouring rare classes over common classes.

    For example, square-root sampling plus logit adjustment with tau=0.5 balances the classes exactly.
    """
    shift = None if stage.mixing.balances else stage.loss.prior_shift(counts)
    if shift is None:
        return False
    prior = shift * stage.sampler.probabilities(counts, 1)
    return bool(prior[counts.argmin()] <= prior[counts.argmax()] * (1 + 1e-6))


def _check_network(config: Config) -> None:
    structure = build_component(Structure, config.network, "network")
    structure.check(config)
    source = source_model(config.start, config.pretrained)
    if read_metadata(source).architecture.network == PLAIN if source else config.pretrained:
        structure.check_pretrained(config)


def _check_starting_head(source: Path, head: Head, classes: list[str], manifest: Manifest) -> None:
    metadata = read_metadata(source)
    if metadata.checklist:
        raise UserError(f"{source} was exported with --only, which overwrote the other classes' biases. Give its run.")
    names = manifest.current_names(metadata.classes, metadata.class_decisions)
    theirs = [names[label] for label in metadata.output_ids], metadata.trained_head or metadata.architecture.head
    if not isinstance(head, Linear | Cosine) and theirs != (classes, head.model_dump(mode="json")):
        raise head_misfit(source, head.name)


def _check_components(config: Config, stage: TrainingStage) -> None:
    """Check that the loss, the mixing and the distillation have what they need and are compatible."""
    loss, mixing = stage.loss, stage.mixing
    for kind, component in (("loss", loss), ("distillation", stage.distill)):
        if component and component.needs_head not in (None, stage.head.name):
            raise UserError(f"the {component.name} {kind} needs head={component.needs_head}, not {stage.head.name}.")
    if loss.needs_views not in (None, len(stage.views)):
        raise UserError(
            f"the {loss.name} loss takes {loss.needs_views} views of each image, not {len(stage.views)}: "
            "one from `augment`, and the others from the stage's `views`."
        )
    if len(mixing.view_mixes) not in (1, len(stage.views)):
        raise UserError(f"the {mixing.name} mixing takes {len(mixing.view_mixes)} views, not {len(stage.views)}.")
    if mixing.pairs_images and (loss.needs_views or 1) > 1 and not loss.takes_mixed_views:
        raise UserError(f"the {loss.name} loss needs whole views of one image, so it takes no mixing.")
    if mixing.place == BRANCHES and stage.distill:
        raise UserError(f"the {mixing.name} mixing gives a teacher no image to judge. Leave distill out.")
    if config.cuda_graphs and loss.follows_progress:
        raise UserError("cuda_graphs=true replays one step, so it cannot follow the progress as this method does.")
    if config.cuda_graphs and loss.needs_whole_batch and config.accumulate > 1:
        raise UserError(f"cuda_graphs=true cannot replay the two passes that accumulate takes with {loss.name}.")
    for own in (loss, mixing, stage.distill, stage.task) if config.cuda_graphs else ():
        if own and is_user_code(own.name) and not own.is_replayable:
            raise UserError(
                f"cuda_graphs=true replays one step's kernels, so the Python of {short_name(own.name)} "
                "would run once. If it reads no position and keeps no count, set is_replayable = True in its class."
            )
    mixing.check(config)
    if not optimizer_component(stage.optimizer).can_fuse and config.fused_optimizer is True:
        raise UserError(f"fused_optimizer=true is for sgd and adamw, not {short_name(stage.optimizer.kind)}.")


def _check_training(config: Config, stage: TrainingStage, counts: np.ndarray) -> None:
    if (length := stage.steps_per_epoch(counts, 1)) < config.batch_size:
        raise UserError(
            f"an epoch has {length} images, fewer than one batch of {config.batch_size}. "
            f"Set batch_size={1 << length.bit_length() - 1} or less."
        )
    _check_components(config, stage)
    stage.loss.check(counts)
    if stage.freeze == "all-but-adapters" and config.network["name"] == "plain":
        raise UserError("freeze=all-but-adapters needs a network that has adapters.")
    if stage.schedule.decay != "step" and stage.schedule.milestones:
        raise UserError(
            f"a {stage.schedule.decay} schedule has no milestones. Set schedule.decay=step, or schedule.milestones=[]."
        )
    if stage.cache_features and stage.image_size:
        raise UserError("cache_features computes the features at the run's image_size. Leave the stage's out.")
    if not stage.task.predicts_classes and (stage.loss.name != "ce" or stage.mixing.pairs_images or stage.distill):
        raise UserError(f"the {stage.task.name} task takes the ce loss, with no mixing or teacher.")
    if stage.generated and not (isinstance(stage.generated, ActionStage) and stage.generated.action.makes_images):
        raise UserError(f"'{stage.generated.name}' generates no images.")
    if stage.generated and not stage.sampler.draws_by_class:
        raise UserError(f"the {stage.sampler.name} sampler would never draw the generated images. Try class-balanced.")
    needs_images = stage.generated or stage.distill or stage.mixing.pairs_images or not stage.task.predicts_classes
    if stage.cache_features and stage.augmentation:
        raise UserError("cache_features trains on features of the plain images, so it takes no augmentation.")
    if stage.cache_features and (needs_images or len(stage.views) > 1 or not stage.keeps_backbone):
        raise UserError(
            "cache_features needs freeze=backbone and update_bn=false, and no mixing, teacher, views or new images."
        )


def _check_teacher(stage: TrainingStage, classes: list[str], manifest: Manifest) -> None:
    if stage.distill is None or stage.teacher is None:
        return
    if isinstance(stage.teacher, Path):
        metadata = read_metadata(stage.teacher)
        check_teacher_classes(stage.teacher, metadata, current_class_names(metadata, manifest), classes)
        head = metadata.architecture.head["name"]
    elif not stage.teacher.task.predicts_classes:
        raise UserError(f"the teacher '{stage.teacher.name}' does not learn the classes.")
    else:
        head = stage.teacher.head.name
    stage.distill.check(stage.loss, head)
