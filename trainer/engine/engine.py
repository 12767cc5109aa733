"""A recipe from its first unfinished stage to its results."""

import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from longtail.data_prep.shard_set import ShardSet
from longtail.trainer.actions.action import ActionContext
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests
from longtail.trainer.engine.failures import explaining_failures
from longtail.trainer.engine.finishing import write_results
from longtail.trainer.engine.refit import REFIT_FOLDER, RefitSet, refit_recipe
from longtail.trainer.engine.scoring import has_current_results, scored_on, scored_split, stage_predictions
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.shipping import ship_model
from longtail.trainer.engine.starting import starting_network
from longtail.trainer.engine.training import SharedEpochs, Training
from longtail.trainer.evaluation.predictions import Predictions
from longtail.trainer.evaluation.scores import accuracies
from longtail.trainer.model.files import MODEL, load_model
from longtail.trainer.model.network import Network
from longtail.trainer.plan.seeds import Purpose
from longtail.trainer.recipe.checks import check_division, warnings
from longtail.trainer.recipe.resolve import Recipe
from longtail.trainer.recipe.stages import ActionStage, Stage, TrainingStage
from longtail.trainer.run.checkpoints import Checkpoint, Progress
from longtail.trainer.run.folder import claimed
from longtail.trainer.run.identity_file import read_identity
from longtail.trainer.run.log import check_trackers
from longtail.trainer.run.results import RESULTS, DamagedResults, read_results, score_line
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Config


def run_recipe(
    recipe: Recipe,
    shard_set: ShardSet,
    folder: Path,
    group: ProcessGroup,
    stop: StopRequests,
    shared: SharedEpochs | None = None,
) -> Settings:
    """Start or continue the run in `folder`, and return its results. Asked to stop, it saves and raises `Stopped`."""
    check_division(recipe.config, recipe.stages, group.size)
    check_trackers(recipe.config)
    group.check(recipe.config)
    with ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(claimed(folder, recipe, shard_set.manifest)))
        stop.files.append(folder / STOP)
        group.keeps_cpu_fp32 = group.on_main(lambda: read_identity(folder).version == 1)
        if not group.on_main(lambda: is_finished(folder, recipe.config, shard_set)):
            session = Session(recipe, shard_set, group, folder, stop)
            with closing(session.log), explaining_failures(recipe, group.size):
                Engine(session, shared).run()
        return group.on_main(lambda: read_results(folder))


def is_finished(folder: Path, config: Config, shard_set: ShardSet) -> bool:
    """Whether the same command has nothing left to train, rebuild or score."""
    return _is_trained(folder, config) and has_current_results(folder, config, shard_set)


def _is_trained(folder: Path, config: Config) -> bool:
    try:
        is_there = (folder / MODEL).exists() and (folder / RESULTS).exists()
        return is_there and bool(read_results(folder).get("refit")) == config.refit
    except DamagedResults:
        return not config.refit


