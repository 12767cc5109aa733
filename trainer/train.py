"""One run from top to bottom: prepare its folder, train its stages, save its model and write its results."""

from contextlib import closing
from pathlib import Path

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.manager import CheckpointManager
from longtail.trainer.checkpoint.results_file import RESULTS, read_results
from longtail.trainer.checkpoint.resume import BEFORE_REFIT, Phase, RunState, next_steps, read_state
from longtail.trainer.checkpoint.run_dir import has_begun
from longtail.trainer.checkpoint.stored_holdout import redrawn_with
from longtail.trainer.config.recipe.checks import warnings
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests
from longtail.trainer.engine.run_data import RunData, scored_split
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.trainer import SharedEpochs
from longtail.trainer.evaluation.results import Refit, Results
from longtail.trainer.evaluation.scores import accuracies
from longtail.trainer.model.files import MODEL, load_model, read_metadata
from longtail.trainer.tracking.log import RunLog
from longtail.trainer.tracking.software import record_start
from longtail.trainer.workflow.choose_holdout import ChooseHoldout, split_for_run
from longtail.trainer.workflow.failures import explaining_failures, noting_failure
from longtail.trainer.workflow.final_model import save_final_model
from longtail.trainer.workflow.prepare import prepare_run
from longtail.trainer.workflow.refit import refit
from longtail.trainer.workflow.stage_runner import StageRunner
from longtail.trainer.workflow.starting_model import correct_at_start
from longtail.trainer.workflow.time_budget import fit_time_limit
from longtail.trainer.workflow.trained_images import check_held_out_images
from longtail.trainer.workflow.write_results import run_results, write_results


def run_recipe(
    requested: Recipe,
    shard_set: ShardSet,
    folder: Path,
    group: ProcessGroup,
    stop: StopRequests,
    shared: SharedEpochs | None = None,
    choose_holdout: ChooseHoldout | None = None,
) -> Results:
    """Start or continue the run in `folder`, and return its results. Collective: call on all ranks.

    Args:
        shared: In a comparison, the store through which runs share their identical early epochs.
        choose_holdout: In a comparison, returns the validation images that all of its runs use.

    Raises:
        Stopped: The run was asked to stop, and has saved a checkpoint.
    """
    group.check(requested.config)
    with prepare_run(
        requested,
        shard_set.manifest,
        folder,
        group.size,
        group.zero_stage,
        on_main=group.on_main,
        fit_time_limit=lambda: fit_time_limit(requested, shard_set, group),
    ) as recipe:
        stop.files.append(folder / STOP)
        state = group.on_main(lambda: _read_state(folder, recipe, shard_set))
        if next_steps(state, recipe.config.refit):
            session = Session(recipe, shard_set, group, folder, stop)
            with closing(session.log), noting_failure(session.log), explaining_failures(recipe, group.size):
                try:
                    record_start(session.log, group)
                    session.data = RunData(split_for_run(session, choose_holdout), recipe.config, group, folder)
                    _describe_run(session.log, recipe, session.data, group)
                    if not group.on_main(lambda: has_begun(folder)):
                        session.on_main_until_stopped(
                            lambda: check_held_out_images(recipe, session.data, session.log.say)
                        )
                    _train_and_score(StageRunner(session, shared), state)
                except Stopped:
                    session.log.say("Stopped. The same command continues the run.")
                    raise
        return group.on_main(lambda: read_results(folder))


def _train_and_score(runner: StageRunner, state: RunState) -> None:
    """Run the phases that `state` shows are not done yet. A new run does all of them."""
    session = runner.session
    config, group, folder, data = session.config, session.group, session.folder, session.data
    recipe, evaluator, say = session.recipe, session.evaluator, session.log.say
    phases, last_stage = next_steps(state, config.refit), recipe.stages[-1]
    will_train = Phase.TRAIN in phases or Phase.REFIT in phases
    if not will_train and Phase.SAVE_MODEL not in phases:
        say("The results are incomplete, or for other images or groups, so the model is scored again.")

    # 1. Train the stages. Each continues from its latest checkpoint, and a finished one is only scored.
    if Phase.TRAIN in phases:  # Delete old results first, or a kill could leave them with the new model.
        group.on_main(lambda: (folder / RESULTS).unlink(missing_ok=True))
    if Phase.TRAIN in phases or Phase.SCORE_STAGES in phases:
        runner.run_all()

    # 2. Calibrate the last stage's network, and save it as the model.
    model_path = folder / (BEFORE_REFIT if config.refit and state.model != "first" else MODEL)
    if Phase.SAVE_MODEL in phases:
        network, predictions = runner.last_network(), runner.predictions.get(last_stage.name)
        save_final_model(recipe, data, evaluator, network, model_path, say)
    else:
        network, predictions = group.place(load_model(model_path)[0], config), None

    # 3. Score the model.
    calibration = group.on_main(lambda: read_metadata(model_path).val_fit)
    predictions = runner.predict_model(network, calibration, known=predictions)

    # 4. With `refit=true`, train again on train and val together. That model replaces the first.
    refit_summary = None
    if config.refit:
        on_val = predictions if session.scored_split == "val" else runner.predict(last_stage, network, "val")
        refitted = refit(session, model_path, should_train=Phase.REFIT in phases)
        images = len(data.train) + len(data.shard_set.split("val"))
        refit_summary = Refit(images=images, scored=refitted is not None, holdout=accuracies(on_val, config.groups))
        predictions = refitted or predictions

    # 5. Write the results. `results.json` is written last, and marks the run as finished.
    at_start = correct_at_start(recipe, data, evaluator, predictions.selection, session.stored_model, say)

    def finish() -> None:
        results = run_results(recipe, data, group, folder, network, predictions, refit_summary, at_start, will_train)
        write_results(folder, results, predictions, data.shard_set.split(session.scored_split))
        session.log.finished(results)
        session.checkpoints.remove_mid_stage_checkpoints()

    group.on_main(finish)


def is_finished(folder: Path, recipe: Recipe, shard_set: ShardSet) -> bool:
    """Return whether the run in `folder` has nothing left to train, save or score."""
    return not next_steps(_read_state(folder, recipe, shard_set), recipe.config.refit)


def _read_state(folder: Path, recipe: Recipe, shard_set: ShardSet) -> RunState:
    stage_ends = CheckpointManager(folder, [stage.name for stage in recipe.stages]).stage_end_paths()
    return read_state(folder, shard_set.manifest, scored_split(recipe.config, shard_set), recipe.config, stage_ends)


def _describe_run(log: RunLog, recipe: Recipe, data: RunData, group: ProcessGroup) -> None:
    config = recipe.config
    stages = ", ".join(f"{stage.name} ({stage.epochs})" if stage.epochs else stage.name for stage in recipe.stages)
    log.say(
        f"{config.recipe} with preset {config.preset}: {config.model} at {config.image_size} px on "
        f"{len(data.train):,} images of {len(data.counts):,} classes. Stages (epochs): {stages}."
    )
    log.say(
        f"Batch {config.batch_size} over {group.size} {group.device.type} process(es), "
        f"{group.backend}, {group.precision(config)}."
    )
    if backbone := redrawn_with(data.shard_set):
        log.say(
            f"Val is {len(data.shard_set.split('val')):,} images, drawn again from train and val so that "
            f"photos which {backbone} finds alike stay on one side. redraw_holdout=false keeps the set's."
        )
    for warning in warnings(recipe.stages, data.counts):
        log.say(f"warning: {warning}")
    if scored_split(config, data.shard_set) == "train":
        log.say("warning: The set has no val or test split, so the model will have no score.")
