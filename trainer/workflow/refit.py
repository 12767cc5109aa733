"""`refit=true` trains the recipe a second time, on `train` and `val` together."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from longtail.common.files import atomic_path
from longtail.data_prep.splits.resplit import ResplitSet
from longtail.trainer.checkpoint.resume import BEFORE_REFIT
from longtail.trainer.checkpoint.run_dir import REFIT_FOLDER
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.predictions import Predictions
from longtail.trainer.evaluation.selection import RECORD_FILES
from longtail.trainer.model.files import MODEL, load_model, read_metadata
from longtail.trainer.workflow.final_model import save_final_model
from longtail.trainer.workflow.stage_runner import StageRunner


def refit(session: Session, first_model: Path, should_train: bool) -> Predictions | None:
    """Retrain on train + val, and return the new model's test predictions. Collective: call on all ranks.

    The model is trained in a subfolder, and then replaces the run's model. Without `should_train`, the existing
    refitted model is only scored. Returns None if the run is scored on train or val, which the model has now seen.
    """
    group, config, folder = session.group, session.config, session.folder
    recipe = replace(session.recipe, config=config.model_copy(update={"trackers": []}))
    group.on_main(lambda: (folder / REFIT_FOLDER).mkdir(exist_ok=True))
    second = Session(recipe, ResplitSet(session.data.shard_set), group, folder / REFIT_FOLDER, session.stop)
    second.stored_model = session.stored_model
    model, predictions = (second.folder if should_train else folder) / MODEL, None
    runner = StageRunner(second, scores_stages=False)
    with closing(second.log):
        if should_train:
            session.log.say(f"Refitting on train and val, {len(second.data.train):,} images.")
            runner.run_all()
            fit = read_metadata(first_model).val_fit
            save_final_model(recipe, second.data, second.evaluator, runner.last_network(), model, second.log.say, fit)
            group.on_main(second.checkpoints.remove_mid_stage_checkpoints)
        if session.scored_split not in ("train", "val"):
            network, metadata = load_model(model)
            predictions = runner.predict_model(group.place(network, config), metadata.val_fit)
    if should_train:
        group.on_main(lambda: _replace_model(folder, first_model, model))
    return predictions


def _replace_model(run: Path, first: Path, refitted: Path) -> None:
    """Make the refitted model the run's model, and keep the first one as `before-refit.safetensors`."""
    if first == run / MODEL:
        with atomic_path(run / BEFORE_REFIT) as copy:
            shutil.copyfile(first, copy)
    for record in refitted.parent.glob(RECORD_FILES):
        record.replace(run / record.name)
    refitted.replace(run / MODEL)