class Engine:
    def __init__(self, session: Session, shared: SharedEpochs | None, scores_stages: bool = True) -> None:
        self.scores_stages = scores_stages
        self.session, self.group, self.say, self.shared = session, session.group, session.log.say, shared
        self.split = scored_split(session.config, session.data.shard_set)
        self._predictions: dict[str, Predictions] = {}

    def run(self) -> None:
        session, group, last = self.session, self.group, self.session.recipe.stages[-1]
        is_trained = group.on_main(lambda: _is_trained(session.folder, session.config))
        self._announce()
        try:
            if is_trained:
                self.say(f"The images or groups to score have changed, so the model is scored again on {self.split}.")
            else:  # it marks the run as finished
                group.on_main(lambda: (session.folder / RESULTS).unlink(missing_ok=True))
            # A finished run's model stays as it is, and its checkpoints may be gone.
            keeps_model = is_trained and not session.config.refit
            for stage in session.recipe.stages:
                if not keeps_model or group.on_main(session.checkpoints.end_of(stage.name).exists):
                    self._run_stage(stage)
            network = self._shipped() if keeps_model else self._last_network()
            predictions = self._predictions.get(last.name) or stage_predictions(session, last, network, self.split)
            more: Settings = {}
            if session.config.refit:
                predictions, more["refit"] = self._refit(network, predictions, is_trained)
            elif not is_trained:
                ship_model(session, network)
        except Stopped:
            self.say("Stopped. The same command continues the run.")
            raise
        group.on_main(lambda: write_results(session, network, predictions, **more))

    def _shipped(self) -> Network:
        return self.group.place(load_model(self.session.folder / MODEL)[0], self.session.config)

    def _last_network(self) -> Network:
        checkpoint = self.session.checkpoints.read_end(self.session.recipe.stages[-1].name)
        return self.group.place(checkpoint.network(), self.session.config)

    def _refit(self, first: Network, predictions: Predictions, is_trained: bool) -> tuple[Predictions, Settings]:
        """Train again on `train` and `val`, and ship that model. `val` keeps the first model's predictions."""
        session, last = self.session, self.session.recipe.stages[-1]
        holdout = predictions if self.split == "val" else stage_predictions(session, last, first, "val")
        refit_set, folder = RefitSet(session.data.shard_set), session.folder / REFIT_FOLDER
        self.group.on_main(lambda: folder.mkdir(exist_ok=True))
        again = Session(refit_recipe(session.recipe, refit_set), refit_set, self.group, folder, session.stop)
        with closing(again.log):
            if not is_trained:
                self.say(f"Refitting on train and val, {len(again.data.train):,} images.")
                engine = Engine(again, None, scores_stages=False)
                for stage in again.recipe.stages:
                    engine._run_stage(stage)
                ship_model(again, engine._last_network())
                self.group.on_main(lambda: (folder / MODEL).replace(session.folder / MODEL))
                self.group.on_main(again.checkpoints.keep_stage_ends_only)
            if is_scored := self.split not in ("train", "val"):
                predictions = stage_predictions(again, last, self._shipped(), self.split)
        scores = accuracies(holdout, session.config.groups)
        return predictions, {"images": len(again.data.train), "scored": is_scored, "holdout": scores}

    def _run_stage(self, stage: Stage) -> None:
        session = self.session
        newest = self.group.on_main(lambda: session.checkpoints.newest(stage.name, self.say))
        checkpoint = Checkpoint.read(newest) if newest else None
        if checkpoint and checkpoint.progress.scores is not None:
            session.log.set_epochs(stage.name, checkpoint.progress.epochs)
            if checkpoint.progress.scored_on == scored_on(session):
                return
            self._score(stage, self.group.place(checkpoint.network(), session.config), checkpoint.progress)
        else:
            session.stop_if_asked()
            checkpoint = self._train(stage, checkpoint) if isinstance(stage, TrainingStage) else self._act(stage)
        self.group.on_main(lambda: session.checkpoints.save(stage.name, checkpoint))
        if scores := checkpoint.progress.scores:
            self.say(f"{stage.name} ended: {self.split} {score_line(scores)}")

    def _act(self, stage: Stage) -> Checkpoint:
        assert isinstance(stage, ActionStage)
        session, data, started = self.session, self.session.data, time.monotonic()
        network = starting_network(session, stage).eval()
        context = ActionContext(
            stage=stage.name,
            config=session.config,
            folder=session.folder,
            group=self.group,
            images=data.train,
            pool=data.pool(),
            class_ids=data.class_ids,
            class_names=data.class_names,
            is_warm_start=stage.start is not None,
            batch_size=session.evaluator.batch_size,
            generated=data.generated(stage),
            features=session.training_features,
            random=partial(session.random, stage, Purpose.GENERATION),
            say=self.say,
            stop_if_asked=session.stop_if_asked,
        )
        stage.action.run(context, network)
        progress = Progress()
        self._score(stage, network, progress)
        progress.seconds = time.monotonic() - started
        session.log.set_epochs(stage.name, [])
        no_draws = np.zeros((1, len(data.counts)), np.int32)
        return Checkpoint(network.architecture, network.state_dict(), {}, no_draws, progress)

    def _train(self, stage: TrainingStage, resumed: Checkpoint | None) -> Checkpoint:
        if resumed:
            self.say(f"Resuming {stage.name} at step {resumed.progress.step}.")
        if self.shared:
            resumed = self._furthest_shared(stage, resumed, self.shared)
        training = Training(self.session, stage, resumed, self.shared)
        try:
            training.run()
            checkpoint = training.checkpoint()
            with training.averaged():
                self._score(stage, training.network, checkpoint.progress)
        except Stopped:
            training.save()
            self.say(f"Saved {stage.name} at step {training.progress.step}.")
            raise
        return checkpoint

    def _furthest_shared(self, stage: TrainingStage, own: Checkpoint | None, shared: SharedEpochs) -> Checkpoint | None:
        steps_per_epoch = stage.sampler.length(self.session.data.counts) // self.session.config.batch_size
        theirs = self.group.on_main(lambda: shared.furthest(stage, steps_per_epoch))
        if theirs is None or (own and own.progress.step >= theirs.progress.step):
            return own
        self.say(f"{stage.name}: {len(theirs.progress.epochs)} epochs are taken from a run that has them in common.")
        return theirs

    def _score(self, stage: Stage, network: Network, progress: Progress) -> None:
        scores: Settings = {}
        if self.scores_stages and stage.task.predicts_classes:
            self._predictions[stage.name] = stage_predictions(self.session, stage, network, self.split)
            scores = accuracies(self._predictions[stage.name], self.session.config.groups)
        progress.scores, progress.scored_on = scores, scored_on(self.session)

    def _announce(self) -> None:
        session, group, config = self.session, self.group, self.session.config
        stages = ", ".join(
            f"{stage.name} ({stage.epochs})" if stage.epochs else stage.name for stage in session.recipe.stages
        )
        self.say(
            f"{config.recipe} with preset {config.preset}: {config.model} at {config.image_size} px on "
            f"{len(session.data.train):,} images of {len(session.data.counts):,} classes. Stages (epochs): {stages}."
        )
        self.say(
            f"Batch {config.batch_size} over {group.size} {group.device.type} process(es), "
            f"{group.backend}, {group.precision(config)}."
        )
        for warning in warnings(session.recipe.stages, session.data.counts):
            self.say(f"warning: {warning}")
        if self.split == "train":
            self.say("warning: The set has no val or test split, so the model will have no score.")
