"""A recipe from its first unfinished stage to its results."""

from contextlib import ExitStack, closing
from pathlib import Path

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.manager import CheckpointManager
from longtail.trainer.checkpoint.results_file import RESULTS, read_results
from longtail.trainer.checkpoint.resume import BEFORE_REFIT, Phase, RunState, next_steps, read_state
from longtail.trainer.checkpoint.run_dir import lock_run_dir
from longtail.trainer.checkpoint.stored_holdout import redrawn_with
from longtail.trainer.config.recipe.checks import check_division, check_zero, warnings
from longtail.trainer.config.recipe.linking import link_stages
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests
from longtail.trainer.engine.session import RunData, Session, scored_split
from longtail.trainer.engine.trainer import SharedEpochs
from longtail.trainer.evaluation.results import Refit, Results
from longtail.trainer.evaluation.scores import accuracies
from longtail.trainer.model.files import MODEL, load_model, read_metadata
from longtail.trainer.tracking.log import check_trackers
from longtail.trainer.workflow.choose_holdout import ChooseHoldout, run_set
from longtail.trainer.workflow.failures import explaining_failures
from longtail.trainer.workflow.final_model import save_final_model
from longtail.trainer.workflow.refit import refit
from longtail.trainer.workflow.stage_runner import StageRunner, stage_predictions
from longtail.trainer.workflow.starting_model import correct_at_start
from longtail.trainer.workflow.time_budget import within_time_limit
from longtail.trainer.workflow.write_results import run_results, write_results


def run_recipe(
    recipe: Recipe,
    shard_set: ShardSet,
    folder: Path,
    group: ProcessGroup,
    stop: StopRequests,
    shared: SharedEpochs | None = None,
    choose_holdout: ChooseHoldout | None = None,
) -> Results:
    """Start or continue the run in `folder`, and return its results. Asked to stop, it saves and raises `Stopped`."""
    check_division(recipe.config, recipe.stages, group.size)
    if group.zero_stage is not None:
        check_zero(recipe.stages)
    check_trackers(recipe.config)
    group.check(recipe.config)
    recipe = within_time_limit(recipe, shard_set, folder, group)
    with ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(lock_run_dir(folder, recipe, shard_set.manifest)))
        stop.files.append(folder / STOP)
        state = group.on_main(lambda: _state(folder, recipe.config, shard_set))
        if next_steps(state, recipe.config.refit):
            session = Session(recipe, shard_set, group, folder, stop)
            with closing(session.log), explaining_failures(recipe, group.size):
                try:
                    session.data = RunData(run_set(session, choose_holdout), recipe.config, group, folder)
                    _announce(session)
                    _complete(session, state, shared)
                except Stopped:
                    session.log.say("Stopped. The same command continues the run.")
                    raise
        return group.on_main(lambda: read_results(folder))


def is_finished(folder: Path, config: Config, shard_set: ShardSet) -> bool:
    """Whether the same command has nothing left to train, rebuild or score."""
    return not next_steps(_state(folder, config, shard_set), config.refit)


def _state(folder: Path, config: Config, shard_set: ShardSet) -> RunState:
    ends = CheckpointManager(folder, [stage.name for stage in link_stages(config)]).ends()
    return read_state(folder, shard_set.manifest, scored_split(config, shard_set), config, ends)


def _complete(session: Session, state: RunState, shared: SharedEpochs | None) -> None:
    config, group, folder, last = session.config, session.group, session.folder, session.recipe.stages[-1]
    steps, runner = next_steps(state, config.refit), StageRunner(session, shared)
    first_model = folder / (BEFORE_REFIT if config.refit and state.model != "first" else MODEL)
    trains = Phase.TRAIN in steps or Phase.REFIT in steps
    if not trains and Phase.SAVE_MODEL not in steps:
        session.log.say("The results are incomplete, or for other images or groups, so the model is scored again.")
    if Phase.TRAIN in steps:  # any results would be another model's
        group.on_main(lambda: (folder / RESULTS).unlink(missing_ok=True))
    if Phase.TRAIN in steps or Phase.SCORE_STAGES in steps:
        runner.run_all()
    if Phase.SAVE_MODEL in steps:
        network, predictions = runner.last_network(), runner.predictions.get(last.name)
        save_final_model(session, network, first_model)
    else:
        network, predictions = group.place(load_model(first_model)[0], config), None
    fit = group.on_main(lambda: read_metadata(first_model).val_fit)
    if fit or config.taxonomy or not predictions:  # the stage's own scores are without either
        predictions = stage_predictions(session, last, network, session.scored_split, fit, session.recipe.taxonomy)
    about_refit = None
    if config.refit:
        on_val = predictions if session.scored_split == "val" else stage_predictions(session, last, network, "val")
        refitted = refit(session, first_model, trains=Phase.REFIT in steps)
        images = len(session.data.train) + len(session.data.shard_set.split("val"))
        about_refit = Refit(images=images, scored=refitted is not None, holdout=accuracies(on_val, config.groups))
        predictions = refitted or predictions
    at_start = correct_at_start(session, predictions.selection)

    def finish() -> None:
        results = run_results(session, network, predictions, about_refit, at_start, was_trained=trains)
        write_results(folder, results, predictions, session.data.shard_set.split(session.scored_split))
        session.log.finished(results)
        session.checkpoints.remove_mid_stage_checkpoints()

    group.on_main(finish)


def _announce(session: Session) -> None:
    group, config, say = session.group, session.config, session.log.say
    stages = ", ".join(
        f"{stage.name} ({stage.epochs})" if stage.epochs else stage.name for stage in session.recipe.stages
    )
    say(
        f"{config.recipe} with preset {config.preset}: {config.model} at {config.image_size} px on "
        f"{len(session.data.train):,} images of {len(session.data.counts):,} classes. Stages (epochs): {stages}."
    )
    say(
        f"Batch {config.batch_size} over {group.size} {group.device.type} process(es), "
        f"{group.backend}, {group.precision(config)}."
    )
    if backbone := redrawn_with(session.data.shard_set):
        say(
            f"Val is {len(session.data.shard_set.split('val')):,} images, drawn again from train and val so that "
            f"photos which {backbone} finds alike stay on one side. redraw_holdout=false keeps the set's."
        )
    for warning in warnings(session.recipe.stages, session.data.counts):
        say(f"warning: {warning}")
    if session.scored_split == "train":
        say("warning: The set has no val or test split, so the model will have no score.")
