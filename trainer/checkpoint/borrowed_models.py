"""A run whose teacher or starting model is another run's checkpoint keeps its own copy of that model.

The other run may go on training and delete the checkpoint, but this run must find the same weights whenever it resumes.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from longtail.common.files import UNFINISHED_SUFFIX
from longtail.common.terminal import say
from longtail.trainer.checkpoint.identity import IDENTITY
from longtail.trainer.config.recipe.model_paths import borrowed_folder
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.model.checkpoint_layout import run_folder
from longtail.trainer.model.files import MODEL, read_model, write_model


def borrow_models(sources: Sequence[Path], run: Path) -> bool:
    """Copy each source's latest weights into the folder `run`, as a model file. Return whether there were any."""
    for source in sources:
        stored, copy = read_model(source), borrowed_folder(run, str(source))
        unfinished = copy.with_suffix(UNFINISHED_SUFFIX)
        unfinished.mkdir(parents=True, exist_ok=True)
        # Copy run.json too, since it lists the other run's val images.
        if (identity := run_folder(source) / IDENTITY).is_file():
            shutil.copyfile(identity, unfinished / IDENTITY)
        record = TrainedImages.of_model(source, stored.extras).write(unfinished)
        write_model(unfinished / MODEL, stored._replace(extras=stored.extras | record))
        unfinished.rename(copy)
        say(f"Taking {source} at {stored.metadata.checkpoint or 'its end'}. This run keeps those weights in {copy}.")
    return bool(sources)
